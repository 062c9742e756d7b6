import json

import pytest

from colossal_lite.errors import UserError

from .common import chat, read, read_with_notes

QA = chat("Q", "A")
CALL = {"type": "function", "function": {"name": "add", "arguments": {"x": 1.5}}}
TOOL_CHAT = {
    "messages": [
        {"role": "user", "content": "Q"},
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
        {"role": "tool", "content": "3"},
        {"role": "assistant", "content": "A"},
    ],
    "tools": [{"name": "add"}],
}


def share_gpt(*turns):
    return [{"from": speaker, "value": text} for speaker, text in turns]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (QA, QA),
        ({"prompt": "Q", "completion": "A"}, QA),
        ({"question": "Q", "answer": 72}, chat("Q", "72")),
        ({"question": "Q", "answer": False}, chat("Q", "false")),
        ({"instruction": "Q", "input": "", "output": "A", "text": "both"}, QA),
        ({"instruction": "Q", "input": "I", "output": "A"}, chat("Q\n\nI", "A")),
        ({"instruction": "Q", "context": "I", "response": "A"}, chat("Q\n\nI", "A")),
        ({"System Prompt": "S", "input": "Q", "output": "A"}, chat("Q", "A", system="S")),
        ({"text": " T\n"}, {"text": " T\n"}),
        ({"messages": None, "text": "T"}, {"text": "T"}),
        ({"conversations": share_gpt(("system", "S"), ("Human", "Q"), ("gpt", "A"))}, chat("Q", "A", system="S")),
        ({"messages": json.dumps(QA["messages"])}, QA),
        ({"messages": repr(QA["messages"])}, QA),
        (chat([{"type": "text", "text": "Q"}], "A"), QA),
        ({"prompt": QA["messages"][:1], "completion": QA["messages"][1:]}, QA),
        (TOOL_CHAT, TOOL_CHAT),
        (
            {
                "conversations": share_gpt(
                    ("human", "Q"), ("function_call", json.dumps(CALL["function"])), ("observation", "3"), ("gpt", "A")
                ),
                "tools": '[{"name": "add"}]',
            },
            TOOL_CHAT,
        ),
    ],
)
def test_layouts(write, row, expected):
    assert read(write([row])) == [expected]


def test_tool_arguments_in_a_string_become_an_object(write):
    call = {"function": {"name": "add", "arguments": '{"x": 1.5}'}}
    row = {"messages": [QA["messages"][0], {"role": "assistant", "content": None, "tool_calls": [call]}]}
    assert read(write([row])) == [{"messages": TOOL_CHAT["messages"][:2]}]


def test_named_fields(write):
    path = write([{"Ask": "Q", "reply": "A", "text": "T", "log": QA["messages"]}])
    records, notes = read_with_notes(path, prompt_field="ask", response_field="reply")
    assert records == [QA]
    assert "aren't used: 'text', 'log'" in notes
    assert read(path, response_field="log") == [QA]
    records, notes = read_with_notes(path, response_field="reply")
    assert records == [{"text": "A"}]
    assert "as plain text" in notes
    with pytest.raises(UserError, match="but need 'asked', 'reply'"):
        read(path, prompt_field="asked", response_field="reply")
    assert read(write([{"question": "Q", "answer": "no", "steps": "A"}]), response_field="steps") == [QA]


def test_whatever_is_left_out_is_counted(write):
    rows = [QA, chat("Q", " "), {"prompt": "Q", "completion": float("nan")}, chat("", "A"), {"text": ""}, {}]
    records, notes = read_with_notes(write([*rows, chat("Q", "A", "thanks"), chat("Q", "", "R", "A")]))
    assert records[:2] == [QA, QA]
    assert [message.get("weight") for message in records[2]["messages"]] == [None, 0, None, None]
    assert notes.splitlines() == [
        "Dropped 2 records with no answer (line 2; line 3).",
        "Dropped 1 record with no prompt (line 4).",
        "Dropped 1 record with no text (line 5).",
        "Dropped 1 record with no fields (line 6).",
        "In 1 record, the messages after the last answer are left out (line 7).",
        "In 1 record, an answer that is empty or has no prompt isn't trained on (line 8).",
    ]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": "Q"}, "found the fields 'question'"),
        ({"question": "Q", "answer": ["A"]}, "'answer' is a list, not text"),
        ({"question": "Q", "answer": "A", "prompt": "P", "completion": "C"}, "both prompt/completion and question"),
        ({"messages": "hello"}, "must be a list"),
        ({"messages": ["hello"]}, "message 1 of 'messages' is a string"),
        ({"messages": [{"role": "user"}]}, "needs 'role' and 'content'"),
        ({"messages": [{"role": "narrator", "content": "a"}]}, "unknown role 'narrator'"),
        ({"messages": [{"role": "assistant", "content": "a", "weight": 0.5}]}, "must be 0"),
        ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "tool call"),
        (chat([{"type": "image_url"}], "A"), "isn't text"),
        ({**QA, "tools": [1]}, "must be an object"),
    ],
)
def test_wrong_records(write, row, message):
    with pytest.raises(UserError, match=f"data.jsonl, line 2: .*{message}"):
        read(write([QA, row]))
