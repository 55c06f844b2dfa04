"""Cross-entropy on logits that exist."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from warpsmith._core.hooks import dtensor_rules
from warpsmith._core.native import native
from warpsmith._core.operator import operator
from warpsmith._core.tensors import any_dtensor, dense_like, is_autocasting, new_fp32
from warpsmith.ops import batch_loss
from warpsmith.ops.batch_loss import ALL, BatchLoss, CrossEntropyOutput, Labels, LossOptions, Upstream


@operator("cross_entropy_backward")
def _backward(
    grad_loss: Tensor,
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    statistics: Tensor,
    totals: Tensor,
    options: LossOptions,
) -> Iterator[Tensor]:
    yield (grad_logits := dense_like(logits))
    labels = Labels(target, weight, totals, options.classes or logits.shape[1], options)
    if options.needs_summaries:
        labels.write_gradient(ALL, logits, 0, statistics, Upstream(grad_loss), grad_logits)
    else:
        native.cross_entropy_backward(*labels.of(ALL), logits, statistics, grad_loss, grad_logits)


@operator("cross_entropy", "loss z_loss accuracy predicted statistics totals", _backward)
def _forward(
    logits: Tensor, target: Tensor, weight: Tensor | None, options: LossOptions
) -> Iterator[tuple[Tensor, Tensor | None, Tensor | None, Tensor | None, Tensor, Tensor]]:
    if logits.dim() != 2:
        raise ValueError(f"cross_entropy: logits has shape {list(logits.shape)}, expected [rows, classes]")
    results = batch_loss.allocate_results(logits, logits.shape[0], options)
    statistics = new_fp32(logits, logits.shape[0], batch_loss.SUMMARY_FLOATS if options.needs_summaries else 2)
    yield *results, statistics, (totals := statistics.new_empty(batch_loss.TOTALS_SIZE))
    batch = BatchLoss(results, Labels(target, weight, totals, options.classes or logits.shape[1], options))
    batch.add_rows(ALL, logits, statistics)
    batch.finish()


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    *,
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
    backend: str | None = None,
) -> Any:
    """`F.cross_entropy` of logits `[M, V]` and integer targets `[M]`, except that a mean over no rows is 0.

    - `softcap` replaces the logits by `softcap * tanh(logits / softcap)`.
    - `z_loss` adds `z_loss * logsumexp**2` to each row; a mean divides it by the number of kept rows.
    - `use_token_scaling` multiplies each row's loss by its target's probability, held constant.

    Returns the loss, in the logits' dtype or in FP32 under autocast. With any `return_*` flag it returns a
    `CrossEntropyOutput`. A target that is no class raises on the CPU and gives NaN on a GPU.
    """
    wants = (return_z_loss, return_token_accuracy, return_predicted_tokens)
    options = LossOptions(
        ignore_index, reduction, label_smoothing, softcap, z_loss, use_token_scaling, backend or "", *wants
    )
    if any_dtensor(logits, target, weight):
        loss, *others = dtensor_rules().of_logits(_forward, logits, target, weight, options)
    else:
        loss, *others = _forward(logits, batch_loss.kernel_target(target), weight, options)[:4]
    dtype = torch.float32 if is_autocasting(logits) else logits.dtype
    return batch_loss.public_results(CrossEntropyOutput(loss.to(dtype), *others), options, dtype)
