"""`colossal-lite finetune`. Its options are the fields of `Settings`."""

import inspect
from typing import Any

import typer

from ..finetune.settings import Settings


def finetune(**options: Any) -> None:
    """Fine-tune a language model, by default with sharded QLoRA, and export the adapter."""
    settings = Settings(**options).completed()
    from ..finetune.launcher import run

    raise typer.Exit(run(settings))


finetune.__signature__ = inspect.signature(Settings)  # type: ignore[attr-defined]
finetune.__annotations__ = Settings.__annotations__
