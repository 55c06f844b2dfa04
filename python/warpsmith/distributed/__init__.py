"""Training on several GPUs, with torch.distributed."""

from typing import Any

from warpsmith._core.hooks import register_dtensor_rules
from warpsmith.distributed.expert_parallel import ExpertParallel
from warpsmith.distributed.experts import shard_experts
from warpsmith.distributed.layout import Layout
from warpsmith.distributed.models import parallelize
from warpsmith.distributed.reductions import clip_gradients, mean_token_count, shared_amax
from warpsmith.distributed.tensors import shard_tensors
from warpsmith.optim.norm import gradient_norm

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


def _load_rules() -> Any:
    from warpsmith.distributed import rules

    return rules


register_dtensor_rules(_load_rules)
