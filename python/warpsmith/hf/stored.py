"""Describes a module's weight, in floats or frozen in a quantized format, or raises the obstacle."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from warpsmith._core.tensors import PLAIN_TYPES
from warpsmith.hf import guards
from warpsmith.hf.guards import Obstacle, require
from warpsmith.layers.encoded import Blocks, Codebook, Encoded
from warpsmith.layers.node import Inputs

#: Where transformers defines the modules of block-FP8 checkpoints.
FP8_HOME = "transformers.integrations.finegrained_fp8"
EXPERT_WEIGHTS = "gate_up_proj", "down_proj"
_ELEMENTS = {torch.float8_e4m3fn: ("e4m3", 1), torch.uint8: ("e2m1", 2), torch.int8: ("e2m1", 2)}
_MX_WIDTH = 32


class Mxfp4Codes(nn.Parameter):
    """GPT-OSS's `[experts, outputs, blocks, 16]` bytes, in place of `[experts, inputs, outputs]` floats."""

    @property
    def ds_shape(self) -> tuple[int, int, int]:
        """By this name PEFT asks for the shape that adapters must fit."""
        experts, outputs, blocks, _ = self.shape
        return experts, blocks * _MX_WIDTH, outputs


def any_inputs(dtype: torch.dtype | None = None) -> Inputs:
    """Stand for a training step's, where a description is made only to be looked at."""
    inputs = Inputs(torch.empty(1, 1, 1, dtype=dtype, device="meta"))
    inputs.is_autocasting = True
    return inputs


def obstacle_to(describe: Callable[..., Any], *args: Any) -> str | None:
    """What `describe(inputs, *args)` would raise in a training step."""
    try:
        describe(any_inputs(), *args)
    except Obstacle as obstacle:
        return str(obstacle)
    return None


def _is(module: Any, home: str, name: str) -> bool:
    return type(module).__name__ == name and type(module).__module__ == home


def is_fp8_linear(module: Any) -> bool:
    return _is(module, FP8_HOME, "FP8Linear")


def _scales(module: Any, name: str) -> Any:
    parameters = module._parameters
    return parameters.get(f"{name}_scale_inv", parameters.get(f"{name}_scales"))


def has_blocks(module: Any) -> bool:
    """Whether it is a linear module, or experts, with scales beside its codes."""
    return _scales(module, "weight") is not None or _scales(module, "down_proj") is not None


def codes_and_scales(module: Any) -> list[Tensor]:
    pairs = [(codes, _scales(module, name)) for name, codes in module._parameters.items()]
    return [tensor for pair in pairs if pair[1] is not None for tensor in pair]


def blocks(inputs: Inputs, module: Any, name: str) -> Blocks:
    if "parametrizations" in module._modules:
        raise RuntimeError(f"PEFT is adding an adapter to the codes of a {type(module).__name__}; see patch_report")
    codes, scales = getattr(module, name), _scales(module, name)
    if not isinstance(codes, Mxfp4Codes) and type(codes) not in PLAIN_TYPES:
        raise Obstacle(f"has a {name} that is a {type(codes).__name__}")
    if codes.dtype not in _ELEMENTS:
        raise Obstacle(f"has a {name} in {codes.dtype} beside its scales")
    (element, per_byte), codes = _ELEMENTS[codes.dtype], codes.detach().view(torch.uint8)
    codes = codes.flatten(2) if codes.dim() == 4 else codes
    *stacked, rows, columns = shape = *codes.shape[:-1], codes.shape[-1] * per_byte
    height, width = (1, _MX_WIDTH) if element == "e2m1" else module.block_size or (0, 0)
    halves = 2 if name == "gate_up_proj" and height != 1 else 1  # The gate and up were quantized apart.
    down, across = -(-rows // halves // (height or rows)) * halves, -(-columns // (width or columns))
    if width not in (0, 16, 32, 64, 128) or scales.numel() != math.prod(stacked) * down * across:
        raise Obstacle(f"has {list(scales.shape)} scales for {height} x {width} blocks of a {list(shape)} {name}")
    scales = scales.detach().view(torch.uint8) if scales.element_size() == 1 else scales.detach()
    slots = inputs.add(codes), inputs.add(scales.reshape(*stacked, down, across))
    return Blocks(shape, slots, element, (height, width), rows // halves)


def _codebook(inputs: Inputs, module: Any) -> Codebook:
    codes, dtype = module.weight, module.compute_dtype if module.compute_type_is_set else None
    state = getattr(codes, "quant_state", None)
    if state is None or codes.dtype != torch.uint8 or getattr(state, "packing_format_for_cpu", False):
        raise Obstacle("has a 4-bit weight that is not stored as plain bytes")
    _require_dtype(inputs, "compute_dtype", dtype or inputs.dtype)
    tensors, outer_block = [codes.data.view(-1), state.code, state.absmax], 1
    if state.nested:
        outer = state.state2
        tensors, outer_block = [*tensors, outer.code, outer.absmax, state.offset.view(1)], outer.blocksize
    rows, columns = state.shape
    return Codebook((rows, columns), tuple([inputs.add(x) for x in tensors]), state.blocksize, outer_block)


def _require_dtype(inputs: Inputs, name: str, dtype: torch.dtype) -> None:
    """As the stock matmul would."""
    if dtype != inputs.dtype and not inputs.is_autocasting:
        raise Obstacle(f"has a {dtype} {name}, for an input of {inputs.dtype}")


def floats(inputs: Inputs, module: Any, name: str = "weight") -> Tensor:
    weight: Tensor = guards.parameter(module, name)
    if obstacle := guards.tensor_obstacle(weight):
        raise Obstacle(f"has a {name} that {obstacle}")
    _require_dtype(inputs, name, weight.dtype)
    return weight


def require_plain_linear(module: Any) -> None:
    if type(module) is not nn.Linear:
        raise Obstacle(f"is a {type(module).__module__}.{type(module).__name__}, not a plain nn.Linear")


def linear_weight(inputs: Inputs, module: Any) -> Tensor | Encoded:
    """That of a linear module whose call nothing would miss."""
    if type(module) is nn.Linear:
        require(guards.skip_obstacle(module))
        return floats(inputs, module)
    is_4_bit = _is(module, "bitsandbytes.nn.modules", "Linear4bit")
    if not (is_4_bit or is_fp8_linear(module)):
        require_plain_linear(module)
    require(guards.skip_obstacle(module))
    return _codebook(inputs, module) if is_4_bit else blocks(inputs, module, "weight")
