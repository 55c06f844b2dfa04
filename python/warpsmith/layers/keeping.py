"""What a layer keeps for its backward pass.

Without checkpointing it keeps all that the backward pass reads. With checkpointing it keeps its input and some
results of its products, and replays the rest: norms and rotations always, and a product only if the backward pass
needs its result. Either way the gradients have the same bits.
"""

import os
from collections.abc import Iterable, Mapping
from typing import Literal

import torch
from torch import Tensor

#: The results that a checkpointed layer may keep. "low_rank" is an adapter's first product, and
#: "unscaled" a product before DoRA's scales, which takes the place of the other products' results.
Result = Literal["low_rank", "attention", "mlp", "qkv", "attended", "unscaled"]
#: In GiB.
Memory = float | Literal["auto"]

#: Each product spares as many FLOPs for a kept byte as the model is wide, so the largest comes first. Attention
#: spares as many as a document is long, at half the products' rate.
_BY_VALUE: tuple[Result, ...] = ("attention", "mlp", "qkv", "attended", "unscaled")
#: Of the device's memory, left to the allocator's fragments and to whatever else runs in a step.
_SPARE_SHARE = 0.1
#: A layer's passes, and the head's, take about this many times the bytes of all of a layer's results.
_WORKING_LAYERS = 4


class Budget:
    """The bytes that the checkpointed layers of one forward pass may keep beside their inputs."""

    def __init__(self, size: float, layers: int, covers_inputs: bool = False) -> None:
        self.size, self.layers, self._covers_inputs = size, layers, covers_inputs

    @staticmethod
    def of(memory: Memory, layers: int, beside: Tensor, parameters: Iterable[Tensor]) -> "Budget":
        """With "auto", what is free now, less the gradients that `parameters` have yet to get."""
        if memory != "auto":
            return Budget(float(memory) * 2**30, layers)
        free, total = _free_and_total(beside.device)
        gradients = sum(p.nbytes for p in parameters if p.requires_grad and p.grad is None)
        return Budget(free - total * _SPARE_SHARE - gradients, layers, covers_inputs=True)

    def choose(self, x: Tensor, sizes: Mapping[Result, int]) -> tuple[Result, ...]:
        """The results that the next layer keeps, given its input and the bytes of each."""
        if self._covers_inputs:
            self.size -= self.layers * x.nbytes + _WORKING_LAYERS * sum(sizes.values())
            self._covers_inputs = False
        share, chosen = self.size / max(self.layers, 1), list[Result](["low_rank"])
        for result in _BY_VALUE:
            if result in sizes and sizes[result] <= share:
                share, self.size = share - sizes[result], self.size - sizes[result]
                chosen.append(result)
        self.layers -= 1
        return tuple(chosen)


def _free_and_total(device: torch.device) -> tuple[float, float]:
    if device.type == "cpu":
        page = os.sysconf("SC_PAGE_SIZE")
        return os.sysconf("SC_AVPHYS_PAGES") * page, os.sysconf("SC_PHYS_PAGES") * page
    free, total = torch.cuda.mem_get_info(device)
    allowed = total * torch.cuda.get_per_process_memory_fraction(device)
    return min(free + torch.cuda.memory_reserved(device), allowed) - torch.cuda.memory_allocated(device), allowed
