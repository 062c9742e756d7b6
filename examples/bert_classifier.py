"""BERT sorts short, generated reviews into good and bad, with two parameter groups and a warm-up.

python examples/bert_classifier.py
torchrun --nproc_per_node 2 examples/bert_classifier.py --model google-bert/bert-base-uncased --lr 5e-5
"""

import argparse
import itertools
import random

import torch
import torch.distributed as dist
import transformers
from transformers import AutoModelForSequenceClassification, AutoTokenizer, BertConfig, BertTokenizer

import colossal_lite
from colossal_lite import Booster
from colossal_lite.accelerator import get_accelerator
from colossal_lite.cluster import DistCoordinator
from colossal_lite.plugins import TorchDDPPlugin, TorchFSDPPlugin

PLUGINS = {"ddp": TorchDDPPlugin, "fsdp": TorchFSDPPlugin}
SUBJECTS = ["the film", "this book", "our dinner", "the last song", "that hotel", "the long trip"]
VERBS = ["was", "seemed", "was really", "turned out"]
VERDICTS = {"dull": 0, "awful": 0, "poor": 0, "tedious": 0, "great": 1, "lovely": 1, "superb": 1, "fine": 1}
REVIEWS = [(" ".join(words), VERDICTS[words[-1]]) for words in itertools.product(SUBJECTS, VERBS, VERDICTS)]


def load(name: str | None):
    if name is not None:
        model = AutoModelForSequenceClassification.from_pretrained(name, num_labels=2)
        return model, AutoTokenizer.from_pretrained(name)
    words = sorted({word for text, _ in REVIEWS for word in text.split()})
    vocabulary = {word: number for number, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words])}
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = BertConfig(vocab_size=len(vocabulary), num_labels=2, initializer_range=0.1, **sizes)
    return AutoModelForSequenceClassification.from_config(config), BertTokenizer(vocab=vocabulary)


@torch.no_grad()
def evaluate(model, loader) -> float:
    device = get_accelerator().get_current_device()
    correct = torch.zeros((), device=device)
    model.eval()
    for batch in loader:
        batch = batch.to(device)
        correct += (model(**batch).logits.argmax(dim=1) == batch["labels"]).sum()
    dist.all_reduce(correct)
    return correct.item() / len(loader.dataset)


def main(argv: list[str] | None = None) -> tuple[float, float]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", help="an encoder's name or folder; by default a tiny random BERT")
    parser.add_argument("--plugin", choices=PLUGINS, default="fsdp")
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--lr", type=float, default=5e-3)
    parser.add_argument("--output", help="a folder for the model, which from_pretrained() opens")
    args = parser.parse_args(argv)
    coordinator, device = DistCoordinator(), get_accelerator().get_current_device()
    plugin = PLUGINS[args.plugin]()
    booster = Booster(plugin=plugin, mixed_precision="auto")

    with coordinator.priority_execution():  # Rank 0 downloads, and the others then find the files.
        model, tokenizer = load(args.model)
    samples = [{**tokenizer(text), "labels": label} for text, label in random.sample(REVIEWS, len(REVIEWS))]
    pad = transformers.DataCollatorWithPadding(tokenizer)
    loader = plugin.prepare_dataloader(samples[:144], max(16 // plugin.world_size, 1), shuffle=True, collate_fn=pad)
    held_out = plugin.prepare_dataloader(samples[144:], batch_size=32, evaluation=True, collate_fn=pad)
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": 0.01},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=args.lr)
    steps = args.epochs * len(loader)
    scheduler = transformers.get_linear_schedule_with_warmup(optimizer, steps // 10, steps)
    model, optimizer, _, loader, scheduler = booster.boost(model, optimizer, None, loader, scheduler)

    before = evaluate(model, held_out)
    model.train()
    for _ in range(args.epochs):
        for batch in loader:
            booster.backward(model(**batch.to(device)).loss, optimizer)
            optimizer.clip_grad_by_norm(1.0)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
    after = evaluate(model, held_out)
    coordinator.print_on_master(f"held-out accuracy: {before:.1%} before, {after:.1%} after")

    if args.output:
        booster.save_model(model, args.output, shard=True, use_safetensors=True)
        if coordinator.is_master():
            tokenizer.save_pretrained(args.output)
    return before, after


if __name__ == "__main__":
    colossal_lite.launch_from_torch()
    main()
