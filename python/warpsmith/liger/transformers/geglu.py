"""An MLP with GeGLU."""

from typing import Any

from torch import Tensor

from warpsmith.liger.transformers._mlp import GatedMLP
from warpsmith.liger.transformers.functional import liger_geglu


class LigerGEGLUMLP(GatedMLP):
    """Uses the tanh form, whatever activation the config names."""

    def __init__(self, config: Any) -> None:
        super().__init__(config)

    def forward(self, x: Tensor) -> Any:
        return self.down_proj(liger_geglu(self.gate_proj(x), self.up_proj(x)))
