"""A mixture of experts: the router, the experts and the block that calls the two."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from warpsmith import routing
from warpsmith.hf import guards, steps, stored
from warpsmith.hf.deferred import StandIn
from warpsmith.hf.experts import experts_step, parallel_of, run_experts, silu_obstacle, weights_obstacle
from warpsmith.hf.guards import Obstacle
from warpsmith.hf.projections import is_peft
from warpsmith.hf.sites import Site
from warpsmith.layers.mlp import Experts
from warpsmith.layers.moe import moe
from warpsmith.layers.node import run
from warpsmith.layers.recipe import precision_for


def router_obstacle(self: Any, site: Site) -> str | None:
    options = site.kind.gate_options(self)
    if options.get("groups") and self.top_k * options["groups"] > options["top_groups"] * self.num_experts:
        return "takes more experts than its chosen groups hold"
    return guards.weight_obstacle(self)


def router(self: Any, site: Site, hidden_states: Tensor, *, made: Any = None) -> Any:
    """The stock forward. A patched block has `made` the result already."""
    if made is not None:
        return made
    if router_obstacle(self, site) or guards.tensor_obstacle(hidden_states):
        return type(self).forward(self, hidden_states)
    kind, x, weight = site.kind, hidden_states.reshape(-1, self.hidden_dim), self.weight
    if kind.fp32_logits:
        x, weight = x.float(), weight.float()
    logits = F.linear(x, weight, getattr(self, "bias", None))
    dtype = torch.float32 if kind.fp32_weights else logits.dtype
    ids, weights = routing.gate(logits, self.top_k, weight_dtype=dtype, **kind.gate_options(self))
    return logits, weights, ids


def experts_obstacle(self: Any) -> str | None:
    if parallel_of(self):  # No stock forward could run these.
        return None
    return weights_obstacle(self)


def experts(self: Any, site: Site, /, *args: Any, **kwargs: Any) -> Any:
    named = site.by_name(args, kwargs)
    is_complete = set(named) == set(site.parameters)
    if not is_complete or experts_obstacle(self) or guards.tensor_obstacle(named["hidden_states"]):
        return type(self).forward(self, *args, **kwargs)
    return run_experts(self, site.recipe, *(named[name] for name in site.parameters))


def show_routing(block: Any, site: Site, x: Tensor, routing: Sequence[Tensor]) -> None:
    """Calls the router, for the sake of the hook by which transformers records its logits."""
    getattr(block, site.kind.router)(x, made=tuple(routing))


def block(self: Any, site: Site, hidden_states: Tensor) -> Any:
    try:
        inputs = steps.inputs_for(hidden_states)
        step = steps.sparse_block(inputs, self, site)
    except Obstacle:
        return sharing_block(self, site, hidden_states)
    output, *routing = run(step._replace(shows_routing=step.shows_routing or site.kind.returns_weights), inputs)
    if step.shows_routing:
        show_routing(self, site, hidden_states, routing)
    output = output.to(hidden_states.dtype)
    return (output, routing[1]) if site.kind.returns_weights else output


def _adapted_experts(block: Any, x: Tensor, ids: Tensor, weights: Tensor) -> Any:
    try:
        inputs = steps.inputs_for(x)
        step = Experts(experts_step(inputs, block), inputs.add(ids), inputs.add(weights))
    except Obstacle as obstacle:
        if stored.has_blocks(block.experts.get_base_layer()):
            raise RuntimeError(f"PEFT cannot add adapters to quantized experts, and {obstacle.args[0]}") from None
        return block.experts(x, ids, weights)
    return run(step, inputs)[0].to(x.dtype)


def sharing_block(self: Any, _site: Site, /, *args: Any, **kwargs: Any) -> Any:
    is_adapted = is_peft(self._modules["experts"], "ParamWrapper") and guards.is_stock_class(self)
    block = StandIn(self, {"experts": functools.partial(_adapted_experts, self)}) if is_adapted else self
    return type(self).forward(block, *args, **kwargs)


def _is_stock_child(child: Any, site: Site) -> bool:
    return getattr(type(child).forward, "__module__", None) == site.module_name


def input_weighted_obstacle(self: Any, site: Site) -> str | None:
    """The experts are not called, and the router must score no more than its `top_k`."""
    for name in ("router", "experts"):
        if not _is_stock_child(child := getattr(self, name), site):
            return f"{name} is a {type(child).__name__}"
        only_records = name == "router" and guards.only_records(child)
        if obstacle := guards.skip_obstacle(child, is_called=only_records):
            return f"{name} {obstacle}"
    obstacle = experts_obstacle(self.experts) or silu_obstacle(self.experts)
    return obstacle and f"experts: {obstacle}"


def input_weighted_block(self: Any, site: Site, hidden_states: Tensor) -> Any:
    """An expert makes 0 of a token that it scores 0, so only the chosen ones run."""
    if guards.tensor_obstacle(hidden_states) or input_weighted_obstacle(self, site):
        return type(self).forward(self, hidden_states)
    x, experts = hidden_states.reshape(-1, self.hidden_dim), self.experts
    scores, logits = self.router(x)
    weights, ids = (chosen[..., None] for chosen in scores.topk(self.router.top_k))
    operands = x[:, None] * weights, experts.gate_up_proj, experts.down_proj, ids, torch.ones_like(weights)
    precision = precision_for(experts, site.recipe) or "bf16"
    routed = moe(*operands, transposed=True, precision=precision, parallel=parallel_of(experts))
    return self.shared_expert(x) + (routed.sum(1) if routed.shape[1] > 1 else routed.squeeze(1)), logits
