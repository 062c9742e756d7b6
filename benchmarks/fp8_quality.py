"""Fine-tunes a pretrained model with and without FP8 communication, on the same batches, and compares held-out loss.

torchrun --standalone --nproc-per-node 2 benchmarks/fp8_quality.py --data train.jsonl --eval-data test.jsonl

Each line of the files has a "question" and an "answer", as in GSM8K (Cobbe et al., 2021).
"""

import argparse
import json
from pathlib import Path

import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM, AutoTokenizer

import colossal_lite
from colossal_lite.accelerator import get_accelerator
from colossal_lite.comm.ddp import attach_to_ddp
from colossal_lite.comm.fsdp2 import attach_to_fsdp
from colossal_lite.distributed.shards import whole
from colossal_lite.quantization import FP8Config

RUNS = {
    "exact": ("ddp", None),
    "ddp": ("ddp", FP8Config()),
    "ddp-feedback": ("ddp", FP8Config(error_feedback=True)),
    "fsdp-gradients": ("fsdp", FP8Config(parameters=False)),
    "fsdp-parameters": ("fsdp", FP8Config(gradients=False)),
    "fsdp-both": ("fsdp", FP8Config()),
}


def read_rows(path, tokenizer, length):
    """This rank's share of the file, packed into rows of `length` tokens."""
    records = map(json.loads, path.read_text().splitlines())
    texts = [f"{record['question']}\n{record['answer']}{tokenizer.eos_token}" for record in records]
    tokens = torch.tensor([token for sample in tokenizer(texts)["input_ids"] for token in sample])
    rows = tokens[: len(tokens) // length * length].view(-1, 1, length)
    return rows[dist.get_rank() :: dist.get_world_size()].to(get_accelerator().get_current_device())


def load(args):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32, use_cache=False)
    if args.lora:
        model = get_peft_model(model, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    if args.exact_base:
        for name, module in model.named_modules():
            module.travels_exactly = "lora_" not in name and not list(module.children())
    # Without dropout, rounding is the only difference between runs.
    return model.to(get_accelerator().get_current_device()).eval()


def loss_of(model, row):
    with torch.autocast(row.device.type, torch.bfloat16):
        return model(input_ids=row, labels=row).loss


@torch.no_grad()
def evaluate(model, rows):
    total = sum(loss_of(model, row) for row in rows)
    dist.all_reduce(total)
    return total.item() / len(rows) / dist.get_world_size()


def train(args, engine, config, rows):
    model = wrapped = load(args)
    if engine == "ddp":
        wrapped = DistributedDataParallel(model, gradient_as_bucket_view=True)
        state = config and attach_to_ddp(wrapped, config)
    else:
        mesh = init_device_mesh(rows.device.type, (dist.get_world_size(),))
        blocks = [module for module in model.modules() if type(module).__name__ in model._no_split_modules]
        for unit in (*blocks, model):
            fully_shard(unit, mesh=mesh, reshard_after_forward=False)
        state = attach_to_fsdp(model, config)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=5e-4 if args.lora else 5e-5, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, args.steps)
    for row in rows:
        loss_of(wrapped, row).backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if state:
            state.finish_step(skipped=False)
    return model


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--eval-data", type=Path, required=True)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--runs", choices=RUNS, nargs="+", default=list(RUNS))
    parser.add_argument("--lora", action="store_true", help="train rank-16 adapters, not every weight")
    parser.add_argument("--exact-base", action="store_true", help="round the adapters alone, as under QLoRA")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--length", type=int, default=64, help="tokens a rank and step")
    parser.add_argument("--eval-rows", type=int, default=16, help="rows of 256 tokens a rank")
    args = parser.parse_args()
    colossal_lite.launch_from_torch(verbose=False)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    rows, held_out = read_rows(args.data, tokenizer, args.length), read_rows(args.eval_data, tokenizer, 256)
    if len(rows) <= args.steps or len(held_out) <= args.eval_rows:
        parser.error("Too little data: lower --steps or --eval-rows.")
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))[: args.steps]]
    held_out = held_out[: args.eval_rows]

    def report(run, **losses):
        if dist.get_rank() == 0:
            print(json.dumps({"run": run, **{name: round(loss, 4) for name, loss in losses.items()}}), flush=True)

    report("untrained", saved_weights=evaluate(load(args), held_out))
    for run in args.runs:
        engine, config = RUNS[run]
        model, saved = train(args, engine, config, rows), load(args)
        saved.load_state_dict({name: whole(value) for name, value in model.state_dict().items()})
        losses = {"saved_weights": evaluate(saved, held_out)}
        if engine == "fsdp" and config.parameters:
            losses["gathered_weights"] = evaluate(model, held_out)
        report(run, **losses)


if __name__ == "__main__":
    main()
