"""The training loop of one rank."""

import math
import os
import signal
import time
from contextlib import ExitStack, nullcontext
from dataclasses import asdict, dataclass
from typing import Any

import torch
import torch.distributed as dist

from ..accelerator import get_accelerator
from ..data import steps
from ..distributed.peers import Peers
from ..errors import UserError
from . import assembly, host_memory
from .export import export, summarize
from .failures import as_user_errors, explain, handling_stop_signals
from .output import Output
from .preparation import Job
from .reports import Reporter, say

_EVALUATED_AT_ONCE = 1024


@dataclass
class Totals:
    """Carried across a resume."""

    tokens: int = 0
    seconds: float = 0.0
    eval_loss_before: float | None = None
    eval_loss: float | None = None
    eval_digest: str | None = None
    fp8_bytes_sent: int = 0
    fp8_bytes_saved: int = 0


def train(job: Job) -> int:
    """Returns the exit status: 0, or 128 plus the signal that stopped the run."""
    output, peers = Output(job.settings.output), Peers.world()
    with ExitStack() as stack:
        with as_user_errors():
            peers.on_rank_zero(output.claim, stack)
            peers.on_rank_zero(peers.make_shared_folder(output.folder, ".probe-").rmdir)
        return Training(job, output).run()


class Training:
    def __init__(self, job: Job, output: Output) -> None:
        self.job, self.settings, self.output = job, job.settings, output
        self.peers = Peers.world()
        self.device = get_accelerator().get_current_device()
        if self.settings.deterministic:
            # cuBLAS reads this at its first product.
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.use_deterministic_algorithms(True)
        if self.device.type == "cpu":
            host_memory.bound_kernel_caches(job, self.peers.size)
        with self.peers.failing_together():
            model = assembly.load_model(self.settings)
        self.booster = assembly.make_booster(self.settings, model)
        self.booster.checkpoint_io.arrival_timeout = self.settings.timeout
        if not self.settings.full:
            with self.peers.failing_together():
                model = assembly.add_adapter(self.settings, self.booster.enable_lora, model)
        optimizer = assembly.make_optimizer(self.settings, model)
        schedule = assembly.make_schedule(self.settings, optimizer, job.steps)
        self.model, self.optimizer, _, _, self.schedule = self.booster.boost(model, optimizer, lr_scheduler=schedule)
        assembly.set_training(self.model, False)
        self.budget = self.settings.micro_tokens
        if not all(self.peers.gather(assembly.keeps_packed_samples_apart(self.model))):
            say("This model lets packed samples see each other, so they are run one at a time.")
            self.budget = 1
        torch.manual_seed(self.settings.seed + 1 + self.peers.rank)
        self.root, self.state = output.checkpoints, (self.model, self.optimizer, self.schedule)
        self.step, self.totals = 0, Totals()
        self.stop_signal = 0

    def run(self) -> int:
        self._resume()
        stop = 0
        with as_user_errors():
            self.peers.on_rank_zero(self.output.write_json, "run.json", {"settings": self.job.identity})
        if (digest := self.job.held_out and self.job.held_out.fingerprint) and digest != self.totals.eval_digest:
            # Losses on other held-out data can't be compared with those to come.
            self.totals.eval_loss_before, self.totals.eval_digest = None, digest
            self.totals.eval_loss = self._evaluate() if self.step == self.job.steps else None
        if self.step == 0:
            self.totals.eval_loss_before = self._evaluate()
        assembly.set_training(self.model, True)
        with handling_stop_signals(self._note_signal), ExitStack() as stack:
            reporter = Reporter(self.job, self.output, self.step, stack)
            while self.step < self.job.steps and not stop:
                record, stop = self._train_step()
                is_last, every = self.step == self.job.steps, self.settings.eval_every
                if self.job.held_out is not None and (is_last or (every and self.step % every == 0)):
                    record["eval_loss"] = self.totals.eval_loss = self._evaluate()
                reporter.record(record)
                if stop or is_last or self.step % self.settings.save_every == 0:
                    use_async = not (stop or is_last) and self.settings.memory == "fast"
                    options: dict[str, Any] = {"extra": asdict(self.totals), "keep_last": self.settings.keep_last}
                    self.booster.save_checkpoint(self.root, self.step, *self.state, **options, use_async=use_async)
            reporter.finish(self.totals.eval_loss_before)
            if self.step < self.job.steps:
                say(f"Stopped and saved at step {self.step}. Run the same command to resume.")
                return 128 + stop
            export(self.job, self.output, self.booster, self.model)
            summarize(self.job, self.output, asdict(self.totals), reporter.records, self.booster.precision)
        return 0

    def _resume(self) -> None:
        try:
            resumed = self.booster.load_checkpoint(self.root, *self.state)
        except (ValueError, RuntimeError) as error:
            # Running out of memory or losing a rank says nothing about the checkpoint.
            if isinstance(error, torch.OutOfMemoryError | dist.DistError) or explain(error, self.settings):
                raise
            raise UserError(f"Can't resume: {error}") from error
        if resumed is not None:
            self.step, self.totals = resumed.step, Totals(**resumed.extra)
            done = self.step == self.job.steps
            say("Training is finished already." if done else f"Resuming from step {self.step} of {self.job.steps}.")

    def _train_step(self) -> tuple[dict[str, Any], int]:
        started, samples, fp8 = time.perf_counter(), self.job.train, self.model.fp8_state
        if fp8:
            # Leaves out what evaluation has sent, and goes on from a resumed run's counts.
            fp8.bytes_sent, fp8.bytes_saved = self.totals.fp8_bytes_sent, self.totals.fp8_bytes_saved
        indices = steps.step_samples(self.step, len(samples), self.settings.batch_size, self.settings.seed)
        labels, tokens = int(samples.label_counts[indices].sum()), int(samples.lengths[indices].sum())
        micro_batches = steps.micro_batches(samples, indices, self.peers, self.budget)
        sums = torch.zeros(1 + self.peers.size, dtype=torch.float64, device=self.device)
        # Under FSDP, no_sync keeps whole gradients on every rank: fine for an adapter, not for a model.
        defers_sync = self.settings.plugin == "ddp" or not self.settings.full
        for inputs, count in micro_batches:
            deferred = defers_sync and inputs is not micro_batches[-1][0]
            with self.booster.no_sync(self.model) if deferred else nullcontext():
                self._trim_if_lean()
                share = self.model(**inputs).loss * (count / labels)
                self._trim_if_lean()
                # The plugins average over the ranks, and these shares have to add up.
                self.booster.backward(share * self.peers.size, self.optimizer)
            sums[0] += share.detach()
        norm = self.optimizer.clip_grad_by_norm(self.settings.max_grad_norm or math.inf)
        sums[1 + self.peers.rank] = self.stop_signal
        dist.all_reduce(sums)
        loss, *signals = sums.tolist()
        is_fp16 = self.booster.precision == "fp16"
        # Under fp16 an overflow of the gradients is routine, and the step is skipped.
        if not math.isfinite(loss) or not (is_fp16 or norm.isfinite()):
            fix = "Try a lower --lr" + ", or --precision fp32 for a model that overflows in fp16" * is_fp16
            raise UserError(f"Training diverged at step {self.step + 1}, with a loss of {loss}. {fix}.")
        rate = self.schedule.get_last_lr()[0]
        self.optimizer.step()
        self.schedule.step()
        self.optimizer.zero_grad()
        get_accelerator().synchronize()
        seconds = time.perf_counter() - started
        self.step += 1
        self.totals.tokens += tokens
        self.totals.seconds += seconds
        if fp8:
            self.totals.fp8_bytes_sent, self.totals.fp8_bytes_saved = fp8.bytes_sent, fp8.bytes_saved
        record = {"step": self.step, "epoch": self.step / self.job.steps_per_epoch, "loss": loss, "lr": rate}
        record |= {"tokens": tokens, "seconds": seconds, "tokens_per_second": tokens / seconds}
        return record | {"grad_norm": norm.item() if norm.isfinite() else None}, int(max(signals))

    def _trim_if_lean(self) -> None:
        if self.settings.memory == "lean" and self.device.type == "cpu":
            host_memory.return_freed_memory()

    @torch.no_grad()
    def _evaluate(self) -> float | None:
        """The mean loss of a held-out answer token."""
        if (samples := self.job.held_out) is None:
            return None
        assembly.set_training(self.model, False)
        total = torch.zeros((), dtype=torch.float64, device=self.device)
        for start in range(0, len(samples), _EVALUATED_AT_ONCE):
            indices = list(range(start, min(start + _EVALUATED_AT_ONCE, len(samples))))
            for inputs, count in steps.micro_batches(samples, indices, self.peers, self.budget):
                total += self.model(**inputs).loss * count
        dist.all_reduce(total)
        assembly.set_training(self.model, True)
        return total.item() / int(samples.label_counts.sum())

    def _note_signal(self, number: int, _: Any) -> None:
        self.stop_signal = number
        if number == signal.SIGINT:
            # A second Ctrl-C doesn't wait for the save.
            signal.signal(number, signal.default_int_handler)
