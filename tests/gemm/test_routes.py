"""The products that `cuda` hands to PyTorch: on made-up cards, and on the GPU that is here."""

import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import warpsmith as ws
from support import recipes
from support.cards import made_up
from warpsmith import info, reference
from warpsmith.ops import matmul_routes as routes
from warpsmith.ops.matmul import Groups, Parts, Stack
from warpsmith.ops.matmul_torch import SCHEMES
from warpsmith.quant import casts
from warpsmith.reference.gemm import sparse_layer
from warpsmith.selftest.compare import evaluate
from warpsmith.selftest.oracles import scaled
from warpsmith.selftest.oracles.groups import assert_exact, check_exact, integers

BF16 = torch.bfloat16
CARDS = 80, 89, 90, 100, 103, 120
SIZES = [144, 0, 16, 128]
ENDS = torch.tensor([128, 256], dtype=torch.int32)
needs_gpu = pytest.mark.skipif(len(ws.backends.devices()) < 2 or not torch.cuda.is_available(), reason="no GPU")


def operand(scheme, *shape, by_columns=False):
    if scheme == "bf16":
        return torch.empty(shape, dtype=BF16)
    return ws.QuantizedTensor.empty(shape, by_tokens(scheme) if by_columns else SCHEMES[scheme])


def by_tokens(scheme, **changes):
    return SCHEMES[scheme].columnwise(transposed_data=True, **changes)


def route_on(card, form, a, b, groups=None, depth=128, needs_sums=False):
    groups = groups or (Groups() if form == "dense" else Groups(ENDS, 128))
    if form == "grouped weight gradient":
        operands = (operand(scheme, 256, 128, by_columns=True) for scheme in (a, b))
        return routes.gradient_route(card, *operands, groups, None, needs_sums)
    weights = operand(b, groups.number * 128, depth)
    stack = Parts((weights.view(-1, 128, depth),), True) if b == "bf16" else Stack(weights, 128, True)
    return routes.product_route(card, operand(a, 256, depth), stack, groups, None, needs_sums)


@pytest.mark.parametrize(
    ("form", "a", "b", "cards"),
    [
        *[(form, "bf16", "bf16", (90, 100, 103)) for form in ("grouped", "grouped weight gradient")],
        ("dense", "fp8", "fp8_128x128", (90,)),
        ("grouped", "fp8", "fp8_128x128", ()),
        ("dense", "fp8_rowwise", "fp8_rowwise", (89, 90, 100, 103, 120)),
        ("dense", "mxfp8_e5m2", "mxfp8", (100, 103, 120)),
        ("dense", "mxfp8_e5m2", "mxfp8_e5m2", ()),
        ("grouped", "mxfp8_e5m2", "mxfp8", ()),
        *[
            (form, name, name, (100, 103, 120) if form == "dense" else (100, 103))
            for form in ("dense", "grouped", "grouped weight gradient")
            for name in ("mxfp8", "mxfp4", "nvfp4")
        ],
    ],
)
def test_each_card_takes_the_kernels_that_it_has(form, a, b, cards):
    for card in CARDS:
        route = routes.Route(form, a, b, widens=(card, form, a) == (120, "dense", "mxfp4"))
        assert route_on(card, form, a, b) == (
            route if card in cards else f"PyTorch has no {route} product on sm_{card}"
        )


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"depth": 48}, "expected positive multiples of (1, 16, 32)"),
        ({"groups": Groups(ENDS, 32)}, "do not start on multiples of 128"),
        ({"groups": Groups(ENDS, masked=True)}, "masked"),
        ({"groups": Groups(ENDS.repeat(512), 128)}, "not 1 to 1023"),
        ({"groups": Groups(ENDS.long(), 128)}, "do not go together"),
        ({"needs_sums": True}, "before they are rounded"),
    ],
)
def test_a_product_that_breaks_a_rule_is_told_why(options, reason):
    assert reason in route_on(100, "grouped", "mxfp8", "mxfp8", **options)


def test_codes_across_k_are_not_handed_over():
    a, b = operand("mxfp8", 128, 128), Stack(operand("mxfp8", 128, 128), 128, False)
    assert "mxfp8 x codes across K" in routes.product_route(100, a, b, Groups(), None, False)


