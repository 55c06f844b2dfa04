import torch
from torch.utils._python_dispatch import TorchDispatchMode

_MATMULS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default, torch.ops.aten.bmm.default)


class HostMatmuls(TorchDispatchMode):
    """Keeps cuBLAS out of a test."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func in _MATMULS:
            return func(*(x.cpu() for x in args), **(kwargs or {})).to(args[0].device)
        return func(*args, **(kwargs or {}))
