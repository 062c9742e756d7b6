"""`plan`'s estimates beside real steps of `finetune` on CPU ranks. Run it as `python -m tests.planning.accuracy`."""

import functools
import gc
import json
import tempfile
import weakref
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp._fully_shard import _fsdp_param, _fsdp_param_group
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from colossal_lite import booster
from colossal_lite.distributed import shards
from colossal_lite.finetune.output import Output
from colossal_lite.finetune.preparation import load_config, prepare
from colossal_lite.finetune.settings import Settings, flag
from colossal_lite.finetune.training import Training
from colossal_lite.planning.estimate import estimate
from colossal_lite.planning.plan import largest_micro_batch
from colossal_lite.planning.skeleton import meta_model
from colossal_lite.planning.stages import cut_for, estimate_stages
from colossal_lite.planning.trace import trace_micro_batch
from tests.ranks import run_ranks, run_unlaunched
from tests.tokenizer import tiny_tokenizer
from tools import fake_device

MODELS = {
    "llama": {},
    "qwen2": {"tie_word_embeddings": True, "vocab_size": 8192},
    "mistral": {"vocab_size": 16384},
    "gpt2": {"dtype": torch.float32},
    "mixtral": {"num_local_experts": 4, "intermediate_size": 256},
    "qwen3_moe": {"num_experts": 64, "num_experts_per_tok": 4, "moe_intermediate_size": 64},
}
# The model, the ranks, the device whose kernels and chunks are chosen, and finetune's options.
SETUPS = [
    ("llama", 2, "cuda", {"plugin": "fsdp-qlora"}),
    ("llama", 2, "cuda", {"plugin": "fsdp-qlora", "memory": "lean", "micro_tokens": 128}),
    ("llama", 1, "cuda", {"plugin": "fsdp-qlora", "memory": "lean"}),
    ("llama", 1, "cpu", {"plugin": "ddp", "bits": 8}),
    ("llama", 2, "cuda", {"plugin": "ddp", "full": True, "micro_tokens": 128}),
    ("llama", 3, "cuda", {"plugin": "fsdp", "full": True, "memory": "lean", "micro_tokens": 128}),
    ("llama", 2, "cuda", {"plugin": "fsdp-qlora", "memory": "lean", "context_size": 2, "precision": "fp32"}),
    ("qwen2", 2, "cuda", {"plugin": "fsdp", "memory": "lean"}),
    ("mistral", 2, "cpu", {"plugin": "fsdp-qlora", "memory": "lean", "max_length": 32, "micro_tokens": 32}),
    ("gpt2", 2, "cpu", {"plugin": "fsdp", "full": True, "precision": "fp32", "optimizer": "adamw-8bit"}),
    ("mixtral", 2, "cuda", {"plugin": "fsdp-qlora", "memory": "lean"}),
    ("qwen3_moe", 2, "cuda", {"plugin": "fsdp-qlora", "memory": "lean", "micro_tokens": 128, "lora_rank": 4}),
]
PIPELINES = [
    ("llama", 3, "cuda", {"plugin": "pipeline", "stages": 3, "bits": 4, "micro_tokens": 128}),
    ("qwen2", 2, "cuda", {"plugin": "pipeline", "stages": 2, "full": True, "memory": "lean"}),
]

# These small models stand for ones whose whole gradients no rank could keep.
as_if_large = mock.patch("colossal_lite.plugins.fsdp.room._SMALL_GRADIENT_BYTES", 0)


class Meter(TorchDispatchMode):
    """Sizes are read anew after each operation, because FSDP frees a gathered weight by resizing its storage."""

    def __init__(self):
        super().__init__()
        self.storages, self.peak, self.sent = {}, 0, 0
        self.offloaded, self.host = weakref.WeakSet(), 0

    def watch(self, values):
        for value in values:
            if type(value) in (torch.Tensor, torch.nn.Parameter) and not value.is_meta:
                storage = value.untyped_storage()
                if (key := id(storage)) not in self.storages and storage not in self.offloaded:
                    self.storages[key] = weakref.ref(storage, lambda _, key=key: self.storages.pop(key))

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(kind is not torch.Tensor for kind in types):
            # A DTensor comes back here as its local part.
            return NotImplemented
        outputs = func(*args, **(kwargs or {}))
        if func is torch.ops.colossal_lite.to_host.default:
            self.offloaded |= {piece.untyped_storage() for piece in outputs}
            self.host = max(self.host, sum(storage.nbytes() for storage in self.offloaded))
        self.watch(tree_leaves((args, outputs)))
        if not func.is_view:
            live = [reference() for reference in list(self.storages.values())]
            self.peak = max(self.peak, sum([storage.nbytes() for storage in live if storage is not None]))
        if func is torch.ops.c10d.send.default:
            self.sent += args[0][0].nbytes
        elif func is torch.ops.c10d.alltoall_base_.default:
            self.sent += args[1].nbytes
        elif func.namespace == "c10d" and func is not torch.ops.c10d.recv_.default:
            # As a ring would: (ranks - 1) / ranks of the whole, and twice that for an all-reduce.
            whole = max(value.nbytes for value in tree_leaves(args) if isinstance(value, torch.Tensor))
            self.sent += whole * (1 - 1 / dist.get_world_size()) * (2 if "allreduce" in func.name() else 1)
        return outputs


