"""Modules built on the ops."""

from warpsmith.nn.activation import GeGLU, SwiGLU
from warpsmith.nn.engram import Engram, EngramState
from warpsmith.nn.hyper import HyperConnection, HyperHead
from warpsmith.nn.linear import Linear
from warpsmith.nn.loss import CrossEntropyLoss, JSDLoss, KLDivLoss, LinearCrossEntropyLoss, LinearJSDLoss
from warpsmith.nn.moe import Experts, MoE
from warpsmith.nn.norm import AddRMSNorm, LayerNorm, RMSNorm, Softmax
from warpsmith.nn.recompute import recompute_residuals
from warpsmith.nn.rope import RoPE

__all__ = [
    "AddRMSNorm",
    "CrossEntropyLoss",
    "Engram",
    "EngramState",
    "Experts",
    "GeGLU",
    "HyperConnection",
    "HyperHead",
    "JSDLoss",
    "KLDivLoss",
    "LayerNorm",
    "Linear",
    "LinearCrossEntropyLoss",
    "LinearJSDLoss",
    "MoE",
    "RMSNorm",
    "RoPE",
    "Softmax",
    "SwiGLU",
    "recompute_residuals",
]
