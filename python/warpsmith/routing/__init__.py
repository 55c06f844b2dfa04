"""Routing for mixtures of experts: choosing experts, sorting tokens by expert, and moving rows there and back."""

from warpsmith.routing.mapping import ExpertMapping, aux_fi, expert_mapping, group_count
from warpsmith.routing.rows import expand, expand_with_scales, reduce

__all__ = ["ExpertMapping", "aux_fi", "expand", "expand_with_scales", "expert_mapping", "group_count", "reduce"]
