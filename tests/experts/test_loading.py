"""No rank ever has a copy of all the experts in 16 bits."""

import gc
import weakref

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from colossal_lite.finetune import assembly
from colossal_lite.finetune.settings import Settings
from colossal_lite.unstacked import StackingLater, Unstacked
from tests.experts.common import config, mixture
from tests.models import assert_identical, boosted, logits_of, sgd, weights
from tests.ranks import run_ranks

LAYERS, STACK = 6, 8 * 48 * 64


class Stacks(TorchDispatchMode):
    """The most values that are in new 3-D tensors at once."""

    def __init__(self):
        super().__init__()
        self.made, self.most = [], 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(kind is not torch.Tensor for kind in types):
            return NotImplemented
        outputs = func(*args, **kwargs or {})
        if func.overloadpacket in (torch.ops.aten.stack, torch.ops.aten.cat) and outputs.ndim == 3 and outputs.is_cpu:
            self.made.append((weakref.ref(outputs.untyped_storage()), outputs.numel()))
            self.most = max(self.most, sum(size for reference, size in self.made if reference() is not None))
        return outputs


def loaded_three_ways(folder):
    def whole():
        return boosted("fsdp-qlora", transformers.AutoModelForCausalLM.from_pretrained(folder), sgd, config())[1]

    def as_finetune_does():
        model = assembly.load_model(Settings(str(folder), "data", "output").completed())
        return boosted("fsdp-qlora", model, sgd, config())[1]

    def from_meta():
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
        booster, model, _ = boosted("fsdp-qlora", model, sgd, config())
        booster.load_model(model, folder)
        return model

    most, expected = [], whole()
    for load in (whole, as_finetune_does, from_meta):
        with Stacks() as stacks:
            model = load()
        gc.collect()
        assert all(reference() is None for reference, _ in stacks.made)
        assert_identical(weights(model, only_trainable=False), weights(expected, only_trainable=False))
        assert torch.equal(logits_of(model), logits_of(expected))
        most.append(stacks.most / STACK)
    return most


def test_finetune_and_load_model_stack_one_layer_at_a_time(tmp_path):
    mixture(experts=8, num_hidden_layers=LAYERS).save_pretrained(tmp_path)
    for whole, *lean in run_ranks(2, loaded_three_ways, tmp_path):
        assert whole >= 1.5 * LAYERS and all(1 <= most <= 2.5 for most in lean)


@pytest.mark.parametrize("lora", [config(), config(target_modules=["q_proj"], modules_to_save=["experts"])])
def test_experts_that_stay_dense_are_stacked_after_all(lora, tmp_path):
    mixture().save_pretrained(tmp_path)
    with StackingLater():
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert sum(isinstance(weight, Unstacked) for weight in model.parameters()) == 4
    model, expected = (boosted(None, base, sgd, lora)[1] for base in (model, mixture()))
    assert {type(weight) for weight in model.parameters()} == {torch.nn.Parameter}
    assert_identical(weights(model, only_trainable=False), weights(expected, only_trainable=False))
