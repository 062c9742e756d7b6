"""Turns what went wrong on a rank into a message that names the fix."""

import re

from .errors import UserError, brief
from .settings import Settings

_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|cannot allocate memory|bad_alloc", re.IGNORECASE)
_TIMED_OUT = re.compile(r"timed out|timeout", re.IGNORECASE)
_DISCONNECTED = re.compile(
    r"connection (closed|reset)|broken pipe|read error|failed to recv|remote process exited", re.IGNORECASE
)
LOST_A_RANK = "Lost contact with another rank"


def explain(error: BaseException, settings: Settings) -> str | None:
    """None for what can only be a bug, which deserves its traceback."""
    text, resume = str(error), "Run the same command to resume from the last checkpoint."
    if isinstance(error, UserError):
        return text
    if isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(text):
        return f"Out of memory. {memory_advice(settings)}"
    if isinstance(error, RuntimeError) and _TIMED_OUT.search(text):
        return (
            f"{LOST_A_RANK}: no answer within {settings.timeout:g} s (--timeout). The link between the hosts is down, "
            f"or a rank is stuck. {resume}"
        )
    if isinstance(error, RuntimeError) and _DISCONNECTED.search(text):
        return f"{LOST_A_RANK}: it died, or the connection broke. {resume}"
    return f"{brief(error)}. {resume}" if isinstance(error, OSError) else None


def memory_advice(settings: Settings) -> str:
    options = [
        ("--memory lean", settings.memory != "lean"),
        ("a lower --micro-tokens and --max-length", True),
        (
            "--plugin fsdp-qlora with --bits 4",
            not settings.full and (settings.plugin, settings.bits) != ("fsdp-qlora", 4),
        ),
        ("--plugin fsdp", settings.full and settings.plugin == "ddp"),
        ("--optimizer adamw-8bit", settings.optimizer == "adamw"),
        ("--cpu-offload", settings.plugin != "ddp" and not settings.cpu_offload),
    ]
    advice = ", ".join(option for option, helps in options if helps)
    return f"Try {advice}, or more ranks. `colossal-lite plan` shows what fits."
