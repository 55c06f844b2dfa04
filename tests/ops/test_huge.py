"""Each op on more than 2^31 elements. Rows at the start, across the 2^31 mark and at the end are checked."""

import pytest
import torch

import warpsmith as ws
from support.compare import assert_close
from warpsmith import reference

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


def test_swiglu(big):
    rows, picked = rows_of(4099)
    check_rows(
        lambda gate, up: (ws.swiglu(gate, up),),
        lambda gate, up: (reference.swiglu(gate, up),),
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


def test_cross_entropy(big):
    rows, picked = rows_of(128257)
    target = torch.randint(128257, (rows,), device="cuda")
    check_rows(
        lambda logits: (ws.cross_entropy(logits, target, reduction="none"),),
        lambda logits: (reference.cross_entropy(logits, target[picked], reduction="none"),),
        [big(rows, 128257)],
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
