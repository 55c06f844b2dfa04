"""SwiGLU's entries in PyTorch, as a plug-in would write them."""

import re

import torch

import warpsmith as ws
from warpsmith._core.native import native


def forward(*, gate, up, y, gate_multiplier, down_multiplier):
    y.copy_(torch.nn.functional.silu(gate.float() * gate_multiplier) * up * down_multiplier)


def backward(*, grad_y, gate, up, grad_gate, grad_up, y, gate_multiplier, down_multiplier):
    if y is not None:
        raise ws.plugins.Decline("it does not recompute y")
    scaled, upstream = gate.float() * gate_multiplier, grad_y.float() * down_multiplier
    grad_gate.copy_(torch.ops.aten.silu_backward(upstream * up, scaled) * gate_multiplier)
    grad_up.copy_(upstream * torch.nn.functional.silu(scaled))


def declines(**_):
    raise ws.plugins.Decline("not today")


def register(name="mine", forward=forward, backward=None, device="cpu", **options):
    functions = {"swiglu_forward": forward, "swiglu_backward": backward}
    given = {entry: function for entry, function in functions.items() if function is not None}
    ws.plugins.register(name, "swiglu", given, device=device, **options)


def calls():
    """Of the one plug-in that is registered, by entry."""
    (plugin,) = ws.plugins.registered()
    return plugin.calls


def run_built_in(entry, arguments):
    """Calls the compiled function with the arguments that a plug-in got."""
    values = [value.key if isinstance(value, ws.QuantFormat) else value for value in arguments.values()]
    # The compiled function also takes a backend's name somewhere, unless it is the last try.
    for trial in [[*values[:i], "", *values[i:]] for i in range(len(values), -1, -1)] + [values]:
        try:
            getattr(native, entry)(*trial)
        except (TypeError, ValueError) as error:
            if not re.match(rf"{entry}: (argument \d+ is|\d+ arguments came)|'' is not a format", str(error)):
                raise
        else:
            return
    raise AssertionError(f"{entry} does not fit the compiled function")
