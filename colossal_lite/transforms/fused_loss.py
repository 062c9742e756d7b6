"""A causal language model's loss from its last hidden states, on the labelled rows alone, without the full logits.

The model's own forward and loss function still run, so auxiliary losses and the like stay as they are. Its head hands
on a stand-in for the logits, which sees all that is done with it. Each call decides anew.
"""

import functools
import gc
import inspect
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from .._compat import has_hooks, tree_leaves, tree_map_only
from ..accelerator import get_accelerator
from ..quantization.layers import QuantizedLinear
from .context import Context, Outcome
from .deferred_logits import HeadCall, StandIn
from .patching import patch, patched, patches, runs_own_forward
from .structure import active_module, has_forward, is_instance, is_pretrained_model, language_model, outermost

# The heads' calls that have been put off since the outermost forward began.
_calls: ContextVar[list[HeadCall] | None] = ContextVar("calls", default=None)
# Inside a model that was given labels, or whose logits are only to be scored: the state of autograd when it began.
_labelled: ContextVar[tuple[bool, bool] | None] = ContextVar("labelled", default=None)
_READS_LOGITS = "it reads or changes its logits in a way that needs them all"
_ADAPTERS = (("peft.tuners.lora", "Linear"), ("peft.tuners.trainable_tokens", "TrainableTokensLayer"))


def find(model: nn.Module) -> list[nn.Module]:
    return outermost(model, is_pretrained_model) or [model]


def apply(model: Any, context: Context) -> None:
    # Not the context itself: it holds every module, and a copy of this one would take them all along.
    fall_back = _FallBack(type(model).__name__, context.outcomes["fused_loss"], context.names[model])
    root = next(iter(context.names))
    if reason := _obstacle(model, root):
        fall_back(reason)
        return
    head, parameters = model.get_output_embeddings(), list(inspect.signature(model.forward).parameters)
    context.read_later.add(head)
    patch(head, "forward", _call_head, head, context.tuned_for, fall_back)
    patch(model, "forward", _call_model, parameters.index("labels") if "labels" in parameters else None)
    # A module around the model may read its logits too.
    for module in dict.fromkeys(filter(has_forward, (model, root))):
        patch(module, "forward", _call_outermost)


@contextmanager
def returning(root: nn.Module, score: Callable[[Any], Tensor]) -> Iterator[None]:
    """Inside, `root` returns `score` of its outputs, whose logits are a stand-in if they can be.

    It needs no `fused_loss`. `score` runs within the plugin's hooks, while the head's weights are gathered.
    """
    decoder = language_model(root)
    head = decoder and decoder.get_output_embeddings()
    with ExitStack() as stack:
        if head is not None and not any(found.wrapper.func is _call_head for found in patches(head.forward)):
            stack.enter_context(patched(head, "forward", _call_head, head, get_accelerator().name, _warn_of_logits))
        stack.enter_context(patched(root, "forward", _call_scoring, score))
        stack.enter_context(patched(root, "forward", _call_outermost))
        yield


