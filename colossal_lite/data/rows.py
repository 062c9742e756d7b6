"""One row as a record: {"messages": [...]}, perhaps with "tools", or {"text": ...}."""

import json
from typing import Any

from .conversations import Conversation
from .entries import Account, Entry, Unusable
from .flags import obey_record_flags
from .layouts import Fields, Layout
from .messages import Message
from .pairs import continued_text
from .shapes import shaped
from .surroundings import surrounded
from .text import MAX_RECORD_CHARS, TOO_LARGE
from .tool_forms import take_tools
from .values import as_text, is_blank

Record = dict[str, Any]


def is_answer(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


class Row:
    """Methods raise ValueError with a cause, or Unusable. Leaving `fields` as a `with` block names the unused ones."""

    def __init__(self, value: Any, options: Fields, account: Account, side: str | None = None) -> None:
        self.values, self.layout = shaped(value, options, account)
        if side and (name := continued_text(self.values, self.layout, side)):
            account.remark("In {} with no prompt, the two answers are plain text, and their common start is the prompt")
            self.layout = Layout(text=name)
        elif side and self.layout.text is not None:
            raise ValueError(
                "--objective dpo needs a prompt with a preferred and a rejected answer, but this record is plain "
                "text. Store them as 'prompt', 'chosen' and 'rejected'"
            )
        self.fields = Entry(self.values, "", account)
        self._account = account
        self._named = self._take_named(options.contexts, self.layout)
        self._conversation = None
        if self.layout.text is not None:
            self._text = as_text(self.fields.pop(self.layout.text), repr(self.layout.text))
            if filled := [name for name, value in self._named.items() if not is_blank(value)]:
                raise ValueError(
                    f"--context-field {filled[0]!r} goes into a prompt, but this record is plain text. "
                    "Name the prompt and the answer with --prompt-field and --response-field"
                )
        else:
            self._conversation = Conversation(self.fields, self.layout, named=options.response is not None, side=side)

    @property
    def turns(self) -> list[Message]:
        """The messages of the chat, or of the prompt and the answer, as the row has them."""
        return self._conversation.messages if self._conversation else []

    def _take_named(self, contexts: tuple[str, ...], layout: Layout) -> dict[str, Any]:
        named = {}
        for wanted in contexts:
            name = wanted if wanted in self.fields.left else self.fields.find(wanted)
            if name is not None and name in (layout.chat, layout.response, layout.text):
                raise ValueError(f"--context-field names {name!r}, which holds what is trained on. Name another field")
            if name is not None and name not in layout.used:
                named[name] = self.fields.pop(name)
        return named

    def record(self, *, label_is_flag: bool, answer_is_text: bool) -> Record:
        record: Record
        if self._conversation is None:
            obey_record_flags(self.fields, [], label_is_flag=False)
            record = {"text": self._text}
        else:
            messages, tools = self.turns[:], self._account.tools
            if self.fields.left or self._named:
                turns, messages = messages, surrounded(self._conversation, self.fields, self.layout, self._named)
                tools = take_tools(self.fields, self.layout.tools) + self._account.tools
                obey_record_flags(self.fields, turns, label_is_flag=label_is_flag)
            if answer_is_text and not tools and (text := lone_answer(messages)):
                self._account.remark("With no prompt in the file, the answer of {} is trained on as plain text")
                record = {"text": text}
            else:
                record = {"messages": self._trainable(messages), **({"tools": tools} if tools else {})}
        if not record.get("text", "chat").strip():
            raise Unusable("with no text")
        _check(record)
        return record

    def _trainable(self, messages: list[Message]) -> list[Message]:
        prompted, last, passed_over = False, None, False
        for index, message in enumerate(messages):
            said = bool(message["content"].strip() or message.get("tool_calls"))
            if is_answer(message) and said and prompted:
                last = index
            elif is_answer(message):
                message["weight"], passed_over = 0, True
            prompted = prompted or (said and message["role"] != "assistant")
        if last is None:
            if messages and messages[-1].get("weight") == 0 and not passed_over:
                raise Unusable("with no answer that is to be trained on")
            raise Unusable("with no answer" if prompted or not messages else "with no prompt")
        if passed_over:
            self._account.remark("In {}, an answer that is empty or has no prompt isn't trained on")
        if last < len(messages) - 1:
            self._account.remark("In {}, the messages after the last answer are left out")
        return messages[: last + 1]


def lone_answer(messages: list[Message]) -> str | None:
    """The text of a chat that is one answer to nothing, as ms-swift and XTuner store text for pre-training."""
    if messages and all(message["role"] == "user" and not message["content"] for message in messages[:-1]):
        return (
            messages[-1]["content"] if messages[-1].keys() == {"role", "content"} and is_answer(messages[-1]) else None
        )
    return None


def _check(record: Record) -> None:
    """What holds for every source: the tokenizer can take the record, and it can be written as JSON."""
    size = 0
    for part in (record, *record.get("messages", ())):
        for name, value in part.items():
            if name in ("messages", "role", "weight"):
                continue
            try:
                text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, separators=(",", ":"))
                if not text.isascii():
                    text.encode()
            except UnicodeEncodeError as error:
                half = ascii(error.object[error.start])
                raise ValueError(f"the text holds {half}, half of a character such as an emoji. Remove it") from None
            except TypeError as error:
                raise ValueError(f"a tool or tool call can't be written as JSON ({error})") from None
            size += len(text)
    # Twice, as the usual form of a tool call is longer than some that a file within the limit may have.
    if size > MAX_RECORD_CHARS * (1 + any("tool_calls" in message for message in record.get("messages", ()))):
        raise ValueError(TOO_LARGE)
