"""Sums over each group's rows of quantized operands."""

import pytest
import torch

import warpsmith as ws
from support.groups import SIZES
from support.scaled import UNEVEN, assert_pinned_backend_ran, every_kind, every_recipe
from warpsmith.selftest.compare import assert_equal
from warpsmith.selftest.oracles import scaled
from warpsmith.selftest.oracles.groups import assert_exact, ends_of, integers
from warpsmith.selftest.oracles.scaled import BF16, FORMS, RECIPES, exact, grouping, preset, values

SHAPE = (136, 264)


def operands(recipe, groups, device, shape=SHAPE, make=exact):
    return [groups.operand(width, recipe.tokens, device, make) for width in shape]


def nans(groups, dtype, device, shape=SHAPE):
    return torch.full((len(groups.spans), *shape), torch.nan, dtype=dtype, device=device)


@pytest.mark.sanitizer
@every_recipe
@pytest.mark.parametrize("form", FORMS)
def test_small_integers_are_exact_whatever_dead_rows_hold(device, recipe, form, fenced):
    """Packed and masked groups start and end inside blocks."""
    groups = grouping(UNEVEN, device, form, recipe.granule)
    a, b = operands(recipe, groups, device, (136, 72))
    assert_exact(ws.grouped_mm(a.mT, b, **groups.keywords), scaled.outer(a, b, groups))
    assert_pinned_backend_ran(device)


@every_recipe
def test_agrees_with_fp64_within_accumulation_error(device, recipe):
    groups = grouping([400, 70], device, "aligned", recipe.granule)
    a, b = operands(recipe, groups, device, make=scaled.rounded)
    actual = ws.grouped_mm(a.mT, b, **groups.keywords, out_dtype=torch.float32)
    magnitudes = scaled.outer(values(a).abs(), values(b).abs(), groups)
    # The reference has any Hadamard transform undone.
    reference = scaled.outer(a.dequantize(), b.dequantize(), groups)
    scaled.assert_within_accumulation(actual, reference, magnitudes, recipe.tokens)
    assert_pinned_backend_ran(device)


@every_kind
@pytest.mark.parametrize("sizes", list(SIZES.values())[2:], ids=list(SIZES)[2:])
def test_no_rows_odd_tiles_and_many_groups(device, recipe, sizes, fenced):
    groups = grouping(sizes, device)
    (a, b), alpha = operands(recipe, groups, device, (24, 40)), groups.alpha(device)
    assert_exact(ws.grouped_mm(a.T, b, **groups.keywords, alpha=alpha), scaled.outer(a, b, groups, alpha))
    assert_pinned_backend_ran(device)


@every_kind
def test_operands_may_be_quantized_with_the_sums_along_their_rows(device, recipe):
    groups = grouping([130, 0, 200], device)
    a, b = (exact((width, groups.rows), recipe.rows, device) for width in (136, 72))
    assert_exact(ws.grouped_mm(a, b.T, **groups.keywords), scaled.outer(a.T, b.T, groups))
    assert_pinned_backend_ran(device)


@pytest.mark.sanitizer
@every_kind
@pytest.mark.parametrize("column_major", [False, True])
def test_dense_and_discrete_outputs_have_the_same_bits(device, recipe, dtype, column_major):
    groups, shape = grouping([140, 0, 1], device, "aligned", dead=0), (136, 72)
    a, b = operands(recipe, groups, device, shape, scaled.rounded)
    stored, turn = (shape[::-1], torch.t) if column_major else (shape, torch.detach)
    dense = nans(groups, dtype, device, stored).mT if column_major else nans(groups, dtype, device, stored)
    ws.grouped_weight_gradient(a, b, **groups.keywords, out=dense)
    frames = [torch.full((stored[0] + 2, stored[1] + 16), torch.nan, dtype=dtype, device=device) for _ in dense]
    outs = [turn(frame[1:-1, 8:-8]) for frame in reversed(frames)]
    ws.grouped_weight_gradient(a, b, **groups.keywords, out=ws.ExpertBuffers(outs))
    assert_equal(torch.stack(outs), dense.contiguous())
    assert all((~frame.isnan()).sum() == dense[0].numel() for frame in frames)
    magnitudes = scaled.outer(values(a).abs(), values(b).abs(), groups)
    scaled.assert_within_accumulation(dense, scaled.outer(a, b, groups), magnitudes, recipe.tokens)
    assert_pinned_backend_ran(device)


