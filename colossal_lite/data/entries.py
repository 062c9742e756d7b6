"""An object whose fields are taken one by one, so that whatever is left can be named."""

import functools
from dataclasses import dataclass, field
from typing import Any

from .layouts import fold, listed

MAX_MESSAGES = 1_000_000


@functools.lru_cache(maxsize=256)
def _folded(names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(map(fold, names))


class Unusable(Exception):
    """The record is well formed, but has nothing to learn from."""


@dataclass
class Account:
    """What reading one record left out or decided. Remarks are sentences for `Notes.count`."""

    unused: dict[str, None] = field(default_factory=dict)
    remarks: dict[str, None] = field(default_factory=dict)
    tools: list[Any] = field(default_factory=list)
    _made: int = 0

    def remark(self, sentence: str) -> None:
        self.remarks[sentence] = None

    def count_message(self) -> None:
        """A message may take 4 characters in a file and 200 bytes here, so it needs a limit of its own."""
        self._made += 1
        if self._made > MAX_MESSAGES:
            raise ValueError(f"the record is over the limit of {MAX_MESSAGES:,} messages and tool calls. Split it")


class Entry:
    """Names match in any spelling, and a null is an absent field. Leaving a `with` block names what wasn't taken."""

    def __init__(self, item: dict[Any, Any], path: str, account: Account) -> None:
        self.left = {str(name): value for name, value in item.items() if value is not None}
        self.path, self.account, self._item = path, account, item
        self._spellings = {fold(name): name for name in self.left}
        self._has_twins = len(self._spellings) < len(self.left)

    def __enter__(self) -> "Entry":
        return self

    def __exit__(self, *_: object) -> None:
        self.name_the_rest()

    def name_the_rest(self) -> None:
        for name in self.left:
            self.account.unused[self.path_of(name)] = None

    def path_of(self, name: str) -> str:
        return f"{self.path}.{name}" if self.path else name

    def has(self, *wanted: str) -> bool:
        """Whether one of these fields was there at all, if only as a null."""
        return any(fold(str(name)) in _folded(wanted) for name in self._item)

    def find(self, *wanted: str) -> str | None:
        """The spelling of the first of these fields that is still here."""
        if not self.left or self._spellings.keys().isdisjoint(_folded(wanted)):
            return None
        for folded in _folded(wanted):
            if (name := self._spellings.get(folded)) in self.left:
                if self._has_twins:
                    twins = [other for other in self.left if fold(other) == folded]
                    if any(self.left[other] != self.left[name] for other in twins):
                        raise ValueError(f"the fields {listed(twins)} have the same name. Keep one")
                return name
        return None

    def peek(self, *wanted: str) -> Any:
        return None if (name := self.find(*wanted)) is None else self.left[name]

    def take(self, *wanted: str) -> Any:
        return None if (name := self.find(*wanted)) is None else self.left.pop(name)

    def pop(self, name: str | None) -> Any:
        """Take the field of exactly this spelling."""
        return None if name is None else self.left.pop(name, None)

    def inner(self, *wanted: str) -> "Entry | None":
        """Take the first of these fields, if it is an object."""
        name = self.find(*wanted)
        if name is None or not isinstance(self.left[name], dict):
            return None
        return Entry(self.left.pop(name), self.path_of(name), self.account)
