"""Attention against FP64, and the faults that other attention kernels have had."""

from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode
from torch.utils.checkpoint import checkpoint

import warpsmith as ws
from warpsmith import reference
from warpsmith._core.native import native
from warpsmith.ops.attention import Attention, is_tuned, key_bounds, prepare_mask
from warpsmith.selftest.checks.attention import assert_attends, draw_mask, heads
from warpsmith.selftest.compare import assert_close, assert_identical, evaluate, relative_error, upstream_for
from warpsmith.selftest.draw import Draw
from warpsmith.selftest.layouts import LAYOUTS, in_layout

BF16 = torch.bfloat16
SIZES = [(64, 64), (128, 128), (192, 128), (256, 256)]


def row(tokens, device, dtype=BF16, counts=(4, 2), sizes=(64, 64)):
    return heads(1, tokens, tokens, counts, sizes, dtype, device)


def offsets(device, *values):
    return torch.tensor(values, dtype=torch.int32, device=device)


def check(inputs, **options):
    return assert_attends(partial(ws.attention, **options), inputs, **options)


def ones(output, _index):
    return torch.ones_like(output)


@given(st.integers(0, 2**32))
def test_drawn_shapes_and_masks(device, fenced, monkeypatch, seed):
    draw = Draw(str(seed), seed)
    monkeypatch.setenv("WARPSMITH_SM_COUNT", draw.pick("", "1", "7"))
    torch.manual_seed(seed)
    longest = 140 if device.type == "cpu" else 900
    batches, keys, kv_heads = draw.size(3, 1), draw.size(longest), draw.size(3, 1)
    queries = keys if draw.chance(0.7) else draw.size(longest)
    counts, sizes = (kv_heads * draw.size(5, 1), kv_heads), draw.pick(*SIZES, (80, 40), (5, 3))
    inputs = heads(batches, queries, keys, counts, sizes, draw.dtype, device)
    if draw.chance(0.3):
        inputs["sinks"] = 2 * torch.randn(counts[0], device=device)
    mask = draw_mask(draw, batches, queries, keys)
    mask = {name: x.to(device) if torch.is_tensor(x) else x for name, x in mask.items()}
    check(inputs, softcap=draw.pick(None, None, 1.5), scale=draw.pick(None, None, None, 0.02, -0.05, 0.0), **mask)


def test_on_the_cpu_a_query_with_one_key_has_no_gradient():
    assert not check(row(70, "cpu", torch.float32, sizes=(256, 256)), causal=True, window=1)["gradient of q"].any()


@pytest.mark.sanitizer
@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_many_units_for_each_block(device, sizes, fenced, monkeypatch):
    monkeypatch.setenv("WARPSMITH_SM_COUNT", "2")
    inputs = row(333, device, counts=(3, 1), sizes=sizes) | {"sinks": torch.randn(3, device=device)}
    check(inputs, causal=True, cu_seqlens=offsets(device, 0, 5, 200, 270))
    assert (ws.last_backend("attention") == "sm90") == is_tuned(device, BF16, *sizes)


def test_long_rows_and_a_shared_prompt(gpu):
    """Two completions see the prompt but not each other, so the second skips tiles in the middle of its keys."""
    key = torch.arange(9000, device=gpu, dtype=torch.int32)
    end = torch.where((key >= 700) & (key < 8000), 8000, 9000).int()
    check(row(9000, gpu, counts=(2, 1)), bounds=torch.stack([key, end], -1)[None])


def test_error_is_no_worse_than_pytorchs(device, dtype):
    inputs, oracle = row(150, device, dtype), partial(reference.attention, causal=True)
    exact, theirs = evaluate(oracle, inputs, torch.float64), evaluate(oracle, inputs)
    for name, ours in evaluate(partial(ws.attention, causal=True), inputs).items():
        slack = torch.finfo(dtype).eps if dtype == torch.float32 else 0
        assert relative_error(ours, exact[name]) <= relative_error(theirs[name], exact[name]) + slack, name


@pytest.mark.parametrize("sizes", SIZES, ids=str)
@pytest.mark.parametrize("has_sinks", [False, True])
@pytest.mark.parametrize("dtype", [BF16, torch.float16], ids=str)
@pytest.mark.parametrize("gpu", ["sm90"], indirect=True)
def test_the_outputs_rounding_stays_out_of_the_keys_gradient(gpu, dtype, has_sinks, sizes):
    """Values with a common part make the output large, and leave the gradient as it is."""
    inputs = row(300, gpu, dtype, sizes=sizes)
    inputs["v"] += 8
    if has_sinks:
        inputs["sinks"] = torch.randn(4, device=gpu)
    exact = evaluate(partial(reference.attention, causal=True), inputs, torch.float64)["gradient of k"]
    actual = evaluate(partial(ws.attention, causal=True), inputs)["gradient of k"]
    assert relative_error(actual, exact) < 0.4 * torch.finfo(dtype).eps


