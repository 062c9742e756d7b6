"""Steps through the stages, on real ranks, against one plain process."""

import functools
import itertools
from contextlib import nullcontext
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
import transformers

from colossal_lite.distributed.stages import Absent
from colossal_lite.optim import Adam
from colossal_lite.plugins.pipeline import model as pipeline_model
from colossal_lite.plugins.pipeline.runner import PipelineRunner
from colossal_lite.quantization.formats import WeightFormat
from tests.experts.common import mixture, stock_twin
from tests.models import (
    assert_close,
    boosted,
    device,
    fill_with_junk,
    gradients,
    lora,
    nf4,
    sgd,
    tiny,
    trainable,
    weights,
)
from tests.pipeline.common import LAYOUTS, clipped_step, deep, staged, with_twin
from tests.planning.accuracy import Meter
from tests.ranks import relative_error, run_ranks
from tests.steps.common import flat, make_items, pairwise, plain_log_probs, plain_loss
from tests.steps.test_forward_backward import require_plain_result
from tests.zoo.configs import tiny_model

# For each loss, the lengths in three steps. The last has fewer items than there are stages or copies.
STEPS = {
    None: [(3, 60, 17, 25, 4, 9, 31), (5, 17, 9, 12), (44,)],
    pairwise: [((3, 60), (17, 25), (9, 4), (31, 31)), ((5, 6), (13, 14), (9, 3)), ((44, 12),)],
}


def require_plain_training(booster, model, optimizer, twin, loss_fn=None, make_optimizer=sgd):
    start, plain = weights(twin), make_optimizer(twin)
    for seed, lengths in enumerate(STEPS[loss_fn]):
        items = make_items(lengths, seed)
        (loss := plain_loss(twin, items, loss_fn)).backward()
        expected = torch.stack([loss, torch.nn.utils.clip_grad_norm_(twin.parameters(), 0.5)])
        plain.step()
        plain.zero_grad()
        actual = clipped_step(booster, model, optimizer, items, loss_fn, micro_tokens=16)
        assert torch.allclose(actual, expected, rtol=1e-5)
    assert_close(weights(model), weights(twin), 1e-4, start)


def every_kind(stages):
    for kind, loss_fn in itertools.product(("full", "lora", "qlora"), STEPS):
        lean = {"activation_checkpointing": True, "fused_loss": True} if loss_fn is None else {}
        require_plain_training(*with_twin(kind, stages, **lean), loss_fn)
    long_rows = {"activation_checkpointing": True, "activation_offload": True, "tile_tokens": 8}
    require_plain_result(*with_twin("qlora", stages, **long_rows), make_items((5, 40, 9, 12)), micro_tokens=20)
    with mock.patch.object(pipeline_model, "_BUCKET_BYTES", 20_000):
        tied_embedding(stages)
    two_calls(stages)
    hooks_and_buffers(stages)


def tied_embedding(stages):
    booster, model, optimizer, twin = with_twin("full", stages, functools.partial(deep, tie_word_embeddings=True))
    require_plain_training(booster, model, optimizer, twin)
    own, copies = model.lm_head.weight, [None] * dist.get_world_size()
    assert own is model.model.embed_tokens.weight
    dist.all_gather_object(copies, None if isinstance(own, Absent) else own.detach())
    held = [copy for copy in copies if copy is not None]
    assert len(held) == 2 * dist.get_world_size() // stages and all(torch.equal(copy, held[0]) for copy in held)


def steer(block, _, output):
    output += 0.5
    block.calls += torch.is_grad_enabled()


