"""Trains all of a tiny Llama to count, under TorchFSDPPlugin. With --checkpoints, a second run resumes the first.

python examples/fsdp.py
torchrun --nproc_per_node 2 examples/fsdp.py --checkpoints counting
"""

import argparse

import torch
from transformers import LlamaConfig, LlamaForCausalLM, get_constant_schedule_with_warmup

import colossal_lite
from colossal_lite import Booster
from colossal_lite.accelerator import get_accelerator
from colossal_lite.cluster import DistCoordinator
from colossal_lite.plugins import TorchFSDPPlugin

NUMBERS = 48


def main(argv: list[str] | None = None) -> tuple[list[float], list[int]]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--checkpoints", help="a folder to save to every 10 steps, and to resume from")
    args = parser.parse_args(argv)
    coordinator, device = DistCoordinator(), get_accelerator().get_current_device()
    plugin = TorchFSDPPlugin()
    booster = Booster(plugin=plugin, mixed_precision="auto", activation_checkpointing=True, fused_loss=True)

    sequences = [(start + torch.arange(8)) % NUMBERS for start in range(NUMBERS)]
    loader = plugin.prepare_dataloader(sequences, batch_size=max(12 // plugin.world_size, 1), shuffle=True)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=NUMBERS, eos_token_id=None, **sizes))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    scheduler = get_constant_schedule_with_warmup(optimizer, num_warmup_steps=3)
    model, optimizer, _, loader, scheduler = booster.boost(model, optimizer, None, loader, scheduler)

    resumed = args.checkpoints and booster.load_checkpoint(args.checkpoints, model, optimizer, scheduler, loader)
    step, losses = resumed.step if resumed else 0, []
    while step < args.steps:
        for ids in loader:
            loss = model(input_ids=ids.to(device), labels=ids.to(device)).loss
            booster.backward(loss, optimizer)
            optimizer.clip_grad_by_norm(1.0)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            step += 1
            losses.append(loss.item())
            if step % 10 == 0:
                coordinator.print_on_master(f"step {step}: loss {losses[-1]:.3f}")
                if args.checkpoints:
                    booster.save_checkpoint(args.checkpoints, step, model, optimizer, scheduler, loader, keep_last=2)
            if step == args.steps:
                break

    # Every rank calls generate(), because each holds a part of the weights.
    counted = model.eval().generate(torch.tensor([[20]], device=device), max_new_tokens=5)[0].tolist()
    coordinator.print_on_master(f"counting from 20: {counted}")
    return losses, counted


if __name__ == "__main__":
    colossal_lite.launch_from_torch()
    main()
