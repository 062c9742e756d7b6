"""The fused loss, attention per sample, the lean norm and compilation compute what the model itself does."""

import copy

import pytest
import torch
import torch.nn.functional as F
from peft import get_peft_model

from colossal_lite import Booster
from colossal_lite.transforms import cross_entropy, fused_attention, tiled_attention
from tests.models import (
    VOCABULARY,
    assert_close,
    boosted,
    global_batch,
    gradients,
    lora,
    loss_of,
    randomize_adapter,
    tiny,
    train,
    weights,
)
from tests.ranks import relative_error, run_ranks


def masked_batch():
    batch = global_batch("llama", 0)
    batch["labels"][:, :3] = batch["labels"][2] = -100
    return batch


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


@pytest.mark.parametrize(("family", "options"), [("llama", {}), ("gpt2", {}), ("mistral", {"sliding_window": 4})])
def test_packed_samples_give_what_they_give_alone(family, options):
    ids, lengths = global_batch("llama", 0)["input_ids"].flatten(), [9, 1, 30, 14]
    model, alone = Booster().boost(tiny(family, **options))[0], tiny(family, **options)
    positions = torch.cat([torch.arange(length) for length in lengths])
    actual = model(input_ids=ids[None], position_ids=positions[None], use_cache=False).logits
    expected = torch.cat([alone(input_ids=sample[None]).logits for sample in ids.split(lengths)], dim=1)
    assert relative_error(actual, expected) < 1e-5
    actual.square().sum().backward()
    expected.square().sum().backward()
    assert_close(gradients(model), gradients(alone), 1e-5)


@pytest.mark.parametrize(("batch", "key_heads", "lengths"), [(1, 2, [150, 1, 64, 30]), (3, 6, [70]), (2, 1, [5])])
def test_tiled_attention_matches_torchs(batch, key_heads, lengths):
    torch.manual_seed(0)
    shapes = [(batch, sum(lengths), heads, 16) for heads in (6, key_heads, key_heads)]
    narrow = [torch.randn(shape).bfloat16().transpose(1, 2).requires_grad_() for shape in shapes]
    wide = [tensor.detach().float().requires_grad_() for tensor in narrow]
    samples = zip(*(tensor.split(lengths, dim=2) for tensor in wide), strict=True)
    expected = torch.cat(
        [F.scaled_dot_product_attention(*s, is_causal=True, scale=0.3, enable_gqa=True) for s in samples], 2
    )
    actual = tiled_attention.tiled_attention(*narrow, torch.tensor(lengths), 0.3)
    grad = torch.randn_like(actual)
    pairs = zip(
        torch.autograd.grad(actual, narrow, grad), torch.autograd.grad(expected, wide, grad.float()), strict=True
    )
    for ours, theirs in ((actual, expected), *pairs):
        assert relative_error(ours, theirs) < 0.01


@pytest.mark.parametrize("family", ["llama", "gemma"])
def test_a_bf16_model_is_as_close_to_fp32_as_without_us(family):
    exact = tiny(family, head_dim=16).bfloat16().float()
    for name, parameter in exact.named_parameters():
        if "norm" in name:
            parameter.data = (torch.rand_like(parameter) + 0.5).bfloat16().float()
    stock, ours = copy.deepcopy(exact).bfloat16(), Booster().boost(copy.deepcopy(exact).bfloat16())[0]
    for model in (exact, stock, ours):
        loss_of(model, masked_batch()).backward()
    assert ("forward" in vars(ours.model.norm)) == (family == "llama")
    for name, expected in gradients(exact).items():
        assert relative_error(gradients(ours)[name], expected) < 1.5 * relative_error(gradients(stock)[name], expected)


def compiled(as_on_a_gpu):
    fused_attention._is_steered = lambda _: as_on_a_gpu
    # The tracing is what is under test. Generating C++ for it would take a minute.
    torch.compiler.set_stance("default", force_backend="aot_eager")
    counters, results = torch._dynamo.utils.counters, []
    for enabled in (False, True):
        _, model, optimizer = boosted(
            "fsdp-qlora",
            tiny("qwen2", num_hidden_layers=4),
            compile=enabled,
            activation_checkpointing=True,
            fused_loss=True,
        )
        start = weights(model)
        results.append(weights(train(model, optimizer, "llama")))
    assert_close(results[1], results[0], 1e-5, start)
    # The first block has a graph of its own, because its input needs no gradient.
    assert (dict(counters["graph_break"]), counters["stats"]["unique_graphs"]) == ({}, 2), counters


@pytest.mark.parametrize("as_on_a_gpu", [False, True])
def test_compiled_blocks_share_a_graph_with_no_break(as_on_a_gpu):
    run_ranks(1 if as_on_a_gpu else 2, compiled, as_on_a_gpu)


def test_the_fused_loss_in_fp16_with_large_activations():
    head, hidden, targets = torch.nn.Linear(8, 5), torch.full((400, 8), 9.0), torch.zeros(400, dtype=torch.long)
    head.weight.data.zero_()
    (expected,) = torch.autograd.grad(F.cross_entropy(head(hidden), targets, reduction="sum"), head.weight)
    with torch.autocast("cpu", torch.float16):
        loss = cross_entropy.head_cross_entropy(head, hidden, targets, cross_entropy.LogitTransform(), 5)
    assert relative_error(torch.autograd.grad(loss, head.weight)[0], expected) < 0.01
