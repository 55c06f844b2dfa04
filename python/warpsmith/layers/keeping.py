"""What a layer keeps for its backward pass.

Without checkpointing it keeps all that the backward pass reads. With checkpointing it keeps its input and some
results of its products, and replays the rest: norms and rotations always, and a product only if the backward pass
needs its result. Either way the gradients have the same bits.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

from warpsmith.layers.reuse import bytes_to_cast

#: The results that a checkpointed layer may keep. "low_rank" is an adapter's first product, and
#: "unscaled" a product before DoRA's scales, which takes the place of the other products' results.
Result = Literal["low_rank", "attention", "mlp", "qkv", "attended", "unscaled"]
#: In GiB.
Memory = float | Literal["auto"]

#: Each product spares as many FLOPs for a kept byte as the model is wide, so the largest comes first. Attention
#: spares as many as a document is long, at half the products' rate.
_BY_VALUE: tuple[Result, ...] = ("attention", "mlp", "qkv", "attended")
_WITH_DORA: tuple[Result, ...] = ("attention", "unscaled")
#: Of the device's memory, left to the allocator's fragments and to whatever else runs in a step.
_SPARE_SHARE = 0.1
#: The least on a GPU, where the pool of the small layers' graphs counts as free and is not.
_SPARE_BYTES = 1 << 30
#: A layer's passes take about this many times the bytes of all of its results.
_WORKING_LAYERS = 4
#: A layer that is not fused whole is taken to keep this many times its input, until one has been measured.
_UNKNOWN_LAYER = 32
_MOST_LOGIT_BYTES = 5 << 29  # A chunk of the fused loss, and its gradient.


class Budget:
    """The bytes that the checkpointed layers of one forward pass may keep beside their inputs."""

    def __init__(self, size: float, layers: int) -> None:
        self.size, self.layers = size, layers

    def choose(self, x: Tensor, sizes: Mapping[Result, int]) -> tuple[Result, ...] | None:
        """The results that the next layer keeps, given its input and the bytes of each. None spares the replay."""
        return self._chosen(sizes, self.size / max(self.layers, 1))

    @contextmanager
    def other_layer(self, x: Tensor) -> Iterator[bool]:
        """Round a layer that keeps all or nothing. Yields whether all fits."""
        self.layers -= 1
        yield False

    def _chosen(self, sizes: Mapping[Result, int], share: float) -> tuple[Result, ...]:
        chosen = list[Result](["low_rank"])
        for result in _WITH_DORA if sizes.get("unscaled") else _BY_VALUE:
            if sizes[result] <= share:
                share, self.size = share - sizes[result], self.size - sizes[result]
                chosen.append(result)
        self.layers -= 1
        return tuple(chosen)


class FreeMemory(Budget):
    """What is free at the start of a pass, less all else that the step has yet to allocate."""

    def __init__(self, layers: int, x: Tensor, weights: Sequence[Tensor], embedding: Tensor, casts: bool) -> None:
        """The layers' `weights` are in a recipe if it `casts`. The head is taken to be like the `embedding`."""
        free, total = _free_and_total(x.device)
        trained = [
            getattr(each, "_local_tensor", each) for each in weights if each.requires_grad and each.grad is None
        ]
        # Its copy under autocast, and if it is trained, an FP32 accumulator and a gradient.
        head = embedding.numel() * (10 if embedding.requires_grad else 2)
        head += min(x.shape[:-1].numel() * embedding.shape[0] * 4, _MOST_LOGIT_BYTES)
        coming = sum([each.nbytes for each in trained]) + head + layers * x.nbytes
        spare = max(total * _SPARE_SHARE, _SPARE_BYTES if x.is_cuda else 0)
        super().__init__(free - spare - coming - (bytes_to_cast(weights) if casts else 0), layers)
        # Without checkpointing, a layer keeps the copies that autocast or a recipe makes of its weights.
        copied = (each.numel() for each in weights if each.element_size() > 2 or (casts and each.requires_grad))
        self._copies, self._largest = 2 * sum(copied) / layers, 0.0

    def choose(self, x: Tensor, sizes: Mapping[Result, int]) -> tuple[Result, ...] | None:
        results = sum(sizes.values())
        share = (self.size - _WORKING_LAYERS * results) / max(self.layers, 1)
        # The norms' inputs and results are no more than the products'.
        if (everything := 2 * max(results, 4 * x.nbytes) + self._copies) > share:
            return self._chosen(sizes, share)
        self.size, self.layers = self.size - everything, self.layers - 1
        return None

    @contextmanager
    def other_layer(self, x: Tensor) -> Iterator[bool]:
        expected = self._largest or _UNKNOWN_LAYER * x.nbytes + self._copies
        self.layers -= 1
        if self.size < (1 + _WORKING_LAYERS) * expected:
            yield False
            return
        before = torch.cuda.memory_allocated(x.device) if x.is_cuda else 0
        yield True
        kept = torch.cuda.memory_allocated(x.device) - before if x.is_cuda else expected
        self.size, self._largest = self.size - kept, max(self._largest, kept)


def _free_and_total(device: torch.device) -> tuple[float, float]:
    if device.type == "cpu":
        kib = dict(re.findall(r"(\w+): +(\d+)", Path("/proc/meminfo").read_text(encoding="ascii")))
        return 1024 * float(kib["MemAvailable"]), 1024 * float(kib["MemTotal"])
    (free, total), stats = torch.cuda.mem_get_info(device), torch.cuda.memory_stats(device)
    allowed = total * torch.cuda.get_per_process_memory_fraction(device)
    # The gaps between blocks that last may be too small for a longer batch's tensors.
    taken = stats["allocated_bytes.all.current"] + stats["inactive_split_bytes.all.current"]
    return min(free + stats["reserved_bytes.all.current"], allowed) - taken, allowed