def save_model(folder, family, layers, dtype=torch.bfloat16, **options):
    """A random model with a real one's proportions, and beside it samples that are longer than any test needs."""
    shape = {"hidden_size": 256, "num_hidden_layers": layers, "num_attention_heads": 4, "vocab_size": 2048}
    if family != "gpt2":
        shape |= {"intermediate_size": 704, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(family, bos_token_id=1, eos_token_id=2, **shape | options)
    transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).save_pretrained(folder)
    tiny_tokenizer(chat_template=False).save_pretrained(folder)
    records = ({"prompt": letter, "completion": letter * 20_000} for letter in "abcdefghijklmnopqrstuvwx")
    Path(folder, "data.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))


@as_if_large
def measure(settings, device):
    """The second step, in which the optimizer has its state, with the kernels and chunks chosen as for `device`."""
    booster.Context = functools.partial(booster.Context, tuned_for=device)
    job = prepare(settings, dist.get_world_size())
    training = Training(job, Output(settings.output))
    training._train_step()
    gc.collect()
    meter = Meter()
    meter.watch(gc.get_objects())
    at_rest = sum(reference().nbytes() for reference in list(meter.storages.values()))
    with meter:
        training._train_step()
    return {"peak": meter.peak, "traffic": meter.sent, "host": meter.host, "at_rest": at_rest}


def measure_on_fake_device(settings, ranks):
    """The peak on the device, as the first of `ranks`; and what its model and optimizer hold on the host."""
    fake_device.install()
    fake_device.join_fake_group(ranks)
    booster.Context = functools.partial(booster.Context, tuned_for="cuda")
    meter, watch = Meter(), Meter.watch
    # The fake device never resizes a storage, so the meter is told which ones FSDP has freed.
    freed = weakref.WeakSet()

    def free(tensor):
        freed.add(tensor.untyped_storage())
        meter.storages.pop(id(tensor.untyped_storage()), None)

    def is_held(value):
        is_on_card = type(value) in (torch.Tensor, torch.nn.Parameter) and value.device.type == fake_device.NAME
        return is_on_card and value.untyped_storage() not in freed

    meter.watch = lambda values: watch(meter, filter(is_held, values))
    for module in (_fsdp_param, _fsdp_param_group):
        module.free_storage, module.alloc_storage = free, lambda tensor: freed.discard(tensor.untyped_storage())
    with as_if_large:
        training = Training(prepare(settings, ranks), Output(settings.output))
        training._train_step()
        gc.collect()
        meter.watch(gc.get_objects())
        with meter, mock.patch.object(training.optimizer, "zero_grad"):
            training._train_step()
    state = [value for entries in training.optimizer.state.values() for value in entries.values()]
    parameters = list(training.model.parameters())
    held = [shards.local(tensor) for tensor in (*parameters, *(p.grad for p in parameters if p.requires_grad), *state)]
    return {"peak": meter.peak, "host": sum(tensor.nbytes for tensor in held if tensor.is_cpu)}


@as_if_large
def predict(settings, ranks, device):
    lengths, micro_batches = largest_micro_batch(settings, ranks)
    trace = trace_micro_batch(config := load_config(settings.model), settings, lengths, device)
    if settings.stages:
        return estimate_stages(trace, settings, cut_for(meta_model(config), trace, ranks), 1, micro_batches)
    return estimate(trace, settings, ranks, micro_batches)


def compare(folder, family, ranks, device, options, layers=6):
    """The estimate, or each stage's, and what each rank measured."""
    model = Path(folder, family)
    if not model.exists():
        save_model(model, family, layers, **MODELS[family])
    options = {"precision": "bf16", "max_length": 128, "batch_size": 2 * ranks, "max_steps": 2} | options
    settings = Settings(str(model), str(model / "data.jsonl"), str(Path(folder, "output")), **options).completed()
    if settings.cpu_offload:
        return predict(settings, ranks, device), run_unlaunched(1, measure_on_fake_device, settings, ranks)
    return predict(settings, ranks, device), run_ranks(ranks, measure, settings, device)


def main():
    print("| Model | Ranks | Kernels | Options | Peak, MiB | `plan` | Error | Sent, MiB | `plan` |")
    print("|---" * 9 + "|")
    with tempfile.TemporaryDirectory() as folder:
        for family, ranks, device, options in SETUPS + PIPELINES:
            planned, measured = compare(folder, family, ranks, device, options)
            if isinstance(planned, list):
                planned = replace(max(planned, key=lambda one: one.peak), traffic=max(one.traffic for one in planned))
            peak, sent = (max(rank[name] for rank in measured) for name in ("peak", "traffic"))
            flags = " ".join(flag(name) + ("" if value is True else f" {value}") for name, value in options.items())
            print(
                f"| {family} | {ranks} | {device} | `{flags}` | {peak / 2**20:.1f} | {planned.peak / 2**20:.1f} | "
                f"{planned.peak / peak - 1:+.1%} | {sent / 2**20:.2f} | {planned.traffic / 2**20:.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
