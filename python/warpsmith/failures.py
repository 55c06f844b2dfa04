"""Which errors the commands explain in a line, with no traceback."""

import os
import re
from typing import TextIO

import torch

from warpsmith._core.native import BackendError
from warpsmith.usage import UsageError

INTERRUPTED = 130  # The exit status after Ctrl-C.
_OF_THE_EXTRA = (
    "transformers",
    "tokenizers",
    "jinja2",
    "datasets",
    "xxhash",
    "peft",
    "yaml",
    "tensorboard",
    "matplotlib",
)
# PyTorch's and safetensors' errors have no class of their own.
_NO_HOST_MEMORY = re.compile("can't allocate memory|cannot allocate memory|bad_alloc", re.IGNORECASE)


class ReportedError(Exception):
    """The command has failed, and the user has been told why."""


def silence(stream: TextIO) -> None:
    """For one whose reader has gone. Python would otherwise fail again as it flushes at exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def explain(error: BaseException) -> str | None:
    """None for a fault of the program's own."""
    if isinstance(error, UsageError | BackendError):
        return str(error)
    if isinstance(error, MemoryError) or _NO_HOST_MEMORY.search(str(error)):
        return f"the host is out of memory; try a smaller model, batch or length. {error}".strip()
    if isinstance(error, OSError):
        return str(error)
    if isinstance(error, torch.OutOfMemoryError):
        return f"the GPU is out of memory; try a smaller batch or length. {error}"
    if isinstance(error, ModuleNotFoundError) and error.name in _OF_THE_EXTRA:
        return f"this needs {error.name}: pip install 'warpsmith[transformers]'"
    return None
