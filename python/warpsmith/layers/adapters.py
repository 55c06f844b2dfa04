"""Low-rank adapters, as a tail of a projection's products.

With `S = scale * x @ A.T` and `G = scale * grad @ B`, the forward product gains `S @ B.T` and the input's gradient
`G @ A`, while `A`'s gradient is `G.T @ x` and `B`'s `grad.T @ S`. A projection's adapters stack their `A`s and lay
their `B`s along a diagonal, so that they share those products. No merged weight is ever made.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warpsmith.layers.rows import Operand, Rows
from warpsmith.layers.tape import Slot, Tape
from warpsmith.ops.adapters import Dropout, Factors, dropped_product, pack_adapters, packed_rank
from warpsmith.ops.matmul import Product


class Adapter(NamedTuple):
    #: `[rank, inputs]`, after the experts' axis if there is one.
    a: Slot
    #: `[outputs, rank]`, likewise.
    b: Slot
    rank: int
    #: The first of the projection's outputs that it adds to, and the one after its last.
    start: int
    stop: int
    scale: float
    #: The share of its input that it drops, and a `fresh_state` that decides which.
    dropout: float = 0.0
    random_state: Slot | None = None

    @property
    def mask(self) -> Dropout:
        return Dropout(self.rank, self.dropout, self.a)


class LowRank(NamedTuple):
    """The tensors of a projection's adapters in one pass."""

    #: `[2, ..., ranks, inputs]`, as they are and scaled.
    a: Tensor
    #: `[2, ..., outputs, ranks]`, likewise.
    b: Tensor
    s: Tensor
    random_state: Tensor | None
    g: Any = None


def _spans(adapters: Sequence[Adapter]) -> Iterator[tuple[Adapter, slice]]:
    """Each adapter with its share of the ranks."""
    start = 0
    for adapter in adapters:
        yield adapter, slice(start, start + adapter.rank)
        start += packed_rank(adapter.rank)


def _dropouts(adapters: Sequence[Adapter]) -> list[Dropout]:
    return [adapter.mask for adapter in adapters]


def forward(adapters: Sequence[Adapter], outputs: int, x: Operand, rows: Rows, tape: Tape) -> LowRank:
    inputs = tape.inputs
    pairs = [Factors(inputs[adapter.a], inputs[adapter.b], adapter.start, adapter.scale) for adapter in adapters]
    a, b = pack_adapters(pairs, outputs, tape.dtype)
    slot = next((adapter.random_state for adapter in adapters if adapter.dropout), None)
    state = None if slot is None else inputs[slot]
    if restored := tape.restore("low_rank"):
        return LowRank(a, b, restored[0], state)
    if state is None:
        s = rows.thin_product(x, a[1], True)
    else:
        floats, s = x.floats.to(a.dtype), a.new_empty((rows.count, a.shape[-2]))
        dropped_product("thin", floats, s[: floats.shape[0]], a[1], _dropouts(adapters), state)
        if floats.shape[0] < rows.count:
            s[floats.shape[0] :] = 0
    tape.store("low_rank", s)
    return LowRank(a, b, s, state)


def backward(low: LowRank, grad: Operand, rows: Rows) -> LowRank:
    return low._replace(g=rows.thin_product(grad, low.b[1], False))


def with_input_gradient(adapters: Sequence[Adapter], low: LowRank, product: Product) -> Product:
    """The product of the input's gradient, with the adapters' terms."""
    g = low.g
    if low.random_state is None:
        return product._replace(tail=(g, low.a[0]))
    terms = g.new_empty((g.shape[0], low.a.shape[-1]))  # Their masks keep them out of the product.
    dropped_product("wide", terms, g, low.a[0], _dropouts(adapters), low.random_state)
    return product._replace(residual=terms)


def parameter_gradients(
    adapters: Sequence[Adapter], low: LowRank, x: Operand, grad: Operand, rows: Rows, tape: Tape
) -> None:
    s, g, floats = low.s, low.g, x.floats.to(low.s.dtype)
    if grad.by_token and rows.row_weights is not None:  # `x` has the routing weights in it already.
        s = (s * rows.row_weights[:, None]).to(s.dtype)

    def new_gradient(slot: Slot, *shape: int) -> Tensor:
        return s.new_empty(
            (*rows.stacked, *shape), dtype=g.dtype if tape.dtypes[slot] == g.dtype else torch.float32
        )

    if wanted := [adapter.a for adapter in adapters if tape.wanted[adapter.a]]:
        stacked = new_gradient(wanted[0], g.shape[1], floats.shape[1])
        if low.random_state is None:
            rows.outer(stacked, Operand.plain(g), Operand.plain(floats, x.by_token))
        else:
            dropped_product("factor", floats, g[: floats.shape[0]], stacked, _dropouts(adapters), low.random_state)
    for adapter, span in _spans(adapters):
        if tape.wanted[adapter.a]:
            tape.gradients[adapter.a] = stacked[..., span, :]
        if tape.wanted[adapter.b]:
            columns = Operand.plain(grad.floats[:, adapter.start : adapter.stop].to(g.dtype), grad.by_token)
            tape.gradients[adapter.b] = out = new_gradient(adapter.b, adapter.stop - adapter.start, adapter.rank)
            rows.outer(out, columns, Operand.plain(s[:, span]))
