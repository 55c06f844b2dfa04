"""Plug-ins in the one selection policy: precedence, declines, failures, and their coming and going."""

import gc
import sys
import threading
import warnings
import weakref

import pytest
import torch
import triton.runtime.errors
import tvm_ffi

import warpsmith as ws
from support import plugins
from support.plugins import calls, declines, register
from warpsmith.cli import main

X = torch.linspace(-2, 2, 12).view(3, 4)
EXPECTED = torch.nn.functional.silu(X) * X


def ran(x=X, **options):
    """The backend that takes a call, which must be right."""
    torch.testing.assert_close(ws.swiglu(x, x, **options), torch.nn.functional.silu(x) * x)
    return ws.last_backend("swiglu")


def test_each_step_of_the_precedence_outranks_those_below(monkeypatch):
    names = ["pinned", "global", "for_op", "argument"]
    for name in names:
        register(name)
    assert ran() == "cpu"
    register("ranked", rank=99)
    assert ran() == "ranked"
    register("earlier_name", rank=99)
    assert ran() == "earlier_name"
    ws.set_backend("pinned")
    assert ran() == "pinned"
    monkeypatch.setenv("WARPSMITH_BACKEND", "global")
    assert ran() == "global"
    monkeypatch.setenv("WARPSMITH_BACKEND_SWIGLU", "for_op")
    assert ran() == "for_op"
    assert ws.explain_backend("swiglu", "cpu") == ("for_op", "asked for by WARPSMITH_BACKEND_SWIGLU")
    assert (ran(backend="argument"), ran(backend="cpu")) == ("argument", "cpu")
    assert [plugin.calls["swiglu_forward"] for plugin in ws.plugins.registered()] == [1] * 6
    assert ws.available_backends("cpu") == ["earlier_name", "ranked", "cpu", *sorted(names)]


def test_a_pin_leaves_other_ops_to_the_built_in_backends(fallbacks):
    register()
    ws.set_backend("mine")
    ws.rms_norm(X.clone().requires_grad_()).sum().backward()
    assert fallbacks() == [
        "rms_norm: set_backend asks for backend 'mine', but it does not implement this op; using 'cpu'"
    ]
    with pytest.raises(ws.BackendError, match="does not implement this op"):
        ws.rms_norm(X, backend="mine")


@pytest.mark.parametrize(
    ("capability", "reason"),
    [
        ({"device": "cuda"}, "needs GPU tensors"),
        ({"requires": ["torch", "no_such.module"]}, "needs the module no_such.module"),
    ],
)
def test_a_capability_that_does_not_hold(capability, reason):
    register(rank=1, **capability)
    assert (ran(), ws.available_backends("cpu")) == ("cpu", ["cpu"])
    with pytest.raises(ws.BackendError, match=reason):
        ran(backend="mine")


def test_a_range_of_cards_is_held_against_the_inputs(gpu):
    major, minor = torch.cuda.get_device_capability(gpu)
    card = 10 * major + minor
    for name, (lowest, highest) in {"old": (0, card - 1), "this": (card, card), "new": (card + 1, None)}.items():
        register(name, device="cuda", min_sm=lowest, max_sm=highest)
    assert ran(X.to(gpu), backend="this") == "this"
    for name in ("old", "new"):
        with pytest.raises(ws.BackendError, match=f"is sm_{card}"):
            ran(X.to(gpu), backend=name)


def test_a_decline_is_quiet_unless_the_plugin_was_requested(fallbacks, monkeypatch):
    register(forward=declines, rank=1)
    assert (ran(), fallbacks()) == ("cpu", [])
    assert ran(backend="mine") == ran(backend="mine") == "cpu"
    assert fallbacks() == ["swiglu: the call asks for backend 'mine', but not today; using 'cpu'"]
    register("other", declines)
    with warnings.catch_warnings(action="error"), pytest.raises(ws.FallbackWarning, match="not today"):
        ran(backend="other")
    ws.plugins.unregister("other")
    monkeypatch.setenv("WARPSMITH_STRICT", "1")
    assert ran() == "cpu"
    with pytest.raises(ws.BackendError, match="not today, and WARPSMITH_STRICT"):
        ran(backend="mine")
    assert calls() == {"swiglu_forward": 0}


def test_a_module_is_imported_by_the_first_call_that_needs_it(tmp_path, monkeypatch):
    (tmp_path / "lazy_kernels.py").write_text("from support.plugins import forward")
    monkeypatch.syspath_prepend(tmp_path)
    register(forward="lazy_kernels:forward", requires=["lazy_kernels"])
    assert (ran(), "lazy_kernels" in sys.modules) == ("cpu", False)
    assert ran(backend="mine") == "mine"
    del sys.modules["lazy_kernels"]


def raising(error):
    def function(**_):
        raise error

    return function


FAILURES = {
    "No module named 'no_such_kernels'": "no_such_kernels:forward",
    "has no attribute 'sideways'": "support.plugins:sideways",
    "ImportError: no DSL": raising(ImportError("no DSL")),
    "compile: no ptxas": raising(ws.plugins.CompileError("no ptxas")),
    "out of resource: shared memory": raising(triton.runtime.errors.OutOfResources(2, 1, "shared memory")),
    "no global function 'nowhere'": ws.plugins.Compiled("nowhere"),
}