@pytest.mark.parametrize("tokens", [64, 70])
def test_keys_past_the_end_have_no_weight_beside_very_low_scores(device, tokens):
    inputs = row(tokens, device)
    inputs["q"][..., 0], inputs["k"][..., 0] = 32, -32  # Shifts all scores by -128.
    actual = evaluate(ws.attention, inputs)
    for name, exact in evaluate(reference.attention, inputs, torch.float64).items():
        # The first column of a gradient is a sum that cancels, times 32.
        assert_close(actual[name][..., 1:], exact[..., 1:], ulps=4, floor=1, name=name)
        assert actual[name].isfinite().all()


@pytest.mark.parametrize("sign", [1, -1])
def test_huge_scores(device, dtype, sign):
    """Of up to 10^8, and of one sign. Each query takes the value of its best key."""
    inputs = row(100, device, dtype)
    inputs["q"].zero_()[..., 0] = sign * 30000
    inputs["k"][..., 0] = 128 * (torch.randperm(100, device=device) + 100)
    options = {"causal": True, "scale": 0.3}
    actual = evaluate(partial(ws.attention, **options), inputs)
    exact = evaluate(partial(reference.attention, **options), inputs, torch.float64)
    for name in ("output 0", "gradient of v"):
        assert_close(actual[name], exact[name], name=name)
    assert all(x.isfinite().all() for x in actual.values())


@pytest.mark.parametrize("rise", [8, 40, 400])
def test_scores_that_rise_along_the_keys(device, dtype, rise):
    """In some rows, so far past those of the first keys that their weights would overflow."""
    inputs = row(400, device, dtype, counts=(2, 1))
    inputs["q"][..., 0] = 8 * torch.rand(400, device=device)
    inputs["k"][..., 0] = torch.linspace(0, rise, 400, device=device)
    exact = reference.attention(**{name: x.double() for name, x in inputs.items()})
    assert_close(ws.attention(**inputs), exact, ulps=4, floor=rise / 8 if dtype == torch.float32 else 0)


@pytest.mark.sanitizer
def test_every_element_of_a_packed_gradient_is_written(device):
    """Also past the last document, and in the ragged last tile."""
    packed = torch.randn(2, 131, 8, 64, device=device).to(BF16)
    gradient, options = (
        torch.full_like(packed, torch.nan),
        {"causal": True, "cu_seqlens": offsets(device, 0, 90, 150)},
    )
    q, k, v = packed.split([4, 2, 2], 2)
    mask = prepare_mask(key_bounds(2, 131, device, **options), 131)
    out, lse = Attention(q, k, v).forward(mask)
    grad_out = upstream_for(out.transpose(1, 2), 0).transpose(1, 2)
    Attention(q, k, v).backward(mask, (out, lse), grad_out, gradient.split([4, 2, 2], 2))
    expected = check({"q": q.transpose(1, 2), "k": k.transpose(1, 2), "v": v.transpose(1, 2)}, **options)
    assert torch.equal(gradient.transpose(1, 2), torch.cat([expected[f"gradient of {x}"] for x in "qkv"], 1))
    assert not gradient[1, 19:].any()
    assert (lse[1, :, 19:] == -torch.inf).all()


@pytest.mark.sanitizer
@pytest.mark.parametrize(("batches", "queries", "keys"), [(0, 5, 5), (1, 0, 5), (2, 5, 0), (1, 300, 3)])
def test_nothing_to_see(device, batches, queries, keys, fenced):
    inputs = heads(batches, queries, keys, (2, 1), (64, 64), BF16, device)
    assert not check(inputs, causal=True)["output 0"][:, :, : max(queries - keys, 0)].any()


def test_empty_documents(device, fenced):
    check(row(300, device), causal=True, cu_seqlens=offsets(device, 0, 0, 7, 7, 7, 20, 20))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_does_not_change_the_answer(device, layout):
    inputs, ours = row(70, device), partial(ws.attention, causal=True)
    actual = evaluate(ours, in_layout(layout, inputs), upstream=lambda y, i: layout(upstream_for(y, i)))
    assert_identical(actual, evaluate(ours, inputs))


