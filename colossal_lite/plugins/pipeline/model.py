"""The wrapper of one stage of a model."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ...comm.rows import copy_all
from ...distributed.mesh import Mesh
from ...distributed.peers import Peers
from ...distributed.stages import Home, homes
from ...transforms.patching import patch
from ...transforms.structure import language_model
from ..backward import DataParallelModel
from .link import Link
from .stage import NEEDS_WHOLE_STEPS, Stage

_BUCKET_BYTES = 1 << 25


class PipelineModel(DataParallelModel):
    """`holders` has the stages of each parameter."""

    def __init__(self, model: nn.Module, mesh: Mesh, stage: Stage, holders: dict[str, tuple[int, ...]]) -> None:
        super().__init__(model, mesh.peers)
        self._stage, self._holders, self._line = stage, holders, Peers(mesh.group("stage"))
        self._link, self._syncing, self._in_step = Link(self._line), True, False
        self._copy, self._copy_count = mesh.rank("replicate"), mesh.size("replicate")
        shared = [stages for stages in sorted(set(holders.values())) if len(stages) > 1]
        self._groups = {stages: mesh.group_of_stages(stages) for stages in shared}
        self._groups |= {(stage.index,): mesh.group("replicate")} if self._copy_count > 1 else {}
        for name, parameter in self._named.items() if stage.count > 1 else ():
            homes[parameter] = Home(mesh.group("stage"), holders[name])
        for arguments in stage.patches(language_model(model)):
            patch(*arguments)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not self._in_step:
            raise RuntimeError(NEEDS_WHOLE_STEPS)
        return self.module(*args, **kwargs)

    def __deepcopy__(self, _: Any) -> NoReturn:
        raise TypeError("A model in stages can't be copied. Copy it before boost(), and boost the copy.")

    def save_pretrained(self, *_: Any, **__: Any) -> None:
        raise RuntimeError(
            "A model in stages can't save itself. On every rank, call booster.save_lora_as_pretrained(), or "
            "booster.save_model(..., shard=True) for a folder that from_pretrained opens."
        )

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        was_syncing, self._syncing = self._syncing, False
        try:
            yield
        finally:
            self._syncing = was_syncing

    @contextmanager
    def _running_step(self) -> Iterator[None]:
        trained = {name: p for name, p in self._named.items() if p.requires_grad and torch.is_grad_enabled()}
        for name, parameter in trained.items():
            # The copies' gradients are about to be summed, and an earlier sum must count once.
            if (self._copy or self._holders[name][0] != self._stage.index) and parameter not in self._unsynchronized:
                parameter.grad = None
        try:
            self._in_step = True
            yield
        finally:
            self._in_step = False
        self._unsynchronized |= set(trained.values())
        if trained and self._syncing:
            self._sum_gradients(trained)
            self._unsynchronized.clear()

    def _sum_gradients(self, trained: dict[str, nn.Parameter]) -> None:
        """Over all ranks that hold a parameter. One that none has used keeps no gradient, as in one process."""
        used, gradients = self._peers.any([p.grad is not None for p in trained.values()]), defaultdict(list)
        for (name, parameter), is_used in zip(trained.items(), used, strict=True):
            if is_used and self._stage.index in (stages := self._holders[name]) and stages in self._groups:
                parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                gradients[stages].append(parameter.grad)
        # In one order on all ranks, since these groups overlap.
        for stages in sorted(gradients):
            for bucket in _buckets(gradients[stages]):
                is_lone = len(bucket) == 1 and bucket[0].is_contiguous()
                flat = bucket[0] if is_lone else torch.cat([gradient.flatten() for gradient in bucket])
                dist.all_reduce(flat, group=self._groups[stages])
                if not is_lone:
                    parts = flat.split([gradient.numel() for gradient in bucket])
                    copy_all(bucket, [part.view_as(gradient) for part, gradient in zip(parts, bucket, strict=True)])


def _buckets(gradients: list[Tensor]) -> Iterator[list[Tensor]]:
    bucket: list[Tensor] = []
    size = 0
    for gradient in gradients:
        if bucket and size + gradient.nbytes > _BUCKET_BYTES:
            yield bucket
            bucket, size = [], 0
        bucket.append(gradient)
        size += gradient.nbytes
    yield bucket
