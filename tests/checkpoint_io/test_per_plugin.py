"""Each plugin has its own CheckpointIO, and the shared core reads and writes the same."""

import pytest
import torch.distributed as dist

from colossal_lite import checkpoint_io
from tests.models import adamw, assert_identical, boosted, fill_with_junk, global_batch, loss_of, tiny, train, weights
from tests.ranks import run_ranks

OWN = {"ddp": "TorchDDPCheckpointIO", "fsdp": "TorchFSDPCheckpointIO", "fsdp-qlora": "FSDPQLoRACheckpointIO"}


def saved_by_each(folder):
    for plugin, name in OWN.items():
        options = {} if plugin == "ddp" else {"shard_size": 1 if plugin == "fsdp" else 2}
        booster, model, optimizer = boosted(plugin, tiny(), adamw, plugin_options=options)
        own, core = booster.checkpoint_io, checkpoint_io.CheckpointIO(dist.group.WORLD)
        assert type(own) is type(booster.plugin.get_checkpoint_io()) is getattr(checkpoint_io, name)
        expected = weights(train(model, optimizer, "llama", range(1)))
        for step, (writer, reader) in enumerate([(own, core), (core, own)]):
            writer.save_checkpoint(folder / plugin, step, model, optimizer)
            fill_with_junk(model, only_trainable=True)
            # Leaves FSDP's root gathered.
            loss_of(model, global_batch("llama", 0))
            reader.load_checkpoint(folder / plugin, model, optimizer)
            assert_identical(weights(model), expected)
    with pytest.raises(ValueError, match="every rank has to take part"):
        checkpoint_io.GeneralCheckpointIO().save_checkpoint(folder / f"alone{dist.get_rank()}", 1, model.lm_head)


def test_replicas_share_the_writing_only_where_the_plugin_vouches_for_them(tmp_path):
    run_ranks(2, saved_by_each, tmp_path)
    for plugin in ("ddp", "fsdp"):
        shared, alone = (
            [file.stat().st_size for file in sorted(step.glob("*.data"))]
            for step in sorted((tmp_path / plugin).iterdir())
        )
        assert min(shared) > 0.45 * sum(shared) and alone[1] < 0.05 * alone[0] and sum(shared) == sum(alone)
