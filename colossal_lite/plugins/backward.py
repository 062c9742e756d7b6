"""What DDP and FSDP leave undone at the end of a backward pass, however it was started."""

from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._compat import at_end_of_backward, tree_leaves
from ..distributed.peers import Peers
from ..interface import ModelWrapper


class DataParallelModel(ModelWrapper):
    """A subclass says which parameters and outputs to watch."""

    def __init__(self, module: nn.Module, peers: Peers, share_statistics: bool = True) -> None:
        super().__init__(module)
        self._peers = peers
        self._unsynchronized = self._in_backward = False
        self._reached: set[str] = set()
        self._named = dict(self.unwrap().named_parameters())
        self._norms = [
            norm
            for norm in module.modules()
            if share_statistics and getattr(norm, "track_running_stats", False) and type(norm) is not nn.SyncBatchNorm
        ]

    def __deepcopy__(self, _: Any) -> NoReturn:
        raise TypeError(
            "A model that is spread over ranks can't be copied. Copy it before boost(), and boost the copy. For its "
            "trained weights, call booster.save_model() on this one and load_model() on the copy."
        )

    def _before_backward(self) -> None:
        """As a backward pass enters the model, however it was started."""

    def _after_backward(self, used: set[str]) -> None:
        """At its end, with the names of the parameters that it reached."""

    def _watch_parameter(self, name: str, parameter: Tensor) -> None:
        parameter.register_post_accumulate_grad_hook(lambda _: self._note_backward(name))

    def _watch_outputs(self, outputs: Any) -> None:
        # Started from the outputs, the callback belongs to the outermost pass even under reentrant checkpointing.
        self._in_backward = False
        on_gradients(outputs, lambda _: self._note_backward())

    def _note_backward(self, *reached: str) -> None:
        if not self._in_backward:
            self._in_backward, self._reached = True, set()
            self._before_backward()
            at_end_of_backward(self._end_backward)
        self._reached.update(reached)

    def _end_backward(self) -> None:
        try:
            # torch.autograd.grad() passes through without giving any parameter a gradient.
            if self._reached:
                self._after_backward(set(self._reached))
        finally:
            self._in_backward = False

    def _require_synchronized_gradients(self) -> None:
        if self._unsynchronized:
            raise RuntimeError(
                "The last backward ran under no_sync(), so each rank has its own gradients. Run the last micro-batch "
                "of a step outside no_sync()."
            )

    def _drop_unsynchronized_gradients(self) -> None:
        self._unsynchronized = False

    def _complete_gradients(self, has_gradient: dict[nn.Parameter, bool], unreduced: Iterable[nn.Parameter]) -> None:
        """Averages the `unreduced`, and takes the gradient from parameters that no rank used, as in one process."""
        self._unsynchronized = False
        used = dict(zip(has_gradient, self._peers.any(list(has_gradient.values())), strict=True))
        for parameter in (parameter for parameter, is_used in used.items() if not is_used):
            parameter.grad = None
        if self._peers.size == 1:
            return
        for parameter in (parameter for parameter in unreduced if used.get(parameter)):
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            dist.all_reduce(parameter.grad.div_(self._peers.size), group=self._peers.group)
        # So that every rank evaluates, and saves, the same model.
        for statistic in (buffer for norm in self._norms if norm.training for buffer in norm.buffers(recurse=False)):
            dist.broadcast(statistic, group=self._peers.group, group_src=0)


def on_gradients(outputs: Any, hook: Callable[[Tensor], None]) -> None:
    for output in tree_leaves(outputs):
        if isinstance(output, Tensor) and output.grad_fn is not None:
            output.register_hook(hook)
