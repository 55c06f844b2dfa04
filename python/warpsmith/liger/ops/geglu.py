"""GeGLU in its tanh form."""

from torch import Tensor

import warpsmith as ws


class LigerGELUMulFunction:
    @staticmethod
    def apply(a: Tensor, b: Tensor) -> Tensor:
        return ws.geglu(a, b, approximate="tanh")
