"""`finetune` and `plan` with a pipeline."""

from dataclasses import replace

import pytest
from safetensors.torch import load_file

from colossal_lite.errors import UserError
from colossal_lite.finetune.settings import Settings
from tests.finetune.conftest import finetune, one_rank, stopped_at  # noqa: F401
from tests.finetune.test_dpo import save_pairs
from tests.finetune.test_finetune import adapter, metrics
from tests.finetune.test_finetune import finetune as finetune_on_ranks
from tests.models import assert_close
from tests.pipeline.common import deep
from tests.ranks import run_ranks

# ruff: noqa: F811


def in_two_parts(settings):
    """The second under FSDP."""
    with stopped_at(2):
        assert finetune_on_ranks(settings) > 128
    assert finetune_on_ranks(replace(settings, plugin="fsdp")) == 0


def weights_of(folder):
    return {name: weight for file in sorted(folder.glob("*.safetensors")) for name, weight in load_file(file).items()}


@pytest.mark.parametrize("options", [{"objective": "dpo", "bits": 4, "merge": True}, {"full": True}], ids=str)
def test_a_run_is_the_same_as_under_fsdp_and_goes_on_there(options, finetune, tmp_path):
    deep(vocab_size=264, num_hidden_layers=3, tie_word_embeddings=True).save_pretrained("base")
    save_pairs("pairs.jsonl", [(f"Double {7**n}.", f"It is {2 * 7**n}.", "No" * (9 - n)) for n in range(7)])
    base, data = str(tmp_path / "base"), str(tmp_path / "pairs.jsonl")
    options = options | {"batch_size": 3, "lr": 1e-3, "precision": "fp32", "eval_data": data}
    for name, run in (("fsdp", finetune_on_ranks), ("pipeline", finetune_on_ranks), ("both", in_two_parts)):
        plugin = name.replace("both", "pipeline")
        run_ranks(2, run, Settings(base, data, str(tmp_path / name), plugin=plugin, **options).completed())
    for name in ("pipeline", "both"):
        for expected, actual in zip(metrics(tmp_path / "fsdp"), metrics(tmp_path / name), strict=True):
            for key in expected.keys() - {"seconds", "tokens_per_second"}:
                assert actual[key] == pytest.approx(expected[key], rel=1e-4, abs=1e-6), key
        export = "model" if "full" in options else "merged"
        assert_close(weights_of(tmp_path / name / export), weights_of(tmp_path / "fsdp" / export), 1e-4)
        if "merge" in options:
            assert_close(adapter(tmp_path / name), adapter(tmp_path / "fsdp"), 1e-4)


def refusal(settings):
    with pytest.raises(UserError, match="1 blocks for 2 stages"):
        finetune_on_ranks(settings)


def test_mistakes_are_named(finetune, tmp_path):
    assert "--stages 2 must divide the 1 ranks" in finetune(plugin="pipeline", stages=2, status=2)
    assert "--stages needs --plugin pipeline" in finetune(stages=1, status=2)
    assert "Leave out --fp8" in finetune("--fp8", plugin="pipeline", status=2)
    assert "need an FSDP plugin" in finetune("--cpu-offload", plugin="pipeline", status=2)
    paths = (str(tmp_path / name) for name in ("base", "data.jsonl", "run"))
    run_ranks(2, refusal, Settings(*paths, plugin="pipeline").completed())
