"""The linear modules of block-FP8 checkpoints, whose stock forward has no backward pass."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from warpsmith.hf import binding, steps, stored
from warpsmith.hf.experts import weights_obstacle
from warpsmith.hf.guards import Obstacle
from warpsmith.layers.node import Inputs, run
from warpsmith.layers.projection import Projection
from warpsmith.layers.recipe import Recipe


def _step(inputs: Inputs, module: Any, recipe: Recipe | None) -> Projection:
    part, biases = (
        stored.blocks(inputs, module, "weight"),
        () if module.bias is None else (inputs.add(module.bias),),
    )
    return Projection((), biases, recipe=recipe if recipe and part.takes(recipe) else None, encoded=(part,))


def linear(self: Any, recipe: Recipe | None, input: Tensor) -> Any:
    try:
        inputs = steps.inputs_for(input)
        step = _step(inputs, self, recipe)
    except Obstacle:
        return type(self).forward(self, input)
    return run(step, inputs)[0]


def obstacle(module: Any) -> str | None:
    """Why no gradient passes through a module that `has_blocks`."""
    if not binding.installed(module):
        return "is not patched"
    return stored.obstacle_to(_step, module, None) if stored.is_fp8_linear(module) else weights_obstacle(module)


def _apply(module: Any, convert: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
    kept = {id(tensor) for tensor in stored.codes_and_scales(module)}

    def keeping_dtype(tensor: Tensor) -> Tensor:
        if id(tensor) in kept and (sample := convert(tensor.new_empty(0))).dtype != tensor.dtype:
            return tensor.to(sample.device)
        return convert(tensor)

    return type(module)._apply(module, keeping_dtype, *args, **kwargs)


def guard_dtypes(modules: Sequence[Any]) -> None:
    """`model.to(dtype)` would turn FP8 codes into floats, which the stock forward takes for the weights."""
    for module in modules:
        if binding.installed(module) and stored.has_blocks(module):
            vars(module)["_apply"] = functools.partial(_apply, module)
            vars(module)["compute_dtype"] = torch.float32  # PEFT would give new adapters the dtype of the codes.
        elif getattr(vars(module).get("_apply"), "func", None) is _apply:
            del vars(module)["_apply"], vars(module)["compute_dtype"]


def tell_trainers(modules: Sequence[Any]) -> None:
    """`Trainer` asks a model's quantizer whether gradients pass through all of its quantized modules."""
    for model in modules:
        quantizer = vars(model).get("hf_quantizer")
        if quantizer is None or not (parts := [part for part in model.modules() if stored.has_blocks(part)]):
            continue
        from warpsmith.hf.quantizers import KEEPING

        for stock, ours in KEEPING.values():
            if type(quantizer) in (stock, ours):
                quantizer.__class__, quantizer.is_trainable = ours, not any(map(obstacle, parts))
