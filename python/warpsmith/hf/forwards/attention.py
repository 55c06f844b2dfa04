"""Attention."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from warpsmith.hf import brief, steps, traced_masks
from warpsmith.hf.guards import Obstacle
from warpsmith.hf.masks import PlannedFunctions, PlannedMask
from warpsmith.hf.projections import projection
from warpsmith.hf.rebinding import rebound
from warpsmith.hf.sites import Site
from warpsmith.layers.node import run


def cached(module: Any, site: Site, heads: Sequence[Tensor], arguments: dict[str, Any]) -> Any:
    """Adds k and v to the cache, if there is one, and returns all that it has. Takes it out of the arguments."""
    cache = arguments.pop("past_key_values", None)
    if "cache" not in site.parameters:
        return heads if cache is None else cache.update(*heads, module.layer_idx)
    cache = arguments.pop("cache", cache)
    return heads if cache is None else cache.update(*heads, module.layer_idx, kwargs=arguments)


def _output_projection(self: Any, site: Site, x: Tensor) -> Any:
    try:
        inputs = steps.inputs_for(x)
        step = projection(inputs, self, ("o_proj",), site.recipe)
    except Obstacle:
        return self.o_proj(x)
    return run(step, inputs)[0] if step.adapters or step.recipe or torch.is_grad_enabled() else self.o_proj(x)


def attention(self: Any, site: Site, /, *args: Any, **kwargs: Any) -> Any:
    named = site.by_name(args, kwargs)
    is_planned = isinstance(named.get("attention_mask"), PlannedMask)
    if not is_planned and brief.calls_projections(self, site, named["hidden_states"]):
        return rotating(self, site, *args, **kwargs)
    try:
        inputs = steps.inputs_for(named["hidden_states"])
        step = steps.self_attention(inputs, self, site, named)
    except Obstacle:
        return rotating(self, site, *args, **kwargs)
    outputs = run(step, inputs)
    if step.kernel is not None:
        cached(self, site, outputs[1:], named)
        return self.o_proj(outputs[0]) if step.out is None else outputs[0], None
    kind, modeling, mask = site.kind, site.modeling, named.pop("attention_mask", None)
    del named["hidden_states"], named["position_embeddings"]
    k, v = cached(self, site, outputs[1:], named)
    attend = modeling.ALL_ATTENTION_FUNCTIONS.get_interface(
        self.config._attn_implementation, modeling.eager_attention_forward
    )
    if named.pop(traced_masks.KEYWORD, False) and traced_masks.takes(self, outputs[0], mask):
        attend = traced_masks.attend
    options = {"dropout": getattr(self, kind.dropout) if self.training else 0.0, "scaling": self.scaling}
    output, weights = attend(self, outputs[0], k, v, mask, **options, **kind.options(self), **named)
    return _output_projection(self, site, output.reshape(*inputs.x.shape[:-1], -1)), weights


def rotating(self: Any, site: Site, /, *args: Any, **kwargs: Any) -> Any:
    """The stock forward, which calls `rope`, and under a planned mask our attention.

    A compiler fuses the stock rotation itself.
    """
    forward, kind = type(self).forward, site.kind
    if torch.compiler.is_compiling():
        return forward(self, *args, **kwargs)
    own: dict[str, Any] = {}
    if kind.rotation and not steps.rotation_obstacle(site):
        own[kind.function] = functools.partial(kind.rotation, getattr(site.modeling, kind.function))
    if any(isinstance(argument, PlannedMask) for argument in (*args, kwargs.get("attention_mask"))):
        own["ALL_ATTENTION_FUNCTIONS"] = PlannedFunctions
    return rebound(forward, own)(self, *args, **kwargs)
