"""Liger's functions."""

from dataclasses import dataclass

import torch
from torch import Tensor

from warpsmith.liger import ops
from warpsmith.liger.ops.cross_entropy import Results

liger_layer_norm = ops.LigerLayerNormFunction.apply
liger_geglu = ops.LigerGELUMulFunction.apply
liger_rope = ops.LigerRopeFunction.apply


@dataclass
class CrossEntropyOutput:
    """What a loss returns once any `return_*` flag is set."""

    loss: Tensor
    z_loss: Tensor | None = None
    token_accuracy: Tensor | None = None
    predicted_tokens: Tensor | None = None


def _loss_or_output(results: Results) -> Tensor | CrossEntropyOutput:
    return results[0] if all(extra is None for extra in results[1:]) else CrossEntropyOutput(*results)


def liger_rms_norm(
    X: Tensor,
    W: Tensor | None,
    eps: float,
    offset: float = 0.0,
    casting_mode: str | int = "llama",
    in_place: bool = True,
) -> Tensor:
    return ops.LigerRMSNormFunction.apply(X, W, eps, offset, casting_mode)


def liger_fused_add_rms_norm(
    X: Tensor,
    R: Tensor,
    W: Tensor,
    eps: float,
    offset: float = 0.0,
    casting_mode: str | int = "llama",
    in_place: bool = True,
) -> tuple[Tensor, Tensor]:
    return ops.LigerFusedAddRMSNormFunction.apply(X, R, W, eps, offset, casting_mode)


def liger_softmax(x: Tensor) -> Tensor:
    return ops.LigerSoftmaxFunction.apply(x)


def liger_swiglu(a: Tensor, b: Tensor) -> Tensor:
    return ops.LigerSiLUMulFunction.apply(a, b)


def liger_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    lse_square_scale: float = 0.0,
    softcap: float | None = None,
    return_z_loss: bool = False,
    return_token_accuracy: bool = False,
    return_predicted_tokens: bool = False,
    loss_dtype: torch.dtype | None = None,
    in_place: bool = False,
) -> Tensor | CrossEntropyOutput:
    """`size_average` and `reduce` do nothing."""
    terms = weight, ignore_index, lse_square_scale, label_smoothing, reduction, softcap
    wants = return_z_loss, return_token_accuracy, return_predicted_tokens
    return _loss_or_output(ops.LigerCrossEntropyFunction.apply(input, target, *terms, *wants, loss_dtype))


def liger_fused_linear_cross_entropy(
    input: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    ce_weight: Tensor | None = None,
    ignore_index: int = -100,
    lse_square_scale: float = 0.0,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
    softcap: float | None = None,
    return_z_loss: bool = False,
    accum_dtype: torch.dtype | None = None,
    use_token_scaling: bool = False,
    return_token_accuracy: bool = False,
    return_predicted_tokens: bool = False,
    chunk_mem_const: int = 1,
) -> Tensor | CrossEntropyOutput:
    terms = ce_weight, ignore_index, lse_square_scale, label_smoothing, reduction, softcap
    rest = return_z_loss, accum_dtype, use_token_scaling, return_token_accuracy, return_predicted_tokens
    return _loss_or_output(
        ops.LigerFusedLinearCrossEntropyFunction.apply(input, weight, target, bias, *terms, *rest)
    )


def liger_kl_div(
    input: Tensor,
    target: Tensor,
    size_average: bool = True,
    reduce: bool = True,
    reduction: str = "mean",
    log_target: bool = False,
    eps: float = 1e-10,
) -> Tensor:
    """`size_average` and `reduce` do nothing."""
    return ops.LigerKLDivLossFunction.apply(input, target, reduction, log_target, eps)


def liger_jsd(
    input: Tensor, target: Tensor, shift_labels: Tensor | None = None, beta: float = 0.5, ignore_index: int = -100
) -> Tensor:
    return ops.LigerJSDFunction.apply(input, target, shift_labels, beta, ignore_index)


def liger_fused_linear_jsd(
    student_input: Tensor,
    student_weight: Tensor,
    teacher_input: Tensor,
    teacher_weight: Tensor,
    shift_labels: Tensor | None = None,
    jsd_beta: float = 0.5,
    ignore_index: int = -100,
    temperature: float = 1.0,
    accum_dtype: torch.dtype | None = None,
) -> Tensor:
    operands = student_input, student_weight, teacher_input, teacher_weight, shift_labels
    return ops.LigerFusedLinearJSDFunction.apply(*operands, jsd_beta, ignore_index, temperature, accum_dtype)
