"""Two heads and the Jensen-Shannon divergence between them."""

import torch
from torch import Tensor

import warpsmith as ws


class LigerFusedLinearJSDFunction:
    @staticmethod
    def apply(
        student_input: Tensor,
        student_weight: Tensor,
        teacher_input: Tensor,
        teacher_weight: Tensor,
        shift_labels: Tensor | None = None,
        jsd_beta: float = 0.5,
        ignore_index: int = -100,
        temperature: float = 1.0,
        accum_dtype: torch.dtype | None = None,
        jsd_impl: str | None = None,
        jsd_mode: str | None = None,
    ) -> Tensor:
        """The sums are FP32, whatever `accum_dtype` is."""
        operands = student_input, student_weight, teacher_input.detach(), teacher_weight.detach()
        return ws.linear_jsd(
            *operands, labels=shift_labels, beta=jsd_beta, ignore_index=ignore_index, temperature=temperature
        )
