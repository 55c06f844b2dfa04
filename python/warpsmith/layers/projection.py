"""The one linear layer: a forward product, an input gradient and a weight gradient, on dense or routed rows."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warpsmith.backends import goes_to
from warpsmith.layers import adapters as lora
from warpsmith.layers import dora, encoded
from warpsmith.layers.adapters import Adapter, LowRank
from warpsmith.layers.encoded import Encoded
from warpsmith.layers.keeping import Result
from warpsmith.layers.recipe import Recipe
from warpsmith.layers.reuse import are_frozen, is_reusing, narrowed
from warpsmith.layers.rows import Operand, Rows, Tokens
from warpsmith.layers.tape import Slot, Tape
from warpsmith.layers.weights import Weight
from warpsmith.ops.matmul import Parts, Product, Stack, by_rows
from warpsmith.quant.stochastic import fresh_state
from warpsmith.quant.tensor import QuantizedTensor


class Projection(NamedTuple):
    """`F.linear` with weights that lie one under another and are never joined. As a step, its rows are dense.

    A layer that fuses more into its products calls `product`, and in the backward pass `input_product` and then
    `parameter_gradients`.
    """

    #: `[outputs, inputs]`, after the experts' axis if there is one.
    weights: tuple[Slot, ...]
    #: None, or one for each weight.
    biases: tuple[Slot, ...] = ()
    #: The outputs of each weight, if there are several.
    sizes: tuple[int, ...] = ()
    adapters: tuple[Adapter, ...] = ()
    #: None casts nothing.
    recipe: Recipe | None = None
    #: The one weight is `[inputs, outputs]`.
    inputs_first: bool = False
    backend: str = ""
    #: In place of `weights`, frozen ones that stay as they are stored. Each must take the recipe.
    encoded: tuple[Encoded, ...] = ()
    magnitudes: tuple[dora.Magnitude, ...] = ()

    def outputs(self, inputs: Sequence[Tensor]) -> int:
        if self.encoded:
            return sum([part.shape[-2] for part in self.encoded])
        return sum(self.sizes) if self.sizes else inputs[self.weights[0]].shape[-1 if self.inputs_first else -2]

    def experts(self, inputs: Sequence[Tensor]) -> int:
        return (self.encoded[0] if self.encoded else inputs[self.weights[0]]).shape[0]

    def trains_weights(self, tape: Tape) -> bool:
        return tape.wants(*self.weights)

    def trains_adapters(self, tape: Tape) -> bool:
        return any(tape.wanted[adapter.a] or tape.wanted[adapter.b] for adapter in self.adapters)

    def random_states(self, beside: Tensor) -> Any:
        """One for each of the two gradients that a layer may cast, from PyTorch's generator."""
        return fresh_state(beside.device, 2) if self.recipe and self.recipe.is_stochastic else (None, None)

    def _stored_as(self, parts: Sequence[Tensor]) -> Weight:
        recipe: Any = self.recipe
        matrices, rows = parts[0].shape[:-2].numel(), sum([part.shape[-2] for part in parts])
        return Weight(recipe, matrices, rows, parts[0].shape[-1], self.inputs_first)

    def _stored(self, tape: Tape) -> list[Tensor]:
        return [
            tape.inputs[slot] for slot in self.weights or [slot for part in self.encoded for slot in part.slots]
        ]

    def _floats(self, stored: Sequence[Tensor], tape: Tape) -> Sequence[Tensor]:
        if not self.encoded:
            return stored
        return encoded.decoded(self.encoded, stored, tape.dtype).split_with_sizes(
            [part.shape[-2] for part in self.encoded]
        )

    def _forward_weights(self, tape: Tape, for_input: bool, runs: bool) -> tuple[Any, Sequence[Any]]:
        """The forward product's operand, and what the input's gradient makes its own from."""
        parts = self._stored(tape)
        if self.encoded:
            weights = encoded.operand(self.encoded, parts, self.recipe, tape.dtype, True) if runs else None
            # The backward pass follows a replay at once, so it can use the same matrix. Experts are too large.
            if tape.is_replay and isinstance(weights, Parts) and weights.tensors[0].dim() == 2:
                return weights, weights.tensors
            return weights, parts
        if self.recipe is None:
            parts = [
                part if part.dtype == tape.dtype else narrowed(part, tape.dtype, not tape.is_traced)
                for part in parts
            ]
            return Parts(tuple(parts), not self.inputs_first), parts
        if not self.recipe.keeps_weights:
            return self._stored_as(parts).cast(parts, False, False)[0] if runs else None, parts
        # The experts' copies would take more memory than FP8 saves, so the backward pass casts them again.
        if parts[0].dim() > 2 and self.recipe.is_fp8 and self.trains_weights(tape) and tape.holds:
            shares = is_reusing() and not tape.is_traced
            return self._stored_as(parts).cast(parts, shares and for_input, shares, is_training=True)[0], parts
        # A frozen weight's backward copy is made at once, though only a replay may need it, so that it is counted.
        is_training = any(tape.wanted)
        for_backward = for_input and (tape.keeps or (is_training and not tape.is_traced and are_frozen(parts)))
        stack, copy = self._stored_as(parts).cast(parts, for_backward, not tape.is_traced, is_training)
        return stack, (copy, parts[0].new_empty((stack.matrix_rows, 0)))  # Sizes are kept as tensors' shapes.

    def _backward_weights(self, kept: Sequence[Any], tape: Tape) -> Parts | Stack:
        if self.encoded and not kept[0].is_floating_point():
            return encoded.operand(self.encoded, kept, self.recipe, tape.dtype, False)
        if self.recipe is None:
            return Parts(tuple(kept), self.inputs_first)
        if isinstance(kept[0], QuantizedTensor):
            return Stack(kept[0], kept[1].shape[0], not kept[0].format.transposed_data)
        weight = self._stored_as(kept)
        return weight.stack(weight.copies(kept, [True], not tape.is_traced, is_training=True)[0])

    def _bias(self, tape: Tape) -> Tensor | None:
        parts = [tape.inputs[slot].to(tape.dtype) for slot in self.biases]
        return None if not parts else parts[0] if len(parts) == 1 else torch.cat(parts)

    def product_of(self, x: Tensor, rows: Rows, tape: Tape, runs: bool) -> Any:
        """As `product`, from floats. It keeps what the parameters' gradients need of them for `kept_input`."""
        for_weights = tape.keeps and self.trains_weights(tape)
        operand = rows.input(
            x if x.dtype == tape.dtype else x.to(tape.dtype), runs or bool(self.magnitudes), for_weights
        )
        floats = operand.floats if self.trains_adapters(tape) else None
        tape.keep(operand.columnwise if for_weights else None, floats)
        return self.product(operand, rows, tape, runs)

    def product(self, x: Operand, rows: Rows, tape: Tape, runs: bool) -> Any:
        """The forward product, which the caller finishes with the output step of its choice.

        Unless it `runs`, this only keeps what the backward pass needs.
        """
        for_input, trains_adapters, product = tape.flows, self.trains_adapters(tape), None
        weights, kept = self._forward_weights(tape, for_input, runs or bool(self.magnitudes))
        low = lora.forward(self.adapters, self.outputs(tape.inputs), x, rows, tape) if self.adapters else None
        tape.flows = for_input or trains_adapters or tape.wants(*self.weights, *self.biases)
        if runs or self.magnitudes:
            tail = None if low is None else (low.s, low.b[0].mT)
            gather = rows.gather if x.by_token else None
            product = Product(x.rowwise, weights, rows.groups, gather, self._bias(tape), None, self.backend, tail)
        if self.magnitudes:
            product = self._with_magnitudes(product, x, tape, runs)
        tape.keep(*(low if low and (for_input or trains_adapters) else ()))
        tape.keep(*(kept if for_input else ()))
        return product

    def _with_magnitudes(self, product: Any, x: Operand, tape: Tape, runs: bool) -> Product | None:
        stored, options = self._stored(tape), (self.magnitudes, self.adapters)
        scaled, scales = dora.forward(*options, lambda: self._floats(stored, tape), product, x.floats, tape, runs)
        tape.keep(*scales, *(stored if dora.drops(*options) else ()))
        tape.flows = tape.flows or scales.unscaled is not None
        return scaled

    def wants_input(self, tape: Tape) -> bool:
        """Whether `input_product`, which must be the next to take from the tape, will return a product."""
        return bool(tape.kept[-1])

    def input_product(self, grad: Operand, rows: Rows, tape: Tape) -> tuple[Product | None, LowRank | None]:
        """The product that gives the input's gradient, if that is needed, and the adapters' tensors."""
        kept, kept_low = tape.take(), tape.take()
        if tape.wants(*self.biases):
            self._give(self.biases, rows.column_sums(grad, tape.dtypes[self.biases[0]]), tape)
        stored: Sequence[Tensor] = ()
        if self.magnitudes:
            unscaled, excess, norms, *stored = tape.take()
            options, floats = (self.magnitudes, self.adapters), grad.floats.to(tape.dtype)
            grad.floats = dora.backward(*options, dora.Scales(unscaled, excess, norms), floats, tape)
            if kept and not stored:  # With no dropout, the weights get the scaled gradient too.
                grad.rowwise = rows.gradient(grad.floats, True, False, self.random_states(floats)[0]).rowwise
        low = lora.backward(LowRank(*kept_low), grad, rows) if kept_low else None
        if not kept:
            return None, low
        gather = rows.gather if grad.by_token else None
        product = Product(
            grad.rowwise, self._backward_weights(kept, tape), rows.groups, gather, backend=self.backend
        )
        grad.rowwise = None
        if low is None:
            return product, None
        product = lora.with_input_gradient(self.adapters, low, product)
        if stored:
            operands: tuple[Any, Any, Any, Any] = self._floats(stored, tape), excess, floats, low.random_state
            product = dora.with_dropped_terms(*options, *operands, product)
        return product, low

    def parameter_gradients(self, x: Operand, grad: Operand, low: LowRank | None, rows: Rows, tape: Tape) -> None:
        if low is not None and self.trains_adapters(tape):
            lora.parameter_gradients(self.adapters, low, x, grad, rows, tape)
        x.floats = grad.floats = None
        if self.trains_weights(tape):
            self._weight_gradients(*((x, grad) if self.inputs_first else (grad, x)), rows, tape)

    def _give(self, slots: Sequence[Slot], joined: Tensor, tape: Tape) -> None:
        for slot, gradient in zip(
            slots, joined.split_with_sizes(self.sizes) if self.sizes else (joined,), strict=True
        ):
            if tape.wanted[slot]:
                tape.gradients[slot] = gradient

    def _adds_in_place(self, beside: Any, rows: Rows, tape: Tape) -> bool:
        if not (tape.targets and all(slot in tape.targets for slot in self.weights if tape.wanted[slot])):
            return False
        if self.recipe is None and not rows.stacked:
            return True
        # A plug-in need not add to anything but float32.
        return not self.backend and goes_to("scaled_mm" if self.recipe else "grouped_mm", beside.device)

    def _weight_gradients(self, left: Operand, right: Operand, rows: Rows, tape: Tape) -> None:
        a, b = left.columnwise, right.columnwise
        beside, dtype = a if isinstance(a, Tensor) else a.codes, tape.dtypes[self.weights[0]]
        adds = self._adds_in_place(beside, rows, tape)
        if self.recipe is None and dtype != a.dtype:
            dtype = torch.float32
        if len(self.weights) == 1 and adds and tape.targets[self.weights[0]].dtype == dtype:
            rows.outer(target := tape.targets[self.weights[0]], left, right, accumulate=True)
            torch.autograd.graph.increment_version(target)
        elif self.sizes and self.recipe is None and (adds or not all(map(tape.wants, self.weights))):
            for slot, columns in zip(self.weights, a.split_with_sizes(self.sizes, 1), strict=True):
                if tape.wanted[slot]:
                    self._replace(weights=(slot,), sizes=())._weight_gradients(
                        Operand.plain(columns), right, rows, tape
                    )
        else:
            joined = beside.new_empty((*rows.stacked, a.shape[1], b.shape[1]), dtype=dtype)
            rows.outer(joined, left, right)
            self._give(self.weights, joined, tape)

    def forward(self, x: Tensor, tape: Tape, result: Result | None = None) -> Tensor:
        """With a name for the `result`, a replay may find it stored."""
        rows = Tokens(x, self.recipe, self.backend, self.trains_weights(tape))
        restored = tape.restore(result)
        product = self.product_of(x, rows, tape, runs=not restored)
        y: Tensor = restored[0] if restored else rows.to_tokens(product, tape.dtype)
        tape.store(result, y)
        return y

    def backward(self, grad: Tensor, tape: Tape, total: Tensor | None = None) -> Tensor | None:
        """Adds the input's gradient to `total`, if there is one."""
        grad = by_rows(grad.to(tape.dtype))
        rows = Tokens(grad, self.recipe, self.backend, self.trains_weights(tape))
        operand = rows.gradient(
            grad, self.wants_input(tape), self.trains_weights(tape), self.random_states(grad)[0]
        )
        product, low = self.input_product(operand, rows, tape)
        if product is not None:
            total = (
                rows.to_tokens(product, tape.dtype)
                if total is None
                else product._replace(residual=total).into(total)
            )
        del product
        self.parameter_gradients(kept_input(tape), operand, low, rows, tape)
        return total


def kept_input(tape: Tape) -> Operand:
    columnwise, floats = tape.take()
    return Operand(None, columnwise, floats, by_token=True)
