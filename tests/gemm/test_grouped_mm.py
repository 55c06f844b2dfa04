from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import warpsmith as ws
from support.groups import SIZES, assert_pinned_backend_ran
from warpsmith import reference
from warpsmith.selftest.compare import evaluate
from warpsmith.selftest.layouts import LAYOUTS
from warpsmith.selftest.oracles.groups import assert_exact, ends_of, integers
from warpsmith.selftest.oracles.groups import check_exact as check
from warpsmith.selftest.oracles.groups import integer_upstream as upstream

BF16 = torch.bfloat16


def product_inputs(sizes, depth, width, dtype, device, column_major=False, dead=0):
    b = integers(len(sizes), depth, width, dtype=dtype, device=device)
    return {
        "a": integers(sum(sizes) + dead, depth, dtype=dtype, device=device),
        "b": b.mT.contiguous().mT if column_major else b,
        "ends": ends_of(sizes, device),
        "bias": integers(len(sizes), width, dtype=dtype, device=device),
    }


@pytest.mark.sanitizer
@pytest.mark.parametrize("column_major", [False, True])
@pytest.mark.parametrize("sizes", SIZES.values(), ids=SIZES)
def test_product_and_gradients(device, dtype, sizes, column_major, fenced):
    check(ws.grouped_mm, reference.grouped_mm, product_inputs(sizes, 136, 264, dtype, device, column_major, dead=9))
    assert_pinned_backend_ran(device, dtype)


@pytest.mark.parametrize("sizes", SIZES.values(), ids=SIZES)
def test_two_matrices_sum_over_each_groups_rows(device, dtype, sizes, fenced):
    rows = sum(sizes) + 5
    a, b = (integers(rows, width, dtype=dtype, device=device) for width in (136, 72))
    check(ws.grouped_mm, reference.grouped_mm, {"a": a.T, "b": b, "ends": ends_of(sizes, device)})
    assert_pinned_backend_ran(device, dtype)


@pytest.mark.parametrize("sm_count", [1, 2, 7, 114, 1000])
@pytest.mark.parametrize(("depth", "width"), [(64, 768), (648, 392), (1024, 120)])
@pytest.mark.parametrize("column_major", [False, True])
def test_many_tiles_on_any_number_of_sms(gpu, sm_count, depth, width, column_major, monkeypatch, fenced):
    """Blocks skip groups, clusters meet odd numbers of tiles, and a group is taller than a band."""
    monkeypatch.setenv("WARPSMITH_SM_COUNT", str(sm_count))
    sizes = [2500, 1, 0, 385, 130, 4700, 0, 640, 63, 257] * 2
    inputs = product_inputs(sizes, depth, width, BF16, gpu, column_major, dead=300)
    check(ws.grouped_mm, reference.grouped_mm, inputs)
    assert_pinned_backend_ran(gpu, BF16)


@pytest.mark.parametrize("sm_count", [3, 1000])
def test_many_short_groups(gpu, sm_count, monkeypatch, fenced):
    monkeypatch.setenv("WARPSMITH_SM_COUNT", str(sm_count))
    sizes = [(29 * e) % 70 * (e % 3) for e in range(150)]
    check(ws.grouped_mm, reference.grouped_mm, product_inputs(sizes, 328, 1032, BF16, gpu, dead=2))
    assert_pinned_backend_ran(gpu, BF16)


def test_runs_on_a_new_thread(gpu):
    """Such a thread has no CUDA context until it launches something."""
    inputs = product_inputs([3, 4], 8, 16, BF16, gpu)
    expected = ws.grouped_mm(**inputs)
    with ThreadPoolExecutor(1) as pool:
        assert torch.equal(pool.submit(ws.grouped_mm, **inputs).result(), expected)


@pytest.mark.sanitizer
@pytest.mark.parametrize("width", [120, 512])
def test_clusters_with_many_tiles_each(gpu, width, monkeypatch):
    monkeypatch.setenv("WARPSMITH_SM_COUNT", "4")
    check(ws.grouped_mm, reference.grouped_mm, product_inputs([700, 0, 385], 392, width, BF16, gpu, dead=150))
    assert_pinned_backend_ran(gpu, BF16)


