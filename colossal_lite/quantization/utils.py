"""A parameter hook for torch's FullyShardedDataParallel, under ColossalAI's name."""

from ..comm.fsdp1 import patch_fsdp_params_comm_hook

__all__ = ["patch_fsdp_params_comm_hook"]
