"""The command line. Commands import torch and transformers only when they need them."""

import os
import sys
from typing import Annotated

import typer

from .. import __version__
from ..finetune.errors import UserError, printable
from .finetune import finetune
from .inspect import inspect

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command()(finetune)
app.command()(inspect)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"colossal-lite {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Fine-tune language models on one or many devices."""


def main() -> None:
    try:
        try:
            app(prog_name="colossal-lite")
        finally:
            sys.stdout.flush()
    except UserError as error:
        # Under torchrun every rank has made the same mistake.
        if os.environ.get("LOCAL_RANK", "0") == "0":
            print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2)
    except BrokenPipeError:
        # Python flushes again at exit, and would complain again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