def test_zero_stride_gradient(device):
    inputs = row(70, device)
    expanded = evaluate(ws.attention, inputs, upstream=lambda y, _: y.new_ones(()).expand(y.shape))
    assert_identical(expanded, evaluate(ws.attention, inputs, upstream=ones))


@pytest.mark.huge
def test_offsets_past_32_bits(gpu, big):
    tokens = big(130, 1 << 25)
    q, k, v, grad_out, *gradients = tokens[None, :, : 7 * 128].view(1, 130, 7, 2, 64).unbind(2)
    mask = prepare_mask(key_bounds(1, 130, gpu, causal=True), 130)
    out, lse = Attention(q, k, v).forward(mask)
    Attention(q, k, v).backward(mask, (out, lse), grad_out, gradients)
    inputs = {name: x.transpose(1, 2).contiguous() for name, x in zip("qkv", (q, k, v), strict=True)}
    expected = evaluate(partial(ws.attention, causal=True), inputs, upstream=lambda *_: grad_out.transpose(1, 2))
    assert_identical(dict(zip(expected, (x.transpose(1, 2) for x in (out, *gradients)), strict=True)), expected)


@pytest.mark.parametrize("window", [None, 300])
def test_same_bits_on_any_blocks_and_beside_other_kernels(gpu, window, monkeypatch):
    inputs = row(2000, gpu, counts=(8, 2), sizes=(128, 128)) | {"sinks": torch.randn(8, device=gpu)}
    ours = partial(ws.attention, causal=True, window=window)
    first, other, square = evaluate(ours, inputs), torch.cuda.Stream(), torch.randn(2048, 2048, device=gpu)
    for sm_count in ["", "", "", "1", "7", "114"]:
        monkeypatch.setenv("WARPSMITH_SM_COUNT", sm_count)
        with torch.cuda.stream(other):
            for _ in range(5):
                square @ square
        assert_identical(evaluate(ours, inputs), first)


def test_replays_in_a_cuda_graph(gpu):
    """A kernel that did not wait for the one before it would use the statistics of the earlier inputs."""
    static, fresh = (row(500, gpu) | {"cu_seqlens": offsets(gpu, 0, cut, 500)} for cut in (100, 333))
    ours = partial(ws.attention, causal=True)
    evaluate(ours, static, upstream=ones)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = evaluate(ours, static, upstream=ones)
    for name, x in fresh.items():
        static[name].copy_(x)
    graph.replay()
    assert_identical(replayed, evaluate(ours, fresh, upstream=ones))


def test_sinks_and_the_cap_have_their_gradients(device, dtype):
    inputs = row(130, device, dtype) | {"sinks": torch.tensor([3, -1, 0.5, -torch.inf], device=device)}
    actual = check(inputs, causal=True, window=20, softcap=0.5)
    assert actual["gradient of sinks"][:3].all()


@pytest.mark.parametrize(
    ("options", "seen"),
    [
        ({"causal": True, "window": 3}, [2, 3, 4]),
        ({"window": 3}, [2, 3, 4, 5, 6]),
        ({"window": 1}, [4]),
        ({"chunk": 3}, [3, 4, 5]),
        ({"causal": True, "chunk": 3, "cu_seqlens": (0, 2, 8)}, [2, 3, 4]),
    ],
    ids=str,
)
def test_which_keys_the_fifth_query_sees(device, options, seen):
    options = {name: offsets(device, *x) if isinstance(x, tuple) else x for name, x in options.items()}
    v = torch.eye(8, dtype=BF16, device=device)[None, None]
    assert ws.attention(0 * v, v, v, **options)[0, 0, 4].nonzero().flatten().tolist() == seen


@pytest.mark.parametrize("factor", [1, 1000])
def test_changing_one_document_leaves_the_others_bits_alone(device, factor):
    inputs = row(200, device)
    ours = partial(ws.attention, causal=True, cu_seqlens=offsets(device, 0, 50, 101, 200))
    before = evaluate(ours, inputs)
    for x in inputs.values():
        x[:, :, 50:101].normal_(std=factor)
    for name, after in evaluate(ours, inputs).items():
        assert (after != before[name]).any(-1).any(1)[0].nonzero().flatten().tolist() in (
            list(range(50, 101)),
            list(range(51, 101)),  # A query with one key has no gradient.
        ), name


