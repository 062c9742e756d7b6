"""A record's prompt and its answer as one list of messages. Functions raise ValueError with a cause, or Unusable."""

from typing import Any

from .entries import Account, Entry
from .layouts import REJECTED, USUAL_ANSWERS, Layout
from .messages import Message, as_context, as_messages, holds_messages, is_message, last_role, said, words
from .parts import is_part
from .preferences import as_transcript, has_rejected, take_preferred, take_side
from .values import as_text, is_blank, unpacked


class Conversation:
    """Takes the record's chat, or its prompt and its answer. An answer that the user has `named` is never replaced.

    `side` is "chosen" or "rejected" if the record is read as a pair.
    """

    def __init__(self, record: Entry, layout: Layout, *, named: bool, side: str | None = None) -> None:
        self._record, self._layout, self._account = record, layout, record.account
        self._has_turns, self._side = False, side
        self.is_ranked = False
        if layout.chat is not None:
            given = as_messages(record.pop(layout.chat), layout.chat, self._account)
        else:
            given = [] if layout.prompt is None else self._turns(layout.prompt, record.pop(layout.prompt), "user")
        answer = self._answer(given, named)
        self.is_ranked = self.is_ranked or has_rejected(record)
        # The message that further fields of the prompt are added to, if it isn't the user's first.
        self.prompt = given[-1] if given and layout.chat is None and not _has_prompt(answer) else None
        self.messages = given if answer is None else self._joined(given, answer)
        if self.is_ranked and side is None:
            self._account.remark("In {} with several answers, only the preferred one is trained on")
            if answer is None or _has_prompt(answer):
                self._leave_out_what_both_share()

    def _turns(self, name: str, value: Any, role: str, *, may_be_packed: bool = True) -> list[Message]:
        """A field of text, of a message or of a list of messages, which a table's cell holds as JSON."""
        if isinstance(value, str) and value[:1].isalnum():
            return [said(role, value, self._account)]
        inside = unpacked(value) if may_be_packed else value
        if is_message(inside):
            inside = [inside]
        elif isinstance(value, list) and value and is_part(value[0]):
            inside = [{"role": role, "content": value}]
        elif not holds_messages(inside) and not (isinstance(value, list) and value and isinstance(value[0], dict)):
            return [said(role, as_text(value, repr(name)), self._account)]
        self._has_turns = True
        return as_messages(inside, name, self._account)

    def _answer(self, given: list[Message], named: bool) -> list[Message] | None:
        """None where the chat has its own answers."""
        record, response = self._record, self._layout.response
        is_asking = self._layout.chat is not None and last_role(given) == "user"
        if is_asking and not is_blank(value := record.peek(*USUAL_ANSWERS)):
            is_answer = not isinstance(value, list | dict) or holds_messages(value) or is_message(value)
            response = record.find(*USUAL_ANSWERS) if is_answer else None
        needed = response is None and (is_asking or self._layout.chat is None)
        if self._side and (rival := take_side(record, self._side, needed=needed, named=named)):
            return self._ranked(given, *rival)
        if not named and record.left.keys() - {response} and (best := take_preferred(record, needed=needed)):
            return self._ranked(given, *best)
        if response is None:
            return [] if needed and (self._layout.chat is None or has_rejected(record)) else None
        # After a plain prompt, an answer that spells out messages is what the model should write.
        packed = self._has_turns or is_asking or has_rejected(record)
        return self._turns(response, record.pop(response), "assistant", may_be_packed=packed)

    def _ranked(self, given: list[Message], name: str, value: Any) -> list[Message]:
        self.is_ranked = True
        answer = self._turns(name, as_transcript(value), "assistant")
        if not given and not _has_prompt(answer):
            raise ValueError(f"found no prompt for {name!r}. Name it with --prompt-field")
        return answer

    def _joined(self, given: list[Message], answer: list[Message]) -> list[Message]:
        asked, whole = words(given), words(answer)
        is_finished = self._layout.chat is not None and last_role(given) == "assistant"
        if is_finished and not (whole[: len(asked)] == asked != whole):
            given.pop()
            if [asked.pop()] != whole[-1:] and self._side != "rejected":
                self._account.remark("In {}, the preferred answer takes the place of the chat's last one")
        # The answer's field may hold the whole chat, prompt and all.
        if _has_prompt(answer) and asked and (whole[: len(asked)] == asked or (len(asked) == 1 and asked[0] in whole)):
            as_context([message for message in answer if message["role"] != "system"][: len(asked)])
            systems = {message["content"] for message in answer if message["role"] == "system"}
            given = [message for message in given if message["role"] == "system" and message["content"] not in systems]
        return as_context(given) + answer

    def _leave_out_what_both_share(self) -> None:
        """A preference says nothing about the answers that come before the two chats part."""
        turns = [message for message in self.messages if message["role"] != "system"]
        shared = max((index + 1 for index, message in enumerate(turns) if message["role"] == "user"), default=0)
        name = self._record.find(*REJECTED) or ""
        if holds_messages(rejected := as_transcript(unpacked(self._record.left.get(name)))):
            pairs = zip(words(as_messages(rejected, name, Account())), words(turns), strict=False)
            shared = next((index for index, (theirs, ours) in enumerate(pairs) if theirs != ours), 0) or shared
        as_context(turns[:shared])


def _has_prompt(answer: list[Message] | None) -> bool:
    return answer is not None and bool(answer) and answer[0]["role"] in ("system", "user")
