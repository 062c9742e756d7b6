"""One architecture on two ranks, each with its own data, against one plain process with stock peft."""

import functools
import re
import traceback
import warnings
from contextlib import contextmanager, suppress
from unittest import mock

import peft
import torch
import torch.distributed as dist
import transformers
from safetensors import safe_open
from transformers.models.phimoe import modeling_phimoe

from colossal_lite import Booster
from colossal_lite.errors import CutRefusedError
from colossal_lite.interface import OptimizerWrapper
from colossal_lite.kernels import tiled_attention
from colossal_lite.plugins import FSDPQLoRAPlugin, PipelinePlugin, TorchFSDPPlugin
from colossal_lite.plugins.pipeline.trial import decodes_with_cache
from colossal_lite.steps.dealing import pack
from tests.experts.common import round_like
from tests.models import gradients
from tests.ranks import relative_error
from tests.steps.common import plain_loss
from tests.zoo.configs import tiny_model

BOUND = 1e-4
# By rank. Longer and shorter than the tiny models' windows of 8.
LENGTHS = ((14, 3, 10), (9, 17))


def samples_of(rank):
    ids = torch.randint(10, 250, (sum(LENGTHS[rank]),), generator=torch.Generator().manual_seed(rank))
    return [(part, part.index_fill(0, torch.tensor([0, 1]), -100)) for part in ids.split(LENGTHS[rank])]


def packed(samples):
    return pack([(ids.numpy(), labels.numpy()) for ids, labels in samples])


def padded(samples):
    def column(rows, padding):
        return torch.nn.utils.rnn.pad_sequence(list(rows), batch_first=True, padding_value=padding)

    ids, labels = zip(*samples, strict=True)
    mask = column(map(torch.ones_like, ids), 0)
    return {"input_ids": column(ids, 0), "labels": column(labels, -100), "attention_mask": mask, "use_cache": False}


def trained(model):
    return [weight for _, weight in sorted(model.named_parameters()) if weight.requires_grad]


def take_gradients(model):
    found = gradients(model)
    parts = [found.get(name, torch.zeros(p.shape)) for name, p in sorted(model.named_parameters()) if p.requires_grad]
    model.zero_grad()
    return torch.cat([part.flatten().float() for part in parts])


def mean_loss(model, batches):
    counts = [(batch["labels"] != -100).sum() for batch in batches]
    return sum(model(**batch).loss * count for batch, count in zip(batches, counts, strict=True)) / sum(counts)


def require_same_step(what, ours, own_batch, stock, batches_by_rank):
    losses = [mean_loss(stock, batches) for batches in batches_by_rank]
    (sum(losses) / len(losses)).backward()
    loss = ours(**own_batch).loss
    loss.backward()
    errors = relative_error(loss, losses[dist.get_rank()]), relative_error(take_gradients(ours), take_gradients(stock))
    require(all(error < BOUND for error in errors), f"{what}: the loss and the gradients are off by {errors}")


def require_same_whole_step(booster, ours, stock):
    items = [{"input_ids": ids, "labels": labels} for rank in range(2) for ids, labels in samples_of(rank)]
    stock.zero_grad()
    loss = booster.forward_backward(ours, items, OptimizerWrapper(torch.optim.SGD(trained(ours))))
    (expected := plain_loss(functools.partial(stock, use_cache=False), items)).backward()
    errors = relative_error(loss, expected), relative_error(take_gradients(ours), take_gradients(stock))
    require(all(error < BOUND for error in errors), f"whole step: the loss and the gradients are off by {errors}")


def require(holds, message):
    """On both ranks at once, so that neither waits for the other."""
    failed = torch.tensor(int(not holds))
    dist.all_reduce(failed)
    assert not failed, message


@torch.no_grad()
def logits_of(model):
    return model(input_ids=samples_of(dist.get_rank())[0][0][None], use_cache=False).logits


def tensor_names(folder):
    return {name for file in folder.glob("*.safetensors") for name in safe_open(file, "pt").keys()}  # noqa: SIM118


