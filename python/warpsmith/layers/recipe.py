"""The formats of a layer's operands, and the presets."""

import dataclasses
import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from warpsmith._core.checks import require_type
from warpsmith.quant import format as formats
from warpsmith.quant.format import QuantFormat

Pair = tuple[QuantFormat, QuantFormat]
_PAIRS = ("activations", "gradients", "weights")
_RECASTS = "|recasts"
#: In a pretrained model the last tenth of the layers makes about a third of the 8-bit recipes' error in the loss.
_BF16_SHARE_IN_8_BITS = 0.1


@dataclass(frozen=True)
class Recipe:
    """A rowwise and a columnwise format for each operand of `y = x @ weight.T` and of its two gradients.

    `kept` is the format in which the backward pass finds a gated activation's input, and the experts' input.
    `bf16_share` is the share of a model's last decoder layers that `patch` leaves unquantized by default.
    Without `keeps_weights` no cast of a weight outlives its product, and the backward pass makes its own.
    """

    activations: Pair
    gradients: Pair
    weights: Pair
    kept: QuantFormat
    bf16_share: float = 0.0
    keeps_weights: bool = True
    # What stands for the formats in an operator's arguments, and `parse` reads.
    text: str = field(init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        for name in _PAIRS:
            pair = getattr(self, name)
            require_type("Recipe", name, pair, tuple, "a pair of formats")
            if len(pair) != 2:
                raise ValueError(
                    f"Recipe: {name} has {len(pair)} items, expected a rowwise and a columnwise format"
                )
            _check_format(f"{name}[0]", pair[0], False, name == "gradients", False)
            _check_format(f"{name}[1]", pair[1], True, name == "gradients", name != "weights")
        _check_format("kept", self.kept, False, False, False)
        if not 0 <= self.bf16_share <= 1:
            raise ValueError(f"Recipe: bf16_share is {self.bf16_share}, expected 0 to 1")
        every = (*self.activations, *self.gradients, *self.weights, self.kept)
        ending = "" if self.keeps_weights else _RECASTS
        object.__setattr__(self, "text", "|".join([format.text for format in every]) + ending)

    @staticmethod
    def preset(name: str, **changes: Any) -> "Recipe":
        """The recipe of a precision, with any fields changed."""
        if name not in PRESETS:
            raise ValueError(f"Recipe.preset: name is {name!r}, expected one of: {', '.join(PRESETS)}")
        return dataclasses.replace(PRESETS[name], **changes)

    def __str__(self) -> str:
        """The preset's name, if it has a preset's formats."""
        text = self.text.removesuffix(_RECASTS)
        return next((name for name, preset in PRESETS.items() if preset.text == text), "a custom recipe")

    @functools.cached_property
    def is_fp8(self) -> bool:
        """Only these operands are multiplied as they are stored, so only they can be taken a part at a time."""
        return str(self) in ("fp8", "fp8_blockwise")

    @functools.cached_property
    def is_stochastic(self) -> bool:
        return any(format.stochastic for format in self.gradients)

    @functools.cached_property
    def recast(self) -> Pair:
        """The format of the experts' kept input, and of its columnwise cast.

        Between scales that are powers of two, the second cast changes only exponents.
        """
        kept, columnwise = (
            format.replace(rule="ceil") if format.rule == "amax" else format
            for format in (self.kept, self.activations[1])
        )
        return kept, columnwise


def _check_format(name: str, format: Any, columnwise: bool, may_draw: bool, may_transform: bool) -> None:
    require_type("Recipe", name, format, QuantFormat, "a QuantFormat")
    for is_wrong, expected in (
        (format.transposed_data != columnwise, f"transposed_data={columnwise}"),
        (format.block[0] == "whole", "blocks of at most 128 rows"),
        (format.rule == "lossless", "a rule that casts floats"),
        (format.stochastic and not may_draw, "stochastic rounding for gradients alone"),
        (format.hadamard and not may_transform, "a Hadamard transform on the weight gradient's operands alone"),
    ):
        if is_wrong:
            raise ValueError(f"Recipe: {name} is {format}, expected {expected}")


def _fp8(shares_scales: bool) -> Recipe:
    """If the input `shares_scales` among its columns, the weight gradient runs at the other products' rate."""
    # The usual floor of 1e-4 would flush the gradients of a mean over many tokens.
    plain, weights = QuantFormat(amax_floor=2.0**-64), formats.PRESETS["fp8_128x128"]
    rows, columns = plain.replace(layout="column"), plain.columnwise(transposed_data=True)
    inputs = plain.replace(block=weights.block).columnwise() if shares_scales else columns
    return Recipe((rows, inputs), (rows, columns), (weights, weights.columnwise()), rows, _BF16_SHARE_IN_8_BITS)


def _both(rowwise: QuantFormat, **changes: Any) -> Pair:
    return rowwise, rowwise.columnwise(transposed_data=True, transposed_scales=True, **changes)


def _swizzled(name: str) -> QuantFormat:
    """With its scales as Blackwell's tensor cores read them."""
    return formats.PRESETS[name].replace(layout="swizzled")


def _microscaled(name: str, bf16_share: float = 0.0) -> Recipe:
    pair = _both(_swizzled(name))
    return Recipe(pair, pair, pair, _swizzled("mxfp8"), bf16_share)


def _nvfp4() -> Recipe:
    plain = _swizzled("nvfp4")
    return Recipe(
        activations=_both(plain, hadamard=True),
        gradients=_both(plain.replace(stochastic=True), hadamard=True),
        weights=_both(plain.replace(square=True)),
        kept=_swizzled("mxfp8"),
        bf16_share=0.15,
    )


PRESETS: Mapping[str, Recipe] = {
    "fp8": _fp8(shares_scales=True),
    "fp8_blockwise": _fp8(shares_scales=False),
    "mxfp8": _microscaled("mxfp8", _BF16_SHARE_IN_8_BITS),
    "mxfp4": _microscaled("mxfp4"),
    "nvfp4": _nvfp4(),
}
PRECISIONS = ("bf16", *PRESETS)


def resolve(op: str, precision: str | Recipe) -> Recipe | None:
    """None stands for "bf16"."""
    if isinstance(precision, Recipe):
        return precision
    if precision not in PRECISIONS:
        names = ", ".join(map(repr, PRECISIONS))
        raise ValueError(f"{op}: precision is {precision!r}, expected {names} or a Recipe")
    return PRESETS.get(precision)


def is_under_fsdp(module: Any) -> bool:
    return getattr(module, "_is_fsdp_managed_module", False)


def precision_for(module: Any, precision: str | Recipe | None) -> Any:
    """The precision in which to use a module's weights.

    FSDP gathers them for each pass. A cast that was kept would undo its saving, and miss changes to the shards.
    """
    if precision is None or not is_under_fsdp(module):
        return precision
    recipe = resolve(type(module).__name__, precision)
    return precision if recipe is None else dataclasses.replace(recipe, keeps_weights=False)


@functools.lru_cache(maxsize=256)
def parse(text: str) -> Recipe:
    *pairs, kept = map(formats.parse, text.removesuffix(_RECASTS).split("|"))
    operands = (pairs[0], pairs[1]), (pairs[2], pairs[3]), (pairs[4], pairs[5])
    return Recipe(*operands, kept, keeps_weights=not text.endswith(_RECASTS))
