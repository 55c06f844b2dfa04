"""The random choices of one case. They are made on the CPU, so a case is the same on every machine."""

import math
import random
from typing import TypeVar

import torch
from torch import Tensor

from warpsmith.selftest.compare import upstream_for

T = TypeVar("T")

DTYPES = (torch.bfloat16, torch.float32, torch.float16, torch.bfloat16)
_PRIMES = (2, 3, 5, 7, 13, 31, 67, 131, 257, 509, 1031, 2053, 4099, 8191)
# Around the widths where a row stops fitting a block or a cluster, and some vocabularies.
_WIDE = (7168, 12289, 20480, 20481, 24001, 32768, 50257, 65537, 128256, 131072, 262143, 262144, 400003)
_ELEMENTS = 1 << 17


class Draw:
    """Every third case is *tidy*: whole tiles in aligned memory, which is what the quickest kernels need.

    The dtypes take turns too, so any twelve cases in a row have each dtype both ways.
    """

    def __init__(self, key: str, index: int) -> None:
        self._random = random.Random(key)
        self.tidy = index % 3 == 0
        self.dtype = DTYPES[index % len(DTYPES)]

    def pick(self, *choices: T) -> T:
        return self._random.choice(choices)

    def chance(self, probability: float = 0.5) -> bool:
        return self._random.random() < probability

    def integer(self, lowest: int, highest: int) -> int:
        return self._random.randint(lowest, highest)

    def size(self, highest: int, lowest: int = 0) -> int:
        """The least, 1, a prime, a tile's edge or anything."""
        if not self.tidy and self.chance(0.08):
            return self.pick(lowest, max(lowest, 1))
        edges = [(1 << bits) + step for bits in range(2, 20) for step in (-1, 0, 1)]
        pool = [size for size in self.pick(_PRIMES, edges, ()) if lowest <= size <= highest]
        return self.pick(*pool) if pool else self.integer(min(max(lowest, 1), highest), highest)

    def width(self, highest: int, lowest: int = 0) -> int:
        """As `size`, but in whole packets or tiles for a tidy case and for some others."""
        size = self.size(highest, lowest)
        step = self.pick(8, 128, 128) if self.tidy else self.pick(1, 1, 1, 8)
        return -(-size // step) * step

    def matrix(self, widest: int = _WIDE[-1], lowest: int = 1, elements: int = _ELEMENTS) -> tuple[int, int]:
        """Rows and a width, with about that many elements at most unless the rows are wide."""
        wide = [width for width in _WIDE if width <= widest and (width % 8 == 0 or not self.tidy)]
        if wide and self.chance(0.15):
            width = self.pick(*wide)
            return self.size(max(2, 4 * elements // width)), width
        width = self.width(min(widest, self.pick(40, 600, 9000)), lowest)
        return self.size(max(2, min(elements // max(width, 1), self.pick(70, 5000)))), width

    def leading(self, rows: int) -> tuple[int, ...]:
        """Up to three axes that hold these rows."""
        axes = [rows]
        while len(axes) < 3 and self.chance(0.25):
            factor = math.gcd(axes[-1], self.pick(2, 3, 4, 30))
            axes[-1:] = [factor, axes[-1] // factor]
        return () if rows == 1 and self.chance() else tuple(axes)

    def broadcast(self, x: Tensor) -> Tensor:
        """Now and then, the first row in the place of all, with a stride of 0."""
        return x[:1].expand_as(x) if x.dim() > 1 and not self.tidy and self.chance(0.1) else x

    def upstream(self) -> "Upstream":
        return Upstream(self.integer(0, 1 << 30), not self.tidy and self.chance(0.1))


class Upstream:
    """Gradients for `evaluate`, which are the same each time that it asks."""

    def __init__(self, seed: int, broadcast: bool) -> None:
        self._seed, self._broadcast = seed, broadcast

    def __call__(self, output: Tensor, index: int) -> Tensor:
        gradient = upstream_for(output, self._seed + index)
        return gradient[:1].expand_as(gradient) if self._broadcast and output.dim() > 1 else gradient
