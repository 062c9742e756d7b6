"""Finds a decoder's parts, and proves a cut of them, on a stand-in."""

import copy
import functools
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor, nn

from ...distributed.stages import Absent
from ...errors import CutRefusedError, brief
from ...transforms.patching import patched, swapped_tensors
from ...transforms.stand_in import try_on_stand_in
from ...transforms.structure import adds_virtual_tokens, find_blocks, holds_cache, language_model
from .cut import Cut, Parts, balanced_counts, products
from .stage import EndOfStage, Stage, end_of_stage

_TOKENS, _PROMPT = 9, 7
_CPU = torch.device("cpu")
_results: dict[tuple[Any, ...], Any] = {}


def choose_cut(model: Any, stages: int, size_of: Callable[[str], int]) -> Cut:
    """The leanest that gives the whole model's logits. `size_of` gives the bytes at a path in the decoder."""
    if (decoder := language_model(model)) is None:
        raise CutRefusedError("it isn't a transformers causal language model")
    if stages == 1:
        return Cut(Parts((), ("",), "", (), ()), (1,))
    require_even_passes(decoder.config.get_text_config())
    if isinstance(parts := _tried(decoder, _find_parts), str):
        raise CutRefusedError(parts)
    built = {path for path, _ in decoder.named_modules()}
    if lacking := [path for path in (*parts.embeddings, *parts.blocks, parts.head, *parts.idle) if path not in built]:
        raise CutRefusedError(f"it has no {lacking[0]} of its own, as its config says; make the two agree")
    # Some models hand the embeddings to later blocks too, and a tuned prompt calls them from outside the model.
    choices = [parts] * (not adds_virtual_tokens(model)) + [parts._replace(embeddings=())]
    for choice in choices:
        counts = balanced_counts(choice, stages, size_of)
        for cut in (Cut(choice, counts), Cut(choice, counts, sends_all=True)):
            if (outcome := _tried(decoder, _gives_the_same, cut)) is True:
                return cut
    raise CutRefusedError(outcome or "its blocks share more than they take and return")


def require_even_passes(config: Any) -> None:
    if getattr(config, "output_router_logits", False):
        raise CutRefusedError("output_router_logits in its config adds a loss over all blocks; turn that off")
    if skips := next((name for name in ("layerdrop", "decoder_layerdrop") if getattr(config, name, None)), None):
        raise CutRefusedError(f"{skips} in its config skips layers at random; set that to 0")


def decodes_with_cache(decoder: Any, cut: Cut) -> bool:
    return len(cut.block_counts) == 1 or _tried(decoder, _decodes_the_same, cut) is True


def _tried(decoder: Any, trial: Callable[..., Any], *args: Any) -> Any:
    """The trial's result, or why it failed."""
    if (key := (type(decoder), repr(decoder.config.to_dict()), trial, *args)) not in _results:
        try:
            _results[key] = try_on_stand_in(key[0], copy.deepcopy(decoder.config), functools.partial(trial, *args))
        except Exception as error:  # A model's code can raise anything.
            _results[key] = f"a trial failed ({brief(error)})"
    return _results[key]


def _ids() -> Tensor:
    return torch.arange(5, 5 + _TOKENS)[None]


def _find_parts(model: Any) -> Parts | str:
    paths, blocks, head = (
        {m: path for path, m in model.named_modules()},
        find_blocks(model),
        model.get_output_embeddings(),
    )
    called: list[nn.Module] = []
    for module in {*blocks, *(m for m in paths if isinstance(m, nn.Embedding) or m is head)}:
        module.register_forward_pre_hook(lambda module, _: called.append(module))
    model(input_ids=_ids(), use_cache=False)
    running = [module for module in called if module in blocks]
    if not running or len(set(running)) < len(running):
        return "it has no blocks that each run once"
    if called[-1] is not head or called.count(head) > 1:
        return "it doesn't end by calling its head, once"
    embeddings = dict.fromkeys(called[: called.index(running[0])])
    idle = (block for block in blocks if block not in running)
    first, middle, rest = (tuple(map(paths.__getitem__, modules)) for modules in (embeddings, running, idle))
    work = tuple(products(module, model.config.get_text_config()) for module in (*running, head))
    return Parts(first, middle, paths[head], rest, work)


def _gives_the_same(cut: Cut, model: Any) -> bool:
    inputs = {"input_ids": _ids(), "use_cache": False}
    return _agree(_in_stages(model, cut, [inputs] * len(cut.block_counts))[-1].logits, model(**inputs).logits)


def _decodes_the_same(cut: Cut, model: Any) -> bool:
    """Each stage has a cache of its own, and no positions are given, so it has to count right."""
    caches: list[dict[str, Any]] = [{} for _ in range(len(cut.block_counts) + 1)]
    for ids in _ids().split([_PROMPT, *[1] * (_TOKENS - _PROMPT)], 1):
        *inputs, whole = ({"input_ids": ids, "use_cache": True} | cache for cache in caches)
        expected = model(**whole)
        outputs = _in_stages(model, cut, inputs, lambda *_: expected.logits)  # noqa: B023
        caches = [{name: v for name, v in own.items() if holds_cache((v,), {})} for own in (*outputs, expected)]
        if not (all(caches) and _agree(outputs[-1].logits, expected.logits)):
            return False
    return True


def _in_stages(model: Any, cut: Cut, inputs: list[dict[str, Any]], head: Any = end_of_stage) -> list[Any]:
    """Each stage in turn, with its own weights alone."""
    holders, calls, outputs = cut.holders(model, model), [], []  # type: ignore[var-annotated]
    for index, own in enumerate(inputs):
        stage, absent = Stage(cut, index), [name for name, stages in holders.items() if index not in stages]
        with ExitStack() as stack, suppress(EndOfStage):
            stack.enter_context(swapped_tensors(model, absent, lambda like: Absent(like.shape, like.dtype, _CPU)))
            for arguments in stage.patches(model):
                stack.enter_context(patched(*arguments))
            if not stage.is_last:
                stack.enter_context(patched(model.get_submodule(cut.parts.head), "forward", head))
            calls = stack.enter_context(stage.running(calls, _CPU))
            outputs.append(model(**own))
    return outputs


def _agree(logits: Tensor, expected: Tensor) -> bool:
    return bool((logits - expected).norm() <= 1e-5 * expected.norm())
