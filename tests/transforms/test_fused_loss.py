"""The fused loss is the model's own."""

import copy

import pytest
import torch
from peft import get_peft_model
from torch.utils._python_dispatch import TorchDispatchMode

from colossal_lite import Booster
from colossal_lite.kernels import cross_entropy
from tests.models import (
    VOCABULARY,
    assert_close,
    global_batch,
    gradients,
    lora,
    masked_batch,
    randomize_adapter,
    tiny,
)
from tests.ranks import relative_error


def assert_same_loss_and_gradients(model, bound=1e-5, fused=True, **inputs):
    ours = Booster(fused_loss=True).boost(copy.deepcopy(model))[0]
    actual, expected = ours(**inputs), model(**inputs)
    assert (actual.logits is None) == fused
    assert relative_error(actual.loss, expected.loss) < bound
    actual.loss.backward()
    expected.loss.backward()
    assert_close(gradients(ours), gradients(model), bound)
    return ours


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("gpt2", {}),
        ("phi", {}),
        ("gemma2", {"final_logit_softcapping": 0.2, "attn_logit_softcapping": None, "head_dim": 16}),
        ("granite", {"logits_scaling": 0.25}),
        ("cohere", {"logit_scale": 3.0}),
        ("mixtral", {"output_router_logits": True, "router_aux_loss_coef": 0.5}),
    ],
)
@pytest.mark.filterwarnings("error:fused_loss")
def test_the_fused_loss_is_the_models_own(family, options, monkeypatch):
    monkeypatch.setitem(cross_entropy._CHUNK, "cpu", 1)
    monkeypatch.setitem(cross_entropy._TILE, "cpu", 5 * VOCABULARY)
    batch = {name: torch.cat([values, values]) for name, values in masked_batch().items()}
    ours = assert_same_loss_and_gradients(tiny(family, **options), **batch)
    assert ours(input_ids=batch["input_ids"]).logits.shape == (12, 9, VOCABULARY)


@pytest.mark.parametrize("options", [{"target_modules": ["q_proj", "lm_head"]}, {"modules_to_save": ["lm_head"]}])
def test_the_fused_loss_with_an_adapter_on_the_head_and_an_item_count(options):
    model = randomize_adapter(get_peft_model(tiny(), lora(**options)))
    assert_same_loss_and_gradients(model, **masked_batch(), num_items_in_batch=torch.tensor(77))


def test_the_fused_loss_falls_back_with_a_warning():
    with pytest.warns(UserWarning, match="falls back"):
        assert_same_loss_and_gradients(tiny("t5"), fused=False, **masked_batch())
    model = tiny()
    model.lm_head.register_forward_hook(lambda _, __, logits: logits * 2)
    with pytest.warns(UserWarning, match="changes its logits"):
        assert_same_loss_and_gradients(model, fused=False, **masked_batch())


def test_logits_are_made_for_the_labelled_rows_alone_and_a_chunk_at_a_time(monkeypatch):
    monkeypatch.setitem(cross_entropy._CHUNK, "cpu", 32 * VOCABULARY)
    model, batch, rows = Booster(fused_loss=True).boost(tiny())[0], global_batch("llama", 0, size=12), []
    batch["labels"][:, :3] = -100

    class Products(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            output = func(*args, **kwargs or {})
            if func is torch.ops.aten.mm.default and output.shape[1] == VOCABULARY:
                rows.append(len(output))
            return output

    with Products():
        model(**batch).loss.backward()
    assert rows == [32, 32, 8]
