"""Tokens a second and peak memory of `finetune`, beside the stock stack, its peers and the bare matrix products."""

import argparse
import importlib.util
import json
import math
import os
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import random_model
import ranks
import torch

CONTENDERS = [
    "stock",
    *["stock with Liger"] * torch.cuda.is_available(),
    "stock, gradient checkpointing",
    "TRL, no padding",
    "accelerate + peft, no padding",
    "finetune",
    "the README's loop",
    "finetune --memory lean",
    "matrix products alone",
]
PACKAGES = {"TRL": "trl", "Liger": "liger_kernel"}
LOSS_TOLERANCE = 0.01
ROUNDS, LENGTH = 3, 384
# With --config, no round starts that would end later than this.
SECONDS = 540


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
        "steps_a_second": len(steps) / sum(step["seconds"] for step in steps),
        "memory": max(result["gpu_peak"] or result["peak_private"] for result in results) / 1e9,
        "start": first["ended"] - results[0]["launched"],
        "losses": [step["loss"] for step in (first, *steps)],
    }


def plot(results, path):
    import matplotlib.pyplot as plt

    figure, panels = plt.subplots(1, 2, figsize=(10, 3.4), sharey=True, layout="constrained")
    colours = ["#2563eb" if name.startswith(("finetune", "the README")) else "#9ca3af" for name in results]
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


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    source.add_argument(
        "--config",
        help=f"{', '.join(random_model.CONFIGS)} or a config.json: random weights and token ids, with no download",
    )
    parser.add_argument("--data", help="with --model, a data file; by default, generated sums")
    parser.add_argument("--length", type=int, help=f"with --config, a sample's mean tokens; {LENGTH} by default")
    parser.add_argument("--ranks", type=int, default=torch.cuda.device_count() or 2)
    parser.add_argument("--batch-size", type=int, help="8, or 4 a rank if that is more")
    parser.add_argument("--steps", type=int, default=10 if torch.cuda.is_available() else 5)
    parser.add_argument("--rounds", type=int, help=f"{ROUNDS}; with --config, as many of those as fit in 10 minutes")
    parser.add_argument("--only", nargs="+", default=CONTENDERS, help="also: 'finetune --compile', 'TRL, padded'")
    parser.add_argument("--plot", help="a picture to write")
    arguments = parser.parse_args()
    if arguments.data if arguments.config else arguments.length:
        parser.error("--data goes with --model, and --length with --config.")
    if importlib.util.find_spec("bitsandbytes") is None:
        parser.error("Every contender needs bitsandbytes. Offline, bring its wheel.")
    if arguments.steps < 2:
        parser.error("--steps must be 2 or more, as the first counts as start-up.")
    return arguments


def write_inputs(arguments, scratch):
    batch_size = arguments.batch_size or max(8, 4 * arguments.ranks)
    if arguments.config:
        config, length = random_model.read_config(arguments.config), arguments.length or LENGTH
        model = random_model.write_model(config, scratch / "model")
        data = random_model.write_ids(scratch / "ids.jsonl", config.vocab_size, batch_size * arguments.steps, length)
        os.environ["HF_HUB_OFFLINE"] = "1"
        more = {"max_length": min(2 * length + 4, config.max_position_embeddings)}
    else:
        model, data, more = arguments.model, arguments.data or write_sums(scratch / "sums.jsonl"), {}
    return {"model": str(model), "data": str(data), "batch_size": batch_size, "max_steps": arguments.steps} | more


def compete(arguments):
    """Each contender's runs, and why the others have none. One that runs out of memory doesn't cost the table."""
    deadline = time.monotonic() + (SECONDS if arguments.config and not arguments.rounds else math.inf)
    missing = [word for word, package in PACKAGES.items() if importlib.util.find_spec(package) is None]
    absent = {name: "not installed" for name in arguments.only if any(word in name for word in missing)}
    results = {name: [] for name in arguments.only if name not in absent}
    with tempfile.TemporaryDirectory() as scratch:
        options = write_inputs(arguments, Path(scratch))
        for _ in range(arguments.rounds or ROUNDS):
            started = time.monotonic()
            for name in list(results):
                try:
                    results[name].append(measure(name, arguments.ranks, **options))
                    print(name, json.dumps(results[name][-1]), file=sys.stderr, flush=True)
                except ranks.RankFailure as failure:
                    print(name, "failed:", failure, file=sys.stderr, flush=True)
                    absent[name] = "out of memory" if "out of memory" in str(failure).lower() else "failed"
                    del results[name]
            if 2 * time.monotonic() - started > deadline:
                break
    return results, absent


def main():
    arguments = parse_arguments()
    results, absent = compete(arguments)
    model = f"{arguments.config} with random weights" if arguments.config else arguments.model
    print(f"{model}, {arguments.ranks} ranks, {ranks.hardware()}.")
    print(f"Median (range) of {max(map(len, results.values()), default=0)} rounds.\n")
    print("| | tokens/s | peak memory a rank, GB | to the end of step 1, s | last loss |\n|---|---|---|---|---|")
    for name, runs in results.items():
        cells = [
            ranks.spread([run[key] for run in runs], digits)
            for key, digits in (("speed", 0), ("memory", 2), ("start", 0))
        ]
        loss = runs[0]["losses"][-1]
        print("|", " | ".join([name, *cells, f"{loss:.4f}"] if loss else [name, cells[0], "", "", ""]), "|")
    for name, reason in absent.items():
        print(f"| {name} | {reason} | | | |")
    if arguments.plot:
        plot(results, arguments.plot)
    curves = [run["losses"] for runs in results.values() for run in runs if run["losses"][0]]
    if any(max(losses) > (1 + LOSS_TOLERANCE) * min(losses) for losses in zip(*curves, strict=True)):
        sys.exit("The contenders' losses differ by more than 1%, so these speeds can't be compared.")
    if "failed" in absent.values():
        sys.exit("A contender failed. Its output is above the table.")


if __name__ == "__main__":
    main()
