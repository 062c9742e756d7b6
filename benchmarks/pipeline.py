"""QLoRA as a pipeline and under FSDP, between two hosts on links of several rates. Run as root. Needs no download.

python -m benchmarks.pipeline [--rates 0.1 1 0] [--steps 8x128]
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from tools.hosts import two_hosts

SIZES = {"hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 16, "num_hidden_layers": 8}
VOCABULARY = 2048


def boosted(name):
    import torch
    import transformers
    from peft import LoraConfig

    from colossal_lite import Booster
    from colossal_lite.plugins import FSDPQLoRAPlugin, PipelinePlugin

    booster = Booster(mixed_precision="auto", plugin=PipelinePlugin() if name == "pipeline" else FSDPQLoRAPlugin())
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=VOCABULARY, **SIZES))
    model = booster.enable_lora(model, lora_config=LoraConfig(r=16, target_modules="all-linear"), quantize=True)
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], fused=True)
    model, optimizer, *_ = booster.boost(model, optimizer)
    return booster, model, optimizer


def measure(steps, repeats):
    """Runs on each host. The plugins take turns, so that a noisy moment is shared between them."""
    import torch
    import torch.distributed as dist

    import colossal_lite

    colossal_lite.launch_from_torch(verbose=False)
    cases = {name: boosted(name) for name in ("fsdp", "pipeline")}
    counter = Path("/sys/class/net", os.environ["GLOO_SOCKET_IFNAME"], "statistics/tx_bytes")
    for step in steps:
        count, length = map(int, step.split("x"))
        rows = torch.randint(VOCABULARY, (count, length), generator=torch.Generator().manual_seed(0))
        items, samples = [{"input_ids": ids, "labels": ids} for ids in rows], {name: [] for name in cases}
        # The first warms up.
        for _ in range(1 + repeats):
            for name, (booster, model, optimizer) in cases.items():
                dist.barrier()
                sent, start = int(counter.read_text()), time.perf_counter()
                loss = booster.forward_backward(model, items, optimizer, micro_tokens=length).item()
                optimizer.clip_grad_by_norm(1.0)
                optimizer.step()
                optimizer.zero_grad()
                dist.barrier()
                samples[name].append((time.perf_counter() - start, (int(counter.read_text()) - sent) / 1e6, loss))
        row = {name: list(map(statistics.median, zip(*own[1:], strict=True))) for name, own in samples.items()}
        if dist.get_rank() == 0:
            print(json.dumps({"step": step, "tokens": count * length, **row}), flush=True)


def run_on_link(rate, steps, repeats):
    with two_hosts(rate or None) as hosts:
        command = [sys.executable, "-m", __spec__.name, "--worker", "--repeats", str(repeats), "--steps", *steps]
        job = {"MASTER_ADDR": hosts[0].address, "MASTER_PORT": "29500", "WORLD_SIZE": "2", "OMP_NUM_THREADS": "1"}
        job |= {"LOCAL_RANK": "0", "TORCH_CPP_LOG_LEVEL": "ERROR"}
        if not rate:
            hosts, job = hosts[:1] * 2, job | {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
        workers = [
            host.start(command, {**job, "RANK": str(rank)}, stdout=subprocess.PIPE, text=True)
            for rank, host in enumerate(hosts)
        ]
        while None in (codes := [worker.poll() for worker in workers]) and not any(codes):
            time.sleep(0.5)
        if any(codes):
            sys.exit("A host failed; its error is above.")
        return [json.loads(line) for line in workers[0].stdout if line.startswith("{")]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rates", type=float, nargs="+", default=[0.02, 0.1, 1, 0], help="in Gbit/s; 0 is loopback")
    parser.add_argument("--steps", nargs="+", default=["2x75", "8x128"], help="micro-batches x tokens in each")
    parser.add_argument("--repeats", type=int, help="default: 1 below 1 Gbit/s, where the link sets the time, else 3")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        return measure(args.steps, args.repeats)
    print("| Gbit/s | Step | Tokens/s: FSDP | Pipeline | Ratio | MB sent: FSDP | Pipeline | Losses differ by |")
    print("|---" * 8 + "|")
    for rate in args.rates:
        for row in run_on_link(rate, args.steps, args.repeats or (1 if 0 < rate < 1 else 3)):
            seconds, megabytes, losses = zip(row["fsdp"], row["pipeline"], strict=True)
            cells = [f"{row['tokens'] / one:.1f}" for one in seconds] + [f"{seconds[0] / seconds[1]:.2f}"]
            # Loopback's counter has both ranks' bytes.
            cells += [f"{one / (1 if rate else 2):.2f}" for one in megabytes] + [
                f"{abs(losses[1] / losses[0] - 1):.0e}"
            ]
            print(f"| {rate or 'loopback'} | {row['step']} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
