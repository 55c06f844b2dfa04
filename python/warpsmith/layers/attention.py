"""The attention block: one QKV projection, the norms and rotation of q and k, attention, and its projection."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warpsmith._core.operator import unwrapped
from warpsmith._core.tensors import dense_like
from warpsmith.backends import goes_to
from warpsmith.layers.attention_kernels import Kernel
from warpsmith.layers.norm import Norm, rms_norm
from warpsmith.layers.projection import Projection
from warpsmith.layers.tape import Slot, Tape
from warpsmith.ops import norm_rope
from warpsmith.ops.rope import rope_into_op, rope_op

_rope, _rope_into = unwrapped(rope_op), unwrapped(rope_into_op)
_norm_rope, _norm_rope_backward = unwrapped(norm_rope.forward_op), unwrapped(norm_rope.backward_op)


class Heads(NamedTuple):
    """Makes q, k and v, each `[B, H, T, d]`, from a matrix that has them side by side.

    As a step, it has them as its further outputs.
    """

    queries: int
    keys: int
    width: int
    #: The cosines and the sines, unless nothing rotates.
    tables: tuple[Slot, Slot] | None
    #: Those of q and k, which come before the rotation. Without them q and k are rotated where they lie.
    norms: tuple[Norm, Norm] | None = None
    #: A norm is over all heads, not over each.
    spans_heads: bool = False

    def split(self, packed: Tensor, tape: Tape) -> Sequence[Tensor]:
        heads = packed.view(*tape.leading, self.queries + 2 * self.keys, self.width).transpose(1, 2)
        return heads.split_with_sizes((self.queries, self.keys, self.keys), 1)

    def _fuses(self, beside: Tensor, weights: Sequence[Any], tables: Sequence[Tensor]) -> bool:
        """Whether one kernel does a head's norm and rotation. A plug-in for either keeps its calls."""
        if self.spans_heads or not tables or weights[0] is None or weights[1] is None:
            return False
        fits = self.width in norm_rope.WIDTHS and tables[0].shape[-1] in norm_rope.WIDTHS
        return fits and goes_to("rms_norm", beside.device) and goes_to("rope", beside.device)

    def _norm_rows(self, heads: Tensor) -> Tensor:
        return heads.transpose(1, 2).flatten(2) if self.spans_heads else heads.transpose(1, 2)

    def _heads(self, rows: Tensor) -> Tensor:
        return (rows.unflatten(2, (-1, self.width)) if self.spans_heads else rows).transpose(1, 2)

    def make(self, packed: Tensor, tape: Tape) -> Sequence[Tensor]:
        q, k, v = self.split(packed, tape)
        tables = [tape.inputs[slot] for slot in self.tables or ()]
        if self.norms is None:
            tape.keep(None, False, *tables)
            if tables and not tape.restores("qkv"):  # A stored matrix is rotated already.
                _rope_into(q, k, None, None, *tables, False)
            return q, k, v
        weights = [norm.keep(None, tape) for norm in self.norms]
        tape.keep(packed, fuses := self._fuses(q, weights, tables), *tables)
        operands = list(zip((q, k), weights, self.norms, strict=True))
        if fuses:
            q, k = (_norm_rope(x, weight, *tables, *norm[1:]) for x, weight, norm in operands)
            return q, k, v
        q, k = (self._heads(rms_norm(self._norm_rows(x), weight, *norm[1:], "")) for x, weight, norm in operands)
        return (*_rope(q, k, *tables, False, ""), v) if tables else (q, k, v)

    def make_backward(self, grads: Sequence[Tensor], places: Sequence[Tensor], tape: Tape) -> None:
        """From the gradients of q and k, writes those of their parts of the matrix. Either may be in its place."""
        packed, fuses, *tables = tape.take()
        if self.norms is None:
            sources = (None, None) if grads[0] is places[0] else grads[:2]
            if tables:
                _rope_into(*places[:2], *sources, *tables, True)
            elif sources[0] is not None:
                torch._foreach_copy_(list(places[:2]), list(grads[:2]))
            return
        weights = [tape.take()[1] for _ in self.norms][::-1]
        if tables and not fuses:
            grads = _rope(*grads[:2], *tables, True, "")
        for norm, weight, x, grad, place in zip(
            self.norms, weights, self.split(packed, tape), grads, places, strict=False
        ):
            if not fuses:
                rows = self._norm_rows(grad), None, self._norm_rows(x)
                place.copy_(self._heads(norm.gradients(*rows, weight, tape)[1]))
                continue
            grad_weight = _norm_rope_backward(grad, x, weight, *tables, place, *norm[1:])
            if norm.weight is not None and tape.wanted[norm.weight]:
                tape.gradients[norm.weight] = grad_weight

    def forward(self, packed: Tensor, tape: Tape) -> None:
        tape.outputs += self.make(packed, tape)

    def backward(self, _grad: None, tape: Tape) -> Tensor:
        given = tape.output_gradients
        shape = given[0].shape[0] * given[0].shape[2], (self.queries + 2 * self.keys) * self.width
        grad_packed: Tensor = given[0].new_empty(shape)
        places = self.split(grad_packed, tape)
        grads = [
            torch.zeros_like(place) if grad is None else grad for grad, place in zip(given, places, strict=True)
        ]
        places[2].copy_(grads[2])
        self.make_backward(grads, places, tape)
        return grad_packed


