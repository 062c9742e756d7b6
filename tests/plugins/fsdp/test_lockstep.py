"""Ranks that run different units get an error in training, and help each other outside it."""

import pytest
import torch
import torch.distributed as dist

from tests.models import (
    Branching,
    adamw,
    assert_identical,
    boosted,
    global_batch,
    loss_of,
    own_part,
    tiny,
    train,
    weights,
)
from tests.ranks import relative_error, run_ranks


def branching_across_units():
    _, model, _ = boosted("fsdp", Branching())
    x = global_batch("net", 0)["x"]
    with pytest.raises(RuntimeError, match=r"rank 1 is at branches\.1.*auto_wrap_policy"):
        model(x, dist.get_rank())
    with torch.no_grad():
        assert relative_error(model(x, dist.get_rank()), Branching()(x, dist.get_rank())) < 1e-6


def test_different_units_are_an_error_in_training_and_work_in_evaluation():
    run_ranks(2, branching_across_units)


def interrupted(plugin, family):
    _, model, optimizer = boosted(plugin, tiny(family), adamw)
    expected = weights(train(model, optimizer, family))
    _, model, optimizer = boosted(plugin, tiny(family), adamw)
    prompt = own_part(global_batch(family, 7))["input_ids"][:1]
    length = 2 + 3 * dist.get_rank()
    for step in range(3):
        with torch.inference_mode():
            loss_of(model, own_part(global_batch(family, 7)))
        generated = model.generate(input_ids=prompt, min_new_tokens=length, max_new_tokens=length, do_sample=False)
        loss_of(model, own_part(global_batch(family, 8)))
        loss_of(model, own_part(global_batch(family, step))).backward()
        loss_of(model, own_part(global_batch(family, 8)))
        optimizer.step()
        optimizer.zero_grad()
        if step == 0:
            first = generated
    assert_identical(weights(model), expected)
    return prompt, first


@pytest.mark.parametrize(
    ("plugin", "family"), [("ddp", "llama"), ("fsdp", "llama"), ("fsdp", "t5"), ("fsdp-qlora", "llama")]
)
def test_generation_and_extra_forwards_change_nothing(plugin, family):
    for rank, (prompt, generated) in enumerate(run_ranks(2, interrupted, plugin, family)):
        if plugin != "fsdp-qlora":
            length = 2 + 3 * rank
            assert torch.equal(generated, tiny(family).generate(prompt, min_new_tokens=length, max_new_tokens=length))


class TwoHeads(Branching):
    def forward(self, x):
        return [branch(x).square().mean() for branch in self.branches]


def losses_of_different_heads():
    _, model, _ = boosted("fsdp", TwoHeads())
    x = own_part(global_batch("net", 0))["x"]
    for used in ([dist.get_rank()], [1] if dist.get_rank() else [0, 1]):
        with pytest.raises(RuntimeError, match=r"different branches.*auto_wrap_policy"):
            sum(loss for head, loss in enumerate(model(x)) if head in used).backward()


def test_losses_on_different_units_are_an_error():
    run_ranks(2, losses_of_different_heads)
