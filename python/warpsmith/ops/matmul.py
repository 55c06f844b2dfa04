"""Every matrix product, as plain functions and records with no autograd and no dispatcher.

Given fake or meta tensors they only allocate. What no kernel fuses runs here in separate steps. On a card with no
tuned kernel of ours, `matmul_routes.py` sends what it can to PyTorch's.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from warpsmith._core.native import native
from warpsmith._core.tensors import is_fake
from warpsmith.ops import matmul_routes as routes
from warpsmith.ops import matmul_torch
from warpsmith.ops.glu import Glu, glu_options
from warpsmith.ops.matmul_gradient import group_sums, weight_gradient
from warpsmith.ops.matmul_operands import (
    MOST_PARTS,
    Groups,
    LayerGroups,
    Operand,
    Parts,
    Stack,
    by_rows,
    floats_workspace,
    run_quantized,
    torch_product,
    wire,
)
from warpsmith.quant import casts
from warpsmith.quant.buffers import as_matrix
from warpsmith.quant.tensor import QuantizedTensor

__all__ = [
    "Groups",
    "LayerGroups",
    "Parts",
    "Product",
    "Stack",
    "by_rows",
    "column_slices",
    "floats_workspace",
    "group_sums",
    "suits_hopper",
    "weight_gradient",
]

#: A temporary of more bytes, beside FP8 operands, is made some columns at a time.
LARGEST_WHOLE_BYTES = 64 << 20
_REDUCED_COLUMNS = 768


def column_slices(rows: int, columns: int, item_bytes: int, most: int) -> Iterator[tuple[int, int]]:
    """The start and stop of `most` columns at a time if a temporary of this shape is large, or else of all."""
    step = max(most if rows * columns * item_bytes > LARGEST_WHOLE_BYTES else columns, 1)
    return ((start, min(start + step, columns)) for start in range(0, columns, step))


def suits_hopper(a: Tensor, weight: Tensor) -> bool:
    """Whether `a @ weight.T` would run on the `sm90` kernel. It is as fast as cuBLAS, and the others are not."""
    return a.is_cuda and not is_fake(a) and native.suits_hopper(a, weight)


class Product(NamedTuple):
    """Row `r` of group `e` is `alpha[e] * a[gather[r]] @ b[e] + s[r] @ t[e] + bias[e]`, with `s, t = tail`."""

    a: Operand
    b: Stack | Parts
    groups: Groups = Groups()
    gather: Tensor | None = None
    bias: Tensor | None = None  # [E, N], or with one group [N].
    alpha: Tensor | None = None
    backend: str = ""
    tail: tuple[Tensor, Tensor] | None = None  # [R, r], and [r, N] or [E, r, N].
    residual: Tensor | None = None  # [R, N], which `floats` and `into` add. It may be `into`'s `out`.
    columns: tuple[int, int] | None = None  # The start, a multiple of 128, and stop of those of a Stack to use.

    @property
    def outputs(self) -> int:
        return self.b.outputs if self.columns is None else self.columns[1] - self.columns[0]

    @property
    def rows(self) -> int:
        shape = (self.a if self.gather is None else self.gather).shape
        return shape[0] if len(shape) <= 2 else as_matrix(shape)[0]

    @property
    def beside(self) -> Tensor:
        return self.a.codes if isinstance(self.a, QuantizedTensor) else self.a

    def new(self, columns: int, dtype: torch.dtype) -> Tensor:
        return self.beside.new_empty((self.rows, columns), dtype=dtype)

    def floats(self, dtype: torch.dtype) -> Tensor:
        a, b = self.a, self.b
        if isinstance(b, Parts) and self._is_dense() and self.tail is None and self.residual is None:
            weight = b.tensors[0]
            # The commonest product, in the call that costs the host least. Autocast could change its dtype.
            is_plain = len(b.tensors) == 1 and weight.dim() == 2
            if is_plain and isinstance(a, Tensor) and a.dtype == dtype and not torch._C._is_any_autocast_enabled():
                return F.linear(a, weight if b.transposed else weight.T, self.bias)
        if route := self._route(dtype):
            return self._hand_over(route, None)
        return self._into(self.new(self.outputs, dtype))

    def into(self, out: Tensor) -> Tensor:
        route = self._route(out.dtype)
        return self._hand_over(route, out) if route else self._into(out)

    def _into(self, out: Tensor) -> Tensor:
        if is_fake(out):
            return out
        a, b = self.a, self.b
        if isinstance(b, Stack):
            if not self._launch(native.matmul, (out,)):
                self._in_steps(out)
        elif not isinstance(a, Tensor):
            self._replace(a=a.dequantize(b.tensors[0].dtype)).into(out)
        elif self._is_dense():
            is_plain = len(b.tensors) == 1 and self.tail is None
            if is_plain or out.dtype != a.dtype or not self._launch(native.matmul, (out,)):
                self._through_torch(out, a, b)
        elif out.dtype != a.dtype:
            product = self._replace(residual=None).floats(a.dtype)
            out.copy_(product if self.residual is None else self.residual + product)
        elif not self._launch(native.matmul, (out,)):
            self._in_steps(out)
        return out

    def scatter(self, out: Tensor, targets: Tensor, row_scale: Tensor | None) -> Tensor:
        """Adds `row_scale[r]` times row `r` to `out[targets[r]]`."""
        dtype, output = out.dtype, (targets, row_scale, out)
        if dtype == torch.float32:
            dtype = self._dtype(dtype if self.bias is None else self.bias.dtype)
        if not is_fake(out) and (self._route(dtype, True) or not self._launch(native.matmul_scatter, output)):
            self._finish(native.matmul_scatter, output, dtype)
        return out

    def reduce(self, out: Tensor, slot_rows: Tensor, weights: Tensor | None, is_lean: bool = True) -> Tensor:
        """Writes each token's sum of `weights[t, k]` times row `slot_rows[t, k]`.

        If it `is_lean`, FP8 operands make their rows some columns at a time, which is slower.
        """
        if is_fake(out):
            return out
        columns, b = self.outputs, self.b
        # Other weights would be decoded or transposed again for each slice.
        format = b.values.format if isinstance(b, Stack) else None
        is_fp8 = format is not None and format.block == (128, 128) and format.transposed_data != b.transposed
        most = _REDUCED_COLUMNS if is_lean and is_fp8 and not self._route(out.dtype) else columns
        for start, stop in column_slices(self.rows, columns, out.element_size(), most):
            product, part = self, out
            if stop - start < columns:
                bias = None if self.bias is None else self.bias[..., start:stop]
                tail = None if self.tail is None else (self.tail[0], self.tail[1][..., start:stop])
                product, part = self._replace(bias=bias, tail=tail, columns=(start, stop)), out[:, start:stop]
            native.reduce_forward(part, product.floats(out.dtype), slot_rows, weights, None, None, "")
        return out

    def glu(self, glu: Glu, dtype: torch.dtype, keeps: bool) -> tuple[Tensor, Tensor | None]:
        """The activation, and if it `keeps` that, the product."""
        width = self.outputs
        y = self.new(width // 2, dtype)
        if self._route(dtype):
            product = self._finish(native.matmul_glu, (y, None, *glu_options(glu)), dtype)
            return y, product if keeps else None
        kept = self.new(width, dtype) if keeps else None
        if is_fake(y) or self._launch(native.matmul_glu, output := (y, kept, *glu_options(glu)), glu):
            return y, kept
        if glu.has_kernel:
            glu.forward(self.into(self.new(width, dtype) if kept is None else kept), y)
        else:
            self._finish(native.matmul_glu, output, dtype)
        return y, kept

    def glu_quantize(self, glu: Glu, y: QuantizedTensor, kept: QuantizedTensor | None) -> None:
        """Writes the casts of what `glu` gives, in the bias's dtype or else bfloat16."""
        if is_fake(y.codes):
            return
        output = *wire(y), *casts.Target.of(kept), *glu_options(glu)
        dtype = self._dtype(torch.bfloat16 if self.bias is None else self.bias.dtype)
        fuses = isinstance(self.b, Stack) and not self._route(dtype)
        if fuses and self._launch(native.matmul_glu_quantize, output, glu):
            return
        for floats, cast in zip(self.glu(glu, dtype, kept is not None), (y, kept), strict=True):
            if floats is not None and cast is not None:
                casts.cast_into(floats, [cast])

    def exponentials_quantize(self, target: Tensor, powers: QuantizedTensor, runs: Tensor, picked: Tensor) -> None:
        """As `output::ExponentialsCast` of include/warpsmith/matmul.hpp."""
        self._launch(native.matmul_exponentials_quantize, (target, *wire(powers), runs, picked), must=True)

    def glu_backward(
        self, glu: Glu, preactivation: Tensor, row_scale: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """For `row_scale * glu(preactivation)`, whose upstream gradient is the product.

        Returns the preactivation's gradient, that scaled activation, and columns that sum to row_scale's gradient.
        """
        width, dtype = self.outputs, preactivation.dtype
        if self.residual is not None and self.residual.dtype != dtype:
            return self._replace(residual=self.residual.to(dtype)).glu_backward(glu, preactivation, row_scale)
        grad, y = self.new(2 * width, dtype), self.new(width, dtype)
        dots = None if row_scale is None else casts.new_row_dots(y, self.rows, width)
        output = preactivation, row_scale, grad, y, dots, *glu_options(glu)
        route = self._route(dtype)
        if is_fake(y) or (not route and self._launch(native.matmul_glu_backward, output, glu)):
            return grad, y, dots
        if glu.has_kernel and row_scale is None and self.groups.bounds is None and not route:
            glu.backward(self.floats(dtype), preactivation, grad, y)
        else:
            self._finish(native.matmul_glu_backward, output, dtype)
        return grad, y, dots

    def _dtype(self, otherwise: torch.dtype) -> torch.dtype:
        return self.b.tensors[0].dtype if isinstance(self.b, Parts) else otherwise

    def _is_dense(self) -> bool:
        return self.groups.bounds is None and self.gather is None and self.alpha is None and not self.backend

    def _route(self, dtype: torch.dtype, scales_sums: bool = False) -> routes.Route | None:
        """None if the product is for a kernel of ours, or is dense floats."""
        a, b, groups = self.a, self.b, self.groups
        if groups.bounds is None and isinstance(b, Parts):
            return None
        op, beside = ("grouped_mm", b.tensors[0]) if isinstance(b, Parts) else ("scaled_mm", b.values.codes)
        card = routes.untuned_card(op, self.backend, beside)
        if not card or dtype != torch.bfloat16 or self.alpha is not None or self.columns is not None:
            return None
        if isinstance(b, Parts) and self.residual is not None:  # Such terms are thin, and our kernel adds in place.
            return None
        is_layers = isinstance(groups, LayerGroups)
        needs_sums = not is_layers and (scales_sums or self.bias is not None or self._has_steps())
        may_decode = (
            is_layers and isinstance(b, Stack) and routes.repays_decoding(card, b.values, groups, self.rows)
        )
        return routes.taken(
            op, routes.product_route(card, a, b, groups, self.gather, needs_sums), may_decode, a.device
        )

    def _has_steps(self) -> bool:
        """Whether `_in_steps` has anything to take off."""
        has_parts = isinstance(self.b, Parts) and len(self.b.tensors) > 1
        return has_parts or self.tail is not None or self.residual is not None

    def _hand_over(self, route: routes.Route, out: Tensor | None) -> Tensor:
        a, b, bfloat16 = self.a, self.b, torch.bfloat16
        if route is routes.DECODED and isinstance(b, Stack):
            a = a.to(bfloat16) if isinstance(a, Tensor) else a.dequantize(bfloat16)
            floats = self._replace(a=a, b=b.decoded(self.groups.number))
            return floats.floats(bfloat16) if out is None else floats.into(out)
        if not self._has_steps():
            return matmul_torch.product(a, b, self.groups, self.gather, self.bias, out, route.widens)
        self._in_steps(out := self.new(self.outputs, bfloat16) if out is None else out)
        return out

    def _launch(
        self, entry: Callable[..., int], output: tuple[Any, ...], glu: Glu | None = None, must: bool = False
    ) -> bool:
        """Runs the whole product as one kernel, unless C++ finds separate steps quicker or has no such kernel."""
        a, b, groups, gather, bias, alpha, backend, tail, residual, columns = self
        if isinstance(b, Parts) and (len(b.tensors) > MOST_PARTS or not isinstance(a, Tensor)):
            return False
        has_steps = tail is not None or residual is not None
        s, t = (None, None) if tail is None else self._laid_out(*tail)
        # The binding's record `Call`, but for its last three members.
        call = *output, *wire(a), *b.wire(columns), *groups, gather, bias, alpha, s, t, residual
        if isinstance(b, Stack):
            unless_slower = not must and (has_steps or (glu is not None and not glu.is_silu))
            shapes = len(output), b.values.format.text, b.values.shape, a.shape, self.rows
            return run_quantized(entry, (*call, unless_slower, backend), b.values.codes, shapes)
        unless_slower = not must and (has_steps or len(b.tensors) > 1 or self._is_dense())
        workspace = None if groups.bounds is None else floats_workspace(b.tensors[0])
        return not entry(*call, unless_slower, backend, workspace)

    def _laid_out(self, s: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
        """The tail in the kernel's dtype, and on a GPU as TMA loads it: like the weights, in rows of 16 bytes."""
        b, dtype = self.b, self._dtype(torch.bfloat16)
        if s.dtype != dtype or t.dtype != dtype:
            s, t = s.to(dtype), t.to(dtype)
        if isinstance(b, Stack) and t.dim() == 2:
            t = t[None]
        if not s.is_cuda:
            return s, t
        if spare := -s.shape[1] % 8:
            s, t = F.pad(s, (0, spare)), F.pad(t, (0, 0, 0, spare))
        if isinstance(b, Parts):
            along_k = b.transposed == (b.tensors[0].stride(-1) == 1)
        else:  # The FP8 kernel's weights always lie along K. Others are decoded as they are stored.
            along_k = b.values.format.scale_type == "float32" or b.transposed != b.values.format.transposed_data
        if not along_k:
            return by_rows(s), t if t.stride(-1) == 1 else t.contiguous()
        return by_rows(s), t if t.stride(-2) == 1 else t.mT.contiguous().mT

    def _finish(self, entry: Callable[..., int], output: tuple[Any, ...], dtype: torch.dtype) -> Tensor:
        """An output step by itself: that of a product with nothing to sum, whose residual is this one, returned."""
        rows = self.floats(dtype)
        nothing = Parts((rows.new_empty((self.groups.number, rows.shape[1], 0)),), True)
        Product(self.new(0, dtype), nothing, self.groups, backend=rows.device.type, residual=rows)._launch(
            entry, output, must=True
        )
        return rows

    def _in_steps(self, out: Tensor) -> None:
        """Takes off the tail, the parts or the residual, whichever comes first, and tries again."""
        a, b, residual = self.a, self.b, self.residual
        if self.tail is not None:
            s, t = self.tail
            t = t[None] if t.dim() == 2 else t
            self._replace(tail=None).into(out)
            Product(s.to(out.dtype), Parts((t.to(out.dtype),), False), self.groups, residual=out).into(out)
        elif isinstance(a, Tensor) and isinstance(b, Parts) and len(b.tensors) > 1:
            for part, span in b.spans():
                one = self._replace(b=Parts((part,), b.transposed))
                if b.transposed:
                    bias, addend = (None if x is None else x[..., span] for x in (self.bias, residual))
                    one._replace(bias=bias, residual=addend).into(out[:, span])
                else:
                    (one._replace(bias=None, residual=out) if span.start else one)._replace(a=a[:, span]).into(out)
        else:
            assert residual is not None
            plain = self._replace(residual=None)
            is_out = residual.data_ptr() == out.data_ptr()
            torch.add(plain.floats(out.dtype) if is_out else plain.into(out), residual, out=out)

    def _through_torch(self, out: Tensor, a: Tensor, b: Parts) -> None:
        addend = self.bias if self.residual is None else self.residual
        if self.bias is not None and self.residual is not None:
            addend = torch.add(self.residual, self.bias, out=out)
        for part, span in b.spans():
            weight = part if part.dim() == 2 else part[0]
            if len(b.tensors) == 1:
                torch_product(out, a, weight.T if b.transposed else weight, addend)
            elif b.transposed:
                torch_product(out[:, span], a, weight.T, None if addend is None else addend[..., span])
            else:
                torch_product(out, a[:, span], weight, out if span.start else addend)
        if self.tail is not None:
            s, t = self.tail
            torch_product(out, s.to(a.dtype), (t if t.dim() == 2 else t[0]).to(a.dtype), out)
