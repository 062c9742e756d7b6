"""What the user passes for a step, checked and as arrays on the host."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash

IGNORED = -100
_FORM = "a mapping with 'input_ids' and 'labels', or a list of those"


class Sample(NamedTuple):
    """Nothing predicts a first token, so its label is always IGNORED."""

    ids: np.ndarray
    labels: np.ndarray

    @property
    def label_count(self) -> int:
        return int((self.labels != IGNORED).sum())


class Item(NamedTuple):
    given: Any
    samples: list[Sample]

    @property
    def labelled(self) -> list[Sample]:
        """The others needn't be run."""
        return [sample for sample in self.samples if sample.label_count]

    def shaped(self, parts: list[Any]) -> Any:
        """`parts` has one for each sample."""
        return parts[0] if isinstance(self.given, Mapping) else parts


def read_items(items: Iterable[Any], vocabulary: float = math.inf) -> list[Item]:
    if isinstance(items, Mapping | torch.Tensor | str):
        raise TypeError(f"items must be a list, with each {_FORM}. Got {type(items).__name__}: don't collate them.")
    read = []
    for index, item in enumerate(items):
        if isinstance(item, list | tuple):
            samples = [_sample(member, f"items[{index}][{at}]", vocabulary) for at, member in enumerate(item)]
        else:
            samples = [_sample(item, f"items[{index}]", vocabulary)]
        read.append(Item(item, samples))
    return read


def read_prompts(prompts: Iterable[Any], vocabulary: float) -> list[np.ndarray]:
    read = [_token_ids(prompt, f"prompts[{index}]", vocabulary) for index, prompt in enumerate(prompts)]
    if (empty := next((index for index, prompt in enumerate(read) if not len(prompt)), None)) is not None:
        raise ValueError(f"prompts[{empty}] is empty. Give it at least the start token.")
    return read


def split_by_item(values: torch.Tensor, members: list[Item]) -> list[Any]:
    """`values` has one for each label. The parts are copies, which may be changed in place."""
    parts = iter(values.split([sample.label_count for item in members for sample in item.samples]))
    return [item.shaped([next(parts).clone() for _ in item.samples]) for item in members]


def digest(facts: Any, arrays: Iterable[np.ndarray]) -> int:
    state = xxhash.xxh3_64(repr(facts).encode())
    for array in arrays:
        state.update(len(array).to_bytes(8) + array.tobytes())
    return state.intdigest() >> 1


def _sample(value: Any, name: str, vocabulary: float) -> Sample:
    if not isinstance(value, Mapping) or "input_ids" not in value or "labels" not in value:
        found = f"has the keys {list(value)}" if isinstance(value, Mapping) else f"is a {type(value).__name__}"
        raise TypeError(f"{name} {found}. An item is {_FORM}.")
    ids = _token_ids(value["input_ids"], f"{name}['input_ids']", vocabulary)
    labels = _token_ids(value["labels"], f"{name}['labels']", vocabulary, IGNORED)
    if len(ids) != len(labels):
        raise ValueError(
            f"{name} has {len(ids)} input_ids and {len(labels)} labels. Give each token its own label, unshifted: "
            f"its id, or {IGNORED}."
        )
    labels[:1] = IGNORED
    places = np.flatnonzero(labels != IGNORED)
    if _are_shifted(ids, labels, places[places < len(ids) - 1]):
        raise ValueError(f"{name} has each token's successor as its label. Pass them unshifted: that is done for you.")
    if value.get("attention_mask") is not None and len(places):
        mask = torch.as_tensor(value["attention_mask"], device="cpu").flatten()
        if not mask[: places[-1] + 1].all():
            raise ValueError(f"{name} has an attention_mask that hides tokens. Items need no padding: leave those out.")
    return Sample(ids, labels)


def _are_shifted(ids: np.ndarray, labels: np.ndarray, places: np.ndarray) -> bool:
    """A few may match by chance."""
    return (labels[places] != ids[places]).sum() > 3 and (labels[places] == ids[places + 1]).all()


def _token_ids(value: Any, name: str, vocabulary: float, also: int = 0) -> np.ndarray:
    try:
        ids = np.asarray(value.detach().cpu() if isinstance(value, torch.Tensor) else value)
    except (TypeError, ValueError):
        ids = np.asarray(None)
    if ids.ndim != 1 or (len(ids) and ids.dtype.kind not in "iu"):
        raise TypeError(f"{name} must be a flat list or a 1-D tensor of token ids, got {value!r:.60}.")
    ids = ids.astype(np.int64)
    if len(wrong := ids[((ids < 0) & (ids != also)) | (ids >= vocabulary)]):
        raise ValueError(f"{name} has the id {wrong[0]}, which the model doesn't have. Use the model's own tokenizer.")
    return ids
