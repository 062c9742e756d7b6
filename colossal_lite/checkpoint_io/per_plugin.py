"""What each plugin's CheckpointIO knows that the shared core can't. All write the same files."""

from torch import nn

from ..interface.model import find_wrapper
from .io import CheckpointIO
from .model_state import ModelState


class TorchDDPCheckpointIO(CheckpointIO):
    """Every rank holds the same model and optimizer state, so each writes a share of a checkpoint."""

    _replicas_agree = True


class TorchFSDPCheckpointIO(CheckpointIO):
    """Each rank writes its shards. Under hybrid sharding, the ranks that hold the same ones share them out."""

    _replicas_agree = True

    def _state_of(self, model: nn.Module) -> ModelState:
        # After a forward the modules may show gathered copies, which the optimizer doesn't update.
        if (wrapper := find_wrapper(model)) is not None:
            wrapper._reshard()
        return super()._state_of(model)


class FSDPQLoRACheckpointIO(TorchFSDPCheckpointIO):
    """Codes and scales are ordinary shards. A checkpoint has only their digests, as for a base under any plugin."""


class PipelineCheckpointIO(CheckpointIO):
    """Each stage writes its blocks, under the whole model's names. Its copies share them out, and tied weights too."""

    _replicas_agree = True
