"""Chats in the many spellings of public data sets, as the messages that chat templates take.

Functions here raise ValueError with a cause; the caller adds file and line.
"""

import ast
import datetime
import decimal
import json
from typing import Any

from .json_rows import Number, check_depth, parse_json
from .layouts import fold, listed

Message = dict[str, Any]

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "function_response", "tool_response", "ipython"), "tool"),
}


def kind(value: Any) -> str:
    kinds = {dict: "an object", list: "a list", str: "a string", bytes: "binary data", type(None): "null"}
    return kinds.get(type(value), "a single value")


def as_text(value: Any, what: str) -> str:
    if isinstance(value, str):
        return value
    if value is None or value != value:  # NaN is how pandas stores a missing value.
        return ""
    if isinstance(value, Number):
        return value.spelling
    if isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, int | float | decimal.Decimal | datetime.date | datetime.time):
        return str(value)
    by_column = isinstance(value, dict) and "0" in value
    fix = 'From pandas, save with to_json(orient="records")' if by_column else "Store it as a string"
    raise ValueError(f"{what} is {kind(value)}, not text. {fix}")


def as_list(value: Any, what: str) -> list[Any]:
    """A list, which a table's cell holds as JSON or, coming from pandas, as Python."""
    if isinstance(value, str) and value.strip():
        try:
            value = parse_json(value)
        except json.JSONDecodeError as error:
            try:
                value = ast.literal_eval(value.strip())
            except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
                raise ValueError(f"{what} must be a list, but is text that isn't JSON ({error.msg})") from None
            check_depth(value)
    elif value is None or isinstance(value, str):
        return []
    if not isinstance(value, list):
        raise ValueError(f"{what} is {kind(value)}, but must be a list")
    return value


def as_messages(value: Any, field: str) -> list[Message]:
    items = as_list(value, repr(field))
    return [_message(item, f"message {number} of {field!r}") for number, item in enumerate(items, 1)]


def _message(item: Any, what: str) -> Message:
    if not isinstance(item, dict):
        raise ValueError(f"{what} is {kind(item)}, but must be an object with 'role' and 'content'")
    fields = {fold(str(name)): value for name, value in item.items()}
    if len(fields) < len(item):
        raise ValueError(f"{what} has two fields of the same name among {listed(map(str, item))}. Keep one")
    speaker = _first(fields, "role", "from")
    calls = fields.get("tool_calls") or ([fields["function_call"]] if fields.get("function_call") else [])
    if speaker is None or not (calls or fields.keys() & {"content", "value", "text"}):
        raise ValueError(f"{what} needs 'role' and 'content' (or 'from' and 'value'), but has {listed(map(str, item))}")
    speaker = fold(as_text(speaker, f"the role of {what}"))
    if speaker not in _ROLES:
        raise ValueError(f"{what} has the unknown role {speaker[:40]!r}. Use system, user, assistant or tool")

    content = _first(fields, "content", "value", "text")
    if speaker == "function_call":
        calls, content = _parsed(content), ""
        calls = calls if isinstance(calls, list) else [calls]
    elif _ROLES[speaker] == "tool" and isinstance(content, dict):
        content = json.dumps(content, ensure_ascii=False, default=str)
    elif isinstance(content, list):
        content = "".join(_part(part, what) for part in content)

    message: Message = {"role": _ROLES[speaker], "content": as_text(content, f"the content of {what}")}
    if calls:
        message["tool_calls"] = [_tool_call(call, what) for call in as_list(calls, f"'tool_calls' in {what}")]
    for name in ("name", "tool_call_id", "reasoning_content", "thinking"):
        if fields.get(name):
            message[name] = as_text(fields[name], f"{name!r} in {what}")
    weight = fields.get("weight")
    if weight not in (None, 0, 1, "0", "1"):
        raise ValueError(f"the weight of {what} must be 0 (don't train on it) or 1")
    if weight in (0, "0") and message["role"] == "assistant":
        message["weight"] = 0
    return message


def _first(fields: dict[str, Any], *names: str) -> Any:
    return next((fields[name] for name in names if fields.get(name) is not None), None)


def _part(part: Any, what: str) -> str:
    text = part.get("text") if isinstance(part, dict) else part
    if not isinstance(text, str):
        raise ValueError(f"{what} has a part that isn't text. Only text can be trained on")
    return text


def _parsed(value: Any) -> Any:
    try:
        return parse_json(value) if isinstance(value, str) else value
    except json.JSONDecodeError:
        return value


def _tool_call(call: Any, what: str) -> dict[str, Any]:
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError(f"a tool call in {what} must be an object with a 'name' and 'arguments'")
    # OpenAI's files hold the arguments as a string; chat templates expect an object.
    arguments = _parsed(_first(function, "arguments", "parameters") or {})
    identity = {"id": as_text(call["id"], f"a tool call's id in {what}")} if call.get("id") else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}
