"""RMSNorm on CuPy's arrays and a stream of its own, with no PyTorch. With --numpy it runs on the CPU.

The compiled library takes any array that has DLPack. Its functions allocate nothing, so outputs are arguments.
"""

import argparse
import importlib.util
from pathlib import Path
from types import ModuleType

import tvm_ffi

EPS = 1e-6


def load_library() -> tvm_ffi.Module:
    """Finds the package without importing it, which would import PyTorch."""
    folders = importlib.util.find_spec("warpsmith").submodule_search_locations
    return tvm_ffi.load_module(next(path for folder in folders for path in Path(folder).glob("lib/*_ffi.so")))


def largest_error(library: tvm_ffi.Module, xp: ModuleType) -> float:
    random = xp.random.default_rng(0)
    x = random.standard_normal((37, 1031), dtype=xp.float32)
    weight = random.standard_normal(1031, dtype=xp.float32)
    y = xp.full_like(x, xp.nan)

    # x, residual, weight, y, sum, eps, offset, casting, backend
    library.rms_norm_forward(x, None, weight, y, None, EPS, 0.0, "gemma", "")

    exact = x.astype(xp.float64)
    expected = exact / xp.sqrt((exact**2).mean(axis=1, keepdims=True) + EPS) * weight
    return float(xp.abs(y - expected).max())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--numpy", action="store_true", help="use NumPy's arrays in place of CuPy's")
    on_cpu, library = parser.parse_args().numpy, load_library()
    if on_cpu:
        import numpy

        error = largest_error(library, numpy)
    else:
        import cupy

        # CuPy and the library each keep a current stream.
        stream = cupy.cuda.Stream(non_blocking=True)
        with stream, tvm_ffi.use_raw_stream(tvm_ffi.device("cuda", cupy.cuda.Device().id), stream.ptr):
            error = largest_error(library, cupy)
    print(f"rms_norm on {library.last_backend('rms_norm')}: largest error {error:.1e}")
    if not error < 1e-5:
        raise SystemExit("expected less than 1e-05")


if __name__ == "__main__":
    main()
