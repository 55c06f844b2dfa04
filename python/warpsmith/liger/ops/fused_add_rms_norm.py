"""RMS norm after a residual add."""

from torch import Tensor

import warpsmith as ws


class LigerFusedAddRMSNormFunction:
    @staticmethod
    def apply(
        X: Tensor,
        R: Tensor,
        W: Tensor,
        eps: float,
        offset: float = 0.0,
        casting_mode: str | int = "llama",
        in_place: bool = False,
    ) -> tuple[Tensor, Tensor]:
        return ws.add_rms_norm(X, R, W, eps, offset=offset, casting_mode=casting_mode)
