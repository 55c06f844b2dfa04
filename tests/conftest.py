import contextlib
import gc
import os
import warnings

import pytest
import torch
from hypothesis import HealthCheck, settings

import warpsmith as ws
from support.host_matmuls import host_matmuls
from support.plugin_trial import PluginTrial
from warpsmith import backends
from warpsmith.selftest.fences import Fences

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
pytest.register_assert_rewrite("warpsmith.selftest.compare")

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # A pool would import PyTorch again.

# Inductor would compile a program, and start a Python, to try each instruction set that the CPU lists.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")
# The collector would walk all of PyTorch and transformers over and over.
gc.set_threshold(50_000)


def pytest_addoption(parser):
    parser.addoption("--host-matmuls", action="store_true", help="run PyTorch's matmuls on the CPU, for sanitizers")
    parser.addoption("--torch-products", action="store_true", help="let `cuda` hand products to PyTorch's kernels")
    parser.addoption("--plugin", metavar="FILE", help="test the backend that this file or module registers")


def pytest_configure(config):
    if source := config.getoption("--plugin"):
        config.pluginmanager.register(PluginTrial(source), "plugin_trial")


def pytest_collection_modifyitems(items):
    """Two tests in three need a GPU, and a mark skips them before their fixtures are made."""
    if backends.built_with_cuda() and torch.cuda.is_available():
        return
    skip = pytest.mark.skip("no GPU" if backends.built_with_cuda() else "this build has the cpu backend alone")
    for item in items:
        given = item.callspec.params if hasattr(item, "callspec") else {}
        if given.get("device") in ("cuda", "sm90") or "gpu" in given:
            item.add_marker(skip)


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture(autouse=True)
def _host_matmuls(request):
    with host_matmuls() if request.config.getoption("--host-matmuls") else contextlib.nullcontext():
        yield


@pytest.fixture(autouse=True)
def _isolated(monkeypatch):
    """No test sees the caller's settings, or leaves a pin behind."""
    for name in list(os.environ):
        if name.startswith("WARPSMITH_") and name != "WARPSMITH_VECTORS":
            monkeypatch.delenv(name)
    torch.manual_seed(0)
    yield
    ws.set_backend(None)


def _use_backend(request):
    name, trial = request.param, request.config.pluginmanager.get_plugin("plugin_trial")
    device, name = torch.device("cpu" if name == "cpu" else "cuda"), trial.name if trial else name
    if name not in ws.available_backends(device):
        pytest.skip(f"{name} does not run on this {'CPU' if device.type == 'cpu' else 'GPU'}")
    ws.set_backend(name)
    if name == "cuda" and not request.config.getoption("--torch-products"):
        for op in ("GROUPED_MM", "SCALED_MM"):
            request.getfixturevalue("monkeypatch").setenv(f"WARPSMITH_BACKEND_{op}", name)
    with warnings.catch_warnings():
        if trial:
            trial.filter_warnings()
        else:
            warnings.simplefilter("ignore", ws.FallbackWarning)  # For ops that sm90 leaves to cuda.
        yield device
    if device.type == "cuda" and torch.cuda.memory_reserved() > 1 << 30:  # The workers share the card.
        torch.cuda.empty_cache()


@pytest.fixture(params=["cpu", "cuda", "sm90"])
def device(request, _isolated):
    """Runs the test once on each backend."""
    yield from _use_backend(request)


@pytest.fixture(params=["cuda", "sm90"])
def gpu(request, _isolated):
    """Runs the test once on each GPU backend."""
    yield from _use_backend(request)


@pytest.fixture(params=[torch.float32, torch.bfloat16, torch.float16], ids=["fp32", "bf16", "fp16"])
def dtype(request):
    return request.param


@pytest.fixture
def fenced():
    """Every tensor that the ops allocate starts as NaN, between guard bytes that are checked afterwards."""
    fences = Fences()
    with fences.installed():
        yield fences
    fences.check()


@pytest.fixture
def big(gpu):
    """Makes random bf16 tensors for the tests marked `huge`."""
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 40 << 30:
        pytest.skip("less than 40 GiB of GPU memory is free")
    yield lambda *shape: torch.randn(shape, dtype=torch.bfloat16, device=gpu)
    torch.cuda.empty_cache()
