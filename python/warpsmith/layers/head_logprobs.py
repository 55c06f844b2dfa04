"""Each token's log-probability, which is its cross-entropy negated, and what else RL trainers read of the softmax.

A head that is trained needs each token's upstream gradient before its own can be made. Rather than make all the
logits again, the forward pass goes through bands of classes, and keeps those that fit in the memory of that
gradient and of the accumulator that bands do not need, and a little more.
"""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warpsmith._core.checks import require_numbers
from warpsmith._core.hooks import dtensor_rules
from warpsmith._core.operator import refuse_double_backward
from warpsmith._core.tensors import any_dtensor, dense_like, is_fake
from warpsmith.layers import head as loop
from warpsmith.layers.head import Gradients
from warpsmith.layers.head_cross_entropy import Operands, checked_operands, chunked_loss
from warpsmith.layers.head_products import Chunk, Head
from warpsmith.layers.recipe import Recipe, resolve
from warpsmith.ops import batch_loss
from warpsmith.ops.batch_loss import ALL, SUMMARY_FLOATS, TOTALS_SIZE, BatchLoss, Labels, LossOptions, Upstream

# For each unit of the hidden size. With more, few logits could be kept and the bands would be narrow.
_MOST_TOKENS = 16


class LogprobsOutput(NamedTuple):
    """What `linear_logprobs` returns with `entropy=True`. The first two have gradients."""

    logprobs: Tensor
    entropy: Tensor
    #: `log(sum(p**2))`.
    log_sum_sq_probs: Tensor
    mean_logits: Tensor
    #: Whether the target is the first of the largest logits.
    is_top1: Tensor


class _KeptLogits(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, head: Tensor, bias: Tensor | None, target: Tensor, options: Any) -> Any:
        tokens, grad_head = len(hidden), dense_like(head)
        results = batch_loss.allocate_results(hidden, tokens, options)
        moments = batch_loss.allocate_moments(hidden, tokens, options)
        labels = Labels(target, None, results.loss.new_empty(TOTALS_SIZE), len(head), options)
        batch, spare = BatchLoss(results, labels, moments), loop.spare_logits(grad_head, tokens)
        kept, others = loop.overlaid_bands(grad_head, spare)
        parts = labels.totals.new_empty((len(kept) + len(others), tokens, SUMMARY_FLOATS))
        places = iter(parts)

        def summarise(chunk: Chunk) -> None:
            labels.summarise(ALL, chunk.bands[0].logits, chunk.bands[0].classes.start, next(places))

        chunks = [Chunk(slice(0, tokens), [band]) for band in others + kept]
        loop.sweep(Head(hidden, head, bias), chunks, summarise, Gradients())
        summaries = batch.add_summaries(ALL, parts)
        ctx.save_for_backward(hidden, head, bias, target, labels.totals, summaries, grad_head, spare)
        ctx.options = options
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(x for x in (*results[1:], *moments[1:]) if x is not None))
        return *results, *moments

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor | None, *others: Any) -> Any:
        refuse_double_backward()
        hidden, head, bias, target, totals, summaries, grad_head, spare = ctx.saved_tensors
        if torch._C._autograd._get_current_graph_task_keep_graph():
            grad_head, spare = grad_head.clone(), spare.clone()
        torch.autograd.graph.increment_version((grad_head, spare))
        labels = Labels(target, None, totals, len(head), ctx.options)
        upstream = Upstream(totals.new_zeros(()) if grad_loss is None else grad_loss, others[3])
        gradients = Gradients(
            dense_like(hidden, torch.float32) if ctx.needs_input_grad[0] else None,
            head_rest=grad_head,
            bias=dense_like(bias, torch.float32) if ctx.needs_input_grad[2] else None,
        )

        def write_gradient(chunk: Chunk) -> None:
            classes, logits = chunk.bands[0]
            labels.write_gradient(ALL, logits, classes.start, summaries, upstream, logits)

        kept, again = loop.overlaid_bands(grad_head, spare)
        chunks = [
            Chunk(slice(0, len(hidden)), [band], place < len(kept)) for place, band in enumerate(kept + again)
        ]
        loop.sweep(Head(hidden, head, bias), chunks, write_gradient, gradients)
        # Autograd narrows the others. It takes a tensor that is still saved for one that it must copy.
        return gradients.hidden, grad_head.detach(), gradients.bias, None, None


