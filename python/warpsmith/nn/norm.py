"""Norms and softmax."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from warpsmith.ops.norm import add_rms_norm, layer_norm, rms_norm, softmax


def _merged(module: nn.RMSNorm | nn.LayerNorm, name: str, x: Tensor) -> Tensor:
    """`x` with its normalised axes as one."""
    shape = module.normalized_shape
    if x.shape[-len(shape) :] != shape:
        expected = ", ".join(map(str, shape))
        raise ValueError(f"{type(module).__name__}: {name} has shape {list(x.shape)}, expected [..., {expected}]")
    return x.flatten(-len(shape))


def _flat(parameter: Tensor | None) -> Tensor | None:
    return None if parameter is None else parameter.flatten()


def _shaped_like(y: Tensor, x: Tensor) -> Tensor:
    return y if y.dim() == x.dim() else y.view(x.shape)


class _RMSNormBase(nn.RMSNorm):
    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        offset: float = 0.0,
        casting_mode: str | int = "gemma",
    ) -> None:
        self.offset, self.casting_mode = offset, casting_mode
        super().__init__(normalized_shape, eps, elementwise_affine, device, dtype)  # type: ignore[arg-type]

    def reset_parameters(self) -> None:
        """Makes `weight + offset` 1."""
        if self.elementwise_affine:
            nn.init.constant_(self.weight, 1 - self.offset)

    def _weight_and_eps(self) -> tuple[Tensor | None, float]:
        return _flat(self.weight), torch.finfo(torch.float32).eps if self.eps is None else self.eps

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, offset={self.offset}, casting_mode={self.casting_mode!r}"


class RMSNorm(_RMSNormBase):
    """`nn.RMSNorm` on `warpsmith.rms_norm`."""

    def forward(self, x: Tensor) -> Tensor:
        rows = _merged(self, "x", x)
        y = rms_norm(rows, *self._weight_and_eps(), offset=self.offset, casting_mode=self.casting_mode)
        return _shaped_like(y, x)


class AddRMSNorm(_RMSNormBase):
    """`RMSNorm` after a residual add. Returns the normalised sum and the sum."""

    def forward(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        rows = _merged(self, "x", x), _merged(self, "residual", residual)
        y, total = add_rms_norm(*rows, *self._weight_and_eps(), offset=self.offset, casting_mode=self.casting_mode)
        return _shaped_like(y, x), _shaped_like(total, x)


class LayerNorm(nn.LayerNorm):
    """`nn.LayerNorm` on `warpsmith.layer_norm`."""

    def forward(self, input: Tensor) -> Tensor:
        y = layer_norm(_merged(self, "input", input), _flat(self.weight), _flat(self.bias), self.eps)
        return _shaped_like(y, input)


class Softmax(nn.Softmax):
    """`nn.Softmax` on `warpsmith.softmax`, which is fastest along the last axis."""

    dim: int

    def __init__(self, dim: int = -1) -> None:
        if not isinstance(dim, int):
            raise TypeError(f"Softmax: dim is {dim!r}, expected an integer")
        super().__init__(dim)

    def forward(self, input: Tensor) -> Tensor:
        if self.dim in (-1, input.dim() - 1):
            return softmax(input)
        return softmax(input.transpose(self.dim, -1)).transpose(self.dim, -1).contiguous()
