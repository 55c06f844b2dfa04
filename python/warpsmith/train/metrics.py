"""Shows and records the progress of a run."""

import json
import resource
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from tqdm import tqdm

METRICS_FILE = "metrics.jsonl"


def peak_memory_gib(device: torch.device) -> float:
    """Of PyTorch's tensors on a GPU, and of the whole process on the CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**30
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def _drop_steps_after(path: Path, step: int) -> None:
    """A resumed run repeats the steps since its checkpoint, and a killed one may have left half a line."""
    kept = 0
    with path.open("rb+") as file:
        for line in file:
            try:
                if not line.endswith(b"\n") or json.loads(line)["step"] > step:
                    break
            except (ValueError, KeyError, TypeError):
                break
            kept += len(line)
        file.truncate(kept)


def ignore(_metrics: dict[str, float]) -> None:
    pass


@contextmanager
def progress(run: Path, done: int, steps: int) -> Iterator[Callable[[dict[str, float]], None]]:
    """Yields a function that takes each step's metrics."""
    path = run / METRICS_FILE
    if path.exists():
        _drop_steps_after(path, done)
    interval = 0.2 if sys.stderr.isatty() else 10
    with (
        path.open("a", encoding="utf-8", buffering=1) as file,
        tqdm(total=steps, initial=done, unit="step", mininterval=interval, dynamic_ncols=True) as bar,
    ):

        def record(metrics: dict[str, float]) -> None:
            file.write(json.dumps(metrics) + "\n")
            status = "loss {loss:.3f}, {tokens_per_s:,.0f} tokens/s, peak {peak_memory_gib:.2f} GiB"
            bar.set_postfix_str(status.format(**metrics), refresh=False)
            bar.update()

        yield record
