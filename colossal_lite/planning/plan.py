"""The ways to run a job, what each needs, and which one to choose."""

import functools
import logging
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch

from ..errors import CutRefusedError, SplitRefusedError, UserError, brief
from ..finetune.preparation import beyond_positions, fitting_length, load_config, require_dividing
from ..finetune.settings import DEFAULT_MAX_LENGTH, Settings
from ..steps.dealing import deal, filling_rounds
from ..transforms.packing_trial import takes_packed_rows
from ..transforms.split_trial import why_not_split
from .estimate import Estimate, estimate
from .recorder import Trace
from .skeleton import meta_model
from .stages import cut_for, estimate_pipeline
from .timing import LINKS, Timing
from .trace import trace_micro_batch

# An allowance, not a measurement: for the CUDA context, NCCL and cuBLAS, and for the allocator's fragmentation.
CONTEXT_BYTES = 1 << 30
FRAGMENTATION = 0.1
_MOST_GPUS_SUGGESTED = 1024
_FAMILIES: dict[Any, int] = {"ddp": 0, "fsdp-qlora": 1, "fsdp": 1, "pipeline": 2}


@dataclass(frozen=True)
class Row:
    settings: Settings
    needs: Estimate
    fits: bool
    seconds: float  # of a step


@dataclass(frozen=True)
class Plan:
    job: Settings
    gpus: int
    gpu_memory: int
    host_memory: int | None
    link: float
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


def make_plan(
    job: Settings, gpus: int, gpu_memory: int, host_memory: int | None = None, link: float = LINKS["pcie"]
) -> Plan:
    """`job` leaves open the plugin, bits, memory, and a context size of 1.

    `host_memory` is for all the ranks, and `link` in bytes a second.
    """
    require_dividing(job, gpus)
    config = load_config(job.model, job.trust_remote_code)
    job = replace(job, max_length=fitting_length(config, job.max_length, "--seq-len"), nproc=gpus)
    with _tracing(job.model) as notes:
        planner = _Planner(job, config, usable_bytes(gpu_memory), host_memory or math.inf, link)
        if job.context_size > 1 and planner.obstacle:
            raise SplitRefusedError(planner.obstacle)
        rows = [row for variant in _variants(job, config) for row in planner.rows(variant)]
        rows.sort(key=lambda row: (_FAMILIES[row.settings.plugin], row.settings.full, row.settings.bits))
        wanted = [row for row in rows if row.settings.full == job.full]
        best = min((row for row in wanted if row.fits), key=lambda row: row.seconds, default=None)
        # The nearest to fitting: on the GPUs first, and then on the host.
        smallest = min(wanted, key=lambda row: (max(row.needs.peak, planner.usable), row.needs.host, row.needs.peak))
        needed = None if best else planner.gpus_needed(wanted)
        if not best and gpus > 1 and (job.max_length or 0) > job.micro_tokens and planner.obstacle:
            notes.append(f"This model's samples can't be split over GPUs: {planner.obstacle}.")
    if planner.uncut:
        notes.append(f"There are no pipeline rows: {planner.uncut}.")
    if not planner.packs:
        notes.append("This model may let packed samples see each other, so they are run one at a time.")
    if config.dtype is None:
        notes.append("The config names no dtype, so the weights are taken to be stored in fp32.")
    if job.batch_size * ranks_a_sample(best.settings if best else job) < gpus:
        notes.append(f"With --batch-size {job.batch_size}, not all of the {gpus} GPUs get a sample. Raise it.")
    notes += beyond_positions(config, job.max_length or 0)
    lengths, micro_batches = planner.micro_batch(job, gpus)
    parameters, tokens = planner.traces[smallest].parameters, math.ceil(sum(lengths) / job.context_size)
    return Plan(
        job, gpus, gpu_memory, host_memory, link, parameters, micro_batches, tokens, rows, best, smallest, needed, notes
    )


