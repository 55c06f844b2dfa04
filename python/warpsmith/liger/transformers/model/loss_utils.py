"""The loss of a causal language model, from its hidden states or from its logits."""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from warpsmith.hf.guards import tensor_obstacle
from warpsmith.liger.transformers.functional import (
    CrossEntropyOutput,
    liger_cross_entropy,
    liger_fused_linear_cross_entropy,
)

_FORWARDED = frozenset(inspect.signature(liger_fused_linear_cross_entropy).parameters)


def _targets(labels: Any, shift_labels: Tensor | None, ignore_index: int, device: torch.device) -> Tensor:
    if shift_labels is None:
        if labels is None:
            raise ValueError("labels is None, expected labels or shift_labels")
        shift_labels = F.pad(labels[..., 1:], (0, 1), value=ignore_index)
    return shift_labels.to(device).flatten()


def _per_item(loss: Any, items: Tensor | int | None) -> Any:
    return loss if items is None else loss / (items.to(loss.device) if isinstance(items, Tensor) else items)


def unpack_cross_entropy_result(result: Any) -> tuple[Any, ...]:
    """The loss, the z-loss, the token accuracy and the predicted tokens, with None for those not asked for."""
    if isinstance(result, CrossEntropyOutput):
        return result.loss, result.z_loss, result.token_accuracy, result.predicted_tokens
    return (*(result if isinstance(result, tuple) else (result,)), None, None, None)[:4]


def LigerForCausalLMLoss(
    hidden_states: Tensor,
    lm_head_weight: Tensor,
    labels: Tensor | None,
    hidden_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    final_logit_softcapping: float | None = None,
    return_token_accuracy: bool = False,
    return_predicted_tokens: bool = False,
    **kwargs: Any,
) -> Any:
    """The mean over the next tokens, or their sum over `num_items_in_batch`. `shift_labels` is used as it is.

    Keywords of `liger_fused_linear_cross_entropy` go to it, and any others are dropped.
    """
    result = liger_fused_linear_cross_entropy(
        hidden_states.reshape(-1, hidden_size),
        lm_head_weight,
        _targets(labels, shift_labels, ignore_index, hidden_states.device),
        ignore_index=ignore_index,
        reduction="mean" if num_items_in_batch is None else "sum",
        softcap=final_logit_softcapping,
        return_token_accuracy=return_token_accuracy,
        return_predicted_tokens=return_predicted_tokens,
        **{name: value for name, value in kwargs.items() if name in _FORWARDED},
    )
    loss, _, accuracy, predicted = unpack_cross_entropy_result(result)
    loss = _per_item(loss, num_items_in_batch)
    return loss if accuracy is None and predicted is None else CrossEntropyOutput(loss, None, accuracy, predicted)


def loss_of_logits(
    logits: Tensor,
    labels: Tensor | None,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **_: Any,
) -> Any:
    """transformers' `ForCausalLMLoss`, without its FP32 copy of the logits."""
    rows, target = logits.reshape(-1, vocab_size), _targets(labels, shift_labels, ignore_index, logits.device)
    options: dict[str, Any] = {
        "ignore_index": ignore_index,
        "reduction": "mean" if num_items_in_batch is None else "sum",
    }
    if tensor_obstacle(logits):
        return _per_item(F.cross_entropy(rows.float(), target, **options), num_items_in_batch)
    return _per_item(liger_cross_entropy(rows, target, loss_dtype=torch.float32, **options), num_items_in_batch)
