"""Runs `warpsmith train` in a plain process or as a rank, and reads what it leaves."""

import contextlib
import io
import json
from pathlib import Path

import pytest
import torch.distributed as dist

from warpsmith.cli import main
from warpsmith.train.documents import builtin_documents

SHORT = ("--data", "data.txt", "--seq-len", 16, "--warmup-steps", 2, "--steps", 4, "--save-every", 2)


def write_data():
    Path("data.txt").write_text(builtin_documents()[0])


def alone(*arguments):
    """Returns the exit status, and what this process printed."""
    with io.StringIO() as text, contextlib.redirect_stdout(text), contextlib.redirect_stderr(text):
        return main([str(argument) for argument in arguments]), text.getvalue()


def command(*arguments, status=0):
    """Checks how it ended. Returns what all the ranks printed, once all are done."""
    actual, printed = alone(*arguments)
    assert actual == status, printed
    if not dist.is_initialized():
        return printed
    texts = [None] * dist.get_world_size()
    dist.all_gather_object(texts, printed)
    return "".join(texts)


def losses(run, name="loss"):
    records = [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]
    assert [record["step"] for record in records] == list(range(records[0]["step"], records[-1]["step"] + 1))
    return [record[name] for record in records]


def assert_follows(run, reference, tolerance=1e-5, steps=4):
    """Its losses and gradient norms are those of the last `steps` of the reference."""
    for name in ("loss", "grad_norm"):
        actual, expected = losses(run, name), losses(reference, name)[-steps:]
        assert actual == pytest.approx(expected, rel=tolerance), f"{run} has {name} {actual}, expected {expected}"


def checkpoints(run):
    return sorted(path.name for path in Path(run).iterdir() if path.is_dir())