@given(st.data())
def test_drawn_groups_shapes_and_layouts(device, fenced, data):
    sizes = data.draw(st.lists(st.sampled_from([0, 1, 63, 128]) | st.integers(0, 300), min_size=1, max_size=5))
    extent = st.integers(0, 40).map(lambda n: 8 * n) | st.integers(0, 140)
    dtype = data.draw(st.sampled_from([BF16, torch.float16, torch.float32]))
    shape = (data.draw(extent), data.draw(extent))
    inputs = product_inputs(sizes, *shape, dtype, device, data.draw(st.booleans()), data.draw(st.integers(0, 140)))
    for name in inputs:
        inputs[name] = data.draw(st.just(torch.clone) | st.sampled_from(LAYOUTS))(inputs[name])
    check(ws.grouped_mm, reference.grouped_mm, inputs)


def spread(packed, sizes, starts, rows):
    """The groups' rows at `starts`, with NaN between them."""
    result = packed.new_full((rows, packed.shape[1]), torch.nan)
    live = torch.cat([torch.arange(start, start + size) for start, size in zip(starts, sizes, strict=True)])
    result[live] = packed
    return result, live.to(packed.device)


FORMS = {
    "dead rows at the end": ([0, 130, 130, 137], 600, lambda bounds: {"ends": bounds}),
    "padded to 128": ([0, 256, 256, 384], 640, lambda bounds: {"ends": bounds, "alignment": 128}),
    "padded to 3": ([0, 132, 132, 141], 277, lambda bounds: {"ends": bounds, "alignment": 3}),
    "masked, off the tile grid": ([0, 150, 300, 450], 600, lambda bounds: {"counts": bounds}),
}


@pytest.mark.sanitizer
@pytest.mark.parametrize("form", FORMS)
def test_dead_rows_are_zeros_whatever_they_and_idle_weights_hold(device, dtype, form, fenced):
    sizes, (starts, rows, groups) = [130, 0, 7, 129], FORMS[form]
    packed = product_inputs(sizes, 72, 136, dtype, device)
    exact = evaluate(reference.grouped_mm, packed, torch.float64, upstream)
    a, live = spread(packed["a"], sizes, starts, rows)
    grad, _ = spread(upstream(exact["output 0"], 0).to(dtype), sizes, starts, rows)
    packed["b"][1] = packed["bias"][1] = torch.nan
    bounds = sizes if "masked" in form else [start + size for start, size in zip(starts, sizes, strict=True)]
    inputs = {"a": a, "b": packed["b"], "bias": packed["bias"]}
    actual = evaluate(
        ws.grouped_mm, inputs | groups(torch.tensor(bounds, device=device).int()), None, lambda *_: grad
    )
    assert_pinned_backend_ran(device, dtype)
    for name, expected in exact.items():
        if name in ("output 0", "gradient of a"):
            expected = expected.new_zeros(rows, expected.shape[1]).index_copy(0, live, expected)
        assert_exact(actual[name], expected, name)


def test_dead_rows_stay_zero_beside_a_group_of_nan_weights(device):
    inputs = product_inputs([5], 8, 8, BF16, device, dead=3)
    inputs["b"].fill_(torch.nan)
    result = ws.grouped_mm(**inputs)
    assert result[:5].isnan().all()
    assert not result[5:].any()


def test_masked_operand_may_keep_its_group_axis(device):
    a, b = integers(3, 10, 8, dtype=BF16, device=device), integers(3, 8, 16, dtype=BF16, device=device)
    counts = torch.tensor([10, 0, 4], dtype=torch.int32, device=device)
    live = torch.arange(10, device=device)[None, :, None] < counts[:, None, None]
    assert_exact(ws.grouped_mm(a, b, counts=counts), (a.double() @ b.double()) * live)


def test_no_groups_leave_every_row_dead(device, fenced):
    inputs = product_inputs([], 8, 16, BF16, device, dead=5)
    results = evaluate(ws.grouped_mm, inputs)
    assert results["output 0"].shape == (5, 16)
    assert not results["output 0"].any()
    assert not results["gradient of a"].any()


