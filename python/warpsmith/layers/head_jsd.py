"""A student's and a teacher's head and the JSD between them.

The forward pass goes through chunks of tokens, and makes the student's gradients while each chunk's logits exist.
To do without an accumulator for the head's, the backward pass makes that one instead, from bands of classes.

The teacher's gradients, where they are wanted, are the student's with the sides swapped.
"""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warpsmith._core.checks import require_operand
from warpsmith._core.hooks import dtensor_rules
from warpsmith._core.native import native
from warpsmith._core.operator import operator
from warpsmith._core.tensors import any_dtensor, autocast_operand, dense_like, new_fp32, new_gradient
from warpsmith.layers import head as loop
from warpsmith.layers.head import Ahead, Gradients
from warpsmith.layers.head_products import Chunk, Head
from warpsmith.ops.batch_loss import flat_labels

_STATISTICS = 7  # kLogitJsdStatistics of include/warpsmith/divergence.hpp.
_TENSORS = 7  # The leading fields of a `_Problem`.


class _Problem(NamedTuple):
    hidden: Tensor
    head: Tensor
    bias: Tensor | None
    teacher_hidden: Tensor
    teacher_head: Tensor
    teacher_bias: Tensor | None
    labels: Tensor | None
    beta: float
    ignore_index: int
    temperature: float
    backend: str
    chunk_tokens: int | None
    low_memory: bool
    #: Whether the loss is each token's, and not their mean. That needs `low_memory`.
    by_token: bool

    @property
    def options(self) -> tuple[object, ...]:
        return self.beta, self.ignore_index, self.temperature, self.backend

    def sweep(self, chunks: Callable[[], Iterable[Chunk]], loss: Callable[..., None], *gradients: Any) -> None:
        """`loss(rows, student's logits, teacher's logits)` for each chunk. Each side has a buffer of its own."""
        teacher, beside = Head(self.teacher_hidden, self.teacher_head, self.teacher_bias), iter(chunks())

        def with_teacher(chunk: Chunk) -> None:
            teacher.write_logits(other := next(beside))
            loss(chunk.rows, chunk.bands[0].logits, other.bands[0].logits)

        loop.sweep(Head(self.hidden, self.head, self.bias), chunks(), with_teacher, *gradients)

    def swapped(self) -> "_Problem":
        return _Problem._make((*self[3:6], *self[:3], self.labels, 1 - self.beta, *self[_TENSORS + 1 :]))

    def row_weight(self) -> Tensor:
        """For a mean, 1 / the number of kept rows."""
        if self.labels is None or self.by_token:
            rows = 1 if self.by_token else max(len(self.hidden), 1)
            return self.hidden.new_full((), 1 / rows, dtype=torch.float32)
        return (self.labels.long() != self.ignore_index).sum(dtype=torch.float32).clamp_(min=1).reciprocal_()

    def split(self, upstream: Tensor) -> tuple[Tensor, Tensor]:
        """`upstream` as a factor for the logits' gradient, and one for the products that are made of that.

        In FP16 the first lifts the gradient clear of the subnormals.
        """
        if self.hidden.dtype != torch.float16 or upstream.numel() == 0:
            return upstream, upstream.new_ones(())
        rest = upstream.abs().max().clamp(min=2.0**-100) / (2.0**loop.FP16_PEAK_EXPONENT * abs(self.temperature))
        return upstream / rest, rest


class _Outputs(NamedTuple):
    loss: Tensor
    statistics: Tensor
    gradients: Gradients
    #: What the gradients lack.
    factor: Tensor