@pytest.fixture(params=[100, pytest.param("cuda", marks=needs_gpu)])
def place(request):
    """A device on which `cuda` is the backend: a made-up sm_100, or the GPU."""
    if request.param == "cuda":
        ws.set_backend("cuda")
        yield torch.device("cuda"), routes.capability(torch.device("cuda"))
    else:
        with made_up(request.param):
            yield torch.device("cpu"), request.param


def assert_route_ran(op, route, card):
    if card not in routes.CARDS[route]:
        pytest.skip(f"PyTorch has no {route} product on sm_{card}")
    assert ws.last_backend(op) == "torch"


@pytest.mark.parametrize("layout", ["row", "swizzled"])
@pytest.mark.parametrize("scheme", ["mxfp8", "mxfp4", "nvfp4"])
@pytest.mark.parametrize(("outputs", "backward"), [(128, False), (80, False), (80, True)])
def test_grouped_products_are_exact_whatever_dead_rows_hold(place, scheme, layout, outputs, backward):
    (device, card), format = place, SCHEMES[scheme].replace(layout=layout)
    groups = scaled.grouping(SIZES, device, "aligned")
    b = (
        groups.weights(96, outputs, format.columnwise(transposed_data=True), device)
        if backward
        else groups.weights(outputs, 96, format, device).mT
    )
    gather = torch.randint(-2, 52, (groups.rows,), dtype=torch.int32, device=device)
    for a, options in (
        (groups.operand(96, format, device), {}),
        (scaled.exact((50, 96), format, device), {"gather": gather}),
    ):
        assert_exact(ws.scaled.matmul(a, b, **groups.keywords, **options), scaled.product(a, b, groups, **options))
        assert_route_ran("scaled_mm", routes.Route("grouped", scheme, scheme), card)


@pytest.mark.parametrize("by_columns", [False, True], ids=["dense", "discrete"])
@pytest.mark.parametrize("scheme", ["mxfp8", "mxfp4", "nvfp4"])
def test_grouped_weight_gradients_are_exact_whatever_dead_rows_hold(place, scheme, by_columns):
    (device, card), format = place, by_tokens(scheme, hadamard=scheme == "nvfp4")
    groups = scaled.grouping([145, 0, 7, 128], device, "aligned", 16 if format.hadamard else 1, dead=128)
    a, b = (groups.operand(width, format, device) for width in (144, 32))
    out = torch.full((4, 144, 32), torch.nan, dtype=BF16, device=device)
    out = out.mT.contiguous().mT if by_columns else out
    ws.grouped_weight_gradient(a, b, out=ws.ExpertBuffers(out) if by_columns else out, **groups.keywords)
    assert_exact(out, scaled.outer(a, b, groups))
    assert_route_ran("scaled_mm", routes.Route("grouped weight gradient", scheme, scheme), card)


@pytest.mark.parametrize("form", ["packed", "aligned"])
def test_bf16_products_and_their_gradients_are_exact(place, form):
    (device, card), groups = place, scaled.grouping([130, 0, 7], place[0], form)
    a = integers(groups.rows, 72, dtype=BF16, device=device).masked_fill(groups.dead(device)[:, None], torch.nan)
    inputs = {"a": a, "b": integers(3, 72, 24, dtype=BF16, device=device)}
    check_exact(partial(ws.grouped_mm, **groups.keywords), partial(scaled.product, groups=groups), inputs)
    assert_route_ran("grouped_mm", routes.Route("grouped", "bf16", "bf16"), card)


@pytest.mark.parametrize("card", [90, 100, 120])
def test_every_route_passes_its_check(card):
    with made_up(card) as made:
        found = {
            route: routes.fault(route, torch.device("cpu"))
            for route, cards in routes.CARDS.items()
            if card in cards
        }
    assert found == dict.fromkeys(found)
    assert len(made.calls) == len(found) > 0


@needs_gpu
def test_every_route_of_this_gpu_passes_its_check():
    faults = info.route_faults(torch.device("cuda", 0))
    assert faults == dict.fromkeys(faults)


