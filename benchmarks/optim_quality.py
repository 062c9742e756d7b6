"""Fine-tunes a pretrained model with 32-bit and with 8-bit Adam, and ranks AnalysisAdam's schemes on the way.

python benchmarks/optim_quality.py --data train.jsonl --eval-data test.jsonl --picture adam_error.png

The files hold one {"question": ..., "answer": ...} a line, as GSM8K's do (Cobbe et al., 2021).
"""

import argparse
import json
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from colossal_lite.accelerator import get_accelerator
from colossal_lite.optim import AdamW8bit, AnalysisAdam

SCHEMES = ("dynamic-blockwise", "dynamic", "linear", "quantile")


def read_batches(path, tokenizer, count, args):
    records = [json.loads(line) for line in Path(path).read_text().splitlines()]
    texts = [f"{record['question']}\n{record['answer']}{tokenizer.eos_token}" for record in records]
    tokens = [token for ids in tokenizer(texts).input_ids for token in ids]
    needed = count * args.batch_size * args.length
    if len(tokens) < needed:
        raise SystemExit(f"{path} has {len(tokens)} tokens, and these settings need {needed}.")
    return torch.tensor(tokens[:needed]).view(count, args.batch_size, args.length)


def loss_on(model, batch):
    batch = batch.to(model.device)
    with torch.autocast(model.device.type, torch.bfloat16):
        return model(input_ids=batch, labels=batch, use_cache=False).loss


@torch.no_grad()
def held_out_loss(model, batches):
    model.eval()
    return sum(loss_on(model, batch).item() for batch in batches) / len(batches)


def train(model, optimizer, batches, observers=()):
    torch.manual_seed(0)
    model.train()
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, len(batches))
    for batch in batches:
        loss_on(model, batch).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for each in (optimizer, *observers, schedule):
            each.step()
        optimizer.zero_grad()


def state_bytes(optimizer):
    tensors = [value for state in optimizer.state.values() for value in state.values() if torch.is_tensor(value)]
    return sum({tensor.data_ptr(): tensor.nbytes for tensor in tensors}.values())


def draw(totals, path):
    from matplotlib import colors, figure

    picture = figure.Figure(figsize=(12, 3.3), layout="constrained")
    panels = picture.subplots(1, len(totals), sharey=True)
    for panel, (scheme, total) in zip(panels, totals.items(), strict=True):
        mean = total["absolute_error"] / total["counts"]
        image = panel.imshow(mean, origin="lower", norm=colors.LogNorm(1e-4, 1e2), interpolation="nearest")
        panel.set(title=scheme, xlabel="second moment code")
    panels[0].set_ylabel("first moment code")
    picture.colorbar(image, ax=panels, label="mean absolute error of the update", extend="both")
    picture.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", required=True)
    parser.add_argument("--eval-data", required=True)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--analyse", default=".h.3.", help="analyse the parameters whose names contain this")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--eval-batches", type=int, default=20)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--lr", type=float, default=2e-4)
    parser.add_argument("--picture", help="where to draw the four heat maps")
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    batches = read_batches(args.data, tokenizer, args.steps, args)
    held_out = read_batches(args.eval_data, tokenizer, args.eval_batches, args)

    for optimizer_class in (torch.optim.AdamW, AdamW8bit):
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
        model.to(get_accelerator().get_current_device())
        optimizer, observers = optimizer_class(model.parameters(), lr=args.lr), {}
        if optimizer_class is torch.optim.AdamW:
            print(f"before training: held-out loss {held_out_loss(model, held_out):.4f}", flush=True)
            # Moments depend on the gradients alone, so at lr=0 all four schemes can watch the same run.
            watched = [(name, parameter) for name, parameter in model.named_parameters() if args.analyse in name]
            observers = {scheme: AnalysisAdam(watched, lr=0, bnb_analysis=scheme) for scheme in SCHEMES}
        train(model, optimizer, batches, observers.values())
        loss, size = held_out_loss(model, held_out), state_bytes(optimizer)
        print(f"{optimizer_class.__name__}: held-out loss {loss:.4f}, state {size / 1e6:.1f} MB", flush=True)

        totals = {}
        for scheme, observer in observers.items():
            tables = list(observer.tables().values())
            total = totals[scheme] = {key: sum(table[key].double() for table in tables) for key in tables[0]}
            absolute, relative = (
                total[key].sum() / total["counts"].sum() for key in ("absolute_error", "relative_error")
            )
            print(f"  {scheme}: mean absolute error {absolute:.3g}, mean relative error {relative:.3g}")
            for name, row in observer.summary().items():
                print(f"    {name}: {row['absolute_error']:.3g}, {row['relative_error']:.3g}", flush=True)
        if totals and args.picture:
            draw(totals, args.picture)


if __name__ == "__main__":
    main()
