"""Times one op, forward plus backward, after checking it."""

import functools
import importlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from warpsmith.bench.operands import Operands
from warpsmith.bench.peers import torch_peers
from warpsmith.bench.report import Record
from warpsmith.bench.timing import Setting, as_tuple
from warpsmith.bench.trial import Trial
from warpsmith.bench.workloads import Shape, Workload


def implementations(workload: Workload, peers: Sequence[str]) -> dict[str, Callable[..., Any]]:
    """Ours first, then each peer's."""
    functions = {"warpsmith": workload.ours} | torch_peers(workload.eager, peers)
    if "liger" in peers:
        liger = importlib.import_module("liger_kernel.transformers.functional")
        functions["liger"] = functools.partial(workload.liger, liger)
    return functions


def time_op(workload: Workload, shape: Shape, setting: Setting) -> Iterator[list[Record]]:
    inputs = workload.inputs(setting.random, *shape)
    upstream = [torch.randn_like(y) if y.dim() else torch.ones_like(y) for y in as_tuple(workload.ours(*inputs))]
    operands = Operands(inputs, workload.differentiated, upstream)
    traffic, dispatched_as = workload.traffic_bytes(shape, setting.dtype), workload.dispatched_as or workload.name
    return Trial(workload.name, shape, setting, dispatched_as, traffic, sustained=not traffic).run(
        operands.contenders(implementations(workload, setting.peers)),
        lambda: operands.run(workload.eager, setting.wider),
    )
