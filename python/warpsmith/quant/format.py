"""Every choice of a cast, and the presets."""

import ast
import functools
import struct
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal, get_args

import torch

from warpsmith._core.checks import require_type
from warpsmith._core.native import native
from warpsmith._core.records import crosses_as_text

Side = int | Literal["whole"]

_FLOAT32 = torch.finfo(torch.float32)


@dataclass(frozen=True, repr=False)
class QuantFormat:
    """How `[M, K]` values are cast. docs/quantization.md has the meaning of each choice.

    Blocks are given in the coordinates of the input, however the result is stored. Choices that do not go together
    raise ValueError.
    """

    # The names of each choice are in the order of its enum in quant.hpp.
    element: Literal["e4m3", "e5m2", "e2m1", "e5m6"] = "e4m3"
    block: tuple[Side, Side] = (1, 128)
    rule: Literal["amax", "ceil", "mx", "floor", "nvfp4", "lossless"] = "amax"
    scale_type: Literal["float32", "e8m0", "e4m3"] = "float32"
    layout: Literal["row", "column", "packed", "padded", "swizzled"] = "row"
    transposed_data: bool = False
    transposed_scales: bool = False
    square: bool = False
    amax_floor: float | None = None
    amax_per_row: bool = False
    fast_math: bool = False
    stochastic: bool = False
    hadamard: bool = False
    hadamard_signs: int = 0xD7E8
    # What stands for the format in an operator's arguments, and `parse` reads.
    text: str = field(init=False, compare=False)

    def __post_init__(self) -> None:
        if isinstance(self.block, list):
            object.__setattr__(self, "block", tuple(self.block))
        values = tuple(self.choices().values())
        if torch.compiler.is_dynamo_compiling():  # The operator checks the choices, when it parses the text.
            values = _specialized(values)
        else:
            native.check_format(self.key)
        object.__setattr__(self, "text", repr(values))

    @staticmethod
    def preset(name: str, **changes: Any) -> "QuantFormat":
        """One of `ws.quant.PRESETS`, with any choices changed."""
        return resolve("QuantFormat.preset", "name", name).replace(**changes)

    def choices(self) -> dict[str, Any]:
        """The constructor's arguments."""
        return {name: getattr(self, name) for name in _DEFAULTS}

    def replace(self, **changes: Any) -> "QuantFormat":
        return QuantFormat(**{**self.choices(), **changes})

    def columnwise(self, **changes: Any) -> "QuantFormat":
        """The customary partner of this format for the other direction, with any choices changed."""
        height, width = self.block
        if width == 1:
            raise ValueError(f"columnwise: block is {self.block}, expected one that does not run down the columns")
        as_transpose = height != 1 or self.element == "e2m1"
        turned = {
            "block": (width, height) if height == 1 else self.block,
            "transposed_data": as_transpose or width == "whole",
            "transposed_scales": as_transpose or self.layout in ("packed", "swizzled"),
        }
        return self.replace(**{**turned, **changes})

    @functools.cached_property
    def key(self) -> str:
        """The form in which C++ takes a format: its members in order, as unsigned numbers."""
        return "".join(f"{number} " for name, value in self.choices().items() for number in _numbers(name, value))

    def __repr__(self) -> str:
        shown = (
            f"{name}={value!r}"
            for name, value in self.choices().items()
            if name in _NAMES or name == "block" or value != _DEFAULTS[name]
        )
        return f"QuantFormat({', '.join(shown)})"

    def __str__(self) -> str:
        """The preset's name, if it is one."""
        return next((name for name, preset in PRESETS.items() if preset == self), repr(self))


_DEFAULTS = {member.name: member.default for member in fields(QuantFormat) if member.init}
_NAMES = {name: get_args(QuantFormat.__annotations__[name]) for name in ("element", "rule", "scale_type", "layout")}


def _specialized(value: Any) -> Any:
    """torch.compile makes a symbol of a number that has changed between calls, and a format needs the number."""
    from torch.fx.experimental.symbolic_shapes import guard_scalar  # Slow to import, unless compiling.

    if isinstance(value, tuple):
        return tuple(_specialized(item) for item in value)
    return guard_scalar(value) if isinstance(value, (int, float)) else value


def _numbers(name: str, value: Any) -> tuple[int, ...]:
    """Types are compared exactly, since `parse` must be able to read each value's repr."""
    if name in _NAMES:
        if type(value) is str and value in _NAMES[name]:
            return (_NAMES[name].index(value),)
        expected = "one of: " + ", ".join(_NAMES[name])
    elif name == "block":
        if type(value) is tuple and len(value) == 2 and all(map(_is_side, value)):
            return tuple(0 if side == "whole" else side for side in value)
        expected = "two sides, each a positive int or 'whole'"
    elif name == "amax_floor":
        if value is None or (type(value) in (int, float) and _FLOAT32.tiny <= value <= _FLOAT32.max):
            return struct.unpack("I", struct.pack("f", value or 0))
        expected = "None or a positive float in float32's normal range"
    elif name == "hadamard_signs":
        if type(value) is int and 0 <= value <= 0xFFFF:
            return (value,)
        expected = "an int of 16 bits"
    else:
        if type(value) is bool:
            return (int(value),)
        expected = "True or False"
    raise ValueError(f"QuantFormat: {name} is {value!r}, expected {expected}")


def _is_side(side: Any) -> bool:
    return 0 < side < 2**31 if type(side) is int else type(side) is str and side == "whole"


PRESETS: Mapping[str, QuantFormat] = {
    "fp8": QuantFormat(),
    "fp8_128x128": QuantFormat(block=(128, 128)),
    "mxfp8": QuantFormat("e4m3", (1, 32), "mx", "e8m0"),
    "mxfp8_e5m2": QuantFormat("e5m2", (1, 32), "mx", "e8m0"),
    "mxfp4": QuantFormat("e2m1", (1, 32), "floor", "e8m0"),
    "mxfp4_ceil": QuantFormat("e2m1", (1, 32), "ceil", "e8m0"),
    "nvfp4": QuantFormat("e2m1", (1, 16), "nvfp4", "e4m3"),
    "e5m6": QuantFormat("e5m6", (1, "whole")),
}


def resolve(op: str, name: str, format: str | QuantFormat) -> QuantFormat:
    if isinstance(format, QuantFormat):
        return format
    require_type(op, name, format, str, "a preset's name or a QuantFormat")
    if format not in PRESETS:
        raise ValueError(f"{op}: {name} is {format!r}, expected a QuantFormat or one of: {', '.join(PRESETS)}")
    return PRESETS[format]


@functools.lru_cache(maxsize=1024)
def parse(text: str) -> QuantFormat:
    return QuantFormat(*ast.literal_eval(text))


crosses_as_text(QuantFormat, parse)


@functools.lru_cache(maxsize=1024)
def from_key(key: str) -> QuantFormat:
    """The inverse of `QuantFormat.key`."""
    numbers = map(int, key.split())

    def read(name: str) -> Any:
        number = next(numbers)
        if name in _NAMES:
            return _NAMES[name][number]
        if name == "block":
            return number or "whole", next(numbers) or "whole"
        if name == "amax_floor":
            return struct.unpack("f", struct.pack("I", number))[0] or None
        return number if name == "hadamard_signs" else bool(number)

    return QuantFormat(*map(read, _DEFAULTS))
