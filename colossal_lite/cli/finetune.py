"""`colossal-lite finetune`: the options."""

from typing import Annotated, Literal

import typer
from typer import Option

from ..finetune.settings import Settings


def finetune(
    model: Annotated[str, Option(metavar="NAME_OR_DIR", help="A causal language model on the Hub or in a folder.")],
    data: Annotated[str, Option(metavar="FILE", help="The training data; see `colossal-lite inspect`.")],
    output: Annotated[str, Option(metavar="DIR", help="Where results go. Run again with the same one to resume.")],
    eval_data: Annotated[str | None, Option(metavar="FILE", help="Held-out data, scored before and after.")] = None,
    split: Annotated[str | None, Option(help="The split of a data set or folder; train by default.")] = None,
    eval_split: Annotated[str | None, Option(help="The split for --eval-data.")] = None,
    prompt_field: Annotated[str | None, Option(help="The field that holds the prompt.")] = None,
    response_field: Annotated[str | None, Option(help="The field that holds the answer.")] = None,
    max_length: Annotated[int | None, Option(min=2, help="Tokens a sample; 2048, or the model's limit.")] = None,
    nproc: Annotated[int | None, Option(min=1, help="Ranks to start; one a GPU, or 1 without any.")] = None,
    plugin: Annotated[
        Literal["ddp", "fsdp", "fsdp-qlora"] | None, Option(help="fsdp-qlora; fsdp with --full or --bits 16.")
    ] = None,
    shard_size: Annotated[int | None, Option(min=1, help="Shard within groups of this many ranks.")] = None,
    cpu_offload: Annotated[bool, Option("--cpu-offload", help="Keep the shards in host memory.")] = False,
    fp8: Annotated[bool, Option("--fp8", help="Send gradients and dense weights as FP8, for slow links.")] = False,
    timeout: Annotated[float, Option(help="Seconds to wait for another rank before failing.")] = Settings.timeout,
    full: Annotated[bool, Option("--full", help="Train every weight, with no adapter.")] = False,
    bits: Annotated[
        int | None, Option(metavar="4|8|16", help="Of the frozen weights; 4 under fsdp-qlora, else 16 (as stored).")
    ] = None,
    lora_rank: Annotated[int | None, Option(min=1, help="16 by default.")] = None,
    lora_alpha: Annotated[float | None, Option(help="Twice the rank by default.")] = None,
    lora_dropout: Annotated[float | None, Option(min=0, help="0 by default.")] = None,
    lora_targets: Annotated[str | None, Option(help="Module names, with commas; all-linear by default.")] = None,
    epochs: Annotated[float | None, Option(help="Passes over the data; 1 unless --max-steps is given.")] = None,
    max_steps: Annotated[int | None, Option(min=1, help="Stop after this many steps.")] = None,
    batch_size: Annotated[int, Option(min=1, help="Samples a step, over all ranks.")] = Settings.batch_size,
    optimizer: Annotated[Literal["adamw", "adamw-8bit"], Option()] = "adamw",
    lr: Annotated[float | None, Option("--lr", "--learning-rate", help="2e-4, or 2e-5 with --full.")] = None,
    schedule: Annotated[Literal["cosine", "linear", "constant"], Option(help="The rate after warm-up.")] = "cosine",
    warmup_steps: Annotated[int | None, Option(min=0, help="3% of the steps by default.")] = None,
    weight_decay: Annotated[float, Option(min=0, help="For matrices alone.")] = Settings.weight_decay,
    max_grad_norm: Annotated[float, Option(min=0, help="0 turns clipping off.")] = Settings.max_grad_norm,
    seed: Annotated[int, Option(min=0, max=2**32 - 1, help="For the adapter and the data's order.")] = Settings.seed,
    precision: Annotated[
        Literal["auto", "bf16", "fp16", "fp32"], Option(help="auto: bf16 if native, else fp16 on a GPU or fp32.")
    ] = "auto",
    memory: Annotated[Literal["fast", "lean"], Option(help="lean recomputes activations to save memory.")] = "fast",
    micro_tokens: Annotated[int, Option(min=1, help="Most tokens a rank takes at once.")] = Settings.micro_tokens,
    compile: Annotated[bool, Option("--compile", help="Use torch.compile: a slow start, then faster steps.")] = False,
    deterministic: Annotated[
        bool, Option("--deterministic", help="Slower GPU kernels that give the same bits in every run.")
    ] = False,
    eval_every: Annotated[int | None, Option(min=1, help="Also score --eval-data every so many steps.")] = None,
    save_every: Annotated[int, Option(min=1, help="Steps between checkpoints.")] = Settings.save_every,
    keep_last: Annotated[int, Option(min=1, help="Checkpoints to keep.")] = Settings.keep_last,
    merge: Annotated[bool, Option("--merge", help="Also write base plus adapter to DIR/merged.")] = False,
    report_to: Annotated[Literal["tensorboard"] | None, Option(help="Also log to DIR/tensorboard.")] = None,
) -> None:
    """Fine-tune a language model, by default with sharded QLoRA, and export the adapter."""
    settings = Settings(**locals()).completed()
    from ..finetune.launcher import run

    raise typer.Exit(run(settings))