class _Planner:
    """`usable` are a rank's bytes, and `host` those of all ranks together."""

    def __init__(self, job: Settings, config: Any, usable: int, host: float, link: float) -> None:
        self.job, self.config, self.usable, self.host, self.gpus = job, config, usable, host, job.nproc or 1
        self.model = meta_model(config, job.trust_remote_code)
        is_lone = len(largest_micro_batch(job, self.gpus)[0]) == 1
        self.packs = is_lone or takes_packed_rows(self.model, job.micro_tokens * job.context_size)
        self.traces: dict[Row, Trace] = {}
        self.timing, self.uncut = Timing(self.model, link), ""
        self._traced: dict[Any, Trace] = {}

    @functools.cached_property
    def obstacle(self) -> str | None:
        return why_not_split(self.model)

    def micro_batch(self, settings: Settings, gpus: int) -> tuple[list[int], int]:
        return largest_micro_batch(settings if self.packs else replace(settings, micro_tokens=1), gpus)

    def rows(self, variant: Settings) -> list[Row]:
        """Under each plugin; and, if FSDP doesn't fit, with offload and with a sample on as few GPUs as do."""
        sharded = self._row(replace(variant, plugin="fsdp" if variant.bits == 16 else "fsdp-qlora").completed())
        rows = [sharded]
        if not sharded.fits and variant.memory == "lean":
            rows.append(self._row(replace(sharded.settings, cpu_offload=True)))
        if variant.context_size > 1:
            return rows
        split = None if sharded.fits or variant.full != self.job.full else self._split(sharded, self.gpus)
        replicated = self._row(replace(sharded.settings, plugin="ddp"))
        return [replicated, *rows, *filter(None, [split, self._pipeline(sharded.settings)])]

    def _pipeline(self, settings: Settings) -> Row | None:
        """The fastest count of stages that fits, or else the smallest row."""
        rows = []
        for stages in (stages for stages in range(2, self.gpus + 1) if self.gpus % stages == 0):
            try:
                rows.append(self._row(replace(settings, plugin="pipeline", stages=stages)))
            except CutRefusedError as error:
                self.uncut = "" if rows else error.args[0]
                break
        return min(rows, key=lambda row: (not row.fits, row.seconds if row.fits else row.needs.peak), default=None)

    def gpus_needed(self, rows: list[Row]) -> int | None:
        """With micro-batches as large and as many as now, so it errs on the safe side."""
        sharded, gpus = [row for row in rows if _FAMILIES[row.settings.plugin] == 1], self.gpus
        whole = min(
            (
                row
                for row in sharded
                if row.settings.context_size == self.job.context_size and not row.settings.cpu_offload
            ),
            key=_peak,
        )
        while (gpus := gpus * 2) <= _MOST_GPUS_SUGGESTED:
            counts = ((row, self.micro_batch(row.settings, self.gpus)[1]) for row in sharded)
            if any(self._fits(estimate(self.traces[row], row.settings, gpus, count), gpus) for row, count in counts):
                return gpus
            unsplit = self._row(replace(whole.settings, nproc=gpus))
            if (self._split(unsplit, gpus) or unsplit).fits:
                return gpus
        return None

    def _row(self, settings: Settings) -> Row:
        lengths, micro_batches = self.micro_batch(settings, gpus := settings.nproc or 1)
        trace = self._trace(settings, lengths)
        if cut := cut_for(self.model, trace, settings.stages) if settings.stages else None:
            needs = estimate_pipeline(trace, settings, cut, gpus // len(cut.block_counts), micro_batches)
        else:
            needs = estimate(trace, settings, gpus, micro_batches, room=self.usable)
        seconds = self.timing.seconds(settings, needs, micro_batches, cut.block_counts if cut else ())
        self.traces[row := Row(settings, needs, self._fits(needs, gpus), seconds)] = trace
        if not row.fits and self._may_stay_on_gpu(needs) and settings.memory_options()["activation_offload"]:
            kept = self._row(replace(settings, no_activation_offload=True))
            return kept if kept.fits else row
        return row

    def _trace(self, settings: Settings, lengths: list[int]) -> Trace:
        """A micro-batch runs alike under every plugin."""
        key = replace(settings, plugin=None, nproc=None, stages=None, cpu_offload=False), tuple(lengths)
        if key not in self._traced:
            self._traced[key] = trace_micro_batch(self.config, settings, lengths, "cuda")
        return self._traced[key]

    def _fits(self, needs: Estimate, gpus: int) -> bool:
        return needs.peak <= self.usable and needs.host * gpus <= self.host

    def _may_stay_on_gpu(self, needs: Estimate) -> bool:
        return needs.host > 0 and needs.peak + needs.host <= self.usable

    def _split(self, whole: Row, gpus: int) -> Row | None:
        """A size is traced only if it would fit with the activations simply divided. The last is given if none does."""
        settings, needs, row = whole.settings, whole.needs, None
        for size in (size for size in range(settings.context_size + 1, gpus + 1) if gpus % size == 0):
            share = max(settings.context_size / size, settings.micro_tokens / (settings.max_length or 1))
            hoped = replace(needs, peak=int(needs.peak - needs.activations * (1 - share)), host=int(needs.host * share))
            if share < 1 and (self._fits(hoped, gpus) or self._may_stay_on_gpu(hoped)) and not self.obstacle:
                row = self._row(replace(settings, context_size=size))
                if row.fits:
                    break
        return row


def ranks_a_sample(settings: Settings) -> int:
    return settings.context_size * (settings.stages or 1)


def largest_micro_batch(job: Settings, ranks: int) -> tuple[list[int], int]:
    """The lengths of its samples, and how many micro-batches a rank runs in a step of full-length samples."""
    length, groups = job.max_length or DEFAULT_MAX_LENGTH, ranks // ranks_a_sample(job)
    budget = job.micro_tokens * job.context_size
    count = len(deal([length] * job.batch_size, groups, budget, stages=job.stages or 1)[0])
    # A pipeline splits a step further.
    fewest = max(filling_rounds(job.batch_size * length, job.batch_size, groups, job.stages or 1), 1)
    # Shorter samples may fill a micro-batch that full-length ones leave partly empty.
    tokens = max(length, min(budget, math.ceil(job.batch_size / groups / fewest) * length))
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


def _peak(row: Row) -> int:
    return row.needs.peak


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
