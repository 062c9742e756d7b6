"""A 70B-shaped Llama through the real `enable_lora` and `boost`, as one rank of many that torch's fake group imitates.

Run it as `python -m tests.planning.simulate_70b`. The base's shards are allocated but never written, so they take
address space and no memory. The adapter and its optimizer are real, and take up to 3 GB.
"""

import torch
import torch.distributed as dist
import transformers
from torch.testing._internal.distributed.fake_pg import FakeStore

from colossal_lite.distributed import shards
from colossal_lite.finetune import assembly
from colossal_lite.finetune.settings import Settings
from colossal_lite.planning.estimate import estimate
from colossal_lite.planning.skeleton import meta_model
from colossal_lite.planning.trace import trace_micro_batch
from tests.ranks import run_unlaunched

SETTINGS = Settings("70b", "data", "output", precision="bf16", memory="lean").completed()


def llama_70b(layers=80):
    return transformers.LlamaConfig(
        hidden_size=8192,
        intermediate_size=28672,
        num_hidden_layers=layers,
        num_attention_heads=64,
        num_key_value_heads=8,
        vocab_size=128256,
        max_position_embeddings=8192,
        dtype="bfloat16",
    )


def held_by_first_rank(config, ranks):
    """Bytes of storage after `boost` and one step of the optimizer."""
    dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
    model = meta_model(config)
    booster = assembly.make_booster(SETTINGS)
    model = assembly.add_adapter(SETTINGS, booster.enable_lora, model)
    model, optimizer, *_ = booster.boost(model, assembly.make_optimizer(SETTINGS, model))
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None
    optimizer.step()
    state = [value for entries in optimizer.state.values() for value in entries.values()]
    parts = {"weights": [*model.parameters(), *model.buffers()], "optimizer": state}
    return {name: sum(shards.local(t).untyped_storage().nbytes() for t in tensors) for name, tensors in parts.items()}


def compare(config, rank_counts):
    """For each count of ranks, the estimate and what the simulated rank holds."""
    trace = trace_micro_batch(config, SETTINGS, [2048], "cuda")
    return {
        ranks: (estimate(trace, SETTINGS, ranks, 1), run_unlaunched(1, held_by_first_rank, config, ranks)[0])
        for ranks in rank_counts
    }


def main():
    print("| Ranks | Weights, GiB | `plan` | Optimizer, GiB | `plan` | Both, times the ranks | `plan`'s peak |")
    print("|---" * 7 + "|")
    for ranks, (planned, held) in compare(llama_70b(), (2, 8, 64)).items():
        sizes = (held["weights"], planned.weights, held["optimizer"], planned.optimizer)
        print(f"| {ranks} |", *(f"{size / 2**30:.3f} |" for size in sizes), end=" ")
        print(f"{sum(held.values()) * ranks / 2**30:.1f} | {planned.peak / 2**30:.1f} |")


if __name__ == "__main__":
    main()
