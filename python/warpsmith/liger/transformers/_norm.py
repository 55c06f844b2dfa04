"""What the norms' modules share."""

import torch
from torch import nn

_INITIAL_VALUES = {"ones": 1.0, "zeros": 0.0}


class Norm(nn.Module):
    weight: nn.Parameter

    def __init__(self, hidden_size: int, eps: float, init_fn: str, has_weight: bool = True) -> None:
        super().__init__()
        if init_fn not in _INITIAL_VALUES:
            raise ValueError(f"{type(self).__name__}: init_fn is {init_fn!r}, expected 'ones' or 'zeros'")
        self.hidden_size, self.variance_epsilon = hidden_size, eps
        weight = nn.Parameter(torch.empty(hidden_size).fill_(_INITIAL_VALUES[init_fn])) if has_weight else None
        self.register_parameter("weight", weight)

    def extra_repr(self) -> str:
        return f"{self.hidden_size}, eps={self.variance_epsilon}"
