"""Times one op, forward plus backward, after checking it."""

import functools
import importlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from warpsmith.bench.operands import Operands
from warpsmith.bench.peers import torch_peers
from warpsmith.bench.report import Record, is_ours
from warpsmith.bench.timing import Contender, Setting, as_tuple
from warpsmith.bench.trial import Trial
from warpsmith.bench.workloads import Shape, Workload


def implementations(workload: Workload, peers: Sequence[str]) -> dict[str, Callable[..., Any]]:
    """Ours first, then each peer's."""
    functions = {"warpsmith": workload.ours}
    for name, options in workload.variants.items():
        functions[f"warpsmith {name}"] = functools.partial(workload.ours, **options)
    functions |= torch_peers(workload.eager, peers)
    if "liger" in peers:
        liger = importlib.import_module("liger_kernel.transformers.functional")
        functions["liger"] = functools.partial(workload.liger, liger)
    if "quack" in peers and workload.quack is not None:
        functions["quack"] = functools.partial(workload.quack, importlib.import_module("quack"))
    return functions


def _runs(contender: Contender, what: str) -> bool:
    """Whether a peer takes the call. It prints why not."""
    if is_ours(contender.name):
        return True
    try:
        contender.run()
    except Exception as error:  # Peers refuse shapes and dtypes with whatever their compilers raise.
        reason = (str(error).strip() or "no message").splitlines()[-1][:100]
        print(f"{contender.name} is left out of {what}: {type(error).__name__} ({reason}).", flush=True)
        return False
    return True


def time_op(
    workload: Workload, shape: Shape, setting: Setting, oracle: Callable[..., Any] | None = None
) -> Iterator[list[Record]]:
    inputs = workload.inputs(setting.random, *shape)
    upstream = [torch.randn_like(y) if y.dim() else torch.ones_like(y) for y in as_tuple(workload.ours(*inputs))]
    operands = Operands(inputs, workload.differentiated, upstream)
    traffic, dispatched_as = workload.traffic_bytes(shape, setting.dtype), workload.dispatched_as or workload.name
    contenders = operands.contenders(implementations(workload, setting.peers))
    contenders = [contender for contender in contenders if _runs(contender, f"{workload.name} on {shape}")]
    operands.restore()
    return Trial(workload.name, shape, setting, dispatched_as, traffic, sustained=not traffic).run(
        contenders, lambda: operands.run(oracle or workload.eager, setting.wider)
    )
