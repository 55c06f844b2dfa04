"""Copies tensors into a CUDA graph's memory and out of it, in one launch each way.

That memory is known by its addresses alone. No tensor holds it, so the next capture may use it again.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from warpsmith._core.native import native
from warpsmith._core.tensors import round_up

_ALIGNMENT = 512  # That of PyTorch's allocations, on which the choice of kernels may depend.


def dense(x: Tensor) -> Tensor:
    """With no gaps or overlaps, so that its bytes are one run."""
    like = torch.empty_like(x)
    return x if like.stride() == x.stride() else like.copy_(x)


class Bundle:
    """Where some dense tensors lie in one buffer of bytes. The host allocates, saves and frees that as one."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._layouts = [(x.dtype, x.nbytes, x.shape, x.stride()) for x in tensors]
        *self.offsets, self.size = itertools.accumulate(
            [round_up(x.nbytes, _ALIGNMENT) for x in tensors], initial=0
        )
        #: Equal for bundles that split alike.
        self.key = repr(self._layouts)

    def __repr__(self) -> str:
        return self.key

    def split(self, buffer: Tensor) -> list[Tensor]:
        return [
            buffer[offset : offset + size].view(dtype).as_strided(shape, strides)
            for offset, (dtype, size, shape, strides) in zip(self.offsets, self._layouts, strict=True)
        ]


class Arguments:
    """The dense tensors that a graph reads, in place of some that are laid out like the `given` ones."""

    def __init__(self, own: Sequence[Tensor | None], given: Sequence[Tensor | None]) -> None:
        pairs = [(x, y) for x, y in zip(own, given, strict=True) if x is not None and y is not None]
        self._addresses, self._sizes = [x.data_ptr() for x, _ in pairs], [x.nbytes for x, _ in pairs]
        self._strided = [index for index, (x, y) in enumerate(pairs) if x.stride() != y.stride()]

    def fill(self, tensors: Sequence[Tensor | None]) -> None:
        given = [x for x in tensors if x is not None]
        for index in self._strided:
            given[index] = dense(given[index])
        native.copy_bytes(given[0], list(map(Tensor.data_ptr, given)), self._addresses, self._sizes)


class Results:
    """The dense tensors that a graph writes. A list among them is copied to one buffer, as its `Bundle` says."""

    def __init__(self, results: Sequence[Tensor | list[Tensor] | None]) -> None:
        self._layouts: list[Any] = []
        self._places: list[tuple[int, int]] = []
        sources: list[Tensor] = []
        for index, result in enumerate(results):
            if result is None:
                self._layouts.append(None)
            elif isinstance(result, Tensor):
                self._layouts.append((result.shape, result.stride(), result.dtype))
                self._places.append((index, 0))
                sources.append(result)
            else:
                self._layouts.append((((bundle := Bundle(result)).size,), (1,), torch.uint8))
                self._places += [(index, offset) for offset in bundle.offsets]
                sources += result
        self._addresses, self._sizes = [x.data_ptr() for x in sources], [x.nbytes for x in sources]

    def copies(self, beside: Tensor) -> list[Any]:
        device = beside.device
        copies = [x and torch.empty_strided(x[0], x[1], dtype=x[2], device=device) for x in self._layouts]
        places = [copies[index].data_ptr() + offset for index, offset in self._places]
        native.copy_bytes(beside, self._addresses, places, self._sizes)
        return copies
