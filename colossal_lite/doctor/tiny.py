"""A tiny language model, and the same few steps on it through Booster and in plain torch on the CPU."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from .. import Booster
from .._compat import tree_map_only
from ..accelerator import get_accelerator
from ..distributed import shards
from ..distributed.stages import Absent, stage_peers
from ..steps.dealing import pack
from .outcomes import relative_error

MakeOptimizer = Callable[[list[nn.Parameter]], Optimizer]

STEPS = range(3)
_VOCABULARY, _TOKENS_A_RANK = 251, 48
# Low enough to clip at every step.
_MAX_NORM = 0.1


def llama(seed: int = 0, layers: int = 2) -> Any:
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(seed)
    sizes = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=_VOCABULARY, num_hidden_layers=layers, **sizes))
    # Values that every 16-bit dtype holds, so that a cast of the base changes nothing.
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16().half().float()
    return model


def with_lora(model: nn.Module, booster: Booster | None = None) -> Any:
    from peft import LoraConfig, get_peft_model

    # A new adapter's B is zero, which would hide a wrong gradient of A.
    config = LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM", init_lora_weights=False)
    torch.manual_seed(1)
    return get_peft_model(model, config) if booster is None else booster.enable_lora(model, lora_config=config)


def sgd(parameters: list[nn.Parameter]) -> Optimizer:
    return torch.optim.SGD(parameters, lr=0.3, momentum=0.9)


def trainable(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def flat_weights(model: nn.Module) -> Tensor:
    weights = enumerate(trainable(model))
    own = {at: shards.whole(weight).cpu().float().flatten() for at, weight in weights if not isinstance(weight, Absent)}
    everyones = {at: values for stage in stage_peers(model.parameters()).gather(own) for at, values in stage.items()}
    return torch.cat([everyones[at] for at in sorted(everyones)])


def samples_of(rank: int, step: int, packed: bool) -> list[Tensor]:
    """Each rank has its own, and as many labels as the others."""
    generator = torch.Generator().manual_seed(rank * len(STEPS) + step)
    ids, first = torch.randint(_VOCABULARY, (_TOKENS_A_RANK,), generator=generator), 5 + rank % 16
    return list(ids.split([first, _TOKENS_A_RANK - first])) if packed else [ids]


def own_batch(step: int, packed: bool) -> dict[str, Any]:
    samples = samples_of(dist.get_rank(), step, packed)
    row = pack([(ids.numpy(), torch.cat([torch.tensor([-100]), ids[1:]]).numpy()) for ids in samples])
    return tree_map_only(Tensor, lambda values: values.to(get_accelerator().get_current_device()), row)


class Trained(NamedTuple):
    movement: Tensor
    # Of each step's gradient. Clipping would hide a wrong scale from the movement.
    norms: Tensor

    def error_against(self, expected: "Trained") -> float:
        # Not Python's max(), which can lose a NaN.
        return torch.tensor(list(map(relative_error, self, expected))).max().item()


class Run:
    """A boosted model and its optimizer."""

    def __init__(self, booster: Booster, model: nn.Module, make_optimizer: MakeOptimizer = sgd) -> None:
        self.booster = booster
        self.model, self.optimizer, *_ = booster.boost(model, make_optimizer(trainable(model)))

    def train(self, steps: Iterable[int] = STEPS, packed: bool = False) -> Trained:
        start, norms = flat_weights(self.model), []
        for step in steps:
            # The loss scale starts high, and skips steps until it has come down.
            while not (norm := self._step(step, packed)).isfinite() and self.booster.precision == "fp16":
                pass
            norms.append(norm.cpu())
        return Trained(flat_weights(self.model) - start, torch.stack(norms))

    def _backward(self, step: int, packed: bool) -> None:
        self.booster.backward(self.model(**own_batch(step, packed)).loss, self.optimizer)

    def _step(self, step: int, packed: bool) -> Tensor:
        self._backward(step, packed)
        norm = self.optimizer.clip_grad_by_norm(_MAX_NORM)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return norm


class WholeStepRun(Run):
    def _backward(self, step: int, packed: bool) -> None:
        samples = (ids for rank in range(dist.get_world_size()) for ids in samples_of(rank, step, packed))
        self.booster.forward_backward(
            self.model, [{"input_ids": ids, "labels": ids} for ids in samples], self.optimizer
        )


def train_plainly(model: nn.Module, make_optimizer: MakeOptimizer = sgd, packed: bool = False) -> Trained:
    """What `Run.train` should give: every rank's samples, one at a time, with none of this library's code."""
    start, optimizer, norms = flat_weights(model), make_optimizer(trainable(model)), []
    for step in STEPS:
        samples = [ids[None] for rank in range(dist.get_world_size()) for ids in samples_of(rank, step, packed)]
        labels = sum(ids.numel() - 1 for ids in samples)
        for ids in samples:
            model(input_ids=ids, labels=ids, num_items_in_batch=labels).loss.backward()
        norms.append(nn.utils.clip_grad_norm_(trainable(model), _MAX_NORM))
        optimizer.step()
        optimizer.zero_grad()
    return Trained(flat_weights(model) - start, torch.stack(norms))