@pytest.mark.parametrize("backend", [None, "mine"], ids=["by rank", "requested"])
@pytest.mark.parametrize("reason", FAILURES)
def test_a_failed_import_or_compile_warns_once_or_raises_when_strict(reason, backend, fallbacks, monkeypatch):
    register(forward=FAILURES[reason], rank=1)
    assert {ran(x, backend=backend) for x in (X, X, X.flatten())} == {"cpu"}
    (warning,) = fallbacks()
    assert reason in warning
    monkeypatch.setenv("WARPSMITH_STRICT", "1")
    for x in (X, X[None]):  # A configuration that has failed, and a new one.
        with pytest.raises(ws.BackendError, match=f"(?s){reason}.*WARPSMITH_STRICT"):
            ran(x, backend=backend)


@pytest.mark.parametrize(
    "error", [KeyError("a bug"), torch.OutOfMemoryError("full"), KeyboardInterrupt()], ids=repr
)
def test_any_other_error_reaches_the_caller_as_it_is_and_is_not_remembered(error):
    errors = [error]

    def forward(**arguments):
        if errors:
            raise errors.pop()
        plugins.forward(**arguments)

    register(forward=forward, rank=1)
    with pytest.raises(type(error)) as caught:
        ran()
    assert caught.value is error
    assert ran() == "mine"


def test_a_result_that_is_returned_and_not_written_is_refused():
    register(forward=lambda **_: EXPECTED)
    with pytest.raises(TypeError, match="returned a Tensor, expected None, since it writes to its outputs"):
        ran(backend="mine")


def test_unregistering_drops_the_name_the_pin_and_the_function():
    def forward(**arguments):
        plugins.forward(**arguments)

    register(forward=forward)
    ws.plugins.register("mine", "rope", {"rope": declines}, device="cpu")
    ws.set_backend("mine")
    assert ran() == "mine"
    ws.plugins.unregister("mine", "swiglu")
    watched = weakref.ref(forward)
    del forward
    gc.collect()
    assert (watched(), ws.last_backend("swiglu"), ws.explain_backend("rope", "cpu").backend) == (
        None,
        "mine",
        "mine",
    )
    ws.plugins.unregister("mine")
    assert (ran(), ws.plugins.registered(), ws.available_backends("cpu")) == ("cpu", [], ["cpu"])
    with pytest.raises(ws.BackendError, match="asks for backend 'mine'"):
        ran(backend="mine")
    with pytest.raises(ValueError, match="no plug-in called 'mine' is registered"):
        ws.plugins.unregister("mine")


def test_a_plugin_may_come_and_go_while_another_thread_calls():
    def come_and_go():
        for _ in range(100):
            register(forward=ws.plugins.Compiled("tests.declines"), rank=1)
            ws.plugins.unregister("mine")

    tvm_ffi.register_global_func("tests.declines", lambda *_: "no", override=True)
    thread = threading.Thread(target=come_and_go)
    thread.start()
    while thread.is_alive():
        assert ran() == "cpu"
    assert ws.plugins.registered() == []


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"name": "cuda"}, ValueError, "name is 'cuda', expected one that no built-in backend has"),
        ({"name": "two words"}, ValueError, "name is 'two words', expected letters"),
        ({"name": "mine"}, ValueError, "registered for swiglu already"),
        ({"name": None}, TypeError, "name is of type NoneType, expected a string"),
        ({"op": "swish"}, ValueError, "op is 'swish', expected one of: .*swiglu"),
        ({"functions": {}}, ValueError, "functions is empty"),
        ({"functions": declines}, TypeError, "functions is of type function, expected a mapping"),
        ({"functions": {"forward": declines}}, ValueError, "has 'forward', expected one of: .*swiglu_forward"),
        ({"functions": {"swiglu_forward": 3}}, TypeError, "is 3, expected a function"),
        ({"functions": {"swiglu_forward": lambda gate, up, y: None}}, TypeError, "'gate_multiplier', expected the"),
        ({"device": "tpu"}, ValueError, "device is 'tpu', expected 'cpu' or 'cuda'"),
        ({"min_sm": 100, "max_sm": 90}, ValueError, "sm_100 to sm_90, expected a range"),
        ({"min_sm": (9, 0)}, TypeError, "min_sm is of type tuple, expected an int"),
        ({"requires": "triton"}, TypeError, "requires is of type str, expected a list"),
    ],
)
def test_a_bad_registration_is_named_and_changes_nothing(changes, error, message):
    register()
    before = ws.plugins.registered(), set(tvm_ffi.registry.list_global_func_names())
    with pytest.raises(error, match=message):
        ws.plugins.register(**{"name": "new", "op": "swiglu", "functions": {"swiglu_forward": declines}} | changes)
    assert (ws.plugins.registered(), set(tvm_ffi.registry.list_global_func_names())) == before
    assert ran(backend="mine") == "mine"


def test_info_shows_plugins_and_entries(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "mine.py").write_text("from support.plugins import register\nregister(rank=7)")
    assert main(["info", "--plugin", str(tmp_path / "mine.py")]) == main(["info", "--entries"]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "plug-in mine: swiglu on cpu, rank 7 (swiglu_forward)" in lines
    assert "swiglu mine rank 7, the best of its backends that run on this device" in lines
    assert "transpose(x: Tensor, y: Tensor)" in lines
    assert main(["info", "--plugin", str(tmp_path / "absent.py")]) != 0
    assert "absent.py" in capsys.readouterr().err
