"""Training on several GPUs, with torch.distributed."""

from warpsmith.distributed.experts import shard_experts
from warpsmith.distributed.layout import Layout
from warpsmith.distributed.models import parallelize
from warpsmith.distributed.reductions import clip_gradients, gradient_norm, mean_token_count, shared_amax
from warpsmith.distributed.tensors import shard_tensors
from warpsmith.ops.expert_parallel import ExpertParallel

__all__ = [
    "ExpertParallel",
    "Layout",
    "clip_gradients",
    "gradient_norm",
    "mean_token_count",
    "parallelize",
    "shard_experts",
    "shard_tensors",
    "shared_amax",
]
