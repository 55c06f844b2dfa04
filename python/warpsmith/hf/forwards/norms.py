"""RMS norms and layer norms."""

from typing import Any

from torch import Tensor

from warpsmith._core.tensors import is_autocasting
from warpsmith.hf import guards, steps
from warpsmith.hf.guards import Obstacle
from warpsmith.hf.sites import Site
from warpsmith.ops.norm import layer_norm as layer_norm_of
from warpsmith.ops.norm import rms_norm_op


def weight_obstacle(self: Any) -> str | None:
    return None if getattr(self, "weight", None) is None else guards.weight_obstacle(self)


def norm(self: Any, site: Site, /, *args: Tensor, **kwargs: Tensor) -> Any:
    x, kind = site.only_argument(args, kwargs), site.kind
    try:
        weight = steps.norm_weight(self, kind, steps.inputs_for(x))
    except Obstacle:
        return type(self).forward(self, x)
    given = weight, *steps.norm_options(self, kind)
    if x.dim() == 4 and x.stride(1) < x.stride(2):  # Heads first, over memory that has tokens first.
        return rms_norm_op(x.transpose(1, 2), *given, "").transpose(1, 2)
    return rms_norm_op(x, *given, "")


def layer_norm_obstacle(self: Any) -> str | None:
    return "spans several axes" if len(self.normalized_shape) != 1 else weight_obstacle(self)


def layer_norm(self: Any, site: Site, input: Tensor) -> Any:
    weight, bias, offset = self.weight, self.bias, site.kind.offset
    widens = input.is_cuda and is_autocasting(input)  # As autocast does, which Nemotron's norm turns off.
    is_uniform = all(parameter is None or parameter.dtype == input.dtype for parameter in (weight, bias))
    fits = input.shape[-1:] == self.normalized_shape and (not offset if widens else is_uniform)
    if guards.tensor_obstacle(input) or layer_norm_obstacle(self) or not fits:
        return type(self).forward(self, input)
    if widens:
        input, (weight, bias) = input.float(), (x if x is None else x.float() for x in (weight, bias))
    return layer_norm_of(input, weight + offset if offset else weight, bias, self.eps)
