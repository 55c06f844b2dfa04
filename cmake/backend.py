"""The build backend: scikit-build-core's, which also asks for NVIDIA's compiler where a GPU machine lacks it.

As a script it prints those requirements, for a build with no isolation.
"""

import os
import re
import shutil
import subprocess
from typing import Any

from scikit_build_core import build
from scikit_build_core.build import *  # noqa: F403

# The release that PyTorch 2.11 pins, so that one environment can hold both.
COMPILER = "cuda-toolkit[nvcc,nvvm,crt,cudart,cccl]==13.0.2"


def _is_recent(nvcc: str | None) -> bool:
    banner = subprocess.run([nvcc, "--version"], capture_output=True, text=True).stdout if nvcc else ""
    release = re.search(r"release (\d+)", banner)
    return release is not None and int(release[1]) >= 13


def compiler_requirements() -> list[str]:
    """cuda.cmake looks in the same places, and then in these wheels."""
    candidates = os.environ.get("CUDACXX", ""), f"{os.environ.get('CUDA_HOME', '')}/bin/nvcc", "nvcc"
    has_compiler = any(_is_recent(shutil.which(candidate)) for candidate in candidates)
    return [COMPILER] if shutil.which("nvidia-smi") and not has_compiler else []


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:
    return build.get_requires_for_build_wheel(config_settings) + compiler_requirements()


def get_requires_for_build_editable(config_settings: Any = None) -> list[str]:
    return build.get_requires_for_build_editable(config_settings) + compiler_requirements()


if __name__ == "__main__":
    print(*compiler_requirements())
