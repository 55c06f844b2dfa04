"""Layer norm."""

from torch import Tensor

import warpsmith as ws


class LigerLayerNormFunction:
    @staticmethod
    def apply(X: Tensor, W: Tensor | None, B: Tensor | None, eps: float) -> Tensor:
        return ws.layer_norm(X, W, B, eps)
