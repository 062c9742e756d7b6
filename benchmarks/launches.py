"""Counts what one optimizer step of an 8B Llama asks of a GPU, for us and for the stock stack, as one of 8 ranks.

It needs no GPU: the step takes a GPU's code paths on a fake device that keeps no values. The counts are not times.
"""

import argparse
import json
import multiprocessing
import os
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

# The fake device takes Triton's launches from its interpreter, and mustn't be passed over for a real GPU.
os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")
sys.path.insert(0, str(Path(__file__).parent.parent))

import bitsandbytes
import contenders
import random_model
import torch
import torch.distributed as dist
import transformers
from peft import LoraConfig, get_peft_model
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers.initialization import no_init_weights

from colossal_lite import Booster
from colossal_lite.kernels import checked
from colossal_lite.plugins import FSDPQLoRAPlugin, TorchFSDPPlugin
from tools import fake_device
from tools.fake_device import EXTRAS

RANKS, TOKENS = 8, 2048
CASES = [("qlora", 1), ("qlora", 8), ("qlora", 32), ("full", 8)]
FP8_RANKS, FP8_LAYERS = (2, 64), 2
SLOW_IMPORTS = ["peft", "bitsandbytes", "transformers.models.llama.modeling_llama", "torchao.quantization"]
DEVICE = fake_device.NAME


def llama(layers):
    config = random_model.read_config("llama-3.1-8b")
    config.num_hidden_layers = layers
    with torch.device(DEVICE), no_init_weights():
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()


def adapter():
    return LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")


