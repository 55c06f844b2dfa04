"""Each op on more than 2^31 elements. Rows at the start, across the 2^31 mark and at the end are checked."""

from functools import partial

import pytest
import torch

import warpsmith as ws
from warpsmith import reference
from warpsmith.selftest.compare import assert_close, relative_error

pytestmark = [pytest.mark.huge, pytest.mark.xdist_group("huge")]


def rows_of(width):
    """A row count just past the mark, and the rows to check."""
    mark = 2**31 // width
    return mark + 9, [0, 1, mark - 1, mark, mark + 1, mark + 8]


def check_rows(ours, oracle, inputs, pick, upstream):
    """`pick(x)` takes the checked rows of an input or output."""
    inputs = [x.requires_grad_() for x in inputs]
    outputs = ours(*inputs)
    grads = torch.autograd.grad(outputs, inputs, upstream)
    small = [pick(x.detach()).double().requires_grad_() for x in inputs]
    exact = oracle(*small)
    exact_grads = torch.autograd.grad(exact, small, [pick(g).double() for g in upstream])
    for actual, expected in zip((*outputs, *grads), (*exact, *exact_grads), strict=True):
        assert_close(pick(actual), expected)


@pytest.mark.parametrize("width", [129, 8192, 131073])
def test_rms_norm(big, width):
    rows, picked = rows_of(width)
    x, weight = big(rows, width), big(width).requires_grad_()
    upstream = torch.zeros_like(x)
    upstream[picked] = big(len(picked), width)
    check_rows(
        lambda x: (ws.rms_norm(x, weight),),
        lambda x: (reference.rms_norm(x, weight.double()),),
        [x],
        lambda x: x[picked],
        [upstream],
    )
    ws.rms_norm(x.detach(), weight).backward(upstream)
    assert_close(weight.grad, (upstream[picked] * reference.rms_norm(x.detach()[picked].double())).sum(0))


def test_add_rms_norm(big):
    rows, picked = rows_of(4096)
    x, residual, weight = big(rows, 4096), big(rows, 4096), big(4096)
    check_rows(
        lambda x, residual: ws.add_rms_norm(x, residual, weight),
        lambda x, residual: reference.add_rms_norm(x, residual, weight.double()),
        [x, residual],
        lambda x: x[picked],
        [big(rows, 4096)] * 2,
    )


@pytest.mark.parametrize("width", [129, 131073])
def test_layer_norm(big, width):
    rows, picked = rows_of(width)
    x, weight, bias = big(rows, width), big(width).requires_grad_(), big(width).requires_grad_()
    upstream = torch.zeros_like(x)
    upstream[picked] = big(len(picked), width)
    check_rows(
        lambda x: (ws.layer_norm(x, weight, bias),),
        lambda x: (reference.layer_norm(x, weight.double(), bias.double()),),
        [x],
        lambda x: x[picked],
        [upstream],
    )
    ws.layer_norm(x.detach(), weight, bias).backward(upstream)
    assert_close(weight.grad, (upstream[picked] * reference.layer_norm(x.detach()[picked].double())).sum(0))
    assert_close(bias.grad, upstream[picked].double().sum(0))


def test_softmax(big):
    rows, picked = rows_of(8191)
    inputs, upstream = [big(rows, 8191)], [big(rows, 8191)]
    check_rows(lambda x: (ws.softmax(x),), lambda x: (reference.softmax(x),), inputs, lambda x: x[picked], upstream)


@pytest.mark.parametrize("name", ["swiglu", "geglu"])
def test_gated_activation(big, name):
    rows, picked = rows_of(4099)
    check_rows(
        lambda gate, up: (getattr(ws, name)(gate, up),),
        lambda gate, up: (getattr(reference, name)(gate, up),),
        [big(rows, 4099), big(rows, 4099)],
        lambda x: x[picked],
        [big(rows, 4099)],
    )


