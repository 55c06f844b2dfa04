"""Inference on few tokens, as in `generate`, where the host sets the pace.

Describing a fused step takes longer than the launches that it saves. So the stock forwards run, and only what
replaces many launches by one stays fused: the norms, the rotation and the experts.
"""

import functools
from contextlib import ExitStack
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from warpsmith.hf import binding, guards, parts
from warpsmith.hf.clients import setting
from warpsmith.hf.sites import Site, site_of

# Tokens times the width squared. A layer does about 24 times as many FLOP, which take an H100 0.4 ms: as long as
# its fused steps take the host.
_MOST_WORK = 1e10
_DENSE = parts.Norm, parts.Mlp, parts.Attention, parts.Layer
_STOCK_IN_GRAPH = *_DENSE, parts.Rotating, parts.Backbone, parts.Loss
#: Within a backbone's call that is not like training's. A reference pass must have the bits of the policy's.
may_generate = ContextVar("may_generate", default=False)
#: It closes when the call of `generate` that is under way ends.
_generation: ContextVar[ExitStack | None] = ContextVar("generation", default=None)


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


def _is_stock_in_graph(module: nn.Module) -> bool:
    site = site_of(module) if guards.is_patched(module) else None
    return isinstance(site, Site) and type(site.kind) in _STOCK_IN_GRAPH and site.recipe is None


def generate(self: Any, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():
        return type(self).generate(self, *args, **kwargs)
    with ExitStack() as stack, setting(_generation, stack):
        return type(self).generate(self, *args, **kwargs)


def get_compiled_call(self: Any, *args: Any, **kwargs: Any) -> Any:
    """What `generate` calls for each token under a static cache.

    The compiler would trace through the patched forwards to the stock ones, and then check nearly twice as many
    guards for every token. So they are lifted from the first token to the last.
    Lifting them for each saves nothing.
    """
    compiled, stack = type(self).get_compiled_call(self, *args, **kwargs), _generation.get()
    if stack is None or compiled == self.__call__:
        return compiled
    lift = functools.cache(
        lambda: stack.enter_context(binding.lifted([*filter(_is_stock_in_graph, self.modules())]))
    )

    def call(*args: Any, **kwargs: Any) -> Any:
        lift()
        return compiled(*args, **kwargs)

    return call


def calls_projections(module: Any, site: Site, x: Tensor) -> bool:
    """Quantized weights keep their fused products."""
    if not is_brief(module, site, x):
        return False
    first = module._modules[site.kind.inputs[0]]
    return type(first._modules.get("base_layer", first)) is nn.Linear
