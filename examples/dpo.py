"""Direct preference optimization with one copy of the model: with its adapter off, the policy is the reference.

python examples/dpo.py
torchrun --nproc_per_node 2 examples/dpo.py --model HuggingFaceTB/SmolLM2-135M --lr 2e-4 --output adapter
"""

import argparse
import functools

import torch
import torch.distributed as dist
import torch.nn.functional as F
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, ByT5Tokenizer, DataCollatorForSeq2Seq, LlamaConfig

import colossal_lite
from colossal_lite import Booster
from colossal_lite.accelerator import get_accelerator
from colossal_lite.cluster import DistCoordinator
from colossal_lite.plugins import FSDPQLoRAPlugin, TorchDDPPlugin, TorchFSDPPlugin

PLUGINS = {"ddp": TorchDDPPlugin, "fsdp": TorchFSDPPlugin, "fsdp-qlora": FSDPQLoRAPlugin}
BETA = 0.1
THINGS = ["salt", "tea", "bread", "jam", "milk", "rice", "soup", "cake", "water", "honey", "butter"]
# A prompt, the answer that is preferred, and the one that isn't.
PAIRS = [(f"Pass the {thing}.", f" Gladly, here is the {thing}.", f" No, get the {thing}.") for thing in THINGS]


def load(name: str | None):
    if name is not None:
        return AutoModelForCausalLM.from_pretrained(name, dtype="auto"), AutoTokenizer.from_pretrained(name)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 4}
    config = LlamaConfig(vocab_size=384, initializer_range=0.15, **sizes)
    return AutoModelForCausalLM.from_config(config), ByT5Tokenizer()


def collate(tokenizer, pairs: list[tuple[str, str, str]]):
    """Each preferred answer is followed by its rejected one, so that one forward serves both."""
    rows = []
    for texts in pairs:
        prompt, *answers = tokenizer(list(texts), add_special_tokens=False).input_ids
        rows += [{"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer} for answer in answers]
    return DataCollatorForSeq2Seq(tokenizer)(rows)


def log_likelihoods(model, batch) -> torch.Tensor:
    logits = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits
    return -F.cross_entropy(logits[:, :-1].transpose(1, 2), batch["labels"][:, 1:], reduction="none").sum(dim=1)


def pair_losses(model, batch) -> torch.Tensor:
    batch = batch.to(get_accelerator().get_current_device())
    with torch.no_grad(), model.disable_adapter():
        reference = log_likelihoods(model, batch)
    rewards = BETA * (log_likelihoods(model, batch) - reference)
    return -F.logsigmoid(rewards[0::2] - rewards[1::2])


@torch.no_grad()
def mean_loss(model, loader) -> float:
    total = torch.zeros((), device=get_accelerator().get_current_device())
    for batch in loader:
        total += pair_losses(model, batch).sum()
    dist.all_reduce(total)
    return total.item() / len(loader.dataset)


def main(argv: list[str] | None = None) -> tuple[float, float]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", help="a causal language model's name or folder; by default a tiny random one")
    parser.add_argument("--plugin", choices=PLUGINS, default="fsdp-qlora")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--lr", type=float, default=5e-3)
    parser.add_argument("--output", help="a folder for the adapter")
    args = parser.parse_args(argv)
    plugin = PLUGINS[args.plugin]()
    booster = Booster(plugin=plugin, mixed_precision="auto")

    model, tokenizer = load(args.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    to_batch = functools.partial(collate, tokenizer)
    loader = plugin.prepare_dataloader(PAIRS[:8], max(4 // plugin.world_size, 1), shuffle=True, collate_fn=to_batch)
    held_out = plugin.prepare_dataloader(PAIRS[8:], batch_size=1, evaluation=True, collate_fn=to_batch)
    lora = LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    # Evaluation mode turns dropout off, so that the adapter is the only difference from the reference.
    model = booster.enable_lora(model, lora_config=lora).eval()
    optimizer = torch.optim.AdamW((p for p in model.parameters() if p.requires_grad), lr=args.lr)
    model, optimizer, *_ = booster.boost(model, optimizer)

    before = mean_loss(model, held_out)
    for _ in range(args.epochs):
        for batch in loader:
            booster.backward(pair_losses(model, batch).mean(), optimizer)
            optimizer.clip_grad_by_norm(1.0)
            optimizer.step()
            optimizer.zero_grad()
    after = mean_loss(model, held_out)
    DistCoordinator().print_on_master(f"held-out DPO loss: {before:.3f} before, {after:.3f} after")

    if args.output:
        booster.save_lora_as_pretrained(model, args.output, use_safetensors=True)
    return before, after


if __name__ == "__main__":
    colossal_lite.launch_from_torch()
    main()
