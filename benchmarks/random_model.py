"""A model folder with random weights, and data of random tokens, so that a benchmark needs no download."""

import json
import random
import sys
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

CONFIGS = {
    "llama-3.1-8b": {
        "model_type": "llama",
        "vocab_size": 128256,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
    },
    "qwen3-0.6b": {
        "model_type": "qwen3",
        "vocab_size": 151936,
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 40960,
        "tie_word_embeddings": True,
    },
}
# Drawing billions of numbers would take minutes, so each weight repeats these from a place of its own.
_DRAWN = 4_000_037
_FILE_BYTES = 1 << 30
_SPECIAL = ("<unk>", "<eos>")


def read_config(name):
    if name.lower() in CONFIGS:
        return transformers.AutoConfig.for_model(**CONFIGS[name.lower()])
    if not Path(name).exists():
        sys.exit(f"--config takes {', '.join(CONFIGS)} or the path of a config.json, got {name!r}.")
    return transformers.AutoConfig.from_pretrained(name)


def write_model(config, folder):
    """In bf16, holding one file's weights in memory at a time."""
    config.dtype, config.bos_token_id, config.pad_token_id, config.eos_token_id = torch.bfloat16, None, None, 1
    vars(config).pop("quantization_config", None)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    config.save_pretrained(folder)
    torch.manual_seed(0)
    drawn = torch.randn(_DRAWN).mul_(0.02).bfloat16()
    files, size = [{}], 0
    for name, parameter in model.named_parameters():
        if size > _FILE_BYTES:
            files, size = [*files, {}], 0
        files[-1][name], size = parameter.shape, size + 2 * parameter.numel()

    def values(name, shape):
        if len(shape) == 1:
            return torch.full(shape, float("norm" in name or "ln_" in name) * name.endswith("weight")).bfloat16()
        repeated = drawn.roll(torch.randint(_DRAWN, ()).item()).repeat(shape.numel() // _DRAWN + 1)
        return repeated[: shape.numel()].view(shape)

    weight_map = {}
    for number, shapes in enumerate(files):
        file = f"model-{number:05d}.safetensors"
        save_file({name: values(name, shape) for name, shape in shapes.items()}, folder / file, {"format": "pt"})
        weight_map |= dict.fromkeys(shapes, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))

    # Each word is its own id, so that generated ids reach every contender by the way that real data takes.
    words = [*_SPECIAL, *map(str, range(len(_SPECIAL), config.vocab_size))]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, _SPECIAL[0]))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    wrapped = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, unk_token=_SPECIAL[0], eos_token=_SPECIAL[1], pad_token=_SPECIAL[0]
    )
    wrapped.save_pretrained(folder)
    return folder


def write_ids(path, vocabulary, records, length):
    """Samples of half to one and a half times `length` tokens, two thirds of them trained."""
    chance = random.Random(0)
    with path.open("w") as file:
        for _ in range(records):
            count = max(chance.randint(length // 2, 3 * length // 2), 3)
            ids = [str(chance.randrange(len(_SPECIAL), vocabulary)) for _ in range(count)]
            record = {"prompt": " ".join(ids[: count // 3]) + " ", "completion": " ".join(ids[count // 3 :])}
            print(json.dumps(record), file=file)
    return path
