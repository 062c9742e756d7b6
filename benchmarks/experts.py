"""A step of QLoRA on a mixture of experts, against transformers and peft on the same model in 16 bits."""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time

import bitsandbytes  # noqa: F401  Imported first, so that its code doesn't count as the model's memory.
import ranks
import torch
import transformers
from peft import LoraConfig, get_peft_model
from torch.distributed.fsdp import fully_shard

import colossal_lite
from colossal_lite.accelerator import get_accelerator, native_dtypes
from colossal_lite.distributed import shards
from colossal_lite.finetune import assembly
from colossal_lite.finetune.settings import Settings

# Where bf16 is emulated, the stock side computes in fp32, which is many times faster there.
DTYPE = native_dtypes()[0]
CONTENDERS = ["stock", "stock, loop over experts", "ours"]
VOCABULARY, LENGTH = 2048, 256


def save_model(folder, arguments):
    """OLMoE's proportions: an expert is half as wide as the model, and a token takes 8."""
    torch.manual_seed(0)
    config = transformers.Qwen3MoeConfig(
        vocab_size=VOCABULARY,
        hidden_size=arguments.hidden,
        moe_intermediate_size=arguments.hidden // 2,
        num_hidden_layers=arguments.layers,
        num_attention_heads=arguments.hidden // 128,
        num_key_value_heads=max(arguments.hidden // 512, 1),
        num_experts=arguments.experts,
        num_experts_per_tok=8,
    )
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


def stock(settings, implementation):
    device, world = get_accelerator().get_current_device(), torch.distributed.get_world_size()
    model = transformers.AutoModelForCausalLM.from_pretrained(
        settings.model, dtype=DTYPE, experts_implementation=implementation
    )
    torch.manual_seed(settings.seed)
    lora = LoraConfig(r=settings.lora_rank, lora_alpha=settings.lora_alpha, target_modules="all-linear")
    model = get_peft_model(model, lora).to(device)
    for module in [*model.get_base_model().model.layers, model] if world > 1 else ():
        fully_shard(module)
    optimizer = assembly.make_optimizer(settings, model)

    def backward(ids):
        own = ids[torch.distributed.get_rank() :: world].to(device)
        with torch.autocast(device.type, DTYPE, enabled=DTYPE.itemsize == 2):
            loss = model(input_ids=own, labels=own, use_cache=False).loss
        loss.backward()

    return model, optimizer, backward


def ours(settings):
    booster = assembly.make_booster(settings)
    model = assembly.add_adapter(settings, booster.enable_lora, assembly.load_model(settings))
    model, optimizer, *_ = booster.boost(model, assembly.make_optimizer(settings, model))

    def backward(ids):
        items = [{"input_ids": row, "labels": row} for row in ids]
        booster.forward_backward(model, items, optimizer, micro_tokens=ids.numel())

    return model, optimizer, backward


def on_a_rank(name, folder, tokens, steps):
    colossal_lite.launch_from_torch(verbose=False)
    settings, before = Settings(folder, "data", "output").completed(), ranks.private_bytes()
    model, optimizer, backward = (
        ours(settings) if name == "ours" else stock(settings, "eager" if "loop" in name else None)
    )
    # The stock base counts as 16 bits, whatever it computes in.
    sizes = {p: 2 if p.is_floating_point() and not p.requires_grad else p.element_size() for p in model.parameters()}
    weights = sum(shards.local(weight).numel() * size for weight, size in sizes.items())
    seconds, rows = [], int(tokens) // LENGTH * torch.distributed.get_world_size()
    for step in range(int(steps) + 1):
        ids = torch.randint(VOCABULARY, (rows, LENGTH), generator=torch.Generator().manual_seed(step))
        started = time.perf_counter()
        backward(ids)
        optimizer.step()
        optimizer.zero_grad()
        get_accelerator().synchronize()
        seconds.append(time.perf_counter() - started)
    gpu_peak = torch.cuda.max_memory_allocated() if torch.cuda.is_available() else None
    ranks.report(seconds=statistics.median(seconds[1:]), weights=weights, before=before, gpu_peak=gpu_peak)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=torch.cuda.device_count() or 2)
    parser.add_argument("--experts", type=int, default=64)
    parser.add_argument("--hidden", type=int, default=2048 if torch.cuda.is_available() else 1024)
    parser.add_argument("--layers", type=int, default=3)
    parser.add_argument("--tokens", type=int, nargs="+", default=[512, 2048], help=f"a rank, in samples of {LENGTH}")
    parser.add_argument("--steps", type=int, default=2, help="after one that isn't timed")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", default=CONTENDERS[::2], choices=CONTENDERS)
    arguments = parser.parse_args()
    # Each expert's count of rows is a new shape, on either side. `finetune` bounds these too.
    for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(variable, "128")
    print(f"{arguments.ranks} ranks, {ranks.hardware()}, in {DTYPE}. Median (range) of {arguments.rounds} rounds.\n")
    print("| Tokens a rank | | Seconds a step | Weights a rank, MB | Peak a rank, MB |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        save_model(folder, arguments)
        for tokens in arguments.tokens:
            results = {name: [] for name in arguments.only}
            for name in arguments.only * arguments.rounds:
                results[name].append(ranks.run(arguments.ranks, __file__, name, folder, tokens, arguments.steps)[0])
                print(name, json.dumps(results[name][-1]), file=sys.stderr, flush=True)
            for name, runs in results.items():
                seconds = ranks.spread([run["seconds"] for run in runs], 2)
                peak = ranks.spread([(run["gpu_peak"] or run["peak_private"] - run["before"]) / 1e6 for run in runs])
                print(f"| {tokens:,} | {name} | {seconds} | {runs[0]['weights'] / 1e6:.0f} | {peak} |", flush=True)


if __name__ == "__main__":
    on_a_rank(*sys.argv[1:]) if "RANK" in os.environ else main()
