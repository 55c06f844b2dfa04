"""Describes a model's patched modules as the steps of `warpsmith.layers`, or raises the obstacle.

A description is made afresh for each call, from the modules as they are then. `patch_report` makes the same ones.
"""

import dataclasses
from typing import Any

import torch
from torch import Tensor, nn

from warpsmith.hf import guards, parts, rotations, stored
from warpsmith.hf.activations import glu_for
from warpsmith.hf.experts import experts_step
from warpsmith.hf.guards import Obstacle, require
from warpsmith.hf.masks import PlannedMask
from warpsmith.hf.projections import projection
from warpsmith.hf.rebinding import is_stock
from warpsmith.hf.sites import Site, site_of
from warpsmith.layers.attention import Heads, SelfAttention
from warpsmith.layers.decoder import DecoderLayer
from warpsmith.layers.mlp import Mlp, SparseBlock
from warpsmith.layers.node import Inputs
from warpsmith.layers.norm import Norm
from warpsmith.layers.projection import Projection
from warpsmith.ops.glu import Glu


def inputs_for(x: Tensor) -> Inputs:
    if obstacle := guards.tensor_obstacle(x):
        raise Obstacle(f"its input {obstacle}")
    return Inputs(x)


def _child(parent: Any, name: str, *kinds: type, is_called: bool = False) -> tuple[Any, Site]:
    """A child that is patched as one of these kinds, and whose call nothing would miss."""
    require(guards.child_obstacle(parent, name, None, is_called))
    child = parent._modules[name]
    site = site_of(child)
    if not site.describes(type(child).forward, child):
        raise Obstacle(f"{name} is of a class whose forward was replaced")
    if type(site.kind) not in kinds:
        raise Obstacle(f"{name} is a {type(child).__name__}, which runs by itself")
    return child, site


def norm_weight(module: Any, kind: parts.Norm, inputs: Inputs) -> Tensor | None:
    weight = getattr(module, "weight", None) if module.__dict__.get("with_scale", True) else None
    if weight is None:
        return None
    if obstacle := guards.tensor_obstacle(weight):
        raise Obstacle(f"has a weight that {obstacle}")
    # Llama's norm promotes to a wider weight's dtype. Under autocast the next matmul narrows that again.
    if kind.casting != "gemma" and weight.dtype != inputs.x.dtype and (kind.is_cached or not inputs.is_autocasting):
        raise Obstacle(f"has a {weight.dtype} weight, for an input of {inputs.x.dtype}")
    return weight  # type: ignore[no-any-return]


def norm_options(module: Any, kind: parts.Norm) -> tuple[float, float, str]:
    eps, offset = getattr(module, kind.eps_name), kind.offset
    if torch.compiler.is_dynamo_compiling():  # It loses a symbolic float that it first meets in a checkpoint.
        eps, offset = map(torch.fx.experimental.symbolic_shapes.guard_scalar, (eps, offset))
    return eps, offset, kind.casting


def norm(inputs: Inputs, parent: Any, name: str) -> Norm:
    module, site = _child(parent, name, parts.Norm)
    try:
        weight = norm_weight(module, kind := site.kind, inputs)
    except Obstacle as obstacle:
        raise Obstacle(f"{name} {obstacle.args[0]}") from None
    return Norm(inputs.optional(weight), *norm_options(module, kind))


def mlp_glu(module: Any, kind: parts.Mlp) -> Glu:
    activation = module._modules.get(kind.activation) or getattr(module, kind.activation)
    glu = glu_for(activation)
    if glu is None or (kind.is_scaled and glu.activation != "silu"):
        expected = "SiLU" if kind.is_scaled else "SiLU or GELU"
        raise Obstacle(f"{kind.activation} is {type(activation).__name__}, not {expected}")
    if obstacle := guards.skip_obstacle(activation):
        raise Obstacle(f"{kind.activation} {obstacle}")
    return dataclasses.replace(glu, gate_scale=float(module.gate_multiplier)) if kind.is_scaled else glu


def mlp(inputs: Inputs, module: Any, site: Site) -> Mlp:
    glu, gate_up = mlp_glu(module, site.kind), projection(inputs, module, site.kind.inputs, site.recipe)
    return Mlp(gate_up, projection(inputs, module, ("down_proj",), site.recipe), glu)


def sparse_block(inputs: Inputs, module: Any, site: Site) -> SparseBlock:
    if module.training and getattr(module, "jitter_noise", 0) > 0:
        raise Obstacle("adds jitter to its input")
    # The router is still called if transformers records its logits.
    name = site.kind.router
    router, router_site = _child(module, name, parts.Router, is_called=guards.only_records(module._modules[name]))
    try:
        weight = stored.floats(inputs, router)
    except Obstacle as obstacle:
        raise Obstacle(f"{name} {obstacle.args[0]}") from None
    bias, kind = getattr(router, "bias", None), router_site.kind
    linear = Projection((inputs.add(weight),), () if bias is None else (inputs.add(bias),))
    options = router.top_k, kind.gate_options(router).get("normalize", True), kind.fp32_weights
    return SparseBlock(linear, experts_step(inputs, module), *options, bool(router._forward_hooks))


