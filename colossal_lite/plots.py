"""Figures as SVG, without pyplot's windows and global figures."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

# Text stays text, and the same figure gives the same file.
_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "colossal_lite"}


@contextmanager
def svg_figure(width: float, height: float) -> Iterator[tuple[Any, io.BytesIO]]:
    """A figure of so many inches to draw on, and the buffer that holds it after the block."""
    import matplotlib.figure
    import matplotlib.style

    with matplotlib.style.context(["default", _STYLE]):
        figure, svg = matplotlib.figure.Figure((width, height), layout="constrained"), io.BytesIO()
        yield figure, svg
        figure.savefig(svg, format="svg", metadata={"Date": None})