def row(samples):
    """Of unequal lengths, as real ones are, with two thirds of their tokens labelled."""
    lengths = [TOKENS // samples + 8 * (-1) ** at * (samples > 1) for at in range(samples)]
    return [(ids := torch.arange(3, 3 + length), ids.where(ids > length // 3, -100)) for length in lengths]


def adamw(model):
    return torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad], fused=True)


def ours(setup, samples, layers, micro_batches, fp8=False):
    plugin = (FSDPQLoRAPlugin if setup == "qlora" else TorchFSDPPlugin)(fp8_communication=fp8)
    booster, model = Booster(mixed_precision="bf16", plugin=plugin), llama(layers)
    model = booster.enable_lora(model, lora_config=adapter()) if setup == "qlora" else model
    model, optimizer, *_ = booster.boost(model, adamw(model))
    # A small model would stay gathered, which 32 layers don't.
    model._room.gathers_once = False
    items = [{"input_ids": ids, "labels": labels} for ids, labels in row(samples)] * dist.get_world_size()

    def step():
        booster.forward_backward(model, items * micro_batches, optimizer, micro_tokens=TOKENS)
        optimizer.clip_grad_by_norm(1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def in_bitsandbytes_layers(model):
    """As `from_pretrained` would load it."""
    storage = contenders.code_storage(torch.bfloat16)
    options = {"compress_statistics": True, "quant_type": "nf4", "quant_storage": storage}
    for name, dense in list(model.model.named_modules()):
        if isinstance(dense, torch.nn.Linear):
            layer = bitsandbytes.nn.Linear4bit(
                *dense.weight.shape[::-1], False, torch.bfloat16, device="meta", **options
            )
            layer.weight = bitsandbytes.nn.Params4bit(dense.weight.data, module=layer, **options).to(DEVICE)
            model.model.set_submodule(name, layer)
    model.is_loaded_in_4bit = True
    return model


def stock(setup, samples, layers, micro_batches):
    """At its leanest: FSDP casts what is trained as it gathers it, where autocast would cast at each use."""
    model, is_full = llama(layers), setup == "full"
    model = model.float() if is_full else get_peft_model(in_bitsandbytes_layers(model), adapter())
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    mesh = init_device_mesh(DEVICE, (RANKS,))
    for module in [*(m for m in model.modules() if type(m).__name__ in model._no_split_modules), model]:
        fully_shard(module, mesh=mesh, mp_policy=policy)
    optimizer, batch = adamw(model), contenders.padded(row(samples))

    def step():
        for at in range(micro_batches):
            model.set_requires_gradient_sync(is_full or at == micro_batches - 1)
            model(**{name: values.to(DEVICE) for name, values in batch.items()}, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def count(build, ranks, absent, *arguments):
    """Of the second step. The first also makes the optimizer's state, and is where the ranks agree on a pass."""
    warnings.simplefilter("ignore")
    card = fake_device.install(hollow=True, without=absent)
    fake_device.join_fake_group(ranks)
    step = build(*arguments)
    for _ in range(2):
        for counter in (card.launches, card.host_collectives, card.reads):
            counter.clear()
        step()
    return {
        "launches": card.launches.total(),
        "collectives": sum(number for name, number in card.launches.items() if name.startswith("c10d")),
        "host_collectives": card.host_collectives.total(),
        "host_reads": card.reads.total(),
        "operations": dict(card.launches.most_common()),
    }


def measure(arguments):
    absent = [package for package in EXTRAS if package in arguments.without or not checked.is_installed(package)]
    absent = EXTRAS if "triton" in absent else absent
    sizes = arguments.layers, arguments.micro_batches
    # The fake device can't be uninstalled, so each count has a process of its own.
    (context := multiprocessing.get_context("forkserver")).set_forkserver_preload(SLOW_IMPORTS)
    with ProcessPoolExecutor(min(os.cpu_count(), 8), context, max_tasks_per_child=1) as pool:
        cases = [case for case in CASES if case[1] in arguments.samples]
        pairs = [[pool.submit(count, build, RANKS, absent, *case, *sizes) for build in (ours, stock)] for case in cases]
        fp8 = {
            ranks: [pool.submit(count, ours, ranks, absent, "full", 1, FP8_LAYERS, 1, is_on) for is_on in (True, False)]
            for ranks in arguments.fp8_ranks
        }
        rows = []
        for (setup, samples), pair in zip(cases, pairs, strict=True):
            own, theirs = (future.result() for future in pair)
            rows.append(
                {"setup": setup, "samples": samples, "ours": own.pop("launches"), "stock": theirs.pop("launches")}
            )
            rows[-1] |= own | {f"stock_{name}": value for name, value in theirs.items()}
        added = {ranks: on.result()["launches"] - off.result()["launches"] for ranks, (on, off) in fp8.items()}
    return {"rows": rows, "fp8_launches": added, "extras": [package for package in EXTRAS if package not in absent]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="also has the count of each operation")
    parser.add_argument("--without", nargs="+", choices=EXTRAS, default=[], help="as if these weren't installed")
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--micro-batches", type=int, default=1, help=f"of {TOKENS} tokens each")
    parser.add_argument("--samples", nargs="+", type=int, choices=(1, 8, 32), default=(1, 8, 32), help="in a row")
    parser.add_argument("--fp8-ranks", nargs="*", type=int, default=FP8_RANKS, help="at which to count what FP8 adds")
    arguments = parser.parse_args()
    if min(arguments.layers, arguments.micro_batches, *arguments.fp8_ranks) < 1:
        parser.error("--layers, --micro-batches and --fp8-ranks must be 1 or more.")
    results = measure(arguments)
    if arguments.json:
        print(json.dumps(results))
        return
    print(f"Counts for {arguments.layers} layers, with {' and '.join(results['extras']) or 'torch alone'}.\n")
    print(
        "| | Samples a row | Launches | Stock's | Ratio | Collectives | Host-side collectives | Reads | Stock's reads |"
    )
    print("|---" * 9 + "|")
    for one in results["rows"]:
        launches = f"{one['ours']:,}", f"{one['stock']:,}", f"{one['ours'] / one['stock']:.2f}"
        others = (one[name] for name in ("collectives", "host_collectives", "host_reads", "stock_host_reads"))
        print("|", " | ".join(map(str, (one["setup"], one["samples"], *launches, *others))), "|")
    for ranks, added in results["fp8_launches"].items():
        print(f"\nOn {ranks} ranks, FP8 adds {added:,} launches to full fine-tuning of {FP8_LAYERS} layers.", end="")
    print()


if __name__ == "__main__":
    main()
