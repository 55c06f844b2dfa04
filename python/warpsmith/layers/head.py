"""The loop over a language-model head's logits, which never all exist. The loss is its parameter.

A chunk is some tokens with all the classes, or all tokens with a band of classes. Chunks of tokens see whole rows,
but add up the weight's gradient in an accumulator. Bands write their own rows of it once, but their loss needs
statistics from an earlier pass.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warpsmith._core.checks import require_operand
from warpsmith._core.native import native
from warpsmith._core.operator import operator, unwrapped
from warpsmith._core.records import Written
from warpsmith._core.tensors import KERNEL_DTYPES, dense_like, is_fake, round_up
from warpsmith.layers.graphs import scratch
from warpsmith.layers.head_products import Band, Chunk, Head
from warpsmith.ops.matmul import LayerGroups, Product, weight_gradient

# Enough tokens for the weight gradient's matmul to hide the reading and writing of its accumulator.
_GPU_CHUNK_TOKENS = 4096
_CPU_CHUNK_TOKENS = 512
_CHUNK_BYTES = 5 << 28  # Room for that many at a vocabulary of 160,000.
_FEWEST_CHUNKS = 3
# With no accumulator, a chunk needs only a 128 x 128 tile of the hidden states' gradient for each SM, and enough
# logits to hide its launches.
_LEAN_GRADIENT_VALUES, _LEAN_BYTES = 1 << 21, 1 << 28
# cuBLAS is fastest on whole multiples of the first, and needs the second.
_GOOD_TOKENS, _TILE_TOKENS = 1024, 128
_ROW_ALIGNMENT = 64  # Elements. Keeps cuBLAS on its fast kernels at any vocabulary size.
_TILE_CLASSES = 256
# A band of classes takes this many bytes, unless that would leave its products too few tiles to fill a GPU.
_BAND_BYTES, _FEWEST_BAND_CLASSES = 1 << 26, 1024
# The most logits that are kept beside a head's gradient, in sizes of that. An FP32 accumulator would take 2.
_SPARE_HEADS = 2.25

#: In FP16 the logits' gradient is lifted until its largest values are near this power of two.
FP16_PEAK_EXPONENT = 7

#: Replaces a chunk's logits by their gradient, if one is wanted. It may return a factor that each row still lacks.
Loss = Callable[[Chunk], Tensor | None]


def check_head(op: str, hidden_name: str, hidden: Tensor, head_name: str, head: Tensor) -> None:
    if hidden.dtype not in KERNEL_DTYPES:
        raise TypeError(f"{op}: {hidden_name} has dtype {hidden.dtype}, expected float32, bfloat16 or float16")
    if hidden.dim() == 0:
        raise ValueError(f"{op}: {hidden_name} has shape [], expected [..., width]")
    if head.dim() != 2 or head.shape[1] != hidden.shape[-1]:
        raise ValueError(f"{op}: {head_name} has shape {list(head.shape)}, expected [classes, {hidden.shape[-1]}]")
    require_operand(op, head_name, head, head.shape, (hidden.dtype,), hidden)


def check_chunk_tokens(op: str, chunk_tokens: int | None) -> None:
    if chunk_tokens is not None and chunk_tokens < 1:
        raise ValueError(f"{op}: chunk_tokens is {chunk_tokens}, expected 1 or more, or None")


def default_chunk_tokens(tokens: int, row_bytes: int, on_gpu: bool) -> int:
    """About a third of the batch, up to the limits on tokens and bytes."""
    share = round_up(max(-(-tokens // _FEWEST_CHUNKS), 1), _GOOD_TOKENS)
    most = min(share, _GPU_CHUNK_TOKENS if on_gpu else _CPU_CHUNK_TOKENS, _CHUNK_BYTES // row_bytes)
    step = _GOOD_TOKENS if most >= 2 * _GOOD_TOKENS else _TILE_TOKENS
    return max(most // step * step, _TILE_TOKENS)


def lean_chunk_tokens(width: int, row_bytes: int) -> int:
    """The fewest that keep a GPU busy, if the head gets no gradient."""
    return round_up(max(_LEAN_GRADIENT_VALUES // max(width, 1), _LEAN_BYTES // row_bytes, 1), _GOOD_TOKENS)


def _logit_buffer(
    beside: Tensor, rows: int, classes: int, dtype: torch.dtype | None = None, is_saved: bool = False
) -> Tensor:
    """The kernels read a row's last packet whole, so the padding is written."""
    shape, dtype = (rows, round_up(classes, _ROW_ALIGNMENT)), dtype or beside.dtype
    may_last = is_saved or not owns_results()
    buffer = beside.new_empty(shape, dtype=dtype) if may_last else scratch(beside, shape, dtype)
    if classes % _ROW_ALIGNMENT:
        buffer[:, classes:].zero_()
    return buffer


