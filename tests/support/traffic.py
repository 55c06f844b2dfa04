"""Counts the collectives that a rank calls, and the bytes that it hands to them for other ranks."""

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _resolve_process_group
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# Each kind's operators, by a word of their names.
_KINDS = {
    "alltoall": "all_to_all",
    "all_to_all": "all_to_all",
    "reduce_scatter": "reduce_scatter",
    "allgather": "all_gather",
    "all_gather": "all_gather",
    "allreduce": "all_reduce",
    "all_reduce": "all_reduce",
    "broadcast": "broadcast",
    "scatter": "scatter",
    "gather": "gather",
}


_SHARDED_LOSSES = ("warpsmith::cross_entropy", "warpsmith::linear_cross_entropy")


def inside(mode, operator, args):
    """Runs the kernel of one of warpsmith's operators, where a dispatch mode would not look by itself."""
    with mode:
        return operator._op_dk(torch.DispatchKey.CPU, *args)


class Collective(NamedTuple):
    kind: str
    #: What this rank sends, if the collective is a ring.
    bytes: float


def _group(arguments):
    if "process_group" in arguments:
        return dist.ProcessGroup.unbox(arguments["process_group"])
    name = arguments["group_name"]
    return _resolve_process_group(name) if isinstance(name, str) else name


def _sent(kind, arguments):
    group = _group(arguments)
    ranks, given = group.size(), next(arguments[name] for name in arguments if name.startswith(("input", "tensor")))
    size = sum(tensor.nbytes for tensor in tree_leaves(given) if isinstance(tensor, torch.Tensor))
    if kind == "all_to_all" and (splits := arguments.get("input_split_sizes")):
        return size * (sum(splits) - splits[group.rank()]) / max(sum(splits), 1)
    return size * (ranks - 1) * {"all_gather": ranks, "all_reduce": 2}.get(kind, 1) / ranks


class Traffic(TorchDispatchMode):
    """`with Traffic() as traffic:` lists the collectives in `traffic.calls`."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def bytes(self, *kinds):
        return sum(call.bytes for call in self.calls if not kinds or call.kind in kinds)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:  # Its own collectives come back here.
            return NotImplemented
        if func.name() in _SHARDED_LOSSES:
            return inside(self, func, args)
        kind = next((kind for word, kind in _KINDS.items() if word in func.name()), None)
        if "c10d" in func.namespace and kind:
            names = [argument.name for argument in func._schema.arguments]
            self.calls.append(Collective(kind, _sent(kind, dict(zip(names, args, strict=False)) | (kwargs or {}))))
        return func(*args, **(kwargs or {}))
