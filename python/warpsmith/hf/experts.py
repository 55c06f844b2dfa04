"""The `warpsmith` experts implementation, for any module under transformers' `use_experts_implementation`."""

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from warpsmith import routing
from warpsmith._core.hooks import SpreadExperts
from warpsmith._core.tensors import is_autocasting
from warpsmith.hf import guards, parts, stored
from warpsmith.hf.activations import glu_for
from warpsmith.hf.guards import Obstacle, require
from warpsmith.hf.projections import active_adapters, adapter_steps, is_peft
from warpsmith.hf.sites import site_of
from warpsmith.layers.mlp import Experts, Mlp
from warpsmith.layers.moe import moe
from warpsmith.layers.node import Inputs, run
from warpsmith.layers.projection import Projection
from warpsmith.layers.recipe import Recipe, precision_for
from warpsmith.ops.glu import PLAIN_SWIGLU, Glu
from warpsmith.ops.grouped_mm import grouped_mm

_SPLIT_GATE = "transformers.integrations.moe._default_apply_gate"
_CLAMPED_GATE = "transformers.models.gpt_oss.modeling_gpt_oss._apply_gate"
_CLAMPED_SPLIT_GATE = "transformers.models.deepseek_v4.modeling_deepseek_v4._apply_gate"
_FP8_GATE = f"{stored.FP8_HOME}._apply_gate"


def _gate_name(module: Any) -> str | None:
    if "_apply_gate" in module.__dict__:
        return None
    gate = type(module)._apply_gate  # torch.compile misreads its __qualname__.
    return None if hasattr(gate, "__wrapped__") else f"{gate.__module__}.{gate.__name__}"


def _normalises_outputs(module: Any) -> bool:
    return getattr(module, "has_post_expert_norm", False)


def silu_obstacle(module: Any) -> str | None:
    if glu_for(module.act_fn) is not PLAIN_SWIGLU:
        return f"act_fn is {type(module.act_fn).__name__}, not SiLU"
    obstacle = guards.skip_obstacle(module.act_fn)
    return obstacle and f"act_fn {obstacle}"


def glu_of(module: Any) -> Glu:
    """The module's activation, if `moe` can do it."""
    if not module.has_gate:
        raise Obstacle("the experts have no gate")
    if _normalises_outputs(module):
        raise Obstacle("each expert's output is normalised")
    name = _gate_name(module)
    if name == _FP8_GATE:  # It stands for every family's.
        if module.swiglu_alpha is not None:
            return Glu(alpha=module.swiglu_alpha, limit=module.swiglu_limit, up_offset=1.0)
        name = _SPLIT_GATE if module.limit is None else _CLAMPED_SPLIT_GATE
    if name == _CLAMPED_GATE:
        return Glu(interleaved=True, alpha=module.alpha, limit=module.limit, up_offset=1.0)
    if name == _CLAMPED_SPLIT_GATE:
        require(silu_obstacle(module))
        return Glu(limit=module.limit)
    if name != _SPLIT_GATE:
        raise Obstacle("_apply_gate is not one that warpsmith knows")
    if (glu := glu_for(module.act_fn)) is None:
        raise Obstacle(f"act_fn is {type(module.act_fn).__name__}, not SiLU or GELU")
    if obstacle := guards.skip_obstacle(module.act_fn):
        raise Obstacle(f"act_fn {obstacle}")
    return glu


def parallel_of(module: Any) -> SpreadExperts | None:
    """What `shard_experts` has set."""
    parallel: SpreadExperts | None = module.__dict__.get("expert_parallel")
    return parallel


def _projection(module: Any, name: str) -> tuple[Tensor, Tensor | None]:
    return getattr(module, name), getattr(module, f"{name}_bias") if module.has_bias else None


def _unwrapped(module: Any) -> tuple[Any, dict[str, list[Any]]]:
    """The experts inside PEFT's wrappers, one for each targeted parameter, and each parameter's adapters."""
    adapters: dict[str, list[Any]] = {}
    while is_peft(module, "ParamWrapper"):
        count, base = module.num_experts, module.get_base_layer()
        if getattr(module, "_did_swap_in_out_features", None) == getattr(base, "is_transposed", None):
            raise Obstacle("has an adapter whose first matrix acts on its outputs")
        for adapter in active_adapters(module):
            a, b = adapter.a.unflatten(0, (count, -1)), adapter.b.unflatten(1, (-1, count)).permute(2, 0, 1)
            adapters.setdefault(module.parameter_name, []).append((adapter._replace(a=a, b=b), 0))
        module = module.base_layer
    return module, adapters


