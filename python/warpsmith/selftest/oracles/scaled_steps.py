"""The steps that are fused behind a product of quantized operands. `ops` stands for `warpsmith.scaled`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

import warpsmith as ws
from warpsmith import reference
from warpsmith.selftest.compare import Device, assert_close, assert_equal
from warpsmith.selftest.oracles import scaled
from warpsmith.selftest.oracles.groups import assert_exact, integers
from warpsmith.selftest.oracles.quant import assert_same_cast
from warpsmith.selftest.oracles.scaled import BF16, RECIPES, Grouping, Recipe, exact, grouping, preset

GLUS = {"swiglu": ws.Glu(), "interleaved": ws.Glu(interleaved=True, alpha=1.702, limit=3.0, up_offset=1.0)}


SIZES = [1, 0, 129, 7]


def problem(
    recipe: Recipe,
    width: int,
    device: Device,
    sizes: Sequence[int] = SIZES,
    depth: int = 256,
    gathers: bool = False,
    backward: bool = False,
) -> tuple[dict[str, Any], Tensor, Grouping]:
    """The arguments of a product whose values are a few units, and that product."""
    groups = grouping(sizes, device, dead=9)
    a = exact((40, depth), recipe.rows, device) if gathers else groups.operand(depth, recipe.rows, device)
    b: Any
    if backward:
        b = groups.weights(depth, width, recipe.weights.columnwise(), device)
    else:
        b = groups.weights(width, depth, recipe.weights, device).mT
    options: dict[str, Any] = {"alpha": groups.alpha(device) / 32}
    if not backward:
        options["bias"] = groups.bias(width, device)
    if gathers:
        options["gather"] = torch.randint(-1, 40, (groups.rows,), device=device).int()
    return {"a": a, "b": b} | groups.keywords | options, scaled.product(a, b, groups, **options), groups


def check_glu(arguments: Mapping[str, Any], product: Tensor, glu: ws.Glu, ops: Any = ws.scaled) -> None:
    y, preactivation = ops.glu(**arguments, glu=glu, keep_preactivation=True)
    assert_exact(preactivation, product)
    assert_close(y, reference.gated(preactivation.double(), glu), ulps=1)
    alone = ops.glu(**arguments, glu=glu)
    assert alone.preactivation is None
    assert_equal(alone.y, y)


def check_glu_quantize(
    arguments: Mapping[str, Any], glu: ws.Glu, formats: Sequence[Any], ops: Any = ws.scaled
) -> None:
    floats = ops.glu(**arguments, glu=glu, keep_preactivation=True)
    casts = ops.glu_quantize(**arguments, glu=glu, format=formats[0], preactivation_format=formats[1])
    for cast, result, format in zip(casts, floats, formats, strict=True):
        if format is None:
            assert cast is None
        else:
            assert_same_cast(cast, ws.quantize(result, format))


def check_glu_backward(
    arguments: Mapping[str, Any], product: Tensor, groups: Grouping, glu: ws.Glu, ops: Any = ws.scaled
) -> None:
    dead = groups.dead(product.device)
    kept = 2 * torch.randn(groups.rows, 2 * product.shape[1], device=product.device).to(BF16)
    scale = torch.randn(groups.rows, device=product.device)
    sources = [x.double().requires_grad_() for x in (kept, scale)]
    y = reference.gated(sources[0], glu) * (sources[1] * ~dead)[:, None]
    grad_kept, grad_scale = torch.autograd.grad(y, sources, product.to(BF16).double())
    kept[dead], scale[dead] = torch.nan, torch.nan
    actual = ops.glu_backward(**arguments, preactivation=kept, row_scale=scale, glu=glu)
    for name, expected in zip(actual._fields, (grad_kept, y, grad_scale), strict=True):
        assert_close(getattr(actual, name), expected, BF16, ulps=1, name=name)
        assert not getattr(actual, name)[dead].any()


def scatter_problem(
    recipe: Recipe, sizes: Sequence[int], width: int, dtype: torch.dtype, device: Device, ops: Any = ws.scaled
) -> tuple[Callable[[], Tensor], Tensor]:
    """Returns a call, and its exact result. The sums are small enough for bfloat16 to hold them in any order."""
    groups = grouping(sizes, device, dead=5)
    a, b = groups.operand(128, recipe.rows, device), groups.weights(width, 128, recipe.weights, device)
    a.codes[:, 1:].masked_fill_(~groups.dead(device)[:, None], 0)
    tokens, bias = groups.rows // 2 + 1, groups.bias(width, device)
    targets = (torch.randperm(groups.rows, device=device) % tokens).int()
    targets[3::17], targets[5::19], targets[7::23] = -1, tokens, 2**31 - 1
    scale = integers(groups.rows, dtype=torch.float32, device=device, largest=1)
    rows, kept = scaled.product(a, b.mT, groups, bias=bias) * scale[:, None], (targets >= 0) & (targets < tokens)
    expected = rows.new_zeros(tokens, width).index_add(0, targets[kept], rows[kept])
    scale[groups.dead(device)] = torch.nan
    options = groups.keywords | {"bias": bias, "targets": targets, "row_scale": scale}
    return lambda: ops.scatter(
        a, b.mT, out=bias.new_empty(expected.shape, dtype=dtype).zero_(), **options
    ), expected


# The operands' recipe, and the formats of the activation and the preactivation.
CASTS: dict[str, tuple[str, tuple[Any, ...]]] = {
    "fp8": ("fp8", ("fp8", "fp8")),
    "fp8-y alone": ("fp8", ("fp8", None)),
    "fp8-column": ("fp8-column", (RECIPES["fp8-column"].rows,) * 2),
    "fp8-1x128-to powers of two": ("fp8-1x128", (preset("fp8", rule="ceil"), "e5m6")),
    "fp8-to columns": ("fp8", (RECIPES["fp8"].tokens, None)),
    "mxfp8": ("mxfp8", (RECIPES["mxfp8-swizzled"].rows, "mxfp8")),
    "mxfp4": ("mxfp4", ("mxfp4", None)),
    "nvfp4": ("nvfp4", ("nvfp4", "mxfp8")),
}
