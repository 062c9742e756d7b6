"""Tokens a second and peak memory of `finetune`, beside the stock stack, its peers and the bare matrix products."""

import argparse
import json
import random
import statistics
import sys
import tempfile
from pathlib import Path

import ranks
import torch

CONTENDERS = [
    "stock",
    "stock, gradient checkpointing",
    "TRL, no padding",
    "accelerate + peft, no padding",
    "finetune",
    "finetune --memory lean",
    "matrix products alone",
]
LOSS_TOLERANCE = 0.01


def write_sums(path, records=1000, length=1.0):
    """Generated records of about GSM8K's length, times `length`."""
    chance = random.Random(0)
    with path.open("w") as file:
        for _ in range(records):
            pairs = [(chance.randrange(90), chance.randrange(90)) for _ in range(round(chance.randint(5, 17) * length))]
            question = "Add up " + ", ".join(f"{a} {b}" for a, b in pairs)
            answer = "\n".join(f"{a} + {b} = {a + b}" for a, b in pairs)
            print(json.dumps({"question": question, "answer": answer}), file=file)
    return path


def measure(name, rank_count, **options):
    with tempfile.TemporaryDirectory() as output:
        script = Path(__file__).with_name("contenders.py")
        results = ranks.run(rank_count, script, name, json.dumps(options | {"output": output}))
    # The first step pays for warm-up and compilation, and counts as start-up.
    first, *steps = results[0]["steps"]
    return {
        "speed": sum(step["tokens"] for step in steps) / sum(step["seconds"] for step in steps),
        "memory": max(result["gpu_peak"] or result["peak_private"] for result in results) / 1e9,
        "start": first["ended"] - results[0]["launched"],
        "losses": [step["loss"] for step in (first, *steps)],
    }


def plot(results, path):
    import matplotlib.pyplot as plt

    figure, panels = plt.subplots(1, 2, figsize=(10, 3.4), sharey=True, layout="constrained")
    colours = ["#2563eb" if name.startswith("finetune") else "#9ca3af" for name in results]
    for panel, key, title in zip(panels, ("speed", "memory"), ("tokens/s", "peak memory a rank, GB"), strict=True):
        values = [statistics.median(run[key] for run in runs) for runs in results.values()]
        values = [
            0 if key == "memory" and name == CONTENDERS[-1] else v for name, v in zip(results, values, strict=True)
        ]
        labels = [f"{value:.{0 if key == 'speed' else 2}f}" if value else "" for value in values]
        panel.bar_label(panel.barh(list(results), values, color=colours), labels, padding=3)
        panel.set_title(title)
        panel.margins(x=0.12)
    panels[0].invert_yaxis()
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--data", help="a data file; by default, generated sums")
    parser.add_argument("--ranks", type=int, default=torch.cuda.device_count() or 2)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", default=CONTENDERS, help="also: 'finetune --compile', 'TRL, padded'")
    parser.add_argument("--plot", help="a picture to write")
    arguments = parser.parse_args()

    results = {name: [] for name in arguments.only}
    with tempfile.TemporaryDirectory() as scratch:
        data = arguments.data or str(write_sums(Path(scratch, "sums.jsonl")))
        options = {
            "model": arguments.model,
            "data": data,
            "batch_size": arguments.batch_size,
            "max_steps": arguments.steps,
        }
        for _ in range(arguments.rounds):
            for name, runs in results.items():
                runs.append(measure(name, arguments.ranks, **options))
                print(name, json.dumps(runs[-1]), file=sys.stderr, flush=True)

    print(f"{arguments.model}, {arguments.ranks} ranks, {ranks.hardware()}.")
    print(f"Median (range) of {arguments.rounds} rounds.\n")
    print("| | tokens/s | peak memory a rank, GB | to the end of step 1, s | last loss |\n|---|---|---|---|---|")
    for name, runs in results.items():
        cells = [
            ranks.spread([run[key] for run in runs], digits)
            for key, digits in (("speed", 0), ("memory", 2), ("start", 0))
        ]
        loss = runs[0]["losses"][-1]
        print("|", " | ".join([name, *cells, f"{loss:.4f}"] if loss else [name, cells[0], "", "", ""]), "|")
    if arguments.plot:
        plot(results, arguments.plot)
    curves = [run["losses"] for runs in results.values() for run in runs if run["losses"][0]]
    if any(max(losses) > (1 + LOSS_TOLERANCE) * min(losses) for losses in zip(*curves, strict=True)):
        sys.exit("The contenders' losses differ by more than 1%, so these speeds can't be compared.")


if __name__ == "__main__":
    main()
