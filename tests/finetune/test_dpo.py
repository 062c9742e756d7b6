"""`finetune --objective dpo`, and runs that start from an adapter."""

import copy
import json
import math
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from colossal_lite.data import StepLoader, load_samples
from colossal_lite.finetune.settings import Settings
from tests.finetune.conftest import save_base, stopped_at
from tests.finetune.test_finetune import adapter, metrics
from tests.finetune.test_finetune import finetune as finetune_on_ranks
from tests.models import assert_close, assert_identical, randomize_adapter, trainable
from tests.ranks import run_ranks
from tests.steps.common import plain_log_probs
from tests.tokenizer import tiny_tokenizer

LN_2 = pytest.approx(math.log(2), abs=1e-6)


def save_pairs(name, rows):
    fields = ("prompt", "chosen", "rejected")
    Path(name).write_text("".join(json.dumps(dict(zip(fields, row, strict=True))) + "\n" for row in rows))


def save_adapter(folder="tuned", **options):
    config = LoraConfig(**{"r": 4, "lora_alpha": 12, "target_modules": ["q_proj", "up_proj"]} | options)
    randomize_adapter(get_peft_model(AutoModelForCausalLM.from_pretrained("base"), config)).save_pretrained(folder)


@pytest.fixture
def dpo(finetune):
    save_pairs("pairs.jsonl", [(f"Double {7**n}.", f"It is {2 * 7**n}.", "No" * (9 - n)) for n in range(5)])
    save_pairs("held.jsonl", [(f"Double {n}.", f"It is {2 * n}.", "No" * n) for n in (3, 4, 5)])
    return lambda *flags, **options: finetune(*flags, **{"data": "pairs.jsonl", "objective": "dpo"} | options)


def summary(output="run"):
    return json.loads(Path(output, "summary.json").read_text())


def logged(name, output="run"):
    return [record[name] for record in metrics(Path(output))]


def plain_dpo(model, beta, lr):
    """The fixture's four steps beside a frozen copy. Gives each step's margins, then the held-out ones; and norms."""
    reference, tokenizer = copy.deepcopy(model).requires_grad_(False), tiny_tokenizer(chat_template=False)

    def margins(pairs):
        scores = [[[side.sum() for side in plain_log_probs(one, pair)] for one in (model, reference)] for pair in pairs]
        return beta * torch.stack([(own[0] - theirs[0]) - (own[1] - theirs[1]) for own, theirs in scores])

    loader, seen, norms = StepLoader(load_samples("pairs.jsonl", tokenizer, pairs=True), 2, shuffle=True), [], []
    optimizer = torch.optim.AdamW(trainable(model), lr=lr, weight_decay=0)
    for pairs in [*loader, *loader][:4]:
        seen.append(margins(pairs))
        optimizer.zero_grad()
        (-F.logsigmoid(seen[-1])).mean().backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
        optimizer.step()
    return [one.detach() for one in (*seen, margins(load_samples("held.jsonl", tokenizer, pairs=True)))], norms


def assert_logs(margins, norms):
    # Clipping and Adam would hide a gradient of the wrong scale from everything else.
    assert logged("grad_norm") == pytest.approx(norms, rel=1e-3)
    *steps, held_out = ([-F.logsigmoid(one).mean(), one.mean(), (one > 0).float().mean()] for one in margins)
    names = ("loss", "reward_margin", "reward_accuracy")
    assert logged("loss")[0] == LN_2 and summary()["eval_loss_before"] == LN_2
    # At the first step all margins are 0 but for rounding, which decides their signs.
    assert torch.tensor([logged(name) for name in names]).T[1:] == pytest.approx(torch.tensor(steps[1:]), rel=1e-3)
    assert [summary()[f"eval_{name}"] for name in names] == pytest.approx(list(map(float, held_out)), rel=1e-3)
    assert summary()["eval_reward_margin"] > 0.1


def test_from_a_trained_adapter_that_is_the_reference_also_after_a_resume(dpo):
    save_adapter()
    options = {"bits": 16, "plugin": "fsdp", "beta": 0.3, "lr": 2e-3, "schedule": "constant", "eval_data": "held.jsonl"}
    with stopped_at(2):
        dpo(**options, adapter="tuned", status=143)
    shutil.move("tuned", "moved")
    printed = dpo(**options, adapter="moved")
    assert "Resuming from step 2" in printed and "Held-out reward: margin" in printed and "Scoring" not in printed
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained("base"), "moved", is_trainable=True)
    assert_logs(*plain_dpo(model, 0.3, 2e-3))
    expected, start = (
        dict(sorted(get_peft_model_state_dict(model).items())),
        load_file("moved/adapter_model.safetensors"),
    )
    assert_close(adapter(Path("run")), expected, 1e-3, start)


