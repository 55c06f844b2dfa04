"""A batch's slots in order of expert, with their routing weights."""

from typing import NamedTuple

import torch
from torch import Tensor

from warpsmith import routing


class ExpertRows(NamedTuple):
    weights: Tensor
    ends: Tensor
    row_tokens: Tensor
    row_experts: Tensor
    slot_rows: Tensor

    @staticmethod
    def of(mapping: routing.ExpertMapping, weights: Tensor) -> "ExpertRows":
        return ExpertRows(
            weights, mapping.expert_end, mapping.pos_to_token, mapping.pos_to_expert, mapping.token_topk_to_pos
        )

    def row_weights(self) -> Tensor:
        by_slot = self.weights.float().reshape(-1, 1)
        return routing.expand(by_slot, self.slot_rows.view(-1, 1), self.row_experts)[:, 0]

    def weights_gradient(self, row_dots: Tensor, grad_y: Tensor, down_bias: Tensor | None) -> Tensor:
        """From columns that sum to `<grad_y, activation @ down>` for each row."""
        grad = routing.reduce(row_dots, self.slot_rows.view(-1, 1)).sum(1).view(self.slot_rows.shape)
        if down_bias is not None:
            experts = self.row_experts[self.slot_rows.clamp(min=0)].clamp(min=0).long()
            grad = grad + torch.where(self.slot_rows >= 0, (grad_y @ down_bias.T).gather(1, experts), 0)
        return grad.to(self.weights.dtype)