@operator("linear_jsd_head_gradient")
def _head_gradients(
    problem: _Problem, statistics: Tensor, grad_loss: Tensor, needs: Sequence[bool]
) -> Iterator[tuple[Tensor | None, Tensor | None]]:
    yield (grad_head := new_gradient(problem.head, needs[1])), (grad_bias := new_gradient(problem.bias, needs[2]))
    upstream, factor = problem.split(grad_loss * problem.row_weight())

    def write_gradient(_rows: slice, own: Tensor, theirs: Tensor) -> None:
        native.linear_jsd_columns(own, theirs, problem.labels, statistics, upstream, own, *problem.options)

    bias_sums = None if grad_bias is None else dense_like(grad_bias, torch.float32)
    gradients, is_lifted = Gradients(head_rest=grad_head, bias=bias_sums), problem.hidden.dtype == torch.float16
    chunks = functools.partial(loop.class_chunks, problem.hidden, len(problem.head), problem.chunk_tokens)
    problem.sweep(chunks, write_gradient, gradients, factor if is_lifted else None)
    if bias_sums is not None:
        native.scale_gradient(bias_sums, factor, grad_bias)


def _save(ctx: Any, outputs: _Outputs, problem: _Problem, needs: Sequence[bool]) -> None:
    constants = outputs.statistics, *outputs.gradients, outputs.factor
    ctx.mark_non_differentiable(*(output for output in constants if output is not None))
    ctx.save_for_backward(*problem[:_TENSORS])
    ctx.settings, ctx.made = problem[_TENSORS:], (outputs.statistics, Ahead(*outputs[2:], needs))


def _student_gradients(problem: _Problem, needs: Sequence[bool], made: Any, grad_loss: Tensor) -> tuple[Any, ...]:
    """`made` is the statistics and the gradients of a forward pass, or None."""
    if made is None or not made[1].serve(needs):
        if not any(needs):
            return None, None, None
        outputs = _op(problem, needs)
        made = outputs.statistics, Ahead(*outputs[2:], needs)
        del outputs
    gradients: tuple[Any, ...] = made[1].finish(grad_loss, problem.hidden.dtype)
    if problem.low_memory and any(needs[1:]):
        return gradients[0], *_head_gradients(problem, made[0], grad_loss, needs)
    return gradients


def _backward(ctx: Any, grad_loss: Tensor, *_: None) -> tuple[Tensor | None, ...]:
    problem, needs = _Problem(*ctx.saved_tensors, *ctx.settings), ctx.needs_input_grad
    student = _student_gradients(problem, needs[:3], ctx.made, grad_loss)
    return *student, *_student_gradients(problem.swapped(), needs[3:6], None, grad_loss)


@operator("linear_jsd", backward=_backward, save=_save)
def _op(problem: _Problem, needs: Sequence[bool]) -> Iterator[_Outputs]:
    hidden, tokens, classes = problem.hidden, problem.hidden.shape[0], problem.head.shape[0]
    early = (needs[0], False, False) if problem.low_memory else needs
    loss = new_fp32(hidden, tokens) if problem.by_token else new_fp32(hidden)
    statistics, factor = new_fp32(hidden, tokens, _STATISTICS), new_fp32(hidden)
    gradients = Gradients.allocate(hidden, problem.head, early, torch.float32, True)
    yield _Outputs(loss, statistics, gradients, factor)
    row_loss, row_weight = loss if problem.by_token else loss.new_empty(tokens), problem.row_weight()
    upstream, remaining = problem.split(row_weight)
    factor.copy_(remaining)
    row_bytes = 2 * classes * hidden.element_size()
    size = problem.chunk_tokens or loop.default_chunk_tokens(tokens, row_bytes, hidden.is_cuda)

    def divergence(rows: slice, own: Tensor, theirs: Tensor) -> None:
        labels = None if problem.labels is None else problem.labels[rows]
        tensors = own, theirs, labels, statistics[rows], upstream, own if gradients.are_wanted else None
        native.linear_jsd_rows(*tensors, row_loss[rows], *problem.options)

    problem.sweep(lambda: loop.token_chunks(hidden, classes, size), divergence, gradients)
    if not problem.by_token:
        loss.copy_(row_loss.sum(dtype=torch.float64) * row_weight)