@pytest.mark.parametrize(
    ("card", "precision", "calls"),
    [
        (80, "bf16", set()),
        (100, "bf16", {"grouped_mm"}),
        (100, "fp8", {"grouped_mm"}),
        (103, "mxfp8", {"scaled_grouped_mm"}),
        (100, "mxfp4", {"scaled_grouped_mm"}),
        (100, "nvfp4", {"scaled_grouped_mm"}),
        (120, "nvfp4", set()),
    ],
)
def test_an_moe_layer_on_each_card(card, precision, calls):
    inputs = sparse_layer(70, 128, 128, BF16, "cpu", 3, 2, False, False)
    on_our_kernels = recipes.seeded(partial(ws.moe, precision=precision), inputs)
    with made_up(card) as made:
        evaluate(partial(ws.moe, precision=precision), inputs)
        made.calls.clear()  # Those were also the checks.
        actual = recipes.seeded(partial(ws.moe, precision=precision), inputs)
    assert ({name for name, _ in made.calls}, len(made.calls)) == (calls, 6 * len(calls))
    if precision == "fp8":  # Its operands are rounded as they are decoded.
        recipes.assert_near_unquantized(actual, evaluate(reference.moe, inputs, torch.float64), precision)
    else:
        recipes.assert_emulated(actual, on_our_kernels)


@pytest.mark.parametrize(
    ("card", "precision", "calls"),
    [(89, "mxfp8", 0), (90, "fp8", 3), (100, "mxfp4", 3), (103, "nvfp4", 3), (120, "mxfp8", 3), (120, "mxfp4", 3)],
)
def test_a_linear_layer_on_each_card(card, precision, calls):
    inputs = {
        "x": torch.randn(128 if precision == "fp8" else 133, 128).to(BF16),
        "weight": torch.randn(256, 128).to(BF16),
    }
    with made_up(card) as made:
        evaluate(partial(ws.linear, precision=precision), inputs)
        made.calls.clear()
        actual = recipes.seeded(partial(ws.linear, precision=precision), inputs)
    assert len(made.calls) == calls
    recipes.assert_emulated(actual, recipes.linear(ws.Recipe.preset(precision), **inputs))


@pytest.mark.parametrize("precision", ["mxfp8", "mxfp4", "nvfp4"])
def test_a_recipes_casts_reach_pytorch_with_no_copy(precision):
    recipe, x = ws.Recipe.preset(precision), torch.randn(160, 96)
    a, b = casts.cast(x, recipe.activations[0])[0], casts.cast(x, recipe.weights[0])[0]
    with made_up(100) as made:
        ws.scaled.matmul(a, b.T)
    given = made.calls[-1][1]
    passed = given["mat_a"], given["scale_a"][0], given["mat_b"], given["scale_b"][0]
    assert [x.data_ptr() for x in passed] == [x.data_ptr() for q in (a, b) for x in q.buffers()[:2]]


