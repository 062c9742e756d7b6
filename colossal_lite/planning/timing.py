"""How long a step takes, roughly: enough to tell the ways to run a job apart."""

import math
from collections.abc import Sequence
from typing import Any

from ..finetune.settings import Settings
from ..plugins.pipeline.cut import products
from ..steps.dealing import FIXED_TOKENS
from ..transforms.structure import find_blocks
from .estimate import Estimate

# Allowances, not measurements. Links are in bytes a second, each way, and a GPU in operations a second.
LINKS = {"pcie": 10e9, "nvlink": 200e9}
GPU_SPEED = 100e12


class Timing:
    """Nothing is taken to overlap. `model` is on the meta device, with no adapter."""

    def __init__(self, model: Any, link: float) -> None:
        self._link, config = link, model.config.get_text_config()
        blocks = find_blocks(model.get_decoder())
        self._block = sum(products(block, config) for block in blocks) / max(len(blocks), 1)
        self._depth, self._head = len(blocks), products(model.get_output_embeddings(), config)
        self._width = getattr(config, "hidden_size", 0)

    def seconds(
        self, settings: Settings, needs: Estimate, micro_batches: int, block_counts: Sequence[int] = ()
    ) -> float:
        """`block_counts` are a pipeline's."""
        length, counts = settings.max_length or 0, block_counts or [self._depth]
        copies = (settings.nproc or 1) // settings.context_size // len(counts)
        tokens = math.ceil(settings.batch_size / copies) * length / settings.context_size / micro_batches
        # Decoding the weights takes about as long again as reading them.
        tokens += FIXED_TOKENS * (1 if settings.bits == 16 else 2)
        # Forward, the inputs' gradients, perhaps the weights', and perhaps forward again.
        passes, again = 2 + settings.full, settings.memory == "lean"
        block = (passes + again) * self._block + (3.5 + again) * length * self._width
        work = [count * block for count in counts]
        work[-1] += passes * self._head
        # The first micro-batch passes all stages, and each further one waits for the slowest.
        computing = 2 * tokens * (sum(work) + (micro_batches - 1) * max(work)) / GPU_SPEED
        return computing + needs.traffic / self._link + 2 * micro_batches * needs.host / LINKS["pcie"]
