"""The casts as plain PyTorch expressions, for finite values in whole blocks. A near tie may round the other way."""

import torch
from torch import Tensor

from warpsmith.quant import QuantFormat

_LARGEST = {"e4m3": 448.0, "e2m1": 6.0, "e5m6": 65024.0}
_NVFP4_RANGE = _LARGEST["e4m3"] * _LARGEST["e2m1"]


def _as_blocks(x: Tensor, format: QuantFormat) -> Tensor:
    """`[blocks down, height, blocks across, width]`."""
    height, width = (size if side == "whole" else side for side, size in zip(format.block, x.shape, strict=True))
    return x.view(x.shape[0] // height, height, x.shape[1] // width, width)


def _power_of_two(exponents: Tensor) -> Tensor:
    return (exponents.int() << 23).view(torch.float32)


def _hadamard(x: Tensor, signs: int) -> Tensor:
    index = torch.arange(16, device=x.device)
    shared = index[:, None] & index
    odd = (shared ^ shared >> 1 ^ shared >> 2 ^ shared >> 3 ^ torch.full_like(index, signs) >> index) & 1
    return ((0.25 - 0.5 * odd).to(x.dtype) @ x.view(-1, 16, x.shape[1])).view(x.shape)


def _encode(values: Tensor, format: QuantFormat) -> Tensor:
    if format.element == "e4m3":
        return values.to(torch.float8_e4m3fn).contiguous()
    if format.element == "e2m1":
        size = values.abs()
        place = torch.where(size < 2, 2 * size, torch.where(size < 4, size + 2, size / 2 + 4))
        place = (place + torch.rand_like(place)).floor() if format.stochastic else place.round()
        codes = place.clamp_max(7).int() + 8 * (values < 0)
        return (codes[:, ::2] | codes[:, 1::2] << 4).to(torch.uint8).contiguous()
    c = (((values.half().view(torch.int16).int() & 0xFFFF) + 8) >> 4).unflatten(1, (-1, 8)).unbind(2)
    words = (
        c[0] << 20 | c[1] << 8 | c[2] >> 4,
        c[2] << 28 | c[3] << 16 | c[4] << 4 | c[5] >> 8,
        c[5] << 24 | c[6] << 12 | c[7],
    )
    return torch.stack(words, 2).flatten(1)


def _decode(codes: Tensor, format: QuantFormat) -> Tensor:
    if format.element == "e4m3":
        return codes.view(torch.float8_e4m3fn).float()
    if format.element == "e2m1":
        nibbles = codes[:, :, None] >> torch.arange(0, 8, 4, dtype=torch.uint8, device=codes.device)
        place = (nibbles & 7).float()
        size = torch.where(place < 4, place / 2, torch.where(place < 6, place - 2, 2 * place - 8))
        return torch.where(nibbles & 8 == 0, size, -size).flatten(1)
    a, b, c = codes.view(torch.int32).unflatten(1, (-1, 3)).unbind(2)
    fields = (a >> 20, a >> 8, a << 4 | b >> 28 & 15, b >> 16, b >> 4, b << 8 | c >> 24 & 255, c >> 12, c)
    return (torch.stack(fields, 2) << 4).short().view(torch.float16).flatten(1).float()


def cast(x: Tensor, format: QuantFormat) -> tuple[Tensor, ...]:
    """The codes, the scales and any amax, which as bytes are the buffers of a `QuantizedTensor`."""
    x = _hadamard(x, format.hadamard_signs) if format.hadamard else x
    blocks, largest, tensor_amax = _as_blocks(x.float(), format), _LARGEST[format.element], []
    amax = blocks.abs().amax((1, 3), keepdim=True)
    if format.rule == "amax":
        stored = scales = amax.clamp_min(1e-4) / largest
    elif format.rule == "nvfp4":
        tensor_amax = [x.abs().amax().float().view(1)]
        stored = (amax * (_LARGEST["e4m3"] / tensor_amax[0])).to(torch.float8_e4m3fn)
        scales = stored.float() * (tensor_amax[0] / _NVFP4_RANGE)
    else:
        bits = (
            (amax / largest).view(torch.int32) + 0x7FFFFF if format.rule == "mx" else (amax / 4).view(torch.int32)
        )
        stored = (bits >> 23).to(torch.uint8)
        scales = _power_of_two(stored)
    values, grid = (blocks * scales.reciprocal()).view(x.shape), stored[:, 0, :, 0]
    grid = grid.T if format.transposed_scales else grid
    if format.layout == "swizzled":
        grid = grid.view(grid.shape[0] // 128, 4, 32, -1, 4).transpose(1, 3)
    return _encode(values.T if format.transposed_data else values, format), grid.flatten(), *tensor_amax


def cast_back(format: QuantFormat, codes: Tensor, scales: Tensor, amax: Tensor | None = None) -> Tensor:
    """The FP32 values of a `QuantizedTensor`'s buffers, where nothing is transposed and the layout is `row`."""
    values = _decode(codes, format)
    blocks = _as_blocks(values, format)
    if amax is not None:
        scales = scales.view(torch.float8_e4m3fn).float() * (amax / _NVFP4_RANGE)
    elif format.scale_type == "e8m0":
        scales = _power_of_two(scales)
    return (blocks * scales.view(blocks.shape[0], 1, -1, 1)).view(values.shape)


def swiglu(x: Tensor) -> Tensor:
    gate, up = x.float().chunk(2, 1)
    return gate * gate.sigmoid() * up


def swiglu_backward(x: Tensor, grad_y: Tensor, slots: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The weighted activation and the gradients of `x` and `weights`, in FP32. Every slot has a row."""
    gate, up = x.chunk(2, 1)
    activation, weight, sigmoid = swiglu(x), weights.view(-1, 1)[slots], gate.sigmoid()
    shared = grad_y * weight * sigmoid
    grad_x = torch.cat([shared * up * (1 + gate * (1 - sigmoid)), shared * gate], 1)
    grad_weights = weights.new_zeros(weights.numel()).index_put((slots,), (grad_y * activation).sum(1))
    return activation * weight, grad_x, grad_weights.view(weights.shape)
