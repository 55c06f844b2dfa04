"""Each output of `Product`, for each kind of operand and step, against FP64."""

import itertools

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext

import warpsmith as ws
from warpsmith._core.native import native
from warpsmith.ops.matmul import Groups, Parts, Product, Stack, group_sums, weight_gradient
from warpsmith.quant import casts
from warpsmith.reference.activation import gated

BF16 = torch.bfloat16
GLUS = [
    ws.Glu(),
    ws.Glu(activation="gelu"),
    ws.Glu(activation="gelu_tanh"),
    ws.Glu(gate_scale=0.5),
    ws.Glu(True, 1.702, 1.5, 1.0),
    ws.Glu(limit=1.0, activation="gelu", gate_scale=2.0),
]


def _draw(device, *shape, scale=1.0):
    return (scale * torch.randn(shape)).to(device, BF16)


def _backward_casts(glu, grad_y, x, recipe):
    """The rowwise gradient, and the columnwise activation."""
    options = {"columnwise": (True, True), "floats": (False, False), "dots": False, "may_overwrite": False}
    rowwise, (_, y), *_ = casts.glu_backward_cast(
        glu, grad_y, x, (*recipe.gradients, recipe.activations[1]), None, **options
    )
    return rowwise, y


def _case(device, weights, grouped, rank, sizes=(128, 128), transposed=True, rows=70, other=128, **options):
    """A product, and its value. `sizes` are those of the weight's parts."""
    torch.manual_seed(0)
    inputs, outputs = (other, sum(sizes)) if transposed else (sum(sizes), other)
    ends = [rows // 3, rows // 3, rows] if grouped else [rows]
    lead = (len(ends),) if grouped else ()
    parts = tuple(_draw(device, *lead, size, other, scale=inputs**-0.5) for size in sizes)
    a, b, whole = _draw(device, rows, inputs), Parts(parts, transposed), torch.cat(parts, -2)
    exact_a = a.double()
    if weights != "floats":
        values = ws.quantize(whole, {"fp8": "fp8_128x128"}.get(weights, weights))
        a, b, whole = ws.quantize(a, weights), Stack(values, sum(sizes), transposed), values.dequantize()
        exact_a = a.dequantize().double()
    bias, s, t = (
        _draw(device, *lead, outputs),
        _draw(device, rows, rank),
        _draw(device, *lead, outputs, rank, scale=0.2),
    )
    gather = torch.randint(rows, (rows,), dtype=torch.int32).to(device) if grouped else None
    exact_a = exact_a if gather is None else exact_a[gather]
    matrices, t = (whole.mT if transposed else whole).double(), t.mT if transposed else t.mT.contiguous()
    exact = torch.cat(
        [
            exact_a[start:stop] @ matrices[at] + s[start:stop].double() @ t[at].double() + bias[at]
            for e, (start, stop) in enumerate(itertools.pairwise([0, *ends]))
            for at in [e if grouped else ...]
        ]
    )
    groups = Groups(torch.tensor(ends, dtype=torch.int32, device=device)) if grouped else Groups()
    return Product(a, b, groups, gather, bias, tail=(s, t) if rank else None, **options), exact


def _assert_close(result, exact, tolerance=0.02):
    torch.testing.assert_close(result.double(), exact, rtol=tolerance, atol=tolerance * exact.std().item())


every_product = pytest.mark.parametrize(
    ("weights", "grouped", "rank"), list(itertools.product(["floats", "fp8", "nvfp4"], [False, True], [0, 16]))
)


@every_product
@pytest.mark.parametrize("transposed", [True, False])
def test_stores_sums_and_scatters(device, weights, grouped, rank, transposed):
    product, exact = _case(device, weights, grouped, rank, (128, 64, 64), transposed)
    _assert_close(product.floats(BF16), exact)
    residual = _draw(device, *exact.shape)
    expected = exact + residual
    _assert_close(product._replace(residual=residual).floats(BF16), expected)
    _assert_close(product._replace(residual=residual).into(residual), expected)

    slots = torch.arange(len(exact), dtype=torch.int32, device=device)
    scale, out = torch.rand(len(exact), device=device), torch.zeros_like(exact[::2], dtype=BF16)
    expected = (scale[:, None] * exact).unflatten(0, (-1, 2)).sum(1)
    _assert_close(product.scatter(out.float(), slots // 2, scale), expected)
    _assert_close(product.reduce(out, slots.view(-1, 2), scale.view(-1, 2)), expected)


@every_product
def test_gated_activations(device, weights, grouped, rank):
    product, exact = _case(device, weights, grouped, rank)
    for glu in GLUS:
        y, kept = product.glu(glu, BF16, True)
        _assert_close(kept, exact)
        _assert_close(y, gated(kept.double(), glu), 0.01)
        assert torch.equal(product.glu(glu, BF16, False)[0], y)
        cast = casts.empty(y, ws.QuantFormat(), tuple(y.shape))
        product.glu_quantize(glu, cast, None)
        _assert_close(cast.dequantize(), y.double(), 0.07)


@every_product
def test_gated_activations_backward(device, weights, grouped, rank):
    product, _ = _case(device, weights, grouped, rank, transposed=False)
    product = product._replace(bias=None)
    upstream, x = product.floats(BF16).double(), _draw(device, 70, 256)
    for glu, scale in itertools.product(GLUS, [None, torch.rand(70, device=device)]):
        leaves = x.double().requires_grad_(), (x.new_ones(70) if scale is None else scale).double().requires_grad_()
        exact = leaves[1][:, None] * gated(leaves[0], glu)
        gradients = torch.autograd.grad(exact, leaves, upstream)
        grad, y, dots = product.glu_backward(glu, x, scale)
        _assert_close(grad, gradients[0])
        _assert_close(y, exact.detach())
        assert (dots is None) == (scale is None)
        if dots is not None:
            _assert_close(dots.sum(1), gradients[1])


@pytest.mark.parametrize("format", [None, ws.QuantFormat().columnwise(transposed_data=True)], ids=["floats", "fp8"])
@pytest.mark.parametrize("dtype", [BF16, torch.float32], ids=str)
@pytest.mark.parametrize("grouped", [False, True])
def test_weight_gradients_are_written_or_added(device, format, dtype, grouped):
    a, b = _draw(device, 48, 16), _draw(device, 48, 24)
    operands = (a, b) if format is None else [ws.quantize(x, format) for x in (a, b)]
    a, b = (x.double() if format is None else x.dequantize().double() for x in operands)
    groups = Groups(torch.tensor([16, 48], dtype=torch.int32, device=device)) if grouped else Groups()
    exact = torch.stack([a[:16].T @ b[:16], a[16:].T @ b[16:]]) if grouped else a.T @ b
    out = weight_gradient(torch.full_like(exact, torch.nan, dtype=dtype), *operands, groups)
    _assert_close(out, exact)
    if format is None or not grouped or dtype == torch.float32:
        _assert_close(weight_gradient(out, *operands, groups, accumulate=True), 2 * exact)
    sums = torch.stack([a[:16].sum(0), a[16:].sum(0)]) if grouped else a.sum(0)[None]
    _assert_close(group_sums(a.to(BF16), None, None, groups), sums)


def test_fake_tensors_only_get_shapes_and_add_no_guards():
    mode, fp8 = FakeTensorMode(shape_env=ShapeEnv()), ws.Recipe.preset("fp8")
    context = StatelessSymbolicContext([DimDynamic.DYNAMIC, DimDynamic.STATIC])
    x = mode.from_tensor(torch.empty(70, 128, dtype=BF16), symbolic_context=context)
    with mode:
        rows, weight = x.shape[0], torch.empty(256, 128, dtype=BF16)
        stack = Stack(casts.cast(weight, fp8.weights[0])[0], 256, True)
        for product in Product(x, Parts((weight,), True)), Product(casts.cast(x, *fp8.activations)[0], stack):
            y, kept = product.glu(ws.Glu(), BF16, True)
            results = y, kept, product.floats(BF16), *product.glu_backward(ws.Glu(), kept, x[:, 0])
            assert [result.shape for result in results] == [(rows, n) for n in (128, 256, 256, 512, 256, 2)]
        cast = casts.cast(kept, fp8.kept)[0]
        assert cast.columns(128, 256).shape == (rows, 128)
        assert _backward_casts(ws.Glu(), y, cast, fp8)[1].shape == (rows, 128)
    assert not mode.shape_env.guards


def _kernels(monkeypatch):
    """The entries' answers from now on, where 0 says that one ran."""
    answers = []
    for name in ("matmul", "matmul_scatter", "matmul_glu", "matmul_glu_backward"):
        entry = getattr(native, name)
        monkeypatch.setattr(native, name, lambda *all, entry=entry: answers.append(entry(*all)) or answers[-1])
    return answers


@pytest.mark.sanitizer
@pytest.mark.parametrize("weights", ["floats", "mxfp8", "fp8"])
@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("transposed", [True, False])
@pytest.mark.parametrize(("rows", "other", "rank"), [(70, 128, 5), (1100, 384, 72)])
def test_parts_and_a_tail_take_one_kernel(device, weights, grouped, transposed, rows, other, rank, monkeypatch):
    backend = ws.explain_backend("grouped_mm", device).backend
    if weights == "fp8" and backend != "sm90":
        pytest.skip("only Hopper's kernel adds a tail to FP8")
    monkeypatch.setenv("WARPSMITH_SM_COUNT", "4")  # Clusters, each with several tiles and an odd last row of them.
    rows = rows if device.type == "cuda" else min(rows, 140)
    sizes = (192, 64, 64, 64) if weights == "floats" else (384,)
    product, exact = _case(device, weights, grouped, rank, sizes, transposed, rows, other, backend=backend)
    answers = _kernels(monkeypatch)
    out = product.floats(BF16)
    _assert_close(out, exact)
    assert torch.equal(product.glu(ws.Glu(), BF16, True)[1], out)
    targets = torch.arange(rows, dtype=torch.int32, device=device)
    assert torch.equal(product.scatter(torch.zeros_like(out), targets, None), out)
    x = _draw(device, rows, 2 * out.shape[1])
    leaf = x.double().requires_grad_()
    (gradient,) = torch.autograd.grad(gated(leaf, ws.Glu()), leaf, out.double())
    _assert_close(product.glu_backward(ws.Glu(), x, None)[0], gradient)
    _assert_close(product._replace(residual=out).into(out), 2 * exact)
    assert (answers.count(0), answers.count(-1)) == (5, 0)
    if weights != "floats":  # The workspace's size is asked for once.
        answers.clear()
        product.floats(BF16)
        assert answers == [0]


@pytest.mark.parametrize("sizes", [(24, 24), (8, 8, 8, 8, 16)], ids=str)
@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("transposed", [True, False])
def test_parts_that_no_kernel_takes_run_in_steps(device, sizes, grouped, transposed):
    product, exact = _case(device, "floats", grouped, 8, sizes, transposed)
    _assert_close(product.floats(BF16), exact, 0.03)
    y, kept = product.glu(GLUS[-1], BF16, True)
    _assert_close(kept, exact, 0.03)
    _assert_close(y, gated(kept.double(), GLUS[-1]), 0.01)


@pytest.mark.parametrize("glu", [glu for glu in GLUS if not glu.interleaved], ids=str)
def test_the_backward_cast_takes_every_gate(device, glu):
    fp8 = ws.Recipe.preset("fp8")
    x, grad_y = ws.quantize(_draw(device, 128, 256), fp8.kept), _draw(device, 128, 128)
    leaf = x.dequantize().double().requires_grad_()
    exact = gated(leaf, glu)
    rowwise, y = _backward_casts(glu, grad_y, x, fp8)
    _assert_close(rowwise.dequantize(), torch.autograd.grad(exact, leaf, grad_y.double())[0], 0.07)
    _assert_close(y.dequantize(), exact.detach(), 0.07)


def test_bad_parts_tails_and_gates_are_named():
    product, _ = _case(torch.device("cpu"), "floats", True, 8, transposed=False)
    (first, second), (s, t) = product.b.tensors, product.tail
    for change, message in [
        ({"b": Parts((first, second[:, :64]), False)}, "b's parts have 192 rows, expected the 256 columns of a"),
        ({"b": Parts((first, second[..., :64]), False)}, r"b has shape \[3, 128, 64\], expected \[3, 128, 128\]"),
        ({"tail": (s[1:], t)}, r"the tail's s has shape \[69, 8\], expected \[70, 8\]"),
        ({"tail": (s, t[:, 1:])}, r"the tail's t has shape \[3, 7, 128\], expected \[3, 8, 128\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            product._replace(**change).floats(BF16)
    with pytest.raises(ValueError, match="activation is 'relu', expected 'silu', 'gelu' or 'gelu_tanh'"):
        product.glu(ws.Glu(activation="relu"), BF16, False)
