"""Whole steps on real ranks, against one plain process."""

import functools
import itertools
import warnings
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecision
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import DTensor

from colossal_lite import Booster
from colossal_lite._compat import TorchDispatchMode
from colossal_lite.comm import rings
from colossal_lite.kernels import cross_entropy
from colossal_lite.plugins.fsdp import room as fsdp_room
from colossal_lite.quantization import Linear4bit
from colossal_lite.steps import generation
from examples.custom_plugin import AllReducePlugin
from tests.models import (
    PLUGINS,
    VOCABULARY,
    assert_close,
    boosted,
    device,
    every_plugin,
    gradients,
    lora,
    randomize_adapter,
    sgd,
    trainable,
    weights,
)
from tests.ranks import relative_error, run_ranks
from tests.steps.common import decoder, flat, make_items, pairwise, plain_log_probs, plain_loss
from tests.zoo.configs import tiny_model
from tools import fake_device

# For each loss, the lengths in three steps. The last has fewer items than there are ranks.
STEPS = {
    None: [(3, 600, 17, 250, 4, 90, 31), (5, 5, 130, 64, 9), (44,)],
    pairwise: [((3, 600), (17, 250), (90, 4), (31, 31)), ((5, 6), (130, 64), (9, 3)), ((44, 12),)],
}


def plain(plugin, model):
    """Under fsdp-qlora: stock peft on the weights that the 4-bit base stands for."""
    if plugin != "fsdp-qlora":
        return model
    quantized = Booster().enable_lora(decoder(), lora_config=lora(None), quantize=True).get_base_model()
    for name, layer in quantized.named_modules():
        if isinstance(layer, Linear4bit):
            model.get_submodule(name.removesuffix(".base_layer")).weight.data = layer.dequantize()
    return randomize_adapter(peft.get_peft_model(model, lora(None)))


def three_steps(model, optimizer, loss_fn, take_step):
    start, losses = weights(model), []
    for seed, lengths in enumerate(STEPS[loss_fn]):
        losses.append(take_step(make_items(lengths, seed)).item())
        optimizer.step()
        optimizer.zero_grad()
    return losses, weights(model), start


def backward(loss):
    loss.backward()
    return loss


@functools.cache
def in_one_plain_process(plugin, loss_fn):
    model = plain(plugin, decoder())
    return three_steps(model, sgd(model), loss_fn, lambda items: backward(plain_loss(model, items, loss_fn)))


def under_every_plugin():
    """With recomputation, a small model under an adapter is gathered a unit at a time, as a large one is."""
    results, setups = {}, [*((plugin, False) for plugin in PLUGINS), ("fsdp-qlora", True)]
    for (plugin, lean), loss_fn in itertools.product(setups, STEPS):
        booster, model, optimizer = boosted(plugin, decoder(), fused_loss=lean, activation_checkpointing=lean)
        step = functools.partial(
            booster.forward_backward, model, optimizer=optimizer, loss_fn=loss_fn, micro_tokens=150
        )
        results[plugin, loss_fn, lean] = three_steps(model, optimizer, loss_fn, step)
    return results


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_losses_and_updates_match_one_plain_process(ranks):
    results = run_ranks(ranks, under_every_plugin)
    assert len(results[0]) == 8
    for case, (losses, trained, _) in results[-1].items():
        expected_losses, expected, start = in_one_plain_process(*case[:2])
        assert losses == results[0][case][0] == pytest.approx(expected_losses, rel=1e-5)
        assert_close(trained, expected, 1e-4, start)


def require_plain_result(booster, model, optimizer, reference, items, loss_fn=None, bound=1e-4, **options):
    """On each rank, beside a plain copy of the model."""
    expected = backward(plain_loss(reference, items, loss_fn))
    loss = booster.forward_backward(model, items, optimizer, loss_fn, **options)
    assert loss.ndim == 0 and not loss.requires_grad and relative_error(loss, expected) < bound
    assert_close(gradients(model), gradients(reference), bound)
    with torch.no_grad():
        scores = [plain_log_probs(reference, item) for item in items]
    assert relative_error(flat(booster.log_probs(model, items, **options)), flat(scores)) < bound
    model.zero_grad()
    reference.zero_grad()


def both_losses(plugin, build, **options):
    case = (*boosted(plugin, build(), **options), build())
    require_plain_result(*case, make_items((9, 30, 4, 12)), micro_tokens=20)
    require_plain_result(*case, make_items([(9, 30), (4, 12), (6, 5)]), pairwise)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.head = nn.Embedding(VOCABULARY, 8), nn.Linear(8, VOCABULARY)

    def forward(self, tokens):
        return self.head(self.embedding(tokens).cumsum(1).tanh())


