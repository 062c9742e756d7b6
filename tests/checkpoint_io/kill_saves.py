"""Kills a rank with SIGKILL at random moments of saving, and checks what is left.

python -m tests.checkpoint_io.kill_saves [KILLS]
"""

import random
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist

from colossal_lite import Booster
from colossal_lite.distributed import shards
from tests.models import adamw, boosted
from tests.ranks import start_ranks, stop_ranks


def network():
    return torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(4)))


def save_forever(folder, use_async):
    """Every value saved as step N is N. Each step is saved twice, so that kills also hit a save over an older one."""
    booster, model, optimizer = boosted("fsdp", network(), adamw)
    model(torch.ones(256)).sum().backward()
    optimizer.step()
    resumed = booster.load_checkpoint(folder / "root", model, optimizer)
    step = resumed.step + 1 if resumed else 1
    while True:
        for parameter in model.parameters():
            shards.local(parameter).fill_(step)
            shards.local(optimizer.state[parameter]["exp_avg"]).fill_(step)
        for _ in range(2):
            booster.save_checkpoint(folder / "root", step, model, optimizer, keep_last=2, use_async=use_async)
            booster.wait_for_saves()
            if dist.get_rank() == 0:
                (folder / "promised").mkdir(exist_ok=True)
                (folder / "promised" / str(step)).touch()
                (folder / "saving").touch()
        step += 1


def check(folder):
    model = network()
    optimizer = adamw(model)
    steps = {int(path.name[5:13]) for path in (folder / "root").glob("step-*")}
    for step in steps:
        Booster().load_checkpoint(folder / "root", model, optimizer, step=step)
        for parameter in model.parameters():
            assert (parameter == step).all() and (optimizer.state[parameter]["exp_avg"] == step).all()
    promised = max(int(path.name) for path in (folder / "promised").iterdir())
    assert max(steps) >= promised and len(steps) >= min(promised, 2)
    return max(steps)


def kill_during_saves(folder, kills, seed):
    chance, interrupted = random.Random(seed), 0
    for _ in range(kills):
        (folder / "saving").unlink(missing_ok=True)
        ranks = start_ranks(2, save_forever, folder, chance.random() < 0.5)
        try:
            deadline = time.monotonic() + 120
            while not (folder / "saving").exists():
                assert time.monotonic() < deadline and not any(pipe.poll(0.005) for _, pipe in ranks)
            time.sleep(chance.uniform(0, 0.25))
            victim = chance.randrange(2)
            ranks[victim][0].kill()
            assert ranks[1 - victim][1].poll(90), "the other rank hangs"
        finally:
            stop_ranks(ranks)
        interrupted += any((folder / "root").glob(".unfinished-*"))
        last_step = check(folder)
    return {"kills": kills, "left a half-written folder": interrupted, "last step": last_step}


if __name__ == "__main__":
    from tests.checkpoint_io import kill_saves

    with tempfile.TemporaryDirectory() as scratch:
        print(kill_saves.kill_during_saves(Path(scratch), int(sys.argv[1]) if sys.argv[1:] else 100, seed=1))
