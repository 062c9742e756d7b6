"""Draws the analyser's 256×256 tables."""

import torch
from torch import Tensor

from ..plots import svg_figure


def heat_map_svg(scheme: str, tables: dict[str, dict[str, Tensor]], name: str | None) -> bytes:
    """Of parameter `name`, or of all together, on a log scale. Cells that were never used stay blank."""
    chosen, zeros = tables.values() if name is None else [tables[name]], torch.zeros(256, 256, dtype=torch.float64)
    counts = sum((table["counts"] for table in chosen), zeros)
    panels = {"count": counts.where(counts > 0, torch.nan)}
    for kind in ("absolute", "relative"):
        panels[f"mean {kind} error"] = sum((table[f"{kind}_error"] for table in chosen), zeros) / counts
    with svg_figure(4.2 * len(panels), 4) as (figure, svg):
        figure.suptitle(f"{scheme}: {name or 'all parameters'}", parse_math=False)
        for axes, (label, table) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
            positive = table[table.isfinite() & (table > 0)]
            low, high = map(float, positive.aminmax()) if len(positive) else (1, 1)
            cells = table.clamp_min(low).numpy()
            image = axes.imshow(cells, norm="log", vmin=low, vmax=high, origin="lower", interpolation="none")
            axes.set(title=label, xlabel="second moment code", ylabel="first moment code")
            figure.colorbar(image)
    return svg.getvalue()
