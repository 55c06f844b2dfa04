"""Attention: the projections, norms and rotation before the model's own attention function."""

from typing import Any

import torch
from torch import Tensor

from warpsmith.hf import guards
from warpsmith.hf.families import Family, QkNorm
from warpsmith.hf.fused import QkvProjection, RotatedHeads, joined_bias, linear_and_input, linear_parameters
from warpsmith.hf.sites import Site
from warpsmith.ops.rope import rope
from warpsmith.ops.tensors import autocast_operand, is_autocasting
from warpsmith.recipes.projection import project


def attention_obstacle(self: Any) -> str | None:
    return guards.linear_obstacle(self, "q_proj", "k_proj", "v_proj")


def _kernel_tables(site: Site, x: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor] | None:
    """The tables as `rope` takes them, or None where it would not do what the stock rotation does."""
    if cos.requires_grad or sin.requires_grad or guards.tensor_obstacle(x) or guards.tensor_obstacle(cos):
        return None
    if not site.rotates or cos.shape[-2] != x.shape[-2] or not (cos.dtype == x.dtype or is_autocasting(x)):
        return None
    return (cos.tile(2), sin.tile(2)) if site.family.half_tables else (cos, sin)


def _separate_projections(self: Any, x: Tensor, plain: bool) -> tuple[Tensor, Tensor, Tensor]:
    if plain:
        q, x = linear_and_input(autocast_operand(x), self.q_proj)
        k, x = linear_and_input(x, self.k_proj)
    else:
        q, k = self.q_proj(x), self.k_proj(x)
    return q, k, self.v_proj(x)


def _normed_heads(self: Any, family: Family, q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
    if family.qk_norm is QkNorm.ALL_HEADS:
        q, k = self.q_norm(q), self.k_norm(k)
    q, k, v = (projected.unflatten(-1, (-1, self.head_dim)) for projected in (q, k, v))
    if family.qk_norm is QkNorm.HEAD:
        q, k = self.q_norm(q), self.k_norm(k)
    if family.clips_qkv and (limit := self.config.clip_qkv) is not None:
        q, k, v = (torch.clamp(heads, -limit, limit) for heads in (q, k, v))
    return [heads.transpose(1, 2) for heads in (q, k, v)]


def _rotated_heads(self: Any, site: Site, x: Tensor, cos: Tensor, sin: Tensor) -> Any:
    family, linears = site.family, (self.q_proj, self.k_proj, self.v_proj)
    plain = site.recipe is None and guards.trains(x) and not attention_obstacle(self)
    if site.recipe is not None and not attention_obstacle(self) and guards.quantizes(x, linears[0]):
        sizes = [linear.weight.shape[0] for linear in linears]
        weights = [linear.weight for linear in linears]
        packed = project(autocast_operand(x), weights, joined_bias(*linears), site.recipe)
        if family.qk_norm is None and guards.trains(x) and (tables := _kernel_tables(site, x, cos, sin)):
            heads = sizes[0] // self.head_dim, sizes[1] // self.head_dim
            return RotatedHeads.apply(packed, *tables, self.head_dim, *heads)
        projections = packed.split(sizes, -1)
    # A norm's gradient comes as a tensor of its own, which a joined matmul would need copied beside the others.
    elif plain and family.qk_norm is None and (tables := _kernel_tables(site, x, cos, sin)):
        return QkvProjection.apply(autocast_operand(x), *tables, self.head_dim, *linear_parameters(*linears))
    else:
        projections = _separate_projections(self, x, plain)
    q, k, v = _normed_heads(self, family, *projections)
    if tables := _kernel_tables(site, q, cos, sin):
        return *rope(q, k, *tables), v
    return *family.modeling.apply_rotary_pos_emb(q, k, cos, sin), v


def attention(self: Any, site: Site, /, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
    family, kwargs = site.family, site.by_name(args, kwargs)
    hidden_states, attention_mask = kwargs.pop("hidden_states"), kwargs.pop("attention_mask", None)
    q, k, v = _rotated_heads(self, site, hidden_states, *kwargs.pop("position_embeddings"))
    cache = kwargs.pop("past_key_values", None)
    if "cache" in site.parameters:
        if (cache := kwargs.pop("cache", cache)) is not None:
            k, v = cache.update(k, v, self.layer_idx, kwargs=kwargs)
    elif cache is not None:
        k, v = cache.update(k, v, self.layer_idx)
    modeling = family.modeling
    attend = modeling.ALL_ATTENTION_FUNCTIONS.get_interface(
        self.config._attn_implementation, modeling.eager_attention_forward
    )
    options = {"dropout": self.attention_dropout if self.training else 0.0, "scaling": self.scaling}
    output, weights = attend(self, q, k, v, attention_mask, **options, **family.attention_options(self), **kwargs)
    return self.o_proj(output.reshape(*hidden_states.shape[:-1], -1)), weights
