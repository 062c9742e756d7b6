"""Collectives and hooks that send FP8. Under Booster, pass `fp8_communication=True` to the plugin instead."""

from ..comm.collectives import all_gather_fp8, all_reduce_fp8, cast_from_fp8, cast_to_fp8, reduce_scatter_fp8
from ..comm.ddp import fp8_compress_ddp_grad_comm_hook_async, fp8_compress_ddp_grad_comm_hook_sync
from ..comm.fsdp1 import fp8_compress_fsdp_grad_comm_hook, fp8_compress_fsdp_params_comm_hook

__all__ = [
    "all_gather_fp8",
    "all_reduce_fp8",
    "cast_from_fp8",
    "cast_to_fp8",
    "fp8_compress_ddp_grad_comm_hook_async",
    "fp8_compress_ddp_grad_comm_hook_sync",
    "fp8_compress_fsdp_grad_comm_hook",
    "fp8_compress_fsdp_params_comm_hook",
    "reduce_scatter_fp8",
]
