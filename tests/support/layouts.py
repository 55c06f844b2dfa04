"""The same values in awkward memory. Gaps hold NaN, or a target that is no class, so a stray read shows."""

import torch


def _filled(x, shape):
    return torch.full(shape, torch.nan if x.is_floating_point() else 10**9, dtype=x.dtype, device=x.device)


def transposed(x):
    axes = list(reversed(range(x.dim())))
    return x.permute(axes).contiguous().permute(axes)


def every_other_column(x):
    return _filled(x, (*x.shape[:-1], 2 * x.shape[-1]))[..., ::2].copy_(x)


def padded(x):
    """A gap after each axis, of a size that keeps the rows aligned."""
    return _filled(x, [size + 8 for size in x.shape])[tuple(slice(size) for size in x.shape)].copy_(x)


def offset_columns(x):
    return _filled(x, (*x.shape[:-1], x.shape[-1] + 5))[..., 3:-2].copy_(x)


def misaligned(x):
    return _filled(x, (x.numel() + 1,))[1:].view(x.shape).copy_(x)


LAYOUTS = (transposed, every_other_column, padded, offset_columns, misaligned)


def in_layout(layout, inputs):
    return {name: layout(x) if isinstance(x, torch.Tensor) and x.dim() else x for name, x in inputs.items()}
