"""Fused C++ and CUDA kernels for training language models in PyTorch."""

from torch.compiler import config as _compiler_config

from warpsmith import distributed, engram, mhc, nn, optim, plugins, quant, routing, scaled
from warpsmith._core.native import BackendError, FallbackWarning
from warpsmith._core.operator import fingerprint as _fingerprint
from warpsmith.backends import available_backends, explain_backend, last_backend, set_backend
from warpsmith.hf.groups import keep_groups
from warpsmith.hf.loading import load_quantized
from warpsmith.hf.patch import patch, unpatch
from warpsmith.hf.report import PatchReport, patch_report
from warpsmith.layers.accumulation import accumulate_in_place
from warpsmith.layers.head_cross_entropy import linear_cross_entropy
from warpsmith.layers.head_jsd import linear_jsd
from warpsmith.layers.head_logprobs import LogprobsOutput, linear_logprobs
from warpsmith.layers.linear import linear
from warpsmith.layers.moe import moe
from warpsmith.layers.recipe import Recipe
from warpsmith.layers.reuse import reuse_weight_casts
from warpsmith.ops.activation import geglu, swiglu
from warpsmith.ops.attention import attention
from warpsmith.ops.batch_loss import CrossEntropyOutput
from warpsmith.ops.cross_entropy import cross_entropy
from warpsmith.ops.divergence import jsd, kl_div
from warpsmith.ops.glu import Glu
from warpsmith.ops.grouped_mm import grouped_mm
from warpsmith.ops.grouped_weight_gradient import ExpertBuffers, grouped_weight_gradient
from warpsmith.ops.norm import add_rms_norm, layer_norm, rms_norm, softmax
from warpsmith.ops.rope import rope
from warpsmith.ops.transpose import transpose
from warpsmith.quant import QuantFormat, QuantizedTensor, quantize
from warpsmith.routing import topk_gate

__version__ = "0.1.0"
# The compiler's cache on disk would otherwise serve another build's backward graphs, whose operators may differ.
_compiler_config.cache_key_tag += f"warpsmith {__version__} {_fingerprint()}"

__all__ = [
    "BackendError",
    "CrossEntropyOutput",
    "ExpertBuffers",
    "FallbackWarning",
    "Glu",
    "LogprobsOutput",
    "PatchReport",
    "QuantFormat",
    "QuantizedTensor",
    "Recipe",
    "accumulate_in_place",
    "add_rms_norm",
    "attention",
    "available_backends",
    "cross_entropy",
    "distributed",
    "engram",
    "explain_backend",
    "geglu",
    "grouped_mm",
    "grouped_weight_gradient",
    "jsd",
    "keep_groups",
    "kl_div",
    "last_backend",
    "layer_norm",
    "linear",
    "linear_cross_entropy",
    "linear_jsd",
    "linear_logprobs",
    "load_quantized",
    "mhc",
    "moe",
    "nn",
    "optim",
    "patch",
    "patch_report",
    "plugins",
    "quant",
    "quantize",
    "reuse_weight_casts",
    "rms_norm",
    "rope",
    "routing",
    "scaled",
    "set_backend",
    "softmax",
    "swiglu",
    "topk_gate",
    "transpose",
    "unpatch",
]