def module_step(inputs: Inputs, module: Any, recipe: Recipe | None, adapters: dict[str, list[Any]]) -> Mlp:
    """Experts with these adapters. The recipe does not hold for weights that are stored in another format."""
    glu, recipe, projections = glu_of(module), precision_for(module, recipe), []
    parts = (
        [stored.blocks(inputs, module, name) for name in stored.EXPERT_WEIGHTS] if stored.has_blocks(module) else []
    )
    if recipe is not None and not all(part.takes(recipe) for part in parts):
        recipe = None
    for index, name in enumerate(stored.EXPERT_WEIGHTS):
        weights = () if parts else (inputs.add(stored.floats(inputs, module, name)),)
        biases = (inputs.add(getattr(module, f"{name}_bias")),) if module.has_bias else ()
        own, inputs_first = adapter_steps(inputs, adapters.pop(name, ())), module.is_transposed and not parts
        projections.append(
            Projection(weights, biases, (), own, recipe, inputs_first, encoded=tuple(parts[index : index + 1]))
        )
    require(next((f"has an adapter on {name}" for name in adapters), None))
    return Mlp(projections[0], projections[1], glu)


def weights_obstacle(module: Any) -> str | None:
    """Why `run_experts` cannot take the module."""
    if stored.has_blocks(module):
        return stored.obstacle_to(module_step, module, None, {})
    return guards.weight_obstacle(module, "gate_up_proj") or guards.weight_obstacle(module, "down_proj")


def experts_step(inputs: Inputs, block: Any) -> Mlp:
    """A sparse block's experts, with their adapters."""
    try:
        module, adapters = _unwrapped(block._modules["experts"])
        if not (guards.is_patched(module) and type(site_of(module).kind) is parts.Experts):
            raise Obstacle("is not patched")
        require("is spread over ranks" if parallel_of(module) else guards.skip_obstacle(module))
        return module_step(inputs, module, site_of(module).recipe, adapters)
    except Obstacle as obstacle:
        raise Obstacle(f"experts {obstacle.args[0]}") from None


def _fused(module: Any, glu: Glu, precision: str | Recipe, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    gate_up, gate_up_bias = _projection(module, "gate_up_proj")
    down, down_bias = _projection(module, "down_proj")
    options = {"gate_up_bias": gate_up_bias, "down_bias": down_bias, "transposed": module.is_transposed}
    return moe(
        x, gate_up, down, ids, weights, precision=precision, glu=glu, parallel=parallel_of(module), **options
    )


def _own_steps(module: Any, parameters: Sequence[Any], x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    mapping = routing.expert_mapping(ids, parameters[0].shape[0])

    def project(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return grouped_mm(rows, weight if module.is_transposed else weight.mT, mapping.expert_end, bias=bias)

    rows = routing.expand(x, mapping.token_topk_to_pos, mapping.pos_to_expert)
    activation = module._apply_gate if module.has_gate else module.act_fn
    rows = project(activation(project(rows, *parameters[:2])), *parameters[2:])
    if _normalises_outputs(module):
        rows = module._apply_post_expert_norm(rows, mapping.pos_to_expert.clamp(min=0).long())
    return routing.reduce(rows, mapping.token_topk_to_pos, weights)


def _unfused(module: Any, *batch: Tensor) -> Tensor:
    first = "gate_up_proj" if module.has_gate else "up_proj"
    parameters: Sequence[Any] = *_projection(module, first), *_projection(module, "down_proj")
    if (parallel := parallel_of(module)) is None:
        return _own_steps(module, parameters, *batch)
    parameters = parallel.own_shares(*parameters)
    return parallel.run(functools.partial(_own_steps, module, parameters), parameters, *batch)


def run_experts(module: Any, recipe: Recipe | None, hidden_states: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """The recipe holds only where `moe` does the work."""
    if stored.has_blocks(module):
        inputs = Inputs(hidden_states)
        step = Experts(module_step(inputs, module, recipe, {}), inputs.add(ids), inputs.add(weights))
        return run(step, inputs)[0].to(hidden_states.dtype)
    x = hidden_states if is_autocasting(hidden_states) else hidden_states.to(module.down_proj.dtype)
    try:
        glu = glu_of(module)
    except Obstacle:
        return _unfused(module, x, ids, weights).to(hidden_states.dtype)
    return _fused(module, glu, precision_for(module, recipe) or "bf16", x, ids, weights).to(hidden_states.dtype)


def experts_forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """Each token's weighted sum over its experts, in the dtype of `hidden_states`.

    A slot whose id is negative or at least `module.num_experts`, as under expert parallelism, is skipped.
    """
    return run_experts(module, None, hidden_states, top_k_index, top_k_weights)