def _attend(kernel: Kernel, heads: Sequence[Tensor], tape: Tape) -> Any:
    """The result as a matrix. It is kept, with its log-sum-exp and the kernel's own tensors."""
    own = [tape.inputs[slot] for slot in kernel.slots]
    if restored := tape.restore("attention"):
        out, lse = restored
    else:
        out, lse = kernel.forward([x.transpose(1, 2) for x in heads], own)
        out = out.flatten(2).flatten(0, 1)
    tape.store("attention", out, lse)
    tape.keep(out, lse, *own)
    return out


def _attend_backward(
    kernel: Kernel,
    grad: Tensor,
    kept: Sequence[Tensor],
    heads: Sequence[Tensor],
    places: Sequence[Tensor],
    tape: Tape,
) -> None:
    out, lse, *own = kept
    shape = *tape.leading, heads[0].shape[1], heads[2].shape[3]
    tensors = [x.transpose(1, 2) for x in (*heads, *places)]
    grad_sinks = kernel.backward(
        grad.contiguous().view(shape), (out.view(shape), lse), tensors[:3], own, tensors[3:]
    )
    if kernel.sinks is not None and tape.wanted[kernel.sinks]:
        tape.gradients[kernel.sinks] = grad_sinks


class SelfAttention(NamedTuple):
    """On `[B, T, hidden]`. Without a kernel it stops at q, k and v, which are then its further outputs."""

    qkv: Projection
    heads: Heads
    kernel: Kernel | None = None
    out: Projection | None = None
    #: With a kernel, k and v are its first further outputs, for a cache.
    shows_keys: bool = False

    def forward(self, x: Tensor, tape: Tape) -> Any:
        packed = self.qkv.forward(x, tape, "qkv")
        if self.kernel is None:
            return self.heads.forward(packed, tape)
        heads = self.heads.make(packed, tape)
        tape.keep(packed, *(heads[:2] if self.heads.norms else ()))
        if self.shows_keys:
            tape.outputs += heads[1:]
        out, tape.flows = _attend(self.kernel, heads, tape), True
        del packed, heads
        return out if self.out is None else self.out.forward(out, tape, "attended")

    def backward(self, grad: Any, tape: Tape) -> Any:
        if self.kernel is None:
            return self.qkv.backward(self.heads.backward(None, tape), tape)
        grad = grad if self.out is None else self.out.backward(grad, tape)
        kept, (packed, *normed) = tape.take(), tape.take()
        # The kernel writes straight into the packed gradient, but for what has yet to pass the norms.
        places = self.heads.split(grad_packed := dense_like(packed), tape)
        grads = [*map(torch.empty_like, normed), *places[len(normed) :]]
        heads = *normed, *self.heads.split(packed, tape)[len(normed) :]
        _attend_backward(self.kernel, grad, kept, heads, grads, tape)
        del grad, kept, packed, normed, heads
        for total, of_cache in zip(grads[1:], tape.output_gradients if self.shows_keys else (), strict=False):
            if of_cache is not None:
                total += of_cache
        self.heads.make_backward(grads, places, tape)
        del grads
        return self.qkv.backward(grad_packed, tape)


class Attend(NamedTuple):
    """Attention alone, for a model that makes its own heads. The input is q as `[B, T, H * d]`."""

    kernel: Kernel
    heads: int
    #: Each `[B, H, T, d]`.
    k: Slot
    v: Slot

    def _q(self, x: Tensor, tape: Tape) -> Tensor:
        return torch.unflatten(torch.unflatten(x, 0, tape.leading), 2, (self.heads, -1)).transpose(1, 2)

    def forward(self, x: Tensor, tape: Tape) -> Any:
        k, v = tape.inputs[self.k], tape.inputs[self.v]
        tape.keep(x, k, v)
        return _attend(self.kernel, (self._q(x, tape), k, v), tape)

    def backward(self, grad: Tensor, tape: Tape) -> Tensor:
        kept, (x, k, v) = tape.take(), tape.take()
        grad_x, grad_k, grad_v = map(dense_like, (x, k, v))
        places = self._q(grad_x, tape), grad_k, grad_v
        _attend_backward(self.kernel, grad, kept, (self._q(x, tape), k, v), places, tape)
        tape.gradients[self.k], tape.gradients[self.v] = grad_k, grad_v
        return grad_x