@pytest.mark.sanitizer
@every_kind
@pytest.mark.parametrize("discrete", [False, True])
def test_accumulates_with_global_scales_and_leaves_empty_groups_alone(device, recipe, discrete):
    groups = grouping([0, 130, 0, 7], device)
    (a, b), first = operands(recipe, groups, device), groups.alpha(device)
    before = integers(4, *SHAPE, dtype=torch.float32, device=device) + 4096.5
    before[0], before[2] = -0.0, 1e-42  # Adding a zero would change the first, and flushing the second.
    out, options = before.clone(), groups.keywords | {"global_scales": (first, first + 1.5), "accumulate": True}
    for _ in range(2):
        ws.grouped_weight_gradient(a, b, out=ws.ExpertBuffers(out) if discrete else out, **options)
    assert_exact(out, before.double() + 2 * scaled.outer(a, b, groups, first * (first + 1.5)))
    assert_equal(out[[0, 2]], before[[0, 2]])
    assert_pinned_backend_ran(device)


@every_kind
@pytest.mark.parametrize("sm_count", [1, 7, 114])
@pytest.mark.parametrize("out_dtype", [BF16, torch.float32], ids=str)
def test_short_and_long_groups_repeat_bit_for_bit(gpu, recipe, sm_count, out_dtype, monkeypatch):
    """Each block changes its output's descriptor on nearly every tile, and a group has an odd number of tiles."""
    monkeypatch.setenv("WARPSMITH_SM_COUNT", str(sm_count))
    groups = grouping([(5 * e) % 9 for e in range(40)] + [128, 1500, 256], gpu)
    a, b = operands(recipe, groups, gpu, (384, 256))
    expected, out = scaled.outer(a, b, groups), nans(groups, out_dtype, gpu, (384, 256))
    for target in (out, ws.ExpertBuffers(out)) * 2:
        out.fill_(torch.nan)
        ws.grouped_weight_gradient(a, b, **groups.keywords, out=target)
        assert_exact(out, expected)
    assert_pinned_backend_ran(gpu)


