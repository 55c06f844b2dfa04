"""Loads the compiled library. Its functions are the ones that `src/ffi` exports."""

import os
import sys
import warnings
from pathlib import Path
from unittest import mock

import torch  # First, so that the library shares PyTorch's OpenMP threads.

# TVM FFI asks whether there is a GPU. Asked of the driver, that would keep every forked process from using one.
with mock.patch.dict(os.environ, PYTORCH_NVML_BASED_CUDA_CHECK="1"):
    import tvm_ffi


class BackendError(RuntimeError):
    """No backend, or not the requested one, can take a call."""


class FallbackWarning(UserWarning):
    """A requested backend passed a call on to another."""


def _find() -> Path:
    # An editable install has the sources in one folder of the package's path and the library in another.
    folders = [Path(folder) / "lib" for folder in sys.modules["warpsmith"].__path__]
    for folder in folders:
        if (path := folder / "libwarpsmith_ffi.so").exists():
            return path
    raise ImportError(
        f"warpsmith's compiled library is not in {' or '.join(map(str, folders))}: "
        "run `make build` or `pip install .` in the checkout"
    )


tvm_ffi.register_error("WarpsmithBackendError", BackendError)
tvm_ffi.register_error("WarpsmithOutOfMemoryError", torch.OutOfMemoryError)
tvm_ffi.register_error("WarpsmithFallbackWarning", FallbackWarning)  # For when warnings are errors.
LIBRARY = _find()
native = tvm_ffi.load_module(str(LIBRARY))
native.on_warning(lambda message: warnings.warn(str(message), FallbackWarning, stacklevel=2))
if not native.built_with_cuda() and torch.cuda.device_count():
    warnings.warn(f"warpsmith cannot use this machine's GPU: {native.why_no_gpu()}", FallbackWarning, stacklevel=2)
