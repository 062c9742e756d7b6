"""Each example runs as a script on one process and through `main` on two ranks, and learns what it sets out to."""

import os
import re
import runpy
import socket
import sys
from contextlib import chdir, redirect_stdout
from io import StringIO
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers
from peft import PeftModel
from safetensors.torch import load_file
from torch.distributed.run import main as torchrun

from examples import bert_classifier, custom_plugin, ddp, dpo, fsdp, fsdp_qlora, grpo, image_classifier
from tests.models import assert_close, build, global_batch, own_part, sgd, weights
from tests.ranks import run_ranks, run_unlaunched

EXAMPLES = Path(__file__).parent.parent / "examples"


def as_script(name, folder):
    sys.argv = [name]
    with chdir(folder), redirect_stdout(StringIO()) as printed:
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    return printed.getvalue()


@pytest.mark.parametrize(
    ("name", "good_result"),
    [
        ("ddp.py", r"epoch 7: held-out error 0\.[01]"),
        ("fsdp.py", r"\[20, 21, 22, 23, 24, 25\]"),
        ("fsdp_qlora.py", r"After Sat: Sun\nAfter Sun: Mon\n"),
        ("image_classifier.py", r"accuracy: (100|9[5-9])\.\d%"),
        ("bert_classifier.py", r"(100|9[5-9])\.\d% after"),
        ("dpo.py", r"epoch 3: held-out reward margin [2-9]"),
        ("grpo.py", r"(?s)step 0: mean reward 0\.0.*step 19: mean reward (0\.[3-9]|1)"),
        ("custom_plugin.py", r"true weights: [0-4]\.\d+%"),
    ],
    ids=lambda value: value if value.endswith(".py") else "",
)
def test_under_plain_python(name, good_result, tmp_path):
    assert re.search(good_result, run_unlaunched(1, as_script, name, tmp_path)[0])
    assert not list(tmp_path.iterdir())


def under_torchrun(name, logs):
    os.environ["PYTHONPATH"] = str(EXAMPLES.parent)
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    # torchrun would listen on every interface, but it shares a server that is on its port already.
    store = dist.TCPStore("127.0.0.1", port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach())
    address = ["--master-addr=127.0.0.1", f"--master-port={store.port}"]
    torchrun(["--nproc-per-node=2", *address, f"--log-dir={logs}", "--redirects=1", str(EXAMPLES / name)])


def test_under_torchrun(tmp_path):
    run_unlaunched(1, under_torchrun, "ddp.py", tmp_path)
    first, second = (log.read_text() for log in sorted(tmp_path.rglob("stdout.log")))
    assert float(first.split()[-1]) == pytest.approx(run_ranks(1, ddp.main, [])[0][-1], abs=2e-4)
    assert second == ""


def test_ddp_learns_the_same_on_any_rank_count():
    alone, (together, *_) = run_ranks(1, ddp.main, [])[0], run_ranks(3, ddp.main, [])
    assert alone[-1] < alone[0] / 10
    assert together == pytest.approx(alone, rel=1e-3)


def test_fsdp_counts_and_resumes(tmp_path):
    losses, counted = run_ranks(2, fsdp.main, [])[0]
    assert counted == list(range(20, 26))
    assert losses[-1] < losses[0] / 10
    run_ranks(2, fsdp.main, ["--steps", "11", "--checkpoints", str(tmp_path)])
    assert run_ranks(2, fsdp.main, ["--checkpoints", str(tmp_path)])[0] == (losses[10:], counted)


def save_tiny(example, folder):
    torch.manual_seed(0)
    model, tokenizer = example.load(None)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model


def test_fsdp_qlora_learns_its_answers_on_a_model_from_disk(tmp_path):
    base = save_tiny(fsdp_qlora, tmp_path / "base")
    arguments = ["--model", str(tmp_path / "base"), "--output", str(tmp_path / "adapter")]
    assert run_ranks(2, fsdp_qlora.main, arguments) == [fsdp_qlora.ANSWERS] * 2
    sample = fsdp_qlora.encode(transformers.ByT5Tokenizer(), "After Mon:", " Tue")
    batch = {name: torch.tensor([ids]) for name, ids in sample.items()}
    before = base(**batch).loss
    assert PeftModel.from_pretrained(base, tmp_path / "adapter")(**batch).loss < before / 5


@pytest.mark.parametrize("plugin", image_classifier.PLUGINS)
def test_the_image_classifier_learns_and_saves_its_statistics(plugin, tmp_path):
    accuracies = run_ranks(2, image_classifier.main, ["--plugin", plugin, "--output", str(tmp_path / "model.pt")])
    assert accuracies[0] == accuracies[1] > 0.95
    model = image_classifier.make_model().eval()
    model.load_state_dict(torch.load(tmp_path / "model.pt"))
    torch.manual_seed(0)
    images, labels = image_classifier.make_images(200).tensors
    assert (model(images).argmax(dim=1) == labels).float().mean() > 0.95


def test_the_bert_classifier_learns_and_opens_with_from_pretrained(tmp_path):
    save_tiny(bert_classifier, tmp_path / "base")
    arguments = ["--model", str(tmp_path / "base"), "--output", str(tmp_path / "trained")]
    before, after = run_ranks(2, bert_classifier.main, arguments)[0]
    assert before < 0.7 < 0.95 < after
    model, tokenizer = bert_classifier.load(tmp_path / "trained")
    logits = model(**tokenizer(["the film was awful", "the film was superb"], return_tensors="pt")).logits
    assert logits.argmax(dim=1).tolist() == [0, 1]


@pytest.mark.parametrize("plugin", dpo.PLUGINS)
def test_dpos_held_out_reward_rises(plugin, tmp_path):
    margins, others = run_ranks(2, dpo.main, ["--plugin", plugin, "--output", str(tmp_path)])
    assert margins == others == sorted(margins) and margins[-1] > margins[0] + 1 > 1
    assert all(values.any() for values in load_file(tmp_path / "adapter_model.safetensors").values())


def test_grpos_reward_rises():
    rewards, others = run_ranks(2, grpo.main, [])
    assert rewards == others and max(rewards[:3]) < 0.1 < 0.25 < min(rewards[-3:])


@pytest.mark.parametrize("name", ["dpo.py", "grpo.py"])
def test_the_preference_examples_stay_short(name):
    assert len((EXAMPLES / name).read_text().splitlines()) < 80


def accumulate_under_the_custom_plugin():
    booster = custom_plugin.Booster(plugin=custom_plugin.AllReducePlugin())
    model = build("net", seed=dist.get_rank())
    model, optimizer, *_ = booster.boost(model, sgd(model))
    with booster.no_sync(model):
        booster.backward(model(**own_part(global_batch("net", 0))), optimizer)
    unsynchronized = model.temperature.grad.item()
    booster.backward(model(**own_part(global_batch("net", 1))), optimizer)
    optimizer.step()
    return weights(model), unsynchronized


def test_the_custom_plugin_matches_one_process():
    reference = build("net")
    start, optimizer = weights(reference), sgd(reference)
    sum(reference(**global_batch("net", step)) for step in (0, 1)).backward()
    optimizer.step()
    results = run_ranks(2, accumulate_under_the_custom_plugin)
    for trained, _ in results:
        assert_close(trained, weights(reference), 1e-4, start)
    assert results[0][1] != results[1][1]
    assert run_ranks(2, custom_plugin.main)[0] < 0.05
