"""Pairs a second and peak memory of `finetune --objective dpo` and TRL's DPOTrainer; with --parity, their losses."""

import argparse
import json
import random
import sys
import tempfile
from pathlib import Path

import ranks
import torch
from throughput import measure, write_sums

from colossal_lite.data.records import Records

CONTENDERS = ["TRL DPO", "TRL DPO, gradient checkpointing", "finetune", "finetune --memory lean"]
PARITY_STEPS, PARITY_BOUND = 10, 1e-3


def write_pairs(source, path):
    """Each record's own answer is chosen, and that of another record rejected."""
    chats = [record["messages"] for _, record in Records(source)]
    others = random.Random(0).sample(chats, len(chats))
    with path.open("w") as file:
        for chat, other in zip(chats, others, strict=True):
            print(json.dumps({"prompt": chat[:-1], "chosen": chat[-1:], "rejected": other[-1:]}), file=file)
    return path


def compare_losses(arguments, options):
    options |= {"precision": "fp32", "max_steps": PARITY_STEPS}
    theirs, ours = (measure(name, arguments.ranks, **options)["losses"] for name in ("TRL DPO", "finetune"))
    print("| Step | TRL | finetune |\n|---|---|---|")
    for step, losses in enumerate(zip(theirs, ours, strict=True), 1):
        print("| {} | {:.6f} | {:.6f} |".format(step, *losses))
    largest = max(abs(one - other) for one, other in zip(theirs, ours, strict=True))
    print(f"\nThe largest difference is {largest:.1e}.")
    if largest > PARITY_BOUND:
        sys.exit(f"That is more than {PARITY_BOUND}.")


def compare_speeds(arguments, options):
    results = {name: [] for name in arguments.only}
    for name in arguments.only * arguments.rounds:
        results[name].append(measure(name, arguments.ranks, **options, max_steps=arguments.steps))
        print(name, json.dumps(results[name][-1]), file=sys.stderr, flush=True)
    print(f"Median (range) of {arguments.rounds} rounds.\n")
    print("| | pairs/s | peak memory a rank, GB | last loss |\n|---|---|---|---|")
    for name, runs in results.items():
        speed = ranks.spread([run["steps_a_second"] * arguments.batch_size for run in runs], 3)
        memory = ranks.spread([run["memory"] for run in runs], 2)
        print(f"| {name} | {speed} | {memory} | {runs[0]['losses'][-1]:.3f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--data", help="prompts and answers, from which pairs are made; by default, generated sums")
    parser.add_argument("--ranks", type=int, default=torch.cuda.device_count() or 2)
    parser.add_argument("--batch-size", type=int, default=8, help="pairs a step")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", default=CONTENDERS)
    parser.add_argument("--parity", action="store_true", help=f"compare the first {PARITY_STEPS} losses, in fp32")
    arguments = parser.parse_args()
    print(f"{arguments.model}, {arguments.ranks} ranks, {ranks.hardware()}.")
    with tempfile.TemporaryDirectory() as scratch:
        data = write_pairs(arguments.data or write_sums(Path(scratch, "sums.jsonl")), Path(scratch, "pairs.jsonl"))
        options = {"model": arguments.model, "data": str(data), "batch_size": arguments.batch_size, "objective": "dpo"}
        (compare_losses if arguments.parity else compare_speeds)(arguments, options)


if __name__ == "__main__":
    main()
