"""What a finished run leaves behind: the adapter or model with its tokenizer and card, and the summary."""

import hashlib
import json
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import safetensors
import torch
import xxhash

from ..accelerator import get_accelerator
from ..disk import Staging, staging
from ..distributed.peers import Peers
from ..errors import HalfOverflowError, UserError
from .chat_files import adapter_card_lines, write_chat_files
from .failures import is_disk_full
from .output import Output, from_rank_zero, read_json, write_json
from .preparation import Job
from .record import Record
from .reports import rewards, say

if TYPE_CHECKING:
    from .training import Training

_BASES = {
    4: ("quantized to NF4", 'load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True'),
    8: ("quantized to int8", "load_in_8bit=True"),
    16: ("that was not quantized", None),
}
# Either of a single file and an index would be loaded in place of the other.
_WEIGHTS = ("model*.safetensors", "model.safetensors.index.json")


def result_folder(job: Job, output: Output) -> Path:
    return output.folder / ("model" if job.settings.full else "adapter")


def has_whole_result(job: Job, output: Output, earlier: Record) -> bool:
    """Whether the adapter or model is the one that this run ended with."""
    folder = result_folder(job, output)
    if not any(folder.glob("*.safetensors")):
        return False
    if not read_json(folder / ("config.json" if job.settings.full else "adapter_config.json")):
        return False
    if folder.name in earlier.exports:
        return _checksum(folder) == earlier.exports[folder.name]
    # The first release kept no checksum.
    reached = [read_json(output.summary).get("steps"), *(record["step"] for record in output.read_metrics()[0][-1:])]
    with suppress(safetensors.SafetensorError):
        return job.steps in reached and not _matrix_out_of_range(folder)
    return False


def export(training: "Training") -> None:
    settings, booster, model = training.settings, training.booster, training.model
    result, merged = result_folder(training.job, training.output), training.output.folder / "merged"
    dtype = torch.float32 if settings.export_dtype == "fp32" else None

    def save_result(folder: Path) -> None:
        if settings.full:
            booster.save_model(model, folder, shard=True, use_safetensors=True, dtype=dtype or training.base_dtype)
        else:
            booster.save_lora_as_pretrained(model, folder, use_safetensors=True)

    def note(folder: Path) -> None:
        training.record.exports[folder.name] = from_rank_zero(_checksum, folder, result)
        training.write_record()

    # Without a checkpoint, a model is its own only copy.
    is_kept = settings.full and training.is_from_result
    if is_kept and dtype and from_rank_zero(read_json, result / "config.json").get("dtype") != "float32":
        raise UserError(f"{result} isn't in fp32, and the checkpoint that was is gone. Leave out --export-dtype.")
    _publish(training, result, (lambda _: None) if is_kept else save_result)
    note(result)
    say(f"{'Kept' if is_kept else 'Wrote'} {result}.")
    has_merged = not settings.full and from_rank_zero(merged.exists)
    noted = training.record.exports.get("merged")
    if settings.merge or (has_merged and noted != from_rank_zero(_checksum, merged, result)):
        _publish(training, merged, lambda folder: booster.save_merged_as_pretrained(model, folder, dtype=dtype))
        note(merged)
        say(f"Wrote {merged}{'' if settings.merge else ' again, from this adapter'}.")


def _publish(training: "Training", folder: Path, save_weights: Callable[[Path], None]) -> None:
    """The weights, the tokenizer and the card appear at one instant, and only if the weights are finite."""
    job = training.job
    stages: list[Staging] = []

    def begin() -> Path:
        stack.callback(_remove_if_empty, folder)
        stages.append(stack.enter_context(staging(folder, "export")))
        return stages[0].path

    def finish(staged: Path) -> None:
        if name := _matrix_out_of_range(staged):
            raise _out_of_range(folder, name)
        write_chat_files(staged, job.tokenizer, job.train, training.generation_config)
        if folder.name == "adapter":
            (staged / "README.md").write_bytes(_updated_card(job, folder))
        has_weights = any(staged.glob("*.safetensors"))
        stages[0].commit(path.name for pattern in _WEIGHTS for path in folder.glob(pattern) if has_weights)

    with ExitStack() as stack:
        try:
            save_weights(staged := from_rank_zero(begin))
            from_rank_zero(finish, staged)
        except HalfOverflowError as error:
            from_rank_zero(stack.close)
            raise _out_of_range(folder, str(error).split()[0]) from error
        except Exception as error:
            # A rank that exits gets rank 0 killed, perhaps before it has cleaned up.
            if is_disk_full(error):
                from_rank_zero(stack.close)
            raise
        from_rank_zero(stack.close)


def _out_of_range(folder: Path, name: str) -> UserError:
    return UserError(
        f"{folder} wasn't written, as {name} has values that its dtype can't hold. Training has most likely "
        "diverged: try a lower --lr, in another --output. To write it anyway, pass --export-dtype fp32."
    )


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _matrix_out_of_range(folder: Path) -> str | None:
    """The name of a stored matrix that isn't finite. Smaller tensors may be bounds, which are infinite by design."""
    for path in folder.glob("*.safetensors"):
        with safetensors.safe_open(path, "pt") as file:
            for name in file.offset_keys():
                tensor = file.get_tensor(name)
                is_matrix = tensor.ndim > 1 and tensor.numel() and tensor.is_floating_point() and tensor.itemsize > 1
                if is_matrix and not all(bound.isfinite() for bound in tensor.aminmax()):
                    return name
    return None


