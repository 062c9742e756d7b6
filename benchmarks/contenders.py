"""One rank of one contender in throughput.py. All train the same adapter on the same samples, in the same order."""

import json
import os
import sys
import time
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from peft import LoraConfig, get_peft_model
from ranks import report
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils.rnn import pad_sequence

import colossal_lite
from colossal_lite._compat import shardable_dtype
from colossal_lite.accelerator import get_accelerator, native_dtypes
from colossal_lite.data.steps import step_samples
from colossal_lite.finetune import host_memory, launcher
from colossal_lite.finetune.preparation import prepare
from colossal_lite.finetune.settings import Settings

RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
DTYPE = native_dtypes()[0]


def samples_by_step(job):
    for step in range(job.steps):
        indices = step_samples(step, len(job.train), job.settings.batch_size, job.settings.seed)
        yield [tuple(map(torch.from_numpy, job.train[index])) for index in indices]


def stock_model(settings):
    nf4 = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=DTYPE,
        # Where FSDP shards only floats, the codes have to pass for those.
        bnb_4bit_quant_storage=torch.uint8 if shardable_dtype(torch.uint8) == torch.uint8 else DTYPE,
    )
    device = get_accelerator().get_current_device()
    model = transformers.AutoModelForCausalLM.from_pretrained(
        settings.model, dtype=DTYPE, quantization_config=nf4, device_map={"": device}
    )
    torch.manual_seed(settings.seed)
    config = LoraConfig(
        r=settings.lora_rank, lora_alpha=settings.lora_alpha, target_modules="all-linear", task_type="CAUSAL_LM"
    )
    return get_peft_model(model, config).train()


def padded(samples):
    ids, labels = zip(*samples, strict=True)
    return {
        "input_ids": pad_sequence(ids, batch_first=True),
        "labels": pad_sequence(labels, batch_first=True, padding_value=-100),
        "attention_mask": pad_sequence([torch.ones_like(row) for row in ids], batch_first=True),
    }


def packed(samples):
    ids, labels = zip(*samples, strict=True)
    positions = torch.cat([torch.arange(len(row)) for row in ids])
    return {"input_ids": torch.cat(ids)[None], "labels": torch.cat(labels)[None], "position_ids": positions[None]}


def own_loop(job, model, collate, lean=False):
    device = get_accelerator().get_current_device()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, job.settings.lr, weight_decay=0, fused=True)
    scaler = torch.amp.GradScaler(device.type, enabled=torch.float16 == DTYPE)
    trim = host_memory.return_freed_memory if lean and device.type == "cpu" else lambda: None
    steps = []
    for samples in samples_by_step(job):
        started = time.perf_counter()
        trim()
        inputs = {name: values.to(device) for name, values in collate(samples[RANK::RANKS]).items()}
        count = sum((labels != -100).sum().item() for _, labels in samples)
        with torch.autocast(device.type, DTYPE) if DTYPE.itemsize == 2 else nullcontext():
            loss = model(**inputs, use_cache=False, num_items_in_batch=count / RANKS).loss
        trim()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        dist.all_reduce(loss := loss.detach())
        steps.append({"loss": loss.item() / RANKS, "seconds": time.perf_counter() - started, "ended": time.time()})
    return steps


def stock(job, checkpointing=False):
    model = stock_model(job.settings)
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    mesh = init_device_mesh(get_accelerator().name, (RANKS,))
    for module in [*(m for m in model.modules() if type(m).__name__ in model._no_split_modules), model]:
        fully_shard(module, mesh=mesh)
    return own_loop(job, model, padded, lean=checkpointing)


def accelerate_peft(job):
    from accelerate import Accelerator

    model = Accelerator(cpu=get_accelerator().name == "cpu").prepare(stock_model(job.settings))
    if RANKS > 1 and not isinstance(model, DistributedDataParallel):
        raise RuntimeError("accelerate didn't wrap the model for several ranks.")
    return own_loop(job, model, packed)


