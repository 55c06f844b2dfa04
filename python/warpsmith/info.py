"""Show the devices, the backends, and which backend each op would take and why."""

import argparse
import os
import platform
from collections.abc import Sequence
from importlib import metadata

import torch

import warpsmith
from warpsmith import backends, plugins
from warpsmith.ops import matmul_routes
from warpsmith.usage import UsageError


def versions() -> dict[str, str]:
    """Of everything that is installed and bears on a result."""
    found = {
        "warpsmith": warpsmith.__version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
    }
    for package in ("apache-tvm-ffi", "transformers", "triton", "liger-kernel"):
        for distribution in metadata.distributions(name=package):
            found.setdefault(package, distribution.version)
    return found


def add_plugin_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--plugin",
        action="append",
        default=[],
        metavar="FILE",
        help="first run this file or module, which registers plug-ins",
    )


def load_plugins(sources: Sequence[str]) -> None:
    for source in sources:
        try:
            plugins.load(source)
        except (ImportError, OSError) as error:
            raise UsageError(f"--plugin {source}: {error}") from None


def print_setup() -> None:
    """The versions, the build, the variables and the plug-ins."""
    print(", ".join(f"{name} {version}" for name, version in versions().items()))
    if reason := backends.why_no_gpu():
        print(f"No GPU can be used: {reason}.")
    for name in sorted(name for name in os.environ if name.startswith("WARPSMITH_")):
        print(f"{name}={os.environ[name]}")
    for plugin in plugins.registered():
        print(
            f"plug-in {plugin.name}: {plugin.op} on {plugin.device}, rank {plugin.rank} ({', '.join(plugin.calls)})"
        )


def backend_names(device: torch.device) -> str:
    return ", ".join(backends.available_backends(device)) or "none"


def route_faults(device: torch.device) -> dict[str, str | None]:
    """Tries each product that PyTorch has on this GPU."""
    card = matmul_routes.capability(device) if device.type == "cuda" and torch.cuda.is_available() else 0
    routes = [route for route, cards in matmul_routes.CARDS.items() if card in cards]
    return {str(route): matmul_routes.fault(route, device) for route in routes}


def print_routes(device: torch.device) -> None:
    if faults := route_faults(device):
        print("  PyTorch's products, which `cuda` calls if they pass their check:")
    for route, fault in faults.items():
        print(f"    {route:<30}  {'ok' if fault is None else f'FAILED: {fault}'}")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_plugin_argument(parser)
    parser.add_argument(
        "--entries", action="store_true", help="list the arguments that plug-ins get, and nothing else"
    )


def _choice(op: str, device: torch.device) -> str:
    try:
        backend, reason = backends.explain_backend(op, device)
    except warpsmith.BackendError as error:
        backend, reason = "none", str(error)
    return f"{backend:<5} {reason}"


def run(arguments: argparse.Namespace) -> None:
    if arguments.entries:
        print(*plugins.entries().values(), sep="\n")
        return
    load_plugins(arguments.plugin)
    print_setup()
    width = max(map(len, backends.op_names()))
    try:
        for device in backends.devices():
            print(f"\n{device}: {backends.describe_device(device)}\n  backends: {backend_names(device)}")
            for op in backends.op_names():
                print(f"  {op:<{width}}  {_choice(op, device)}")
            print_routes(device)
    except ValueError as error:  # A mistyped variable.
        raise UsageError(str(error)) from None
