"""The loss curve, as an SVG picture that any browser opens."""

from typing import Any

from ..plots import svg_figure


def loss_curve(records: list[dict[str, Any]], eval_loss_before: float | None) -> bytes:
    training = {record["step"]: record["loss"] for record in records}
    held_out = {} if eval_loss_before is None else {0: eval_loss_before}
    held_out |= {record["step"]: record["eval_loss"] for record in records if "eval_loss" in record}
    with svg_figure(7.6, 4.2) as (figure, svg):
        axes = figure.subplots(subplot_kw={"xlabel": "step"})
        for name, losses in (("training", training), ("held-out", held_out))[: 1 + bool(held_out)]:
            style = "o-" if len(losses) < 30 else "-"
            axes.plot(list(losses), list(losses.values()), style, label=f"{name} loss", gid=name)
        axes.grid(axis="y")
        axes.legend(loc="upper right")
    return svg.getvalue()
