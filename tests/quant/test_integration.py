"""The casts under PyTorch's machinery."""

import pytest
import torch
from torch.utils import _pytree
from torch.utils.checkpoint import checkpoint

import warpsmith as ws
from support.recorder import Recorder
from warpsmith import quant
from warpsmith.selftest.oracles.quant import FORMATS, PAIRS, assert_same, preset, sample

WIDTH = 64


def inputs_of(rows, device):
    return {
        "x": sample(rows, 2 * WIDTH, device=device),
        "weight": ws.quantize(sample(40, WIDTH, device=device), FORMATS["mxfp8-swizzled"]),
        "rows": torch.randperm(rows, device=device).int(),
        "weights": torch.rand(rows, 2, device=device),
        "state": torch.randint(2**62, (2,), device=device),
    }


def pipeline(x, weight, rows, weights, state):
    """Goes through every op, with formats that are named, passed in and made on the way."""
    kept, counts = ws.quantize(x, "fp8"), torch.zeros(3, dtype=torch.int64, device=x.device)
    step = quant.Swiglu(1.0, slots=rows, weights=weights)
    gradients = quant.swiglu_backward(kept, x[:, :WIDTH], "mxfp8", limit=1.0, slots=rows, weights=weights)
    formats = PAIRS["nvfp4-hadamard"]
    amax = quant.compute_amax_both(x, *formats)
    rowwise, columnwise = quant.quantize_both(x, *formats, amax=amax, random_state=state)
    column_major = ws.QuantFormat.preset("fp8", layout="column")
    return (
        quant.quantize_both(x, "mxfp8", swiglu=step),
        ws.quantize(x, "e5m6", swiglu=quant.Swiglu(1.0, clamp_counts=counts)),
        counts,
        gradients,
        quant.swiglu_backward(kept, x[:, WIDTH:], "nvfp4").quantized_grad_x,
        rowwise.dequantize(torch.bfloat16),
        columnwise.dequantize(keep_hadamard=True),
        ws.quantize(columnwise, "mxfp4"),
        ws.quantize(kept, kept.format.columnwise(), gather=rows),
        ws.quantize(x, column_major, scales=quant.compute_scales(2 * x, column_major)),
        ws.QuantizedTensor.from_parts(kept.data, kept.scales * 2, "fp8").dequantize(),
        ws.quantize(weight, FORMATS["fp8-packed"]).scales,
        quant.round_stochastically(weights[:, 0], rows.to(torch.uint8)),
        quant.philox(torch.cat([state, state[:1]])[None], 2),
    )


def assert_same_leaves(actual, expected):
    (ours, our_tree), (theirs, their_tree) = map(_pytree.tree_flatten, (actual, expected))
    assert our_tree == their_tree
    for index, (leaf, wanted) in enumerate(zip(ours, theirs, strict=True)):
        assert_same(leaf, wanted, f"leaf {index}")


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.compiles)])
def test_fullgraph_with_a_changing_number_of_rows(device, compiler):
    torch.compiler.reset()
    compiled = torch.compile(pipeline, fullgraph=True, backend=compiler, dynamic=compiler == "aot_eager")
    for rows in (32, 144) if compiler == "aot_eager" else (32,):
        inputs = inputs_of(rows, device)
        assert_same_leaves(compiled(**inputs), pipeline(**inputs))


def test_one_compiled_function_takes_many_formats_and_shapes(device):
    torch.compiler.reset()
    compiled = torch.compile(lambda x, format: quant.quantize_both(x, format), fullgraph=True, backend="aot_eager")
    for rows, format in ((5, "fp8"), (9, preset("mxfp8")), (11, preset("nvfp4")), (200, preset("e5m6"))):
        x = sample(rows, 40, device=device)
        assert_same_leaves(compiled(x, format), quant.quantize_both(x, format))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert compiled(sample(333, 40, device=device), preset("e5m6"))[1].shape == (333, 40)


def test_a_compiled_cast_draws_fresh_randomness_and_writes_to_out(device):
    torch.compiler.reset()
    x, format = sample(8, 64, device=device), FORMATS["nvfp4-stochastic"]
    out = ws.QuantizedTensor.empty(x.shape, format, device=device)
    cast = torch.compile(
        lambda skip: ws.quantize(x, format, out=out, skip=skip), fullgraph=True, backend="aot_eager"
    )
    run, skipped, again = (cast(torch.full((1,), flag, device=device)).codes.clone() for flag in (0.0, 1.0, 0.0))
    assert_same(skipped, run)
    assert (again != run).any()


