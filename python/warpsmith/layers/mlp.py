"""`down(glu(gate_up(x)))`, dense or with a pair of matrices for each expert.

Only the input and the first product are kept: the backward pass works the activation out again, and with it the
routing weights' gradient, since `<grad, activation @ down> = <grad @ down.T, activation>`. Its steps come in the
order in which the largest tensors overlap least, and each is dropped after its last use.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warpsmith import routing
from warpsmith.layers.adapters import LowRank
from warpsmith.layers.projection import Projection, kept_input
from warpsmith.layers.rows import Operand, Routes, Rows, Slots, Tokens
from warpsmith.layers.tape import Slot, Tape
from warpsmith.ops.glu import Glu
from warpsmith.ops.matmul import Product, by_rows
from warpsmith.quant import casts
from warpsmith.quant.glu_gradients import fuses_glu_backward
from warpsmith.routing.choice import gate_backward_op


class _GluGradients(NamedTuple):
    preactivation: Operand
    #: The activation, times its row's routing weight.
    activation: Operand
    #: Columns that sum to the gradient of each row's routing weight.
    row_dots: Any
    down_adapters: LowRank | None


class Mlp(NamedTuple):
    """As a step, it is dense. Both projections have the same recipe."""

    gate_up: Projection
    down: Projection
    glu: Glu

    def _activate(self, product: Product, tape: Tape) -> tuple[Operand, Any]:
        """The activation, and the preactivation if the backward pass or its replay reads that."""
        recipe, keeps = self.down.recipe, tape.keeps or tape.stores("mlp")
        if recipe is None:
            activation, preactivation = product.glu(self.glu, tape.dtype, keeps)
            return Operand.plain(activation), preactivation
        shape = product.rows, product.b.outputs
        cast = casts.empty(product.beside, recipe.activations[0], (shape[0], shape[1] // 2))
        kept = casts.empty(product.beside, recipe.kept, shape) if keeps else None
        product.glu_quantize(self.glu, cast, kept)
        if not self.down.adapters or (tape.restores("low_rank") and not self.down.magnitudes):
            return Operand(cast, None, None), kept
        # Decoding moves fewer bytes than writing floats from the product and casting those.
        return Operand(cast, None, casts.decode_into(cast, product.new(cast.shape[1], tape.dtype))), kept

    def on_rows(self, x: Tensor, rows: Rows, tape: Tape, is_last: bool = False) -> Any:
        """If it `is_last` of a layer, the backward pass has no use for its result, and a replay returns None."""
        restored, y = tape.restore("mlp"), None
        product = self.gate_up.product_of(x, rows, tape, runs=not restored)
        if restored:
            activation, (preactivation, y) = Operand(None, None, None), restored
        else:
            activation, preactivation = self._activate(product, tape)
        del product
        tape.keep(preactivation)
        tape.flows = True  # The activation's backward pass is the epilogue of the product that gives its gradient.
        runs = y is None and not (is_last and tape.is_replay)
        product = self.down.product(activation, rows, tape, runs)
        if runs:
            y = rows.to_tokens(product, tape.dtype, weighted=True)
        tape.store("mlp", preactivation, None if is_last else y)
        return y

    def _casts_as_it_goes(self, width: int) -> bool:
        """Whether one kernel does the activation's backward pass and the casts of its results."""
        recipe: Any = self.down.recipe
        if recipe.activations[1] != recipe.gradients[1] and not recipe.is_fp8:
            return False
        return fuses_glu_backward(recipe.kept, recipe.gradients[0], recipe.gradients[1], width, self.glu)

    def _glu_backward(self, grad: Operand, rows: Rows, tape: Tape, state: Tensor | None, for_dots: bool) -> Any:
        product: Any
        product, low = self.down.input_product(grad, rows, tape)
        (preactivation,), recipe, scale = tape.take(), self.down.recipe, rows.row_weights
        if recipe is None:
            inner, activation, dots = product.glu_backward(self.glu, preactivation, scale)
            return _GluGradients(Operand.plain(inner), Operand.plain(activation), dots, low)
        # Each pair is for the preactivation's gradient, and for the activation.
        columnwise = self.gate_up.trains_weights(tape), self.down.trains_weights(tape)
        floats = bool(self.gate_up.adapters) or tape.wants(*self.gate_up.biases), self.down.trains_adapters(tape)
        if self._casts_as_it_goes(product.b.outputs):
            if product.residual is not None:  # The terms of adapters with dropout.
                product = product._replace(residual=product.residual.bfloat16())
            targets = *recipe.gradients, recipe.activations[1]
            operands = self.glu, product.floats(torch.bfloat16), preactivation, targets, scale
            del product
            rowwise, pair, (inner, y), dots = casts.glu_backward_cast(
                *operands, columnwise=columnwise, floats=floats, dots=for_dots, may_overwrite=tape.may_overwrite
            )
            return _GluGradients(Operand(rowwise, pair[0], inner), Operand(None, pair[1], y), dots, low)
        preactivation = preactivation.dequantize(torch.bfloat16)
        inner, y, dots = product.glu_backward(self.glu, preactivation, scale)
        del product, preactivation
        activation = Operand(
            None, casts.cast(y, recipe.activations[1] if columnwise[1] else None)[0], y if floats[1] else None
        )
        del y
        formats = (
            recipe.gradients[0] if self.gate_up.wants_input(tape) else None,
            recipe.gradients[1] if columnwise[0] else None,
        )
        pair = casts.cast(inner, *formats, random_state=state)
        return _GluGradients(Operand.of_casts(pair, inner if floats[0] else None), activation, dots, low)

    def backward_on_rows(self, grad: Tensor, rows: Rows, tape: Tape, for_dots: bool = False) -> tuple[Any, Any]:
        """The input's gradient, and with `for_dots` columns that sum to that of each row's routing weight."""
        outer_state, inner_state = self.down.random_states(grad)
        outer = rows.gradient(grad, True, self.down.trains_weights(tape), outer_state)
        inner, activation, dots, down_adapters = self._glu_backward(outer, rows, tape, inner_state, for_dots)
        product, adapters = self.gate_up.input_product(inner, rows, tape)
        grad_x = None if product is None else rows.to_tokens(product, tape.dtype)
        del product
        self.gate_up.parameter_gradients(kept_input(tape), inner, adapters, rows, tape)
        del inner
        self.down.parameter_gradients(activation, outer, down_adapters, rows, tape)
        return grad_x, dots

    def _tokens(self, like: Tensor, tape: Tape, is_biased: bool = False) -> Tokens:
        for_weights = self.gate_up.trains_weights(tape) or self.down.trains_weights(tape)
        return Tokens(like, self.down.recipe, self.down.backend, for_weights, is_biased)

    def forward(self, x: Tensor, tape: Tape, is_last: bool = False) -> Any:
        return self.on_rows(x, self._tokens(x, tape, bool(self.gate_up.biases)), tape, is_last)

    def backward(self, grad: Tensor, tape: Tape) -> Any:
        return self.backward_on_rows(by_rows(grad.to(tape.dtype)), self._tokens(grad, tape), tape)[0]

    def kept_width(self, inputs: Sequence[Tensor]) -> int:
        """The values that it keeps for each token, beside its input."""
        return self.gate_up.outputs(inputs)


