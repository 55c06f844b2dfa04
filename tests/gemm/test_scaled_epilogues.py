"""The steps that are fused behind a product of quantized operands."""

import pytest
import torch

from support.scaled import assert_pinned_backend_ran, every_kind
from warpsmith.selftest.oracles.groups import assert_exact
from warpsmith.selftest.oracles.scaled import BF16, RECIPES
from warpsmith.selftest.oracles.scaled_steps import (
    CASTS,
    GLUS,
    check_glu,
    check_glu_backward,
    check_glu_quantize,
    problem,
    scatter_problem,
)

every_glu = pytest.mark.parametrize("glu", GLUS.values(), ids=GLUS)


@pytest.mark.sanitizer
@every_kind
@every_glu
@pytest.mark.parametrize(("width", "gathers"), [(128, True), (72, False)])
def test_glu(device, recipe, glu, width, gathers, fenced):
    check_glu(*problem(recipe, 2 * width, device, gathers=gathers)[:2], glu)
    if width % 128 == 0:
        assert_pinned_backend_ran(device)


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


@pytest.mark.sanitizer
@every_kind
@every_glu
@pytest.mark.parametrize(("width", "gathers"), [(256, True), (136, False)])
def test_glu_backward(device, recipe, glu, width, gathers, fenced):
    check_glu_backward(*problem(recipe, width, device, gathers=gathers, backward=True), glu)
    assert_pinned_backend_ran(device)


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
