"""Which of a record's fields hold the chat, the prompt and the answer."""

import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass

_CHATS = ("messages", "conversations", "conversation")
_PAIRS = (
    ("prompt", "completion"),
    ("prompt", "response"),
    ("question", "answer"),
    ("question", "response"),
    ("instruction", "output"),
    ("instruction", "response"),
    ("input", "output"),
)


@dataclass(frozen=True)
class Layout:
    """Field names as the file spells them. One of `chat`, `response` and `text` is set."""

    chat: str | None = None
    system: str | None = None
    prompt: str | None = None
    context: str | None = None
    response: str | None = None
    text: str | None = None
    tools: str | None = None

    @property
    def used(self) -> list[str]:
        return [name for name in vars(self).values() if name is not None]


@functools.lru_cache(maxsize=1024)
def fold(name: str) -> str:
    """A field's name without its case, padding and choice of word separator."""
    return re.sub(r"[\s_\-\u200b\ufeff]+", "_", name.casefold()).strip("_")


def listed(names: Iterable[str]) -> str:
    shown = [repr(name[:40]) for name in names]
    return ", ".join(shown[:12]) + ", ..." * (len(shown) > 12)


@dataclass(frozen=True)
class Fields:
    """The user's --prompt-field and --response-field."""

    prompt: str | None = None
    response: str | None = None

    def advice(self, names: Iterable[str]) -> str:
        found = f"found the fields {listed(names) or '(none)'}"
        if self.prompt is None and self.response is None:
            return (
                f"{found}, but a record needs messages, conversations, prompt and completion, question and answer, "
                "instruction and output, or text. Name other fields with --prompt-field and --response-field"
            )
        if self.response is None:
            return f"{found}, but need {self.prompt!r} and an answer. Check --prompt-field, and add --response-field"
        wanted = listed(name for name in (self.prompt, self.response) if name is not None)
        return f"{found}, but need {wanted}. Check --prompt-field and --response-field"


@functools.lru_cache(maxsize=256)
def find_layout(fields: Fields, names: tuple[str, ...]) -> Layout | None:
    """Raises ValueError where the names can be read in two ways."""

    def find(*wanted: str) -> str | None:
        for name in wanted:
            matches = [candidate for candidate in names if fold(candidate) == fold(name)]
            if name in (fields.prompt, fields.response) and matches.count(name) == 1:
                return name
            if len(matches) > 1:
                raise ValueError(f"the fields {listed(matches)} have the same name. Rename or remove one")
            if matches:
                return matches[0]
        return None

    if fields.prompt is not None or fields.response is not None:
        prompt = find(fields.prompt) if fields.prompt is not None else None
        response = find(fields.response) if fields.response is not None else None
        if fields.prompt is None:
            prompt = find(*(name for name, _ in _PAIRS if fold(name) != fold(response or "")))
        if fields.response is None:
            response = find(*(name for _, name in _PAIRS if fold(name) != fold(prompt or "")))
        if response is None or (prompt is None and fields.prompt is not None):
            return None
        if prompt is None:
            return Layout(text=response)
        if prompt == response:
            raise ValueError(f"--prompt-field and --response-field both name {prompt!r}. Name two fields")
    elif chat := find(*_CHATS):
        return Layout(chat=chat, system=find("system", "system_prompt"), tools=find("tools"))
    else:
        pairs = [(a, b) for first, second in _PAIRS if (a := find(first)) and (b := find(second))]
        if len(pairs) > 1 and find("instruction"):
            pairs = [pair for pair in pairs if fold(pair[0]) != "input"]
        if len(pairs) > 1:
            raise ValueError(
                f"both {'/'.join(pairs[0])} and {'/'.join(pairs[1])} could be the prompt and its answer. "
                "Choose with --prompt-field and --response-field"
            )
        if not pairs:
            return Layout(text=text) if (text := find("text")) else None
        prompt, response = pairs[0]

    def extra(*wanted: str) -> str | None:
        name = find(*wanted)
        return None if name in (prompt, response) else name

    context = extra("input", "context") if fold(prompt) == "instruction" else None
    system = extra("system", "system_prompt")
    return Layout(system=system, prompt=prompt, context=context, response=response, tools=extra("tools"))
