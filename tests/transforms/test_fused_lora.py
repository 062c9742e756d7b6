"""The fused LoRA layer against peft's."""

import copy

from peft import get_peft_model

from colossal_lite import Booster
from colossal_lite.quantization import quantize_model
from tests.models import (
    assert_close,
    assert_identical,
    backward_nodes,
    boosted,
    global_batch,
    gradients,
    logits_of,
    lora,
    loss_of,
    nf4,
    own_part,
    randomize_adapter,
    tiny,
    train,
    weights,
)
from tests.ranks import relative_error, run_ranks


def with_adapter_disabled():
    config = lora(modules_to_save=["lm_head"])
    _, model, optimizer = boosted("fsdp-qlora", tiny(), lora_config=config)
    with model.disable_adapter():
        logits_of(model)
    expected = weights(train(model, optimizer, "llama"))
    _, model, optimizer = boosted("fsdp-qlora", tiny(), lora_config=config)
    for step in range(3):
        loss = loss_of(model, own_part(global_batch("llama", step)))
        with model.disable_adapter():
            assert relative_error(logits_of(model), logits_of(quantize_model(tiny(), nf4()))) < 1e-6
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_identical(weights(model), expected)


def test_disable_adapter_between_forward_and_backward():
    run_ranks(2, with_adapter_disabled)


def test_base_and_adapter_are_one_function_with_pefts_gradients():
    stock = randomize_adapter(get_peft_model(tiny(), lora()))
    ours = Booster().boost(copy.deepcopy(stock))[0]
    losses = [loss_of(model, global_batch("llama", 0)) for model in (ours, stock)]
    # q, k and v are one, as are gate and up. The head's is the one product that is left.
    assert [backward_nodes(losses[0])[name] for name in ("_StoredLinearBackward", "MmBackward0")] == [8, 1]
    sum(losses).backward()
    assert_close(gradients(ours), gradients(stock), 1e-5)