def adapted(config, family="llama"):
    model = peft.get_peft_model(decoder(family), config)
    return randomize_adapter(model).eval()


def other_models():
    tuned_prompt = peft.PromptTuningConfig(num_virtual_tokens=3, task_type="CAUSAL_LM")
    for plugin in ("ddp", "fsdp"):
        both_losses(plugin, Recurrent)
        both_losses(plugin, lambda: decoder("bloom"), activation_checkpointing=True)
        both_losses(plugin, lambda: decoder(tie_word_embeddings=True), activation_checkpointing=True, fused_loss=True)
        both_losses(plugin, lambda: adapted(lora(target_modules=["q_proj", "lm_head"])))
        both_losses(plugin, lambda: adapted(tuned_prompt))
    with pytest.warns(UserWarning, match="fused_loss=True"):
        both_losses("fsdp", decoder, plugin_options={"auto_wrap_policy": ModuleWrapPolicy({nn.Linear})})
    with mock.patch.dict(PLUGINS, custom=AllReducePlugin):
        both_losses("custom", decoder)


def test_models_that_cannot_be_packed_and_heads_of_every_kind():
    run_ranks(2, other_models)


class LargestLogits(TorchDispatchMode):
    rows = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if type(result) is torch.Tensor and result.ndim > 1 and result.shape[-1] == VOCABULARY and not func.is_view:
            self.rows = max(self.rows, result.numel() // VOCABULARY)
        return result


@pytest.mark.parametrize("trains_head", [False, True])
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gemma2", {"final_logit_softcapping": 2.0}),
        ("granite", {"logits_scaling": 0.5}),
        ("cohere", {"logit_scale": 3.0}),
    ],
)
def test_capped_and_scaled_logits_are_followed_and_never_whole(family, options, trains_head, monkeypatch):
    def build():
        model = decoder(family, tie_word_embeddings=False, **options)
        model.lm_head.weight.requires_grad_(trains_head).data *= 8
        return model

    monkeypatch.setitem(cross_entropy._CHUNK, "cpu", 1)
    reference, seen, pairs = build(), [], make_items([(90, 70), (4, 120)])
    reference.lm_head.register_forward_hook(lambda _, __, logits: seen.append(logits.abs().max()))
    booster, model, optimizer = boosted(None, build())
    require_plain_result(booster, model, optimizer, reference, pairs, pairwise)
    require_plain_result(booster, model, optimizer, reference, pairs)
    assert min(seen) > 2 * 2.0
    with LargestLogits() as largest:
        booster.forward_backward(model, pairs, optimizer, pairwise)
        booster.forward_backward(model, pairs, optimizer)
        booster.log_probs(model, pairs)
    assert largest.rows == 32
    assert model(input_ids=torch.tensor([[3, 4]]), labels=torch.tensor([[3, 4]])).logits.shape == (1, 2, VOCABULARY)


def unlabelled(length):
    return {"input_ids": [5] * length, "labels": [-100] * length}


def odd_steps(plugin):
    booster, model, optimizer = boosted(plugin, decoder())
    case = booster, model, optimizer, plain(plugin, decoder())
    tensors = [{name: torch.tensor(value) for name, value in item.items()} for item in make_items((2, 8))]
    require_plain_result(*case, [unlabelled(7), *tensors, unlabelled(1)], micro_tokens=4)
    ((first, second),) = make_items([(9, 5)])
    require_plain_result(
        *case, [[first, unlabelled(6)], [unlabelled(3) | {"weight": 1}] * 2, [first, second]], pairwise
    )
    for items in ([unlabelled(4), unlabelled(0)], []):
        assert booster.forward_backward(model, items, optimizer) == 0
        assert not any(gradient.any() for gradient in gradients(model).values())
        assert [scores.shape for scores in booster.log_probs(model, items)] == [(0,)] * len(items)
    assert booster.forward_backward(model, make_items((5, 6)), optimizer, lambda *_: 1.5) == 3

    calls = make_items((30, 4, 9, 8), 1), make_items((5, 21, 6), 2)
    for items in calls:
        booster.forward_backward(model, items, optimizer, micro_tokens=8)
        plain_loss(case[-1], items).backward()
    assert_close(gradients(model), gradients(case[-1]), 1e-4)


@every_plugin
def test_items_with_no_labels_no_items_and_two_calls_in_a_step(plugin):
    run_ranks(3, odd_steps, plugin)


