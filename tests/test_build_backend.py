"""When a build asks for NVIDIA's compiler wheels."""

import runpy
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    ("programs", "asks"),
    [
        ({"nvidia-smi": ""}, True),
        ({"nvidia-smi": "", "nvcc": "release 12.8, V12.8.93"}, True),
        ({"nvidia-smi": "", "nvcc": "release 13.0, V13.0.88"}, False),
        ({}, False),
    ],
)
def test_only_a_gpu_machine_with_no_recent_nvcc_gets_the_wheels(programs, asks, tmp_path, monkeypatch):
    pytest.importorskip("scikit_build_core")
    for name, banner in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\necho {banner}")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.delenv("CUDACXX", raising=False)
    backend = runpy.run_path(str(Path(__file__).parents[1] / "cmake/backend.py"))
    assert backend["compiler_requirements"]() == [backend["COMPILER"]] * asks
