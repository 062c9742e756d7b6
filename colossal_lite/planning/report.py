"""A plan as text for a terminal, and as JSON."""

import math
import shlex
import textwrap
from dataclasses import asdict, astuple
from typing import Any

from ..finetune.settings import Settings, flag
from .plan import CONTEXT_BYTES, FRAGMENTATION, Plan, Row, ranks_a_sample, usable_bytes
from .timing import GPU_SPEED

_WIDTH = 80
_GIB, _MIB = 1 << 30, 1 << 20
_HEADINGS = ("model", "grads", "adam", "activ", "gather", "peak", "sent", "host")  # of an Estimate's fields
_ALWAYS_GIVEN = ("model", "data", "output", "nproc", "plugin", "bits", "memory", "max_length")
_GIVEN_IF_CHANGED = (
    "stages",
    "context_size",
    "batch_size",
    "micro_tokens",
    "lora_rank",
    "lora_targets",
    "optimizer",
    "precision",
)
_SWITCHES = ("cpu_offload", "no_activation_offload", "trust_remote_code")


def command(settings: Settings) -> list[str]:
    """Its parts, each an option with its value, quoted for a shell."""
    defaults = Settings(settings.model, settings.data, settings.output, full=settings.full).completed()
    changed = [name for name in _GIVEN_IF_CHANGED if getattr(settings, name) != getattr(defaults, name)]
    parts = {name: f"{flag(name)} {shlex.quote(str(getattr(settings, name)))}" for name in (*_ALWAYS_GIVEN, *changed)}
    parts |= {"bits": "--full"} if settings.full else {}
    return ["colossal-lite finetune", *parts.values(), *(flag(name) for name in _SWITCHES if getattr(settings, name))]


def as_json(plan: Plan) -> dict[str, Any]:
    return {
        "model": plan.job.model,
        "parameters": plan.parameters,
        "gpus": plan.gpus,
        "gpu_memory": plan.gpu_memory,
        "host_memory": plan.host_memory,
        "link": plan.link,
        "usable_memory": usable_bytes(plan.gpu_memory),
        "seq_len": plan.job.max_length,
        "batch_size": plan.job.batch_size,
        "micro_batches": plan.micro_batches,
        "micro_batch_tokens": plan.micro_batch_tokens,
        "rows": [
            {
                name: getattr(row.settings, name)
                for name in ("plugin", "full", "bits", "memory", "context_size", "stages", "cpu_offload")
            }
            | asdict(row.needs)
            | {"seconds": row.seconds, "fits": row.fits, "command": " ".join(command(row.settings))}
            for row in plan.rows
        ],
        "command": plan.best and " ".join(command(plan.best.settings)),
        "advice": None if plan.best else _advice(plan),
        "notes": plan.notes,
    }


def as_text(plan: Plan) -> str:
    job = plan.job
    unit, unit_name = (_GIB, "GiB") if max(row.needs.peak for row in plan.rows) >= _GIB else (_MIB, "MiB")
    precision = "bf16" if job.precision == "auto" else job.precision
    header = (
        f"{job.model}: {plan.parameters:,} parameters, on {plan.gpus} x {_size(plan.gpu_memory)}, in {precision}. "
        f"A step takes {job.batch_size} x {job.max_length:,} tokens; under FSDP each GPU runs "
        f"{plan.micro_batches} x at most {plan.micro_batch_tokens:,}. Sizes are in {unit_name}, for the fullest GPU."
    )
    legend = (
        "base: the bits of the frozen weights under LoRA, or full fine-tuning. gather: FSDP's gathered weights and "
        "buffers. peak: the most that is held at once. sent: traffic a step. "
        + "host: what waits in host memory. " * any(row.needs.host for row in plan.rows)
        + "offload: lean, with --cpu-offload. " * any(row.settings.cpu_offload for row in plan.rows)
        + "/N: N stages, or N GPUs that share a sample. " * any(ranks_a_sample(row.settings) > 1 for row in plan.rows)
        + f"time: a rough guess at a step's seconds, at {GPU_SPEED / 1e12:g} TFLOP/s and "
        f"{plan.link / 1e9:g} GB/s between GPUs. "
        f"A row fits if its peak is within {_size(usable_bytes(plan.gpu_memory))}, which leaves "
        f"{_size(CONTEXT_BYTES)} for the CUDA context and {FRAGMENTATION:.0%} of the rest for fragmentation."
    )
    sections = [_paragraph(header), _table(plan.rows, unit), _paragraph(legend)]
    sections += [_paragraph(f"Note: {note}") for note in plan.notes]
    if plan.best is None:
        return "\n\n".join([*sections, _paragraph(_advice(plan))])
    lines = [""]
    for part in command(plan.best.settings):
        if lines[-1] and len(lines[-1]) + len(part) + 3 > _WIDTH:
            lines.append("   ")
        lines[-1] += f" {part}" if lines[-1] else f"  {part}"
    needs = plan.best.needs
    host = f", and {_size(needs.host * plan.gpus)} of host memory for all GPUs together" * bool(needs.host)
    lead = _paragraph(f"The fastest {_training(plan)} row that fits, with a peak of {_size(needs.peak)}{host}:")
    return "\n\n".join([*sections, lead, " \\\n".join(lines)])