def hooks_and_buffers(stages):
    def build():
        model = deep()
        model.model.embed_tokens.sparse = dist.get_world_size() > stages
        for block in model.model.layers:
            block.register_buffer("calls", torch.zeros((), dtype=torch.int64))
            block.register_forward_hook(steer)
        return model

    booster, model, optimizer, twin = with_twin("full", stages, build)
    twin.model.embed_tokens.sparse = False
    require_plain_result(booster, model, optimizer, twin, make_items((9, 12, 5, 7)), micro_tokens=1)
    assert [block.calls for block in model.model.layers] == [4 * stages // dist.get_world_size()] * 5


def two_calls(stages):
    """With uneven label counts. The second call has none at all; the third is a sum's second part."""
    booster, model, optimizer, twin = with_twin("full", stages, functools.partial(deep, tie_word_embeddings=True))
    first, second = make_items((12, 7, 10, 9)), make_items((11, 4, 12), 1)
    first[1]["labels"] = [-100] * 7
    (plain_loss(twin, first) + plain_loss(twin, second)).backward()
    for around_first in (nullcontext(), booster.no_sync(model)):
        with around_first:
            booster.forward_backward(model, first, optimizer, micro_tokens=12)
        assert booster.forward_backward(model, first[1:2], optimizer) == 0
        booster.forward_backward(model, second, optimizer, micro_tokens=12)
        assert_close(gradients(model), gradients(twin), 1e-5)
        optimizer.zero_grad()
    with booster.no_sync(model):
        booster.forward_backward(model, first, optimizer)
    with pytest.raises(RuntimeError, match="no_sync"):
        optimizer.step()
    twin.zero_grad()
    plain_loss(twin, first).backward()
    for one in (model, twin):
        one.lm_head.requires_grad_(False)
    booster.forward_backward(model, second, optimizer)
    plain_loss(twin, second).backward()
    assert_close(gradients(model), gradients(twin), 1e-5)


@pytest.mark.parametrize(("ranks", "stages"), [*LAYOUTS, (1, 1), (2, 1)])
def test_losses_norms_and_updates_match_one_plain_process(ranks, stages):
    run_ranks(ranks, every_kind if stages > 1 else one_stage, stages)


def one_stage(stages):
    booster, model, *others = with_twin("qlora", stages)
    require_plain_training(booster, model, *others)
    with pytest.raises(RuntimeError, match="forward_backward"):
        model(torch.tensor([[3, 4]]))


def only_training(word, build=deep):
    model = build()
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(word in name)
    return model


def by_percentile(model):
    return Adam(trainable(model), lr=1e-2, eps=1e-4, percentile_clipping=50)


def uneven_stages():
    for word in ("lm_head", "layers.0.", "layers.2."):
        case = with_twin("full", build=functools.partial(only_training, word), make_optimizer=by_percentile)
        require_plain_training(*case, make_optimizer=by_percentile)

    booster, model, optimizer, twin = with_twin("full")
    booster.forward_backward(model, items := make_items((9, 12)), optimizer)
    plain_loss(twin, items).backward()
    for head in (head for head in (model.lm_head, twin.lm_head) if head.weight.grad is not None):
        head.weight.grad *= 1000
    for order in (torch.inf, 2.0):
        expected = torch.nn.utils.clip_grad_norm_(twin.parameters(), 1.0, order)
        assert relative_error(optimizer.clip_grad_by_norm(1.0, order), expected) < 1e-5
    with pytest.raises(RuntimeError, match="clip_grad_by_norm"):
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)

    booster, model, optimizer, twin = with_twin("full", mixed_precision="fp16")
    start, scale = weights(model), optimizer._loss_scale
    scale.value = 1024.0
    booster.forward_backward(model, items, optimizer)
    if (gradient := model.model.layers[2].mlp.up_proj.weight.grad) is not None:
        gradient[0, 0] = torch.inf
    optimizer.step()
    optimizer.zero_grad()
    assert scale.value == 512 and all(map(torch.equal, weights(model).values(), start.values()))
    # Clipped in between, so the first call's gradients have to go back to the scale's units on every stage.
    for _ in range(2):
        booster.forward_backward(model, items, optimizer)
        optimizer.clip_grad_by_norm(torch.inf)
        plain_loss(twin, items).backward()
    assert_close(gradients(model), gradients(twin), 5e-3)


def test_a_large_gradient_an_overflow_or_nothing_to_train_on_one_stage():
    run_ranks(3, uneven_stages)


def other_models():
    items, pairs = make_items((9, 30, 4, 12)), make_items([(9, 30), (4, 12), (6, 5)])
    booster, model, optimizer = staged(mixture(), lora_config=lora(), quantization=nf4())
    require_plain_result(booster, model, optimizer, stock_twin(model, mixture()), items, micro_tokens=20)
    # Learnt positions; a state, and so one row a pass; keys and embeddings that later blocks share.
    for build in (
        functools.partial(tiny, "gpt2"),
        *(functools.partial(tiny_model, n) for n in ("mamba", "gemma3n_text")),
    ):
        case = with_twin("full", build=lambda build=build: build().eval())
        require_plain_result(*case, items, micro_tokens=20)
        require_plain_result(*case, pairs, pairwise)

    def tuned(config):
        torch.manual_seed(1)
        return peft.get_peft_model(deep(), config)

    for config in (
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
        peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
        lora(target_modules=["q_proj", "embed_tokens"], modules_to_save=["lm_head"], init_lora_weights=False),
        lora(use_dora=True, init_lora_weights=False),
    ):
        require_plain_result(*with_twin("full", build=functools.partial(tuned, config)), items, micro_tokens=20)

    booster, model, optimizer, twin = with_twin("lora")
    model.gradient_checkpointing_enable()
    require_plain_result(booster, model.train(), optimizer, twin, items, micro_tokens=20)
    with model.disable_adapter(), torch.no_grad():
        expected = flat([plain_log_probs(deep(), item) for item in items])
        assert relative_error(flat(booster.log_probs(model, items)), expected) < 1e-5

    ours, whole = (
        staged(deep().bfloat16(), mixed_precision="bf16"),
        boosted(None, deep().bfloat16(), mixed_precision="bf16"),
    )
    for booster, model, optimizer in (ours, whole):
        booster.forward_backward(model, items, optimizer, micro_tokens=1)
    assert_close(gradients(ours[1]), gradients(whole[1]), 1e-6)


