"""Imported once by the server that test ranks fork from."""

import gc
import importlib
import os

os.environ["CUDA_VISIBLE_DEVICES"] = ""
# For the fake device. Triton reads it when it is imported.
os.environ["TRITON_INTERPRET"] = "1"

for name in ("torch._dynamo", "torch.distributed.fsdp", "torch.distributed.checkpoint", "bitsandbytes", "peft"):
    importlib.import_module(name)
for family in ("llama", "qwen2", "gpt2", "t5", "bert"):
    importlib.import_module(f"transformers.models.{family}.modeling_{family}")
for name in ("finetune.training", "transforms.lora", "checkpoint_io.merge", "checkpoint_io.pretrained"):
    importlib.import_module(f"colossal_lite.{name}")
importlib.import_module("tests.models")
# This compiles a thousand patterns at its first call.
importlib.import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("llama")
# Or each rank's collections would walk, and so copy, all of the above.
gc.freeze()
