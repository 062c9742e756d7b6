"""A whole step on ranks that each run all of the model. A plugin that splits a sample or the model overrides this."""

import functools
import math
import numbers
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from .._compat import tree_map_only
from ..accelerator import get_accelerator
from ..distributed.meetings import failing_at_meetings, meet
from ..distributed.peers import Peers
from ..distributed.script import Script
from ..interface import ModelWrapper
from ..transforms.deferred_logits import cross_entropy_at
from ..transforms.fused_loss import returning
from ..transforms.packed_masks import reading_once
from ..transforms.packing_trial import takes_packed_rows
from ..transforms.split_trial import FURTHER_LOSSES
from ..transforms.structure import adds_virtual_tokens, language_model
from . import dealing, generation, items
from .custom_loss import LossFunction, loss_and_gradient
from .items import IGNORED, Item, Sample

# Run by a rank with nothing to do, which still has to take part in the others' collectives.
STAND_IN = Sample(np.array([0, 0]), np.array([IGNORED, 0]))


class MicroBatch(NamedTuple):
    members: list[int]
    rows: list[list[Sample]]  # As many on every rank; an empty one is for the stand-in.


class Loss(NamedTuple):
    """A micro-batch's part of the step's."""

    value: Tensor
    minimized: Tensor  # has the same gradient
    has_gradient: bool = False  # from `loss_fn`, on this rank


class Training(NamedTuple):
    loss_of: Callable[[MicroBatch], Loss]
    backward: Callable[[Tensor], None]
    no_sync: Callable[[], AbstractContextManager[Any]]
    script: Script
    kinds: list[tuple[Any, int, bool]]  # of each micro-batch; the last part says whether it runs under no_sync


