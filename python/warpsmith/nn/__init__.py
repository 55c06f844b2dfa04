"""Modules built on the ops."""

from warpsmith.nn.linear import Linear
from warpsmith.nn.moe import Experts, MoE

__all__ = ["Experts", "Linear", "MoE"]
