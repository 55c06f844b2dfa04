"""DoRA, which scales each output by `c = magnitude / norm(W + scale * B @ A)`. No gradient passes through the norm.

The result is LoRA's plus `(c - 1) * z`, where `z` is LoRA's result without the bias, on the adapter's input. With
dropout that input is not the projection's, so `z` takes a second product. The magnitude's gradient reads `z`.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warpsmith.layers.adapters import Adapter
from warpsmith.layers.tape import Slot, Tape
from warpsmith.ops.adapters import dropout
from warpsmith.ops.matmul import Parts, Product


class Magnitude(NamedTuple):
    #: `[outputs]`, for one of a projection's weights, which is frozen.
    slot: Slot
    #: The places of that weight, and of its only adapter, among the projection's.
    weight: int
    adapter: int


class Scales(NamedTuple):
    """What the backward pass keeps."""

    #: `z`, if a magnitude is trained.
    unscaled: Tensor | None
    #: `c - 1` and the norm of each output, in FP32.
    excess: Tensor
    norms: Tensor


def drops(magnitudes: Sequence[Magnitude], adapters: Sequence[Adapter]) -> bool:
    return any(adapters[each.adapter].dropout for each in magnitudes)


def _norms(weight: Tensor, a: Tensor, b: Tensor, scale: float) -> Tensor:
    """Of each row of `weight + scale * b @ a`, which is never made."""
    with torch.autocast(weight.device.type, enabled=False):
        a, b = a.float(), b.float() * scale
        crossed = 2 * (weight @ a.to(weight.dtype).T).float() + b @ (a @ a.T)
        squares: Tensor = torch.linalg.vector_norm(weight, dim=1, dtype=torch.float32).square()
        return (squares + (crossed * b).sum(1)).sqrt()


def _plus_scaled(y: Tensor, z: Tensor, excess: Tensor) -> Tensor:
    return torch.addcmul(y, z, excess, out=torch.empty_like(z))


def forward(
    magnitudes: Sequence[Magnitude],
    adapters: Sequence[Adapter],
    weights: Callable[[], Sequence[Tensor]],
    product: Product,
    x: Tensor,
    tape: Tape,
    runs: bool,
) -> tuple[Product | None, Scales]:
    """From LoRA's product on `x`, one that has only its output step to take."""
    pairs, has_dropout = [(each, adapters[each.adapter]) for each in magnitudes], drops(magnitudes, adapters)
    (norms,), (z,) = (tape.restore(name) or (None,) for name in ("low_rank", "unscaled"))
    matrices = weights() if norms is None or (has_dropout and z is None) else ()
    if norms is None:
        norms = product.beside.new_ones(product.outputs, dtype=torch.float32)
        for each, adapter in pairs:
            factors = tape.inputs[adapter.a], tape.inputs[adapter.b], adapter.scale
            norms[adapter.start : adapter.stop] = _norms(matrices[each.weight], *factors)
    excess = norms.clone()
    for each, adapter in pairs:
        excess[adapter.start : adapter.stop] = tape.inputs[each.slot]
    excess.div_(norms).sub_(1)
    if z is None and has_dropout:
        tail: Any = product.tail
        z = product.new(product.outputs, tape.dtype).zero_()
        for each, adapter in pairs:
            span, weight = slice(adapter.start, adapter.stop), Parts((matrices[each.weight].to(tape.dtype),), True)
            kept = dropout(x, adapter.mask, tape.inputs[adapter.random_state]) if adapter.dropout else x  # type: ignore[index]
            Product(kept, weight, tail=(tail[0][: x.shape[0]], tail[1][:, span])).into(z[: x.shape[0], span])
    elif z is None:
        z = product._replace(bias=None).floats(tape.dtype)
    tape.store("low_rank", norms)
    tape.store("unscaled", z)
    scales = Scales(z if tape.wants(*[each.slot for each in magnitudes]) else None, excess, norms)
    if not runs:
        return None, scales
    if has_dropout:
        y = _plus_scaled(product.floats(tape.dtype), z, excess)
    else:
        y = _plus_scaled(z, z, excess) if product.bias is None else _plus_scaled(product.bias, z, excess + 1)
    nothing = Parts((y.new_empty((1, y.shape[1], 0)),), True)
    return Product(y.new_empty((y.shape[0], 0)), nothing, product.groups, residual=y), scales


def backward(
    magnitudes: Sequence[Magnitude], adapters: Sequence[Adapter], scales: Scales, grad: Tensor, tape: Tape
) -> Tensor:
    """Gives the magnitudes their gradients. Returns `c * grad`, which is what the adapters get."""
    if scales.unscaled is not None:
        sums = (grad * scales.unscaled[: grad.shape[0]]).sum(0, dtype=torch.float32) / scales.norms
        for slot, _, index in magnitudes:
            if tape.wanted[slot]:
                tape.gradients[slot] = sums[adapters[index].start : adapters[index].stop].to(tape.dtypes[slot])
    return _plus_scaled(grad, grad, scales.excess)


def with_dropped_terms(
    magnitudes: Sequence[Magnitude],
    adapters: Sequence[Adapter],
    weights: Sequence[Tensor],
    excess: Tensor,
    grad: Tensor,
    state: Any,
    product: Product,
) -> Product:
    """The product of the input's gradient, with the terms of the second products."""
    total = product.new(product.outputs, grad.dtype).zero_() if product.residual is None else product.residual
    scaled = torch.mul(grad, excess, out=torch.empty_like(grad))
    for _, weight, index in magnitudes:
        adapter, matrix = adapters[index], Parts((weights[weight].to(grad.dtype),), False)
        term = Product(scaled[:, adapter.start : adapter.stop], matrix).floats(grad.dtype)
        dropout(term, adapter.mask, state, total[: grad.shape[0]])
    return product._replace(residual=total)
