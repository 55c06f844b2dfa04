"""The operands of `ops/matmul.py`, and how they reach a kernel of ours or cuBLAS."""

from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warpsmith._core.native import native
from warpsmith._core.tensors import new_workspace
from warpsmith.quant.buffers import as_matrix
from warpsmith.quant.tensor import QuantizedTensor

Operand = Tensor | QuantizedTensor

MOST_PARTS = 4
_FLOATS_WORKSPACE_BYTES: int = native.grouped_workspace_bytes(0)
_FP8_WORKSPACE_BYTES = 512
# What the calls that need more than that have asked for, by their shapes.
_workspace_bytes: dict[Hashable, int] = {}


class Groups(NamedTuple):
    """As `grouped_mm` describes them. With no bounds, one group has all the rows."""

    bounds: Tensor | None = None
    alignment: int = 1
    masked: bool = False

    @property
    def number(self) -> int:
        return 1 if self.bounds is None else self.bounds.numel()


class LayerGroups(Groups):
    """A layer's own. Its padding rows hold zeros, and its products may round to bfloat16 where a stock layer's do:
    before a bias or any other step, and in decoding an operand.
    """

    __slots__ = ()


class Stack(NamedTuple):
    """A quantized matrix for each group, each under the one before, and perhaps followed by unused rows."""

    values: QuantizedTensor
    matrix_rows: int
    transposed: bool  # The matrices are [N, K], not [K, N].

    @property
    def outputs(self) -> int:
        return self.matrix_rows if self.transposed else self.values.shape[-1]

    def wire(self, columns: tuple[int, int] | None) -> tuple[Any, ...]:
        """As the binding's record `Weights`."""
        window = (0, None) if columns is None else (columns[0], columns[1] - columns[0])
        return *wire(self.values), None, None, None, self.transposed, self.matrix_rows, *window

    def decoded(self, number: int) -> "Parts":
        matrices = self.values.dequantize(torch.bfloat16).unflatten(0, (number, -1))
        return Parts((matrices[:, : self.matrix_rows],), self.transposed)


class Parts(NamedTuple):
    """Float weights, each `[n, K]` or `[E, n, K]`, that lie one under another as one matrix `W`."""

    tensors: tuple[Tensor, ...]
    transposed: bool  # The product is `a @ W.T`, not `a @ W`.

    @property
    def outputs(self) -> int:
        if self.transposed and len(self.tensors) > 1:
            return sum([part.shape[-2] for part in self.tensors])
        return self.tensors[0].shape[-2 if self.transposed else -1]

    def wire(self, _columns: object) -> tuple[Any, ...]:
        """As the binding's record `Weights`."""
        first, second, third, fourth = self.tensors + (None,) * (MOST_PARTS - len(self.tensors))
        return None, 0, 0, first, None, None, second, third, fourth, self.transposed, None, 0, None

    def spans(self) -> Iterator[tuple[Tensor, slice]]:
        """Each part, with its rows of `W`."""
        stop = 0
        for part in self.tensors:
            start, stop = stop, stop + part.shape[-2]
            yield part, slice(start, stop)


def by_rows(x: Tensor) -> Tensor:
    """On a GPU, copying activations into contiguous rows costs less than multiplying them as they are."""
    return x.contiguous() if x.is_cuda and x.dim() == 2 and (x.stride(1) != 1 or x.stride(0) == 0) else x


def floats_workspace(beside: Tensor, discrete_outputs: int = 0) -> Tensor:
    size = native.grouped_workspace_bytes(discrete_outputs) if discrete_outputs else _FLOATS_WORKSPACE_BYTES
    return new_workspace(beside, size)


def wire(x: Operand) -> tuple[Any, ...]:
    """As the binding's record `Operand`."""
    if not isinstance(x, QuantizedTensor):
        return None, 0, 0, by_rows(x), None, None
    rows, columns = x.shape if len(x.shape) == 2 else as_matrix(x.shape)
    return x.format.key, rows, columns, x.codes, x.scale_buffer, x.amax


def run_quantized(entry: Callable[..., int], arguments: tuple[Any, ...], beside: Tensor, shapes: Hashable) -> bool:
    """For quantized operands. Only the first call of a shape may have to ask for its workspace's size."""
    answer = entry(*arguments, new_workspace(beside, _workspace_bytes.get(shapes, _FP8_WORKSPACE_BYTES)))
    if answer > 0:
        if len(_workspace_bytes) >= 4096:
            _workspace_bytes.clear()
        _workspace_bytes[shapes] = answer
        answer = entry(*arguments, new_workspace(beside, answer))
    return not answer


def torch_product(out: Tensor, a: Tensor, b: Tensor, addend: Tensor | None) -> None:
    """Writes `a @ b + addend` through cuBLAS, or PyTorch's CPU library."""
    if out.dtype == a.dtype:
        torch.mm(a, b, out=out) if addend is None else torch.addmm(addend, a, b, out=out)
    elif out.is_cuda and out.dtype == torch.float32:
        start = out if addend is None or addend is out else out.copy_(addend)
        torch.addmm(start, a, b, out.dtype, beta=int(addend is not None), out=out)
    else:
        product = out.new_empty(out.shape, dtype=torch.float32)
        torch.mm(a.float(), b.float(), out=product)  # Autocast leaves a product with `out` alone.
        out.copy_(product if addend is None else product.add_(addend))
