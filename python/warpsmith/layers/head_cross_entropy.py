"""A language-model head and its cross-entropy, a chunk of tokens at a time.

Where the upstream gradient will be a mere factor, the forward pass makes the gradients too, while each chunk's
logits exist, and the first backward pass only scales them. That holds for a mean or a sum, and for each token's
loss under a frozen head. Any other backward pass runs the chunks again.
"""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warpsmith._core.checks import require_operand
from warpsmith._core.hooks import dtensor_rules
from warpsmith._core.operator import operator
from warpsmith._core.records import crosses_as_text
from warpsmith._core.tensors import any_dtensor, autocast_operand, new_fp32
from warpsmith.backends import goes_to
from warpsmith.layers import head as loop
from warpsmith.layers.head import Ahead, Gradients
from warpsmith.layers.head_products import CastExponentialHead, Chunk, ExponentialHead, Head, QuantizedHead
from warpsmith.layers.recipe import Recipe, parse, resolve
from warpsmith.ops import batch_loss
from warpsmith.ops.batch_loss import BatchLoss, CrossEntropyOutput, Labels, LossOptions, Moments, Upstream
from warpsmith.ops.matmul import suits_hopper
from warpsmith.quant.casts import ROW_DOT_COLUMNS

crosses_as_text(Recipe, parse)

#: The hidden states, the head's weight and its bias.
Operands = tuple[Tensor, Tensor, Tensor | None]


class _Call(NamedTuple):
    hidden: Tensor
    head: Tensor
    bias: Tensor | None
    target: Tensor
    weight: Tensor | None
    divisor: Tensor | None
    #: With none, all tokens are one chunk.
    accumulator: torch.dtype | None
    chunk_tokens: int | None
    recipe: Recipe | None
    options: LossOptions


class _Outputs(NamedTuple):
    results: CrossEntropyOutput
    moments: Moments
    gradients: Gradients
    #: What the gradients lack.
    factor: Tensor


def exponentials_are_faster(hidden: Tensor, head: Tensor, backend: str, is_cast: bool) -> bool:
    asked = backend == "sm90" or (not backend and goes_to("cross_entropy", hidden.device, "sm90"))
    if is_cast:
        return asked and goes_to("scaled_mm", hidden.device, "sm90")
    return asked and head.shape[0] % 8 == 0 and suits_hopper(hidden, head)


def _takes_exponentials(
    hidden: Tensor, head: Tensor, bias: Tensor | None, options: LossOptions, recipe: Recipe | None
) -> bool:
    """FP16 lacks the range for them, and the other options need each logit."""
    needs_logits = options.softcap is not None or options.label_smoothing != 0 or options.needs_summaries
    if needs_logits or options.wants_accuracy or options.wants_predicted or bias is not None:
        return False
    if recipe and not (recipe.is_fp8 and head.shape[0] % ROW_DOT_COLUMNS == 0 and head.numel()):
        return False
    if hidden.dtype != torch.bfloat16 or not exponentials_are_faster(hidden, head, options.backend, bool(recipe)):
        return False
    return bool(recipe) or goes_to(
        "scale_gradient", hidden.device
    )  # A plug-in need not take a factor for each row.


def _lifted(given: Upstream, labels: Labels, factor: Tensor) -> Upstream:
    """The upstream gradients times a power of two that lifts the logits' gradient clear of FP16's subnormals.

    A loss scaler would do that, but its factor arrives only with the backward pass. `factor` gets the reciprocal.
    """
    (loss_scale, z_loss_scale), options = labels.scales, labels.options
    peak = loss_scale if labels.weight is None else loss_scale * labels.weight.abs().max()
    peak = peak + abs(options.z_loss) * 64 * z_loss_scale
    if given.loss is not None and given.loss.numel() > 0:
        peak = peak * given.loss.abs().max()
        peak = peak if given.entropy is None else peak + given.entropy.abs().max()
    exponent = loop.FP16_PEAK_EXPONENT - torch.frexp((peak * options.logit_scale).nan_to_num(1.0, 1.0)).exponent
    boost = torch.exp2(exponent.clamp(-100, 100).float())
    torch.reciprocal(boost, out=factor)
    grad_entropy = None if given.entropy is None else given.entropy * boost
    return Upstream(boost if given.loss is None else given.loss * boost, grad_entropy)


def _head(call: _Call, needs: Sequence[bool], is_one_chunk: bool) -> Head:
    exponentiates = is_one_chunk or _takes_exponentials(
        call.hidden, call.head, call.bias, call.options, call.recipe
    )
    if call.recipe and exponentiates:
        return CastExponentialHead(call.hidden, call.head, call.target, call.recipe, needs[0], needs[1])
    if call.recipe:
        return QuantizedHead(call.hidden, call.head, call.bias, call.recipe, needs[0], needs[1])
    if exponentiates:
        return ExponentialHead(call.hidden, call.head, call.target, is_one_chunk)
    return Head(call.hidden, call.head, call.bias)