def _call_scoring(score: Callable[[Any], Tensor], forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Tensor:
    with _setting(_labelled, _autograd_state()):
        return score(forward(*args, **kwargs))


def _warn_of_logits(reason: str = _READS_LOGITS) -> None:
    advice = " If FSDP has made the head a unit, pass Booster(fused_loss=True)." * ("hook" in reason)
    warnings.warn(f"This model's whole logits have to be made: {reason}.{advice}", stacklevel=2)


class _FallBack:
    def __init__(self, model_class: str, outcome: Outcome, name: str) -> None:
        self.model_class, self.outcome, self.name = model_class, outcome, name

    def __call__(self, reason: str = _READS_LOGITS) -> None:
        if self.name not in self.outcome.declined:
            self.outcome.decline(self.name, reason)
            warnings.warn(f"fused_loss=True falls back to {self.model_class}'s own loss: {reason}.", stacklevel=5)


def _obstacle(model: Any, root: nn.Module) -> str | None:
    if not is_pretrained_model(model):
        return "it isn't a Hugging Face causal language model"
    from transformers.loss.loss_utils import ForCausalLMLoss

    has_head = model.get_output_embeddings() is not None and not getattr(model.config, "is_encoder_decoder", False)
    if not has_head or not (model.can_generate() or model.loss_function is ForCausalLMLoss):
        return "it isn't a causal language model"
    return "a hook on it may read its logits" if has_hooks(root) else None


def _head_obstacle(head: nn.Module) -> str | None:
    """The loss takes rows in chunks, which is the same only if each row's logits follow from that row alone."""
    if has_hooks(*head.modules()):
        return "a hook on its head reads or changes its logits"
    if any(isinstance(part, nn.Dropout) and part.training and part.p > 0 for part in head.modules()):
        return "its head has dropout, whose masks would differ"
    return None if _is_linear(active_module(head)) else "its head isn't a linear layer, or LoRA on one"


def _is_linear(layer: Any) -> bool:
    if not runs_own_forward(layer):
        return False
    if any(is_instance(layer, *adapter) for adapter in _ADAPTERS):
        return _is_linear(layer.base_layer)
    if is_instance(layer, "peft.utils.other", "TrainableTokensWrapper"):
        return _is_linear(layer.token_adapter)
    # A parametrized weight may have a state, which each chunk would move on.
    is_stored = not hasattr(layer, "parametrizations")
    return is_stored and type(layer).forward in (nn.Linear.forward, QuantizedLinear.forward)


def _call_outermost(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """No stand-in outlives this, because the head's weights may be sharded or trained by the time that it is read."""
    if _calls.get() is not None:
        return forward(*args, **kwargs)
    calls: list[HeadCall] = []
    with _setting(_calls, calls):
        outputs = forward(*args, **kwargs)
    if calls:
        outputs = _without_stand_ins(outputs)
    if any(call.is_held() for call in calls):
        # Perhaps only by garbage.
        gc.collect()
        for call in filter(HeadCall.is_held, calls):
            call.run()
    return outputs


def _without_stand_ins(outputs: Any) -> Any:
    """Logits that only gave a loss become None."""
    if isinstance(outputs, StandIn):
        return None if outputs.call.gave_loss and not outputs.call.values else outputs.real_logits()
    if not any(isinstance(leaf, StandIn) for leaf in tree_leaves(outputs)):
        return outputs
    # transformers' outputs leave out a field that is None as they are rebuilt.
    return tree_map_only(StandIn, _without_stand_ins, outputs)


def _call_model(labels_position: int | None, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    is_positional = labels_position is not None and len(args) > labels_position
    labels = args[labels_position] if is_positional else kwargs.get("labels")  # type: ignore[index]
    # With nothing labelled the loss is zero, not NaN.
    if (count := kwargs.get("num_items_in_batch")) is not None:
        kwargs["num_items_in_batch"] = count + (count == 0)
    with _setting(_labelled, _labelled.get() if labels is None else _autograd_state()):
        return forward(*args, **kwargs)


def _call_head(
    head: nn.Module, tuned_for: str, fall_back: Callable[..., None], forward: Any, /, *args: Any, **kwargs: Any
) -> Any:
    calls, state = _calls.get(), _labelled.get()
    if calls is None or state is None:
        return forward(*args, **kwargs)
    is_as_usual = len(args) == 1 and not kwargs and state == _autograd_state()
    if reason := _head_obstacle(head) if is_as_usual else "it calls its head in a way that can't be put off":
        fall_back(reason)
        return forward(*args, **kwargs)
    layer = active_module(head)
    at_once = functools.partial(_call_at_once, forward if layer is head else layer)
    calls.append(HeadCall(layer, at_once, args[0], fall_back))
    return calls[-1].output(tuned_for)


def _call_at_once(forward: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
    """A head that was boosted before has a second patch inside."""
    with _setting(_labelled, None):
        return forward(*args, **kwargs)


def _autograd_state() -> tuple[bool, bool]:
    """Whether gradients are on, and whether something such as `checkpoint` watches what is saved for them."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("only asking"):
            return torch.is_grad_enabled(), False
    except RuntimeError:
        return torch.is_grad_enabled(), True


@contextmanager
def _setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
