"""Draws the analyser's 256×256 tables."""

from torch import Tensor

from ..plots import svg_figure


def heat_map_svg(title: str, panels: dict[str, Tensor]) -> bytes:
    """One panel for each table, coloured on a log scale. Cells that are NaN stay blank."""
    with svg_figure(4.2 * len(panels), 4) as (figure, svg):
        figure.suptitle(title, parse_math=False)
        for axes, (label, table) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
            positive = table[table.isfinite() & (table > 0)]
            low, high = map(float, positive.aminmax()) if len(positive) else (1, 1)
            cells = table.clamp_min(low).numpy()
            image = axes.imshow(cells, norm="log", vmin=low, vmax=high, origin="lower", interpolation="none")
            axes.set(title=label, xlabel="second moment code", ylabel="first moment code")
            figure.colorbar(image)
    return svg.getvalue()
