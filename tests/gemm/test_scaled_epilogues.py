"""The steps that are fused behind a product of quantized operands."""

import pytest
import torch

import warpsmith as ws
from support import scaled
from support.compare import assert_close, assert_equal
from support.groups import assert_exact, integers
from support.quant import assert_same_cast
from support.scaled import BF16, KINDS, RECIPES, assert_pinned_backend_ran, exact, grouping, preset
from warpsmith import reference

every_kind = pytest.mark.parametrize("recipe", KINDS.values(), ids=KINDS)
GLUS = {"swiglu": ws.Glu(), "interleaved": ws.Glu(interleaved=True, alpha=1.702, limit=3.0, up_offset=1.0)}
every_glu = pytest.mark.parametrize("glu", GLUS.values(), ids=GLUS)
SIZES = [1, 0, 129, 7]


def problem(recipe, width, device, sizes=SIZES, depth=256, gathers=False, backward=False):
    """The arguments of a product whose values are a few units, and that product."""
    groups = grouping(sizes, device, dead=9)
    a = exact((40, depth), recipe.rows, device) if gathers else groups.operand(depth, recipe.rows, device)
    if backward:
        b = groups.weights(depth, width, recipe.weights.columnwise(), device)
    else:
        b = groups.weights(width, depth, recipe.weights, device).mT
    options = {"alpha": groups.alpha(device) / 32}
    if not backward:
        options["bias"] = groups.bias(width, device)
    if gathers:
        options["gather"] = torch.randint(-1, 40, (groups.rows,), device=device).int()
    return {"a": a, "b": b} | groups.keywords | options, scaled.product(a, b, groups, **options), groups


def check_glu(arguments, product, glu):
    y, preactivation = ws.scaled.glu(**arguments, glu=glu, keep_preactivation=True)
    assert_exact(preactivation, product)
    assert_close(y, reference.gated(preactivation.double(), glu), ulps=1)
    alone = ws.scaled.glu(**arguments, glu=glu)
    assert alone.preactivation is None
    assert_equal(alone.y, y)


@pytest.mark.sanitizer
@every_kind
@every_glu
@pytest.mark.parametrize(("width", "gathers"), [(128, True), (72, False)])
def test_glu(device, recipe, glu, width, gathers, fenced):
    check_glu(*problem(recipe, 2 * width, device, gathers=gathers)[:2], glu)
    if width % 128 == 0:
        assert_pinned_backend_ran(device)


def check_glu_quantize(arguments, glu, formats):
    floats = ws.scaled.glu(**arguments, glu=glu, keep_preactivation=True)
    casts = ws.scaled.glu_quantize(**arguments, glu=glu, format=formats[0], preactivation_format=formats[1])
    for cast, result, format in zip(casts, floats, formats, strict=True):
        if format is None:
            assert cast is None
        else:
            assert_same_cast(cast, ws.quantize(result, format))


CASTS = {
    "fp8": ("fp8", ("fp8", "fp8")),
    "fp8-y alone": ("fp8", ("fp8", None)),
    "fp8-column": ("fp8-column", (RECIPES["fp8-column"].rows,) * 2),
    "fp8-1x128-to powers of two": ("fp8-1x128", (preset("fp8", rule="ceil"), "e5m6")),
    "fp8-to columns": ("fp8", (RECIPES["fp8"].tokens, None)),
    "mxfp8": ("mxfp8", (RECIPES["mxfp8-swizzled"].rows, "mxfp8")),
    "mxfp4": ("mxfp4", ("mxfp4", None)),
    "nvfp4": ("nvfp4", ("nvfp4", "mxfp8")),
}


@pytest.mark.sanitizer
@pytest.mark.parametrize(("recipe", "formats"), CASTS.values(), ids=CASTS)
@pytest.mark.parametrize(
    ("width", "glu", "gathers"), [(256, "swiglu", True), (128, "interleaved", False), (200, "swiglu", False)]
)
def test_glu_quantize_has_the_bits_of_glu_and_then_quantize(device, recipe, formats, width, glu, gathers, fenced):
    check_glu_quantize(
        problem(RECIPES[recipe], 2 * width, device, depth=128, gathers=gathers)[0], GLUS[glu], formats
    )
    if width % 128 == 0:
        assert_pinned_backend_ran(device)