def _chunks(call: _Call, head: Head, gradients: Gradients, all_classes: int) -> Iterable[Chunk]:
    """Their size goes by all ranks' classes, since the ranks that share a token must agree."""
    hidden, tokens = call.hidden, call.hidden.shape[0]
    if gradients.is_whole and (whole := gradients.head_rest) is not None:
        return [Chunk(slice(0, tokens), loop.overlaid_bands(whole, loop.spare_logits(whole, tokens))[0])]
    row_bytes = all_classes * hidden.element_size()
    size = loop.default_chunk_tokens(tokens, row_bytes, hidden.is_cuda)
    if gradients.head_rest is None and call.options.reduction == "none" and not call.recipe:
        size = min(size, loop.lean_chunk_tokens(hidden.shape[1], row_bytes))
    dtype = torch.uint8 if isinstance(head, CastExponentialHead) else None
    return loop.token_chunks(hidden, call.head.shape[0], call.chunk_tokens or size, dtype)


def _save(ctx: Any, outputs: _Outputs, call: _Call, _upstream: Upstream, needs: Sequence[bool]) -> None:
    constants = *outputs.results[1:], *outputs.moments[1:], *outputs.gradients, outputs.factor
    ctx.mark_non_differentiable(*(output for output in constants if output is not None))
    ctx.save_for_backward(*call[:6])
    ctx.settings, ctx.options, ctx.dtype = call[6:], call.options, call.hidden.dtype
    ctx.ahead = Ahead(outputs.gradients, outputs.factor, needs)


def _is_a_factor(needs: Sequence[bool], options: LossOptions, beside: Tensor) -> bool:
    """Whether the loss's upstream gradient can multiply these gradients after they are made."""
    if options.reduction != "none":
        return True
    return not any(needs[1:]) and (torch.compiler.is_compiling() or goes_to("scale_gradient", beside.device))


def _backward(ctx: Any, grad_loss: Any, *others: Any) -> tuple[Tensor | None, ...]:
    needs, grad_entropy, ahead = ctx.needs_input_grad[:3], others[3], ctx.ahead
    grad_loss = torch.zeros_like(grad_entropy) if grad_loss is None else grad_loss
    scales = grad_entropy is None and _is_a_factor(needs, ctx.options, grad_loss)
    if not ahead.serve(needs if scales else ()):
        upstream = Upstream() if scales else Upstream(grad_loss, grad_entropy)
        ahead = Ahead(*_op(_Call(*ctx.saved_tensors, *ctx.settings), upstream, needs)[2:], needs)
    gradients: tuple[Tensor | None, ...] = ahead.finish(grad_loss if scales else None, ctx.dtype)
    return gradients


@operator("linear_cross_entropy", backward=_backward, save=_save)
def _op(call: _Call, upstream: Upstream, needs: Sequence[bool]) -> Iterator[_Outputs]:
    hidden, tokens, options = call.hidden, call.hidden.shape[0], call.options
    results = batch_loss.allocate_results(hidden, tokens, options)
    moments = batch_loss.allocate_moments(hidden, tokens, options)
    gradients = Gradients.allocate(hidden, call.head, needs, call.accumulator, not call.recipe)
    yield _Outputs(results, moments, gradients, factor := new_fp32(hidden))
    totals, classes = factor.new_empty(batch_loss.TOTALS_SIZE), options.classes or call.head.shape[0]
    batch = BatchLoss(results, labels := Labels(call.target, call.weight, totals, classes, options), moments)
    if call.divisor is not None:
        labels.scales.div_(call.divisor)
    if gradients.are_wanted and hidden.dtype == torch.float16 and call.accumulator == torch.float32:
        upstream = _lifted(upstream, labels, factor)
    else:
        factor.fill_(1.0)
    head = _head(call, needs, gradients.is_whole)

    def loss(chunk: Chunk) -> Tensor | None:
        rows, logits = chunk.rows, chunk.bands[0].logits
        if isinstance(head, ExponentialHead):
            return batch.add_exponentials(rows, head.take_exponentials(chunk), upstream.of(rows))
        if isinstance(head, CastExponentialHead):
            head.scale_rows(batch.add_exponentials(rows, head.take_exponentials(), upstream.of(rows), True))
        else:
            batch.add_rows(rows, logits, None, upstream.of(rows), logits if gradients.are_wanted else None)
        return None

    loop.sweep(head, _chunks(call, head, gradients, classes), loss, gradients)
    batch.finish()


def checked_operands(op: str, hidden: Tensor, head: Tensor, bias: Tensor | None, target: Tensor) -> Operands:
    """As autocast hands them to a matmul."""
    hidden, head, bias = autocast_operand(hidden), autocast_operand(head), autocast_operand(bias)
    loop.check_head(op, "hidden", hidden, "head_weight", head)
    require_operand(op, "bias", bias, head.shape[:1], (hidden.dtype,), hidden)
    if target.shape != hidden.shape[:-1]:
        raise ValueError(f"{op}: target has shape {list(target.shape)}, expected {list(hidden.shape[:-1])}")
    return hidden, head, bias


