"""Whole steps through the stages.

Not on torch.distributed.pipelining: its schedules want one shape for all micro-batches and, for 1F1B, as many of those
as stages, and a stage that raises leaves the others waiting.
"""

import functools
import traceback
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor

from ...distributed.meetings import failing_at_meetings, meet
from ...distributed.peers import Peers
from ...distributed.stages import require_homes
from ...steps import items
from ...steps.runner import STAND_IN, MicroBatch, StepRunner, Training
from ...steps.split_runner import drawing_apart
from ...transforms.patching import patched
from .link import NOTHING, tensors_in
from .model import PipelineModel
from .stage import EndOfStage, end_of_stage
from .trial import decodes_with_cache, require_even_passes

BEFORE, AFTER = -1, 1
# Sent in place of activations or gradients. Every stage still keeps to its schedule, so all reach the next meeting.
_FAILED = None


class PipelineRunner(StepRunner):
    _model: PipelineModel

    def __init__(self, model: PipelineModel, peers: Peers) -> None:
        super().__init__(model, peers)
        self._stage, self._swap = model._stage, model._link.swap
        self._copy, self._copy_count, self._stage_count = model._copy, model._copy_count, self._stage.count
        self._has_failed, self._errors = False, list[Exception]()
        # For each micro-batch that awaits its backward: what it received, and what it gave.
        self._in_flight: deque[tuple[Any, Any]] = deque()
        if self._stage.count > 1:
            # Either may have changed since boost().
            require_homes(model)
            require_even_passes(self._config)

    def _train(self, micro_batches: list[MicroBatch], training: Training) -> list[tuple[Tensor, bool]]:
        """1F1B: a stage runs as many forwards as it takes to fill the later ones, and then takes turns."""
        dtype = torch.promote_types(self._decoder.dtype, torch.float32)
        results, waiting = [(torch.zeros((), dtype=dtype, device=self._device), False)], deque(micro_batches)

        def forward(calls: Any) -> Any:
            loss, outgoing = self._forward(waiting.popleft(), calls, training.loss_of)
            if loss is not None:
                results.append((loss.value.detach(), loss.has_gradient))
            self._in_flight.append((calls, outgoing if loss is None else loss.minimized))
            return outgoing

        def backward(gradients: Any) -> Any:
            calls, given = self._in_flight.popleft()
            anchor = torch.zeros((), device=self._device, requires_grad=True)
            if self._stage.is_last:
                training.backward(given + anchor)
            else:
                sent = [tensor for tensor in tensors_in(given) if tensor.requires_grad]
                training.backward(_Seed.apply(gradients, anchor, *sent))
            return [tensor.grad for tensor in tensors_in(calls) if tensor.requires_grad]

        ahead = min(self._stage.count - 1 - self._stage.index, len(micro_batches))
        turns = len(micro_batches) - ahead
        with drawing_apart(self._stage.index, self._device) if self._stage.count > 1 else nullcontext():
            for _ in range(ahead):
                self._swap(AFTER, self._attempt(forward, self._swap(BEFORE)), receives=False)
            calls = self._swap(BEFORE, receives=turns > 0)
            for turn in range(1, turns + 1):
                gradients = self._attempt(backward, self._swap(AFTER, self._attempt(forward, calls)))
                calls = self._swap(BEFORE, gradients, receives=turn < turns)
            for _ in range(ahead):
                self._swap(BEFORE, self._attempt(backward, self._swap(AFTER)), receives=False)
        self._raise_own_error()
        return results

    def _evaluate(self, micro_batches: list[MicroBatch], keep: Callable[[MicroBatch], None]) -> None:
        def forward(batch: MicroBatch, calls: Any) -> Any:
            return self._forward(batch, calls, keep)[1]

        for batch in micro_batches:
            self._swap(AFTER, self._attempt(functools.partial(forward, batch), self._swap(BEFORE)), receives=False)
        self._raise_own_error()

    def _forward(self, batch: MicroBatch, calls: Any, on_last_stage: Callable[[MicroBatch], Any]) -> tuple[Any, Any]:
        """The result of `on_last_stage`, and the calls for the next stage."""
        with self._stage.running(calls, self._device) as outgoing:
            if self._stage.is_last:
                return on_last_stage(batch), outgoing
            for row in batch.rows:
                with self._head.register_forward_pre_hook(end_of_stage), suppress(EndOfStage):
                    self._cross_entropy(row or [STAND_IN], "sum")
        return None, outgoing

    @property
    def _head(self) -> Any:
        return self._decoder.get_submodule(self._stage.cut.parts.head)

    def _attempt(self, work: Callable[[Any], Any], message: Any) -> Any:
        if message is not _FAILED and not self._has_failed:
            try:
                return work(message)
            except Exception as error:
                self._errors.append(error)
                if isinstance(error, torch.OutOfMemoryError):
                    # Its frames hold the activations, and what is still on its way needs room.
                    traceback.clear_frames(error.__traceback__)
        self._has_failed = True
        self._in_flight.clear()
        return _FAILED

    def _raise_own_error(self) -> None:
        # Not kept, as a cycle through its traceback would hold on to the activations.
        if self._errors:
            raise self._errors.pop()

    def generate(self, given: Any, seed: int, options: dict[str, Any]) -> list[list[int]]:
        if options.get("use_cache", True) and not decodes_with_cache(self._decoder, self._stage.cut):
            warnings.warn("This model's cache can't be split over stages, so each token reruns its row.", stacklevel=3)
            options = options | {"use_cache": False}
        # With a static cache transformers would compile the forward, and the stages' messages with it.
        return super().generate(given, seed, options | {"disable_compile": True} if self._stage.count > 1 else options)

    @contextmanager
    def _generating(self) -> Iterator[None]:
        """Every stage runs transformers' loop, on the last one's logits."""
        with (
            failing_at_meetings(self._model._line, ends_with_meeting=True),
            patched(self._decoder, "forward", self._decode),
        ):
            yield
            self._meet_with(0)

    def _decode(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """The stages meet as each one is done, so an error on any releases the others."""
        stage, ids = self._stage, kwargs.get("input_ids")
        if stage.count == 1:
            with stage.running([], self._device):
                return forward(*args, **kwargs)
        mark = 1 | items.digest(None, [] if ids is None else [ids.cpu().numpy()])

        def call_head(head: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
            logits: Any = head(*args, **kwargs) if stage.is_last else NOTHING
            if stage.is_last and logits.isnan().any():
                raise RuntimeError(
                    "The logits are NaN: the weights have diverged, or this model's blocks share more in generation "
                    "than the stages send. For the latter, use TorchFSDPPlugin."
                )
            self._meet_with(mark)
            self._swap(AFTER, outgoing, receives=False)
            for _ in range(stage.index + 1, stage.count):
                self._meet_with(mark)
            logits = logits if stage.is_last else self._swap(AFTER)
            self._swap(BEFORE, logits, receives=False)
            return logits

        for _ in range(stage.index):
            self._meet_with(mark)
        with stage.running(self._swap(BEFORE), self._device) as outgoing, patched(self._head, "forward", call_head):
            return forward(*args, **kwargs)

    def _meet_with(self, mark: int) -> None:
        if len(set(meet(self._model._line, mark))) > 1:
            raise RuntimeError(
                "The stages chose different tokens, or stopped at different ones. Under PipelinePlugin, options of "
                "generate() must do the same on every rank, which max_time doesn't."
            )


class _Seed(torch.autograd.Function):
    """A loss whose backward starts from the next stage's gradients. Those have been scaled there already."""

    @staticmethod
    def forward(ctx: Any, gradients: list[Tensor | None], anchor: Tensor, *_: Tensor) -> Tensor:
        ctx.gradients = gradients
        return anchor.clone()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.gradients
