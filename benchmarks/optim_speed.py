"""Times one step of our Adam8bit and of bitsandbytes', in turns, on unsharded parameters.

python benchmarks/optim_speed.py
"""

import argparse
import statistics
import time

import bitsandbytes
import torch

from colossal_lite.accelerator import get_accelerator
from colossal_lite.optim import Adam8bit

WORKLOADS = {
    "one GPT-2 block (4 matrices, 7.1 M values)": [(768, 2304), (768, 768), (768, 3072), (3072, 768)],
    "LoRA (200 matrices of 16×576)": [(16, 576)] * 200,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=30)
    args = parser.parse_args()
    accelerator = get_accelerator()

    for workload, shapes in WORKLOADS.items():
        optimizers = {}
        for name, optimizer_class in {"bitsandbytes": bitsandbytes.optim.Adam8bit, "ours": Adam8bit}.items():
            torch.manual_seed(0)
            parameters = [torch.randn(shape, device=accelerator.get_current_device()) for shape in shapes]
            for parameter in parameters:
                parameter.grad = torch.randn_like(parameter)
            optimizers[name] = optimizer_class(parameters)
            optimizers[name].step()
        times = {name: [] for name in optimizers}
        for _ in range(args.steps):
            for name, optimizer in optimizers.items():
                accelerator.synchronize()
                start = time.perf_counter()
                optimizer.step()
                accelerator.synchronize()
                times[name].append(1000 * (time.perf_counter() - start))
        print(f"{workload}:", ", ".join(f"{name} {statistics.median(ms):.1f} ms" for name, ms in times.items()))


if __name__ == "__main__":
    main()