def _divisor_tensor(divisor: Any, reduction: str, hidden: Tensor) -> Tensor | None:
    if divisor is None:
        return None
    if reduction != "sum":
        raise ValueError(f"linear_cross_entropy: reduction is '{reduction}', expected 'sum' with a divisor")
    if not isinstance(divisor, Tensor):
        return hidden.new_full((), divisor, dtype=torch.float32)
    if divisor.numel() != 1:
        raise ValueError(f"linear_cross_entropy: divisor has shape {list(divisor.shape)}, expected one value")
    whole: Tensor = divisor.full_tensor() if any_dtensor(divisor) else divisor  # type: ignore[attr-defined]
    return whole.detach().to(hidden.device, torch.float32).reshape(())


def chunked_loss(
    operands: Operands,
    target: Tensor,
    weight: Tensor | None,
    options: LossOptions,
    *,
    divisor: Tensor | float | None = None,
    accumulator: torch.dtype | None = torch.float32,
    chunk_tokens: int | None,
    recipe: Recipe | None,
) -> list[Any]:
    """Of plain tensors: the fields of a `CrossEntropyOutput`, and then the three moments."""
    hidden, head, bias = operands
    hidden = hidden.reshape(target.numel(), hidden.shape[-1])
    needs = [torch.is_grad_enabled() and x is not None and x.requires_grad for x in operands]
    if not _is_a_factor(needs, options, hidden):
        needs = [False] * 3
    # All the exponentials then take no more memory than an accumulator. That changes the operator's outputs, which
    # a compiled graph must know whatever backend it later runs on.
    is_default = accumulator == torch.float32 and chunk_tokens is None and recipe is None
    is_short = not torch.compiler.is_compiling() and 0 < hidden.shape[0] <= 2 * hidden.shape[1]
    if is_default and is_short and _takes_exponentials(hidden, head, bias, options, None):
        accumulator = None
    labels = (
        batch_loss.kernel_target(target).reshape(-1),
        weight,
        _divisor_tensor(divisor, options.reduction, hidden),
    )
    outputs = _op(_Call(hidden, head, bias, *labels, accumulator, chunk_tokens, recipe, options), Upstream(), needs)
    return [x if x is None or x.dim() == 0 else x.view(target.shape) for x in (*outputs.results, *outputs.moments)]


def linear_cross_entropy(
    hidden: Tensor,
    head_weight: Tensor,
    target: Tensor,
    *,
    bias: Tensor | None = None,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    use_token_scaling: bool = False,
    return_z_loss: bool = False,
    return_token_accuracy: bool = False,
    return_predicted_tokens: bool = False,
    divisor: Tensor | float | None = None,
    accum_dtype: torch.dtype | None = torch.float32,
    chunk_tokens: int | None = None,
    precision: str | Recipe = "bf16",
    backend: str | None = None,
) -> Any:
    """`cross_entropy(F.linear(hidden, head_weight, bias), target)`, holding one chunk of logits at a time.

    `hidden` is `[..., H]`, `head_weight` `[V, H]` and `target` `[...]`. The loss is FP32. Beside the options of
    `cross_entropy`:

    - `divisor` divides a sum, as transformers' `num_items_in_batch` does.
    - `accum_dtype` is that of the head's and the bias's gradients while chunks add to them. None means the head's
      own, which takes less memory and rounds once a chunk.
    - `chunk_tokens` overrides the size of a chunk.
    - `precision` is that of the head's three matmuls, as in `linear`. The logits' terms from up to 64 of the
      largest channels of `hidden` stay in bfloat16.
    """
    recipe = resolve("linear_cross_entropy", precision)
    operands = checked_operands("linear_cross_entropy", hidden, head_weight, bias, target)
    dtype = operands[0].dtype
    if accum_dtype not in (None, torch.float32, dtype):
        raise TypeError(f"linear_cross_entropy: accum_dtype is {accum_dtype}, expected float32, {dtype} or None")
    if recipe is not None and (accum_dtype or dtype) != torch.float32:
        raise TypeError(f"linear_cross_entropy: accum_dtype is {accum_dtype}, expected float32 with {recipe}")
    loop.check_chunk_tokens("linear_cross_entropy", chunk_tokens)

    wants = (return_z_loss, return_token_accuracy, return_predicted_tokens)
    options = LossOptions(
        ignore_index, reduction, label_smoothing, softcap, z_loss, use_token_scaling, backend or "", *wants
    )
    run = functools.partial(
        chunked_loss, divisor=divisor, accumulator=accum_dtype or dtype, chunk_tokens=chunk_tokens, recipe=recipe
    )
    if any_dtensor(*operands, target, weight):
        results = dtensor_rules().of_hidden("linear_cross_entropy", run, operands, target, weight, options)
    else:
        results = run(operands, target, weight, options)
    return batch_loss.public_results(CrossEntropyOutput(*results[:4]), options, dtype)
