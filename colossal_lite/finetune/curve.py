"""The loss curve, as an SVG picture that any browser opens."""

import math
from typing import Any

_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 730, 44, 372
_MOST_POINTS = 600
_TRAINING, _HELD_OUT = "#2563eb", "#ea580c"


def loss_curve(records: list[dict[str, Any]], eval_loss_before: float | None) -> str:
    width = math.ceil(len(records) / _MOST_POINTS)
    groups = [records[start : start + width] for start in range(0, len(records), width)]
    training = [(group[-1]["step"], sum(record["loss"] for record in group) / len(group)) for group in groups]
    held_out = [] if eval_loss_before is None else [(0, eval_loss_before)]
    held_out += [(record["step"], record["eval_loss"]) for record in records if "eval_loss" in record]
    losses = [loss for _, loss in training + held_out if math.isfinite(loss)]
    steps, heights = _ticks(0, max(training[-1][0], 5)), _ticks(min(losses), max(losses))

    def x(step: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * step / steps[-1], 1)

    def y(loss: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * (loss - heights[0]) / (heights[-1] - heights[0]), 1)

    parts = ['<rect width="100%" height="100%" fill="white"/>']
    for loss in heights:
        parts.append(f'<path d="M{_LEFT} {y(loss)}H{_RIGHT}" stroke="#e5e7eb"/>')
        parts.append(f'<text x="{_LEFT - 8}" y="{y(loss) + 4}" text-anchor="end">{loss:g}</text>')
    parts += [f'<text x="{x(step)}" y="{_BOTTOM + 18}" text-anchor="middle">{step:g}</text>' for step in steps]
    parts.append(f'<text x="{(_LEFT + _RIGHT) / 2}" y="{_BOTTOM + 38}" text-anchor="middle">step</text>')
    for number, (label, colour, points) in enumerate(
        (("training", _TRAINING, training), ("held-out", _HELD_OUT, held_out))
    ):
        if points:
            line = " ".join(f"{x(step)},{y(loss)}" for step, loss in points)
            parts.append(f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="1.5"/>')
            parts.append(f'<text x="{_LEFT + 110 * number}" y="26" fill="{colour}">{label} loss</text>')
        if len(points) < 30:
            parts += [f'<circle cx="{x(step)}" cy="{y(loss)}" r="3" fill="{colour}"/>' for step, loss in points]
    opening = (
        '<svg xmlns="http://www.w3.org/2000/svg" width="760" height="420" font-family="sans-serif" font-size="13">'
    )
    return "\n".join([opening, *parts, "</svg>\n"])


def _ticks(low: float, high: float) -> list[float]:
    """About six round numbers, from `low` or below to `high` or above."""
    rough = max(high - low, 1e-3) / 6
    unit = 10 ** math.floor(math.log10(rough))
    spacing = next(unit * multiple for multiple in (1, 2, 5, 10) if unit * multiple >= rough)
    first = math.floor(low / spacing)
    return [spacing * count for count in range(first, max(math.ceil(high / spacing), first + 1) + 1)]
