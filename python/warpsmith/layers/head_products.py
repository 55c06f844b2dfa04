"""A head's three products: in floats, in a recipe, or with exponentials in the first one's epilogue."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from warpsmith._core.native import native
from warpsmith._core.tensors import round_up
from warpsmith.layers.recipe import Recipe
from warpsmith.layers.rows import padded_tokens
from warpsmith.layers.weights import Weight
from warpsmith.ops.matmul import Groups, LayerGroups, Parts, Product, Stack, floats_workspace
from warpsmith.quant import casts
from warpsmith.quant.casts import ROW_DOT_COLUMNS
from warpsmith.quant.stochastic import fresh_state

_BIASED_TOKENS = 1024


class Band(NamedTuple):
    classes: slice
    #: The place for their logits, and then for the gradient of those.
    logits: Tensor


class Chunk(NamedTuple):
    rows: slice
    bands: list[Band]
    #: Whether the logits are there from an earlier pass.
    is_kept: bool = False


class Head:
    #: Those of the weight's gradient. With none it goes to cuBLAS.
    groups: Groups = LayerGroups()

    def __init__(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        self.hidden, self.weight, self.bias = hidden, weight, bias

    def write_logits(self, chunk: Chunk) -> None:
        hidden = self.hidden[chunk.rows]
        for classes, logits in chunk.bands:
            weight, bias = Parts((self.weight[classes],), True), None if self.bias is None else self.bias[classes]
            if bias is None or logits.is_contiguous():
                Product(hidden, weight, bias=bias).into(logits)
            else:  # Into padded rows, cuBLAS would round the product before it adds the bias.
                for rows, out in zip(hidden.split(_BIASED_TOKENS), logits.split(_BIASED_TOKENS), strict=True):
                    out.copy_(Product(rows, weight, bias=bias).floats(out.dtype))

    def gradient_operands(self, grad_logits: Tensor) -> list[Any]:
        """For the hidden states' gradient, and for the weight's."""
        return [grad_logits, grad_logits]

    def backward_weight(self, classes: slice) -> Parts | Stack:
        return Parts((self.weight[classes],), False)

    def backward_input(self, rows: slice) -> Any:
        return self.hidden[rows]


class QuantizedHead(Head):
    """For chunks of tokens. The weight is cast once, for all of them."""

    def __init__(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, recipe: Recipe, for_hidden: bool, for_head: bool
    ) -> None:
        super().__init__(hidden, weight, bias)
        self._recipe, self._for_hidden, self._for_head = recipe, for_hidden, for_head
        self._shape = Weight(recipe, 1, weight.shape[0], weight.shape[1])
        self._forward, self._backward = self._shape.cast([weight], for_hidden, shares=True, is_training=for_hidden)
        self._columnwise: Any = None  # Of the latest chunk's hidden states.

    def _cast(self, x: Tensor, formats: Any, rowwise: bool, state: Tensor | None) -> list[Any]:
        """Only the columnwise cast is padded, since the other's product goes straight to its place."""
        first, second = formats[0] if rowwise else None, formats[1] if self._for_head else None
        padding = casts.padding_gather(x, 1, len(x), padded_tokens(len(x)))
        if padding is None:
            return casts.cast(x, first, second, None, state)
        return [casts.cast(x, first, None, None, state)[0], casts.cast(x, second, None, padding, state)[0]]

    def write_logits(self, chunk: Chunk) -> None:
        rowwise, self._columnwise = self._cast(self.hidden[chunk.rows], self._recipe.activations, True, None)
        Product(rowwise, self._forward, self.groups, bias=self.bias).into(chunk.bands[0].logits)

    def gradient_operands(self, grad_logits: Tensor) -> list[Any]:
        state = fresh_state(grad_logits.device, 2)[0] if self._recipe.is_stochastic else None
        return self._cast(grad_logits, self._recipe.gradients, self._for_hidden, state)

    def backward_weight(self, classes: slice) -> Stack:
        return self._shape.stack(self._backward)

    def backward_input(self, rows: slice) -> Any:
        return self._columnwise


class ExponentialHead(Head):
    """Writes the logits' exponentials in their place, so that cross-entropy makes no pass over them.

    The product also stores the sum of each 128. A small kernel finishes each row from those sums and writes its
    target's entry. The logits' gradient is then the stored matrix times a factor for each row, which goes into the
    small operands of the two other products. Exponentials are shifted by a whole power of two only where they would
    leave bf16's range, and only such rows are read again.
    """

    def __init__(self, hidden: Tensor, weight: Tensor, target: Tensor, is_one_chunk: bool) -> None:
        super().__init__(hidden, weight, None)
        self._target, self._sums = target, list[Tensor]()
        if is_one_chunk:  # With no accumulator to add to, our own kernel is the quicker.
            self.groups = Groups(hidden.new_full((1,), hidden.shape[0], dtype=torch.int32))

    def write_logits(self, chunk: Chunk) -> None:
        hidden, target, run = self.hidden[chunk.rows], self._target[chunk.rows], ROW_DOT_COLUMNS
        runs = hidden.new_empty(
            (hidden.shape[0], round_up(self.weight.shape[0], run) // run, 2), dtype=torch.float32
        )
        picked = runs.new_empty(hidden.shape[0])
        for classes, powers in chunk.bands:
            outputs = powers, runs[:, classes.start // run : round_up(classes.stop, run) // run], picked
            native.head_exponentials(
                hidden, self.weight[classes], target, classes.start, *outputs, floats_workspace(hidden), ""
            )
        self._sums = [runs, picked]

    def take_exponentials(self, chunk: Chunk) -> list[Tensor | None]:
        """The inputs of a `CrossEntropyExponentials` of include/warpsmith/loss.hpp."""
        sums, self._sums = self._sums, []
        return [chunk.bands[0].logits, chunk.bands[1].logits if len(chunk.bands) > 1 else None, *sums]