def test_rope(big):
    tokens, picked = rows_of(32 * 128)
    q, k, cos, sin = (
        big(1, tokens, 32, 128).transpose(1, 2),
        big(1, 2, tokens, 128),
        big(tokens, 128),
        big(tokens, 128),
    )
    check_rows(
        lambda q, k: ws.rope(q, k, cos, sin),
        lambda q, k: reference.rope(q, k, cos[picked].double(), sin[picked].double()),
        [q, k],
        lambda x: x[:, :, picked],
        [big(*q.shape), big(*k.shape)],
    )


@pytest.mark.parametrize("classes", [129, 128257])
def test_cross_entropy(big, classes):
    rows, picked = rows_of(classes)
    target = torch.randint(classes, (rows,), device="cuda")
    check_rows(
        lambda logits: (ws.cross_entropy(logits, target, reduction="none"),),
        lambda logits: (reference.cross_entropy(logits, target[picked], reduction="none"),),
        [big(rows, classes)],
        lambda x: x[picked],
        [big(rows)],
    )


@pytest.mark.parametrize("one_chunk", [False, True])
def test_linear_cross_entropy(big, one_chunk):
    rows, picked = rows_of(128256)
    head, target = big(128256, 64) / 8, torch.randint(128256, (rows,), device="cuda")
    options = {"reduction": "none", "chunk_tokens": rows if one_chunk else None}
    check_rows(
        lambda hidden: (ws.linear_cross_entropy(hidden, head, target, **options).bfloat16(),),
        lambda hidden: (reference.linear_cross_entropy(hidden, head.double(), target[picked], reduction="none"),),
        [big(rows, 64)],
        lambda x: x[picked],
        [big(rows)],
    )


def check_loss(ours, oracle, inputs, picked):
    """For a scalar loss to which only the picked rows add."""
    inputs = [x.requires_grad_() for x in inputs]
    small = [x.detach()[picked].double().requires_grad_() for x in inputs]
    loss, exact = ours(*inputs), oracle(*small)
    assert_close(loss, exact, torch.bfloat16)
    for actual, expected in zip(torch.autograd.grad(loss, inputs), torch.autograd.grad(exact, small), strict=True):
        assert_close(actual[picked], expected, ulps=4)


def labels_that_keep(picked, rows):
    labels = torch.full((rows,), -100, device="cuda")
    labels[picked] = 0
    return labels


def test_kl_div(big):
    rows, picked = rows_of(32001)
    log_q = big(rows, 32001)
    log_p = log_q.clone()
    log_p[picked] = big(len(picked), 32001)
    ours, oracle = (partial(module.kl_div, reduction="sum", log_target=True) for module in (ws, reference))
    check_loss(ours, oracle, [log_q, log_p], picked)


def test_jsd(big):
    rows, picked = rows_of(32001)
    ours = partial(ws.jsd, labels=labels_that_keep(picked, rows))
    check_loss(ours, reference.jsd, [big(rows, 32001), big(rows, 32001)], picked)


def test_linear_jsd(big):
    rows, picked = rows_of(128256)
    heads = [(big(128256, 64) / 16).requires_grad_(side == 0) for side in range(2)]
    hidden = [big(rows, 64), big(rows, 64)]
    options = {"labels": labels_that_keep(picked, rows), "chunk_tokens": rows}
    exact_heads = [head.double() for head in heads]
    check_loss(
        lambda student, teacher: ws.linear_jsd(student, heads[0], teacher, heads[1], **options),
        lambda student, teacher: reference.linear_jsd(student, exact_heads[0], teacher, exact_heads[1]),
        hidden,
        picked,
    )
    hidden = [x.detach() for x in hidden]
    loss = ws.linear_jsd(hidden[0], heads[0], hidden[1], heads[1], **options)
    exact = reference.linear_jsd(
        hidden[0][picked].double(), exact_heads[0], hidden[1][picked].double(), exact_heads[1]
    )
    assert relative_error(*torch.autograd.grad(loss, heads[0]), *torch.autograd.grad(exact, exact_heads[0])) < 0.01
