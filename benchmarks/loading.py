"""The private memory that a rank needs from `from_pretrained` through `boost`, over the model's bf16 size."""

import argparse
import os
import time

import bitsandbytes  # noqa: F401  Imported first, so that its code doesn't count as the model's memory.
import ranks
import torch
from peft import LoraConfig
from transformers import AutoModelForCausalLM

import colossal_lite
from colossal_lite.plugins import FSDPQLoRAPlugin


def on_a_rank(name):
    colossal_lite.launch_from_torch(verbose=False)
    booster = colossal_lite.Booster(mixed_precision="auto", plugin=FSDPQLoRAPlugin())
    before, started = ranks.private_bytes(), time.perf_counter()
    model = AutoModelForCausalLM.from_pretrained(name, dtype="auto")
    size = 2 * model.num_parameters()
    model = booster.enable_lora(model, lora_config=LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"))
    booster.boost(model, torch.optim.AdamW(p for p in model.parameters() if p.requires_grad))
    ranks.report(before=before, size=size, seconds=time.perf_counter() - started)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--ranks", type=int, default=torch.cuda.device_count() or 2)
    arguments = parser.parse_args()
    if "RANK" in os.environ:
        return on_a_rank(arguments.model)
    for rank, result in enumerate(ranks.run(arguments.ranks, __file__, "--model", arguments.model)):
        growth = result["peak_private"] - result["before"]
        print(
            f"rank {rank}: {growth / 1e6:.0f} MB above the {result['before'] / 1e6:.0f} MB of imports, "
            f"{growth / result['size']:.2f} of {result['size'] / 1e6:.0f} MB, in {result['seconds']:.1f} s"
        )


if __name__ == "__main__":
    main()