@pytest.mark.filterwarnings("ignore")
def test_experts_other_architectures_and_other_adapters():
    run_ranks(2, other_models)


def what_a_stage_holds():
    with mock.patch.object(WeightFormat, "encode", autospec=True, side_effect=WeightFormat.encode) as encode:
        booster, model, optimizer = staged(deep(num_hidden_layers=6), lora_config=lora(), quantization=nf4())
    held = {name for name, parameter in model.named_parameters() if not isinstance(parameter, Absent)}
    in_flight, forward = [], PipelineRunner._forward

    def counting(runner, *args):
        in_flight.append(len(runner._in_flight) + 1)
        return forward(runner, *args)

    with mock.patch.object(PipelineRunner, "_forward", counting):
        booster.forward_backward(model, make_items([9] * 8), optimizer, micro_tokens=9)
    blocks = {int(name.split(".")[4]) for name in held if ".layers." in name}
    return blocks, encode.call_count, {name.split(".")[-2] for name in held if ".layers." not in name}, in_flight


def test_a_stage_quantizes_its_own_blocks_and_holds_no_more_micro_batches_than_stages_follow():
    blocks, encoded, others, in_flight = zip(*run_ranks(3, what_a_stage_holds), strict=True)
    assert sorted(index for own in blocks for index in own) == list(range(6))
    assert list(encoded) == [7 * len(own) for own in blocks]
    assert others == ({"embed_tokens", "norm"}, {"norm"}, {"norm", "lm_head"})
    assert [(len(counts), max(counts)) for counts in in_flight] == [(8, 3), (8, 2), (8, 1)]


def dropout_masks():
    _, model, _ = case = staged(deep(num_hidden_layers=2), lora_config=lora(lora_dropout=0.5))
    masks = []
    for block in model.get_base_model().model.layers:
        block.self_attn.q_proj.lora_dropout.default.register_forward_hook(lambda *call: masks.append(call[2] == 0))
    torch.manual_seed(0)
    model.train()
    for _ in range(2):
        clipped_step(*case, make_items([30]))
    return masks


def test_stages_that_are_seeded_alike_draw_their_own_dropout():
    masks = [mask for own in run_ranks(2, dropout_masks) for mask in own]
    assert len(masks) == 4 and not any(torch.equal(*pair) for pair in itertools.combinations(masks, 2))


def bytes_of_a_step():
    sizes = {"hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 16, "num_hidden_layers": 8}
    sent = {}
    for plugin in ("pipeline", "fsdp-qlora"):
        # The bytes don't depend on the weights' values, which would take long to draw and to quantize.
        with torch.device("meta"):
            model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=256, **sizes))
        booster, model, optimizer = boosted(plugin, model, lora_config=lora(), quantization=nf4())
        fill_with_junk(model)
        with Meter() as meter:
            booster.forward_backward(model, make_items((75, 75)), optimizer)
        sent[plugin] = meter.sent
    return sent


def test_a_step_sends_its_activations_and_little_else():
    for sent in run_ranks(2, bytes_of_a_step):
        assert 1 < sent["pipeline"] / (150 * 1024 * 4) < 1.01
        assert sent["pipeline"] < 0.05 * sent["fsdp-qlora"]


def on_a_device():
    booster, model, _, twin = case = with_twin("qlora", activation_checkpointing=True)
    assert {parameter.device.type for parameter in model.parameters()} == {device().type}
    require_plain_result(*case, make_items((9, 30, 4, 12)), bound=1e-3, micro_tokens=20)
    expected = twin.generate(torch.tensor([[3, 4]]), max_new_tokens=3)[:, 2:].tolist()
    assert booster.generate(model, [[3, 4]], max_new_tokens=3) == expected
    require_plain_training(*with_twin("full", build=functools.partial(deep, tie_word_embeddings=True)))


def test_on_gpus(on_gpus):
    on_gpus(on_a_device)
