"""The job's options, with the defaults that depend on each other filled in. Imports nothing heavy."""

import math
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

from .errors import UserError

DEFAULT_MAX_LENGTH = 2048
DEFAULT_MICRO_TOKENS = 2048
DEFAULT_LORA_RANK = 16
DEFAULT_BATCH_SIZE = 8
_SMALL_MODEL_PARAMETERS = 500_000_000

# A run may be resumed with other values for all the rest, which change only speed, memory and reporting.
_DECIDE_THE_RESULT = (
    "model",
    "full",
    "bits",
    "lora_rank",
    "lora_alpha",
    "lora_dropout",
    "lora_targets",
    "epochs",
    "max_steps",
    "batch_size",
    "optimizer",
    "lr",
    "schedule",
    "warmup_steps",
    "weight_decay",
    "max_grad_norm",
    "max_length",
    "seed",
    "precision",
    "fp8",
)


@dataclass(frozen=True)
class Settings:
    model: str
    data: str
    output: str
    eval_data: str | None = None
    split: str | None = None
    eval_split: str | None = None
    prompt_field: str | None = None
    response_field: str | None = None
    max_length: int | None = None
    nproc: int | None = None
    plugin: str | None = None
    shard_size: int | None = None
    cpu_offload: bool = False
    fp8: bool = False
    timeout: float = 1800
    full: bool = False
    bits: int | None = None
    lora_rank: int | None = None
    lora_alpha: float | None = None
    lora_dropout: float | None = None
    lora_targets: str | None = None
    epochs: float | None = None
    max_steps: int | None = None
    batch_size: int = DEFAULT_BATCH_SIZE
    optimizer: str = "adamw"
    lr: float | None = None
    schedule: str = "cosine"
    warmup_steps: int | None = None
    weight_decay: float = 0.0
    max_grad_norm: float = 1.0
    seed: int = 0
    precision: str = "auto"
    memory: str = "fast"
    micro_tokens: int = DEFAULT_MICRO_TOKENS
    compile: bool = False
    eval_every: int | None = None
    save_every: int = 500
    keep_last: int = 2
    merge: bool = False
    report_to: str | None = None
    deterministic: bool = False

    def completed(self) -> Self:
        plugin = self.plugin or ("fsdp" if self.full or self.bits == 16 else "fsdp-qlora")
        bits = self.bits or (4 if plugin == "fsdp-qlora" else 16)
        self._check(plugin, bits)
        common = replace(
            self,
            plugin=plugin,
            bits=bits,
            lr=(2e-5 if self.full else 2e-4) if self.lr is None else self.lr,
            epochs=1.0 if self.epochs is None and self.max_steps is None else self.epochs,
        )
        rank = self.lora_rank or DEFAULT_LORA_RANK
        return (
            common
            if self.full
            else replace(
                common,
                lora_rank=rank,
                lora_alpha=self.lora_alpha or 2.0 * rank,
                lora_dropout=self.lora_dropout or 0.0,
                lora_targets=self.lora_targets or "all-linear",
            )
        )

    def gathers_at_once(self, parameters: int) -> bool:
        """A small frozen model is one FSDP unit: waiting for the other ranks at each block isn't worth the memory."""
        return self.memory == "fast" and not (self.full or self.cpu_offload) and parameters <= _SMALL_MODEL_PARAMETERS

    def deciding(self) -> dict[str, Any]:
        return {flag(name): getattr(self, name) for name in _DECIDE_THE_RESULT}

    def _check(self, plugin: str, bits: int) -> None:
        for name, value in asdict(self).items():
            if isinstance(value, float) and not math.isfinite(value):
                raise UserError(f"{flag(name)} must be a finite number, got {value}.")
            if name in ("lr", "epochs", "lora_alpha", "timeout") and value is not None and value <= 0:
                raise UserError(f"{flag(name)} must be above 0, got {value}.")
            if self.full and value is not None and value is not False and (name.startswith("lora_") or name == "merge"):
                raise UserError(f"--full trains no adapter, so {flag(name)} means nothing. Leave one of them out.")
        conflicts = [
            (bits not in (4, 8, 16), f"--bits must be 4, 8 or 16, got {bits}."),
            (
                self.full and bits != 16,
                "--full can't train quantized weights. Use --plugin fsdp or ddp, and no --bits.",
            ),
            (plugin == "fsdp-qlora" and bits == 16, "--plugin fsdp-qlora quantizes. For --bits 16 use --plugin fsdp."),
            (
                plugin == "ddp" and (self.shard_size or self.cpu_offload),
                "--shard-size and --cpu-offload need an FSDP plugin.",
            ),
            ((self.lora_dropout or 0) >= 1, "--lora-dropout must be below 1."),
            (
                not self.eval_data and (self.eval_every or self.eval_split),
                "--eval-every and --eval-split need --eval-data.",
            ),
        ]
        for applies, message in conflicts:
            if applies:
                raise UserError(message)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