def _routed(mlp: Mlp, x: Tensor, ids: Tensor, weights: Tensor, finalize: str, tape: Tape, is_last: bool) -> Any:
    down = mlp.down
    routes = Routes.of(ids, weights, down.experts(tape.inputs), down.recipe)
    y = mlp.on_rows(by_rows(x), Slots(routes, down.recipe, down.backend, finalize), tape, is_last)
    tape.keep(tape.inputs[down.biases[0]] if down.biases else None, *routes)
    return y


def _routed_backward(mlp: Mlp, grad: Tensor, finalize: str, for_weights: bool, tape: Tape) -> tuple[Any, Any]:
    """The gradients of the input and of the routing weights."""
    (down_bias, *routes), grad = tape.take(), by_rows(grad.to(tape.dtype))
    rows = Slots(Routes(*routes), mlp.down.recipe, mlp.down.backend, finalize)
    grad_x, dots = mlp.backward_on_rows(grad, rows, tape, for_weights)
    return grad_x, rows.weights_gradient(dots, grad, down_bias) if for_weights else None


class Experts(NamedTuple):
    """Each token's weighted sum over the experts that the caller has chosen."""

    mlp: Mlp
    #: `[tokens, K]`, as are the weights.
    ids: Slot
    weights: Slot
    finalize: str = "gather"

    def forward(self, x: Tensor, tape: Tape) -> Any:
        return _routed(self.mlp, x, tape.inputs[self.ids], tape.inputs[self.weights], self.finalize, tape, False)

    def backward(self, grad: Tensor, tape: Tape) -> Any:
        for_weights = tape.wanted[self.weights]
        grad_x, tape.gradients[self.weights] = _routed_backward(self.mlp, grad, self.finalize, for_weights, tape)
        return grad_x


class SparseBlock(NamedTuple):
    """A linear router with a softmax, and its experts."""

    router: Projection
    mlp: Mlp
    top_k: int
    normalize: bool
    #: The routing weights are FP32, rather than of the logits' dtype.
    fp32_weights: bool
    #: The logits, the routing weights and the ids are the last of the further outputs.
    shows_routing: bool

    def forward(self, x: Tensor, tape: Tape, is_last: bool = False) -> Any:
        x, for_input = x.to(tape.dtype), tape.flows
        logits = self.router.forward(x, tape)
        dtype = torch.float32 if self.fp32_weights else logits.dtype
        ids, weights = routing.gate(logits, self.top_k, normalize=self.normalize, weight_dtype=dtype)
        tape.keep(logits, ids)
        if self.shows_routing:
            tape.outputs += logits, weights, ids
        tape.flows = for_input
        return _routed(self.mlp, x, ids, weights, "gather", tape, is_last)

    def backward(self, grad: Tensor, tape: Tape) -> Any:
        grad_x, grad_weights = _routed_backward(self.mlp, grad, "gather", True, tape)
        of_logits, of_weights, _ = tape.output_gradients[-3:] if self.shows_routing else (None,) * 3
        if of_weights is not None:
            grad_weights += of_weights
        grad_logits = gate_backward_op(grad_weights, *tape.take(), "softmax", self.normalize, 1.0, "")
        if of_logits is not None:
            grad_logits += of_logits
        return self.router.backward(grad_logits, tape, grad_x)

    def kept_width(self, inputs: Sequence[Tensor]) -> int:
        return self.top_k * self.mlp.kept_width(inputs)
