"""What goes wrong on one stage, and what is refused."""

import copy
import functools
import io
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from colossal_lite import Booster
from colossal_lite.optim import AnalysisAdam
from colossal_lite.plugins import PipelinePlugin
from colossal_lite.plugins.pipeline import model as pipeline_model
from tests.models import Net, boosted, lora, tiny, trainable
from tests.pipeline.common import deep, staged, with_twin
from tests.pipeline.test_steps import require_plain_training
from tests.ranks import run_ranks
from tests.steps.common import make_items
from tests.steps.test_forward_backward import require_plain_result


def failing_at(turn):
    calls = iter(range(1, 100))

    def fail(*_):
        if next(calls) == turn:
            raise torch.OutOfMemoryError("no room")

    return fail


def errors_on_each_stage(stages):
    booster, model, optimizer, _ = case = with_twin("full", stages)
    items, is_first_copy = make_items([9] * 8), booster.plugin.rank == 0
    calls = {
        "train": lambda: booster.forward_backward(model, items, optimizer, micro_tokens=9),
        "score": lambda: booster.log_probs(model, items, micro_tokens=9),
        "generate": lambda: booster.generate(model, [[3, 4]] * 2, min_new_tokens=5, max_new_tokens=5),
    }
    for block in (model.model.layers[at].mlp for at in (0, 2, 4)):
        for turn in (1, 4):
            hooks = [(block.register_forward_hook, name) for name in calls]
            for register, name in (*hooks, (block.register_full_backward_hook, "train")):
                with register(failing_at(turn * is_first_copy)), pytest.raises(torch.OutOfMemoryError, match="no room"):
                    calls[name]()
                assert all(parameter.grad is None for parameter in model.parameters())
    with pytest.raises(ZeroDivisionError):
        booster.forward_backward(model, items, optimizer, lambda *_: 1 / 0)
    with pytest.raises(RuntimeError, match="loss_fn can't call"):
        booster.forward_backward(model, items, optimizer, lambda *_: model(torch.tensor([[3]])))
    with (
        mock.patch.object(pipeline_model, "_buckets", side_effect=MemoryError)
        if dist.get_rank() == 1
        else nullcontext()
    ):
        with pytest.raises(MemoryError):
            calls["train"]()
        optimizer.zero_grad()
    with pytest.raises(ValueError, match="same items"):
        booster.forward_backward(model, items[dist.get_rank() :], optimizer)
    with pytest.raises(RuntimeError, match="stopped at different"):
        booster.generate(model, [[3, 4]] * 2, max_new_tokens=9, stopping_criteria=[stopping_by_rank])
    require_plain_result(*case, items, micro_tokens=9)


def stopping_by_rank(ids, *_, **__):
    return torch.full([len(ids)], ids.shape[1] > 2 + dist.get_rank())


@pytest.mark.parametrize(("ranks", "stages"), [(3, 3), (4, 2)])
def test_an_error_in_forward_backward_or_the_loss_reaches_every_rank_and_training_goes_on(ranks, stages):
    run_ranks(ranks, errors_on_each_stage, stages)


class Normalizing(torch.optim.SGD):
    """Its step reads all the gradients."""

    def step(self):
        torch.nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 0.1)
        return super().step()


def checkpointed(forward, hidden, **others):
    return torch.utils.checkpoint.checkpoint(functools.partial(forward, **others), hidden, use_reentrant=True)


def refusals():
    for stages in (0, 3, 2.0, True):
        with pytest.raises(ValueError, match="stages must divide the 2 ranks"):
            PipelinePlugin(stages)
    for model, reason in (
        (Net(), "isn't a transformers causal"),
        (tiny("t5"), "isn't a transformers causal"),
        (deep(num_hidden_layers=1), "1 blocks for 2 stages"),
        (tiny("mixtral", output_router_logits=True), "output_router_logits"),
        (tiny("opt", layerdrop=0.1), "layerdrop"),
    ):
        with pytest.raises(ValueError, match=reason):
            Booster(plugin=PipelinePlugin()).boost(model)
    boosted("fsdp", model)

    booster, model, optimizer = staged(deep())
    ids = torch.tensor([[3, 4, 5]])
    for call in (model, model.unwrap(), model.generate):
        with pytest.raises(RuntimeError, match=r"forward_backward.*log_probs.*generate"):
            call(input_ids=ids)
    for call in (lambda: torch.save(model.state_dict(), io.BytesIO()), lambda: [p.sum() for p in model.parameters()]):
        with pytest.raises(RuntimeError, match="another stage"):
            call()
    with pytest.raises(RuntimeError, match="save_lora_as_pretrained"):
        model.save_pretrained("nowhere")
    with pytest.raises(TypeError, match="before boost"):
        copy.deepcopy(model)
    with pytest.raises(TypeError, match="Booster that boosted it"):
        booster.log_probs(boosted("ddp", deep())[1], [])
    block = model.model.layers[1]
    # Around the hooks too, as older transformers has it.
    block._call_impl = functools.partial(checkpointed, block._call_impl)
    with pytest.raises(RuntimeError, match="reentrant"):
        booster.forward_backward(model, make_items([9]), optimizer)

    booster, model, optimizer = staged(deep().bfloat16(), lora_config=lora(), mixed_precision="bf16")
    optimizer.add_param_group({"params": [model.lm_head.weight.requires_grad_()]})
    booster.forward_backward(model, make_items([9]), optimizer)
    with pytest.raises(RuntimeError, match="unfrozen after boost"):
        optimizer.clip_grad_by_norm(1.0)
    model.add_adapter("late", lora())
    model.set_adapter("late")
    for call in (lambda: booster.log_probs(model, []), lambda: booster.save_lora_as_pretrained(model, "nowhere")):
        with pytest.raises(RuntimeError, match="added after boost"):
            call()

    for kind, reason in ((Normalizing, "ties"), (torch.optim.LBFGS, "ties"), (AnalysisAdam, "one stage")):
        with pytest.raises(TypeError, match=reason):
            staged(deep(), make_optimizer=lambda model, kind=kind: kind(trainable(model)))
    for kind in (torch.optim.Adagrad, torch.optim.Adafactor):

        def make(model, kind=kind):
            return kind(trainable(model), **{"eps": 1e-4} if kind is torch.optim.Adagrad else {})

        require_plain_training(*with_twin("full", make_optimizer=make), make_optimizer=make)


def test_what_cannot_work_is_refused_with_the_fix():
    run_ranks(2, refusals)
