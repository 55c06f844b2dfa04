"""The forwards that `patch` sets. Each takes the stock route for whatever its guards do not clear."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from warpsmith.hf import guards
from warpsmith.hf.families import Family, Site
from warpsmith.hf.fused import NormAndResidual, QkvProjection, SwigluMlp
from warpsmith.ops.activation import swiglu
from warpsmith.ops.linear_cross_entropy import linear_cross_entropy
from warpsmith.ops.norm import add_rms_norm, rms_norm
from warpsmith.ops.rope import rope
from warpsmith.ops.tensors import autocast_operand, is_autocasting


def _parameters(*linears: Any) -> list[Tensor | None]:
    return [autocast_operand(getattr(linear, name)) for name in ("weight", "bias") for linear in linears]


def _by_name(site: Site, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """All of a call's arguments as keywords, since their names differ between releases of transformers."""
    names = site.parameters[:-1]
    if len(args) > len(names):
        raise TypeError(f"forward() got {len(args)} positional arguments, expected at most {len(names)}")
    return dict(**{names[index]: value for index, value in enumerate(args)}, **kwargs)


def _norm_fits(norm: Any, x: Tensor) -> bool:
    # The stock norm promotes to a wider weight's dtype. Under autocast the next matmul narrows that again.
    return not guards.tensor_obstacle(x) and (norm.weight.dtype == x.dtype or is_autocasting(x))


def _trains(x: Tensor) -> bool:
    # Joining weights pays only with a backward pass; in generation it would cost more than the matmul.
    return torch.is_grad_enabled() and x.dim() == 3 and not guards.tensor_obstacle(x)


def norm(self: Any, _site: Site, hidden_states: Tensor) -> Any:
    if guards.weight_obstacle(self) or not _norm_fits(self, hidden_states):
        return type(self).forward(self, hidden_states)
    return rms_norm(hidden_states, self.weight, self.variance_epsilon, casting_mode="llama")


def mlp_obstacle(self: Any) -> str | None:
    return guards.linear_obstacle(self, "gate_proj", "up_proj") or guards.linear_obstacle(self, "down_proj")


def mlp(self: Any, _site: Site, x: Tensor) -> Any:
    if guards.activation_obstacle(self):
        return type(self).forward(self, x)
    if _trains(x) and not mlp_obstacle(self):
        parameters = (*_parameters(self.gate_proj, self.up_proj), *_parameters(self.down_proj))
        return SwigluMlp.apply(autocast_operand(x), *parameters)
    gate, up = self.gate_proj(x), self.up_proj(x)
    fits = gate.dtype == up.dtype and not (guards.tensor_obstacle(gate) or guards.tensor_obstacle(up))
    return self.down_proj(swiglu(gate, up) if fits else self.act_fn(gate) * up)


def attention_obstacle(self: Any) -> str | None:
    return guards.linear_obstacle(self, "q_proj", "k_proj", "v_proj")


def _rotation_fits(x: Tensor, cos: Tensor, sin: Tensor) -> bool:
    if cos.requires_grad or sin.requires_grad or guards.tensor_obstacle(x) or guards.tensor_obstacle(cos):
        return False
    return cos.shape[-2] == x.shape[-2] and (cos.dtype == x.dtype or is_autocasting(x))


def _rotated_heads(self: Any, family: Family, x: Tensor, cos: Tensor, sin: Tensor) -> Any:
    if _trains(x) and not attention_obstacle(self):
        rotates = not family.normalises_qk and _rotation_fits(x, cos, sin)
        tables = (cos, sin) if rotates else (None, None)
        parameters = _parameters(self.q_proj, self.k_proj, self.v_proj)
        q, k, v = QkvProjection.apply(autocast_operand(x), *tables, self.head_dim, *parameters)
        if rotates:
            return q, k, v
    else:
        projections = (self.q_proj, self.k_proj, self.v_proj)
        q, k, v = (linear(x).unflatten(-1, (-1, self.head_dim)).transpose(1, 2) for linear in projections)
    if family.normalises_qk:
        q = self.q_norm(q.transpose(1, 2)).transpose(1, 2)
        k = self.k_norm(k.transpose(1, 2)).transpose(1, 2)
    rotate = rope if _rotation_fits(q, cos, sin) else family.modeling.apply_rotary_pos_emb
    return *rotate(q, k, cos, sin), v


