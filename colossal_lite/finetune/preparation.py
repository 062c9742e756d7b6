"""Everything that can be checked before a weight is loaded."""

import importlib.util
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..data.samples import Samples, load_samples, load_tokenizer
from ..errors import UserError, brief
from .output import Output
from .settings import DEFAULT_MAX_LENGTH, Settings


@dataclass(frozen=True)
class Job:
    settings: Settings
    tokenizer: Any
    train: Samples
    held_out: Samples | None

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(len(self.train) / self.settings.batch_size)

    @property
    def steps(self) -> int:
        epochs = self.settings.epochs
        limits = (self.settings.max_steps, epochs and math.ceil(round(epochs * self.steps_per_epoch, 6)))
        return min(limit for limit in limits if limit is not None) or 1

    @property
    def identity(self) -> dict[str, Any]:
        """What a resumed run must share with the run that it continues."""
        return self.settings.deciding() | {"--data": f"{len(self.train)} samples, digest {self.train.fingerprint[:16]}"}


def prepare(settings: Settings, ranks: int) -> Job:
    if settings.shard_size and ranks % settings.shard_size:
        raise UserError(f"--shard-size {settings.shard_size} must divide the {ranks} ranks.")
    if settings.report_to and importlib.util.find_spec("tensorboard") is None:
        raise UserError("--report-to tensorboard needs the tensorboard package: pip install tensorboard")
    Output(settings.output).check_writable()
    config = load_config(settings.model)
    model = str(Path(settings.model).resolve()) if Path(settings.model).is_dir() else settings.model
    settings = replace(settings, model=model, max_length=fitting_length(config, settings.max_length, "--max-length"))
    tokenizer = load_tokenizer(settings.model)
    options = {name: getattr(settings, name) for name in ("max_length", "prompt_field", "response_field")}
    train = load_samples(settings.data, tokenizer, split=settings.split, **options)
    held_out = None
    if settings.eval_data is not None:
        if settings.eval_data == settings.data and settings.eval_split is None and not Path(settings.data).is_file():
            raise UserError("--eval-data would be the training split. Name another with --eval-split.")
        held_out = load_samples(settings.eval_data, tokenizer, split=settings.eval_split, **options)
    embeddings = config.get_text_config().vocab_size
    if (largest := max(samples.largest_id for samples in (train, held_out or train))) >= embeddings:
        raise UserError(f"The tokenizer gives the id {largest}, but the model has only {embeddings} embeddings.")
    job = Job(settings, tokenizer, train, held_out)
    Output(settings.output).check_continues(job.identity)
    return job


def fitting_length(config: Any, wanted: int | None, option: str) -> int:
    positions = getattr(config.get_text_config(), "max_position_embeddings", None) or math.inf
    if wanted and wanted > positions:
        raise UserError(f"{option} {wanted} is more than the model's {positions} positions.")
    return wanted or int(min(DEFAULT_MAX_LENGTH, positions))


def load_config(model: str) -> Any:
    import transformers

    if not Path(model).is_dir() and (Path(model).exists() or model.startswith((".", "/", "~"))):
        raise UserError(f"--model {model} is not a folder. Give a model's folder, or its name on the Hub.")
    try:
        config = transformers.AutoConfig.from_pretrained(model, trust_remote_code=False)
    except Exception as error:
        raise UserError(f"Can't load the model {model}: {brief(error)}. Check the name or folder.") from error
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder:
        raise UserError(f"{model} is a {config.model_type} model, not a causal language model. Train it with Booster.")
    return config
