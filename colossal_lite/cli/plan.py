"""`colossal-lite plan`: whether a job fits, before anything is downloaded or started."""

import io
import json
import re
import sys
from typing import Annotated, Literal

from typer import Option

from ..errors import UserError, printable
from ..finetune.settings import Settings

_MOST = 1 << 16


def plan(
    model: Annotated[str, Option(metavar="NAME_OR_DIR", help="A causal language model. Only its config is read.")],
    gpu_memory: Annotated[str, Option(metavar="SIZE", help="Of one GPU, such as 24GB. GB is read as GiB.")],
    gpus: Annotated[int, Option(min=1, max=_MOST, help="GPUs, one a rank.")] = 1,
    host_memory: Annotated[
        str | None, Option(metavar="SIZE", help="Free for offload, on all hosts together; no limit by default.")
    ] = None,
    link: Annotated[
        str, Option(metavar="pcie|nvlink|RATE", help="The slowest between the GPUs. A rate is such as 1Gbit or 2GB/s.")
    ] = "pcie",
    context_size: Annotated[int, Option(min=1, help="GPUs that share a sample; by default as few as fit.")] = 1,
    max_length: Annotated[
        int | None,
        Option("--seq-len", "--max-length", min=2, max=1 << 24, help="Tokens a sample; 2048, or the model's limit."),
    ] = None,
    batch_size: Annotated[int, Option(min=1, max=_MOST, help="Samples a step, over all ranks.")] = Settings.batch_size,
    micro_tokens: Annotated[
        int, Option(min=1, max=_MOST // 2, help="Most tokens a rank takes at once.")
    ] = Settings.micro_tokens,
    full: Annotated[bool, Option("--full", help="Recommend a way to train every weight, not an adapter.")] = False,
    lora_rank: Annotated[int | None, Option(min=1, max=4096, help="16 by default.")] = None,
    lora_targets: Annotated[str | None, Option(help="Module names, with commas; all-linear by default.")] = None,
    optimizer: Annotated[Literal["adamw", "adamw-8bit"], Option()] = "adamw",
    precision: Annotated[Literal["auto", "bf16", "fp16", "fp32"], Option(help="auto is taken to be bf16.")] = "auto",
    trust_remote_code: Annotated[
        bool, Option("--trust-remote-code", help="Run the Python code that comes with the model.")
    ] = False,
    data: Annotated[str, Option(metavar="FILE", help="Only goes into the printed command.")] = "data.jsonl",
    output: Annotated[str, Option(metavar="DIR", help="Only goes into the printed command.")] = "output",
    as_json: Annotated[bool, Option("--json", help="Print JSON, with sizes in bytes.")] = False,
) -> None:
    """Estimate each GPU's memory, traffic and time for every way to fine-tune a model, and print the command to run."""
    job = Settings(**{name: value for name, value in locals().items() if name in Settings.__annotations__})
    memory, host = parse_size(gpu_memory), None if host_memory is None else parse_size(host_memory, "--host-memory")
    job.completed()
    from ..planning import report
    from ..planning.plan import make_plan
    from ..planning.timing import LINKS

    result = make_plan(job, gpus, memory, host, LINKS.get(link.strip().lower()) or parse_rate(link))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    print(json.dumps(report.as_json(result), indent=2) if as_json else printable(report.as_text(result)))


def parse_size(text: str, option: str = "--gpu-memory") -> int:
    """In powers of two, as GPUs are sold and as nvidia-smi reports them."""
    match = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?) *([MGT])(?:I?B)?", text.strip().upper())
    size = int(float(match[1]) * 1024 ** ("MGT".index(match[2]) + 2)) if match else 0
    if not size:
        raise UserError(f"{option} takes a size above 0 with its unit, such as 24GB or 23028MiB, got {text!r}.")
    return size


def parse_rate(text: str) -> float:
    """In bytes a second. As on a data sheet, B is a byte, b a bit, and the prefixes are powers of ten."""
    match = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?) *([KMGT])(BIT|BE|B)(?:/S|PS)?", text.strip(), re.IGNORECASE)
    if not match or not float(match[1]):
        raise UserError(f"--link takes pcie, nvlink, or a rate above 0 such as 1Gbit or 2GB/s, got {text!r}.")
    return float(match[1]) * 1000 ** ("KMGT".index(match[2].upper()) + 1) / (1 if match[3] == "B" else 8)
