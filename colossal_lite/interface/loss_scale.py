from dataclasses import dataclass

_GROWTH_INTERVAL = 2000


@dataclass
class LossScale:
    """Keeps fp16 gradients out of underflow, on the schedule of torch's GradScaler."""

    value: float = 2.0**16
    clean_steps: int = 0
    # What the last backward used: one loss may feed several optimizers, and the first one's step may change `value`.
    applied: float = 1.0

    def update(self, overflowed: bool) -> float:
        """Returns the factor by which the scale changed."""
        self.clean_steps = 0 if overflowed else (self.clean_steps + 1) % _GROWTH_INTERVAL
        factor = 1.0 if self.clean_steps else 0.5 if overflowed else 2.0
        if self.value * factor < 2.0**-14:
            raise FloatingPointError(
                "The gradients aren't finite at any loss scale. Use bf16, or a lower learning rate."
            )
        if self.value * factor > 2.0**32:
            return 1.0
        self.value *= factor
        return factor
