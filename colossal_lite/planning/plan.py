"""The ways to run a job, what each needs, and which one to choose."""

import logging
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch

from ..errors import UserError, brief
from ..finetune.preparation import fitting_length, load_config
from ..finetune.settings import DEFAULT_MAX_LENGTH, Settings
from ..steps.dealing import deal
from ..transforms.packing_trial import takes_packed_rows
from .estimate import Estimate, estimate
from .recorder import Trace
from .skeleton import meta_model
from .trace import trace_micro_batch

# An allowance, not a measurement: for the CUDA context, NCCL and cuBLAS, and for the allocator's fragmentation.
CONTEXT_BYTES = 1 << 30
FRAGMENTATION = 0.1
_MOST_GPUS_SUGGESTED = 1024


@dataclass(frozen=True)
class Row:
    settings: Settings
    needs: Estimate
    fits: bool


@dataclass(frozen=True)
class Plan:
    job: Settings
    gpus: int
    gpu_memory: int
    parameters: int
    micro_batches: int
    micro_batch_tokens: int
    rows: list[Row]
    # Among the rows that train what the job does: an adapter, or every weight.
    best: Row | None
    smallest: Row
    gpus_needed: int | None
    notes: list[str]


def usable_bytes(gpu_memory: int) -> int:
    return max(int((gpu_memory - CONTEXT_BYTES) * (1 - FRAGMENTATION)), 0)


def make_plan(job: Settings, gpus: int, gpu_memory: int) -> Plan:
    """`job` leaves the plugin, bits and memory open."""
    config = load_config(job.model, job.trust_remote_code)
    job = replace(job, max_length=fitting_length(config, job.max_length, "--seq-len"), nproc=gpus)
    usable = usable_bytes(gpu_memory)
    traces: dict[Row, Trace] = {}
    with _tracing(job.model) as notes:
        lengths, micro_batches = largest_micro_batch(job, gpus)
        if len(lengths) > 1 and not takes_packed_rows(meta_model(config, job.trust_remote_code), job.micro_tokens):
            notes.append("This model may let packed samples see each other, so they are run one at a time.")
            lengths, micro_batches = largest_micro_batch(replace(job, micro_tokens=1), gpus)
        for variant in _variants(job, config):
            trace = trace_micro_batch(config, variant.completed(), lengths, "cuda")
            for plugin in ("ddp", "fsdp" if variant.bits == 16 else "fsdp-qlora"):
                settings = replace(variant, plugin=plugin).completed()
                needs = estimate(trace, settings, gpus, micro_batches)
                traces[Row(settings, needs, needs.peak <= usable)] = trace
    if config.dtype is None:
        notes.append("The config names no dtype, so the weights are taken to be stored in fp32.")
    if job.batch_size < gpus:
        notes.append(f"With --batch-size {job.batch_size}, only so many of the {gpus} GPUs get a sample. Raise it.")

    rows = sorted(traces, key=lambda row: (row.settings.plugin != "ddp", row.settings.full, row.settings.bits))
    wanted = [row for row in rows if row.settings.full == job.full]
    best = min((row for row in wanted if row.fits), key=_preference, default=None)
    smallest = min(wanted, key=lambda row: row.needs.peak)
    needed = None if best else _gpus_needed({row: traces[row] for row in wanted}, gpus, micro_batches, usable)
    parameters = traces[smallest].parameters
    return Plan(job, gpus, gpu_memory, parameters, micro_batches, sum(lengths), rows, best, smallest, needed, notes)


def largest_micro_batch(job: Settings, ranks: int) -> tuple[list[int], int]:
    """The lengths of its samples, and how many micro-batches a rank runs in a step of full-length samples."""
    length = job.max_length or DEFAULT_MAX_LENGTH
    count = len(deal([length] * job.batch_size, ranks, job.micro_tokens)[0])
    # Shorter samples may fill a micro-batch that full-length ones leave partly empty.
    tokens = max(length, min(job.micro_tokens, math.ceil(job.batch_size / ranks) * length))
    return [min(length, tokens - start) for start in range(0, tokens, length)], count


def _variants(job: Settings, config: Any) -> list[Settings]:
    adapted = replace(job, full=False)
    variants = [replace(adapted, bits=bits) for bits in (4, 8, 16)]
    variants.append(replace(job, full=True, bits=16, lora_rank=None, lora_targets=None))
    if stored := getattr(config, "quantization_config", None):
        variants = [variant for variant in variants if stored.get(f"load_in_{variant.bits}bit") and not job.full]
        if not variants:
            raise UserError(f"{job.model} is quantized already. Use the model's unquantized version.")
    return [replace(variant, memory=memory) for variant in variants for memory in ("fast", "lean")]


def _preference(row: Row) -> tuple[int, bool, int]:
    """The most exact weights, then no recomputation, then the least traffic."""
    return -(row.settings.bits or 0), row.settings.memory == "lean", row.needs.traffic


def _gpus_needed(traces: dict[Row, Trace], gpus: int, micro_batches: int, usable: int) -> int | None:
    """With micro-batches as large and as many as now, so it errs on the safe side."""
    while (gpus := gpus * 2) <= _MOST_GPUS_SUGGESTED:
        sharded = ((row, trace) for row, trace in traces.items() if row.settings.plugin != "ddp")
        if any(estimate(trace, row.settings, gpus, micro_batches).peak <= usable for row, trace in sharded):
            return gpus
    return None


@contextmanager
def _tracing(model: str) -> Iterator[list[str]]:
    """Yields a list that ends up with this library's warnings, which `finetune` would give too."""
    notes: list[str] = []
    disabled = logging.root.manager.disable
    # Fake tensors log a traceback before they raise, and transformers has advice for a model that will train.
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(record=True) as caught, torch.random.fork_rng(devices=[]):
            warnings.simplefilter("always")
            yield notes
    except UserError:
        raise
    except Exception as error:
        raise UserError(
            f"Can't plan for {model}, because it doesn't run without its weights: {brief(error)}. "
            "Try `colossal-lite finetune` with --max-steps 2 instead."
        ) from error
    finally:
        logging.disable(disabled)
    messages = [str(warning.message) for warning in caught]
    # The library's own figure would be for the few blocks that were traced.
    if any("were not quantized" in message for message in messages):
        notes.append("Some of this model's layers can't be quantized, so 4 and 8 bits save less than usual.")
    notes += dict.fromkeys(message for message in messages if "falls back" in message)
