"""Takes a run's steps, and evaluates, logs and saves between them."""

import math
import shlex
import traceback
from contextlib import nullcontext, suppress
from pathlib import Path

from warpsmith.train.checkpoint import Checkpoint, checkpoint_folder
from warpsmith.train.folder import RunFolder
from warpsmith.train.metrics import METRICS_FILE, Log, plot_losses
from warpsmith.train.process import deferred_interrupts, determinism
from warpsmith.train.saving import Saver
from warpsmith.train.trainer import Trainer
from warpsmith.usage import UsageError


class Loop:
    def __init__(self, trainer: Trainer, run: RunFolder, charts: bool) -> None:
        self._trainer, self._run, self._charts = trainer, run, charts
        self._job, self._settings = trainer.job, trainer.settings
        self._saver = Saver(trainer.job, run, trainer.placed, trainer.data.tokenizer, trainer.optimizer)
        self._saved_step = trainer.step
        #: The first and the latest value of each loss.
        self._losses: dict[str, tuple[float, float]] = {}
        self.saved: Path | None = None

    def _save(self) -> None:
        trainer, summary = self._trainer, self._trainer.data.train.summary
        folder, self._saved_step = checkpoint_folder(self._run.path, trainer.step), trainer.step
        progress = trainer.step, trainer.rows, self._settings, self._job.data_ranks
        data = summary.fingerprint, summary.chats > 0, trainer.plan.packs
        self._saver.save(Checkpoint(folder, *progress, *data, self._run.run_id))
        self.saved = folder

    def _advice(self) -> str:
        resume = self._job.command(f"--resume {shlex.quote(str(self._run.path))}")
        return f"Stopped at step {self._trainer.step}." + (f" Go on with: {resume}" if self.saved else "")

    def _rescue(self, error: Exception) -> None:
        """Saves the steps before an error, such as a lack of memory. Other ranks would be elsewhere by now."""
        trainer = self._trainer
        if (
            self._job.size == 1
            and self._settings.save_every
            and trainer.is_intact
            and trainer.step > self._saved_step
        ):
            traceback.clear_frames(error.__traceback__)  # They hold the activations.
            trainer.optimizer.zero_grad()
            with suppress(UsageError, OSError):
                self._save()
                self._job.say(self._advice())

    def _note(self, name: str, loss: float) -> float:
        self._losses[name] = self._losses.get(name, (loss,))[0], loss
        return loss

    def _take_steps(self, log: Log | None, interrupts: list[int]) -> None:
        trainer, settings, stopping = self._trainer, self._settings, False
        evaluates = bool(trainer.plan.held_out)
        initial = {}
        if evaluates and trainer.step == 0:
            initial["initial_eval_loss"] = self._note("Held-out loss", trainer.evaluate())
        while not stopping:
            metrics, is_interrupted = trainer.train_step(interrupts)
            self._note("Loss", metrics["loss"])
            is_last = trainer.step == settings.steps
            stopping = is_last or is_interrupted
            is_due = is_last or (settings.eval_every and trainer.step % settings.eval_every == 0)
            if evaluates and is_due and not is_interrupted:
                metrics["eval_loss"] = self._note("Held-out loss", trainer.evaluate())
            if log:
                log.record(metrics | initial)
            initial = {}
            if settings.save_every and (stopping or trainer.step % settings.save_every == 0):
                self._save()

    def _report(self) -> None:
        say, run = self._job.say, self._run.path
        for name, (first, last) in self._losses.items():
            say(f"{name} went from {first:.3f} to {last:.3f}.")
        say(f"Metrics: {run / METRICS_FILE}" + (f", {plot_losses(run)}" if self._charts else ""))
        if self.saved:
            say(f"Checkpoint: {self.saved}")
        if self._trainer.step < self._settings.steps:
            say(self._advice())

    def run(self) -> None:
        """Raises KeyboardInterrupt if it was told to stop, after saving."""
        trainer, settings, job = self._trainer, self._settings, self._job
        if settings.save_every:
            self._saver.rehearse(math.ceil((settings.steps - trainer.step) / settings.save_every), settings.keep)
        with determinism() if settings.deterministic else nullcontext(), deferred_interrupts() as interrupts:
            with job.together():
                log = Log(self._run.path, trainer.step, settings.steps, self._charts) if job.leads else None
            try:
                with log or nullcontext(), trainer.reusing_casts():
                    self._take_steps(log, interrupts)
            except Exception as error:
                self._rescue(error)
                raise
            with job.together():
                if job.leads:
                    self._report()
        if trainer.step < settings.steps:
            raise KeyboardInterrupt
