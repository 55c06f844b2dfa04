"""Write a checkpoint's model and tokenizer as a plain Hugging Face folder. It needs no torchrun and no GPU."""

import argparse
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from warpsmith.train.checkpoint import UNFINISHED, Checkpoint, sync, writing
from warpsmith.train.models import load_model, load_tokenizer
from warpsmith.usage import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", type=Path, help="a checkpoint, or a run's folder for its latest")
    parser.add_argument("--out", type=Path, required=True, help="a new folder")


@contextmanager
def _whole_model(checkpoint: Checkpoint, scratch: Path, destination: Path) -> Iterator[None]:
    """Has the model on the disk in `scratch` while it is open."""
    source, cpu = str(checkpoint.folder.resolve()), torch.device("cpu")
    if checkpoint.is_sharded:
        from warpsmith.train.shards import Shards

        model = Shards(checkpoint.folder).whole_model(cpu)
    else:
        model = load_model(source, cpu, checkpoint.settings.weight_dtype)
    tokenizer = load_tokenizer(source)
    try:
        with writing(destination, f"{checkpoint.folder} is whole, and `warpsmith export` can try again"):
            scratch.mkdir(parents=True)
            model.save_pretrained(scratch)
            tokenizer.save_pretrained(scratch)
            for path in scratch.rglob("*"):
                sync(path)
            yield
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def add_whole_weights(checkpoint: Checkpoint) -> None:
    """Makes a sharded checkpoint load with `from_pretrained`, as the others do."""
    scratch = checkpoint.folder.parent / UNFINISHED
    with _whole_model(checkpoint, scratch, checkpoint.folder / "model.safetensors"):
        # Where there are several files, they count only once their index is there.
        for path in sorted(scratch.glob("model*.safetensors*"), key=lambda path: path.suffix == ".json"):
            path.rename(checkpoint.folder / path.name)
        (scratch / "config.json").rename(checkpoint.folder / "config.json")  # It now names the model's class.
        sync(checkpoint.folder)


def run(arguments: argparse.Namespace) -> None:
    from transformers.utils import logging

    logging.disable_progress_bar()
    checkpoint, out = Checkpoint.open(arguments.checkpoint, flag=""), arguments.out.resolve()
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UsageError(f"--out {arguments.out} exists, expected a new or empty folder")
    scratch = out.with_name(f".{out.name}.unfinished-{os.getpid()}")
    with _whole_model(checkpoint, scratch, out):
        scratch.rename(out)
    print(f"Wrote the model of {checkpoint.folder} to {arguments.out}")
