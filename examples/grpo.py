"""GRPO (Shao et al., 2024) on small sums: sample a group of answers to each, check them, and favour the better ones.

python examples/grpo.py
torchrun --nproc_per_node 2 examples/grpo.py --model HuggingFaceTB/SmolLM2-135M --lr 2e-4 --steps 10
"""

import argparse

import torch
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, ByT5Tokenizer, LlamaConfig

import colossal_lite
from colossal_lite.cluster import DistCoordinator
from colossal_lite.plugins import FSDPQLoRAPlugin

GROUP, KL_WEIGHT = 16, 0.02
TASKS = [(f"{a}+{b}=", str(a + b)) for a in (1, 5) for b in (1, 2, 3) for _ in range(GROUP)]


def load(name: str | None):
    if name is not None:
        return AutoModelForCausalLM.from_pretrained(name, dtype="auto"), AutoTokenizer.from_pretrained(name)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 4}
    config = LlamaConfig(vocab_size=72, initializer_range=0.15, **sizes)
    return AutoModelForCausalLM.from_config(config), ByT5Tokenizer()


def reward(answer: str, right: str) -> float:
    return 1.0 if answer.strip().startswith(right) else 0.0


def answer_loss(item: dict, log_probs: torch.Tensor) -> torch.Tensor:
    # Each answer is trained on once, by the policy that drew it, so the probability ratio needs no clipping.
    ratio, drift = (log_probs - log_probs.detach()).exp(), item["reference"] - log_probs
    return (KL_WEIGHT * (drift.exp() - drift - 1) - item["advantage"] * ratio).mean() / len(TASKS)


def main(argv: list[str] | None = None) -> list[float]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", help="a causal language model's name or folder; by default a tiny random one")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--lr", type=float, default=5e-3)
    args = parser.parse_args(argv)
    booster = colossal_lite.Booster(plugin=FSDPQLoRAPlugin(), mixed_precision="auto")
    model, tokenizer = load(args.model)
    lora = LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    model = booster.enable_lora(model, lora_config=lora).eval()
    optimizer = torch.optim.AdamW((p for p in model.parameters() if p.requires_grad), lr=args.lr)
    model, optimizer, *_ = booster.boost(model, optimizer)

    prompts, means = tokenizer([question for question, _ in TASKS], add_special_tokens=False).input_ids, []
    for step in range(args.steps):
        answers = booster.generate(model, prompts, seed=step, do_sample=True, top_k=0, max_new_tokens=2)
        texts = tokenizer.batch_decode(answers, skip_special_tokens=True)
        rewards = torch.tensor([reward(text, task[1]) for text, task in zip(texts, TASKS, strict=True)]).view(-1, GROUP)
        advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
        items = [
            {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer, "advantage": advantage}
            for prompt, answer, advantage in zip(prompts, answers, advantages.flatten().tolist(), strict=True)
        ]
        with model.disable_adapter():
            for item, log_probs in zip(items, booster.log_probs(model, items), strict=True):
                item["reference"] = log_probs
        booster.forward_backward(model, items, optimizer, answer_loss)
        optimizer.clip_grad_by_norm(1.0)
        optimizer.step()
        optimizer.zero_grad()
        means.append(rewards.mean().item())
        DistCoordinator().print_on_master(f"step {step}: mean reward {means[-1]:.2f}")
    return means


if __name__ == "__main__":
    colossal_lite.launch_from_torch()
    main()
