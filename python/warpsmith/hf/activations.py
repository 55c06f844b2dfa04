"""Which gated kernel does the work of an activation module."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from warpsmith.ops.activation import geglu_backward_op, geglu_op, swiglu_backward_op, swiglu_op


class Gate(NamedTuple):
    """`activation(gate) * up`. Without `up`, `gate` holds both."""

    name: str
    #: The kernel's arguments after its tensors.
    options: tuple[Any, ...]

    def __call__(self, gate: Tensor, up: Tensor | None = None) -> Any:
        return (swiglu_op if self.name == "swiglu" else geglu_op)(gate, up, *self.options)

    def backward(self, grad: Tensor, packed: Tensor, wants_result: bool) -> Any:
        op = swiglu_backward_op if self.name == "swiglu" else geglu_backward_op
        return op(grad, packed, None, wants_result, *self.options)


def scaled_swiglu(gate_multiplier: float) -> Gate:
    return Gate("swiglu", (float(gate_multiplier), 1.0, ""))


SWIGLU = scaled_swiglu(1.0)
_GEGLU = {form: Gate("geglu", (form, "")) for form in ("tanh", "none")}
_BY_NAME = {
    "SiLUActivation": SWIGLU,
    "GELUTanh": _GEGLU["tanh"],
    "NewGELUActivation": _GEGLU["tanh"],
    "GELUActivation": _GEGLU["none"],
}


def gate_for(activation: Any) -> Gate | None:
    cls = type(activation)
    if cls.__module__ == "transformers.activations":
        return _BY_NAME.get(cls.__name__)
    if cls is nn.GELU:
        return _GEGLU.get(activation.approximate)
    return SWIGLU if cls is nn.SiLU else None
