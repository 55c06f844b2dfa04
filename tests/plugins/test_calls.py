"""What a plug-in's functions get, for every op, and under autograd, compilation, streams and graphs."""

import functools
from collections.abc import Sequence

import pytest
import torch

import warpsmith as ws
from support import plugins
from support.plugins import calls, register, run_built_in
from warpsmith import backends, quant, reference
from warpsmith._core.native import native
from warpsmith.quant.format import from_key
from warpsmith.reference.activation import swiglu_inputs
from warpsmith.selftest.compare import assert_identical, assert_matches, evaluate
from warpsmith.selftest.oracles.cases import CASES
from warpsmith.selftest.oracles.quant import FORMATS

TYPES = {"Tensor": torch.Tensor, "QuantFormat": ws.QuantFormat, "None": type(None), "float": (float, int)}
TYPES |= {kind.__name__: kind for kind in (int, bool, str)} | {"list[Tensor]": list, "list[int]": Sequence}
TYPES["list[tuple]"] = Sequence


def relay(entry, **arguments):
    """Checks the arguments against the entry's list, and has a built-in backend do the work."""
    for name, kinds in entry.parameters.items():
        assert isinstance(arguments[name], tuple(TYPES[kind] for kind in kinds.split(" | "))), name
    run_built_in(entry.name, arguments)


def assert_all_goes_through_a_plugin(op, device, compute, monkeypatch):
    expected = compute()
    functions = {name: functools.partial(relay, entry) for name, entry in ws.plugins.entries().items()}
    for name in backends.op_names():
        ws.plugins.register("relay", name, functions, device=device.type)
    ws.set_backend("relay")
    monkeypatch.setenv("WARPSMITH_STRICT", "1")
    assert_identical(compute(), expected)
    assert ws.last_backend(op) == "relay"


@pytest.fixture(params=["cpu", "cuda"])
def place(request):
    """A device, with no backend pinned."""
    if request.param == "cuda" and backends.why_no_gpu() is not None:
        pytest.skip("no GPU")
    return torch.device(request.param)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_every_layer_op_is_pluggable(case, place, monkeypatch):
    inputs = case.inputs(20, 64, torch.bfloat16, place)
    assert_all_goes_through_a_plugin(case.op, place, lambda: evaluate(case.ours, inputs), monkeypatch)


OTHERS = {
    "quantize": lambda x: quant.quantize_both(x, "nvfp4")[1].codes,
    "dequantize": lambda x: ws.quantize(x, "mxfp8").dequantize(),
    "transpose": ws.transpose,
    "topk_gate": lambda x: ws.topk_gate(x.float(), 2),
    "scaled_mm": lambda x: ws.linear(x, x, precision="fp8"),
}


@pytest.mark.parametrize("op", OTHERS)
def test_casts_routing_and_scaled_products_are_pluggable(op, place, monkeypatch):
    x = torch.randn(128, 128, dtype=torch.bfloat16, device=place)
    assert_all_goes_through_a_plugin(op, place, lambda: {op: OTHERS[op](x)}, monkeypatch)


def test_every_entry_lists_each_argument_of_its_compiled_function_once():
    for line in str(native.list_entries()).splitlines():
        entry = ws.plugins.entries()[line.partition("(")[0]]
        assert str(entry) == line  # Two arguments of one name would have merged.
        assert all(kind in TYPES for kinds in entry.parameters.values() for kind in kinds.split(" | ")), line
        count = len(entry.parameters)
        with pytest.raises(TypeError, match=f"0 arguments came, expected ({count}|{count + 1})$"):
            getattr(native, entry.name)()


def test_a_format_arrives_as_it_was_given():
    for format in [
        *FORMATS.values(),
        ws.QuantFormat(amax_floor=0.5),
        quant.PRESETS["nvfp4"].columnwise(hadamard=True),
    ]:
        assert from_key(format.key).key == format.key
        assert from_key(format.key).replace(amax_floor=format.amax_floor) == format


def test_tensors_are_the_callers_memory_and_options_have_names():
    seen = {}
    register(forward=lambda **arguments: seen.update(arguments, autocast=torch.is_autocast_enabled("cpu")))
    gate = torch.randn(6, 5).T
    with torch.autocast("cpu"):
        y = ws.swiglu(gate, gate, down_multiplier=3, backend="mine")
    assert (seen["gate"].data_ptr(), seen["gate"].stride(), seen["y"].data_ptr()) == (
        gate.data_ptr(),
        (1, 5),
        y.data_ptr(),
    )
    assert (seen["gate_multiplier"], seen["down_multiplier"], seen["autocast"]) == (1, 3, False)


def test_bad_arguments_never_reach_a_plugin():
    register(forward=lambda **_: pytest.fail("reached"), rank=1)
    with pytest.raises(ValueError, match=r"up has shape \[2, 3\], expected \[2, 4\]"):
        ws.swiglu(torch.ones(2, 4), torch.ones(2, 3))


@pytest.mark.parametrize("directions", [("forward", "backward"), ("forward",), ("backward",)], ids="+".join)
def test_autograd_with_either_direction_or_both(directions, place, fallbacks):
    functions = {"forward": None} | {name: getattr(plugins, name) for name in directions}
    register(device=place.type, **functions)
    options = {"gate_multiplier": 1.5, "down_multiplier": 0.25}
    ours, oracle = (
        functools.partial(ws.swiglu, backend="mine", **options),
        functools.partial(reference.swiglu, **options),
    )
    assert_matches(ours, oracle, swiglu_inputs(5, 33, torch.float32, place), floor=1)
    assert calls() == {f"swiglu_{name}": 1 for name in directions}
    assert ["it has no function for swiglu_" in text for text in fallbacks()] == [True] * (2 - len(directions))


def test_a_compiled_graph_selects_when_it_runs(place):
    torch.compiler.reset()
    compiled = torch.compile(lambda gate, up: ws.swiglu(gate * 2, up), fullgraph=True, backend="aot_eager")
    inputs = swiglu_inputs(5, 33, torch.float32, place)
    evaluate(compiled, inputs)
    register(backward=plugins.backward, device=place.type, rank=1)
    assert_matches(compiled, lambda gate, up: reference.swiglu(gate * 2, up), inputs, floor=1)
    assert calls() == {"swiglu_forward": 1, "swiglu_backward": 1}


def test_the_inputs_device_and_its_stream_are_current(gpu):
    seen, last = [], torch.device("cuda", torch.cuda.device_count() - 1)
    register(
        forward=lambda **_: seen.append((torch.cuda.current_device(), torch.cuda.current_stream())), device="cuda"
    )
    x, stream = torch.ones(4, device=last), torch.cuda.Stream(last)
    with torch.cuda.stream(stream), torch.cuda.device(0):
        ws.swiglu(x, x, backend="mine")
    assert seen == [(last.index, stream)]