def failures(plugin):
    booster, model, optimizer = boosted(plugin, decoder())
    case = booster, model, optimizer, plain(plugin, decoder())
    pairs = make_items([(9, 30), (4, 12), (6, 5), (7, 7), (8, 3), (20, 3)])

    def failing_on(victim, pair, log_probs):
        return pairwise(pair, log_probs) if pair is not victim else {}["oops"]

    def failing_inside(*_):
        if dist.get_rank() == 1:
            raise torch.OutOfMemoryError("oops")

    # In the first micro-batch, and in the last, for which DDP expects to send.
    for victim in (pairs[0], pairs[2], pairs[4]):
        with pytest.raises(KeyError, match="gradients were cleared"):
            booster.forward_backward(model, pairs, optimizer, functools.partial(failing_on, victim), micro_tokens=16)
        assert not gradients(model)
        require_plain_result(*case, pairs, pairwise, micro_tokens=16)
    last_block = [module for module in model.modules() if "DecoderLayer" in type(module).__name__][-1]
    for call in (functools.partial(booster.forward_backward, optimizer=optimizer), booster.log_probs):
        with last_block.mlp.register_forward_hook(failing_inside), pytest.raises(torch.OutOfMemoryError, match="oops"):
            call(model, pairs)
        require_plain_result(*case, pairs, micro_tokens=16)

    with pytest.raises(TypeError, match=r"one number.*shape \(20,\)"):
        booster.forward_backward(model, pairs[:1], optimizer, lambda _, log_probs: log_probs[1])
    temperature = torch.ones(3, requires_grad=True)
    with pytest.raises(ValueError, match=r"shape \(3,\) that requires gradients"):
        booster.forward_backward(model, pairs[:1], optimizer, lambda *both: pairwise(*both) * temperature.mean())
    with pytest.raises(RuntimeError, match="before the step"):
        booster.forward_backward(model, pairs[:1], optimizer, lambda pair, _: booster.log_probs(model, [pair]))
    if plugin == "fsdp":
        with pytest.raises(RuntimeError, match="before the step"):
            booster.forward_backward(model, pairs[:1], optimizer, lambda *_: model(torch.tensor([[3]])).logits.sum())
    with pytest.warns(UserWarning, match="has a gradient"):
        booster.forward_backward(model, pairs, optimizer, lambda *both: pairwise(*both).item())
    optimizer.zero_grad()
    with pytest.raises(ValueError, match="same items and options"):
        booster.forward_backward(model, pairs, optimizer, pairwise if dist.get_rank() else None)
    with pytest.raises(ValueError, match="same items"):
        booster.forward_backward(model, pairs[dist.get_rank() :: 2], optimizer)
    with pytest.raises(TypeError, match=r"items\[0\] is a str"):
        booster.log_probs(model, ["text"] if dist.get_rank() else pairs)
    require_plain_result(*case, pairs, pairwise)


@every_plugin
def test_a_failure_on_one_rank_is_raised_on_all_and_the_next_step_is_right(plugin):
    run_ranks(2, failures, plugin)


@pytest.mark.parametrize(
    ("items", "message"),
    [
        ({"input_ids": [[3, 4]], "labels": [[3, 4]]}, "don't collate"),
        ([{"input_ids": [3, 4]}], r"items\[0\] has the keys \['input_ids'\]"),
        ([{"input_ids": torch.tensor([[3, 4]]), "labels": [3, 4]}], "1-D"),
        ([[{"input_ids": [3.0, 4.0], "labels": [3, 4]}]], r"items\[0\]\[0\]\['input_ids'\] must be"),
        ([{"input_ids": [3, 4], "labels": [4]}], "unshifted"),
        ([{"input_ids": [3, 4, 5, 6, 7, 8], "labels": [4, 5, 6, 7, 8, 9]}], "successor"),
        ([{"input_ids": [3, VOCABULARY], "labels": [3, 4]}], "own tokenizer"),
        ([{"input_ids": [3, 4], "labels": [3, -1]}], "the id -1"),
        ([{"input_ids": [0, 3, 4], "labels": [-100, 3, 4], "attention_mask": [0, 1, 1]}], "no padding"),
    ],
)
def test_a_bad_item_is_named(items, message):
    booster, model, optimizer = boosted(None, decoder())
    with pytest.raises((TypeError, ValueError), match=message):
        booster.forward_backward(model, items, optimizer)


