"""The weights stay where they are, and activations travel."""

from torch import nn

from ...checkpoint_io import PipelineCheckpointIO
from ...cluster import require_launch
from ...distributed.mesh import Mesh
from ...interface import ModelWrapper
from ...steps.runner import StepRunner
from ...transforms.context import Context
from ...transforms.structure import language_model
from ..base import WrappingPlugin
from ..placement import Placement
from .cut import Cut, training_bytes
from .model import PipelineModel
from .runner import PipelineRunner
from .stage import Stage
from .trial import choose_cut


class PipelinePlugin(WrappingPlugin):
    """Cuts a transformers decoder into `stages`, by default one a rank. With fewer, the copies share each step's items.

    The model runs through Booster's `forward_backward`, `log_probs` and `generate`.
    """

    _checkpoint_io_class = PipelineCheckpointIO

    def __init__(self, stages: int | None = None) -> None:
        require_launch(type(self).__name__)
        ranks = Mesh().size("replicate")
        if stages is not None and (type(stages) is not int or stages < 1 or ranks % stages):
            raise ValueError(f"stages must divide the {ranks} ranks, got {stages!r}.")
        self._chosen_mesh = Mesh(stage=stages or ranks)
        super().__init__(fp8_communication=False)

    def _before_transforms(self, model: nn.Module, context: Context) -> nn.Module:
        # So that a model that is refused can still go to another plugin.
        with self._named_mesh.peers.failing_together():
            cut_of(model, self._named_mesh.size("stage"), context)
        return model

    def _wrap(self, model: nn.Module, context: Context) -> ModelWrapper:
        mesh = self._named_mesh
        stage = Stage(cut_of(model, mesh.size("stage"), context), mesh.rank("stage"))
        holders = stage.cut.holders(model, language_model(model))
        absent = {parameter for name, parameter in model.named_parameters() if stage.index not in holders[name]}
        Placement(model, mesh.peers, context).place_whole(absent=absent)
        return PipelineModel(model, mesh, stage, holders)

    def _step_runner(self, model: ModelWrapper) -> StepRunner:
        if not issubclass(type(model), PipelineModel):
            raise TypeError("This model wasn't boosted with a PipelinePlugin. Use the Booster that boosted it.")
        return PipelineRunner(model, self._named_mesh.peers)  # type: ignore[arg-type]


def cut_of(model: nn.Module, stages: int, context: Context) -> Cut:
    def size_of(path: str) -> int:
        weights = language_model(model).get_submodule(path).parameters()
        return sum(training_bytes(p.numel() * context.storage_dtype(p).itemsize, p.requires_grad) for p in weights)

    return choose_cut(model, stages, size_of)
