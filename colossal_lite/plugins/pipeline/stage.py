"""Runs one stage's part of a decoder, by the decoder's own forward.

So masks, positions and all else around the blocks stay the model's own, and needn't travel. An earlier stage's modules
return what that stage has noted of their calls: values for its last block, and for the rest NaNs, which spoil any
result that does depend on them. A later stage's blocks do nothing.
"""

from collections import deque
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._compat import CALL_WITH_HOOKS, tree_map_only
from ...transforms.structure import is_instance
from .cut import Cut
from .link import tensors_in

_CACHES = "transformers.cache_utils"
NEEDS_WHOLE_STEPS = (
    "Under PipelinePlugin a rank holds only a part of the model, so it can't be called. On every rank, call "
    "booster.forward_backward(model, items, optimizer) to train, booster.log_probs(model, items) to score, or "
    "booster.generate(model, prompts)."
)


class EndOfStage(Exception):
    """The model has come to its head, which is on a later stage."""


class Call(NamedTuple):
    path: str
    outputs: Any
    # By argument: what blocks have left in a dict for later ones, such as keys and values that they share.
    left: dict[Any, dict[Any, Any]]


@dataclass(frozen=True)
class Blank:
    shape: torch.Size
    dtype: torch.dtype


@dataclass
class _Passes:
    incoming: deque[Call]
    device: torch.device
    outgoing: list[Call] = field(default_factory=list)
    with_gradients: bool = field(default_factory=torch.is_grad_enabled)
    # The dicts that came to a block empty, by their ids.
    filled: dict[int, Any] = field(default_factory=dict)
    latest: Any = None
    tokens: Any = None  # the present pass's ids or embeddings


class Stage:
    def __init__(self, cut: Cut, index: int) -> None:
        self.cut, self.index, self.count = cut, index, len(cut.block_counts)
        self.is_last = index == self.count - 1
        self._last_block = cut.parts.blocks[sum(cut.block_counts[: index + 1]) - 1]
        self._passes: _Passes | None = None

    def patches(self, decoder: nn.Module) -> Iterator[tuple[Any, ...]]:
        """Arguments for `patch`."""
        yield decoder, "forward", self._call_decoder
        for path in (*self.cut.parts.embeddings, *self.cut.parts.blocks) if self.count > 1 else ():
            module = decoder.get_submodule(path)
            layers = _cache_layers(module, self.cut.parts.blocks.index(path)) if path in self.cut.parts.blocks else None
            yield module, CALL_WITH_HOOKS, self._call, path, layers

    @contextmanager
    def running(self, incoming: list[Call], device: torch.device) -> Iterator[list[Call]]:
        """Takes the calls of the stage before, in one or several passes of the model. Yields those for the next."""
        self._passes = _Passes(deque(incoming), device)
        try:
            yield self._passes.outgoing
        finally:
            self._passes = None

    def _call_decoder(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._passes is None:
            raise RuntimeError(NEEDS_WHOLE_STEPS)
        self._passes.tokens = tensors_in([*args[:1], kwargs.get("inputs_embeds"), kwargs.get("input_ids")])[0]
        return forward(*args, **kwargs)

    def _call(self, path: str, cache_layers: list[int] | None, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        """An embedding has no `cache_layers`."""
        passes, stage = self._passes, self.cut.stage_of[path]
        if passes is None:
            # As when transformers recomputes a block. Another stage's weights raise.
            return forward(*args, **kwargs)
        if passes.with_gradients and not torch.is_grad_enabled():
            raise RuntimeError(
                "A block runs without gradients, as under reentrant checkpointing, so none would reach the stage "
                "before. Pass Booster(activation_checkpointing=True) in place of gradient_checkpointing_enable()."
            )
        arguments = dict(enumerate(args)) | kwargs
        passes.filled |= {id(v): v for v in arguments.values() if isinstance(v, MutableMapping) and not v}
        if stage != self.index:
            _count_tokens(arguments, cache_layers or [], passes.tokens)
        if stage > self.index:
            return passes.latest
        if stage == self.index:
            outputs = forward(*args, **kwargs)
        elif not passes.incoming:
            raise RuntimeError(
                "loss_fn can't call a model in stages. Score the items with log_probs() before the step."
            )
        else:
            call = passes.incoming.popleft()
            if call.path != path:
                raise RuntimeError(f"One stage's model called {call.path} where the next one's called {path}.")
            for name, entries in call.left.items():
                arguments[name].update(entries)
            outputs = tree_map_only(
                Blank, lambda blank: _nans(blank, passes.device, cache_layers is None), call.outputs
            )
        if not self.is_last:
            passes.outgoing.append(self._noted(path, outputs, arguments, passes))
        return outputs

    def _noted(self, path: str, outputs: Any, arguments: dict[Any, Any], passes: _Passes) -> Call:
        is_sent, left = path == self._last_block, {}
        hidden = tensors_in(outputs)[0]
        if is_sent:
            passes.latest = outputs
            left = {name: dict(value) for name, value in arguments.items() if id(value) in passes.filled}

        def noted(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf if isinstance(leaf, int | float | str) else None
            # Integers have no NaN by which a trial could tell that they are needed.
            travels = is_sent and (leaf is hidden or self.cut.sends_all or not leaf.is_floating_point())
            return leaf if travels else Blank(leaf.shape, leaf.dtype)

        return Call(path, tree_map_only(lambda _: True, noted, outputs), left)


def end_of_stage(*_: Any, **__: Any) -> None:
    raise EndOfStage


def _nans(blank: Blank, device: torch.device, is_writable: bool) -> Tensor:
    value = torch.nan if blank.dtype.is_floating_point else 0
    return torch.full(blank.shape if is_writable else (), value, dtype=blank.dtype, device=device).expand(blank.shape)


def _cache_layers(block: nn.Module, position: int) -> list[int]:
    named = (vars(module).get("layer_idx") for module in block.modules() if module is not block)
    return sorted({index for index in named if isinstance(index, int)}) or [position]


def _count_tokens(arguments: dict[Any, Any], layers: list[int], tokens: Tensor) -> None:
    """A model may ask any layer of its cache how far it has come. Those of other stages keep one number a token."""
    cache = next((v for v in arguments.values() if is_instance(v, _CACHES, "Cache")), None)
    if cache is None:
        return
    cache = getattr(cache, "self_attention_cache", cache)
    marks = torch.zeros(len(tokens), 1, tokens.shape[1], 1, device=tokens.device)
    for index in (index for index in layers if index < len(cache.layers) or cache.layer_class_to_replicate):
        layer = cache.layers[index] if index < len(cache.layers) else None
        if hasattr(layer, "update_conv_state"):
            cache.update_conv_state(marks[..., 0], index)
        if layer is None or is_instance(layer, _CACHES, "CacheLayerMixin"):
            # A tuned prefix, or a static cache, has given the layer its shapes already.
            held = (getattr(layer, name, None) for name in ("keys", "values"))
            cache.update(*(_like_held(marks, states) for states in held), index)


def _like_held(marks: Tensor, held: Tensor | None) -> Tensor:
    return marks if held is None or held.ndim < 4 else marks.to(held.dtype).expand(-1, held.shape[1], -1, held.shape[3])
