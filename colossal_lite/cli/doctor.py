"""`colossal-lite doctor`: whether this machine trains correctly."""

import json
from dataclasses import asdict
from typing import Annotated

import typer
from typer import Option

from ..errors import printable

_NAME_WIDTH = 28


def doctor(
    nproc: Annotated[int | None, Option(min=1, help="Ranks to start; one a GPU, or 2 without any.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object at the end.")] = False,
) -> None:
    """Check that this machine trains correctly, and measure it. Needs no download; also runs under torchrun."""
    from ..doctor.supervisor import supervising

    with supervising(nproc) as supervisor:
        results = []
        for result in supervisor.results():
            results.append(result)
            if supervisor.speaks and not as_json:
                print(printable(f"{result.status:8}{result.name:{_NAME_WIDTH}}{result.detail}"), flush=True)
        failed = [result.name for result in results if result.status == "failed"]
        if supervisor.speaks and as_json:
            print(json.dumps({"checks": [asdict(result) for result in results]}, indent=2), flush=True)
        elif supervisor.speaks:
            print(f"\nFailed: {', '.join(failed)}." if failed else "\nNo check failed.", flush=True)
    raise typer.Exit(1 if failed else 0)
