"""Keeps cuBLAS out of a test."""

import contextlib
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_MATMULS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default, torch.ops.aten.bmm.default)


class _HostMatmuls(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func in _MATMULS:
            return func(*(x.cpu() for x in args), **(kwargs or {})).to(args[0].device)
        return func(*args, **(kwargs or {}))


def _addmm(addend, a, b, *, beta=1, out_dtype=None, out=None):
    wide = torch.promote_types(a.dtype, torch.float32)
    total = a.cpu().to(wide) @ b.cpu().to(wide)
    if beta:
        total += beta * addend.cpu().to(wide)
    return total.to(a.device, out_dtype or a.dtype) if out is None else out.copy_(total)


@contextlib.contextmanager
def host_matmuls():
    """The mode does not see the calls inside our own operators, so the functions that those use are replaced."""

    def mm(a, b, out_dtype=None, out=None):
        return _addmm(None, a, b, beta=0, out_dtype=out_dtype, out=out)

    def matmul(a, b):
        return torch.matmul(a.cpu(), b.cpu()).to(a.device)

    functions = mock.patch.multiple(torch, mm=mm, addmm=_addmm)
    with _HostMatmuls(), functions, mock.patch.object(torch.Tensor, "__matmul__", matmul):
        yield