def test_export_takes_and_returns_quantized_tensors():
    class Recast(torch.nn.Module):
        def forward(self, q):
            return ws.quantize(q, "mxfp8")

    first, second = (ws.quantize(sample(5, 40), "nvfp4") for _ in range(2))
    assert_same_leaves(torch.export.export(Recast(), (first,)).module()(second), Recast()(second))


def test_a_cuda_graph_replays_on_new_values(gpu):
    static, graph = inputs_of(400, gpu), torch.cuda.CUDAGraph()
    pipeline(**static)
    with torch.cuda.graph(graph):
        results = pipeline(**static)
    for _ in range(2):
        _pytree.tree_map(torch.Tensor.copy_, static, inputs_of(400, gpu))
        graph.replay()
        assert_same_leaves(results, pipeline(**static))


@pytest.mark.parametrize("name", ["mxfp8", "nvfp4-hadamard", "nvfp4-per-row"])
def test_a_cuda_graph_switches_on_the_skip_flag(gpu, name):
    x, skip, state = sample(144, 200, device=gpu), torch.zeros(1, device=gpu), torch.tensor([1, 2], device=gpu)
    out, graph = quant.quantize_both(x, *PAIRS[name], random_state=state), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        quant.quantize_both(x, *PAIRS[name], random_state=state, out=out, skip=skip)
    for flag in (0, 1, 0, 1):
        x.copy_(sample(144, 200))
        skip.fill_(flag)
        graph.replay()
        if not flag:
            expected = quant.quantize_both(x, *PAIRS[name], random_state=state)
        assert_same_leaves(out, expected)


def test_inputs_that_require_grad_autocast_and_inference_mode_change_nothing(device):
    inputs = inputs_of(16, device)
    expected = pipeline(**inputs)
    with torch.inference_mode():
        assert_same_leaves(pipeline(**inputs), expected)
    inputs["x"].requires_grad_(), inputs["weights"].requires_grad_()
    with torch.autocast(device.type, torch.float16):
        results = pipeline(**inputs)
    assert_same_leaves(results, expected)
    assert not any(leaf.requires_grad for leaf in _pytree.tree_leaves(results))


@pytest.mark.parametrize("wrap", ["eager", "checkpoint", "compile"])
def test_a_straight_through_estimator_trains(device, wrap):
    def loss(x):
        return (x + (ws.quantize(x, FORMATS["nvfp4-stochastic"]).dequantize() - x).detach()).square().sum() / 2

    torch.compiler.reset()
    wrapped = {
        "eager": loss,
        "checkpoint": lambda x: checkpoint(loss, x, use_reentrant=False),
        "compile": torch.compile(loss, fullgraph=True, backend="aot_eager"),
    }[wrap]
    x = torch.randn(8, 64, device=device, requires_grad=True)
    torch.manual_seed(1)
    wrapped(x).backward()
    torch.manual_seed(1)
    torch.testing.assert_close(x.grad, ws.quantize(x, FORMATS["nvfp4-stochastic"]).dequantize())


def test_writing_to_out_is_seen_by_autograd():
    out, weight = ws.quantize(torch.ones(2, 8), "fp8"), torch.ones(2, requires_grad=True)
    loss = (weight * out.scale_buffer).sum()
    ws.quantize(torch.zeros(2, 8), "fp8", out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_opcheck(device):
    inputs = inputs_of(16, device)
    with Recorder() as recorder:
        pipeline(**inputs)
    calls = dict(recorder.calls)
    assert len(calls) == 6
    for op, arguments in calls.items():
        assert set(torch.library.opcheck(op, tuple(arguments)).values()) == {"SUCCESS"}


def test_the_backend_can_be_chosen_and_asked_for(device):
    x = sample(4, 64, device=device)
    q, state = ws.quantize(x, "fp8"), torch.zeros(1, 3, dtype=torch.int64, device=device)
    calls = {
        "quantize": lambda backend: ws.quantize(x, "fp8", backend=backend),
        "dequantize": lambda backend: q.dequantize(backend=backend),
        "swiglu_backward_quantize": lambda backend: quant.swiglu_backward(q, x[:, :32], backend=backend),
        "quant_random": lambda backend: quant.philox(state, backend=backend),
    }
    for op, call in calls.items():
        call(device.type)
        assert ws.last_backend(op) == device.type
        with pytest.raises(ws.BackendError, match="the call asks for backend 'tpu'"):
            call("tpu")
