"""Runs one case on one backend."""

import contextlib
import os
import traceback
import warnings
from collections.abc import Iterator
from typing import NamedTuple
from unittest import mock

import torch

from warpsmith import backends
from warpsmith._core.native import BackendError, FallbackWarning
from warpsmith.ops import matmul_routes
from warpsmith.selftest.checks import CHECKS
from warpsmith.selftest.fences import ID_POISON, NAN_POISON, Fences
from warpsmith.selftest.plan import TORCH, Job, Target
from warpsmith.selftest.stage import Stage

_SM_CAPS = (None, None, None, 1, 2, 4, 7, 16, 114)


class Outcome(NamedTuple):
    job: Job
    target: Target
    #: The backends that ran the op, which are others where the target declined.
    ran: frozenset[str]
    #: What the case drew, in words.
    arguments: str
    failure: str | None


@contextlib.contextmanager
def _requesting(op: str, backend: str, sm_count: int | None = None) -> Iterator[None]:
    """None of the caller's variables applies meanwhile."""
    variables = {name: value for name, value in os.environ.items() if name.startswith("WARPSMITH_")}
    variables = dict.fromkeys(variables, "") | {
        f"WARPSMITH_BACKEND_{op.upper()}": "cuda" if backend == TORCH else backend
    }
    with (
        mock.patch.dict(os.environ, variables, WARPSMITH_SM_COUNT=str(sm_count or "")),
        mock.patch.object(matmul_routes, "is_untuned", return_value=backend == TORCH),
        mock.patch.dict(backends.handed_over, clear=True),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore", FallbackWarning)
        warnings.filterwarnings("error", ".*(failed to load or compile|has no global function)", FallbackWarning)
        yield


def implements(target: Target, op: str) -> bool:
    if target.backend == TORCH:
        return op in ("grouped_mm", "scaled_mm")
    with _requesting(op, target.backend):
        try:
            backends.explain_backend(op, target.device)
        except BackendError:
            return False
    return True


def is_alive(device: torch.device) -> bool:
    """After a stray access, every later call on a GPU fails."""
    try:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
    except RuntimeError:
        return False
    return True


def _in_words(error: Exception) -> str:
    if isinstance(error, AssertionError) and str(error):
        return " ".join(str(error).split())
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {str(error) or frame.line} (in {frame.name}, line {frame.lineno})"


def run_case(job: Job, target: Target, fenced: bool = True) -> Outcome:
    check = CHECKS[job.check]
    stage = Stage(f"{job.seed}/{job}", job.number, check.op, target.device)
    sm_count, fences = stage.pick(*_SM_CAPS), Fences(stage.pick(NAN_POISON, ID_POISON))
    stage.note(WARPSMITH_SM_COUNT=sm_count)
    failure = None
    with _requesting(check.op, target.backend, sm_count), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(stage.integer(0, 2**32 - 1))
        try:
            with fences.installed() if fenced else contextlib.nullcontext():
                check.run(stage)
            stage.note_backend()
            stage.assert_inputs_intact()
            if fenced:
                fences.check()
        except Exception as error:
            failure = _in_words(error)
            if isinstance(error, AssertionError):
                stage.note_backend()
    arguments = ", ".join(f"{name}={text}" for name, text in stage.notes.items())
    return Outcome(job, target, frozenset(stage.ran), arguments, failure)
