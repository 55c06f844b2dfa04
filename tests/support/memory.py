"""Real shortages of memory, for the length of a block."""

import contextlib
import resource
from pathlib import Path

import torch


@contextlib.contextmanager
def memory_left(device, size):
    """Allocations fail once they have taken about `size` more bytes."""
    if torch.device(device).type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(
            (torch.cuda.memory_reserved() + size) / torch.cuda.mem_get_info()[1]
        )
        try:
            yield
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
        return
    limits = resource.getrlimit(resource.RLIMIT_AS)
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
