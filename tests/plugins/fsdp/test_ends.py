"""A whole step gathers an untied embedding and head only while it needs them, and a user's code can still read them."""

import contextlib
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from peft import PromptTuningConfig, get_peft_model
from torch.distributed.tensor import DTensor

from colossal_lite import Booster
from colossal_lite.kernels import cross_entropy
from colossal_lite.plugins import TorchFSDPPlugin
from colossal_lite.plugins.fsdp import room as fsdp_room
from colossal_lite.plugins.fsdp.ends import find_ends, runs_users_code
from tests.models import (
    DECODER,
    assert_close,
    boosted,
    global_batch,
    gradients,
    lora,
    own_part,
    randomize_adapter,
    sgd,
    tiny,
)
from tests.ranks import relative_error, run_ranks
from tests.steps.common import decoder, flat, make_items, plain_log_probs, plain_loss

ITEMS = make_items((9, 8, 7, 6, 5, 4))


def gathered_ends(model):
    ends = {"embedding": model.get_input_embeddings(), "head": model.get_output_embeddings()}
    return {name for name, end in ends.items() if not isinstance(next(end.parameters()), DTensor)}


@contextlib.contextmanager
def watching(model):
    """What is gathered in the blocks, in both passes, and in the chunked loss. A hook would be a user's code."""
    seen, layer = set(), type(model.model.layers[0])
    run_block, run_loss = layer.forward, cross_entropy._LinearCrossEntropy.apply

    def note(place):
        seen.update((place, end) for end in gathered_ends(model) or [None])

    def block(*args, **kwargs):
        note("forward")
        if (outputs := run_block(*args, **kwargs)).requires_grad:
            outputs.register_hook(lambda _: note("backward"))
        return outputs

    with (
        mock.patch.object(layer, "forward", block),
        mock.patch.object(cross_entropy._LinearCrossEntropy, "apply", lambda *args: note("loss") or run_loss(*args)),
    ):
        yield seen


def in_whole_steps():
    warnings.filterwarnings("error", ".*(logits|falls back)")
    for fused_loss, fsdp_room._SMALL_GRADIENT_BYTES in ((False, 0), (True, 1 << 28)):
        booster, model, optimizer = boosted("fsdp", decoder(), fused_loss=fused_loss)
        plain_loss(reference := decoder(), ITEMS).backward()
        # The second follows a script.
        for _ in range(2):
            optimizer.zero_grad()
            with watching(model) as seen:
                booster.forward_backward(model, ITEMS, optimizer, micro_tokens=12)
                scores = booster.log_probs(model, ITEMS)
            assert seen == {("forward", None), ("loss", "head"), ("backward", None)}
            assert_close(gradients(model), gradients(reference), 1e-5)
            assert relative_error(flat(scores), flat(plain_log_probs(reference, ITEMS))) < 1e-5

        place = cross_entropy._LinearCrossEntropy, "backward" if fused_loss else "forward"
        failure = mock.patch.object(*place, side_effect=KeyError("planted"))
        with failure if dist.get_rank() else contextlib.nullcontext(), pytest.raises(Exception, match="planted"):
            booster.forward_backward(model, ITEMS, optimizer, micro_tokens=12)
        booster.forward_backward(model, ITEMS, optimizer, micro_tokens=12)
        assert_close(gradients(model), gradients(reference), 1e-5)


def with_adapters():
    fsdp_room._SMALL_MODEL_BYTES = 0
    for config in (
        lora(target_modules=["q_proj", "embed_tokens", "lm_head"]),
        lora(modules_to_save=["embed_tokens", "lm_head"]),
        lora(trainable_token_indices={"embed_tokens": [5, 7], "lm_head": [5, 7]}),
        PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    ):
        model, reference = (randomize_adapter(get_peft_model(decoder(), config)) for _ in range(2))
        booster = Booster(plugin=TorchFSDPPlugin(), activation_checkpointing=isinstance(config, type(lora())))
        model, optimizer, *_ = booster.boost(model, sgd(model))
        assert len(model._ends.units) == 2
        # Under a tuned prompt, a pair is two rows before one backward.
        items = make_items([(9, 5), (4, 7), (6, 6)])
        booster.forward_backward(model, items, optimizer)
        plain_loss(reference, items).backward()
        assert_close(gradients(model), gradients(reference), 1e-5)


def with_a_users_code():
    patched = boosted("fsdp", decoder(), activation_checkpointing=True, mixed_precision="bf16")[1]
    assert not runs_users_code(patched)
    patched.model.norm.forward = lambda hidden: hidden
    assert runs_users_code(patched)

    booster, model, optimizer = boosted("fsdp", decoder(), fused_loss=True)
    reference, norms = decoder(), []

    def weighted_by(model):
        return lambda item, scores: (
            -scores.sum() * (model.model.embed_tokens.weight * model.lm_head.weight)[item["input_ids"]].norm().item()
        )

    with watching(model) as seen:
        booster.forward_backward(model, ITEMS, optimizer, weighted_by(model))
    assert {("forward", "embedding"), ("backward", None)} <= seen and ("forward", "head") not in seen
    plain_loss(reference, ITEMS, weighted_by(reference)).backward()
    assert_close(gradients(model), gradients(reference), 1e-5)

    booster.forward_backward(model, ITEMS, optimizer)
    lens = model.model.layers[0].register_forward_hook(lambda *call: norms.append(model.lm_head(call[2]).norm()))
    if dist.get_rank():
        lens.remove()
    booster.forward_backward(model, ITEMS, optimizer)
    assert len(norms) == (dist.get_rank() == 0)
    lens.remove()

    def own_loss(model, batch):
        loss, embedding = model(**batch).loss, model.get_input_embeddings()
        return loss + model.lm_head.weight.norm() + embedding(batch["input_ids"]).square().mean()

    optimizer.zero_grad(), reference.zero_grad()
    batch = global_batch("llama", 0)
    loss = model(**own_part(batch)).loss
    if dist.get_rank() == 0:
        next(model.parameters())
    loss.backward()
    own_loss(model, own_part(batch)).backward()
    (reference(**batch).loss + own_loss(reference, batch)).backward()
    assert_close(gradients(model), gradients(reference), 1e-5)


def test_they_are_gathered_only_while_needed_and_the_loss_stays_chunked():
    run_ranks(2, in_whole_steps)


def test_adapters_on_them_get_the_gradients_of_one_process():
    run_ranks(2, with_adapters)


def test_a_loss_a_hook_on_one_rank_and_a_loop_of_ones_own_may_read_them():
    run_ranks(2, with_a_users_code)


class ReadingItsHead(transformers.LlamaForCausalLM):
    def forward(self, input_ids, **kwargs):
        inputs = self.model.embed_tokens(input_ids).to(self.lm_head.weight.dtype)
        return super().forward(inputs_embeds=inputs, **kwargs)


class Foreign(torch.nn.Identity):
    pass


def test_what_is_tied_or_may_be_read_elsewhere_stays_in_the_root():
    model, reading = tiny(), ReadingItsHead(transformers.LlamaConfig(**DECODER))
    assert find_ends(model, []) == (model.model.embed_tokens, model.lm_head)
    assert find_ends(model, [model.model]) == (None, model.lm_head)
    assert find_ends(reading, []) == (reading.model.embed_tokens, None)
    model.model.norm = Foreign()
    assert not find_ends(model, []).units and not find_ends(tiny(tie_word_embeddings=True), []).units
