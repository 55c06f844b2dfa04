"""Runs a function in several real processes, as the ranks of one job on loopback."""

import importlib.util
import inspect
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist

from warpsmith.train.gloo import mend_gather

_SECONDS = 240
# Ranks are forked from a process that has imported these, which saves each of them several seconds.
_PRELOADED = [
    "warpsmith.cli",
    "warpsmith.train.loop",
    "warpsmith.train.data.records",
    "warpsmith.hf.engram_moe",
    "support.runs",
    "peft",
    "pytest",
    "torch._dynamo",
    "torch.distributed.fsdp",
    "torch.distributed.checkpoint",
    "torch.distributed.tensor.parallel",
    "transformers.models.llama.modeling_llama",
    "transformers.models.qwen3_moe.modeling_qwen3_moe",
    "transformers.models.auto.modeling_auto",
]
_context = multiprocessing.get_context("forkserver")
if importlib.util.find_spec("torchao") is None:  # transformers would import it, which starts CUDA.
    _context.set_forkserver_preload(_PRELOADED)


def _load(path, name):
    spec = importlib.util.spec_from_file_location(Path(path).stem, path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return getattr(module, name)


def _rank_main(rank, world, folder, device_type, environment, source, arguments):
    try:
        os.environ.clear()
        os.environ.update(environment, GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
        local = rank % max(torch.cuda.device_count(), 1) if device_type == "cuda" else rank
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(local), WORLD_SIZE=str(world))
        torch.set_num_threads(1)
        backend = "gloo"
        if device_type == "cuda":
            torch.cuda.set_device(local)
            backend = "nccl" if torch.cuda.device_count() >= world else "gloo"  # NCCL wants a card for each rank.
            if backend == "gloo":
                mend_gather(device_type)
        options = {"rank": rank, "world_size": world, "timeout": timedelta(seconds=_SECONDS)}
        dist.init_process_group(backend, f"file://{folder}/store", **options)
        torch.manual_seed(0)
        _load(*source)(**arguments)
        dist.barrier()
    except BaseException:
        Path(folder, f"{time.monotonic_ns()}.error").write_text(f"Rank {rank}: {traceback.format_exc()}")
        os._exit(1)
    sys.stdout.flush()
    os._exit(0)


def run_ranks(function, world, device_type="cpu", expected=None, /, **arguments):
    """Calls a top-level function in each of `world` processes, all seeded alike.

    The first whose exit code is not the `expected` one, by default 0, stops the rest.
    """
    expected = expected or [0] * world
    source = inspect.getsourcefile(function), function.__name__
    with tempfile.TemporaryDirectory() as folder:
        shared = world, folder, device_type, dict(os.environ), source, arguments
        processes = [_context.Process(target=_rank_main, args=(rank, *shared)) for rank in range(world)]
        for process in processes:
            process.start()
        deadline = time.monotonic() + _SECONDS
        try:
            while running := [process.sentinel for process in processes if process.exitcode is None]:
                failed = any(p.exitcode not in (None, code) for p, code in zip(processes, expected, strict=True))
                if failed or not wait(running, deadline - time.monotonic()):
                    break
            codes = [process.exitcode for process in processes]
        finally:
            for process in processes:
                process.kill()
                process.join()
        if codes != expected:
            errors = [path.read_text() for path in sorted(Path(folder).glob("*.error"))]
            raise AssertionError(errors[0] if errors else f"the ranks' exit codes are {codes}; None is a hang")
