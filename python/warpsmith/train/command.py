"""Train a language model. With no arguments, a small built-in one on Python's own documentation."""

import argparse
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from warpsmith.train.checkpoint import Checkpoint, DamagedError, earlier_whole, latest
from warpsmith.train.export import add_whole_weights
from warpsmith.train.files import unused_name
from warpsmith.train.flags import add_arguments as add_arguments
from warpsmith.train.flags import given_flags
from warpsmith.train.folder import check_folder, claim_folder
from warpsmith.train.job import Job, JobOptions
from warpsmith.train.models import Source
from warpsmith.train.process import optional_output
from warpsmith.train.ranks import open_job
from warpsmith.train.settings import Settings
from warpsmith.usage import UsageError, as_words


@contextmanager
def _way_round_damage(flags: dict[str, Any], job: Job) -> Iterator[None]:
    """The command branches from a whole checkpoint, so that nothing is deleted."""
    try:
        yield
    except DamagedError as error:
        if (whole := earlier_whole(latest(flags["resume"]))) is None:
            raise UsageError(f"{error}, and there is no earlier checkpoint that is whole") from None
        run = whole.resolve().parent
        out = unused_name(run.with_name(f"{run.name}-again"))
        kept = {name: value for name, value in flags.items() if not hasattr(JobOptions, name)}
        command = job.command(shlex.join(as_words(kept | {"resume": whole, "out": out})))
        raise UsageError(f"{error}. Go on with: {command}") from None


def _open_resumed(flags: dict[str, Any], job: Job) -> Checkpoint | None:
    resumed = None
    with job.together(), _way_round_damage(flags, job):
        if "resume" in flags:
            resumed = Checkpoint.open(flags["resume"])
            resumed.verify(rank=job.rank, ranks=job.size)
    job.require_same("the step to resume from", resumed and resumed.step)
    return resumed


def _settle(flags: dict[str, Any], resumed: Checkpoint | None, job: Job) -> tuple[Settings, Source]:
    given = {field.name: flags[field.name] for field in fields(Settings) if field.name in flags}
    with job.together():
        if resumed:
            settings = resumed.settings.resumed_with(given, resumed.data_ranks, job.data_ranks)
            source = Source.find(str(resumed.folder.resolve()))
        else:
            source = Source.find(given.get("model", Settings.model))
            shapes_adapters = given.get("lora", source.rank) != source.rank or given.keys() & {
                "lora_alpha",
                "lora_targets",
            }
            if source.adapter and shapes_adapters:
                raise UsageError(f"{source.adapter} has adapters of rank {source.rank}; leave out the --lora flags")
            settings = Settings.from_flags({"lora": source.rank} | given, job.device.type == "cuda")
        if "seq_len" in given and source.longest and settings.seq_len > source.longest:
            raise UsageError(f"--seq-len is {settings.seq_len}, expected at most the model's {source.longest}")
    job.require_same("their settings", replace(settings, data=[], eval_data=[]))
    return replace(settings, date=job.from_leader(settings.date)), source


def _is_finished(resumed: Checkpoint | None, steps: int, job: Job) -> bool:
    if resumed and resumed.step >= steps:
        job.say(f"{resumed.folder} is at step {resumed.step} of {steps}; raise --steps or --epochs to go on.")
        return True
    return False


def _train(flags: dict[str, Any], job: Job) -> Path | None:
    """Returns the last checkpoint that it wrote."""
    # These import transformers, which the other commands do without.
    from warpsmith.train.loop import Loop
    from warpsmith.train.plan import Data
    from warpsmith.train.trainer import Trainer

    resumed = _open_resumed(flags, job)
    settings, source = _settle(flags, resumed, job)
    shows_sample = "show_sample" in flags
    if "epochs" not in flags and not shows_sample and _is_finished(resumed, settings.steps, job):
        return None
    folder = flags.get("out") or (resumed.folder.resolve().parent if resumed else None)
    with job.together():
        if folder and job.leads and not shows_sample:
            check_folder(folder, resumed)
    with job.together():
        data = Data.read(settings, source, resumed)
        if not resumed and "seq_len" not in flags:
            settings = replace(settings, seq_len=data.fitted_length(settings.seq_len, source))
        if shows_sample:
            job.say(f"Data: {data.train.describe()}")
            job.say(data.train.sample(flags["show_sample"] - 1, data.tokenizer, settings.seq_len))
            return None
    job.require_same("the tokens of the data", [corpus.summary.fingerprint for corpus in data.corpora])

    with _way_round_damage(flags, job):  # Older formats have no checksums, and show theirs only now.
        trainer = Trainer(job, settings, source, data, resumed)
    if _is_finished(resumed, trainer.settings.steps, job):
        return None
    job.say(trainer.describe())
    if resumed and resumed.format_version < 3:
        job.say(
            f"The checkpoint has format version {resumed.format_version}, so its data is packed anew from here."
        )
    if resumed and (before := resumed.settings.batch_size) != settings.batch_size:
        job.say(f"Batches had {before} rows until now, so any balance loss will differ a little.")
    with claim_folder(folder, resumed, job) as run_folder:
        loop = Loop(trainer, run_folder, flags.get("charts", True))
        loop.run()
    return loop.saved


@optional_output()
def run(arguments: argparse.Namespace) -> None:
    from transformers.utils import logging

    logging.disable_progress_bar()
    flags = given_flags(arguments)
    with open_job(flags) as job:
        last = _train(flags, job)
    # Only now, so that no rank has to wait for it.
    if last and job.leads and (checkpoint := Checkpoint.open(last)).is_sharded:
        add_whole_weights(checkpoint)
        print("It now has the whole weights too, and loads with from_pretrained.")