@pytest.mark.parametrize("starts", [(5, 70), (0, 50, 40, 70), (0, 71), (0, -3, 70)], ids=str)
def test_bad_offsets_give_no_plausible_result(device, starts):
    inputs, ours = row(70, device), partial(ws.attention, cu_seqlens=offsets(device, *starts))
    if device.type == "cpu":
        with pytest.raises(ValueError, match=r"cu_seqlens\[\d\] is -?\d+, expected offsets that rise from 0"):
            ours(**inputs)
    else:
        assert ours(**inputs).isnan().all()


BAD_CALLS = {
    "k has dtype bfloat16, expected float32": lambda x: ws.attention(x, x.to(BF16), x),
    r"q has shape \[4, 6, 8\], expected rank 4": lambda x: ws.attention(x[0], x, x),
    "q has 4 heads and k has 3": lambda x: ws.attention(x, x[:, :3], x[:, :3]),
    "v has shape": lambda x: ws.attention(x, x, x[:, :, :5]),
    "v's head size is 264, expected 1 to 256": lambda x: ws.attention(x, x, x.repeat(1, 1, 1, 33)),
    "window is 0": lambda x: ws.attention(x, x, x, window=0),
    "softcap is 0": lambda x: ws.attention(x, x, x, softcap=0.0),
    "sinks has shape": lambda x: ws.attention(x, x, x, sinks=x[0, 0, 0]),
    "expected bounds alone": lambda x: ws.attention(x, x, x, causal=True, bounds=key_bounds(1, 6, x.device)),
    "the mask is for 1 rows of 6 queries and 5": lambda x: ws.attention(x, x, x, bounds=key_bounds(1, 5, x.device)),
    "cu_seqlens came with 2 queries": lambda x: ws.attention(x[:, :, :2], x, x, cu_seqlens=offsets("cpu", 0, 6)),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_arguments_are_named(message):
    with pytest.raises((TypeError, ValueError), match=message):
        BAD_CALLS[message](torch.randn(1, 4, 6, 8))


@pytest.mark.parametrize("sizes", [(0, 5, 5), (3, 1, 1), (2, 129, 1), (2, 1, 129), (5, 70_001, 90_001)])
def test_a_mask_has_room_for_its_plan(sizes):
    batches, queries, keys = sizes
    plan, needed = (
        prepare_mask(key_bounds(batches, keys, "meta"), queries).plan,
        native.attention_mask_bytes(*sizes),
    )
    assert needed <= plan.numel() <= 2 * needed + 16384


def test_the_layouts_that_are_copied_for_the_tuned_kernels():
    x = torch.empty(2, 6, 4, 24, dtype=BF16)
    taken = x, x[..., 8:], x.transpose(1, 2), x[:, :, :1].expand(2, 6, 1, 24)
    copied = x[..., 1:17], x[..., ::2], x[:1].expand_as(x), torch.empty(2, 6, 4, 20, dtype=BF16)
    assert [native.attention_suits_tma(each) for each in (*taken, *copied)] == [True] * 4 + [False] * 4


def test_fake_tensors_only_allocate():
    with FakeTensorMode():
        q, v = torch.empty(2, 5, 4, 8), torch.empty(2, 5, 4, 16)
        out, lse = Attention(q, q, v).forward(prepare_mask(key_bounds(2, 5, q.device), 5))
    assert (out.shape, lse.shape) == ((2, 5, 4, 16), (2, 4, 5))


def test_compiles_as_one_graph(device):
    torch.compiler.reset()
    ours = partial(ws.attention, causal=True, window=9)
    compiled = torch.compile(lambda **inputs: ours(**inputs), fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (20, 77):
        inputs = row(tokens, device) | {"sinks": torch.randn(4, device=device)}
        assert_identical(evaluate(compiled, inputs), evaluate(ours, inputs))


def test_autocast_and_checkpointing(device):
    def narrowed(q, k, v):
        with torch.autocast(device.type, BF16):
            return checkpoint(ws.attention, q, k, v, use_reentrant=False)

    inputs = row(20, device, torch.float32)
    actual = {name: x.to(BF16) for name, x in evaluate(narrowed, inputs).items()}
    assert_identical(actual, evaluate(ws.attention, inputs, BF16))


def test_a_learned_scale_is_refused():
    q = torch.randn(1, 1, 2, 8)
    with pytest.raises(TypeError, match="scale is a tensor, expected a number"):
        ws.attention(q, q, q, scale=torch.tensor(0.5, requires_grad=True))