def _keeps_logits(hidden: Tensor, head: Tensor, options: LossOptions) -> bool:
    """FP16 needs the chunks' protection from underflow."""
    if torch.compiler.is_compiling() or not (torch.is_grad_enabled() and head.requires_grad):
        return False
    fits = 0 < hidden.shape[:-1].numel() <= _MOST_TOKENS * head.shape[1] and len(head) > 0
    is_plain = not options.class_groups and loop.owns_results() and not is_fake(hidden)
    return fits and is_plain and hidden.dtype != torch.float16


def _local(
    operands: Operands,
    target: Tensor,
    _: None,
    options: LossOptions,
    *,
    chunk_tokens: int | None,
    recipe: Recipe | None,
) -> list[Any]:
    hidden, head, bias = operands
    if chunk_tokens is not None or recipe is not None or not _keeps_logits(hidden, head, options):
        return chunked_loss(operands, target, None, options, chunk_tokens=chunk_tokens, recipe=recipe)
    rows = hidden.reshape(target.numel(), hidden.shape[-1])
    results = _KeptLogits.apply(rows, head, bias, batch_loss.kernel_target(target).reshape(-1), options)
    return [None if x is None else x.view(target.shape) for x in results]


def linear_logprobs(
    hidden: Tensor,
    head_weight: Tensor,
    target: Tensor,
    *,
    bias: Tensor | None = None,
    temperature: float = 1.0,
    softcap: float | None = None,
    entropy: bool = False,
    logit_scale: float = 1.0,
    ignore_index: int = -100,
    chunk_tokens: int | None = None,
    precision: str | Recipe = "bf16",
    backend: str | None = None,
) -> Any:
    """Each target's log-probability under `F.linear(hidden, head_weight, bias)`, without holding all the logits.

    `hidden` is `[..., H]`, `head_weight` `[V, H]` and `target` `[...]`. The logits are multiplied by `logit_scale`,
    capped as in `cross_entropy`, and then divided by `temperature`. Results are FP32 `[...]`, and 0 where the
    target is `ignore_index`. With `entropy=True` it returns a `LogprobsOutput`. `chunk_tokens` and `precision` are
    as for `linear_cross_entropy`.
    """
    op = "linear_logprobs"
    operands = checked_operands(op, hidden, head_weight, bias, target)
    loop.check_chunk_tokens(op, chunk_tokens)
    require_numbers(op, temperature=temperature, logit_scale=logit_scale, softcap=softcap)
    for name, value in (("temperature", temperature), ("logit_scale", logit_scale), ("softcap", softcap)):
        if value is not None and not 0 < value < math.inf:
            raise ValueError(f"{op}: {name} is {value}, expected a finite number above 0")
    options = LossOptions(
        ignore_index,
        "none",
        softcap=None if softcap is None else softcap / temperature,
        backend=backend or "",
        wants_accuracy=entropy,
        wants_moments=entropy,
        logit_scale=logit_scale / temperature,
    )
    run = functools.partial(_local, chunk_tokens=chunk_tokens, recipe=resolve(op, precision))
    if any_dtensor(*operands, target):
        loss, _, hits, _, *moments = dtensor_rules().of_hidden(op, run, operands, target, None, options)
    else:
        loss, _, hits, _, *moments = run(operands, target, None, options)
    logprobs = 0.0 - loss  # Negation would leave -0 on ignored rows.
    return LogprobsOutput._make((logprobs, *moments, hits == 1)) if entropy else logprobs
