"""RMS norm."""

from torch import Tensor

import warpsmith as ws


class LigerRMSNormFunction:
    @staticmethod
    def apply(
        X: Tensor,
        W: Tensor | None,
        eps: float,
        offset: float = 0.0,
        casting_mode: str | int = "llama",
        in_place: bool = True,
        row_mode: bool | None = None,
    ) -> Tensor:
        return ws.rms_norm(X, W, eps, offset=offset, casting_mode=casting_mode)
