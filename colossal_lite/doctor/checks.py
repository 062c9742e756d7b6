"""The checks, in the order in which they run, each with the likely fix for its failure."""

from collections.abc import Callable
from dataclasses import dataclass, field

from . import fast_paths, machine, quantizers, training

_VERSIONS = "Try the versions in constraints.txt."
_BITSANDBYTES = "Install a bitsandbytes that is built for this torch and device; `python -m bitsandbytes` tests it."
_LINK = (
    "Set GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME to the interface that joins the hosts, and start one rank a GPU. "
    "Within a host, try NCCL_P2P_DISABLE=1 and a larger /dev/shm. NCCL_DEBUG=INFO tells more."
)
_PLUGIN = f"If the link is sound, suspect the build of torch or the card. {_VERSIONS}"


@dataclass(frozen=True)
class Check:
    name: str
    run: Callable[[], str]
    fix: str
    needs_launch: bool = True
    # If it fails, the later ones run with these variables set, or with None removed, and their results say so.
    fallback: dict[str, str | None] = field(default_factory=dict)
    fallback_note: str = ""


CHECKS = [
    Check("versions", machine.versions, "Install those with pip.", needs_launch=False),
    Check(
        "devices",
        machine.devices,
        "See what nvidia-smi says.",
        needs_launch=False,
        fallback={"CUDA_VISIBLE_DEVICES": ""},
        fallback_note="on the CPU",
    ),
    Check("backend", machine.backend, _LINK, fallback={"RANK": None, "WORLD_SIZE": None}, fallback_note="on one rank"),
    Check("precision", training.precision, "Train with --precision fp32, or mixed_precision='fp32'."),
    Check("DDP", training.ddp, _PLUGIN),
    Check("FSDP", training.fsdp, f"Use TorchDDPPlugin if its check passed. {_PLUGIN}"),
    Check("FSDP-QLoRA", training.fsdp_qlora, f"Mend FSDP or the 4-bit layers first, if they failed. {_VERSIONS}"),
    Check("pipeline", training.pipeline, f"Use TorchFSDPPlugin if its check passed. {_LINK}"),
    Check("4-bit layers", quantizers.layers_4bit, _BITSANDBYTES),
    Check("8-bit layers", quantizers.layers_8bit, _BITSANDBYTES),
    Check("experts", quantizers.experts, f"Only mixtures of experts need this. {_VERSIONS}"),
    Check("FP8 codec", quantizers.fp8_codec, "Train without FP8. On a GPU, TORCHDYNAMO_DISABLE=1 unfuses the codec."),
    Check("FP8 communication", training.fp8_communication, "Train without --fp8, or fp8_communication."),
    Check("8-bit Adam", training.adam_8bit, f"Use --optimizer adamw. {_BITSANDBYTES}"),
    Check("fused paths", training.fused_paths, f"transformers or peft may be too new. {_VERSIONS}"),
    Check("long rows", training.long_rows, "Train without --context-size, and without --memory lean on long samples."),
    Check("save and resume", training.save_and_resume, "Point TMPDIR at a writable disk with some room."),
    Check("fast path: LoRA", fast_paths.lora, _VERSIONS),
    Check("fast path: loss", fast_paths.loss, _VERSIONS),
    Check("fast path: norms", fast_paths.norms, _VERSIONS),
    Check("fast path: rotary", fast_paths.rotary, _VERSIONS),
    Check("fast path: gated MLP", fast_paths.gated, _VERSIONS),
    Check("fast path: packing", fast_paths.packing, _VERSIONS),
    Check("fast path: attention", fast_paths.attention, _VERSIONS),
    Check("fast path: GPU kernels", fast_paths.gpu_kernels, _VERSIONS),
    Check("fast path: CPU rings", fast_paths.cpu_rings, _VERSIONS),
    Check("fast path: FP8 kernels", fast_paths.fp8_kernels, _VERSIONS),
    Check("matrix products", machine.matrix_speed, "Stop other programs on the device."),
    Check("link bandwidth", machine.link_bandwidth, _LINK),
]
