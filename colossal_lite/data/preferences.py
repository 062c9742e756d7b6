"""Among a record's several answers, the one that it prefers, and the one that it rejects."""

import re
from typing import Any

from .entries import Entry, Unusable
from .flags import as_flag, as_number
from .layouts import ANSWERS, CANDIDATES, CHOSEN, NUMBERED, REJECTED, fold, listed
from .values import is_blank, unpacked

_POINTERS = ("better_response_id", "safer_response_id", "winner", "preference", "choice", "label", *CHOSEN)
_SCORES = ("score", "overall_score", "reward", "rating")
_NO_PREFERENCE = "with no clear preference among the answers"
_TRANSCRIPT = re.compile(r"(?:^\s*|\n\n)(Human|Assistant): ?")


def has_rejected(record: Entry) -> bool:
    """Whether there is a rejected answer, and not just a flag of that name."""
    if (name := record.find(*REJECTED)) is None or is_blank(value := record.left[name]):
        return False
    return as_flag(value) is None or fold(name) != "rejected" or _are_verdicts(record.peek(*CHOSEN), value)


def _are_verdicts(chosen: Any, rejected: Any) -> bool:
    """Two answers such as "No" and "Yes". Flags come as true and false, or as numbers."""
    return all(isinstance(value, str) and fold(value) in ("yes", "no") for value in (chosen, rejected))


def take_preferred(record: Entry, *, needed: bool) -> tuple[str, Any] | None:
    """The best answer's field and value. It is `needed` where the record has no other answer."""
    if needed and len(numbered := _numbered(record)) > 1:
        name = _pointed_at(record, numbered)
        return name, record.pop(name)
    if (chosen := record.find(*CHOSEN)) and not is_blank(record.left[chosen]):
        is_answer = as_flag(record.left[chosen]) is None
        if has_rejected(record) or (needed and (is_answer or record.find(*REJECTED))):
            if as_flag(record.peek(*REJECTED)) is not None:  # It would be read as a flag next.
                record.account.unused[str(record.find(*REJECTED))] = None
                record.take(*REJECTED)
            return chosen, record.pop(chosen)
    if needed and (several := record.find(*CANDIDATES)) and not is_blank(record.left[several]):
        return several, _best(record, several)
    return None


def take_side(record: Entry, side: str, *, needed: bool, named: bool) -> tuple[str, Any] | None:
    """The field and value of one answer of a pair. None if the chosen one is found as it is without a rival."""
    chosen, rejected = record.peek(*CHOSEN), record.peek(*REJECTED)
    numbered = _numbered(record) if needed else {}
    # Answers such as "0" and "No" look like flags, which they are only beside another answer.
    are_answers = not (is_blank(chosen) or is_blank(rejected)) and (needed or as_flag(chosen) is None)
    if side == "chosen" and (named or len(numbered) > 1 or not are_answers):
        return None
    if len(numbered) == 2:
        (name,) = set(numbered.values()) - {_pointed_at(record, numbered)}
        return name, record.pop(name)
    if len(numbered) < 2 and (are_answers or has_rejected(record)):
        own, other = (CHOSEN, REJECTED) if side == "chosen" else (REJECTED, CHOSEN)
        record.take(*other)
        return (name := str(record.find(*own))), record.pop(name)
    if (several := record.find(*CANDIDATES)) and isinstance(unpacked(record.left[several]), list):
        return several, _best(record, several, worst=True)
    if record.has(*REJECTED) and is_blank(rejected):
        raise Unusable("with no rejected answer")
    raise ValueError(
        "--objective dpo needs a preferred and a rejected answer in each record, and found no rejected one. "
        "Store the two as 'chosen' and 'rejected'"
    )


def _numbered(record: Entry) -> dict[str, str]:
    return {match[1]: name for name in record.left if (match := NUMBERED.fullmatch(fold(name)))}


def as_transcript(value: Any) -> Any:
    """The messages of a text in the style of Anthropic's hh-rlhf; any other value as it is."""
    if not isinstance(value, str) or not _TRANSCRIPT.match(value):
        return value
    pieces = _TRANSCRIPT.split(value)
    return [{"role": role, "content": text} for role, text in zip(pieces[1::2], pieces[2::2], strict=True)]


def _undecided(names: list[str]) -> ValueError:
    return ValueError(
        f"can't tell which answer in {listed(names)} is to be trained on. Name its field with --response-field, "
        "or store the best one as 'chosen'"
    )


def _pointed_at(record: Entry, answers: dict[str, str]) -> str:
    verdicts: set[str | None] = set()
    for pointer in filter(None, map(record.find, _POINTERS)):
        verdict = fold(str(record.left[pointer]))
        match = NUMBERED.fullmatch(verdict)
        key = match[1] if match else verdict.removeprefix("model")
        # A bare number could count from 0 or from 1, unless the fields start at 0.
        if key in answers and (match or key.isalpha() or "0" in answers):
            verdicts.add(answers[key])
        elif verdict.startswith("tie"):
            verdicts.add(None)
        else:
            continue
        record.pop(pointer)
    if not verdicts:
        raise _undecided(list(answers.values()))
    if len(verdicts) > 1 or (best := verdicts.pop()) is None:
        raise Unusable(_NO_PREFERENCE)
    return best


def _best(record: Entry, name: str, worst: bool = False) -> Any:
    items = unpacked(record.pop(name))
    if isinstance(items, dict) and isinstance(items.get("text"), list):  # SQuAD's are all right.
        with Entry(items, name, record.account) as spans:
            if not (texts := spans.take("text")):
                raise Unusable("with no answer")
            return texts[0]
    if not isinstance(items, list) or not items:
        raise _undecided([name])
    if not all(isinstance(item, dict) for item in items):
        scores = unpacked(record.take("scores", "rewards", "ratings"))
        scores = scores if isinstance(scores, list) and len(scores) == len(items) else [None] * len(items)
        return items[_highest(list(map(as_number, scores)), name, worst)]
    merits = [_merit(Entry(item, "", record.account)) for item in items]
    with Entry(items[_highest(merits, name, worst)], f"{name}[]", record.account) as best:
        best.take("preference_label", "rank", *_SCORES)
        if (answer := best.take(*ANSWERS, "text", "content")) is None:
            raise _undecided([name])
        return answer


def _merit(candidate: Entry) -> float | None:
    if label := candidate.peek("preference_label"):
        return float(label == "preferred")
    rank = as_number(candidate.peek("rank"))
    return as_number(candidate.peek(*_SCORES)) if rank is None else -rank


def _highest(merits: list[float | None], name: str, worst: bool) -> int:
    known = [merit for merit in merits if merit is not None]
    if len(merits) > 1 and len(known) < len(merits):
        raise _undecided([name])
    if worst and len(set(known)) < 2:
        raise Unusable(_NO_PREFERENCE)
    return known.index(min(known) if worst else max(known)) if known else 0