def rotation_obstacle(site: Site) -> str | None:
    name = site.kind.function
    return None if is_stock(getattr(site.modeling, name, None)) else f"{name} is not transformers' own"


def _tables(inputs: Inputs, module: Any, site: Site, tables: Any) -> tuple[int, int] | None:
    kind = site.kind
    if kind.rotates and not kind.rotates(module):
        return None
    require(rotation_obstacle(site))
    if tables is None:  # `patch_report` has none.
        return None
    if not rotations.fits(inputs.x, tables[0], tables[1], kind.keeps_dtype):
        raise Obstacle("has rotary tables that rope does not take")
    cos, sin = (table.tile(2) if kind.half_tables else table for table in tables)
    return inputs.add(cos.contiguous()), inputs.add(sin.contiguous())


def self_attention(inputs: Inputs, module: Any, site: Site, arguments: dict[str, Any]) -> SelfAttention:
    """It goes on to attention if the mask is planned, and then to `o_proj` if it can."""
    kind = site.kind
    if inputs.x.dim() != 3:
        raise Obstacle(f"its input has {inputs.x.dim()} axes")
    if kind.clips_qkv and module.config.clip_qkv is not None:
        raise Obstacle("clamps q, k and v")
    qkv, width = projection(inputs, module, kind.inputs, site.recipe), module.head_dim
    if qkv.sizes:
        counts = qkv.sizes[0] // width, qkv.sizes[1] // width
    else:
        counts = module.config.num_attention_heads, module.num_key_value_heads
    norms = (norm(inputs, module, "q_norm"), norm(inputs, module, "k_norm")) if kind.qk_norm else None
    tables = _tables(inputs, module, site, arguments.get("position_embeddings"))
    heads = Heads(*counts, width, tables, norms, kind.qk_norm is parts.QkNorm.ALL_HEADS)
    if not isinstance(mask := arguments.get("attention_mask"), PlannedMask):
        return SelfAttention(qkv, heads)
    kernel = mask.kernel(inputs, module.scaling, kind.options(module))
    shows_keys = guards.has_cache(arguments)
    try:
        return SelfAttention(qkv, heads, kernel, projection(inputs, module, ("o_proj",), site.recipe), shows_keys)
    except Obstacle:
        return SelfAttention(qkv, heads, kernel, None, shows_keys)


def _ends(inputs: Inputs, layer: Any, names: tuple[str, str] | None) -> tuple[Norm, Norm] | None:
    if names is None:
        return None
    ends = [layer._modules[name] for name in names]
    if all(
        type(end) is nn.Dropout and not (end.training and end.p) and not guards.skip_obstacle(end) for end in ends
    ):
        return None
    return norm(inputs, layer, names[0]), norm(inputs, layer, names[1])


def whole_site(layer: Any) -> Site | None:
    """Its site, if a layer is of the kind that `decoder_layer` describes."""
    if not (guards.is_patched(layer) and guards.is_stock_class(layer) and "self_attn" in layer._modules):
        return None
    return site if type((site := site_of(layer)).kind) is parts.Layer else None


def is_whole(layer: Any) -> bool:
    """Whether a planned pass would run it as one step."""
    site, arguments = whole_site(layer), {"attention_mask": PlannedMask((), None)}
    return site is not None and not stored.obstacle_to(decoder_layer, layer, site, arguments)


def decoder_layer(inputs: Inputs, layer: Any, site: Site, arguments: dict[str, Any]) -> DecoderLayer:
    """Under a planned mask, which also says that no attention weights are recorded."""
    kind = site.kind
    is_recorded = guards.only_records(layer._modules["self_attn"])
    module, attention_site = _child(layer, "self_attn", parts.Attention, is_called=is_recorded)
    branch, branch_site = _child(layer, kind.mlp, parts.Mlp, parts.Block)
    is_dense = type(branch_site.kind) is parts.Mlp
    if is_dense and branch_site.kind.is_scaled:
        raise Obstacle(f"{kind.mlp} scales its result")
    first, second = norm(inputs, layer, "input_layernorm"), norm(inputs, layer, kind.second_norm)
    attention = self_attention(inputs, module, attention_site, arguments)
    if attention.out is None:
        raise Obstacle("o_proj runs by itself")
    feed_forward = (mlp if is_dense else sparse_block)(inputs, branch, branch_site)
    multiplier = float(layer.residual_multiplier) if kind.is_scaled else 1.0
    ends = _ends(inputs, layer, kind.ends)
    return DecoderLayer(first, attention._replace(out=None), attention.out, second, feed_forward, ends, multiplier)
