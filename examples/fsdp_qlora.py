"""Teaches a 4-bit, sharded language model the days of the week through LoRA, under FSDPQLoRAPlugin.

python examples/fsdp_qlora.py
torchrun --nproc_per_node 2 examples/fsdp_qlora.py --model HuggingFaceTB/SmolLM2-135M --lr 1e-3 --output adapter
"""

import argparse

import torch
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, ByT5Tokenizer, DataCollatorForSeq2Seq, LlamaConfig

import colossal_lite
from colossal_lite import Booster
from colossal_lite.accelerator import get_accelerator
from colossal_lite.cluster import DistCoordinator
from colossal_lite.plugins import FSDPQLoRAPlugin

DAYS = ["Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"]
ANSWERS = {f"After {day}:": f" {DAYS[(number + 1) % 7]}" for number, day in enumerate(DAYS)}


def load(name: str | None):
    if name is not None:
        # dtype="auto" maps the files, so each rank reads only the rows that it quantizes.
        return AutoModelForCausalLM.from_pretrained(name, dtype="auto"), AutoTokenizer.from_pretrained(name)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 4}
    config = LlamaConfig(vocab_size=384, initializer_range=0.15, **sizes)
    return AutoModelForCausalLM.from_config(config), ByT5Tokenizer()


def encode(tokenizer, question: str, answer: str) -> dict[str, list[int]]:
    prompt, reply = tokenizer([question, answer], add_special_tokens=False).input_ids
    reply = [*reply, tokenizer.eos_token_id]
    return {"input_ids": prompt + reply, "labels": [-100] * len(prompt) + reply}


def main(argv: list[str] | None = None) -> dict[str, str]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", help="a causal language model's name or folder; by default a tiny random one")
    parser.add_argument("--epochs", type=int, default=50)
    parser.add_argument("--lr", type=float, default=1e-2)
    parser.add_argument("--output", help="a folder for the adapter")
    args = parser.parse_args(argv)
    coordinator, device = DistCoordinator(), get_accelerator().get_current_device()
    plugin = FSDPQLoRAPlugin()
    booster = Booster(plugin=plugin, mixed_precision="auto", fused_loss=True)

    model, tokenizer = load(args.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    samples = [encode(tokenizer, question, answer) for question, answer in ANSWERS.items()]
    loader = plugin.prepare_dataloader(samples, 8, shuffle=True, collate_fn=DataCollatorForSeq2Seq(tokenizer))
    lora = LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    model = booster.enable_lora(model, lora_config=lora)
    optimizer = torch.optim.AdamW((p for p in model.parameters() if p.requires_grad), lr=args.lr)
    model, optimizer, *_ = booster.boost(model, optimizer)

    model.train()
    for epoch in range(args.epochs):
        for batch in loader:
            loss = model(**batch.to(device)).loss
            booster.backward(loss, optimizer)
            optimizer.clip_grad_by_norm(1.0)
            optimizer.step()
            optimizer.zero_grad()
        if epoch % 10 == 0:
            coordinator.print_on_master(f"epoch {epoch}: loss {loss.item():.3f}")
    if args.output:
        booster.save_lora_as_pretrained(model, args.output, use_safetensors=True)

    model.eval()
    answers, special = {}, {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
    for question in ANSWERS:
        prompt = tokenizer(question, add_special_tokens=False, return_tensors="pt").to(device)
        ids = model.generate(**prompt, max_new_tokens=6, do_sample=False, **special)
        answers[question] = tokenizer.decode(ids[0, prompt.input_ids.shape[1] :], skip_special_tokens=True)
        coordinator.print_on_master(question + answers[question])
    return answers


if __name__ == "__main__":
    colossal_lite.launch_from_torch()
    main()
