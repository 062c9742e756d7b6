"""QLoRA on stacked experts against stock peft on the dequantized base."""

from unittest import mock

import bitsandbytes.functional as bnb
import pytest
import torch
import torch.distributed as dist

from colossal_lite.distributed import shards
from colossal_lite.quantization import BnbQuantizationConfig, quantize_model
from colossal_lite.quantization.experts import quantized_stacks
from tests.experts.common import (
    STACKS,
    DenseWeights,
    config,
    fresh_memory_is_nan,
    mixture,
    of_experts,
    stock_twin,
)
from tests.models import (
    PLUGINS,
    adamw,
    assert_close,
    boosted,
    global_batch,
    gradients,
    logits_of,
    loss_of,
    nf4,
    own_part,
    saved_tensors,
    sgd,
    train,
    trainable,
    weights,
)
from tests.ranks import relative_error, run_ranks, run_unlaunched
from tests.steps.common import make_items, plain_loss
from tools import fake_device

INT8, FP4 = BnbQuantizationConfig(load_in_8bit=True), BnbQuantizationConfig(load_in_4bit=True)
ITEMS = make_items([9, 14, 5, 11, 7])


def assert_same_gradients(ours, stock, bound=1e-4):
    actual, expected = gradients(ours), gradients(stock)
    assert list(actual) == list(expected) and of_experts(expected)
    assert max(relative_error(actual[name], expected[name]) for name in expected) < bound


def whole_steps():
    """Packed rows. The width is odd, so that no expert starts at a block, and 11 experts take two runs."""
    cases = [
        ("fsdp-qlora", "qwen3_moe", nf4(), {}),
        ("fsdp-qlora", "gpt_oss", nf4(), {"activation_checkpointing": True}),
        ("fsdp", "llama4_text", FP4, {}),
        ("fsdp", "qwen2_moe", None, {"activation_checkpointing": True}),
        ("ddp", "mixtral", INT8, {"fast_paths": False}),
    ]
    for plugin, family, quantization, options in cases:
        booster, model, optimizer = boosted(plugin, mixture(family, 11, 21), sgd, config(), quantization, **options)
        assert len(quantized_stacks(model)) == 4 * bool(quantization)
        stock = stock_twin(model, mixture(family, 11, 21))
        loss = booster.forward_backward(model, ITEMS, optimizer, micro_tokens=24)
        (expected := plain_loss(stock, ITEMS)).backward()
        assert relative_error(loss, expected) < 1e-4
        assert_same_gradients(model, stock)


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_losses_and_gradients_are_those_of_stock_peft(ranks):
    run_ranks(ranks, whole_steps)


def targets_in_either_order():
    for plugin, targets in zip(PLUGINS, (STACKS, STACKS[::-1], STACKS[::-1]), strict=True):
        lora = config(target_modules=[], target_parameters=targets)
        _, model, _ = boosted(plugin, mixture(experts=3), sgd, lora, nf4())
        stock = stock_twin(model, mixture(experts=3))
        assert {n: w.shape for n, w in weights(model).items()} == {n: w.shape for n, w in weights(stock).items()}
        loss_of(model, own_part(global_batch("llama", 0))).backward()
        loss_of(stock, global_batch("llama", 0)).backward()
        assert_same_gradients(model, stock)


def test_three_experts_on_two_ranks_with_the_targets_in_either_order():
    run_ranks(2, targets_in_either_order)


def route(model, choose):
    """Each token goes to the one expert `choose(token's row in the batch)`."""

    def reroute(_, args):
        hidden, indices, scores = args
        rows = torch.arange(len(hidden)) // 9
        return hidden, choose(rows)[:, None].expand_as(indices), scores

    for layer in model.get_base_model().model.layers:
        layer.mlp.experts.register_forward_pre_hook(reroute)


def of_idle_experts(name, tensor, idle=(0, 2, 3, 5, 6, 7, 8, 9)):
    return tensor.unflatten(0, (10, -1))[idle,] if "lora_A" in name else tensor.unflatten(1, (-1, 10))[..., idle]


def one_expert_a_rank():
    own = 1 + 3 * dist.get_rank()
    for plugin in PLUGINS:
        _, model, optimizer = boosted(plugin, mixture(experts=10), sgd, config(), nf4())
        stock = stock_twin(model, mixture(experts=10))
        route(model, lambda rows: rows * 0 + own)
        route(stock, lambda rows: 1 + 3 * (rows % 2))
        theirs = sgd(stock)
        for step in range(3):
            with fresh_memory_is_nan():
                loss_of(model, own_part(global_batch("llama", step))).backward()
            loss_of(stock, global_batch("llama", step)).backward()
            assert_close(gradients(model), gradients(stock), 1e-4)
            assert_close(of_experts(gradients(model)), of_experts(gradients(stock)), 1e-4)
            assert not any(of_idle_experts(*item).any() for item in of_experts(gradients(model)).items())
            for each in (optimizer, theirs):
                each.step()
                each.zero_grad()

    def undecayed(model):
        return torch.optim.AdamW(trainable(model), lr=1e-2, weight_decay=0)

    for plugin in ("ddp", "fsdp-qlora"):
        _, model, optimizer = boosted(
            plugin, mixture(experts=10), undecayed, config(), nf4(), {"fp8_communication": True}
        )
        route(model, lambda rows: rows * 0 + own)
        start, end = of_experts(weights(model)), of_experts(weights(train(model, optimizer, "llama")))
        assert all((end[name] - start[name]).any() for name in start)
        assert not any(of_idle_experts(name, end[name] - start[name]).any() for name in start)