def test_the_bytes_are_torchaos():
    pytest.importorskip("torchao")
    from torchao.prototype.moe_training.kernels.mxfp8 import quant as groups
    from torchao.prototype.mx_formats import mx_tensor, nvfp4_tensor, utils

    def theirs(x, scheme):
        if scheme == "nvfp4":
            return nvfp4_tensor.nvfp4_quantize(x, 16, nvfp4_tensor.per_tensor_amax_to_scale(x.abs().max().float()))
        element, rule = (torch.float8_e4m3fn, "RCEIL") if scheme == "mxfp8" else (torch.float4_e2m1fn_x2, "FLOOR")
        return mx_tensor.to_mx(x, element, 32, mx_tensor.ScaleCalculationMode[rule])

    def assert_same(side, codes, scales):
        given = made.calls[-1][1]
        ours = given["mat_a"] if side == "a" else given["mat_b"].mT, given[f"scale_{side}"][0]
        for actual, expected in zip(ours, (codes, scales), strict=True):
            actual, expected = (x.view(torch.uint8).flatten() for x in (actual, expected))
            assert torch.equal(actual, expected)

    x, w, ends = torch.randn(384, 96).to(BF16), torch.randn(2, 80, 96).to(BF16), ENDS + torch.tensor([0, 128]).int()
    # NVFP4's outer factor is then a power of two. With another, the two libraries break some ties differently.
    x[0, 0] = w[0, 0, 0] = 2688 / 256
    for scheme in ("mxfp8", "mxfp4", "nvfp4"):
        block, (scales, codes), (w_scales, w_codes) = SCHEMES[scheme].block[1], theirs(x, scheme), theirs(w, scheme)
        with made_up(100) as made:
            ws.grouped_mm(ws.quantize(x, SCHEMES[scheme]), ws.quantize(w, SCHEMES[scheme]).mT, ends, alignment=128)
            assert_same("a", codes, utils.to_blocked(scales))
            assert_same("b", w_codes, groups.torch_to_blocked_per_group_3d(w_scales.view(2, 80, -1)))
            a = ws.quantize(x, by_tokens(scheme))
            ws.grouped_mm(a.mT, a, ends, alignment=128)
            scales, codes = theirs(x.T.contiguous(), scheme)
            assert_same(
                "a", codes, torch.cat([utils.to_blocked(part) for part in scales.tensor_split([128 // block], 1)])
            )


def _raises(_kernel, **_):
    raise NotImplementedError("no kernel for this card")


def _swapped_scales(kernel, **given):
    scales, outer = given["scale_a"]
    return kernel(**given | {"scale_a": [scales.view(torch.uint8).flip(1).view(scales.dtype), outer]})


def _no_outer_factor(kernel, **given):
    return kernel(**given | {"scale_b": [given["scale_b"][0], torch.ones_like(given["scale_b"][1])]})


def _no_ragged_tail(kernel, *, offs, **given):
    out = kernel(offs=offs, **given)
    out[offs[-1] - 64 :] = 0
    return out


@pytest.mark.parametrize(
    ("planted", "message"),
    [
        (_raises, "raised NotImplementedError: no kernel"),
        (_swapped_scales, "results differ"),
        (_no_outer_factor, "results differ"),
        (_no_ragged_tail, "results differ"),
    ],
    ids=["raises", "scales", "outer factor", "tail"],
)
def test_a_fault_in_a_route_is_caught_at_first_use(planted, message, monkeypatch):
    groups, format = scaled.grouping(SIZES, "cpu", "aligned"), SCHEMES["nvfp4"]
    a, b = groups.operand(64, format, "cpu"), groups.weights(32, 64, format, "cpu").mT
    with made_up(100) as made, monkeypatch.context() as patch:
        patch.setattr(F, "scaled_grouped_mm", partial(planted, made.scaled_grouped_mm))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in range(2):
                assert_exact(ws.scaled.matmul(a, b, **groups.keywords), scaled.product(a, b, groups))
        assert [(each.category, message in str(each.message)) for each in caught] == [(ws.FallbackWarning, True)]
        assert ws.last_backend("scaled_mm") == "cpu"
        patch.setenv("WARPSMITH_STRICT", "1")
        with pytest.raises(ws.BackendError, match=f"grouped nvfp4 product failed its check on cpu: .*{message}"):
            ws.scaled.matmul(a, b, **groups.keywords)


def test_info_shows_each_checks_outcome(monkeypatch, capsys):
    gpu = torch.device("cuda", 0)
    with made_up(89):
        routes._faults[gpu, routes.Route("dense", "fp8_rowwise", "fp8_rowwise")] = "it raised"
        monkeypatch.setattr(routes, "capability", lambda _: 89)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        info.print_routes(gpu)
    assert capsys.readouterr().out.splitlines()[1].split() == ["dense", "fp8_rowwise", "FAILED:", "it", "raised"]


@needs_gpu
def test_a_request_for_the_op_means_our_own_kernel(monkeypatch):
    a, b = torch.ones(256, 8, dtype=BF16, device="cuda"), torch.ones(2, 8, 8, dtype=BF16, device="cuda")
    ws.grouped_mm(a, b, ENDS.cuda(), backend="cuda")
    assert ws.last_backend("grouped_mm") == "cuda"
    monkeypatch.setenv("WARPSMITH_BACKEND_GROUPED_MM", "cuda")
    ws.grouped_mm(a, b, ENDS.cuda())
    assert ws.last_backend("grouped_mm") == "cuda"