def attention(self: Any, site: Site, /, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
    family, kwargs = site.family, _by_name(site, args, kwargs)
    hidden_states, attention_mask = kwargs.pop("hidden_states"), kwargs.pop("attention_mask", None)
    q, k, v = _rotated_heads(self, family, hidden_states, *kwargs.pop("position_embeddings"))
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


def layer_obstacle(self: Any) -> str | None:
    return guards.norm_obstacle(self, "input_layernorm") or guards.norm_obstacle(self, "post_attention_layernorm")


def layer(self: Any, site: Site, /, *args: Any, **kwargs: Any) -> Any:
    kwargs = {"attention_mask": None, **_by_name(site, args, kwargs)}
    hidden_states = kwargs.pop("hidden_states")
    first, second = self.input_layernorm, self.post_attention_layernorm
    if layer_obstacle(self) or not (_norm_fits(first, hidden_states) and _norm_fits(second, hidden_states)):
        return type(self).forward(self, hidden_states, **kwargs)
    normed, residual = NormAndResidual.apply(hidden_states, first.weight, first.variance_epsilon)
    attended, _ = self.self_attn(hidden_states=normed, **kwargs)
    normed, residual = add_rms_norm(
        attended, residual, second.weight, second.variance_epsilon, casting_mode="llama"
    )
    return residual + self.mlp(normed)


def _fused_loss(head: Any, hidden: Tensor, labels: Any, kwargs: dict[str, Any]) -> Any:
    ignore_index = kwargs.get("ignore_index", -100)
    items = kwargs.get("num_items_in_batch")
    target = kwargs.get("shift_labels")
    if target is None:
        target = F.pad(labels[..., 1:], (0, 1), value=ignore_index)
    return linear_cross_entropy(
        hidden.flatten(0, -2),
        head.weight,
        target.to(hidden.device).flatten(),
        bias=head.bias,
        ignore_index=ignore_index,
        reduction="mean" if items is None else "sum",
        divisor=items,
    )


def _kept_positions(modeling: Any, hidden: Tensor, keep: int | Tensor) -> Any:
    if hasattr(modeling, "slice_logits_to_keep"):
        return modeling.slice_logits_to_keep(hidden, keep)
    return hidden[:, keep] if isinstance(keep, Tensor) else hidden[:, -keep:]


def causal_lm(self: Any, site: Site, /, *args: Any, skip_logits: bool | None = None, **kwargs: Any) -> Any:
    """The stock forward, with `skip_logits`: compute the loss without the logits, and return None for them.

    None, the default, means "in training mode, when there are labels".
    """
    kwargs = _by_name(site, args, kwargs)
    labels = kwargs.get("labels")
    if skip_logits and labels is None and kwargs.get("shift_labels") is None:
        raise ValueError("skip_logits is True, expected labels or shift_labels with it")
    if skip_logits is None:
        skip_logits = self.training and labels is not None
    if not skip_logits or guards.loss_obstacle(self):
        return type(self).forward(self, **kwargs)

    kwargs.pop("labels", None)
    keep, return_dict = kwargs.pop("logits_to_keep", 0), kwargs.pop("return_dict", None)
    modeling, outputs = site.family.modeling, self.model(**kwargs, return_dict=True)
    loss = _fused_loss(self.lm_head, _kept_positions(modeling, outputs.last_hidden_state, keep), labels, kwargs)
    others = {name: value for name, value in outputs.items() if name != "last_hidden_state"}
    if self.config.return_dict if return_dict is None else return_dict:
        return modeling.CausalLMOutputWithPast(loss=loss, **others)
    return loss, None, *others.values()  # The rest keep their stock places.
