"""What a run is: the content of run.json, of which each checkpoint has a copy."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Self

# What the runs had that were begun before there was such an option.
_BEFORE_THE_OPTION = {"--objective": "sft", "--adapter": None}


@dataclass(frozen=True)
class Record:
    """The first release stored `settings` alone."""

    settings: dict[str, Any]
    base: dict[str, str] | None = None
    # The local time that chat templates are shown.
    started: str | None = None
    # For each exported folder, the checksum of the trained weights that it was made from.
    exports: dict[str, str] = field(default_factory=dict)
    # The first release left subclasses of nn.Linear, such as Falcon's, unquantized. Its runs keep that base.
    quantizes_subclasses: bool = False
    # Nor did it quantize stacked experts, or adapt any that peft's "all-linear" leaves out.
    covers_experts: bool = False

    @classmethod
    def of_new_run(cls) -> Self:
        return cls({}, quantizes_subclasses=True, covers_experts=True)

    @classmethod
    def parse(cls, stored: Any) -> Self | None:
        """None if it is damaged."""
        try:
            record = cls(**{name: stored[name] for name in cls.__annotations__ if name in stored})
            texts = [record.settings["--model"], record.settings["--data"], *record.exports.values()]
            if record.base is not None:
                texts += [record.base["weights"], record.base["config"], record.base["code"]]
                datetime.fromisoformat(record.started or "")
        except (AttributeError, LookupError, TypeError, ValueError):
            return None
        return record if all(isinstance(text, str) for text in texts) else None

    @property
    def time(self) -> datetime | None:
        return datetime.fromisoformat(self.started) if self.base and self.started else None

    def changes(self, identity: dict[str, Any]) -> dict[str, str]:
        """A phrase for each option that differs. Not for --model, whose path says nothing."""
        earlier = _BEFORE_THE_OPTION | self.settings
        names = [name for name, value in identity.items() if earlier.get(name, value) != value]
        return {name: f"{name} was {earlier[name]}, now {identity[name]}" for name in names if name != "--model"}
