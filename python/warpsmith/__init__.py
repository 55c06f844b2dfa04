"""Fused C++ and CUDA kernels for training language models in PyTorch."""

from warpsmith import routing
from warpsmith._native import BackendError, FallbackWarning
from warpsmith.backends import available_backends, explain_backend, last_backend, set_backend
from warpsmith.hf.patch import patch, unpatch
from warpsmith.hf.report import PatchReport, patch_report
from warpsmith.ops.activation import swiglu
from warpsmith.ops.cross_entropy import CrossEntropyOutput, cross_entropy
from warpsmith.ops.linear_cross_entropy import linear_cross_entropy
from warpsmith.ops.norm import add_rms_norm, rms_norm
from warpsmith.ops.rope import rope

__version__ = "0.1.0"

__all__ = [
    "BackendError",
    "CrossEntropyOutput",
    "FallbackWarning",
    "PatchReport",
    "add_rms_norm",
    "available_backends",
    "cross_entropy",
    "explain_backend",
    "last_backend",
    "linear_cross_entropy",
    "patch",
    "patch_report",
    "rms_norm",
    "rope",
    "routing",
    "set_backend",
    "swiglu",
    "unpatch",
]