def test_with_every_weight_trained(dpo):
    dpo("--full", lr=1e-4, schedule="constant", eval_data="held.jsonl")
    assert_logs(*plain_dpo(AutoModelForCausalLM.from_pretrained("base"), 0.1, 1e-4))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_dropout_is_off_and_stays_in_the_exported_config(precision, dpo):
    save_base(attention_dropout=0.5)
    assert "dropout is off" in dpo(lora_dropout=0.5, max_steps=1, batch_size=5, micro_tokens=100, precision=precision)
    assert logged("reward_margin") == [0] and logged("loss") == [LN_2]
    assert LoraConfig.from_pretrained("run/adapter").lora_dropout == 0.5


def test_ranks_and_plugins_agree_where_most_pairs_are_useless(dpo, tmp_path):
    """Under 16 tokens two pairs are left, so one of three ranks has none."""
    useless = [("p" * 15, "a", "b"), ("Q", "c" * 20 + "a", "c" * 20 + "b")]
    save_pairs("pairs.jsonl", [*useless, ("Q", "a", "b" * 39), *useless, ("Say", "yes", "no")])
    dpo(max_length=16, eval_data="held.jsonl", batch_size=6)
    assert (summary()["data"]["dropped"], summary()["data"]["samples"]) == (4, 2)
    assert logged("loss")[0] == LN_2 and logged("loss")[-1] < 0.6
    options = {"objective": "dpo", "max_length": 16, "max_steps": 4, "batch_size": 6, "lr": 0.01, "precision": "fp32"}
    for ranks, more in {2: {"plugin": "ddp", "bits": 4}, 3: {"memory": "lean"}}.items():
        base, pairs, output, held = (str(tmp_path / name) for name in ("base", "pairs.jsonl", str(ranks), "held.jsonl"))
        run_ranks(
            ranks, finetune_on_ranks, Settings(base, pairs, output, eval_data=held, **options, **more).completed()
        )
        assert_close(adapter(Path(output)), adapter(Path("run")), 1e-4)
        assert logged("reward_margin", output) == pytest.approx(logged("reward_margin"), rel=1e-4, abs=1e-6)
        assert summary(output)["eval_loss"] == pytest.approx(summary()["eval_loss"], rel=1e-4)


def test_a_finished_run_without_checkpoints_is_scored_against_its_start(dpo):
    dpo(eval_data="held.jsonl", output="scored")
    dpo()
    shutil.rmtree("run/checkpoints")
    assert "finished already" in dpo(eval_data="held.jsonl")
    assert summary()["eval_reward_margin"] == pytest.approx(summary("scored")["eval_reward_margin"], rel=1e-5)
    assert_identical(adapter(Path("run")), adapter(Path("scored")))


def test_a_run_goes_on_only_with_its_own_objective_and_adapter(dpo):
    save_adapter()
    save_adapter("other", target_modules=["v_proj"])
    with stopped_at(2):
        dpo(adapter="tuned", status=143)
    assert "--beta was 0.1, now 0.2" in dpo(adapter="tuned", beta=0.2, status=2)
    assert "--objective was dpo, now sft" in dpo(adapter="tuned", objective="sft", status=2)
    assert "--adapter was digest" in dpo(adapter="other", status=2)


def test_supervised_training_goes_on_from_an_adapter(finetune):
    finetune(output="first", eval_data="data.jsonl")
    finetune(adapter="first/adapter", eval_data="data.jsonl")
    assert summary()["eval_loss_before"] == pytest.approx(summary("first")["eval_loss"], rel=1e-5)
    assert summary()["eval_loss"] < summary()["eval_loss_before"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--beta=0.2"], "Add --objective dpo"),
        (["--objective=dpo", "--beta=0"], "--beta must be above 0"),
        (["--objective=dpo"], "data.jsonl, line 1: --objective dpo needs a preferred and a rejected answer"),
        (["--adapter=base"], "Give an adapter's folder"),
        (["--adapter=tuned", "--lora-rank=8"], "brings its own --lora-rank"),
        (["--adapter=tuned", "--full"], "--adapter means nothing"),
        (["--adapter=tuned", "--model=wider"], "was trained on this --model"),
    ],
)
def test_mistakes_are_named(flags, message, finetune):
    save_adapter()
    save_base("wider", intermediate_size=192)
    assert message in finetune(*flags, model=... if "--model=wider" in flags else "base", status=2)
