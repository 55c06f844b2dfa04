"""Choosing a backend, and asking which one ran."""

from typing import NamedTuple

import torch

from warpsmith._core.native import BackendError, native

BUILT_IN = "cpu", "cuda", "sm90"
#: The ops whose latest product did not go through the registry, with what ran it.
handed_over: dict[str, str] = {}


class BackendChoice(NamedTuple):
    backend: str
    reason: str


def _index(device: torch.device | str) -> int:
    device = torch.device(device)
    if device.type == "cpu":
        return -1
    if device.type != "cuda":
        raise ValueError(f"device is '{device}', expected a cpu or cuda device")
    return torch.cuda.current_device() if device.index is None else device.index


def built_with_cuda() -> bool:
    return bool(native.built_with_cuda())


def devices() -> list[torch.device]:
    """The CPU, then each GPU that this build can use."""
    return [torch.device("cpu"), *(torch.device("cuda", index) for index in range(native.gpu_count()))]


def why_no_gpu() -> str | None:
    """Why `devices()` has no GPU, such as a driver that is too old. None if it has one."""
    return str(native.why_no_gpu()) or None


def why_unusable(device: torch.device) -> str | None:
    """Why no backend runs on this GPU, or None if one does."""
    if reason := why_no_gpu():
        return reason
    return None if available_backends(device) else f"it is {describe_device(device)}, and sm_80 or later is needed"


def default_device() -> torch.device:
    """PyTorch's current GPU, or the CPU if it sees none. Raises `BackendError` if we cannot use that GPU."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    gpu = torch.device("cuda", torch.cuda.current_device())
    if reason := why_unusable(gpu):
        raise BackendError(f"{gpu} cannot be used: {reason}. To run on the CPU, ask for it, as with --device cpu")
    return gpu


def describe_device(device: torch.device | str) -> str:
    return str(native.describe_device(_index(device)))


def op_names() -> list[str]:
    """The names that backends are selected by."""
    return str(native.list_ops()).splitlines()


def available_backends(device: torch.device | str) -> list[str]:
    """The backends that can run on `device`, best rank first."""
    return str(native.list_backends(_index(device))).splitlines()


def set_backend(name: str | None) -> None:
    """Pins a backend for the process, or clears the pin. The call's argument and the environment outrank it."""
    native.set_backend(name or "")


def last_backend(op: str) -> str | None:
    """The backend that ran the latest call of `op` in this process, forward or backward.

    It is "torch" where `cuda` handed a product to one of PyTorch's kernels.
    """
    return handed_over.get(op) or str(native.last_backend(op)) or None


def explain_backend(op: str, device: torch.device | str) -> BackendChoice:
    """The backend that `op` would be offered to first on `device`, and why."""
    return BackendChoice(*str(native.explain_backend(op, _index(device))).splitlines())


def goes_to(op: str, device: torch.device, *names: str) -> bool:
    """Whether `op` would go to one of these backends, or else to a built-in one. A fusion asks before it does an
    op's work, so that the user's choice of backend stands.
    """
    try:
        return explain_backend(op, device).backend in (names or BUILT_IN)
    except (RuntimeError, ValueError):  # Selection would fail, or the device is one that fake tensors name.
        return False