def test_bad_arguments_name_the_fix():
    (booster, model, optimizer), items = boosted(None, decoder()), make_items([5])
    with pytest.raises(TypeError, match=r"boost\(\) returned"):
        booster.log_probs(model.unwrap(), items)
    with pytest.raises(TypeError, match="optimizer third"):
        booster.forward_backward(model, items, pairwise)
    with pytest.raises(TypeError, match="micro_tokens by name"):
        booster.forward_backward(model, items, optimizer, 512)
    with pytest.raises(TypeError, match="causal language models"):
        booster.log_probs(boosted(None, decoder("t5"))[1], items)
    with pytest.raises(ValueError, match="micro_tokens"):
        booster.forward_backward(model, items, optimizer, micro_tokens=0)
    with torch.no_grad(), pytest.raises(ValueError, match="log_probs"):
        booster.forward_backward(model, items, optimizer)


def under_a_static_graph():
    booster, model, optimizer = boosted("ddp", decoder(), plugin_options={"static_graph": True})
    require_plain_result(booster, model, optimizer, decoder(), make_items((30, 10, 20, 25, 15)), micro_tokens=30)


def test_ddp_with_a_static_graph_accumulates_from_its_first_step():
    run_ranks(2, under_a_static_graph)


def test_a_loss_may_change_its_log_probs_in_place():
    case = *boosted(None, decoder()), decoder()
    require_plain_result(*case, make_items((9, 5)), lambda _, log_probs: log_probs.add_(4).square().sum())


