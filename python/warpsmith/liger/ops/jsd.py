"""Generalised Jensen-Shannon divergence."""

from torch import Tensor

import warpsmith as ws


class LigerJSDFunction:
    @staticmethod
    def apply(
        _input: Tensor,
        target: Tensor,
        shift_labels: Tensor | None = None,
        beta: float = 0.5,
        ignore_index: int = -100,
        jsd_impl: str | None = None,
        jsd_mode: str | None = None,
    ) -> Tensor:
        loss = ws.jsd(_input, target.detach(), beta=beta, labels=shift_labels, ignore_index=ignore_index)
        return loss.to(_input.dtype)
