"""Describes linear modules, and PEFT's adapters on them, as a `Projection`.

Nothing is remembered between calls, so adapters may be added, switched, disabled or merged at any time.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from warpsmith.hf import guards, stored
from warpsmith.hf.guards import Obstacle, require
from warpsmith.layers.adapters import Adapter
from warpsmith.layers.dora import Magnitude
from warpsmith.layers.node import Inputs
from warpsmith.layers.projection import Projection
from warpsmith.layers.recipe import Recipe, precision_for

_LORA = "peft.tuners.lora.layer", "peft.tuners.lora.bnb"


class Lora(NamedTuple):
    """One of a module's active adapters."""

    a: Tensor
    b: Tensor
    bias: Tensor | None
    scale: float
    dropout: float
    #: DoRA's.
    magnitude: Tensor | None = None


def is_peft(module: Any, name: str) -> bool:
    cls = type(module)
    return cls.__name__ == name and cls.__module__ in _LORA


def _factor(module: Any) -> Any:
    stored.require_plain_linear(module)
    if obstacle := guards.skip_obstacle(module):
        raise Obstacle(obstacle)
    if obstacle := guards.tensor_obstacle(weight := guards.parameter(module, "weight")):
        raise Obstacle(f"has a weight that {obstacle}")
    return weight


def _dropout(module: Any) -> float:
    require(guards.skip_obstacle(module))
    if type(module) is nn.Identity:
        return 0.0
    if type(module) is not nn.Dropout:
        raise Obstacle(f"has an adapter whose dropout is a {type(module).__name__}")
    return float(module.p) if module.training else 0.0


def _magnitude(wrapper: Any, name: str) -> Tensor:
    variant = type(wrapper.lora_variant[name])
    if (variant.__module__, variant.__name__) != ("peft.tuners.lora.variants", "DoraLinearVariant"):
        raise Obstacle(f"has an adapter of PEFT's {variant.__name__}")
    module = wrapper._modules["lora_magnitude_vector"]._modules[name]
    require(guards.skip_obstacle(module) or guards.weight_obstacle(module))
    weight: Tensor = module.weight
    return weight


def active_adapters(wrapper: Any) -> list[Lora]:
    """Those that one of PEFT's LoRA layers would add in a call now."""
    require(guards.skip_obstacle(wrapper))
    if wrapper.merged_adapters:
        if wrapper.disable_adapters:
            raise Obstacle("has a merged adapter that PEFT is about to take out")
        return []
    if wrapper.disable_adapters:
        return []
    children, adapters = wrapper._modules, []
    downs, ups = children["lora_A"]._modules, children["lora_B"]._modules
    for name in wrapper.active_adapters:
        if name not in downs:
            continue
        magnitude = _magnitude(wrapper, name) if name in wrapper.lora_variant else None
        a, b, bias = _factor(downs[name]), _factor(ups[name]), guards.parameter(ups[name], "bias")
        dropout = _dropout(children["lora_dropout"]._modules[name])
        adapters.append(Lora(a, b, bias, float(wrapper.scaling[name]), dropout, magnitude))
    if len(adapters) > 1 and any(adapter.magnitude is not None for adapter in adapters):
        raise Obstacle("has DoRA beside another active adapter")
    return adapters


def _part(module: Any, inputs: Inputs) -> tuple[Any, Tensor | None, list[Lora]]:
    """The weight, the bias with the adapters' in it, and the adapters."""
    adapters = []
    if is_peft(module, "Linear") or is_peft(module, "Linear4bit"):
        adapters, module = active_adapters(module), module._modules["base_layer"]
    weight, bias = stored.linear_weight(inputs, module), guards.parameter(module, "bias")
    for adapter in adapters:
        if adapter.bias is not None:
            bias = adapter.bias * adapter.scale if bias is None else adapter.bias * adapter.scale + bias
    return weight, bias, adapters


def adapter_steps(inputs: Inputs, adapters: Sequence[tuple[Lora, int]]) -> tuple[Adapter, ...]:
    """From each adapter and the first output that it adds to."""
    steps, state = [], None
    for (a, b, _, scale, dropout, _), start in adapters:
        if dropout and state is None:
            state = inputs.add_random_state()
        span = start, start + b.shape[-2]
        steps.append(Adapter(inputs.add(a), inputs.add(b), a.shape[-2], *span, scale, dropout, state))
    return tuple(steps)


def projection(inputs: Inputs, parent: Any, names: Sequence[str], recipe: Recipe | None) -> Projection:
    """The named children, which read one input, side by side."""
    return _joined(inputs, names, [parent._modules[name] for name in names], precision_for(parent, recipe))


def lone_projection(inputs: Inputs, module: Any, name: str, recipe: Recipe | None) -> Projection:
    return _joined(inputs, (name,), (module,), precision_for(module, recipe))


def _joined(inputs: Inputs, names: Sequence[str], modules: Sequence[Any], recipe: Recipe | None) -> Projection:
    weights, biases, sizes, magnitudes, start, first = [], [], [], [], 0, None
    adapters: list[tuple[Lora, int]] = []
    for index, name in enumerate(names):
        try:
            weight, bias, own = _part(modules[index], inputs)
        except Obstacle as obstacle:
            raise Obstacle(f"{name} {obstacle.args[0]}") from None
        is_encoded = not isinstance(weight, Tensor)
        size, traits = weight.shape[0], (weight.shape[1], None if is_encoded else weight.dtype)
        if traits != (first := first or traits):
            raise Obstacle(f"{name} differs from {names[0]} in dtype or inputs")
        if is_encoded and recipe is not None and not weight.takes(recipe):
            raise Obstacle(f"{name} is not stored in {recipe}")
        if own and own[0].magnitude is not None:
            magnitudes.append(Magnitude(inputs.add(own[0].magnitude), index, len(adapters)))
        weights.append(weight)
        biases.append(bias)
        sizes.append(size)
        adapters += [(adapter, start) for adapter in own]
        start += size
    if magnitudes and not is_encoded and any(weight.requires_grad for weight in weights):
        raise Obstacle(f"{names[magnitudes[0].weight]} has DoRA, beside a weight that is trained")
    bias_slots: tuple[int, ...] = ()
    if given := [bias for bias in biases if bias is not None]:
        dtype = given[0].dtype if all(bias.dtype == given[0].dtype for bias in given) else torch.float32
        filled = (
            given[0].new_zeros(size) if bias is None else bias for bias, size in zip(biases, sizes, strict=True)
        )
        bias_slots = tuple(inputs.add(bias.to(dtype)) for bias in filled)
    return Projection(
        () if is_encoded else tuple([inputs.add(weight) for weight in weights]),
        bias_slots,
        tuple(sizes) if len(sizes) > 1 else (),
        adapter_steps(inputs, adapters) if adapters else (),
        recipe,
        encoded=tuple(weights) if is_encoded else (),
        magnitudes=tuple(magnitudes),
    )
