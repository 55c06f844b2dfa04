"""Times what a small rms_norm call costs the host."""

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

import warpsmith
from warpsmith.bench.ops import implementations
from warpsmith.bench.timing import Contender, Setting, race, synchronize
from warpsmith.bench.workloads import WORKLOADS

_SHAPE = (32, 4096)
_CALLS = 200  # Too few to fill the GPU's launch queue, which would make the host wait.


def time_host(setting: Setting) -> Iterator[list[dict[str, Any]]]:
    def clock(run: Callable[[], Any]) -> float:
        synchronize(setting.device)
        start = time.perf_counter()
        for _ in range(_CALLS):
            run()
        return (time.perf_counter() - start) * 1e3 / _CALLS

    workload = WORKLOADS["rms_norm"]
    for op, with_grad in (("rms_norm forward", False), ("rms_norm forward, recording", True)):
        inputs = workload.inputs(setting.random, *_SHAPE)
        inputs = tuple(x.requires_grad_(with_grad) for x in inputs)
        torch.testing.assert_close(workload.ours(*inputs), workload.eager(*inputs))
        functions = implementations(workload, setting.peers)
        contenders = [Contender(name, functools.partial(function, *inputs)) for name, function in functions.items()]
        contenders[0].facts["backend"] = warpsmith.last_backend("rms_norm")
        yield [{"op": op, "shape": list(_SHAPE)} | record for record in race(contenders, clock, setting.repeats)]
