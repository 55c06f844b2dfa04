"""The gated activations that the products fuse."""

import math
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from warpsmith._core.native import native

_GELU_FORMS = {"gelu": "none", "gelu_tanh": "tanh"}


@dataclass(frozen=True)
class Glu:
    """`(clamp(up, -limit, limit) + up_offset) * activation(g)`, where `g = min(gate_scale * gate, limit)`.

    "silu" is `g * sigmoid(alpha * g)`. The defaults give SwiGLU, with all gate columns before the up columns.
    `interleaved` alternates them, gate first. GPT-OSS has `Glu(True, alpha=1.702, limit=7.0, up_offset=1.0)`.
    """

    interleaved: bool = False
    alpha: float = 1.0
    limit: float = math.inf
    up_offset: float = 0.0
    activation: Literal["silu", "gelu", "gelu_tanh"] = "silu"
    gate_scale: float = 1.0

    @property
    def is_silu(self) -> bool:
        """Whether the gate is SiLU with no `gate_scale`, which every kernel has."""
        return self.activation == "silu" and self.gate_scale == 1

    @property
    def has_kernel(self) -> bool:
        """Whether the elementwise `swiglu` or `geglu` computes it, which `forward` and `backward` need."""
        plain = not self.interleaved and self.alpha == 1 and self.limit == math.inf and self.up_offset == 0
        return plain and (self.activation == "silu" or (self.activation in _GELU_FORMS and self.gate_scale == 1))

    def forward(self, preactivation: Tensor, y: Tensor) -> None:
        halves = preactivation.tensor_split(2, -1)
        if self.activation == "silu":
            native.swiglu_forward(*halves, y, self.gate_scale, 1.0, "")
        else:
            native.geglu_forward(*halves, y, _GELU_FORMS[self.activation], "")

    def backward(self, grad_y: Tensor, preactivation: Tensor, grad: Tensor, y: Tensor) -> None:
        """Writes the preactivation's gradient, and `y` again."""
        tensors = grad_y, *preactivation.tensor_split(2, -1), *grad.tensor_split(2, -1), y
        if self.activation == "silu":
            native.swiglu_backward(*tensors, self.gate_scale, 1.0, "")
        else:
            native.geglu_backward(*tensors, _GELU_FORMS[self.activation], "")


PLAIN_SWIGLU = Glu()


def glu_options(glu: Glu) -> tuple[bool, float, float, float, str, float]:
    """As the binding's record `GluOptions`."""
    return glu.interleaved, glu.alpha, glu.limit, glu.up_offset, glu.activation, glu.gate_scale
