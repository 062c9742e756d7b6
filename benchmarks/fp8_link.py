"""Times FP8 against fp32 and bf16 between two hosts on a slow link. Run as root.

python -m benchmarks.fp8_link --plot docs/images/fp8_link.png
"""

import argparse
import functools
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

from tools.hosts import two_hosts

CASES = {"all-reduce": "All-reduce of 32 MiB", "ddp": "DDP step", "fsdp": "FSDP step"}
MODES = ("fp32", "bf16", "fp8")
VALUES = 8 << 20
TOKENS = (2, 128)


class Bucket:
    """As much of DDP's bucket as a hook reads."""

    def __init__(self, gradients):
        self.gradients = gradients

    def buffer(self):
        return self.gradients

    def parameters(self):
        return [self.gradients]


def all_reduce(mode):
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

    from colossal_lite.quantization.fp8 import fp8_compress_ddp_grad_comm_hook_async

    hooks = (default_hooks.allreduce_hook, default_hooks.bf16_compress_hook, fp8_compress_ddp_grad_comm_hook_async)
    hook, bucket = hooks[MODES.index(mode)], Bucket(torch.randn(VALUES))
    return lambda: hook(None, bucket).wait()


def gather_as_bf16(gather, output_tensor, input_tensor, group, async_op=False):
    """FSDP's own bf16 gather would make the model compute in bf16 too."""
    narrow = output_tensor.new_empty(len(output_tensor), dtype=torch.bfloat16)
    gather(narrow, input_tensor, group)
    output_tensor.copy_(narrow)


def training_step(case, mode):
    """A Llama of 8.9 M parameters. Every mode computes in fp32, which no CPU emulates; only the traffic differs."""
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook
    from torch.distributed.fsdp import MixedPrecisionPolicy
    from transformers import LlamaConfig, LlamaForCausalLM

    from colossal_lite import Booster
    from colossal_lite.comm import rings
    from colossal_lite.plugins import TorchDDPPlugin, TorchFSDPPlugin

    sizes = {"hidden_size": 384, "intermediate_size": 1024, "num_hidden_layers": 4, "num_attention_heads": 6}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=2304, use_cache=False, **sizes))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    if case == "ddp":
        plugin = TorchDDPPlugin(bucket_cap_mb=5, fp8_communication=mode == "fp8")
    else:
        policy = MixedPrecisionPolicy(reduce_dtype=torch.bfloat16 if mode == "bf16" else None)
        plugin = TorchFSDPPlugin(mixed_precision=policy, fp8_communication=mode == "fp8")
    booster = Booster(plugin=plugin)
    gather = functools.partial(gather_as_bf16, rings.all_gather) if mode == "bf16" else rings.all_gather
    with mock.patch.object(rings, "all_gather", gather):
        model, optimizer, *_ = booster.boost(model, optimizer)
    if (case, mode) == ("ddp", "bf16"):
        # DDP refuses this hook by its name where there is no NCCL, though gloo runs it.
        model.module.register_comm_hook(None, lambda state, bucket: bf16_compress_hook(state, bucket))

    def step():
        tokens = torch.randint(2304, TOKENS)
        booster.backward(model(tokens, labels=tokens).loss, optimizer)
        optimizer.step()
        optimizer.zero_grad()

    return step


