"""Liger's autograd Functions. Each has only `apply`: the op that it calls brings its own backward pass.

Arguments that choose or tune Liger's kernels, or let them overwrite a tensor, are accepted and do nothing.
"""

from warpsmith.liger.ops.cross_entropy import LigerCrossEntropyFunction
from warpsmith.liger.ops.fused_add_rms_norm import LigerFusedAddRMSNormFunction
from warpsmith.liger.ops.fused_linear_cross_entropy import LigerFusedLinearCrossEntropyFunction
from warpsmith.liger.ops.fused_linear_jsd import LigerFusedLinearJSDFunction
from warpsmith.liger.ops.geglu import LigerGELUMulFunction
from warpsmith.liger.ops.jsd import LigerJSDFunction
from warpsmith.liger.ops.kl_div import LigerKLDivLossFunction
from warpsmith.liger.ops.layer_norm import LigerLayerNormFunction
from warpsmith.liger.ops.rms_norm import LigerRMSNormFunction
from warpsmith.liger.ops.rope import LigerRopeFunction
from warpsmith.liger.ops.softmax import LigerSoftmaxFunction
from warpsmith.liger.ops.swiglu import LigerFusedGateUpSiLUMulFunction, LigerSiLUMulFunction

__all__ = [
    "LigerCrossEntropyFunction",
    "LigerFusedAddRMSNormFunction",
    "LigerFusedGateUpSiLUMulFunction",
    "LigerFusedLinearCrossEntropyFunction",
    "LigerFusedLinearJSDFunction",
    "LigerGELUMulFunction",
    "LigerJSDFunction",
    "LigerKLDivLossFunction",
    "LigerLayerNormFunction",
    "LigerRMSNormFunction",
    "LigerRopeFunction",
    "LigerSiLUMulFunction",
    "LigerSoftmaxFunction",
]