def check_glu_backward(arguments, product, groups, glu):
    dead = groups.dead(product.device)
    kept = 2 * torch.randn(groups.rows, 2 * product.shape[1], device=product.device).to(BF16)
    scale = torch.randn(groups.rows, device=product.device)
    sources = [x.double().requires_grad_() for x in (kept, scale)]
    y = reference.gated(sources[0], glu) * (sources[1] * ~dead)[:, None]
    grad_kept, grad_scale = torch.autograd.grad(y, sources, product.to(BF16).double())
    kept[dead], scale[dead] = torch.nan, torch.nan
    actual = ws.scaled.glu_backward(**arguments, preactivation=kept, row_scale=scale, glu=glu)
    for name, expected in zip(actual._fields, (grad_kept, y, grad_scale), strict=True):
        assert_close(getattr(actual, name), expected, BF16, ulps=1, name=name)
        assert not getattr(actual, name)[dead].any()


@pytest.mark.sanitizer
@every_kind
@every_glu
@pytest.mark.parametrize(("width", "gathers"), [(256, True), (136, False)])
def test_glu_backward(device, recipe, glu, width, gathers, fenced):
    check_glu_backward(*problem(recipe, width, device, gathers=gathers, backward=True), glu)
    assert_pinned_backend_ran(device)


def scatter_problem(recipe, sizes, width, dtype, device):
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
    return lambda: ws.scaled.scatter(
        a, b.mT, out=bias.new_empty(expected.shape, dtype=dtype).zero_(), **options
    ), expected


@pytest.mark.sanitizer
@every_kind
@pytest.mark.parametrize("dtype", [BF16, torch.float32], ids=str)
@pytest.mark.parametrize("width", [136, 384])
def test_scatter_clips_the_last_tile_of_a_row(device, recipe, dtype, width, monkeypatch, fenced):
    monkeypatch.setenv("WARPSMITH_SM_COUNT", "2")
    call, expected = scatter_problem(recipe, [1, 0, 127, 140], width, dtype, device)
    assert_exact(call(), expected)
    if width % 128 == 0:
        assert_pinned_backend_ran(device)


@pytest.mark.parametrize("recipe", ["fp8", "fp8-1x128", "nvfp4"])
@pytest.mark.parametrize("dtype", [BF16, torch.float32], ids=str)
def test_scatter_repeats_with_many_tiles_for_each_block(gpu, recipe, dtype, monkeypatch):
    """The sums are one stage deep, so each buffer is wanted again as soon as its reductions are issued."""
    monkeypatch.setenv("WARPSMITH_SM_COUNT", "7")
    call, expected = scatter_problem(RECIPES[recipe], [1500, 0, 900, 2100], 1152, dtype, gpu)
    expected = expected.to(dtype)
    assert sum((call() != expected).any() for _ in range(50)).item() == 0
    assert_pinned_backend_ran(gpu)


@pytest.mark.parametrize("recipe", ["fp8", "fp8-1x128", "mxfp8"])
@pytest.mark.parametrize("sm_count", [1, 7, 114])
@pytest.mark.parametrize(("depth", "gathers"), [(128, False), (256, True)])
def test_gated_steps_with_many_tiles_for_each_block(gpu, recipe, sm_count, depth, gathers, monkeypatch, fenced):
    monkeypatch.setenv("WARPSMITH_SM_COUNT", str(sm_count))
    recipe, shape = RECIPES[recipe], (768, gpu, [2500, 1, 0, 385, 130, 2700], depth, gathers)
    arguments, product, _ = problem(recipe, *shape)
    check_glu(arguments, product, GLUS["swiglu"])
    check_glu_quantize(arguments, GLUS["swiglu"], (recipe.rows, recipe.rows))
    assert_pinned_backend_ran(gpu)
    check_glu_backward(*problem(recipe, *shape, backward=True), GLUS["swiglu"])
    assert_pinned_backend_ran(gpu)
