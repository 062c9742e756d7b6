"""A causal language model's loss from its last hidden states, on the labelled rows alone, without the full logits.

The model's own forward still runs, so auxiliary losses and the like stay as they are. Its head hands on a few known
numbers in place of logits; what has become of them when they reach the loss shows how the model treats its logits.
"""

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..kernels.cross_entropy import Logits, head_cross_entropy
from .context import Context, Outcome
from .patching import patch
from .structure import active_module, is_pretrained_model, outermost

_PROBE = (-96.0, -12.0, -1.0, 0.0, 0.5, 6.0, 24.0, 192.0)


def find(model: nn.Module) -> list[nn.Module]:
    return outermost(model, is_pretrained_model) or [model]


def apply(model: nn.Module, context: Context) -> None:
    # Not the context itself: it holds every module, and a copy of this one would take them all along.
    fall_back = functools.partial(_fall_back, model, context.outcomes["fused_loss"], context.names[model])
    if reason := _obstacle(model):
        fall_back(reason)
    else:
        _FusedLoss(model, context, fall_back)


def _fall_back(model: nn.Module, outcome: Outcome, name: str, reason: str) -> None:
    outcome.decline(name, reason)
    warnings.warn(f"fused_loss=True falls back to {type(model).__name__}'s own loss: {reason}.", stacklevel=5)


def _obstacle(model: Any) -> str | None:
    if not is_pretrained_model(model):
        return "it isn't a Hugging Face causal language model"
    from transformers.loss.loss_utils import ForCausalLMLoss

    if model.get_output_embeddings() is None or getattr(model.config, "is_encoder_decoder", False):
        return "it isn't a causal language model"
    if "loss_function" not in inspect.unwrap(type(model).forward).__code__.co_names:
        return "its forward computes the loss by itself"
    return None if model.loss_function is ForCausalLMLoss else "it has a loss function of its own"


class _UnknownLogitsError(Exception):
    pass


class _FusedLoss:
    def __init__(self, model: Any, context: Context, fall_back: Callable[[str], None]) -> None:
        self.model, self.fall_back, self.head = model, fall_back, model.get_output_embeddings()
        config = model.config.get_text_config()
        scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
        cap = getattr(config, "final_logit_softcapping", None)
        self.transform = Logits(self.head.weight.shape[0], scale, cap, context.tuned_for)
        self.labels_position = list(inspect.signature(model.forward).parameters).index("labels")
        self.enabled, self.verified, self.intercepting = True, False, False
        self.hidden: Tensor | None = None
        context.read_later.add(self.head)
        patch(self.head, "forward", self._call_head)
        patch(model, "forward", self._call_model)

    def _call_model(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        labels = args[self.labels_position] if len(args) > self.labels_position else kwargs.get("labels")
        if labels is None or not self.enabled:
            return forward(*args, **kwargs)
        own_loss, self.model.loss_function, self.intercepting = self.model.loss_function, self._loss, True
        try:
            outputs = forward(*args, **kwargs)
        except _UnknownLogitsError:
            self.enabled = False
        finally:
            self.model.loss_function, self.intercepting, self.hidden = own_loss, False, None
        if not self.enabled:
            self.fall_back("it changes its logits in a way that its config doesn't describe")
            return forward(*args, **kwargs)
        if isinstance(outputs, tuple):
            return outputs[0], None, *outputs[2:]
        return type(outputs)(**{name: value for name, value in outputs.items() if name != "logits"})

    def _call_head(self, forward: Callable[..., Tensor], hidden: Tensor) -> Tensor:
        if not self.intercepting:
            return forward(hidden)
        self.hidden, self.intercepting = hidden, False
        return self._probe(hidden.device)

    def _probe(self, device: torch.device) -> Tensor:
        vocabulary = self.head.weight.shape[0]
        if self.verified:
            return torch.zeros(1, 1, vocabulary, device=device)
        return torch.tensor(_PROBE, device=device).repeat(vocabulary // len(_PROBE) + 1)[None, None, :vocabulary]

    def _loss(
        self,
        logits: Tensor,
        labels: Tensor,
        vocab_size: int,
        num_items_in_batch: Tensor | int | None = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **_: Any,
    ) -> Tensor:
        if self.hidden is None:
            raise _UnknownLogitsError
        if not self.verified:
            expected = self.transform(self._probe(logits.device))
            if logits.shape != expected.shape or not torch.allclose(logits.float(), expected, rtol=1e-4, atol=1e-6):
                raise _UnknownLogitsError
            self.verified = True
        if shift_labels is None:
            shift_labels = F.pad(labels[..., 1:], (0, 1), value=ignore_index)
        hidden = self.hidden.reshape(-1, self.hidden.shape[-1])
        targets = shift_labels.reshape(-1).to(hidden.device)
        if len(targets) != len(hidden):
            raise ValueError(f"Got {len(targets)} labels for {len(hidden)} positions. Pass one label a token.")
        rows = (targets != ignore_index).nonzero().squeeze(1)
        total = head_cross_entropy(active_module(self.head), hidden[rows], targets[rows], self.transform)
        count = len(rows) if num_items_in_batch is None else num_items_in_batch
        # With nothing labelled the loss is zero, not NaN.
        if isinstance(count, Tensor):
            return total / torch.where(count == 0, 1, count).to(total.device)
        return total / (count or 1)