def measure(cases, repeats):
    """Runs on each host. The modes take turns, so that a noisy moment is shared among them."""
    import colossal_lite

    torch.set_num_threads(1)
    colossal_lite.launch_from_torch(verbose=False)
    torch.manual_seed(dist.get_rank())
    counter = Path("/sys/class/net", os.environ["GLOO_SOCKET_IFNAME"], "statistics/tx_bytes")
    for case in cases:
        steps = {mode: all_reduce(mode) if case == "all-reduce" else training_step(case, mode) for mode in MODES}
        samples = {mode: [] for mode in MODES}
        warm_up = 1 if case == "all-reduce" else 2  # DDP rebuilds its buckets in the second step.
        for _ in range(warm_up + repeats):
            for mode, step in steps.items():
                dist.barrier()
                sent, start = int(counter.read_text()), time.perf_counter()
                step()
                dist.barrier()
                samples[mode].append(((time.perf_counter() - start) * 1e3, (int(counter.read_text()) - sent) / 1e6))
        for mode in MODES if dist.get_rank() == 0 else ():
            ms, megabytes = map(statistics.median, zip(*samples[mode][warm_up:], strict=True))
            print(json.dumps({"case": case, "mode": mode, "ms": ms, "megabytes": megabytes}), flush=True)
    dist.destroy_process_group()


def run_on_link(rate, cases, repeats):
    with two_hosts(rate) as hosts:
        command = [sys.executable, "-m", __spec__.name, "--worker", "--repeats", str(repeats), "--cases", *cases]
        job = {"MASTER_ADDR": hosts[0].address, "MASTER_PORT": "29500", "WORLD_SIZE": "2", "OMP_NUM_THREADS": "1"}
        job["TORCH_CPP_LOG_LEVEL"] = "ERROR"  # The hosts have no names to look up.
        workers = [
            host.start(command, {**job, "RANK": str(rank), "LOCAL_RANK": "0"}, stdout=subprocess.PIPE, text=True)
            for rank, host in enumerate(hosts)
        ]
        while None in (codes := [worker.poll() for worker in workers]) and not any(codes):
            time.sleep(0.5)
        if any(codes):
            sys.exit("A host failed; its error is above.")
        return [{"rate": rate, **json.loads(line)} for line in workers[0].stdout if line.startswith("{")]


def plot(results, cases, rates, path):
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(1, len(cases), figsize=(3.6 * len(cases), 3.2), sharey=True, squeeze=False)
    for axis, case in zip(axes[0], cases, strict=True):
        for index, (mode, colour) in enumerate(zip(MODES, ("#999999", "#0072b2", "#d55e00"), strict=True)):
            speeds = [results[case, rate, "fp32"]["ms"] / results[case, rate, mode]["ms"] for rate in rates]
            places = [place + 0.28 * (index - 1) for place in range(len(rates))]
            axis.bar_label(axis.bar(places, speeds, 0.28, label=mode, color=colour), fmt="%.1f", fontsize=8)
        axis.set_xticks(range(len(rates)), [f"{rate:g} Gbit/s" for rate in rates])
        axis.set_title(CASES[case])
        axis.spines[["top", "right"]].set_visible(False)
    axes[0, 0].set_ylabel("speed relative to fp32")
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="lower center", ncols=3, frameon=False)
    figure.tight_layout(rect=(0, 0.07, 1, 1))
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rates", type=float, nargs="+", default=[0.1, 1, 10], help="in Gbit/s")
    parser.add_argument("--cases", choices=CASES, nargs="+", default=list(CASES))
    parser.add_argument("--repeats", type=int, help="default: 1 below 1 Gbit/s, where the link sets the time, else 9")
    parser.add_argument("--plot", type=Path)
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        return measure(args.cases, args.repeats)
    results = {}
    print("| Case | Gbit/s | fp32 ms | bf16 ms | FP8 ms | MB sent: fp32 | bf16 | FP8 |\n" + "|---" * 8 + "|")
    for rate in args.rates:
        for row in run_on_link(rate, args.cases, args.repeats or (1 if rate < 1 else 9)):
            results[row["case"], rate, row["mode"]] = row
        for case in args.cases:
            cells = [f"{results[case, rate, mode][unit]:.1f}" for unit in ("ms", "megabytes") for mode in MODES]
            print(f"| {CASES[case]} | {rate:g} | {' | '.join(cells)} |", flush=True)
    if args.plot:
        plot(results, args.cases, args.rates, args.plot)


if __name__ == "__main__":
    main()