def token_chunks(hidden: Tensor, classes: int, size: int, dtype: torch.dtype | None = None) -> Iterator[Chunk]:
    """They share one buffer."""
    tokens = hidden.shape[0]
    buffer = _logit_buffer(hidden, min(size, tokens), classes, dtype)
    for start in range(0, tokens, size):
        rows = slice(start, min(start + size, tokens))
        yield Chunk(rows, [Band(slice(0, classes), buffer[: rows.stop - start, :classes])])


def _bands_sharing(buffer: Tensor, first: int, classes: int) -> list[Band]:
    size = buffer.shape[1]
    spans = (slice(start, min(start + size, classes)) for start in range(first, classes, max(size, 1)))
    return [Band(span, buffer[:, : span.stop - span.start]) for span in spans]


def class_chunks(hidden: Tensor, classes: int, chunk_tokens: int | None) -> list[Chunk]:
    """They share one buffer. With `chunk_tokens` each has about as many logits as a chunk of that many tokens."""
    tokens = max(hidden.shape[0], 1)
    if chunk_tokens is None:
        size = min(_BAND_BYTES // (tokens * hidden.element_size()), -(-classes // _FEWEST_CHUNKS))
        size = round_up(max(size, _FEWEST_BAND_CLASSES), _TILE_CLASSES)
    else:
        size = round_up(-(-classes * chunk_tokens // tokens), _ROW_ALIGNMENT)
    buffer = _logit_buffer(hidden, hidden.shape[0], min(size, classes))
    return [Chunk(slice(0, hidden.shape[0]), [band]) for band in _bands_sharing(buffer, 0, classes)]


def _overlaid_classes(grad_head: Tensor, tokens: int) -> int:
    classes, width = grad_head.shape
    return classes * width // (tokens + width) // _TILE_CLASSES * _TILE_CLASSES


def spare_logits(grad_head: Tensor, tokens: int) -> Tensor:
    """The buffer for `overlaid_bands`. With `grad_head` it is smaller than chunks and their accumulator."""
    classes, width = grad_head.shape
    room = round_up(math.ceil(_SPARE_HEADS * classes * width / tokens), _TILE_CLASSES)
    return _logit_buffer(
        grad_head, tokens, min(room, classes - _overlaid_classes(grad_head, tokens)), is_saved=True
    )


def overlaid_bands(grad_head: Tensor, spare: Tensor) -> tuple[list[Band], list[Band]]:
    """The one or two bands that can exist at once, and the bands that reuse the last one's buffer.

    To save memory, the first classes' logits lie in the rows of `grad_head` that only later bands write.
    """
    tokens = len(spare)
    split = _overlaid_classes(grad_head, tokens)
    second, *others = _bands_sharing(spare, split, len(grad_head))
    first = Band(slice(0, split), grad_head[split:].view(-1)[: tokens * split].view(tokens, split))
    return [first, second] if split else [second], others


@operator("scale_into")
def _scale_op(out: Written, source: Tensor | None, factor: Tensor) -> Iterator[None]:
    """`out = source * factor` with one rounding; in place where source is absent. Each row may have its factor."""
    yield
    native.scale_gradient(out if source is None else source, factor, out)


_scale = unwrapped(_scale_op)


def _write_hidden_gradient(out: Tensor, head: Head, operands: list[Any], row_scale: Tensor | None) -> None:
    total = out if row_scale is None else dense_like(out, torch.float32)
    for classes, rowwise, _ in operands:
        Product(
            rowwise, head.backward_weight(classes), LayerGroups(), residual=total if classes.start else None
        ).into(total)
    if row_scale is not None:
        native.scale_gradient(total, row_scale, out)


class Gradients(NamedTuple):
    """Gradients that may still lack a factor. Those not asked for are None.

    The head's comes in two parts, its first rows and the rest, for the sake of `finish_gradients`. One that needs
    no accumulator has no first part.
    """

    hidden: Tensor | None = None
    head_first: Tensor | None = None
    head_rest: Tensor | None = None
    bias: Tensor | None = None

    @staticmethod
    def allocate(
        hidden: Tensor, head: Tensor, needs: Iterable[bool], accumulator: torch.dtype | None, splits: bool
    ) -> "Gradients":
        needs_hidden, needs_head, needs_bias = needs
        classes, width = head.shape
        first = classes // 4096 * 256 if splits and accumulator else 0  # A sixteenth, which costs a copy.
        return Gradients(
            dense_like(hidden) if needs_hidden else None,
            head.new_empty((first, width), dtype=accumulator) if needs_head and accumulator else None,
            head.new_empty((classes - first, width), dtype=accumulator) if needs_head else None,
            head.new_empty(classes, dtype=accumulator) if needs_bias else None,
        )

    @property
    def are_wanted(self) -> bool:
        return self.hidden is not None or self.head_rest is not None or self.bias is not None

    @property
    def is_whole(self) -> bool:
        return self.head_first is None and self.head_rest is not None

    def begin(self, tokens: int) -> None:
        """Zeroes what no chunk will overwrite."""
        for total in self[1:] if tokens == 0 else (self.bias,):
            if total is not None:
                total.zero_()

    def add(self, chunk: Chunk, head: Head, row_scale: Tensor | None, factor: Tensor | None) -> None:
        """`row_scale` goes into the small matrices: the hidden states, and their gradient after its product."""
        operands = [(band.classes, *head.gradient_operands(band)) for band in chunk.bands]
        if self.hidden is not None:
            _write_hidden_gradient(self.hidden[chunk.rows], head, operands, row_scale)
        if self.head_rest is not None:
            x = head.backward_input(chunk.rows)
            if row_scale is not None:
                native.scale_gradient(x, row_scale, x := dense_like(x))
            for classes, columnwise in (each for *_, slices in operands for each in slices):
                for total, part in self._head_parts(classes, columnwise):
                    sums = total if factor is None else dense_like(total, torch.float32)
                    weight_gradient(sums, part, x, head.groups, accumulate=chunk.rows.start > 0)
                    if factor is not None:
                        native.scale_gradient(sums, factor, total)
        if self.bias is not None:
            for band in chunk.bands:
                self.bias[band.classes].add_(band.logits.sum(0, dtype=torch.float32))

    def _head_parts(self, classes: slice, columnwise: Any) -> Iterable[tuple[Any, Any]]:
        """Only chunks of tokens, in floats, have a first part."""
        assert self.head_rest is not None
        if self.head_first is None or self.head_first.shape[0] == 0:
            return [(self.head_rest[classes], columnwise)]
        return zip(self[1:3], columnwise.tensor_split([len(self.head_first)], 1), strict=True)


def sweep(
    head: Head, chunks: Iterable[Chunk], loss: Loss, gradients: Gradients, factor: Tensor | None = None
) -> None:
    """Makes each chunk's logits, takes their loss, and adds to the gradients.

    With bands of classes, a `factor` multiplies the head's gradient before it is rounded.
    """
    gradients.begin(head.hidden.shape[0])
    for chunk in chunks:
        if not chunk.is_kept:
            head.write_logits(chunk)
        row_scale = loss(chunk)
        if gradients.are_wanted:
            gradients.add(chunk, head, row_scale, factor)


def owns_results() -> bool:
    """Whether the results of an operator that runs now may be overwritten later.

    A dispatch mode may keep them: selective checkpointing hands them out again, and a tracer's graph reuses them.
    """
    return torch._C._len_torch_dispatch_stack() == 0


class Ahead:
    """Gradients that a forward pass has made, and the factor that they lack.

    They are no saved tensors: the first backward pass takes them over, and frees them as it goes.
    """

    def __init__(self, gradients: Gradients, factor: Tensor, needs: Sequence[bool]) -> None:
        self._unscaled, self._factor, self._needs, self._owns = (
            list(gradients),
            factor,
            tuple(needs),
            owns_results(),
        )

    def serve(self, needs: Sequence[bool]) -> bool:
        """Whether they are still there, and are these. If not, they are dropped."""
        if tuple(needs) != self._needs:
            self._unscaled.clear()
        return bool(self._unscaled)

    def finish(self, upstream: Tensor | None, dtype: torch.dtype) -> tuple[Tensor | None, ...]:
        factor = self._factor if upstream is None else self._factor * upstream
        return finish_gradients(self._unscaled, factor, dtype, self._owns)


def finish_gradients(
    unscaled: list[Any], factor: Tensor, dtype: torch.dtype, in_place: bool
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """The gradients of hidden, head and bias, from the fields of a `Gradients`, which it uses up.

    The head's first rows are narrowed and freed before its gradient is allocated, so that the whole accumulator
    and the whole gradient never exist together.
    """
    scale_into = _scale if in_place and owns_results() and not is_fake(factor) else _scale_op

    def scaled(total: Tensor | None) -> Any:
        if total is None:
            return None
        if in_place and total.dtype == dtype:
            scale_into(total, None, factor)
            torch.autograd.graph.increment_version(total)
            return total
        scale_into(out := dense_like(total, dtype), total, factor)
        return out

    grad_hidden, first, rest, grad_bias = unscaled
    unscaled.clear()
    grad_hidden = scaled(grad_hidden)
    if first is None or first.shape[0] == 0:
        grad_head = scaled(rest)
    else:
        split, first = first.shape[0], scaled(first)
        grad_head = first.new_empty((split + rest.shape[0], rest.shape[1]))
        grad_head[:split] = first
        scale_into(grad_head[split:], rest, factor)
    return grad_hidden, grad_head, scaled(grad_bias)