def trl(job, padding_free):
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    rows = [{"input_ids": ids, "labels": labels} for samples in samples_by_step(job) for ids, labels in samples]
    steps = []

    class Clock(transformers.TrainerCallback):
        def on_step_begin(self, *_, **__):
            self.started = time.perf_counter()

        def on_log(self, *_, logs, **__):
            if "loss" in logs:
                steps.append(
                    {"loss": logs["loss"], "seconds": time.perf_counter() - self.started, "ended": time.time()}
                )

    config = SFTConfig(
        job.settings.output,
        max_steps=job.steps,
        per_device_train_batch_size=job.settings.batch_size // RANKS,
        train_sampling_strategy="sequential",
        learning_rate=job.settings.lr,
        lr_scheduler_type="constant",
        padding_free=padding_free,
        max_length=None,
        gradient_checkpointing=False,
        bf16=torch.bfloat16 == DTYPE,
        fp16=torch.float16 == DTYPE,
        use_cpu=get_accelerator().name == "cpu",
        ddp_find_unused_parameters=False,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
        dataset_kwargs={"skip_prepare_dataset": True},
    )
    dataset = Dataset.from_list(rows)
    SFTTrainer(
        stock_model(job.settings), config, train_dataset=dataset, processing_class=job.tokenizer, callbacks=[Clock()]
    ).train()
    return steps


def limit(job):
    """Each matrix product that a step needs, once, on an even share of its tokens: no recomputation, nothing else."""
    config = transformers.AutoConfig.from_pretrained(job.settings.model)
    with torch.device("meta"):
        layers = [
            m for m in transformers.AutoModelForCausalLM.from_config(config).modules() if isinstance(m, torch.nn.Linear)
        ]
    *body, head = [(layer.in_features, layer.out_features) for layer in layers]
    accelerator, rank, heads = get_accelerator(), job.settings.lora_rank, config.num_attention_heads
    width, steps = getattr(config, "head_dim", None) or config.hidden_size // heads, []

    def products(samples):
        """(batch, rows, inner, columns) of each one."""
        tokens = sum(len(ids) for ids, _ in samples) // RANKS
        labels = sum((labels != -100).sum().item() for _, labels in samples) // RANKS
        yield from ((1, labels, *head), (1, labels, *head[::-1]))
        for shape in body:
            yield from ((1, tokens, *shape), (1, tokens, *shape[::-1]))
            for size in shape:
                yield from ((1, tokens, size, rank), (1, tokens, rank, size), (1, rank, tokens, size))
        for length in (len(ids) for ids, _ in samples):
            # Six products a layer, of which a causal mask needs half.
            share = max(length // (2 * RANKS), 1)
            yield from [(heads, share, width, length)] * 2 * config.num_hidden_layers
            yield from [(heads, share, length, width)] * 4 * config.num_hidden_layers

    for samples in samples_by_step(job):
        options, shapes = {"dtype": DTYPE, "device": accelerator.get_current_device()}, list(products(samples))
        operands = {s: (torch.randn(s[:3], **options), torch.randn(s[0], *s[2:], **options)) for s in set(shapes)}
        for left, right in operands.values():
            left.squeeze(0) @ right.squeeze(0)
        accelerator.synchronize()
        dist.barrier()
        started = time.perf_counter()
        for left, right in map(operands.get, shapes):
            left.squeeze(0) @ right.squeeze(0)
        accelerator.synchronize()
        dist.barrier()
        steps.append({"loss": None, "seconds": time.perf_counter() - started, "ended": time.time()})
    return steps


def finetune(settings):
    if status := launcher.run(settings):
        sys.exit(status)
    metrics = Path(settings.output, "metrics.jsonl")
    steps = [json.loads(line) for line in metrics.read_text().splitlines()]
    first_ended = metrics.stat().st_mtime - sum(step["seconds"] for step in steps[1:])
    return [step | {"ended": first_ended} for step in steps]


OURS = {"finetune": {}, "finetune --memory lean": {"memory": "lean"}, "finetune --compile": {"compile": True}}
OTHERS = {
    "stock": stock,
    "stock, gradient checkpointing": lambda job: stock(job, checkpointing=True),
    "TRL, no padding": lambda job: trl(job, padding_free=True),
    "TRL, padded": lambda job: trl(job, padding_free=False),
    "accelerate + peft, no padding": accelerate_peft,
    "matrix products alone": limit,
}

if __name__ == "__main__":
    name, options = sys.argv[1], json.loads(sys.argv[2])
    settings = Settings(**options | OURS.get(name, {}), schedule="constant", warmup_steps=0).completed()
    if name in OURS:
        steps = finetune(settings)
    else:
        colossal_lite.launch_from_torch(verbose=False)
        job = prepare(settings, RANKS)
        host_memory.bound_kernel_caches(job, RANKS)
        steps = OTHERS[name](job)
        for step, samples in zip(steps, samples_by_step(job), strict=True):
            step["tokens"] = sum(len(ids) for ids, _ in samples)
    report(steps=steps, gpu_peak=torch.cuda.max_memory_allocated() if torch.cuda.is_available() else None)
