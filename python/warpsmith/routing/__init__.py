"""Routing for mixtures of experts: choosing experts, sorting tokens by expert, and moving rows there and back."""

from warpsmith.routing.choice import Placement, Routes, gate, group_topk, topk_gate
from warpsmith.routing.mapping import ExpertMapping, aux_fi, expert_mapping, group_count
from warpsmith.routing.rows import expand, expand_with_scales, reduce
from warpsmith.routing.slots import NormalizedWeights, mask_by_tp, normalize_weight, unique_groups

__all__ = [
    "ExpertMapping",
    "NormalizedWeights",
    "Placement",
    "Routes",
    "aux_fi",
    "expand",
    "expand_with_scales",
    "expert_mapping",
    "gate",
    "group_count",
    "group_topk",
    "mask_by_tp",
    "normalize_weight",
    "reduce",
    "topk_gate",
    "unique_groups",
]