def test_experts_with_no_token_get_exact_zeros_and_do_not_drift():
    run_ranks(2, one_expert_a_rank)


def in_16_bits_and_over_fp8():
    """The routing is fixed, as a tie that rounding tips would swamp other errors."""
    for family, precision, quantization, fp8, bound in (
        ("qwen3_moe", "bf16", nf4(), False, 0.03),
        ("gpt_oss", "fp16", nf4(), False, 0.005),
        ("mixtral", "bf16", None, False, 0.03),
        ("mixtral", "fp32", None, False, 1e-4),
        ("qwen3_moe", None, nf4(), True, 0.06),
    ):
        dtype = torch.bfloat16 if quantization is None else torch.float32
        base, options = mixture(family).to(dtype), {"fp8_communication": fp8}
        _, model, optimizer = boosted("fsdp", base, sgd, config(), quantization, options, mixed_precision=precision)
        stock = stock_twin(model, mixture(family).to(dtype).float())
        route(model, lambda rows: (2 * rows + dist.get_rank()) % 4)
        route(stock, lambda rows: rows % 4)
        optimizer.backward(loss_of(model, own_part(global_batch("llama", 0))))
        optimizer.clip_grad_by_norm(1e9)
        loss_of(stock, global_batch("llama", 0)).backward()
        assert_close(of_experts(gradients(model)), of_experts(gradients(stock)), bound)
        assert not fp8 or model.fp8_state.bytes_saved > 0


def test_mixed_precision_and_fp8_change_the_gradients_by_their_rounding():
    run_ranks(2, in_16_bits_and_over_fp8)


def trained(plugin, root, steps, resumes=False):
    booster, model, optimizer = boosted(plugin, mixture("gpt_oss", 5), adamw, config(), nf4())
    start = weights(model)
    if resumes:
        booster.load_checkpoint(root, model, optimizer, step=2)
    for step in steps:
        train(model, optimizer, "llama", [step])
        if step == 1:
            booster.save_checkpoint(root, 2, model, optimizer)
    return start, weights(model)


def test_a_run_resumes_on_another_rank_count_and_plugin(tmp_path):
    start, unbroken = run_ranks(2, trained, "fsdp-qlora", tmp_path, range(4))[0]
    for ranks, plugin in ((3, "fsdp-qlora"), (1, "ddp")):
        assert_close(run_ranks(ranks, trained, plugin, tmp_path, range(2, 4), True)[0][1], unbroken, 1e-4, start)


@pytest.mark.parametrize("recomputes", [False, True])
def test_few_experts_are_ever_dense_and_none_stays_so(recomputes):
    _, model, _ = boosted(
        None, mixture(experts=64, width=128), sgd, config(), nf4(), activation_checkpointing=recomputes
    )
    expert = 2 * 128 * 64
    with DenseWeights({64 * expert, 32 * expert}) as watch:
        loss = loss_of(model, global_batch("llama", 0))
        assert watch.alive == 0
        loss.backward()
    assert expert < watch.most_alive <= 8 * expert and watch.alive == watch.whole_stacks == 0
    assert all(gradient.any() for gradient in of_experts(gradients(model)).values())


@pytest.mark.parametrize("precision", [None, "fp32"])
def test_an_adapter_on_dense_experts_is_never_a_dense_update(precision):
    for fast_paths in (True, False):
        base = mixture(experts=24, width=768).to(torch.bfloat16 if precision else torch.float32)
        _, model, _ = boosted(None, base, sgd, config(), mixed_precision=precision, fast_paths=fast_paths)
        with DenseWeights({24 * 768 * 64, 24 * 1536 * 64}) as watch:
            loss_of(model, global_batch("llama", 0)).backward()
        assert (watch.whole_stacks == 0) == fast_paths


def test_the_products_are_grouped_whichever_way_the_model_was_told_to_run_its_experts():
    model = mixture(experts=8)
    model.set_experts_implementation("eager")
    model = boosted(None, model, sgd, config(), nf4())[1]
    with mock.patch("torch.nn.functional.grouped_mm", wraps=torch.nn.functional.grouped_mm) as grouped_mm:
        kept = saved_tensors(lambda: loss_of(model, global_batch("llama", 0)))
    # For each of two layers' two stacks: the model's call, the codes' product, and the adapter's two.
    assert grouped_mm.call_count == 2 * 2 * 4
    assert not any(tensor.shape in ((8, 48, 64), (8, 64, 24)) for tensor in kept)


