"""A head's three products: in floats or in a recipe, and perhaps with exponentials in the first one's epilogue."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warpsmith._core.native import native
from warpsmith._core.tensors import round_up
from warpsmith.layers.recipe import Recipe
from warpsmith.layers.rows import padded_tokens
from warpsmith.layers.weights import Weight
from warpsmith.ops.matmul import Groups, LayerGroups, Parts, Product, Stack, column_slices, floats_workspace
from warpsmith.ops.matmul_operands import wire
from warpsmith.quant import casts
from warpsmith.quant.casts import ROW_DOT_COLUMNS
from warpsmith.quant.stochastic import fresh_state

_BIASED_TOKENS = 1024
_COLUMNWISE_SLICES = 4
_MOST_WIDE_CHANNELS = 64  # One stage of the FP8 kernel's tail.

#: The logits' gradient as the weight's gradient takes it, some classes at a time.
Columnwise = Iterable[tuple[slice, Any]]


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

    def gradient_operands(self, band: Band) -> tuple[Any, Columnwise]:
        """For the hidden states' gradient, and for the weight's."""
        return band.logits, [band]

    def backward_weight(self, classes: slice) -> Parts | Stack:
        return Parts((self.weight[classes],), False)

    def backward_input(self, rows: slice) -> Any:
        return self.hidden[rows]


def wide_channels(width: int) -> int:
    return min(width // 64 * 8, _MOST_WIDE_CHANNELS)


class QuantizedHead(Head):
    """For chunks of tokens. The weight is cast once, for all of them.

    A trained model's last hidden states have a few channels that are tens of times the rest, and their terms would
    make most of the logits' error. So the largest channels stay in 16 bits, as a tail of the product.
    """

    def __init__(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, recipe: Recipe, for_hidden: bool, for_head: bool
    ) -> None:
        super().__init__(hidden, weight, bias)
        self._recipe, self._for_hidden, self._for_head = recipe, for_hidden, for_head
        self._shape = Weight(recipe, 1, weight.shape[0], weight.shape[1])
        self._forward, self._backward = self._shape.cast([weight], for_hidden, shares=True, is_training=for_hidden)
        self._columnwise: Any = None  # Of the latest chunk's hidden states.
        sizes = torch.linalg.vector_norm(hidden, dim=0, dtype=torch.float32)
        self._wide = sizes.topk(wide_channels(len(sizes))).indices
        self._wide_weight = weight.index_select(1, self._wide)

    def _cast(self, x: Tensor, formats: Any, rowwise: bool, state: Tensor | None) -> list[Any]:
        """Only the columnwise cast is padded, since the other's product goes straight to its place."""
        first, second = formats[0] if rowwise else None, formats[1] if self._for_head else None
        padding = casts.padding_gather(x, 1, len(x), padded_tokens(len(x)))
        if padding is None:
            return casts.cast(x, first, second, None, state)
        return [casts.cast(x, first, None, None, state)[0], casts.cast(x, second, None, padding, state)[0]]

    def _product(self, rows: slice) -> Product:
        hidden, formats = self.hidden[rows], self._recipe.activations
        self._columnwise = self._cast(hidden, formats, False, None)[1]
        tail = (hidden.index_select(1, self._wide), self._wide_weight.T) if len(self._wide) else None
        rowwise = casts.cast(hidden.index_fill(1, self._wide, 0), formats[0])[0]
        return Product(rowwise, self._forward, self.groups, bias=self.bias, tail=tail)

    def write_logits(self, chunk: Chunk) -> None:
        self._product(chunk.rows).into(chunk.bands[0].logits)

    def gradient_operands(self, band: Band) -> tuple[Any, Columnwise]:
        state = fresh_state(band.logits.device, 2)[0] if self._recipe.is_stochastic else None
        rowwise, columnwise = self._cast(band.logits, self._recipe.gradients, self._for_hidden, state)
        return rowwise, [(band.classes, columnwise)]

    def backward_weight(self, classes: slice) -> Stack:
        return self._shape.stack(self._backward)

    def backward_input(self, rows: slice) -> Any:
        return self._columnwise


def _new_sums(beside: Tensor, tokens: int, classes: int) -> list[Tensor]:
    """The `runs` and `picked` of a `HeadExponentials`."""
    runs = beside.new_empty((tokens, round_up(classes, ROW_DOT_COLUMNS) // ROW_DOT_COLUMNS, 2), dtype=torch.float32)
    return [runs, runs.new_empty(tokens)]


class CastExponentialHead(QuantizedHead):
    """As `ExponentialHead`, in FP8. A chunk holds bytes, which the product fills with the exponentials' codes.

    Each 128 have their own scale, so a row's factor goes into the scales.
    """

    def __init__(
        self, hidden: Tensor, weight: Tensor, target: Tensor, recipe: Recipe, for_hidden: bool, for_head: bool
    ) -> None:
        super().__init__(hidden, weight, None, recipe, for_hidden, for_head)
        self._target, self._sums = target, list[Tensor]()
        self._powers: Any = None

    def write_logits(self, chunk: Chunk) -> None:
        codes, self._powers = chunk.bands[0].logits, None
        self._powers = casts.empty(codes, self._recipe.gradients[0], tuple(codes.shape), codes)
        self._sums = _new_sums(codes, *codes.shape)
        self._product(chunk.rows).exponentials_quantize(self._target[chunk.rows], self._powers, *self._sums)

    def take_exponentials(self) -> list[Any]:
        """The inputs of a `CrossEntropyCastExponentials` of include/warpsmith/loss.hpp."""
        sums, self._sums = self._sums, []
        return [*wire(self._powers), *sums]

    def scale_rows(self, row_scale: Tensor) -> None:
        self._powers.scales.mul_(row_scale[:, None])

    def gradient_operands(self, band: Band) -> tuple[Any, Columnwise]:
        return self._powers, self._recast(band.logits)

    def _recast(self, codes: Tensor) -> Iterator[tuple[slice, Any]]:
        """The slices share one buffer."""
        tokens, classes = codes.shape
        padded, most = padded_tokens(tokens), round_up(-(-classes // _COLUMNWISE_SLICES), ROW_DOT_COLUMNS)
        spans = list(column_slices(padded, classes, 1, most))
        buffer, padding = codes.new_empty((spans[0][1], padded)), casts.padding_gather(codes, 1, tokens, padded)
        for start, stop in spans:
            cast = casts.empty(codes, self._recipe.gradients[1], (padded, stop - start), buffer[: stop - start])
            casts.cast_into(self._powers.columns(start, stop), [cast], padding)
            yield slice(start, stop), cast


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
        runs, picked = self._sums = _new_sums(hidden, hidden.shape[0], self.weight.shape[0])
        for classes, powers in chunk.bands:
            outputs = powers, runs[:, classes.start // run : round_up(classes.stop, run) // run], picked
            native.head_exponentials(
                hidden, self.weight[classes], target, classes.start, *outputs, floats_workspace(hidden), ""
            )

    def take_exponentials(self, chunk: Chunk) -> list[Tensor | None]:
        """The inputs of a `CrossEntropyExponentials` of include/warpsmith/loss.hpp."""
        sums, self._sums = self._sums, []
        return [chunk.bands[0].logits, chunk.bands[1].logits if len(chunk.bands) > 1 else None, *sums]
