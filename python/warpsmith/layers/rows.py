"""The rows that a layer multiplies: the tokens themselves, or their slots in order of expert.

A value "by token" has a row for each token. With experts, whatever reads it gathers it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from warpsmith import routing
from warpsmith._core.tensors import round_up
from warpsmith.layers.recipe import Recipe
from warpsmith.layers.reuse import is_reusing
from warpsmith.ops.matmul import LayerGroups, Parts, Product, column_slices, group_sums, weight_gradient
from warpsmith.quant import casts
from warpsmith.quant.tensor import QuantizedTensor

_EXPERT_ALIGNMENT = 128  # Every block's height divides it, so no block spans two experts.
_TOKEN_ALIGNMENT = 32  # An MX block, which Blackwell needs whole, and a multiple of the Hadamard transform's rows.


def padded_tokens(tokens: int) -> int:
    return round_up(tokens, _TOKEN_ALIGNMENT)


@dataclass(slots=True)
class Operand:
    """A matrix in the forms that a layer's products take. Each is dropped after its last use."""

    #: For the product with the weights.
    rowwise: Any
    #: For the weights' gradient.
    columnwise: Any
    #: For adapters and biases.
    floats: Any
    by_token: bool = False
    #: Of a stochastic cast that is still to come.
    random_state: Tensor | None = None

    @staticmethod
    def plain(x: Tensor, by_token: bool = False) -> "Operand":
        return Operand(x, x, x, by_token)

    @staticmethod
    def of_casts(pair: Sequence[Any], floats: Tensor | None, by_token: bool = False) -> "Operand":
        return Operand(pair[0], pair[1], floats, by_token)


class Tokens:
    """One group. `for_weights`, whose gradient sums over the tokens in a recipe's blocks, zeros follow them."""

    gather = row_weights = None
    groups = LayerGroups()
    #: The axes of a weight before its matrix.
    stacked: tuple[int, ...] = ()

    def __init__(
        self, like: Tensor, recipe: Recipe | None, backend: str, for_weights: bool, is_biased: bool = False
    ) -> None:
        self.recipe, self.backend, self.tokens = recipe, backend, like.shape[0]
        pads = for_weights and recipe is not None
        self.count = padded_tokens(self.tokens) if pads else self.tokens
        self._padding = casts.padding_gather(like, 1, self.tokens, self.count) if pads else None
        if is_biased and self._padding is not None:  # The zeros must stay zeros, or they would change scales.
            self.groups = LayerGroups(self._padding.new_full((1,), self.tokens))

    def input(self, x: Tensor, for_product: bool, for_weight: bool) -> Operand:
        if self.recipe is None:
            return Operand.plain(x, True)
        rowwise, columnwise = self.recipe.activations
        formats = rowwise if for_product else None, columnwise if for_weight else None
        return Operand.of_casts(casts.cast(x, *formats, self._padding), x, True)

    def gradient(self, grad: Tensor, for_input: bool, for_weight: bool, state: Tensor | None) -> Operand:
        if self.recipe is None:
            return Operand.plain(grad, True)
        rowwise, columnwise = self.recipe.gradients
        formats = rowwise if for_input else None, columnwise if for_weight else None
        return Operand.of_casts(casts.cast(grad, *formats, self._padding, state), grad, True)

    def thin_product(self, x: Operand, matrix: Tensor, transposed: bool) -> Tensor:
        y = Product(x.floats.to(matrix.dtype), Parts((matrix,), transposed)).floats(matrix.dtype)
        return y if self._padding is None else F.pad(y, (0, 0, 0, self.count - y.shape[0]))

    def to_tokens(self, product: Product, dtype: torch.dtype, weighted: bool = False) -> Tensor:
        """The product's residual is a temporary, and adding to it in place is quicker."""
        total = product.residual if self.recipe is None else None
        y = product.into(total) if total is not None and total.dtype == dtype else product.floats(dtype)
        return y if self._padding is None else y[: self.tokens]

    def outer(self, out: Tensor, left: Operand, right: Operand, accumulate: bool = False) -> None:
        """`out = left.T @ right`."""
        a, b = left.columnwise, right.columnwise
        if self._padding is not None and isinstance(a, Tensor):
            a, b = a[: self.tokens], b[: self.tokens]
        weight_gradient(out, a, b, LayerGroups(), self.backend, accumulate=accumulate)

    def column_sums(self, grad: Operand, dtype: torch.dtype) -> Tensor:
        floats: Tensor = grad.floats
        return floats.sum(0, dtype=dtype if dtype == floats.dtype else torch.float32)


class Routes(NamedTuple):
    """A batch's slots in order of expert."""

    #: `[tokens, K]`, as are `slot_rows`.
    weights: Tensor
    slot_rows: Tensor
    row_tokens: Tensor
    row_experts: Tensor
    ends: Tensor
    #: Without the zeros that follow each expert's rows in a recipe.
    live_ends: Tensor

    @staticmethod
    def of(ids: Tensor, weights: Tensor, experts: int, recipe: Recipe | None) -> "Routes":
        mapping = routing.expert_mapping(ids, experts, alignment=1 if recipe is None else _EXPERT_ALIGNMENT)
        ends = mapping.expert_end
        live_ends = ends if recipe is None else mapping.expert_start + routing.group_count(ids, experts)
        tables = mapping.token_topk_to_pos, mapping.pos_to_token, mapping.pos_to_expert
        return Routes(weights, *tables, ends, live_ends)


