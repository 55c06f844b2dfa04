"""The norm, a projection, the dense MLP and the decoder layer."""

from typing import Any

from torch import Tensor, nn

from warpsmith.hf import guards
from warpsmith.hf.families import Family
from warpsmith.hf.fused import NormAndResidual, SwigluMlp, joined_bias, linear_parameters
from warpsmith.hf.sites import Site
from warpsmith.ops.activation import swiglu
from warpsmith.ops.norm import add_rms_norm, rms_norm
from warpsmith.ops.tensors import autocast_operand, is_autocasting
from warpsmith.recipes.mlp import gated_mlp
from warpsmith.recipes.projection import project
from warpsmith.recipes.recipe import Recipe


def _norm_fits(norm: Any, family: Family, x: Tensor) -> bool:
    # Llama's norm promotes to a wider weight's dtype. Under autocast the next matmul narrows that again.
    keeps_dtype = family.casting == "gemma" or norm.weight.dtype == x.dtype
    return (keeps_dtype or (is_autocasting(x) and not family.caches_norms)) and not guards.tensor_obstacle(x)


def norm(self: Any, site: Site, hidden_states: Tensor) -> Any:
    if guards.weight_obstacle(self) or not _norm_fits(self, site.family, hidden_states):
        return type(self).forward(self, hidden_states)
    return rms_norm(hidden_states, self.weight, self.variance_epsilon, casting_mode=site.family.casting)


def projection(self: Any, recipe: Recipe, input: Tensor) -> Any:
    if type(self) is not nn.Linear or guards.weight_obstacle(self) or not guards.quantizes(input, self):
        return type(self).forward(self, input)
    return project(autocast_operand(input), (self.weight,), joined_bias(self), recipe)


def mlp_obstacle(self: Any) -> str | None:
    return guards.linear_obstacle(self, "gate_proj", "up_proj") or guards.linear_obstacle(self, "down_proj")


def mlp(self: Any, site: Site, x: Tensor) -> Any:
    if guards.activation_obstacle(self):
        return type(self).forward(self, x)
    if site.recipe is not None:
        gate, up, down = self.gate_proj, self.up_proj, self.down_proj
        if not mlp_obstacle(self) and guards.quantizes(x, gate, down):
            weights, biases = (gate.weight, up.weight, down.weight), (joined_bias(gate, up), joined_bias(down))
            return gated_mlp(autocast_operand(x), weights, biases, site.recipe)
    elif guards.trains(x) and not mlp_obstacle(self):
        parameters = (*linear_parameters(self.gate_proj, self.up_proj), *linear_parameters(self.down_proj))
        return SwigluMlp.apply(autocast_operand(x), *parameters)
    gate, up = self.gate_proj(x), self.up_proj(x)
    fits = gate.dtype == up.dtype and not (guards.tensor_obstacle(gate) or guards.tensor_obstacle(up))
    return self.down_proj(swiglu(gate, up) if fits else self.act_fn(gate) * up)


def layer_obstacle(self: Any) -> str | None:
    return guards.child_obstacle(self, "input_layernorm") or guards.child_obstacle(self, "post_attention_layernorm")


def layer(self: Any, site: Site, /, *args: Any, **kwargs: Any) -> Any:
    kwargs = {"attention_mask": None, **site.by_name(args, kwargs)}
    x, family = kwargs.pop("hidden_states"), site.family
    first, second = self.input_layernorm, self.post_attention_layernorm
    if layer_obstacle(self) or not (_norm_fits(first, family, x) and _norm_fits(second, family, x)):
        return type(self).forward(self, x, **kwargs)
    normed, residual = NormAndResidual.apply(x, first.weight, first.variance_epsilon, family.casting)
    attended, _ = self.self_attn(hidden_states=normed, **kwargs)
    normed, residual = add_rms_norm(
        attended, residual, second.weight, second.variance_epsilon, casting_mode=family.casting
    )
    output = self.mlp(normed)
    return residual + (output[0] if family.returns_weights else output)