def swizzled_by_group(q, groups):
    """Each group's `[M, blocks]` scales in 512-byte atoms of their own, one group after another."""
    grid, height = q.scale_grid().view(torch.uint8).T.cpu(), q.format.block[0]
    joined, start = torch.full_like(q.scale_buffer, 0xFF, device="cpu"), 0
    for span in groups.spans:
        own = grid[:, span.start // height : -(-span.stop // height)]
        atoms = -(-own.shape[1] // 4)
        r, c = torch.arange(own.shape[0])[:, None], torch.arange(own.shape[1])
        joined[start + 512 * (r // 128 * atoms + c // 4) + 16 * (r % 32) + 4 * (r % 128 // 32) + c % 4] = own
        start += 512 * -(-len(grid) // 128) * atoms
    return ws.QuantizedTensor(q.format, q.shape, q.codes, joined.to(q.device), q.amax)


@pytest.mark.sanitizer
@pytest.mark.parametrize("name", ["mxfp8", "mxfp8_e5m2", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("form", ["packed", "aligned"])
def test_scales_swizzled_group_by_group(device, name, form):
    format = preset(name, layout="swizzled").columnwise()
    atom = 4 * format.block[0]
    groups = grouping([0, 2 * atom, atom, 0, 3 * atom], device, dead=atom)
    if form == "aligned":
        groups = grouping([0, 250, 100, 0, 384], device, form, dead=128)
    a, b = (groups.operand(width, format, device) for width in SHAPE)
    out, alpha = nans(groups, torch.float32, device), groups.alpha(device)
    options = groups.keywords | {"out": out, "global_scales": (alpha, alpha), "scales_by_group": True}
    ws.grouped_weight_gradient(swizzled_by_group(a, groups), swizzled_by_group(b, groups), **options)
    assert_exact(out, scaled.outer(a, b, groups, alpha * alpha))
    assert_pinned_backend_ran(device)


@pytest.mark.parametrize(
    ("recipe", "by_group", "granule"), [("nvfp4-hadamard", False, 16), ("mxfp8-swizzled", True, 128)]
)
def test_bounds_inside_a_transform_or_an_atom_raise_or_give_nan(device, recipe, by_group, granule, monkeypatch):
    a, out = exact((256, 8), RECIPES[recipe].tokens, device), torch.zeros(2, 8, 8, device=device)
    arguments = {"ends": ends_of([100, 156], device), "out": out, "scales_by_group": by_group}
    if device.type == "cuda":
        ws.grouped_weight_gradient(a, a, **arguments)
        assert out.isnan().all()
        monkeypatch.setenv("WARPSMITH_DEBUG", "1")
    with pytest.raises(ValueError, match=rf"ends\[0\] is 100, expected a multiple of {granule} "):
        ws.grouped_weight_gradient(a, a, **arguments)


@every_recipe
def test_padded_groups_are_cast_as_each_would_be_alone(device, recipe):
    """The groups' magnitudes are far apart, so a shared block would erase the smaller."""
    groups = grouping(UNEVEN, device, dead=5)
    x = torch.full((groups.rows, 24), torch.nan, device=device)
    for e, span in enumerate(groups.spans):
        x[span] = torch.randn_like(x[span]) * 64 ** (e % 2)
    q, ends = ws.quant.quantize_groups(x, recipe.tokens, groups.keywords["ends"])
    height = recipe.tokens.block[0]
    padded = grouping(UNEVEN, device, granule=height)
    assert_equal(ends, padded.keywords["ends"])
    actual = q.dequantize(keep_hadamard=True)
    for span, place in zip(groups.spans, padded.spans, strict=True):
        alone = torch.nn.functional.pad(x[span], (0, 0, 0, -len(x[span]) % height))
        assert_equal(
            actual[place].contiguous(), values(ws.quantize(alone, q.format, amax=q.amax)).float().contiguous()
        )
    assert not actual[padded.spans[-1].stop :].any()
    magnitudes = scaled.outer(actual.abs(), actual.abs(), padded)
    sums = ws.grouped_mm(q.T, q, ends)
    scaled.assert_within_accumulation(sums, scaled.outer(q, q, padded), magnitudes, q.format)


def test_padding_has_room_for_the_worst_groups_and_takes_a_wider_alignment(device):
    x = torch.ones(3, 4, device=device)
    q, ends = ws.quant.quantize_groups(x, RECIPES["mxfp8"].tokens, ends_of([1, 1, 1], device), alignment=128)
    assert ends.tolist() == [128, 256, 384]
    assert q.dequantize()[:, 0].tolist() == ([1] + [0] * 127) * 3


@pytest.mark.parametrize("bounds", [[9, 4], [-1, 4], [4, 13]], ids=str)
def test_padding_bad_bounds_raises_or_gives_nan(device, bounds):
    arguments = torch.ones(12, 8, device=device), RECIPES["mxfp8"].tokens, torch.tensor(bounds, device=device).int()
    if device.type == "cpu":
        with pytest.raises(ValueError, match=r"quantize_groups: ends\[.\] is -?\d+, expected \d to 12"):
            ws.quant.quantize_groups(*arguments)
    else:
        q, ends = ws.quant.quantize_groups(*arguments)
        assert ws.grouped_mm(q.T, q, ends).isnan().all()