def _table(rows: list[Row], unit: int) -> str:
    cells = [["plugin", "base", "memory", *_HEADINGS, "time", "fits"]]
    for row in rows:
        settings, amounts = row.settings, (*(size / unit for size in astuple(row.needs)), row.seconds)
        plugin = f"{settings.plugin}/{ranks_a_sample(settings)}".removesuffix("/1")
        setup = (
            plugin,
            "full" if settings.full else str(settings.bits),
            "offload" if settings.cpu_offload else settings.memory,
        )
        cells.append([*setup, *map(_figure, amounts), "yes" if row.fits else "no"])
    columns = [
        [f"{cell:{'>' if column[0] in (*_HEADINGS, 'time') else '<'}{max(map(len, column))}}" for cell in column]
        for column in zip(*cells, strict=True)
        if column[0] != "host" or any(row.needs.host for row in rows)
    ]
    return "\n".join(" ".join(line).rstrip() for line in zip(*columns, strict=True))


def _figure(amount: float) -> str:
    """In four characters."""
    if amount >= 9999.5:
        return f"{amount / 1e3:.0f}k" if amount < 999_500 else f"{amount / 1e6:.0f}M"
    return f"{amount:.{2 if amount < 9.995 else 1 if amount < 99.95 else 0}f}"


def _advice(plan: Plan) -> str:
    job, needs = plan.job, plan.smallest.needs
    length, usable = job.max_length or 0, usable_bytes(plan.gpu_memory)
    # Fewer tokens help only if the rest fits.
    shorter = needs.weights + needs.optimizer + needs.gathered < usable
    host = needs.host * plan.gpus
    lacking = f"{_size(host)} of host memory" * (host > (plan.host_memory or math.inf))
    remedies = [
        (plan.gpus_needed, f"{plan.gpus_needed} GPUs of this size"),
        (shorter and plan.micro_batch_tokens > length, f"--micro-tokens {length}"),
        (shorter, "a shorter --seq-len"),
        (job.full and job.optimizer == "adamw", "--optimizer adamw-8bit"),
        (job.full, "LoRA in place of --full"),
        (lacking, "more host memory"),
        (needs.peak > usable, f"GPUs with {_size(needs.peak / (1 - FRAGMENTATION) + CONTEXT_BYTES)} or more"),
    ]
    return (
        f"No {_training(plan)} row fits: the smallest needs {_size(needs.peak)}{lacking and f', and {lacking}'}. Try "
        f"{', '.join(remedy for applies, remedy in remedies if applies)}, or a smaller model."
    )


def _training(plan: Plan) -> str:
    return "full fine-tuning" if plan.job.full else "LoRA"


def _size(count: float) -> str:
    return f"{count / _GIB:.1f} GiB" if count >= _GIB else f"{count / _MIB:.0f} MiB"


def _paragraph(text: str) -> str:
    return textwrap.fill(text, _WIDTH, break_long_words=False, break_on_hyphens=False)
