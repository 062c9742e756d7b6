"""Imported once by the server that test ranks fork from."""

import importlib
import os

os.environ["CUDA_VISIBLE_DEVICES"] = ""

for name in ("torch._dynamo", "torch.distributed.fsdp", "torch.distributed.checkpoint", "bitsandbytes", "peft"):
    importlib.import_module(name)
for family in ("llama", "qwen2", "gpt2", "t5", "bert"):
    importlib.import_module(f"transformers.models.{family}.modeling_{family}")