def test_agrees_with_torch(device):
    inputs = product_inputs([16, 0, 40], 32, 48, BF16, device)
    a, b, ends = inputs["a"], inputs["b"], inputs["ends"]
    assert torch.equal(ws.grouped_mm(a, b, ends), torch._grouped_mm(a, b, ends))


def test_a_gradient_has_its_weights_layout(device):
    """Or accumulating it into .grad would copy it."""
    for column_major in (False, True):
        inputs = product_inputs([3, 4], 8, 16, BF16, device, column_major)
        assert evaluate(ws.grouped_mm, inputs)["gradient of b"].stride() == inputs["b"].stride()


def test_replays_in_a_cuda_graph_with_new_groups(gpu):
    inputs = product_inputs([100, 200, 300], 64, 264, BF16, gpu)
    ws.grouped_mm(**inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = ws.grouped_mm(**inputs)
    for sizes in ([600, 0, 0], [0, 1, 129], [0, 0, 0]):
        inputs["ends"].copy_(ends_of(sizes, gpu))
        graph.replay()
        assert torch.equal(replayed, ws.grouped_mm(**inputs))


BAD_BOUNDS = {
    "decreasing": ({"ends": [9, 4, 12]}, r"ends\[1\] is 4, expected 9 to 12"),
    "negative": ({"ends": [-1, 4, 12]}, r"ends\[0\] is -1, expected 0 to 12"),
    "past the rows": ({"ends": [2, 4, 2**31 - 1]}, r"ends\[2\] is 2147483647, expected 4 to 12"),
    "over capacity": ({"counts": [4, 5, 0]}, r"counts\[1\] is 5, expected 0 to 4"),
}


@pytest.mark.sanitizer
@pytest.mark.parametrize("kind", BAD_BOUNDS)
def test_bad_bounds_raise_or_give_nan(device, kind, monkeypatch, fenced):
    given_bounds, message = BAD_BOUNDS[kind]
    inputs = product_inputs([4, 4, 4], 8, 16, BF16, device)
    ws.grouped_mm(**inputs)  # A good call with the same shapes excuses nothing.
    del inputs["ends"]
    inputs |= {name: torch.tensor(values, device=device).int() for name, values in given_bounds.items()}
    if device.type == "cuda":
        assert all(result.isnan().all() for result in evaluate(ws.grouped_mm, inputs).values())
        monkeypatch.setenv("WARPSMITH_DEBUG", "1")
    with pytest.raises(ValueError, match=message):
        ws.grouped_mm(**inputs)


def test_bad_arguments_are_named(device):
    inputs = product_inputs([4, 4, 4], 8, 16, BF16, device)
    ends = inputs["ends"]
    for change, error, message in (
        ({"ends": ends.long()}, TypeError, "ends has dtype int64, expected int32"),
        ({"ends": ends[:2]}, ValueError, r"b has shape \[3, 8, 16\], expected \[2, 8, 16\]"),
        ({"ends": [4, 8, 12]}, TypeError, "ends is of type list, expected an int32 tensor"),
        ({"ends": None}, ValueError, "neither of ends and counts"),
        ({"counts": ends}, ValueError, "both of ends and counts"),
        ({"alignment": 0}, ValueError, "alignment is 0, expected 1 to"),
        (
            {"ends": None, "counts": ends, "a": inputs["a"][:11]},
            ValueError,
            "11 rows, expected a multiple of the 3",
        ),
        ({"a": inputs["a"][0]}, ValueError, r"a and b have shapes \[8\] and \[3, 8, 16\]"),
        ({"b": inputs["b"][0]}, ValueError, "a bias came with two matrices"),
    ):
        with pytest.raises(error, match=message):
            ws.grouped_mm(**inputs | change)


def test_hopper_says_why_it_declines(gpu, monkeypatch):
    if "sm90" not in ws.available_backends(gpu):
        pytest.skip("sm90 does not run on this GPU")
    monkeypatch.setenv("WARPSMITH_STRICT", "1")
    with pytest.raises(ws.BackendError, match="b is not made of contiguous rows that start and end on 16-byte"):
        ws.grouped_mm(**product_inputs([4], 8, 13, BF16, gpu), backend="sm90")
