"""Operands and results of more than 2^31 elements."""

import pytest
import torch

import warpsmith as ws
from support.scaled import assert_pinned_backend_ran
from warpsmith import reference
from warpsmith.selftest.compare import assert_close, leaves
from warpsmith.selftest.oracles import scaled
from warpsmith.selftest.oracles.groups import ends_of

pytestmark = [pytest.mark.huge, pytest.mark.xdist_group("huge")]


def test_rows_past_the_mark(big, gpu):
    """The wide matrix is the input, the input's gradient and an operand of the weight gradient."""
    mark = 2**31 // 4096
    a, b = big(mark + 300, 4096).requires_grad_(), (big(2, 4096, 64) / 64).requires_grad_()
    upstream = big(mark + 300, 64)
    y = ws.grouped_mm(a, b, ends_of([mark - 100, 400], gpu))
    grad_a, grad_b = torch.autograd.grad(y, (a, b), upstream)
    last, weights, grad = a[-400:].detach().double(), b[1].detach().double(), upstream[-400:].double()
    assert_close(y[-400:], last @ weights)
    assert_close(grad_a[-400:], grad @ weights.T)
    assert_close(grad_b[1], last.T @ grad)


def test_weights_past_the_mark(big, gpu):
    a, b = big(40, 4096).requires_grad_(), big(130, 4096, 4096).requires_grad_()
    y = ws.grouped_mm(a, b, ends_of([0] * 129 + [40], gpu))
    (grad_b,) = torch.autograd.grad(y, b, y.detach())
    assert_close(y, a.double() @ b[-1].double())
    assert_close(grad_b[-1], a.double().T @ y.double())
    assert not grad_b[128].any()


@pytest.mark.parametrize(("hidden", "width"), [(4096, 8), (8, 2048)])
@pytest.mark.parametrize("finalize", ["gather", "scatter"])
def test_layer_past_the_mark(big, gpu, hidden, width, finalize):
    """The last expert has the last 200 tokens, whose rows are past the mark."""
    tokens = 2**31 // 4096 + 200
    ids = (torch.arange(tokens, device=gpu) >= tokens - 200).long()[:, None]
    matrices = {"gate_up": big(2, 2 * width, hidden) / hidden**0.5, "down": big(2, hidden, width) / hidden**0.5}
    by_token = {"x": big(tokens, hidden), "expert_ids": ids, "expert_weights": big(tokens, 1).sigmoid()}
    inputs = leaves(by_token | matrices)
    small = leaves({name: x[-200:] for name, x in by_token.items()} | matrices, torch.float64)
    upstream = big(tokens, hidden)
    y, exact = ws.moe(**inputs, finalize=finalize), reference.moe(**small)
    y.backward(upstream)
    exact.backward(upstream[-200:].double())
    assert_close(y[-200:], exact, ulps=8)
    for name in ("x", "expert_weights"):
        assert_close(inputs[name].grad[-200:], small[name].grad, ulps=8, name=name)
    for name in matrices:
        assert_close(inputs[name].grad[1], small[name].grad[1], ulps=8, name=name)


@pytest.mark.parametrize("recipe", ["fp8", "mxfp4"])
def test_quantized_rows_past_the_mark(big, gpu, recipe):
    recipe, mark = scaled.RECIPES[recipe], 2**31 // 4096
    x, ends = big(mark + 384, 4096), ends_of([mark - 128, 512], gpu)
    weights, grad = ws.quantize(big(2, 128, 4096), recipe.weights), ws.quantize(big(len(x), 128), recipe.tokens)
    rows = ws.grouped_mm(ws.quantize(x, recipe.rows), weights.mT, ends)[-512:]
    assert_pinned_backend_ran(gpu)
    sums = ws.grouped_mm(grad.T, ws.quantize(x, recipe.tokens), ends)[1]
    assert_pinned_backend_ran(gpu)
    by_rows, by_tokens = (scaled.values(ws.quantize(x[-512:], format)) for format in (recipe.rows, recipe.tokens))
    assert_close(rows, by_rows @ scaled.values(weights)[1].T)
    assert_close(sums, scaled.values(grad)[-512:].T @ by_tokens)