class StepRunner:
    def __init__(self, model: ModelWrapper, peers: Peers) -> None:
        self._model, self._peers, self._device = model, peers, get_accelerator().get_current_device()
        self._decoder = language_model(model.unwrap())
        if getattr(getattr(model, "config", None), "is_encoder_decoder", False) and self._decoder is None:
            raise TypeError("Whole steps are for causal language models. Train this one with booster.backward().")
        self._config = self._decoder and self._decoder.config.get_text_config()
        self._packs_rows, self._ranks_a_row = False, 1
        # Which copy of the model this rank runs, and over how many ranks each copy's blocks are spread.
        self._copy, self._copy_count, self._stage_count = peers.rank, peers.size, 1
        self._way: Hashable = None

    def forward_backward(
        self,
        given: Iterable[Any],
        loss_fn: LossFunction | None,
        micro_tokens: int,
        backward: Callable[[Tensor], None],
        no_sync: Callable[[], AbstractContextManager[Any]],
    ) -> Tensor:
        (script, state), may_defer = self._model._script(self._peers), self._model._may_defer_reduction()
        step, micro_batches = self._deal("forward_backward", given, micro_tokens, loss_fn, state, may_defer)
        state = state, self._way
        label_count = sum(sample.label_count for item in step for sample in item.samples)
        further = next((name for name in FURTHER_LOSSES if getattr(self._config, name, None)), None)
        if further and loss_fn is not None:
            warnings.warn(f"With a loss_fn, the term that the model's {further} asks for isn't added.", stacklevel=3)
        loss_of = functools.partial(self._loss_of, step, loss_fn, label_count, bool(further))
        kinds = [(state, len(batch.rows), may_defer and batch is not micro_batches[-1]) for batch in micro_batches]
        with (
            self._model._running_step(),
            self._undone_on_failure(),
            failing_at_meetings(self._peers, ends_with_meeting=True),
            script.step(kinds),
        ):
            self._model._has_met = True
            parts, flags = zip(
                *self._train(micro_batches, Training(loss_of, backward, no_sync, script, kinds)), strict=True
            )
            has_gradient = script.close(any(flags))[1]
        if loss_fn is not None and label_count and not has_gradient:
            warnings.warn("No result of loss_fn has a gradient. Compute it from log_probs, in tensors.", stacklevel=3)
        return self._sum_over_ranks(torch.stack(parts).sum(dtype=torch.float64)).to(parts[-1].dtype)

    def _train(self, micro_batches: list[MicroBatch], training: Training) -> list[tuple[Tensor, bool]]:
        """This rank's parts of the loss, each with its `has_gradient`."""
        parts = []
        for batch, kind in zip(micro_batches, training.kinds, strict=True):
            training.script.begin(kind)
            with training.no_sync() if kind[2] else nullcontext():
                loss = training.loss_of(batch)
                with self._entering_backward(training.script):
                    # The plugins average over the ranks, and these parts have to add up.
                    training.backward(loss.minimized * self._peers.size)
            parts.append((loss.value.detach(), loss.has_gradient))
        return parts

    def _loss_of(
        self, step: list[Item], loss_fn: LossFunction | None, label_count: int, is_models_own: bool, batch: MicroBatch
    ) -> Loss:
        if loss_fn is None:
            loss = torch.stack([self._summed_loss(row, is_models_own) for row in batch.rows]).sum() / (label_count or 1)
            return Loss(loss, loss)
        values = torch.cat([self._log_probs(row) for row in batch.rows])
        loss, gradient, is_own = self._loss_and_gradient(loss_fn, [step[at] for at in batch.members], values)
        # With no gradient too, backward has to enter the model as on the other ranks.
        return Loss(loss, values[:0].sum() if gradient is None else values.dot(gradient), is_own)

    @torch.no_grad()
    def log_probs(self, given: Iterable[Any], micro_tokens: int) -> list[Any]:
        step, micro_batches = self._deal("log_probs", given, micro_tokens)
        sizes = [sum(sample.label_count for sample in item.samples) for item in step]
        values = torch.zeros(sum(sizes), device=self._device)
        by_item = values.split(sizes)

        def keep(batch: MicroBatch) -> None:
            own = torch.cat([self._log_probs(row) for row in batch.rows]).split([sizes[at] for at in batch.members])
            for index, part in zip(batch.members, own, strict=True):
                by_item[index].copy_(part)

        with _evaluating(self._model), self._model._running_step(), failing_at_meetings(self._peers):
            self._evaluate(micro_batches, keep)
        return items.split_by_item(self._sum_over_ranks(values), step)

    def _evaluate(self, micro_batches: list[MicroBatch], keep: Callable[[MicroBatch], None]) -> None:
        for batch in micro_batches:
            keep(batch)

    @torch.no_grad()
    def generate(self, given: Iterable[Any], seed: int, options: dict[str, Any]) -> list[list[int]]:
        with failing_at_meetings(self._peers, ends_with_meeting=True):
            generator = generation.Generator(self._model, self._decoder, options)
            prompts = items.read_prompts(given, self._vocabulary)
            digests = meet(self._peers, items.digest(generator.settings, prompts))
        _require_same("generate", "prompts and options", digests)
        seed = self._peers.gather(seed)[0]
        longest_first = sorted(range(len(prompts)), key=lambda index: -len(prompts[index]))
        own = {index: prompts[index] for index in longest_first[self._copy :: self._copy_count]}
        with _evaluating(self._model), failing_at_meetings(self._peers), self._generating():
            answers = generator.answer(own, seed)
        everyones = {index: answer for part in self._peers.gather(answers) for index, answer in part.items()}
        return [everyones[index] for index in range(len(prompts))]

    def _generating(self) -> AbstractContextManager[None]:
        return self._model._running_unevenly()

    @property
    def _vocabulary(self) -> float:
        """An id that is out of range would take a GPU's whole process down."""
        embeddings = self._decoder and self._decoder.get_input_embeddings()
        sizes = getattr(embeddings, "num_embeddings", None), getattr(self._config, "vocab_size", None)
        return max(filter(None, sizes), default=math.inf)

    def _deal(
        self, call: str, given: Iterable[Any], micro_tokens: int, loss_fn: LossFunction | None = None, *shared: Any
    ) -> tuple[list[Item], list[MicroBatch]]:
        """The step, and this rank's part of it. The ranks have to agree on `shared` too."""
        with failing_at_meetings(self._peers, ends_with_meeting=True):
            if not isinstance(micro_tokens, numbers.Integral) or micro_tokens < 1:
                raise ValueError(f"micro_tokens must be a whole number above 0, got {micro_tokens!r}.")
            step = items.read_items(given, self._vocabulary)
            run, budget = [item.labelled for item in step], int(micro_tokens) * self._ranks_a_row
            lengths = [sum(len(sample.ids) for sample in samples) for samples in run]
            packs = self._packs(max([budget, *(n for n, own in zip(lengths, run, strict=True) if len(own) > 1)]))
            facts = call, loss_fn is None, shared, budget, packs, [len(item.samples) for item in step]
            arrays = (array for item in step for sample in item.samples for array in sample)
            messages = meet(self._peers, items.digest(facts, arrays) & ~3 | self._model._step_flags(loss_fn))
        _require_same(call, "items and options", [message >> 2 for message in messages])
        self._packs_rows = packs

        costs = [sum(dealing.cost(self._config, len(s.ids), s.label_count) for s in samples) for samples in run]
        # The ranks that share a row are neighbours.
        group, groups = self._copy // self._ranks_a_row, self._copy_count // self._ranks_a_row
        dealt, micro_batches = dealing.deal(lengths, groups, budget if packs else 1, costs, self._stage_count), []
        for side_by_side in zip(*dealt, strict=True):
            samples = [[sample for index in members for sample in run[index]] for members in side_by_side]
            own, most = samples[group], max(1, *map(len, samples))
            rows = [own] if packs else [own[at : at + 1] for at in range(most)]
            micro_batches.append(MicroBatch(side_by_side[group], rows))
        # Several rows in a micro-batch have no length that says what they need.
        sizes = (sum(lengths[index] for index in members) for own in dealt for members in own)
        longest = max(sizes) if all(len(batch.rows) == 1 for batch in micro_batches) else math.inf
        self._way = self._model._plan_step({message & 3 for message in messages}, longest)
        return step, micro_batches

    def _packs(self, longest: int) -> bool:
        is_plain = self._decoder is not None and not adds_virtual_tokens(self._model.unwrap())
        return is_plain and takes_packed_rows(self._decoder, longest)

    def _loss_and_gradient(
        self, loss_fn: LossFunction, members: list[Item], values: Tensor
    ) -> tuple[Tensor, Any, bool]:
        """And whether `loss_fn` gave a gradient on this rank."""
        loss, gradient = loss_and_gradient(loss_fn, members, values)
        return loss, gradient, gradient is not None

    def _summed_loss(self, row: list[Sample], is_models_own: bool) -> Tensor:
        if is_models_own:
            on_host = dealing.pack(row or [STAND_IN], with_positions=self._packs_rows)
            with self._on_device(on_host) as inputs, returning(self._model.unwrap(), attrgetter("loss")):
                return self._model(**inputs) * sum(sample.label_count for sample in row)
        return self._cross_entropy(row or [STAND_IN], "sum") * bool(row)

    def _log_probs(self, row: list[Sample]) -> Tensor:
        return -self._cross_entropy(row or [STAND_IN], "none")[: None if row else 0]

    def _cross_entropy(self, row: list[Sample], reduction: str) -> Tensor:
        inputs = dealing.pack(row, with_positions=self._packs_rows)
        labels = inputs.pop("labels")[0].numpy()
        labelled = np.flatnonzero(labels != IGNORED)
        # Counted from the end, as a tuned prompt comes before the row.
        return self._score(inputs, labelled - 1 - len(labels), labels[labelled], reduction)

    def _score(self, on_host: dict[str, Any], places: np.ndarray, labels: np.ndarray, reduction: str) -> Tensor:
        at, targets = torch.from_numpy(np.stack([places, labels])).to(self._device, non_blocking=True)

        def score(outputs: Any) -> Tensor:
            return cross_entropy_at(getattr(outputs, "logits", outputs), at, targets, reduction)

        with self._on_device(on_host) as inputs, returning(self._model.unwrap(), score):
            return self._model(**inputs, return_dict=True) if self._decoder else self._model(inputs["input_ids"])

    @contextmanager
    def _on_device(self, on_host: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """The model's inputs. Inside, nothing reads their positions back from the device."""
        # A plain copy would have the host wait until the device has caught up.
        inputs = tree_map_only(Tensor, lambda values: values.to(self._device, non_blocking=True), on_host)
        with reading_once({inputs[name]: on_host[name] for name in inputs.keys() & {"position_ids"}}):
            try:
                yield inputs
            finally:
                self._model._has_met = False

    @contextmanager
    def _entering_backward(self, script: Script) -> Iterator[None]:
        """Without a script, a rank that fails in backward can't release the others, so all must get that far first."""

        def others_would_wait() -> bool:
            return self._model._backward_communicates() and not script.is_followed

        if waits := others_would_wait():
            meet(self._peers)
        self._model._has_met = waits
        try:
            yield
        except Exception as error:
            if waits or others_would_wait():
                error.leaves_others_waiting = True  # type: ignore[attr-defined]
            raise
        finally:
            self._model._has_met = False

    def _sum_over_ranks(self, values: Tensor) -> Tensor:
        if self._peers.size > 1 and values.numel():
            dist.all_reduce(values, group=self._peers.group)
        return values

    @contextmanager
    def _undone_on_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._model._abandon_pass()
            self._model.zero_grad()
            error.add_note("The step is incomplete, so the model's gradients were cleared.")
            raise


def _require_same(call: str, what: str, digests: list[int]) -> None:
    if other := next((rank for rank, theirs in enumerate(digests) if theirs != digests[0]), None):
        raise ValueError(
            f"Every rank must call {call}() with the same {what}, but ranks 0 and {other} differ. Pass the whole "
            "step on each, as StepLoader gives it, and not a rank's share."
        )


@contextmanager
def _evaluating(model: ModelWrapper) -> Iterator[None]:
    """Each module gets its own mode back, which `train()` wouldn't do."""
    training = [module for module in model.modules() if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True
