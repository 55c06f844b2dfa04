"""What a run changes in its process: the signals' handlers, the output and PyTorch's global state."""

import errno
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO

import numpy as np
import torch

from warpsmith.failures import silence


@contextmanager
def deferred_interrupts() -> Iterator[list[int]]:
    """Collects the first signal to stop, so that the loop can stop between steps. A second acts at once."""
    received: list[int] = []

    def handle(number: int, _frame: Any) -> None:
        if received and number != signal.SIGHUP:  # A terminal that closes may send two.
            raise KeyboardInterrupt
        received.append(number)

    hangup = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]  # nohup ignores it.
    previous = {number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM, *hangup)}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


class _OptionalOutput:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            print(text, end="", file=self._stream, flush=True)
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EIO):
                raise
            silence(self._stream)
        return len(text)

    def flush(self) -> None:
        self.write("")


@contextmanager
def optional_output() -> Iterator[None]:
    """Drops what nobody can read any more: a terminal may close, and Ctrl-C ends `tee` before the run has saved."""
    out, errors = (stream and _OptionalOutput(stream) for stream in (sys.stdout, sys.stderr))  # `>&-` gives None.
    with redirect_stdout(out), redirect_stderr(errors):
        yield


@contextmanager
def determinism() -> Iterator[None]:
    before = torch.are_deterministic_algorithms_enabled()
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before)


def seed_generators(device: torch.device, seed: int, step: int, batch: int) -> None:
    """Gives a batch of a step its own random numbers, whichever rank takes it."""
    value = int(np.random.SeedSequence([seed, step, batch]).generate_state(1, np.uint64)[0])
    torch.default_generator.manual_seed(value)
    if device.type == "cuda":
        torch.cuda.manual_seed(value)
