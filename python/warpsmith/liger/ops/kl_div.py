"""Kullback-Leibler divergence."""

from torch import Tensor

import warpsmith as ws


class LigerKLDivLossFunction:
    @staticmethod
    def apply(
        y_pred: Tensor, y_true: Tensor, reduction: str = "batchmean", log_target: bool = False, eps: float = 1e-10
    ) -> Tensor:
        return ws.kl_div(y_pred, y_true.detach(), reduction=reduction, log_target=log_target, eps=eps)
