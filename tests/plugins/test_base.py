"""What a plugin of one's own, or a script that holds a plugin, relies on."""

import copy
import pickle

from torch.distributed.device_mesh import init_device_mesh

from colossal_lite import Booster
from colossal_lite.accelerator import get_accelerator
from colossal_lite.plugins import DPPluginBase, TorchDDPPlugin
from tests.models import Net
from tests.ranks import run_ranks


class PluginWithItsOwnMesh(DPPluginBase):
    def __init__(self):
        super().__init__()
        self._mesh = init_device_mesh(get_accelerator().name, (self.world_size,))


def ranks_that_saved(folder):
    used = TorchDDPPlugin()
    Booster(plugin=used).boost(Net())
    for step, plugin in enumerate([PluginWithItsOwnMesh(), copy.deepcopy(used), pickle.loads(pickle.dumps(used))]):
        booster = Booster(plugin=plugin)
        booster.save_checkpoint(folder, step, booster.boost(Net())[0])
    return [len(list(step.glob("*.data"))) for step in folder.iterdir()]


def test_a_plugin_may_have_a_mesh_of_its_own_or_be_copied_or_pickled(tmp_path):
    assert run_ranks(2, ranks_that_saved, tmp_path) == [[2, 2, 2]] * 2