def _checksum(*folders: Path) -> str:
    """Of an export, and of the one that it was made from. Not of an adapter's config, which says where the base is."""
    digest = xxhash.xxh3_64()
    paths = {path for folder in folders for name in ("*.safetensors*", "config.json") for path in folder.glob(name)}
    for path in sorted(filter(Path.is_file, paths)):
        with path.open("rb", buffering=0) as file:
            hashlib.file_digest(file, lambda: digest)
    return digest.hexdigest()


def summarize(training: "Training", records: list[Any], has_trained: bool) -> None:
    job, output, totals, peers = training.job, training.output, asdict(training.totals), Peers.world()
    machine: dict[str, Any] = {
        "ranks": peers.size,
        "device": get_accelerator().name,
        "precision": training.booster.precision,
        "peak_memory_bytes": max(peers.gather(get_accelerator().max_memory_allocated())),
    }
    earlier = {} if has_trained else from_rank_zero(read_json, output.summary)
    is_last_known = records and records[-1]["step"] == job.steps
    absent = ("fp8",) * (not job.settings.fp8) + ("eval_reward",) * (not job.train.pairs)
    summary = {
        "steps": job.steps,
        "skipped_steps": sum(record.get("grad_norm", 0) is None for record in records),
        **{name: earlier.get(name, value) for name, value in machine.items()},
        "final_loss": records[-1]["loss"] if is_last_known else earlier.get("final_loss"),
        **{name: value for name, value in totals.items() if not name.startswith(absent)},
        **{name: value for name, value in training.objective.state_dict().items() if isinstance(value, float)},
        "tokens_per_second": totals["tokens"] / totals["seconds"] if totals["seconds"] else None,
        "data": job.train.counts,
        "eval_data": job.held_out.counts if job.held_out else earlier.get("eval_data"),
        "settings": vars(job.settings),
    }
    from_rank_zero(write_json, output.summary, summary)
    if summary["skipped_steps"]:
        say(f"{summary['skipped_steps']} of the {job.steps} steps were skipped, as their gradients overflowed in fp16.")
    if totals["eval_loss_before"] is not None and totals["eval_loss"] is not None:
        say(f"Held-out loss: {totals['eval_loss_before']:.4f} before, {totals['eval_loss']:.4f} after.")
    elif totals["eval_loss"] is not None:
        say(f"Held-out loss: {totals['eval_loss']:.4f}.")
    if held_out := rewards(totals, "eval_"):
        say(f"Held-out reward:{held_out[1:]}.")
    if has_trained and job.settings.fp8:
        sent, saved = totals["fp8_bytes_sent"] / 1e6, totals["fp8_bytes_saved"] / 1e6
        say(f"FP8: rank 0 sent {sent:,.1f} MB and saved {saved:,.1f} MB.")
    if has_trained:
        peak = machine["peak_memory_bytes"] / 1e9
        say(f"{summary['tokens_per_second']:,.0f} tokens/s; peak memory {peak:.2f} GB a rank.")


def _updated_card(job: Job, folder: Path) -> bytes:
    """A card that is there may have been edited, so only the base's place changes in it."""
    if not (folder / "README.md").exists():
        return _model_card(job).encode()
    card, model = (folder / "README.md").read_bytes(), job.settings.model
    earlier = str(read_json(folder / "adapter_config.json").get("base_model_name_or_path", model))
    if Path(model).is_dir():
        card = card.replace(f"base_model: {_quoted(earlier)}\n".encode(), b"")
    return card.replace(_quoted(earlier).encode(), _quoted(model).encode())


def _quoted(name: str) -> str:
    """As JSON, which is valid in YAML and in Python, so that no name can be read as markup."""
    return json.dumps(name).replace("`", "\\u0060")


def _model_card(job: Job) -> str:
    settings = job.settings
    base, quantization = _BASES[settings.bits or 16]
    name = _quoted(settings.model)
    base_model = "" if Path(settings.model).is_dir() else f"base_model: {name}\n"
    arguments = name + (f", quantization_config=BitsAndBytesConfig({quantization})" if quantization else "")
    arguments += ", trust_remote_code=True" * settings.trust_remote_code
    return f"""---
library_name: peft
{base_model}tags: [lora, colossal-lite]
---

# A LoRA adapter

Trained with colossal_lite for {job.steps} steps of {settings.batch_size} {job.unit}, from a set of {len(job.train)}. \
Rank {settings.lora_rank}, on a base
{base}. This folder has the tokenizer too.

```python
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, GenerationConfig

base = AutoModelForCausalLM.from_pretrained({arguments})
model = PeftModel.from_pretrained(base, "path/to/this/folder")
{adapter_card_lines()}
```
"""