@contextmanager
def same_routing(choices):
    """Routers choose as in the run that filled `choices`. A tie that rounding tips would swamp other errors."""
    earlier, topk, sparsemixer = iter(list(choices)), torch.topk, modeling_phimoe.sparsemixer

    def choose(scores, k, dim=-1, **options):
        if (indices := next(earlier, None)) is None:
            choices.append(indices := topk(scores, k, dim, **options).indices)
        return torch.return_types.topk((scores.gather(dim, indices), indices))

    def mix(scores, **options):
        """Phi-MoE chooses by maxima and thresholds, so it gets that run's scores, and its own gradient."""
        if (values := next(earlier, None)) is None:
            choices.append(values := scores.detach())
        weights, indices = sparsemixer(values + (scores - scores.detach()), **options)
        return weights.to(scores.dtype), indices

    with (
        mock.patch.object(torch, "topk", choose),
        mock.patch.object(torch.Tensor, "topk", choose),
        mock.patch.object(modeling_phimoe, "sparsemixer", mix),
    ):
        yield


def require_experts_are_covered(model, quantized):
    """Every stack is quantized and has an adapter, and no router is quantized."""
    dense = [name for name, p in model.named_parameters() if p.ndim == 3 and is_of_experts(model, name)]
    require(not dense, f"QLoRA: {dense[:2]} stayed dense")
    stacks = [name for name in quantized if is_of_experts(model.get_base_model(), name)]
    wrappers = [m for m in model.modules() if isinstance(m, peft.tuners.lora.ParamWrapper) and m.num_experts > 1]
    require(len(wrappers) == len(stacks), f"QLoRA: {len(wrappers)} adapters for {len(stacks)} stacks")
    routers = [name for name in quantized if stacks and re.search(r"\.(router|gate|shared_expert_gate)\.", name)]
    require(not routers, f"QLoRA: {routers[:2]} were quantized")


def is_of_experts(model, name):
    holder = model.get_submodule(name.rpartition(".")[0])
    return "Experts" in type(getattr(holder, "get_base_layer", lambda: holder)()).__name__


