"""The readers, for a caller in Python and not on the command line."""

import numbers
import os
import re
import warnings
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from ..errors import UserError
from .records import Records
from .samples import Samples, tokenize

Name = str | os.PathLike[str]
_KEYWORDS = {"--context-field": "context_fields", "--objective dpo": "pairs=True"}
_FLAGS = re.compile(r"--objective dpo|--(?:prompt|response|context)-field|--split")


def load_samples(
    source: Name | Sequence[Name],
    tokenizer: Any,
    max_length: int = 2048,
    *,
    pairs: bool = False,
    split: str | None = None,
    prompt_field: str | None = None,
    response_field: str | None = None,
    context_fields: Sequence[str] = (),
    now: datetime | None = None,
) -> Samples:
    """A sequence of items from files, folders or Hub data sets. A warning tells what was dropped, cut or guessed.

    With `pairs`, each item is a list of a chosen and a rejected sample. `now` is the time that a chat template sees.
    """
    names = source if isinstance(source, list | tuple) else [source]
    if not all(isinstance(name, str | os.PathLike) for name in names):
        raise TypeError(
            "load_samples() takes the names of files, folders or Hub data sets. Save records as JSON Lines."
        )
    if not hasattr(tokenizer, "eos_token"):
        raise TypeError(f"load_samples() takes a transformers tokenizer second, got {type(tokenizer).__name__}.")
    if not isinstance(max_length, numbers.Integral):
        raise TypeError(f"max_length must be a whole number, such as the model's limit, got {max_length!r}.")
    contexts = [context_fields] if isinstance(context_fields, str) else context_fields
    try:
        records = Records(source, prompt_field, response_field, split, context_fields=contexts, pairs=pairs)
        samples = tokenize(records, tokenizer, max_length, now)
    except UserError as error:
        raise ValueError(_with_keywords(str(error))) from None
    if samples.notes:
        warnings.warn(_with_keywords(" ".join([f"{records.name}:", *samples.notes])), stacklevel=2)
    return samples


def _with_keywords(message: str) -> str:
    return _FLAGS.sub(lambda flag: _KEYWORDS.get(flag[0], flag[0][2:].replace("-", "_")), message)
