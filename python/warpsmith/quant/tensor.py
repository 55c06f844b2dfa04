"""Values in a block-scaled format."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree

from warpsmith._core import checks
from warpsmith._core.native import native
from warpsmith._core.operator import operator
from warpsmith._core.records import crosses_as
from warpsmith._core.tensors import round_up
from warpsmith.quant import buffers, parts
from warpsmith.quant.format import QuantFormat, parse, resolve


def checked_shape(op: str, shape: Sequence[int]) -> tuple[int, ...]:
    sizes = tuple(shape) if isinstance(shape, (tuple, list)) else ()
    if not sizes or not all(type(size) in (int, torch.SymInt) and size >= 0 for size in sizes):
        raise ValueError(f"{op}: shape is {shape!r}, expected one or more sizes, each 0 or more")
    return sizes


@dataclass(frozen=True, eq=False, repr=False)
class QuantizedTensor:
    """Values of `shape` in `format`, whose leading axes count as the rows of one matrix.

    `ws.quantize`, `from_parts` and `empty` make one. `data` and `scales` are views of its buffers.
    """

    format: QuantFormat
    shape: tuple[int, ...]
    codes: Tensor  # uint8, of rank 2.
    scale_buffer: Tensor  # float32 or uint8, flat, with its padding.
    amax: Tensor | None = None  # float32 of rank 1, for NVFP4.

    @staticmethod
    def empty(
        shape: Sequence[int], format: str | QuantFormat, *, device: torch.device | str | None = None
    ) -> "QuantizedTensor":
        """Uninitialised buffers, for `out=`."""
        op = "QuantizedTensor.empty"
        shape, format = checked_shape(op, shape), resolve(op, "format", format)
        made = buffers.new_buffers(torch.empty(0, device=device), format, *buffers.as_matrix(shape))
        return QuantizedTensor(format, shape, *made)

    @staticmethod
    def from_parts(
        data: Tensor,
        scales: Tensor,
        format: str | QuantFormat,
        *,
        amax: Tensor | None = None,
        tensor_scale: Tensor | None = None,
        global_scale: Tensor | None = None,
        shape: Sequence[int] | None = None,
    ) -> "QuantizedTensor":
        """Wraps tensors like the attributes of the same names, or their raw bytes, sharing memory where it can.

        `shape` is needed only if the data's rows end in padding, or to give transposed data leading axes.
        NVFP4 takes one of `amax`, the largest magnitude; `tensor_scale`, which multiplies the values; and
        `global_scale`, which divides them. It has one value, or one for each matrix of a stack.
        """
        op = "QuantizedTensor.from_parts"
        format = resolve(op, "format", format)
        checks.require_tensors(op, data=data, scales=scales)
        outer = {"amax": amax, "tensor_scale": tensor_scale, "global_scale": global_scale}
        checks.require_optional_tensors(op, **outer)
        checks.require_dtype(op, "data", data, buffers.DATA_DTYPES[format.element], torch.uint8, torch.int8)
        if data.dim() == 0:
            raise ValueError(f"{op}: data has shape [], expected rank 1 or more")
        data = parts.joined_blocks(data, scales, format)
        if shape is None:
            count, size = buffers.PACKING[format.element]
            shape = (*data.shape[:-1], data.shape[-1] // size * count)
            shape = buffers.as_matrix(shape)[::-1] if format.transposed_data else shape
        shape = checked_shape(op, shape)
        rows, columns = buffers.as_matrix(shape)
        stored = buffers.data_shape(format, rows, columns)
        checks.require_shape(op, "data, as a matrix,", buffers.as_matrix(data.shape), stored)
        for name, part in {"scales": scales, **outer}.items():
            if part is not None and part.device != data.device:
                raise ValueError(f"{op}: {name} is on {part.device}, expected {data.device}, where data is")
        if given := parts.given_amax(op, format, **outer):
            format, amax = parts.stored_amax(op, *given, format, shape)
        scales = buffers.flatten_scales(op, parts.matrix_scales(op, scales, format, shape), format, rows, columns)
        codes = data.detach().view(torch.uint8).contiguous().view(stored)
        return QuantizedTensor(format, shape, codes, scales, amax)

    @property
    def data(self) -> Tensor:
        """The codes in PyTorch's dtype for them, or uint8 for E5M6. `[K, M]` if the format transposes them."""
        codes = (
            self.codes if self.format.transposed_data else self.codes.view(*self.shape[:-1], self.codes.shape[1])
        )
        return codes.view(buffers.DATA_DTYPES[self.format.element])

    @property
    def scales(self) -> Tensor:
        """The scales in the format's layout."""
        return buffers.view_scales(self.scale_buffer, self.format, *buffers.as_matrix(self.shape))

    def scale_grid(self) -> Tensor:
        """`[blocks down, blocks across]` whatever the layout, with no padding. It may be a copy."""
        return buffers.scale_grid(self.scale_buffer, self.format, *buffers.as_matrix(self.shape))

    @property
    def device(self) -> torch.device:
        return self.codes.device

    @property
    def mT(self) -> "QuantizedTranspose":
        """A view with the last two axes swapped, for the products."""
        if len(self.shape) < 2:
            raise ValueError(f"QuantizedTensor.mT: shape is {list(self.shape)}, expected rank 2 or more")
        return QuantizedTranspose(self)

    @property
    def T(self) -> "QuantizedTranspose":
        if len(self.shape) != 2:
            raise ValueError(f"QuantizedTensor.T: shape is {list(self.shape)}, expected rank 2; mT takes more")
        return QuantizedTranspose(self)

    @property
    def nbytes(self) -> int:
        return sum(buffer.numel() * buffer.element_size() for buffer in self.buffers())

    def buffers(self) -> list[Tensor]:
        """The constructor's tensors: what to save for a backward pass, or to send to another rank."""
        return [self.codes, self.scale_buffer] if self.amax is None else [self.codes, self.scale_buffer, self.amax]

    def columns(self, start: int, stop: int) -> "QuantizedTensor":
        """A view of a matrix's columns, for FP8 in blocks of one row whose scales have the column layout."""
        format, (height, width) = self.format, self.format.block
        stored = (format.layout, format.transposed_data, format.transposed_scales, self.amax)
        if stored != ("column", False, False, None) or height != 1 or format.element not in ("e4m3", "e5m2"):
            raise ValueError(f"QuantizedTensor.columns: format is {format}, expected FP8 with the column layout")
        if width == "whole" or start % width != 0:
            raise ValueError(f"QuantizedTensor.columns: start is {start}, expected the start of a block of {width}")
        pitch = round_up(self.shape[0], 4)
        scales = self.scale_buffer[start // width * pitch : round_up(stop, width) // width * pitch]
        return QuantizedTensor(format, (self.shape[0], stop - start), self.codes[:, start:stop], scales)

    def operands(self) -> tuple[Any, ...]:
        return self.format.text, *buffers.as_matrix(self.shape), self.codes, self.scale_buffer, self.amax

    def dequantize(
        self, dtype: torch.dtype = torch.float32, *, keep_hadamard: bool = False, backend: str | None = None
    ) -> Tensor:
        """The values, in `shape`. Their memory is transposed if the data's is."""
        checks.require_result_dtype("dequantize", dtype)
        x = replace(self, format=self.format.replace(hadamard=False)) if keep_hadamard else self
        y = _decode(x, dtype, backend or "")
        y = y.T if self.format.transposed_data else y
        return y if len(self.shape) == 2 else y.view(self.shape)

    def to(self, device: torch.device | str | int, *, non_blocking: bool = False) -> "QuantizedTensor":
        if not isinstance(device, (torch.device, str, int)):
            raise TypeError(f"QuantizedTensor.to: device is {device!r}, expected a device; dequantize gives floats")
        moved = (buffer.to(device, non_blocking=non_blocking) for buffer in self.buffers())
        return QuantizedTensor(self.format, self.shape, *moved)

    def cpu(self) -> "QuantizedTensor":
        return self.to("cpu")

    def cuda(self, device: torch.device | str | int | None = None) -> "QuantizedTensor":
        return self.to("cuda" if device is None else device)

    def __repr__(self) -> str:
        return (
            f"QuantizedTensor(shape={list(self.shape)}, format={self.format}, device={self.device},"
            f" nbytes={self.nbytes})"
        )


@dataclass(frozen=True, eq=False)
class QuantizedTranspose:
    """What `QuantizedTensor.mT` gives: the same buffers, seen with the last two axes swapped."""

    mT: QuantizedTensor

    @property
    def shape(self) -> tuple[int, ...]:
        *leading, rows, columns = self.mT.shape
        return (*leading, columns, rows)

    @property
    def device(self) -> torch.device:
        return self.mT.device

    def dequantize(self, dtype: torch.dtype = torch.float32, **options: Any) -> Tensor:
        return self.mT.dequantize(dtype, **options).mT


def _operands(x: Tensor | QuantizedTensor) -> tuple[Any, ...]:
    return ("", 0, 0, x, None, None) if isinstance(x, Tensor) else x.operands()


def _from_operands(
    format: str, rows: int, columns: int, data: Tensor, scales: Tensor | None, amax: Tensor | None
) -> Any:
    """An operator sees a quantized tensor as a matrix."""
    return QuantizedTensor(parse(format), (rows, columns), data, scales, amax) if scales is not None else data


crosses_as(QuantizedTensor, QuantizedTensor.operands, _from_operands)
crosses_as(Tensor | QuantizedTensor, _operands, _from_operands)


@operator("dequantize")
def _decode(x: QuantizedTensor, dtype: torch.dtype, backend: str) -> Iterator[Tensor]:
    yield (y := x.codes.new_empty(x.shape[::-1] if x.format.transposed_data else x.shape, dtype=dtype))
    native.dequantize(x.format.key, *x.shape, x.codes, x.scale_buffer, x.amax, y, backend)


def _flatten(x: QuantizedTensor) -> tuple[list[Tensor], tuple[str, tuple[int, ...]]]:
    return x.buffers(), (x.format.text, x.shape)


def _flatten_with_keys(x: QuantizedTensor) -> tuple[list[tuple[Any, Tensor]], Any]:
    leaves, context = _flatten(x)
    return list(zip(map(_pytree.GetAttrKey, ("codes", "scale_buffer", "amax")), leaves, strict=False)), context


def _unflatten(leaves: Iterable[Tensor], context: Any) -> QuantizedTensor:
    return QuantizedTensor(parse(context[0]), tuple(context[1]), *leaves)


_pytree.register_pytree_node(
    QuantizedTensor,
    _flatten,
    _unflatten,
    serialized_type_name="warpsmith.QuantizedTensor",
    flatten_with_keys_fn=_flatten_with_keys,
)
_pytree.register_dataclass(QuantizedTranspose, serialized_type_name="warpsmith.QuantizedTranspose")