class Slots:
    """A group for each expert. `finalize` is as for `moe`."""

    def __init__(self, routes: Routes, recipe: Recipe | None, backend: str, finalize: str) -> None:
        self.routes, self.recipe, self.backend, self.finalize = routes, recipe, backend, finalize
        self.gather, self.count, self.stacked = routes.row_tokens, routes.row_tokens.shape[0], routes.ends.shape
        self.groups = LayerGroups(routes.live_ends, 1 if recipe is None else _EXPERT_ALIGNMENT)
        self._row_weights: Tensor | None = None

    @property
    def row_weights(self) -> Tensor:
        if self._row_weights is None:
            by_slot, routes = self.routes.weights.float().reshape(-1, 1), self.routes
            self._row_weights = routing.expand(by_slot, routes.slot_rows.view(-1, 1), routes.row_experts)[:, 0]
        return self._row_weights

    def input(self, x: Tensor, for_product: bool, for_weight: bool) -> Operand:
        """In a recipe `columnwise` is still rowwise, and `outer` casts it again."""
        if (recipe := self.recipe) is None:
            return Operand.plain(x, True)
        rowwise, kept = recipe.activations[0], recipe.recast[0]
        if recipe.kept != rowwise:
            return Operand.of_casts(
                casts.cast(x, rowwise if for_product else None, kept if for_weight else None), x, True
            )
        both = casts.cast(x, kept if for_product or for_weight else None)[0]
        return Operand(both, both, x, True)

    def gradient(self, grad: Tensor, _for_input: bool, _for_weight: bool, state: Tensor | None) -> Operand:
        if self.recipe is None:
            return Operand.plain(grad, True)
        return Operand(casts.cast(grad, self.recipe.gradients[0], random_state=state)[0], grad, grad, True, state)

    def thin_product(self, x: Operand, matrices: Tensor, transposed: bool) -> Tensor:
        operands = x.floats.to(matrices.dtype), Parts((matrices,), transposed)
        return Product(*operands, self.groups, self.gather if x.by_token else None).floats(matrices.dtype)

    def to_tokens(self, product: Product, dtype: torch.dtype, weighted: bool = False) -> Tensor:
        """Sums each token's rows of the product."""
        slot_rows = self.routes.slot_rows
        shape = slot_rows.shape[0], product.b.outputs
        if self.finalize == "gather":
            out = slot_rows.new_empty(shape, dtype=dtype)
            # Only a backward pass that has cast the weights is short of memory here.
            is_lean = not (weighted or is_reusing())
            return product.reduce(out, slot_rows, self.routes.weights if weighted else None, is_lean)
        sums = slot_rows.new_zeros(shape, dtype=torch.float32 if self.finalize == "scatter_fp32" else dtype)
        return product.scatter(sums, self.gather, self.row_weights if weighted else None).to(dtype)

    def outer(self, out: Tensor, left: Operand, right: Operand, accumulate: bool = False) -> None:
        """`out[e] = left.T @ right` over expert e's rows. At most one of the two is by token."""
        by_token, by_row = (right, left) if right.by_token else (left, right)
        if isinstance(by_row.columnwise, Tensor):  # Only the first operand can be gathered.
            operands = by_token.columnwise, by_row.columnwise, self.groups, self.backend
            gather = self.gather if by_token.by_token else None
            weight_gradient(out.mT if right.by_token else out, *operands, gather=gather, accumulate=accumulate)
        else:
            self._quantized_outer(out, by_token, by_row.columnwise, right.by_token, accumulate)

    def _quantized_outer(
        self, out: Tensor, by_token: Operand, by_row: QuantizedTensor, is_right: bool, accumulate: bool
    ) -> None:
        recipe: Any = self.recipe
        whole, groups = by_token.columnwise, LayerGroups(self.routes.ends, _EXPERT_ALIGNMENT)
        is_input, columns = isinstance(whole, QuantizedTensor), whole.shape[1]
        format = recipe.recast[1] if is_input else recipe.gradients[1]
        # The input's turn comes while one gradient is still to be allocated, so there is more room.
        most = (1024 if is_input else 512) if recipe.is_fp8 else max(columns, 1)
        for start, stop in column_slices(self.count, columns, 1, most):
            source = whole
            if stop - start < columns:
                source = whole.columns(start, stop) if is_input else whole[:, start:stop]
            cast = casts.cast(source, format, None, self.gather, by_token.random_state)[0]
            part = out.narrow(2 if is_right else 1, start, stop - start)
            left, right = (by_row, cast) if is_right else (cast, by_row)
            weight_gradient(part, left, right, groups, self.backend, accumulate=accumulate)
            del cast, left, right

    def column_sums(self, grad: Operand, _dtype: torch.dtype) -> Tensor:
        scale, gather = (self.row_weights, self.gather) if grad.by_token else (None, None)
        return group_sums(grad.floats, scale, gather, self.groups, self.backend)

    def weights_gradient(self, row_dots: Tensor, grad: Tensor, down_bias: Tensor | None) -> Tensor:
        """That of the routing weights, from columns that sum to `<grad, activation @ down>` for each row."""
        weights, slot_rows, _, row_experts, *_ = self.routes
        sums = routing.reduce(row_dots, slot_rows.view(-1, 1)).sum(1).view(slot_rows.shape)
        if down_bias is not None:
            experts = row_experts[slot_rows.clamp(min=0)].clamp(min=0).long()
            sums = sums + torch.where(slot_rows >= 0, (grad @ down_bias.to(grad.dtype).T).gather(1, experts), 0)
        return sums.to(weights.dtype)


Rows = Tokens | Slots
