"""SwiGLU, of two tensors or a packed one."""

from torch import Tensor

import warpsmith as ws


class LigerSiLUMulFunction:
    @staticmethod
    def apply(a: Tensor, b: Tensor, gate_multiplier: float = 1.0, down_multiplier: float = 1.0) -> Tensor:
        return ws.swiglu(a, b, gate_multiplier=gate_multiplier, down_multiplier=down_multiplier)


class LigerFusedGateUpSiLUMulFunction:
    @staticmethod
    def apply(y: Tensor, in_place: bool = False) -> Tensor:
        return ws.swiglu(y)
