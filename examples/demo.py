"""Teaches SmolLM2-135M-Instruct to turn a shop order into a ticket, and checks the adapter with stock peft.

The orders are generated from the model-written templates below. No held-out order is trained on.
"""

import argparse
import itertools
import json
import logging
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NUMBERS = {"two": 2, "three": 3, "four": 4, "five": 5, "six": 6, "seven": 7, "eight": 8, "nine": 9}
ITEMS = ["lamp", "chair", "kettle", "blanket", "mirror", "ladder", "basket", "pillow", "candle", "towel"]
CITIES = ["Oslo", "Lima", "Cairo", "Dublin", "Madrid", "Tokyo", "Perth", "Vienna", "Boston", "Delhi"]
ORDERS = [
    "Please send {count} {item}s to {city}.",
    "Our {city} office needs {count} more {item}s.",
    "Could I get {count} {item}s delivered in {city}?",
    "{city} is out of {item}s, ship {count}.",
]
TRAINING, HELD_OUT = 320, 24


def make_records():
    chance = random.Random(0)
    for count, item, city in chance.sample(list(itertools.product(NUMBERS, ITEMS, CITIES)), TRAINING + HELD_OUT):
        order = chance.choice(ORDERS).format(count=count, item=item, city=city)
        yield {"prompt": f"Write the ticket: {order}", "completion": f"item={item}; count={NUMBERS[count]}; to={city}"}


@torch.no_grad()
def examine(model, tokenizer, records):
    """The mean loss of the right answers' tokens, and the model's own answers."""
    chats = [[{"role": "user", "content": record["prompt"]}] for record in records]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    total, count = 0.0, 0
    for prompt, record in zip(prompts, records, strict=True):
        answer = tokenizer.encode(record["completion"] + tokenizer.eos_token)
        ids = torch.tensor([tokenizer.encode(prompt) + answer])
        logits = model(ids, logits_to_keep=len(answer) + 1).logits[0, :-1]
        total += torch.nn.functional.cross_entropy(logits, torch.tensor(answer), reduction="sum").item()
        count += len(answer)
    inputs = tokenizer(prompts, return_tensors="pt", padding=True, padding_side="left")
    generated = model.generate(**inputs, max_new_tokens=20, do_sample=False)[:, inputs.input_ids.shape[1] :]
    return total / count, [answer.strip() for answer in tokenizer.batch_decode(generated, skip_special_tokens=True)]


def examine_before_and_after(adapter, records):
    # As they load, the libraries under peft warn of optional kernels that aren't needed here.
    logging.disable(logging.WARNING)
    import transformers
    from peft import PeftModel

    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(adapter)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    before = examine(model, tokenizer, records)
    return {"before": before, "after": examine(PeftModel.from_pretrained(model, adapter), tokenizer, records)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, help="by default, a new folder under runs/")
    if (output := parser.parse_args().output) is None:
        Path("runs").mkdir(exist_ok=True)
        output = Path(tempfile.mkdtemp(prefix="demo-", dir="runs"))
    output.mkdir(parents=True, exist_ok=True)
    records = list(make_records())
    training, held_out = records[:TRAINING], records[TRAINING:]
    (output / "orders.jsonl").write_text("".join(json.dumps(record) + "\n" for record in training))

    ranks = 1 if torch.cuda.device_count() == 1 else 2
    command = ["finetune", "--model", MODEL, "--data", str(output / "orders.jsonl"), "--output", str(output)]
    command += ["--nproc", str(ranks), "--lr", "1e-3", "--max-steps", "30"]
    print("$ colossal-lite", *command, flush=True)
    if status := subprocess.call([sys.executable, "-m", "colossal_lite", *command]):
        sys.exit(status)

    results = examine_before_and_after(output / "adapter", held_out)
    for index, record in enumerate(held_out[:3]):
        print(f"\n{record['prompt']}")
        for moment, (_, answers) in results.items():
            print(f"  {moment:6} {answers[index]!r}")
    print(f"\nOn {HELD_OUT} held-out orders, with stock peft:")
    for moment, (loss, answers) in results.items():
        right = sum(answer == record["completion"] for answer, record in zip(answers, held_out, strict=True))
        print(f"  {moment:6} loss {loss:.3f}, {right} of {HELD_OUT} exactly right")
    print(f"The loss curve is {output / 'loss.svg'}")


if __name__ == "__main__":
    main()
