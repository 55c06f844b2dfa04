"""The gated activations that the experts' kernels fuse."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Glu:
    """`(clamp(up, -limit, limit) + up_offset) * g * sigmoid(alpha * g)`, where `g = min(gate, limit)`.

    The defaults give SwiGLU, with all gate columns before the up columns. `interleaved` alternates them, gate
    first. GPT-OSS has `Glu(interleaved=True, alpha=1.702, limit=7.0, up_offset=1.0)`.
    """

    interleaved: bool = False
    alpha: float = 1.0
    limit: float = math.inf
    up_offset: float = 0.0


PLAIN_SWIGLU = Glu()
GLU_SCHEMA = "bool interleaved, float alpha, float limit, float up_offset"


def glu_options(glu: Glu) -> tuple[bool, float, float, float]:
    """As operators and the native functions take them."""
    return glu.interleaved, glu.alpha, glu.limit, glu.up_offset