def held_by_a_rank():
    whole = quantized_stacks(quantize_model(mixture(experts=9, width=64), nf4()))
    with mock.patch.object(bnb, "quantize_4bit", wraps=bnb.quantize_4bit):
        _, model, optimizer = boosted("fsdp-qlora", mixture(experts=9, width=64), sgd, config())
        quantized = sum(call.args[0].numel() for call in bnb.quantize_4bit.call_args_list)
    train(model, optimizer, "llama", range(1))
    stacks = quantized_stacks(model).values()
    for ours, expected in zip(stacks, whole.values(), strict=True):
        assert all(torch.equal(shards.whole(a), b) for a, b in zip(ours.stored[:2], expected.stored[:2], strict=True))
    held = sum(shards.local(part).untyped_storage().nbytes() for stack in stacks for part in stack.stored[:2])
    assert all(stack.source is None for stack in stacks)
    return 8 * held / sum(stack.shape.numel() for stack in stacks), quantized


def test_a_rank_quantizes_and_holds_only_its_share():
    ((bits, quantized),) = run_ranks(1, held_by_a_rank)
    assert 4 < bits <= 4.2
    assert all(own <= 4.2 / 3 and count < 1.01 * quantized / 3 for own, count in run_ranks(3, held_by_a_rank))


def generated():
    booster, model, _ = boosted("fsdp-qlora", mixture(experts=10), sgd, config())
    stock, prompts = stock_twin(model, mixture(experts=10)), [[5, 9, 11], [7, 3], [20, 21, 22, 23]]
    options = {"max_new_tokens": 5, "min_new_tokens": 5, "do_sample": False}
    expected = [stock.generate(input_ids=torch.tensor([ids]), **options)[0, len(ids) :].tolist() for ids in prompts]
    assert booster.generate(model, prompts, **options) == expected
    with model.disable_adapter(), stock.disable_adapter():
        assert relative_error(logits_of(model), logits_of(stock)) < 1e-5


def test_generation_and_the_disabled_adapter():
    run_ranks(2, generated)


def test_compiled_blocks_give_the_same_gradients():
    with mock.patch("torch.compile", lambda function, compile=torch.compile: compile(function, backend="aot_eager")):
        model = boosted(None, mixture(experts=10, num_hidden_layers=1), sgd, config(), nf4(), compile=True)[1]
        loss_of(model, global_batch("llama", 0)).backward()
    stock = stock_twin(model, mixture(experts=10, num_hidden_layers=1))
    loss_of(stock, global_batch("llama", 0)).backward()
    assert_same_gradients(model, stock)


def balancing_loss(is_asked):
    base = mixture(output_router_logits=is_asked, router_aux_loss_coef=0.5)
    booster, model, optimizer = boosted("fsdp-qlora", base, sgd, config())
    rows = []
    base.model.layers[0].register_forward_pre_hook(lambda _, args: rows.append(args[0].shape[:2]))
    loss = booster.forward_backward(model, ITEMS, optimizer)
    assert len(rows) == 1 and rows[0][0] == 1
    return loss.item(), plain_loss(stock_twin(model, mixture()), ITEMS).item()


def test_the_balancing_loss_is_off_unless_the_config_asks_and_keeps_packing():
    loss, plain = run_ranks(2, balancing_loss, False)[0]
    assert loss == pytest.approx(plain, rel=1e-5)
    assert run_ranks(2, balancing_loss, True)[0][0] > plain + 0.4


def on_the_device():
    _, model, optimizer = boosted("fsdp-qlora", mixture("gpt_oss", 40), sgd, config(), activation_checkpointing=True)
    stock = stock_twin(model, mixture("gpt_oss", 40))
    optimizer.backward(loss_of(model, own_part(global_batch("llama", 0))))
    stock(**global_batch("llama", 0)).loss.backward()
    # A GPU's quantizer rounds a few weights the other way.
    assert_close(of_experts(gradients(model)), of_experts(gradients(stock)), 0.02)


def test_a_step_on_a_gpu(on_gpus):
    on_gpus(on_the_device)


def reads_in_a_step(experts):
    card = fake_device.install()
    model = mixture(experts=experts, num_hidden_layers=3)
    booster, model, optimizer = boosted(None, model, sgd, config(), nf4(), mixed_precision="bf16")
    for _ in range(2):
        card.reads.clear()
        booster.forward_backward(model, ITEMS, optimizer)
    return sum(card.reads.values())


@pytest.mark.parametrize(("experts", "reads"), [(32, 0), (33, 3)])
def test_the_host_waits_once_a_layer_and_only_if_the_experts_take_several_runs(experts, reads):
    assert run_unlaunched(1, reads_in_a_step, experts) == [reads]
