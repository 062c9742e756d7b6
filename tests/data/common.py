import numpy as np

from colossal_lite.data.records import Records


def arrays(item):
    return np.array(item["input_ids"]), np.array(item["labels"])


def chat(*texts, system=None):
    """The normalized record in which user and assistant say these in turn."""
    messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    return {"messages": [{"role": "system", "content": system}] * (system is not None) + messages}


def user(text, **more):
    return {"role": "user", "content": text, **more}


def answer(text, **more):
    return {"role": "assistant", "content": text, **more}


def read(source, **options):
    return read_with_notes(source, **options)[0]


def read_with_notes(source, **options):
    records = Records(source, **options)
    return [record for _, record in records], "\n".join(records.notes.sentences())