class Architecture:
    def __init__(self, folder):
        self.folder, self.own = folder, samples_of(dist.get_rank())
        self.unused = set()
        self.padded = [[padded(samples_of(rank))] for rank in range(2)]

    def load(self, name="base", dtype=torch.float32):
        return transformers.AutoModelForCausalLM.from_pretrained(self.folder / name, dtype=dtype)

    def boost(self, plugin, adapter, **options):
        """Also writes the adapter, so that the stock side has only what a user would have."""
        booster = Booster(plugin=plugin, fused_loss=True, activation_checkpointing=adapter == "dense", **options)
        torch.manual_seed(0)
        config = peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM")
        if self.folder.name.startswith("inkling2"):
            config.exclude_modules = r".*sconv\.weight_proj"  # peft can't load its adapter: see docs/exports.md.
        model = booster.enable_lora(self.load(), lora_config=config)
        for name, weight in model.named_parameters():
            if weight.requires_grad and name not in self.unused:
                torch.nn.init.normal_(weight, std=0.1)
        model = booster.boost(model)[0].eval()
        booster.save_lora_as_pretrained(model, self.folder / adapter, use_safetensors=True)
        return booster, model

    def stock(self, base, adapter):
        return peft.PeftModel.from_pretrained(base, self.folder / adapter, is_trainable=True).eval()

    def parity_and_packing(self):
        (booster, model), stock = self.boost(TorchFSDPPlugin(), "dense"), self.stock(self.load(), "dense")
        # An adapter that the model bypasses, as Jamba does that of dt_proj, stays at zero in training.
        used = torch.autograd.grad(stock(**self.padded[0][0]).loss, trained(stock), allow_unused=True)
        names = sorted(name for name, weight in stock.named_parameters() if weight.requires_grad)
        self.unused = {name for name, gradient in zip(names, used, strict=True) if gradient is None}
        require_same_step("FSDP", model, padded(self.own), stock, self.padded)
        alone = [[packed([sample]) for sample in samples_of(rank)] for rank in range(2)]
        try:
            require_same_step("packing", model, packed(self.own), stock, alone)
            packing = "one row" if model.transform_report()["packed_rows"].applied else "padded"
        except ValueError as error:
            if "one sample at a time" not in str(error):
                raise
            packing = "refused"
        require_same_whole_step(booster, model, stock)
        paths = {"packed_attention": "attention", "lean_norms": "norms", "fused_loss": "loss"}
        applied = ", ".join(word for name, word in paths.items() if model.transform_report()[name].applied)
        return packing, applied, self.long_rows(), self.pipeline()

    def long_rows(self):
        """In tiles and with offload; and over both ranks, unless the model is refused."""
        options = {"tile_tokens": 4, "activation_offload": True}
        try:
            (booster, model), outcome = self.boost(TorchFSDPPlugin(context_size=2), "dense", **options), "split"
        except ValueError as error:
            if "can't be split" not in str(error):
                raise
            (booster, model), outcome = self.boost(TorchFSDPPlugin(), "dense", **options), "one rank"
        require_same_whole_step(booster, model, self.stock(self.load(), "dense"))
        return outcome

    def pipeline(self):
        try:
            booster, model = self.boost(PipelinePlugin(), "dense")
        except CutRefusedError:
            return "refused"
        require_same_whole_step(booster, model, stock := self.stock(self.load(), "dense"))
        has_cache, prompt = decodes_with_cache(model.get_base_model(), model._stage.cut), samples_of(0)[2][0]
        options = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False, "use_cache": has_cache}
        try:
            expected = stock.generate(input_ids=prompt[None], **options)[:, len(prompt) :].tolist()
        except Exception:
            # Some tiny models' caches have the wrong depth.
            expected = stock.generate(input_ids=prompt[None], **(options := options | {"use_cache": False}))
            expected = expected[:, len(prompt) :].tolist()
        try:
            require(booster.generate(model, [prompt], **options) == expected, "pipeline: other tokens were generated")
        except RuntimeError as error:
            if "share more in generation" not in str(error):
                raise
            return "no generation"
        return "yes" if has_cache else "no cache"

    def bf16(self):
        """Some fast paths run only in 16 bits. With them, the gradients must be about as near to fp32's as without."""
        batch, results, choices = packed(self.own[:1]), [], []
        for dtype, fast_paths in ((torch.float32, False), (torch.bfloat16, False), (torch.bfloat16, True)):
            model = self.stock(self.load(dtype=dtype), "dense")
            with mock.patch.object(tiled_attention, "is_faster_here", return_value=True):
                precision = "bf16" if dtype == torch.bfloat16 else None
                model = Booster(mixed_precision=precision, fast_paths=fast_paths).boost(model)[0]
            with same_routing(choices):
                model(**batch).loss.backward()
            results.append(take_gradients(model))
        stock, ours = (relative_error(rounded, results[0]) for rounded in results[1:])
        require(ours < 3 * stock + 0.02, f"bf16: the gradients are off by {ours}, and by {stock} with no fast path")

    def qlora_and_merge(self):
        (booster, model), base = self.boost(FSDPQLoRAPlugin(), "quantized"), self.load()
        names = round_like(model, base)
        require(names, "QLoRA: nothing was quantized")
        require_experts_are_covered(model, names)
        require_same_step("QLoRA", model, padded(self.own), self.stock(base, "quantized"), self.padded)

        booster.save_merged_as_pretrained(model, self.folder / "merged")
        error = relative_error(logits_of(self.load("merged")), logits_of(model))
        require(error < BOUND, f"merge: the logits are off by {error}")
        differing = tensor_names(self.folder / "merged") ^ tensor_names(self.folder / "base")
        require(not differing, f"merge: only one of base and merged has {sorted(differing)[:4]}")


def save_if_it_runs_in_stock(model_type, folder):
    runs = torch.tensor(0)
    if dist.get_rank() == 0:
        with suppress(Exception):
            tiny_model(model_type).save_pretrained(folder)
            model = transformers.AutoModelForCausalLM.from_pretrained(folder)
            runs += model(**padded(samples_of(0))).loss.isfinite()
    dist.all_reduce(runs)
    return bool(runs)


def check(model_types, folder):
    """For each, its cells of the table in docs/models.md; the traceback of a failure; or None if it can't be tried."""
    warnings.simplefilter("ignore")
    warnings.filterwarnings("error", "peft won't find")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    rows = dict.fromkeys(model_types)
    for model_type in (name for name in model_types if save_if_it_runs_in_stock(name, folder / name / "base")):
        try:
            architecture = Architecture(folder / model_type)
            rows[model_type] = architecture.parity_and_packing()
            architecture.bf16()
            architecture.qlora_and_merge()
        except Exception:
            rows[model_type] = traceback.format_exc()
    return rows