def rows_and_reductions(plugin, small_bytes):
    fsdp_room._SMALL_GRADIENT_BYTES = small_bytes
    booster, model, optimizer = boosted(plugin, decoder())
    rows, reductions, items = [], [], make_items((30, 10, 20, 20, 25, 15, 35, 5))
    model.get_input_embeddings().register_forward_hook(lambda _, ids, __: rows.append(tuple(ids[0].shape)))
    before = model._before_backward

    def note_whether_it_syncs():
        reductions.append(model.module.require_backward_grad_sync if plugin == "ddp" else model._syncing)
        before()

    vars(model)["_before_backward"] = note_whether_it_syncs
    require_plain_result(booster, model, optimizer, plain(plugin, decoder()), items, micro_tokens=45)
    return rows[: len(rows) // 2], sum(reductions)


@pytest.mark.parametrize(
    ("plugin", "small_bytes", "reductions"), [("ddp", 0, 1), ("fsdp", 1 << 28, 1), ("fsdp-qlora", 0, 1), ("fsdp", 0, 2)]
)
def test_rows_have_no_padding_and_gradients_travel_once_where_they_fit(plugin, small_bytes, reductions):
    assert run_ranks(2, rows_and_reductions, plugin, small_bytes) == [([(1, 40), (1, 40)], reductions)] * 2


def gathers_in_a_step():
    counts, items, more = [], make_items((30, 10, 20, 20, 25, 15, 35, 5)), make_items((7, 12), seed=1)
    summing_apart = {"mixed_precision": MixedPrecision(reduce_dtype=torch.float64)}
    by_hand = {"auto_wrap_policy": lambda module, recurse, **_: recurse or "DecoderLayer" in type(module).__name__}
    for most, options in (
        (1 << 30, {}),
        (1 << 30, summing_apart),
        (1 << 30, {"shard_size": 1}),
        (0, {}),
        (1 << 30, by_hand),
    ):
        with (
            mock.patch.object(fsdp_room, "_SMALL_MODEL_BYTES", most),
            mock.patch.object(rings, "all_gather", wraps=rings.all_gather) as gather,
        ):
            booster, model, optimizer = boosted("fsdp-qlora", decoder(), plugin_options=options)
        reference = plain("fsdp-qlora", decoder())
        gather.reset_mock()
        with booster.no_sync(model):
            booster.forward_backward(model, items, optimizer, micro_tokens=45)
        counts.append(gather.call_count)
        with pytest.raises(RuntimeError, match="no_sync"):
            optimizer.step()
        booster.log_probs(model, more)
        booster.forward_backward(model, more, optimizer)
        (plain_loss(reference, items) + plain_loss(reference, more)).backward()
        assert_close(gradients(model), gradients(reference), 1e-4)
        assert all(isinstance(parameter, DTensor) for parameter in model.parameters())
    return counts


def test_a_small_model_is_gathered_once_a_step_unless_the_user_chose_its_units():
    """It has five units, or three by hand, and the step two micro-batches. Backward gathers a large one's blocks."""
    assert run_ranks(2, gathers_in_a_step) == [[5, 5, 0, 14, 10]] * 2


def scoring(plugin):
    build, pairs = functools.partial(decoder, attention_dropout=0.5), make_items([(9, 30), (4, 12), (6, 5)])
    booster = Booster(plugin=PLUGINS[plugin]())
    model = booster.enable_lora(build(), lora_config=lora(lora_dropout=0.5), quantize=True).train()
    model, optimizer, *_ = booster.boost(model, sgd(model))
    state, fresh = torch.get_rng_state(), booster.log_probs(model, pairs)
    assert torch.equal(state, torch.get_rng_state()) and all(module.training for module in model.modules())
    assert [list(map(len, pair)) for pair in fresh] == [[6, 20], [3, 8], [4, 4]] and not fresh[0][0].requires_grad

    for _ in range(2):
        booster.forward_backward(model, pairs, optimizer, pairwise)
        optimizer.step()
        optimizer.zero_grad()
        with model.disable_adapter():
            assert relative_error(flat(booster.log_probs(model, pairs)), flat(fresh)) < 1e-6
    assert relative_error(flat(booster.log_probs(model, pairs)), flat(fresh)) > 1e-3
    booster.forward_backward(model, pairs, optimizer)
    assert len(gradients(model)) == len(trainable(model)) == 28
    return flat(fresh)


@every_plugin
def test_scores_have_no_dropout_and_follow_a_disabled_adapter(plugin):
    first, second = run_ranks(2, scoring, plugin)
    assert torch.equal(first, second)


def test_a_routers_loss_is_added_by_default_and_named_with_a_loss_of_ones_own():
    build = functools.partial(tiny_model, "mixtral", output_router_logits=True, router_aux_loss_coef=0.5)
    (booster, model, optimizer), reference, (item,) = boosted(None, build()), build(), make_items([12])
    expected = backward(reference(**{name: torch.tensor([item[name]]) for name in ("input_ids", "labels")}).loss)
    assert relative_error(booster.forward_backward(model, [item], optimizer), expected) < 1e-5
    assert expected > plain_loss(reference, [item]) + 0.1
    assert_close(gradients(model), gradients(reference), 1e-4)
    with pytest.warns(UserWarning, match="output_router_logits"):
        booster.forward_backward(model, [item], optimizer, lambda _, log_probs: log_probs.sum())


def in_16_bits():
    warnings.simplefilter("error", UserWarning)
    items = make_items([(9, 30), (4, 12), (6, 5)])
    for precision, plugin in (("fp16", "fsdp-qlora"), ("fp16", "ddp"), ("bf16", "fsdp")):
        booster, model, optimizer = boosted(plugin, decoder(), mixed_precision=precision)
        if optimizer._loss_scale:
            optimizer._loss_scale.value = 256.0
        reference = plain(plugin, decoder())
        expected = backward(plain_loss(reference, items, pairwise))
        loss = booster.forward_backward(model, items, optimizer, pairwise, micro_tokens=16)
        optimizer.clip_grad_by_norm(float("inf"))
        assert loss.dtype == torch.float32 and relative_error(loss, expected) < 0.01
        assert_close(gradients(model), gradients(reference), 0.005 if precision == "fp16" else 0.04)


def test_mixed_precision_and_loss_scaling():
    run_ranks(2, in_16_bits)


def steps_on_the_device():
    if device().type == fake_device.NAME:  # It has no generators, and computes in host memory.
        generation.torch = mock.Mock(wraps=torch, Generator=lambda _: torch.Generator())
    results = {}
    for plugin in PLUGINS:
        (booster, model, optimizer), pairs = boosted(plugin, decoder()), make_items([(9, 30), (4, 12), (6, 5)])
        losses = [booster.forward_backward(model, pairs, optimizer, loss_fn).cpu() for loss_fn in STEPS]
        answers = booster.generate(model, [[5, 6, 7], [8], [9, 4]], max_new_tokens=3)
        drawn = booster.generate(model, [[5, 6, 7]] * 3, max_new_tokens=3, do_sample=True, seed=1)
        assert drawn[0] != drawn[1]
        results[plugin] = torch.stack(losses), flat(booster.log_probs(model, pairs)), gradients(model), answers
    return results


def test_gpus_give_the_cpus_result(on_gpus):
    for actual, expected in zip(
        on_gpus(steps_on_the_device)[-1].values(), run_ranks(1, steps_on_the_device)[0].values(), strict=True
    ):
        assert max(map(relative_error, actual[:2], expected[:2])) < 1e-4 and actual[3] == expected[3]
        assert_close(actual[2], expected[2], 1e-3)
