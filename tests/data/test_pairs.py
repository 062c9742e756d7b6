"""Preference pairs, and `load_samples` as users call it."""

import pytest

from colossal_lite.data import load_samples
from colossal_lite.errors import UserError
from tests.data.common import answer, chat, read, read_with_notes, user
from tests.tokenizer import tiny_tokenizer

GOOD, BAD = [answer("Good")], [answer("Bad")]
PAIR = {"chosen": [user("Q"), *GOOD], "rejected": [user("Q"), *BAD]}
LAYOUTS = {
    "TRL, texts": {"prompt": "Q", "chosen": "Good", "rejected": "Bad"},
    "TRL, messages": {"prompt": [user("Q")], "chosen": GOOD, "rejected": BAD},
    "TRL, whole chats": PAIR,
    "UltraFeedback": {"prompt": "Q", **PAIR, "messages": PAIR["chosen"], "score_chosen": 8, "score_rejected": 3},
    "ShareGPT": {
        "conversations": [{"from": "human", "value": "Q"}],
        "chosen": {"from": "gpt", "value": "Good"},
        "rejected": {"from": "gpt", "value": "Bad"},
    },
    "a finished chat": {"messages": PAIR["chosen"], "chosen": GOOD, "rejected": "Bad"},
    "OpenAI": {"input": {"messages": [user("Q")]}, "preferred_output": GOOD, "non_preferred_output": BAD},
    "Alpaca": {"Instruction": "Q", "input": "", "Rejected": "Bad", "Chosen": "Good"},
    "hh-rlhf": {"chosen": "\n\nHuman: Q\n\nAssistant: Good", "rejected": "\n\nHuman: Q\n\nAssistant: Bad"},
    "ms-swift": {"messages": PAIR["chosen"], "rejected_response": "Bad"},
    "a winner": {"prompt": "Q", "response_a": "Bad", "response_b": "Good", "winner": "model_b"},
    "pointers": {"prompt": "Q", "answer_a": "Bad", "answer_b": "Good", "chosen": "b", "rejected": "a"},
    "scores": {"prompt": "Q", "responses": ["Fair", "Bad", "Good"], "scores": [2, 1, 3]},
}


def trained(tokenizer, sample):
    """The texts of the prompt and of the answer."""
    parts = [[], []]
    for token, label in zip(*sample.values(), strict=True):
        parts[label == token].append(token)
    return tuple(map(tokenizer.decode, parts))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_pair(layout, write):
    assert read(write([LAYOUTS[layout]]), pairs=True) == [PAIR]


def test_a_table_whose_answers_look_like_flags_and_numbers(write):
    pairs = read(write("Survey\nPrompt;Chosen;Rejected\nQ;No;Yes\n;;\nR;007;7.0\nS;12;0\nT;0;1\n", "a.csv"), pairs=True)
    assert pairs == [
        {"chosen": chat(*texts[:2])["messages"], "rejected": chat(*texts[::2])["messages"]}
        for texts in (("Q", "No", "Yes"), ("R", "007", "7.0"), ("S", "12", "0"), ("T", "0", "1"))
    ]


def test_both_sides_get_the_whole_prompt_and_only_their_last_answer_is_scored(write):
    history = [user("Q"), answer("A"), user("R")]
    path = write([{"system": "S", "chosen": history + GOOD, "rejected": history + BAD}])
    tokenizer = tiny_tokenizer()
    ((chosen, rejected),) = (
        [trained(tokenizer, side) for side in pair] for pair in load_samples(path, tokenizer, pairs=True)
    )
    prompt = tokenizer.apply_chat_template(
        chat("Q", "A", "R", system="S")["messages"], tokenize=False, add_generation_prompt=True
    )
    assert (chosen, rejected) == ((prompt, "Good<|end|>"), (prompt, "Bad<|end|>"))


def test_two_texts_have_their_common_start_as_a_prompt(write):
    tokenizer = tiny_tokenizer()
    with pytest.warns(UserWarning, match="common start is the prompt"):
        (pair,) = load_samples(write([{"chosen": "It is blue.", "rejected": "It is red."}]), tokenizer, pairs=True)
    assert [trained(tokenizer, side) for side in pair] == [("It is ", "blue.<|end|>"), ("It is ", "red.<|end|>")]


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        ({"prompt": "Q", "chosen": "A", "rejected": "A"}, "two answers are the same"),
        ({"prompt": "Q", "chosen": "A", "rejected": ""}, "no rejected answer"),
        ({"prompt": "Q", "chosen": "A", "rejected": None}, "no rejected answer"),
        ({"prompt": "Q", "chosen": "", "rejected": "B"}, "answer"),
        ({"chosen": [user("Q"), *GOOD], "rejected": [user("R"), *BAD]}, "different prompts"),
        ({"prompt": "Q", "responses": ["A", "B"], "scores": [1, 1]}, "no clear preference"),
        ({"prompt": "Q", "response_a": "A", "response_b": "B", "winner": "tie"}, "no clear preference"),
    ],
)
def test_a_useless_pair_is_dropped_and_counted(record, reason, write):
    pairs, notes = read_with_notes(write([record, PAIR]), pairs=True)
    assert pairs == [PAIR]
    assert "Dropped 1 record" in notes and reason in notes


@pytest.mark.parametrize(
    "record", [{"prompt": "Q", "completion": "A"}, chat("Q", "A") | {"chosen": True, "rejected": False}, {"text": "T"}]
)
def test_a_record_that_is_no_pair_names_the_fix(record, write):
    with pytest.raises(UserError, match=r"line 2: .*'chosen' and 'rejected'"):
        read(write([PAIR, record]), pairs=True)


def test_under_a_limit_both_sides_keep_one_prompt(write):
    rows = [("p" * 15, "a", "b"), ("Q", "a", "b" * 39), ("Q", "c" * 20 + "a", "c" * 20 + "b")]
    path = write([dict(zip(("prompt", "chosen", "rejected"), row, strict=True)) for row in rows])
    tokenizer = tiny_tokenizer(chat_template=False)
    with pytest.warns(UserWarning, match="prompt alone fills.*differ only past"):
        pairs = load_samples(path, tokenizer, max_length=16, pairs=True)
    assert [[trained(tokenizer, side) for side in pair] for pair in pairs] == [[("Q\n", "a<|end|>"), ("Q\n", "b" * 14)]]
    assert (pairs.counts["dropped"], pairs.counts["truncated"]) == (2, 1)


def test_load_samples_gives_items_and_speaks_of_its_own_arguments(write):
    tokenizer, path = tiny_tokenizer(chat_template=False), write("q,a,memo\nQ,A,M\nR,B,N\n", "a.csv")
    samples = load_samples(
        [path, write("q,a,memo\nQ,A,M\nR,B,N\n", "b.csv")],
        tokenizer,
        prompt_field="q",
        response_field="a",
        context_fields="memo",
    )
    assert len(samples) == 4 and samples[1:] == list(samples)[1:]
    assert trained(tokenizer, samples[-1]) == ("R\n\nN\n", "B<|end|>")
    with pytest.raises(ValueError, match="prompt_field") as error:
        load_samples(path, tokenizer)
    assert "--" not in str(error.value)
    with pytest.raises(ValueError, match="pairs=True needs"):
        load_samples(path, tokenizer, prompt_field="q", response_field="a", pairs=True)
    with pytest.raises(TypeError, match="names of files"):
        load_samples([PAIR], tokenizer)
    with pytest.raises(TypeError, match="tokenizer second"):
        load_samples(path, "gpt2")
