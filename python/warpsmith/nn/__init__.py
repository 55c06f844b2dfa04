"""Modules built on the ops."""

from warpsmith.nn.moe import Experts, MoE

__all__ = ["Experts", "MoE"]
