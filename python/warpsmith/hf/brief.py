"""Inference on few tokens, as in `generate`, where the host sets the pace.

Describing a fused step takes longer than the launches that it saves. So the stock forwards run, and only what
replaces many launches by one stays fused: the norms, the rotation and the experts.
"""

from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from warpsmith.hf import parts
from warpsmith.hf.sites import Site

# Tokens times the width squared. A layer does about 24 times as many FLOP, which take an H100 0.4 ms: as long as
# its fused steps take the host.
_MOST_WORK = 1e10
_DENSE = parts.Norm, parts.Mlp, parts.Attention, parts.Layer
#: Within a backbone's call that is not like training's. A reference pass must have the bits of the policy's.
may_generate = ContextVar("may_generate", default=False)


def is_brief(module: Any, site: Site, x: Tensor) -> bool:
    """In training mode only while decoding, since a reentrant checkpoint must replay what it first ran."""
    if torch.is_grad_enabled() or site.recipe is not None or x.dim() < 3:
        return False
    if not (torch.compiler.is_compiling() or may_generate.get()):
        return False
    return (not module.training or x.shape[1] == 1) and x.numel() * x.shape[-1] < _MOST_WORK


def is_left_to_compiler(module: Any, site: Site, args: Any, kwargs: dict[str, Any]) -> bool:
    """It fuses as much, and checks at every call whatever our guards have read."""
    if not torch.compiler.is_compiling() or type(site.kind) not in _DENSE:
        return False
    x = args[0] if args else kwargs.get("hidden_states")
    return x is not None and is_brief(module, site, x)


def calls_projections(module: Any, site: Site, x: Tensor) -> bool:
    """Quantized weights keep their fused products."""
    if not is_brief(module, site, x):
        return False
    first = module._modules[site.kind.inputs[0]]
    return type(first._modules.get("base_layer", first)) is nn.Linear
