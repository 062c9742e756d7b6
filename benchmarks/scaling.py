"""How `finetune`'s speed and memory change with ten times the records, and with records four times as long."""

import argparse
import tempfile
from pathlib import Path

import torch
from throughput import measure, write_sums


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--ranks", type=int, default=torch.cuda.device_count() or 2)
    arguments = parser.parse_args()
    print("| records | length | tokens/s | peak memory a rank, GB | to the end of step 1, s |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        for records, length in ((1000, 1), (10000, 1), (1000, 4)):
            data = str(write_sums(Path(scratch, "sums.jsonl"), records, length))
            run = measure("finetune", arguments.ranks, model=arguments.model, data=data, max_steps=4)
            print(
                f"| {records:,} | {length}× | {run['speed']:.0f} | {run['memory']:.2f} | {run['start']:.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
