"""Direct preference optimization with one copy of the model: with its adapter off, the policy is the reference.

python examples/dpo.py
torchrun --nproc_per_node 2 examples/dpo.py --model HuggingFaceTB/SmolLM2-135M --lr 2e-4 --output adapter
"""

import argparse

import torch
import torch.nn.functional as F
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, ByT5Tokenizer, LlamaConfig

import colossal_lite
from colossal_lite.cluster import DistCoordinator
from colossal_lite.data import StepLoader, load_samples
from colossal_lite.plugins import FSDPQLoRAPlugin, TorchDDPPlugin, TorchFSDPPlugin

PLUGINS = {"ddp": TorchDDPPlugin, "fsdp": TorchFSDPPlugin, "fsdp-qlora": FSDPQLoRAPlugin}
BETA, BATCH_SIZE = 0.1, 4


def load(name: str | None):
    if name is not None:
        return AutoModelForCausalLM.from_pretrained(name, dtype="auto"), AutoTokenizer.from_pretrained(name)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 4}
    config = LlamaConfig(vocab_size=384, initializer_range=0.15, **sizes)
    return AutoModelForCausalLM.from_config(config), ByT5Tokenizer()


def margin(pair: list[dict], log_probs: list[torch.Tensor]) -> torch.Tensor:
    chosen, rejected = (scores.sum() - side["reference"] for side, scores in zip(pair, log_probs, strict=True))
    return BETA * (chosen - rejected)


def pair_loss(pair: list[dict], log_probs: list[torch.Tensor]) -> torch.Tensor:
    return -F.logsigmoid(margin(pair, log_probs)) / BATCH_SIZE


def main(argv: list[str] | None = None) -> list[float]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", help="a causal language model's name or folder; by default a tiny random one")
    parser.add_argument("--data", default=__file__.replace("dpo.py", "manners.jsonl"), help="4 pairs are held out")
    parser.add_argument("--plugin", choices=PLUGINS, default="fsdp-qlora")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--lr", type=float, default=5e-3)
    parser.add_argument("--output", help="a folder for the adapter")
    args = parser.parse_args(argv)
    booster = colossal_lite.Booster(plugin=PLUGINS[args.plugin](), mixed_precision="auto")
    model, tokenizer = load(args.model)
    lora = LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    # With dropout off, the adapter is the only difference from the reference.
    model = booster.enable_lora(model, lora_config=lora).eval()
    optimizer = torch.optim.AdamW((p for p in model.parameters() if p.requires_grad), lr=args.lr)
    model, optimizer, *_ = booster.boost(model, optimizer)

    pairs = list(load_samples(args.data, tokenizer, pairs=True))
    with model.disable_adapter():
        for pair, log_probs in zip(pairs, booster.log_probs(model, pairs), strict=True):
            pair[0]["reference"], pair[1]["reference"] = (scores.sum() for scores in log_probs)
    held_out, loader, margins = pairs[:4], StepLoader(pairs[4:], BATCH_SIZE, shuffle=True, drop_last=True), []
    for epoch in range(args.epochs):
        for step in loader:
            booster.forward_backward(model, step, optimizer, pair_loss)
            optimizer.clip_grad_by_norm(1.0)
            optimizer.step()
            optimizer.zero_grad()
        margins.append(sum(map(margin, held_out, booster.log_probs(model, held_out))).item() / len(held_out))
        DistCoordinator().print_on_master(f"epoch {epoch}: held-out reward margin {margins[-1]:.2f}")
    if args.output:
        booster.save_lora_as_pretrained(model, args.output, use_safetensors=True)
    return margins


if __name__ == "__main__":
    colossal_lite.launch_from_torch()
    main()
