"""The contract that every op keeps (docs/ops.md), point by point."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import warpsmith as ws
from support.groups import backend_that_ran
from support.recorder import Recorder
from warpsmith.selftest.compare import (
    NOT_DIFFERENTIATED,
    as_tuple,
    assert_identical,
    evaluate,
    is_float,
    leaves,
    relative_error,
    upstream_for,
)
from warpsmith.selftest.layouts import LAYOUTS, in_layout, padded
from warpsmith.selftest.oracles.cases import CASES, check_case

BF16 = torch.bfloat16


@pytest.fixture(params=CASES, ids=lambda case: case.name)
def case(request):
    return request.param


def assert_same_answer(case, actual, inputs):
    if case.multiplies:
        for name, expected in evaluate(case.ours, inputs).items():
            assert (
                relative_error(actual[name], expected) < 4 * torch.finfo(next(iter(inputs.values())).dtype).eps
            ), name
    else:
        assert_identical(actual, evaluate(case.ours, inputs))


# 1. Any shape


@pytest.mark.sanitizer
@pytest.mark.parametrize("shape", [(0, 16), (3, 1), (1, 7), (37, 128), (67, 131), (5, 1031), (9, 4096)], ids=str)
def test_small_shapes(case, device, dtype, shape, fenced):
    check_case(case, case.inputs(*shape, dtype, device))


@pytest.mark.parametrize("width", [12289, 20480, 20481, 50257, 131072, 262143, 262144, 400003])
def test_wide_rows(case, device, dtype, width, request):
    if case.op == "grouped_mm" and device.type == "cpu" and width > 20481:
        pytest.skip("slow, and the same tiles as at smaller widths")
    if case.op == "linear_jsd" and device.type == "cpu" and width > 50257:
        pytest.skip("slow, and the same loops as at smaller widths")
    request.getfixturevalue("fenced")
    check_case(case, case.inputs(19 if device.type == "cuda" else 2, width, dtype, device))


@given(st.data())
def test_drawn_shapes_and_layouts(case, device, fenced, data):
    rows, width = data.draw(st.integers(0, 70)), data.draw(st.integers(1, 40) | st.integers(41, 3000))
    dtype = data.draw(st.sampled_from([torch.float32, BF16, torch.float16]))
    torch.manual_seed(rows * width)
    inputs = case.inputs(rows, width, dtype, device)
    for name in inputs:
        inputs[name] = data.draw(st.sampled_from([torch.clone, *LAYOUTS]))(inputs[name])
    check_case(case, inputs)


# 2. Any layout


@pytest.mark.sanitizer
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("width", [64, 333])
def test_layout_does_not_change_the_answer(case, device, layout, width, fenced):
    inputs = case.inputs(21, width, BF16, device)
    actual = evaluate(case.ours, in_layout(layout, inputs), upstream=lambda y, i: _laid_out(layout, y, i))
    assert_same_answer(case, actual, inputs)


def _laid_out(layout, output, index):
    upstream = upstream_for(output, index)
    return layout(upstream) if upstream.dim() else upstream


def test_zero_stride_gradient(case, device, dtype):
    inputs = case.inputs(9, 72, dtype, device)
    expanded = evaluate(case.ours, inputs, upstream=lambda y, _: y.new_ones(()).expand(y.shape))
    assert_identical(expanded, evaluate(case.ours, inputs, upstream=lambda y, _: torch.ones_like(y)))


def test_zero_stride_input(case, device):
    inputs = case.inputs(9, 72, BF16, device)
    expanded = {name: x[:1].expand(x.shape) for name, x in inputs.items()}
    dense = {name: x.contiguous() for name, x in expanded.items()}
    for name in inputs.keys() & {"head_weight", "student_weight", "teacher_weight"}:
        expanded[name] = dense[name] = inputs[name]  # Equal rows of a head would leave no gradient to compare.
    assert_same_answer(case, evaluate(case.ours, expanded), dense)


def test_negated_view(case, device):
    inputs = case.inputs(5, 24, torch.float32, device)
    views = {name: torch._neg_view(-x) if is_float(x) else x for name, x in inputs.items()}
    assert_same_answer(case, evaluate(case.ours, views), inputs)


@pytest.mark.parametrize(
    "name", ["rms_norm", "add_rms_norm", "layer_norm", "softmax", "swiglu", "packed_swiglu", "geglu", "kl_div"]
)
@pytest.mark.parametrize("leading", [(), (3, 4), (2, 3, 2), (2, 1, 3, 2)], ids=str)
def test_any_rank_with_gaps(name, device, leading, fenced):
    case = next(case for case in CASES if case.name == name)
    flat = case.inputs(torch.Size(leading).numel(), 40, BF16, device)
    check_case(
        case, in_layout(padded, {key: x.view(*leading, -1) if x.dim() == 2 else x for key, x in flat.items()})
    )


# 3. Any card


@pytest.mark.parametrize("sm_count", [1, 7, 114])
@pytest.mark.parametrize("shape", [(4099, 129), (1201, 2048), (301, 8191), (83, 65537), (41, 262143)], ids=str)
def test_any_sm_count(case, gpu, sm_count, shape, monkeypatch, fenced):
    monkeypatch.setenv("WARPSMITH_SM_COUNT", str(sm_count))
    check_case(case, case.inputs(*shape, BF16, gpu))


@pytest.mark.sanitizer
@pytest.mark.parametrize("shape", [(1100, 129), (35, 4099), (41, 24001)], ids=str)
def test_many_rows_for_each_block(case, gpu, shape, monkeypatch):
    monkeypatch.setenv("WARPSMITH_SM_COUNT", "4")
    check_case(case, case.inputs(*shape, BF16, gpu))


# 4. The caller's tensors are left alone


def test_inputs_and_upstream_are_left_alone(case, device, dtype):
    inputs = case.inputs(11, 48, dtype, device)
    before = {name: x.clone() for name, x in inputs.items()}
    given_upstream = []

    def upstream(output, index):
        given_upstream.append(upstream_for(output, index))
        return given_upstream[-1]

    evaluate(case.ours, inputs, upstream=upstream)
    with torch.no_grad():
        case.ours(**inputs)
    assert_identical(inputs, before)
    for index, gradient in enumerate(given_upstream):
        assert torch.equal(gradient, upstream_for(gradient, index))


def test_second_backward_over_a_retained_graph(case, device, dtype):
    inputs = leaves(case.inputs(40, 48, dtype, device))
    outputs = as_tuple(case.ours(**inputs))
    upstream = [upstream_for(output, index) for index, output in enumerate(outputs)]
    sources = [x for x in inputs.values() if x.requires_grad]
    first = torch.autograd.grad(outputs, sources, upstream, retain_graph=True)
    kept = [gradient.clone() for gradient in first]
    second = torch.autograd.grad(outputs, sources, upstream)
    for results in zip(first, kept, second, strict=True):
        assert all(torch.equal(result, results[0]) for result in results)


def test_second_derivative_is_refused(case, device):
    inputs = leaves(case.inputs(4, 8, torch.float32, device))
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(as_tuple(case.ours(**inputs))[0].sum(), next(iter(inputs.values())), create_graph=True)


@pytest.mark.parametrize("requires_grad", [False, True])
def test_forward_mode_is_refused(case, requires_grad):
    """A tangent that was dropped would read as a derivative of 0."""
    inputs = case.inputs(4, 8, torch.float32, "cpu")
    inputs = leaves(inputs) if requires_grad else inputs
    name, x = next(iter(inputs.items()))
    with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        torch.func.jvp(lambda x: case.ours(**inputs | {name: x}), (x,), (torch.ones_like(x),))
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        case.ours(**inputs | {name: forward_ad.make_dual(x, torch.ones_like(x))})


# 5. FP32 inside


def test_error_is_no_worse_than_pytorchs(case, device, dtype):
    inputs = case.inputs(192, 1000, dtype, device)

    def upstream(output, index):  # A scalar loss is mostly the root of the graph.
        return upstream_for(output, index) if output.dim() else torch.ones_like(output)

    exact = evaluate(case.oracle, inputs, torch.float64, upstream)
    ours, theirs = (evaluate(function, inputs, upstream=upstream) for function in (case.ours, case.oracle))
    for name in exact:
        # One value's error is a matter of luck, and FP32 sums differ in order: allow for one rounding.
        lucky = exact[name].dim() == 0 or dtype == torch.float32
        slack = torch.finfo(ours[name].dtype).eps / 2 if lucky else 0
        if exact[name].dim() == 0 and case.name == "linear_jsd":  # An FP32 value, made of rounded logits.
            slack = torch.finfo(dtype).eps / 2
        allowed = 1.1 * relative_error(theirs[name], exact[name]) + slack
        assert relative_error(ours[name], exact[name]) <= allowed, name


# 6. Same bits on every run


@pytest.mark.parametrize("shape", [(3001, 257), (150, 70001)], ids=str)
def test_same_bits_on_every_run(case, device, shape):
    rows, width = shape
    inputs = case.inputs(rows if device.type == "cuda" else rows // 50, width, BF16, device)
    first = evaluate(case.ours, inputs)
    for _ in range(10 if device.type == "cuda" else 1):
        assert_identical(evaluate(case.ours, inputs), first)


@pytest.mark.parametrize(
    "case", [case for case in CASES if not case.name.startswith("linear")], ids=lambda case: case.name
)
def test_same_bits_on_any_number_of_cpu_threads(case):
    inputs, threads, results = case.inputs(300, 257, torch.float32, "cpu"), torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            results.append(evaluate(case.ours, inputs))
    finally:
        torch.set_num_threads(threads)
    assert_identical(*results)


# 7. The input's device and its current stream


def ones(output, _index):
    return torch.ones_like(output)


def test_runs_on_the_current_stream(case, gpu):
    inputs = case.inputs(64, 512, BF16, gpu)
    expected = evaluate(case.ours, inputs)
    late = {name: torch.zeros_like(x) for name, x in inputs.items()}
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)  # A kernel on any other stream would read the zeros.
        for name, x in inputs.items():
            late[name].copy_(x)
        actual = evaluate(case.ours, late)
    torch.cuda.synchronize()
    assert_identical(actual, expected)


def test_runs_on_the_inputs_device(case, gpu):
    if torch.cuda.device_count() < 2:
        pytest.skip("one GPU")
    check_case(case, case.inputs(64, 512, BF16, torch.device("cuda", 1)))
    assert torch.cuda.current_device() == 0


@pytest.mark.parametrize("width", [512, 70001])
def test_replays_in_a_cuda_graph(case, gpu, dtype, width):
    static, fresh = (case.inputs(40, width, dtype, gpu) for _ in range(2))
    evaluate(case.ours, static, upstream=ones)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = evaluate(case.ours, static, upstream=ones)
    for name, x in fresh.items():
        static[name].copy_(x)
    graph.replay()
    assert_identical(replayed, evaluate(case.ours, fresh, upstream=ones))


@pytest.mark.compiles
def test_compiles_as_one_graph(case, device):
    torch.compiler.reset()
    compiled = torch.compile(lambda **inputs: case.ours(**inputs), fullgraph=True)
    for rows in (20, 27):  # The second size makes the shape dynamic.
        inputs = case.inputs(rows, 64, torch.float32, device)
        assert_identical(evaluate(compiled, inputs), evaluate(case.ours, inputs))


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(case, device, reentrant):
    inputs = case.inputs(20, 64, BF16, device)
    sources = leaves(inputs)
    outputs = checkpoint(
        lambda *values: case.ours(**dict(zip(inputs, values, strict=True))),
        *sources.values(),
        use_reentrant=reentrant,
    )
    torch.autograd.backward(outputs, [upstream_for(output, i) for i, output in enumerate(as_tuple(outputs))])
    expected = evaluate(case.ours, inputs)
    for name, source in sources.items():
        assert not source.requires_grad or torch.equal(source.grad, expected[f"gradient of {name}"]), name


def test_autocast(case, device):
    inputs = case.inputs(20, 64, torch.float32, device)

    def autocast(**inputs):
        with torch.autocast(device.type, BF16):
            return case.ours(**inputs)

    actual = evaluate(autocast, inputs)
    narrowed = {"output 0"} if case.op == "grouped_mm" else set()
    assert {name for name, result in actual.items() if result.dtype != torch.float32} == narrowed
    # Only matmuls are narrowed, as autocast would narrow them.
    expected = evaluate(case.ours, inputs, BF16 if case.multiplies else None)
    assert_identical({name: result.to(expected[name].dtype) for name, result in actual.items()}, expected)


def test_opcheck(case, device):
    """Checks each operator that a forward and backward pass calls, with the arguments that it got."""
    with Recorder() as recorder:
        evaluate(case.ours, case.inputs(20, 24, BF16, device))
    assert len(recorder.calls) >= 2
    operator, args = recorder.calls[0]
    schema = operator._schema.arguments
    for argument, value in zip(schema, args, strict=True):
        if is_float(value) and argument.name not in NOT_DIFFERENTIATED:
            value.requires_grad_()
    for operator, args in recorder.calls:
        if operator._schema.is_mutable:
            args[0].zero_()
        assert set(torch.library.opcheck(operator, tuple(args)).values()) == {"SUCCESS"}


def test_tracing_sees_the_operator(case, device):
    inputs = case.inputs(4, 8, torch.float32, device)
    graph = make_fx(lambda inputs: case.ours(**inputs))(inputs)
    fresh = case.inputs(4, 8, torch.float32, device)
    assert torch.equal(as_tuple(graph(fresh))[0], as_tuple(case.ours(**fresh))[0])


def test_the_pinned_backend_runs(case, device):
    evaluate(case.ours, case.inputs(4, 8, BF16, device))
    assert backend_that_ran(case.op) == ws.explain_backend(case.op, device).backend
    assert (ws.last_backend(case.op) == "cpu") == (device.type == "cpu")


# 8. Bad input


def test_a_wrong_dtype_is_named(case, device):
    inputs = case.inputs(4, 8, torch.float32, device)
    for name, x in inputs.items():
        with pytest.raises(TypeError, match=rf"{name} has dtype (torch\.)?float64, expected"):
            case.ours(**inputs | {name: x.double()})


def test_a_wrong_shape_is_named(case, device):
    inputs = case.inputs(4, 8, torch.float32, device)
    for name, x in list(inputs.items())[1:]:
        if name in ("expert_ids", "teacher_hidden"):  # They say how many slots or features there are.
            continue
        with pytest.raises(ValueError, match=rf"{name} has shape \[.*\], expected"):
            case.ours(**inputs | {name: torch.cat([x, x], dim=-1)})


def test_a_wrong_device_is_named(case, gpu):
    inputs = case.inputs(4, 8, torch.float32, gpu)
    for name, x in list(inputs.items())[1:]:
        with pytest.raises(ValueError, match=f"{name} is on cpu, expected cuda:0"):
            case.ours(**inputs | {name: x.cpu()})