def _run(problem: _Problem) -> tuple[Tensor, Tensor]:
    """Checks a problem, whose tokens may have any leading axes. Returns the loss and the statistics."""
    op, (hidden, head, bias, teacher_hidden, teacher_head, teacher_bias) = "linear_jsd", problem[:6]
    loop.check_head(op, "student_hidden", hidden, "student_weight", head)
    shape, dtypes = (*hidden.shape[:-1], *(teacher_hidden.shape[-1:] or (0,))), (hidden.dtype,)
    require_operand(op, "teacher_hidden", teacher_hidden, shape, dtypes, hidden)
    require_operand(op, "teacher_weight", teacher_head, (head.shape[0], shape[-1]), dtypes, hidden)
    require_operand(op, "student_bias", bias, head.shape[:1], dtypes, hidden)
    require_operand(op, "teacher_bias", teacher_bias, head.shape[:1], dtypes, hidden)
    if head.shape[0] == 0:
        raise ValueError(f"{op}: student_weight has shape {list(head.shape)}, expected at least 1 class")
    if not 0 <= problem.beta <= 1:
        raise ValueError(f"{op}: beta is {problem.beta}, expected 0 to 1")
    if not 0 < abs(problem.temperature) < math.inf:
        raise ValueError(f"{op}: temperature is {problem.temperature}, expected a finite number other than 0")
    loop.check_chunk_tokens(op, problem.chunk_tokens)

    needs = [torch.is_grad_enabled() and x is not None and x.requires_grad for x in (hidden, head, bias)]
    rows, teacher_rows = (torch.atleast_2d(x).flatten(0, -2) for x in (hidden, teacher_hidden))
    tensors = rows, head, bias, teacher_rows, teacher_head, teacher_bias, flat_labels(op, problem.labels, hidden)
    return _op(_Problem._make((*tensors, *problem[_TENSORS:])), needs)[:2]


def token_divergences(
    student: Sequence[Any], teacher: Sequence[Any], beta: float, temperature: float
) -> tuple[Tensor, Tensor]:
    """From each side's hidden states, weight and bias: vectors of each token's JSD and the student's entropy."""
    operands = [autocast_operand(x) for x in (*student, *teacher)]
    loss, statistics = _run(_Problem._make((*operands, None, beta, -100, temperature, "", None, True, True)))
    return loss, statistics[:, -1]


def linear_jsd(
    student_hidden: Tensor,
    student_weight: Tensor,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    *,
    labels: Tensor | None = None,
    beta: float = 0.5,
    ignore_index: int = -100,
    temperature: float = 1.0,
    low_memory: bool = True,
    chunk_tokens: int | None = None,
    backend: str | None = None,
) -> Tensor:
    """`jsd` of `log_softmax(F.linear(hidden, weight) / temperature)` on each side, without holding all the logits.

    The hidden states are `[..., H]` and the weights `[V, H]`; each side has its own H. The loss is FP32. A teacher
    that requires grad gets its gradients, at the cost of the student's again, so detach one that is not trained.

    - `low_memory=False` adds up the weight's gradient in an FP32 accumulator, which saves two matmuls of six.
    - `chunk_tokens` overrides how many tokens' logits exist at a time.
    """
    operands = [autocast_operand(x) for x in (student_hidden, student_weight, teacher_hidden, teacher_weight)]
    if any_dtensor(*operands, labels):
        options = {"beta": beta, "ignore_index": ignore_index, "temperature": temperature, "backend": backend}
        sizes = {"low_memory": low_memory, "chunk_tokens": chunk_tokens}
        return dtensor_rules().linear_jsd(linear_jsd, *operands, labels=labels, **options, **sizes)
    hidden, head, teacher_hidden, teacher_head = operands
    settings = beta, ignore_index, temperature, backend or "", chunk_tokens, low_memory, False
    return _run(_Problem(hidden, head, None, teacher_hidden, teacher_head, None, labels, *settings))[0]
