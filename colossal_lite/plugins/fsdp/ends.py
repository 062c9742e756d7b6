"""A decoder's untied embedding and head, which a whole step gathers only while it needs them.

They are units without FSDP's hooks, since the chunked loss reads the head after its call and steps aside for hooks.
Wherever a user's code could read their weights, as anywhere in a loop of one's own, they are gathered with the root.
"""

import functools
from typing import Any, NamedTuple

from torch import nn

from ..._compat import hooks_in
from ...transforms.patching import patches
from ...transforms.structure import active_module, language_model
from .trial import findings
from .units import is_untied, parameter_uses

# Their layers and hooks read no other module's weights.
_LIBRARIES = {"torch", "transformers", "peft", "bitsandbytes", "colossal_lite"}


class Ends(NamedTuple):
    """None for one that stays in the root."""

    embedding: Any = None
    head: Any = None

    @property
    def units(self) -> list[Any]:
        return [end for end in self if end is not None]


def find_ends(model: nn.Module, taken: list[nn.Module]) -> Ends:
    """Outside the modules that are `taken`."""
    if (decoder := language_model(model)) is None:
        return Ends()
    others = {parameter for module in taken for parameter in module.parameters()}
    try:
        ends = decoder.get_input_embeddings(), decoder.get_output_embeddings()
    except NotImplementedError:
        return Ends()
    free = {
        end: name
        for name, end in decoder.named_modules()
        if end in ends and is_untied(end, parameter_uses(model)) and others.isdisjoint(end.parameters())
    }
    if not free:
        return Ends()
    found = findings(decoder)
    if not all(map(is_from_a_library, set(map(type, model.modules())) - set(found.classes.values()))):
        return Ends()
    return Ends(*(end if free.get(end) in found.self_contained else None for end in ends))


def is_from_a_library(code: Any) -> bool:
    while isinstance(code, functools.partial):
        code = code.func
    return str(getattr(code, "__module__", None)).partition(".")[0] in _LIBRARIES


def runs_users_code(model: nn.Module) -> bool:
    """In its passes, where the trial hasn't seen it."""
    replaced = (module for module in model.modules() if "forward" in vars(module))
    return not (all(map(_is_only_patched, replaced)) and all(map(is_from_a_library, hooks_in(model))))


def _is_only_patched(module: nn.Module) -> bool:
    *_, inner = module.forward, *(found.inner for found in patches(module.forward))
    if isinstance(inner, functools.partial):
        return is_from_a_library(inner)
    # Any of its classes will do, as transformers gives FSDP's subclass of a block a forward of its own.
    return getattr(inner, "__func__", inner) in [vars(cls).get("forward") for cls in type(module).__mro__]


def is_lookup(embedding: nn.Module) -> bool:
    """Then its backward reads no weight."""
    return type(active_module(embedding)).forward is nn.Embedding.forward
