"""The wrapper of one stage of a model."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..._compat import unsaved_buffers, write_count
from ...accelerator import get_accelerator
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
        decoder = language_model(model)
        # The buffers of blocks that are saved, each with its stage.
        self._block_buffers = [
            (module, name, stage.cut.stage_of[path])
            for path in (stage.cut.parts.blocks if stage.count > 1 else ())
            for module in decoder.get_submodule(path).modules()
            for name, _ in module.named_buffers(recurse=False)
            if name not in unsaved_buffers(module)
        ]
        for arguments in stage.patches(decoder):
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
        # One that was frozen after a call under no_sync still has a gradient to be summed.
        trained = {name: p for name, p in self._named.items() if p.requires_grad or p in self._unsynchronized}
        for name, parameter in trained.items() if (trains := torch.is_grad_enabled()) else ():
            # The copies' gradients are about to be summed, and an earlier sum must count once.
            if (self._copy or self._holders[name][0] != self._stage.index) and parameter not in self._unsynchronized:
                parameter.grad = None
        before = [(buffer := getattr(m, name), write_count(buffer)) for m, name, _ in self._block_buffers]
        try:
            self._in_step = True
            yield
        finally:
            self._in_step = False
        if trains:
            self._share_buffers(before)
            self._unsynchronized |= set(trained.values())
            if self._syncing:
                self._sum_gradients(trained)
                self._unsynchronized.clear()

    def _share_buffers(self, before: list[tuple[Tensor, int]]) -> None:
        """Every rank has all buffers, and rank 0's are saved. So what a block has changed goes to all."""
        now = [(getattr(module, name), stage) for module, name, stage in self._block_buffers]
        changed = [new is not old or write_count(new) != n for (new, _), (old, n) in zip(now, before, strict=True)]
        for buffer, stage in itertools.compress(now, self._peers.any(changed)):
            dist.broadcast(buffer, group=self._peers.group, group_src=stage * self._copy_count)

    def _sum_gradients(self, trained: dict[str, nn.Parameter]) -> None:
        """Over all ranks that hold a parameter. One that none has used keeps no gradient, as in one process."""
        used, gradients = self._peers.any([p.grad is not None for p in trained.values()]), defaultdict(list)
        # All that needs memory comes first, while a rank that has none can still say so.
        with self._peers.failing_together():
            for name, parameter in itertools.compress(trained.items(), used):
                if self._stage.index in (stages := self._holders[name]) and stages in self._groups:
                    own = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                    parameter.grad = own.to_dense().contiguous()
                    gradients[stages, str(own.dtype)].append(parameter.grad.view(-1))
            # In one order on all ranks, since these groups overlap.
            buckets = [(key[0], bucket) for key in sorted(gradients) for bucket in _buckets(gradients[key])]
            sizes = (sum(gradient.nbytes for gradient in bucket) for _, bucket in buckets if len(bucket) > 1)
            room = torch.empty(max(sizes, default=0), dtype=torch.uint8, device=get_accelerator().get_current_device())
        for stages, bucket in buckets:
            flat = bucket[0]
            if len(bucket) > 1:
                flat = torch.cat(bucket, out=room[: sum(gradient.nbytes for gradient in bucket)].view(flat.dtype))
            dist.all_reduce(flat, group=self._groups[stages])
            if len(bucket) > 1:
                copy_all(bucket, flat.split(list(map(len, bucket))))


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
