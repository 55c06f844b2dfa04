"""Gated activations."""

from torch import Tensor, nn

from warpsmith.ops.activation import geglu, swiglu


class SwiGLU(nn.Module):
    """`warpsmith.swiglu` of a gate and up, or of one tensor that holds both, the gate first."""

    def __init__(self, *, gate_multiplier: float = 1.0, down_multiplier: float = 1.0) -> None:
        super().__init__()
        self.gate_multiplier, self.down_multiplier = gate_multiplier, down_multiplier

    def forward(self, gate: Tensor, up: Tensor | None = None) -> Tensor:
        return swiglu(gate, up, gate_multiplier=self.gate_multiplier, down_multiplier=self.down_multiplier)

    def extra_repr(self) -> str:
        return f"gate_multiplier={self.gate_multiplier}, down_multiplier={self.down_multiplier}"


class GeGLU(nn.Module):
    """`warpsmith.geglu` of a gate and up, or of one tensor that holds both, the gate first."""

    def __init__(self, approximate: str = "tanh") -> None:
        super().__init__()
        self.approximate = approximate

    def forward(self, gate: Tensor, up: Tensor | None = None) -> Tensor:
        return geglu(gate, up, approximate=self.approximate)

    def extra_repr(self) -> str:
        return f"approximate={self.approximate!r}"
