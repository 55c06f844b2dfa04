"""A head and its cross-entropy."""

import torch
from torch import Tensor

import warpsmith as ws
from warpsmith.liger.ops.cross_entropy import Results, all_results


class LigerFusedLinearCrossEntropyFunction:
    @staticmethod
    def apply(
        _input: Tensor,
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
        ce_impl: str | None = None,
        ce_mode: str | None = None,
        chunk_mem_const: int = 1,
    ) -> Results:
        """`accum_dtype=None` means FP32: a 16-bit sum of the head's gradient has to be asked for."""
        result = ws.linear_cross_entropy(
            _input,
            weight,
            target,
            bias=bias,
            weight=ce_weight,
            ignore_index=ignore_index,
            reduction=reduction,
            label_smoothing=label_smoothing,
            softcap=softcap,
            z_loss=lse_square_scale,
            use_token_scaling=use_token_scaling,
            return_z_loss=return_z_loss,
            return_token_accuracy=return_token_accuracy,
            return_predicted_tokens=return_predicted_tokens,
            accum_dtype=accum_dtype or torch.float32,
        )
        loss, z_loss, accuracy, predicted = all_results(result)
        return loss, None if z_loss is None else z_loss.to(_input.dtype), accuracy, predicted
