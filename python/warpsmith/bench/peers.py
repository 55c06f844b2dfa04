"""The libraries that the benchmark races against, and whether each can run here."""

import importlib
import importlib.util
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from importlib import metadata
from typing import Any

import torch


@dataclass(frozen=True)
class _Library:
    title: str
    module: str
    distribution: str
    dtypes: tuple[torch.dtype, ...] = (torch.bfloat16, torch.float16, torch.float32)
    needs_hopper: bool = False
    #: Whether its kernels take the small shapes.
    any_size: bool = True

    def obstacle(self, dtype: torch.dtype, device: torch.device, small: bool) -> str | None:
        if device.type != "cuda":
            return "it needs a GPU"
        if importlib.util.find_spec(self.module) is None:
            return "it is not installed"
        if self.needs_hopper and torch.cuda.get_device_capability(device)[0] != 9:
            return "its kernels here are for Hopper"
        if dtype not in self.dtypes:
            return f"it has no kernel for {dtype}"
        if small and not self.any_size:
            return "it does not take the small shapes"
        try:
            importlib.import_module(self.module)
        except Exception as error:  # A peer that does not match its own dependencies can raise anything.
            return f"it does not import ({error})"
        return None


_LIBRARIES = {
    "liger": _Library("Liger", "liger_kernel", "liger-kernel"),
    "quack": _Library("QuACK", "quack", "quack-kernels", needs_hopper=True, any_size=False),
    "deepgemm": _Library("DeepGEMM", "deep_gemm", "deep-gemm", (torch.bfloat16,), needs_hopper=True),
    "sonicmoe": _Library(
        "SonicMoE", "sonicmoe", "sonicmoe", (torch.bfloat16, torch.float16), needs_hopper=True, any_size=False
    ),
    "fa4": _Library(
        "FlashAttention 4", "flash_attn", "flash-attn-4", (torch.bfloat16, torch.float16), needs_hopper=True
    ),
    "torchao": _Library("torchao", "torchao", "torchao", (torch.bfloat16,), any_size=False),
    "tilekernels": _Library(
        "TileKernels", "tile_kernels", "tile_kernels", (torch.bfloat16,), needs_hopper=True, any_size=False
    ),
}
PEERS = ("eager", "compile", *_LIBRARIES)


def usable_peers(wanted: Iterable[str], dtype: torch.dtype, device: torch.device, small: bool) -> list[str]:
    """Those of `wanted` that can run. It prints why the others cannot."""
    usable = []
    for peer in dict.fromkeys(wanted):
        if peer in _LIBRARIES and (obstacle := _LIBRARIES[peer].obstacle(dtype, device, small)):
            print(f"{_LIBRARIES[peer].title} is left out: {obstacle}.")
        else:
            usable.append(peer)
    return usable


def peer_versions(peers: Iterable[str]) -> dict[str, str]:
    names = [_LIBRARIES[peer].distribution for peer in peers if peer in _LIBRARIES]
    return {name: next((found.version for found in metadata.distributions(name=name)), "unknown") for name in names}


def torch_peers(eager: Callable[..., Any], peers: Sequence[str]) -> dict[str, Callable[..., Any]]:
    """A PyTorch expression as it is and under torch.compile, as far as `peers` asks for them."""
    functions = {"eager": eager} if "eager" in peers else {}
    if "compile" in peers:
        torch.compiler.reset()
        functions["compile"] = torch.compile(eager, dynamic=False)
    return functions
