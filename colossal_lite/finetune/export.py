"""What a finished run leaves behind: the adapter or model with its tokenizer and card, and the summary."""

import json
from pathlib import Path
from typing import Any

from torch import nn

from .. import Booster
from ..accelerator import get_accelerator
from ..disk import replace_file, staging
from ..distributed.peers import Peers
from .failures import as_user_errors
from .output import Output
from .preparation import Job
from .reports import say

_BASES = {
    4: ("quantized to NF4", 'load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True'),
    8: ("quantized to int8", "load_in_8bit=True"),
    16: ("that was not quantized", None),
}


def export(job: Job, output: Output, booster: Booster, model: nn.Module) -> None:
    folders = [output.folder / ("model" if job.settings.full else "adapter")]
    if job.settings.full:
        booster.save_model(model, folders[0], shard=True, use_safetensors=True)
    else:
        booster.save_lora_as_pretrained(model, folders[0], use_safetensors=True)
    if job.settings.merge:
        folders.append(output.folder / "merged")
        booster.save_merged_as_pretrained(model, folders[1])

    def add_tokenizer_and_card() -> None:
        for folder in folders:
            with staging(folder, "tokenizer") as stage:
                job.tokenizer.save_pretrained(stage.path)
                stage.commit()
        if not job.settings.full and not (folders[0] / "README.md").exists():
            replace_file(folders[0] / "README.md", _model_card(job).encode())

    with as_user_errors():
        Peers.world().on_rank_zero(add_tokenizer_and_card)
    say(f"Wrote {' and '.join(map(str, folders))}.")


def summarize(job: Job, output: Output, totals: dict[str, Any], records: list[Any], precision: str | None) -> None:
    peers = Peers.world()
    peak = max(peers.gather(get_accelerator().max_memory_allocated()))
    summary = {
        "steps": job.steps,
        "ranks": peers.size,
        "device": get_accelerator().name,
        "precision": precision,
        "final_loss": records[-1]["loss"] if records else None,
        **{name: value for name, value in totals.items() if job.settings.fp8 or not name.startswith("fp8")},
        "tokens_per_second": totals["tokens"] / totals["seconds"],
        "peak_memory_bytes": peak,
        "data": job.train.counts,
        "eval_data": job.held_out and job.held_out.counts,
        "settings": vars(job.settings),
    }
    with as_user_errors():
        peers.on_rank_zero(output.write_json, "summary.json", summary)
    if totals["eval_loss_before"] is not None and totals["eval_loss"] is not None:
        say(f"Held-out loss: {totals['eval_loss_before']:.4f} before, {totals['eval_loss']:.4f} after.")
    elif totals["eval_loss"] is not None:
        say(f"Held-out loss: {totals['eval_loss']:.4f}.")
    if job.settings.fp8:
        sent, saved = totals["fp8_bytes_sent"] / 1e6, totals["fp8_bytes_saved"] / 1e6
        say(f"FP8: rank 0 sent {sent:,.1f} MB and saved {saved:,.1f} MB.")
    say(f"{summary['tokens_per_second']:,.0f} tokens/s; peak memory {peak / 1e9:.2f} GB a rank.")


def _model_card(job: Job) -> str:
    settings = job.settings
    base, quantization = _BASES[settings.bits or 16]
    # Quoted as JSON, which is valid in YAML and in Python, so that no name can be read as markup.
    name = json.dumps(settings.model).replace("`", "\\u0060")
    base_model = "" if Path(settings.model).is_dir() else f"base_model: {name}\n"
    arguments = name + (f", quantization_config=BitsAndBytesConfig({quantization})" if quantization else "")
    return f"""---
library_name: peft
{base_model}tags: [lora, colossal-lite]
---

# A LoRA adapter

Trained with colossal_lite for {job.steps} steps of {settings.batch_size} samples, from a set of {len(job.train)}. \
Rank {settings.lora_rank}, on a base
{base}. This folder has the tokenizer too.

```python
from peft import PeftModel
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

base = AutoModelForCausalLM.from_pretrained({arguments})
model = PeftModel.from_pretrained(base, "path/to/this/folder")
```
"""
