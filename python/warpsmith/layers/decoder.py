"""A whole decoder layer as one step: two residual branches that each begin with a norm."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from warpsmith.layers.attention import SelfAttention
from warpsmith.layers.keeping import Result
from warpsmith.layers.mlp import Mlp, SparseBlock
from warpsmith.layers.norm import Norm
from warpsmith.layers.projection import Projection
from warpsmith.layers.tape import Slot, Tape


def _placed(some: Tensor, rows: Tensor, tape: Tape) -> Tensor:
    """A row for each token, with zeros between those that are given."""
    return some.new_zeros((math.prod(tape.leading), some.shape[1])).index_copy_(0, rows, some)


class DecoderLayer(NamedTuple):
    first_norm: Norm
    #: It stops before `out`, its projection.
    attention: SelfAttention
    out: Projection
    second_norm: Norm
    mlp: Mlp | SparseBlock
    #: The norms that end the two branches, if any do.
    ends: tuple[Norm, Norm] | None = None
    #: Scales both branches.
    multiplier: float = 1.0
    #: The tokens whose result is read, if not all are. The others stop after attention, and give zeros.
    read: Slot | None = None

    def _end(self, index: int, branch: Tensor, tape: Tape) -> Tensor:
        if self.ends:
            branch = self.ends[index].forward(branch, tape)
        return branch if self.multiplier == 1 else branch * self.multiplier

    def _end_backward(self, index: int, grad: Tensor, tape: Tape) -> Tensor:
        if self.multiplier != 1:
            grad = grad * self.multiplier
        return self.ends[index].backward(grad, tape) if self.ends else grad

    def _after_attention(self, heads: Tensor, x: Tensor, tape: Tape) -> Any:
        attended = self._end(0, self.out.forward(heads, tape, "attended"), tape)
        normed, residual = self.second_norm.after_add(attended, x, tape)
        del attended
        y = self.mlp.forward(normed, tape, is_last=not self.ends)
        return None if y is None else residual + self._end(1, y, tape)

    def forward(self, x: Tensor, tape: Tape) -> Any:
        heads = self.attention.forward(self.first_norm.forward(x, tape), tape)
        if self.read is None:
            return self._after_attention(heads, x, tape)
        rows = tape.inputs[self.read]
        y = self._after_attention(heads.index_select(0, rows), x.index_select(0, rows), tape)
        tape.keep(rows)
        return None if y is None else _placed(y, rows, tape)

    def backward(self, grad: Tensor, tape: Tape) -> Any:
        (rows,) = (None,) if self.read is None else tape.take()
        if rows is not None:
            grad = grad.index_select(0, rows)
        inner: Any = self.mlp.backward(self._end_backward(1, grad, tape), tape)
        if inner is None:
            return None
        source, weight = tape.take()
        inner, grad = self.second_norm.gradients(inner, grad, source, weight, tape)
        del source
        inner = self.out.backward(self._end_backward(0, inner, tape), tape)
        if rows is not None:
            inner, grad = _placed(inner, rows, tape), _placed(grad, rows, tape)
        inner = self.attention.backward(inner, tape)
        return None if inner is None else self.first_norm.backward(inner, tape, grad)

    @property
    def is_quantized(self) -> bool:
        mlp = self.mlp.mlp if isinstance(self.mlp, SparseBlock) else self.mlp
        return self.attention.qkv.recipe is not None or mlp.down.recipe is not None

    def result_widths(self, inputs: Sequence[Tensor]) -> dict[Result, int]:
        """The values that each result has for a token."""
        hidden, heads = inputs[0].shape[-1], self.attention.heads
        dense = (self.mlp.gate_up, self.mlp.down) if isinstance(self.mlp, Mlp) else ()
        projections = self.attention.qkv, self.out, *dense
        return {
            "qkv": self.attention.qkv.outputs(inputs),
            "attention": heads.queries * heads.width,
            "attended": hidden,
            "unscaled": sum([each.outputs(inputs) for each in projections if each.magnitudes]),
            "mlp": self.mlp.kept_width(inputs) + (hidden if self.ends else 0),
        }
