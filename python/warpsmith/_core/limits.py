"""The library's largest sizes, for refusing a call before its outputs are allocated. C++ checks them again."""

import torch

#: Of anything that int32 numbers: slots, positions, and the experts of a mapping. The rest is room for a tile.
MAX_COUNT = 2**31 - 1 - 2**16
#: Of a gate's experts, and again of its shared ones.
MAX_GATED = MAX_COUNT // 2
#: Of each axis of a product, whether it is grouped, quantized or a hyper-connection's projection.
MAX_EXTENT = 2**30
MAX_QUANTIZED = 2**52
MAX_STREAMS = 8
MAX_TAPS = 4


def require_within(op: str, name: str, value: int, highest: int, lowest: int = 0) -> None:
    """For an operator's allocation. A symbolic size gets no upper guard, since the real call allocates again."""
    is_symbolic = isinstance(value, torch.SymInt) or isinstance(highest, torch.SymInt)
    if value < lowest or (not is_symbolic and value > highest):
        raise ValueError(f"{op}: {name} is {value}, expected {lowest} to {highest}")


def require_extents(op: str, *sizes: int) -> None:
    for size in sizes:
        require_within(op, "the length of an axis", size, MAX_EXTENT)
