"""Manifold hyper-connections: a residual of several streams, which each sublayer reads and writes through mixes."""

from warpsmith.mhc.coefficients import Coefficients, head_mix, project, sinkhorn, split
from warpsmith.mhc.fused import PreStep, head, pre
from warpsmith.mhc.streams import Recomputed, apply, expand, post, recompute

__all__ = [
    "Coefficients",
    "PreStep",
    "Recomputed",
    "apply",
    "expand",
    "head",
    "head_mix",
    "post",
    "pre",
    "project",
    "recompute",
    "sinkhorn",
    "split",
]
