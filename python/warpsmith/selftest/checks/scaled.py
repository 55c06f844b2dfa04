"""Products of quantized operands, and the steps that are fused behind them."""

from types import SimpleNamespace
from typing import Any

import torch

import warpsmith as ws
from warpsmith.selftest.checks.drawn_case import Checks
from warpsmith.selftest.checks.gemm import check_weight_gradient, drawn_groups, drawn_sizes, rows_with_nan
from warpsmith.selftest.oracles import scaled
from warpsmith.selftest.oracles import scaled_steps as steps
from warpsmith.selftest.oracles.groups import assert_exact
from warpsmith.selftest.oracles.quant import FORMATS
from warpsmith.selftest.stage import Stage


def _extent(stage: Stage, highest: int, step: int) -> int:
    """The exact operands' codes have no padding, and whole blocks of 128 reach the FP8 kernel."""
    step = 128 if stage.tidy or stage.chance(0.3) else step
    return step * stage.size(highest // step, 1)


def _exact_product(stage: Stage) -> None:
    recipe = stage.pick(*scaled.RECIPES.values())
    depth, width = _extent(stage, 768, 16), _extent(stage, 512, 8)
    groups = drawn_groups(stage, depth * width)
    dtype = stage.pick(scaled.BF16, stage.dtype)
    options = {"alpha": groups.alpha("cpu"), "bias": groups.bias(width, "cpu", dtype)}
    options = {name: value for name, value in options.items() if stage.chance(0.4)}
    a: Any = groups.operand(depth, recipe.rows, "cpu")
    if stage.chance(0.25):
        a, options["gather"] = (
            scaled.exact((50, depth), recipe.rows, "cpu"),
            torch.randint(-3, 53, (groups.rows,)).int(),
        )
    elif stage.chance(0.2):
        a = rows_with_nan(groups, depth, stage.dtype)
    b: Any
    if stage.chance(0.3):  # The input gradient takes the weights' columnwise copy as it is stored.
        b = groups.weights(depth, width, recipe.weights.columnwise(), "cpu")
    else:
        b = groups.weights(width, depth, recipe.weights, "cpu").mT
    actual = stage.on_device(ws.scaled.matmul)(a, b, **groups.keywords, **options, out_dtype=dtype)
    assert_exact(actual, scaled.product(a, b, groups, **options))


def _rounded_product(stage: Stage) -> None:
    """Real values, in any two formats and any shape."""
    formats = [format for format in FORMATS.values() if not format.hadamard]
    a_format, b_format = (
        stage.pick(*scaled.RECIPES.values())[:2] if stage.tidy else (stage.pick(*formats) for _ in "ab")
    )
    depth, width = stage.width(384), stage.width(264)
    groups = drawn_groups(stage, 4 * depth * width)
    a, count = scaled.rounded((groups.rows, depth), a_format, "cpu"), len(groups.spans)
    b: Any = scaled.rounded((count, width, depth), b_format, "cpu").mT
    if not stage.tidy and stage.chance():
        b = scaled.rounded((count, depth, width), b_format, "cpu")
    actual = stage.on_device(ws.grouped_mm)(
        a, b, **groups.keywords, out_dtype=stage.pick(scaled.BF16, torch.float32)
    )
    magnitudes = scaled.product(scaled.values(a).abs(), scaled.values(b).abs(), groups)
    scaled.assert_within_accumulation(actual, scaled.product(a, b, groups), magnitudes, a_format)


def _weight_gradient(stage: Stage) -> None:
    recipe, shape = stage.pick(*scaled.RECIPES.values()), (_extent(stage, 384, 8), _extent(stage, 384, 8))
    groups = drawn_groups(stage, shape[0] * shape[1], recipe.granule)
    a, b = (groups.operand(width, recipe.tokens, "cpu") for width in shape)
    first = groups.alpha("cpu")
    factors = (first, first + 1.5) if stage.chance(0.3) else None
    sums = scaled.outer(a, b, groups, factors and factors[0] * factors[1])
    check_weight_gradient(stage, a, b, groups, sums, global_scales=factors)


def _block_scaled(stage: Stage) -> None:
    """The three products, dense and grouped, with only what Blackwell's tensor cores take as it is."""
    format = scaled.preset(stage.pick("mxfp8", "mxfp4", "nvfp4"), layout=stage.pick("swizzled", "row"))
    by_columns = format.columnwise(transposed_data=True)
    depth, width, form = _extent(stage, 384, 32), _extent(stage, 384, 16), stage.pick("forward", "input", "weight")
    sizes = drawn_sizes(stage, 4 * depth * width)[: stage.pick(1, 8, 8)]
    stage.note(form=form, groups=sizes)
    groups = scaled.grouping(sizes, "cpu", "aligned", dead=stage.pick(0, 128))
    if form == "weight":
        a, b = (groups.operand(columns, by_columns, "cpu") for columns in (depth, width))
        assert_exact(
            stage.on_device(lambda a, b, **rest: ws.grouped_mm(a.mT, b, **rest))(a, b, **groups.keywords),
            scaled.outer(a, b, groups),
        )
        return
    rows, weights = groups.operand(depth, format, "cpu"), groups.weights(width, depth, format, "cpu").mT
    stack = groups.weights(depth, width, by_columns, "cpu") if form == "input" else weights
    assert_exact(
        stage.on_device(ws.scaled.matmul)(rows, stack, **groups.keywords), scaled.product(rows, stack, groups)
    )


def _ops(stage: Stage) -> SimpleNamespace:
    ops = {name: stage.on_device(getattr(ws.scaled, name)) for name in ("glu", "glu_quantize", "glu_backward")}
    return SimpleNamespace(**ops, scatter=stage.on_device(ws.scaled.scatter, "out"))


def _problem(stage: Stage, recipe: scaled.Recipe, backward: bool = False) -> tuple[Any, ...]:
    depth, width = stage.pick(128, 256), _extent(stage, 384, 8) * (1 if backward else 2)
    sizes = drawn_sizes(stage, 4 * depth * width)
    stage.note(groups=sizes)
    return steps.problem(recipe, width, "cpu", sizes, depth, stage.chance(), backward)


def _glu(stage: Stage) -> None:
    glu = stage.pick(*steps.GLUS.values())
    name, formats = stage.pick(*steps.CASTS.values())
    arguments, product, _ = _problem(stage, scaled.RECIPES[name])
    steps.check_glu(arguments, product, glu, _ops(stage))
    steps.check_glu_quantize(arguments, glu, formats, _ops(stage))


def _glu_backward(stage: Stage) -> None:
    arguments, product, groups = _problem(stage, stage.pick(*scaled.KINDS.values()), backward=True)
    steps.check_glu_backward(arguments, product, groups, stage.pick(*steps.GLUS.values()), _ops(stage))


def _scatter(stage: Stage) -> None:
    recipe, width = stage.pick(*scaled.KINDS.values()), _extent(stage, 512, 8)
    stage.note(groups=(sizes := drawn_sizes(stage, 256 * width)))
    call, expected = steps.scatter_problem(
        recipe, sizes, width, stage.pick(scaled.BF16, torch.float32), "cpu", _ops(stage)
    )
    assert_exact(call(), expected)


CHECKS: Checks = {
    "scaled_mm": {
        "scaled_mm": _exact_product,
        "scaled_mm_rounded": _rounded_product,
        "scaled_weight_gradient": _weight_gradient,
        "scaled_mm_block_scaled": _block_scaled,
        "scaled_glu": _glu,
        "scaled_glu_backward": _glu_backward,
        "scaled_scatter": _scatter,
    }
}
