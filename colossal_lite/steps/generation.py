"""transformers' `generate` on batches of prompts, such that no answer depends on what else is in its batch."""

import functools
import inspect
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..accelerator import get_accelerator
from ..transforms.packing_trial import takes_packed_rows
from ..transforms.patching import patched
from ..transforms.structure import adds_virtual_tokens

# Of prompts and answers in one batch, which is what the key-value cache has to hold.
_MOST_TOKENS, _MOST_ROWS = 1 << 14, 128
# These count a row's tokens, or look back over them, and would take padding for text.
_READ_PADDING = (
    *("min_length", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"),
    *("bad_words_ids", "sequence_bias", "watermarking_config"),
)
_ONE_AT_A_TIME = ("assistant_model", "custom_generate", "guidance_scale", "token_healing")
# These return more than ids, or are made for the rows of one batch. So is any tensor for the model.
_REFUSED = ("return_dict_in_generate", "streamer", "past_key_values", "adapter_names", "negative_prompt_ids")


class Generator:
    def __init__(self, model: Any, decoder: Any, options: dict[str, Any]) -> None:
        if decoder is None:
            raise TypeError("generate() takes a transformers causal language model. For others, call model.generate().")
        self._model, self._decoder, self._options = model, decoder, options
        self._device = get_accelerator().get_current_device()
        config, others = decoder._prepare_generation_config(**{"generation_config": None} | options)
        asked = {name: value for name, value in (vars(config) | others).items() if isinstance(value, Tensor) or value}
        refused = [name for name in _REFUSED if name in asked or others.get(name) is not None]
        if refused := refused + [name for name, value in others.items() if isinstance(value, Tensor)]:
            raise ValueError(f"generate() takes and returns plain token ids. For {refused[0]}, call model.generate().")
        if config.num_return_sequences > 1:
            raise ValueError("generate() gives one answer a prompt. For num_return_sequences, repeat the prompt.")
        # What all ranks must agree on. Other objects print their addresses.
        self.settings = sorted((name, value) for name, value in asked.items() if _is_plain(value))
        self._new_tokens = config.max_new_tokens or config.max_length
        is_plain = config.get_generation_mode() in ("greedy_search", "sample")
        self._batches_rows = is_plain and asked.keys().isdisjoint(_ONE_AT_A_TIME)
        has_callbacks = any(callable(value) for name, value in others.items() if name != "tokenizer")
        has_callbacks |= any(isinstance(value, list) for value in others.values())
        self._may_pad = config.max_new_tokens and not has_callbacks and asked.keys().isdisjoint(_READ_PADDING)

    def answer(self, prompts: dict[int, np.ndarray], seed: int) -> dict[int, list[int]]:
        """`prompts` are by their place in the call, the longest first."""
        answers: dict[int, list[int]] = {}
        with torch.random.fork_rng([self._device] if self._device.type == "cuda" else []):
            for batch in self._batches(prompts):
                states = (np.random.SeedSequence([seed % 2**64, place]).generate_state(1, np.uint64) for place in batch)
                seeds = [int(state[0]) for state in states]
                answers.update(zip(batch, self._run([prompts[place] for place in batch], batch, seeds), strict=True))
        return answers

    def _batches(self, prompts: dict[int, np.ndarray]) -> Iterator[list[int]]:
        lengths = {place: len(prompt) for place, prompt in prompts.items()}
        pads = self._may_pad and len(set(lengths.values())) > 1 and not adds_virtual_tokens(self._model.unwrap())
        # A model that keeps packed samples apart goes by its mask and positions. It gets those only if it names them.
        pads = pads and "position_ids" in inspect.signature(type(self._decoder).forward).parameters
        pads = pads and takes_packed_rows(self._decoder, max(lengths.values()) + self._new_tokens)
        for _, alike in itertools.groupby(lengths, lambda place: pads or lengths[place]):
            waiting = list(alike)
            while waiting:
                rows = min(_MOST_TOKENS // (lengths[waiting[0]] + self._new_tokens), _MOST_ROWS) * self._batches_rows
                yield waiting[: rows or 1]
                del waiting[: rows or 1]

    def _run(self, prompts: list[np.ndarray], places: list[int], seeds: list[int]) -> list[list[int]]:
        width = len(prompts[0])
        # Padded with its own first token, a row has no token that a repetition penalty wouldn't see anyway.
        ids = np.stack([np.pad(prompt, (width - len(prompt), 0), "edge") for prompt in prompts])
        mask = np.stack([np.arange(width) >= width - len(prompt) for prompt in prompts])
        ids, mask = torch.from_numpy(np.stack([ids, mask])).to(self._device)
        generate = functools.partial(self._model.generate, input_ids=ids, attention_mask=mask, **self._options)
        if allowed := self._options.get("prefix_allowed_tokens_fn"):
            generate.keywords["prefix_allowed_tokens_fn"] = lambda row, tokens: allowed(places[row], tokens)
        torch.manual_seed(seeds[0])
        if not self._batches_rows:
            return generate()[:, width:].tolist()
        ends: list[Tensor] = []
        with (
            patched(self._decoder, "_get_logits_processor", _drawing_apart, seeds),
            patched(self._decoder, "_get_stopping_criteria", _noting_ends, ends),
        ):
            rows = generate()[:, width:].tolist()
        lengths = torch.stack(ends).int().argmax(0) + 1
        return [row[:length] for row, length in zip(rows, lengths.tolist(), strict=True)]


def _is_plain(value: Any) -> bool:
    return all(map(_is_plain, value)) if isinstance(value, list | tuple) else isinstance(value, int | float | str)


def _drawing_apart(seeds: list[int], make_processors: Callable[..., Any], **options: Any) -> Any:
    """Each row draws from a generator of its own, after all that shapes the distribution."""
    processors, config = make_processors(**options), options["generation_config"]
    if not config.do_sample:
        return processors
    generators = [torch.Generator(options["device"]).manual_seed(seed) for seed in seeds]

    def add_gumbel_noise(_: Tensor, scores: Tensor) -> Tensor:
        noise = torch.empty_like(scores)
        for row, generator in zip(noise, generators, strict=True):
            row.exponential_(generator=generator)
        return scores - noise.clamp_(min=torch.finfo(noise.dtype).tiny).log_()

    # The largest of these is a draw, and rounding seldom changes which it is.
    config.do_sample = False
    return type(processors)([*processors, add_gumbel_noise])


def _noting_ends(ends: list[Tensor], make_criteria: Callable[..., Any], **options: Any) -> Any:
    """Adds to `ends`, for each token, which rows it ends. What follows in a row is padding, whatever its id."""
    criteria = make_criteria(**options)

    class Noting(type(criteria)):  # type: ignore[misc]
        def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
            ends.append(super().__call__(*args, **kwargs))
            return ends[-1]

    return Noting(criteria)
