"""Cross-entropy."""

from typing import Any

import torch
from torch import Tensor

import warpsmith as ws

#: The loss, the z-loss, the token accuracy and the predicted tokens.
Results = tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]


def all_results(result: Any) -> Results:
    return (
        (result, None, None, None) if isinstance(result, Tensor) else (result[0], result[1], result[2], result[3])
    )


class LigerCrossEntropyFunction:
    @staticmethod
    def apply(
        _input: Tensor,
        target: Tensor,
        weight: Tensor | None,
        ignore_index: int = -100,
        lse_square_scale: float = 0.0,
        label_smoothing: float = 0.0,
        reduction: str = "mean",
        softcap: float | None = None,
        return_z_loss: bool = False,
        return_token_accuracy: bool = False,
        return_predicted_tokens: bool = False,
        loss_dtype: torch.dtype | None = None,
        in_place: bool = False,
    ) -> Results:
        if loss_dtype not in (None, torch.float32):
            raise ValueError(f"cross_entropy: loss_dtype is {loss_dtype}, expected None or torch.float32")
        # The op's results are FP32 under autocast, and otherwise of the logits' dtype.
        with torch.autocast("cuda" if _input.is_cuda else "cpu", enabled=loss_dtype is not None):
            result = ws.cross_entropy(
                _input,
                target,
                weight=weight,
                ignore_index=ignore_index,
                reduction=reduction,
                label_smoothing=label_smoothing,
                softcap=softcap,
                z_loss=lse_square_scale,
                return_z_loss=return_z_loss,
                return_token_accuracy=return_token_accuracy,
                return_predicted_tokens=return_predicted_tokens,
            )
        return all_results(result)
