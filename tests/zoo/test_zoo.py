"""Unlike architectures: parity, packing, QLoRA and the merge. `make test-models` takes all the others too."""

import pytest
import transformers

from tests.ranks import run_ranks
from tests.zoo import checks, table

UNLIKE = {
    "dense": "llama gpt2 opt gpt_neo bloom falcon cohere gemma2 gemma3 gemma3n_text",
    "experts": "mixtral deepseek_v3 gpt_oss llama4_text",
    "recurrent": "mamba bamba qwen3_next recurrent_gemma",
}
MODEL_TYPES = [name for names in UNLIKE.values() for name in names.split()]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return run_ranks(2, checks.check, MODEL_TYPES, tmp_path_factory.mktemp("zoo"), timeout=900)[0]


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_it_trains_and_exports_as_in_one_plain_process(model_type, results):
    assert isinstance(results[model_type], tuple), results[model_type]
    version, documented = table.read()
    if version == transformers.__version__:
        assert results[model_type] == documented[model_type]
