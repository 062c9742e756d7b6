"""Times save_checkpoint and load_checkpoint beside plain torch.distributed.checkpoint, for a model with Adam state."""

import argparse
import shutil
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import ranks
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from transformers import AutoModelForCausalLM

import colossal_lite
from colossal_lite.plugins import TorchFSDPPlugin


def on_a_rank(name, folder, rounds):
    colossal_lite.launch_from_torch(verbose=False)
    booster = colossal_lite.Booster(plugin=TorchFSDPPlugin())
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model, optimizer, *_ = booster.boost(model, torch.optim.AdamW(model.parameters()))
    ids = torch.arange(8)[None]
    model(input_ids=ids, labels=ids).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    plain = (model.unwrap(), optimizer.unwrap())

    def plain_state():
        return dict(zip(("model", "optimizer"), get_state_dict(*plain), strict=True))

    def plain_load():
        dcp.load(state := plain_state(), checkpoint_id=folder / "plain")
        set_state_dict(*plain, model_state_dict=state["model"], optim_state_dict=state["optimizer"])

    actions = {
        "plain save": lambda: dcp.save(plain_state(), checkpoint_id=folder / "plain"),
        "save": lambda: booster.save_checkpoint(folder / "ours", 1, model, optimizer),
        "plain load": plain_load,
        "load": lambda: booster.load_checkpoint(folder / "ours", model, optimizer),
        "asynchronous save": lambda: booster.save_checkpoint(folder / "later", 1, model, optimizer, use_async=True),
    }
    seconds = defaultdict(list)
    for _ in range(rounds):
        for label, action in actions.items():
            dist.barrier()
            started = time.perf_counter()
            action()
            dist.barrier()
            seconds[label].append(time.perf_counter() - started)
        booster.wait_for_saves()
        for saved in list(folder.iterdir()) if dist.get_rank() == 0 else ():
            shutil.rmtree(saved)
    ranks.report(seconds=seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--ranks", type=int, default=torch.cuda.device_count() or 2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--rank-folder", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.rank_folder:
        return on_a_rank(arguments.model, arguments.rank_folder, arguments.rounds)
    with tempfile.TemporaryDirectory() as folder:
        options = ("--model", arguments.model, "--rounds", arguments.rounds, "--rank-folder", folder)
        seconds = ranks.run(arguments.ranks, __file__, *options)[0]["seconds"]
    for label, times in seconds.items():
        print(f"{label:18} {ranks.spread(times, 2)} s; the first took {times[0]:.2f} s")
    for ours, other in (("save", "plain save"), ("load", "plain load"), ("asynchronous save", "save")):
        print(f"{ours} / {other}: {statistics.median(seconds[ours]) / statistics.median(seconds[other]):.2f}")


if __name__ == "__main__":
    main()
