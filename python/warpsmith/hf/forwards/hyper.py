"""DeepSeek-V4's hyper-connections, the layer that they are in, and its hyper head."""

from typing import Any

import torch
from torch import Tensor

from warpsmith import mhc
from warpsmith._core.limits import MAX_STREAMS
from warpsmith.hf import guards
from warpsmith.hf.checkpointing import checkpointed, stock_forward
from warpsmith.hf.parts import HyperHead
from warpsmith.hf.sites import Site, site_of

_CONNECTIONS = ("attn_hc", "ffn_hc")
#: What a layer hands its attention even when it was not given them, in releases where it names them.
_ALWAYS_PASSED = ("attention_mask", "position_ids", "position_embeddings")


def mixer_obstacle(self: Any, site: Site) -> str | None:
    if self.hc_mult > MAX_STREAMS:
        return f"has {self.hc_mult} streams, and the ops take {MAX_STREAMS}"
    norm = self.input_norm
    if type(norm) is not site.modeling.DeepseekV4UnweightedRMSNorm:
        return f"input_norm is a {type(norm).__name__}"
    if obstacle := guards.skip_obstacle(norm):
        return f"input_norm {obstacle}"
    for name in site.kind.weights:
        if obstacle := guards.weight_obstacle(self, name):
            return obstacle
    return None


def _fits(streams: Tensor) -> bool:
    return streams.dim() == 4 and not guards.tensor_obstacle(streams)


def _operands(self: Any, site: Site) -> dict[str, Any]:
    fn, scale, base = (getattr(self, name) for name in site.kind.weights)
    norm = self.input_norm
    eps = norm.variance_epsilon if hasattr(norm, "variance_epsilon") else norm.eps
    return {"fn": fn, "scale": scale, "base": base, "rms_eps": eps}


def _pre(self: Any, site: Site, streams: Tensor) -> Any:
    eps, repeat = self.hc_eps, max(self.hc_sinkhorn_iters, 1)
    return mhc.pre(streams, **_operands(self, site), pre_eps=eps, sinkhorn_eps=eps, post_mult=2.0, repeat=repeat)


def mixer(self: Any, site: Site, /, *args: Tensor, **kwargs: Tensor) -> Any:
    """A connection, or the head."""
    streams = site.only_argument(args, kwargs)
    if not _fits(streams) or mixer_obstacle(self, site):
        return type(self).forward(self, streams)
    if type(site.kind) is HyperHead:
        return mhc.head(streams, **_operands(self, site), pre_eps=self.eps)
    mixed = _pre(self, site, streams)
    return mixed.post, mixed.comb, mixed.layer_input


def layer_obstacle(self: Any) -> str | None:
    for name in _CONNECTIONS:
        if obstacle := guards.child_obstacle(self, name, weight=None):
            return obstacle
        child = getattr(self, name)
        if obstacle := mixer_obstacle(child, site_of(child)):
            return f"{name}{'.' if obstacle.startswith('input_norm') else ' '}{obstacle}"
    return None


def _post(branch: Tensor, mixed: Any) -> Tensor:
    dtype = torch.promote_types(branch.dtype, mixed.residual.dtype)
    return mhc.post(branch, mixed.residual.to(dtype), mixed.post, mixed.comb)


@checkpointed
def layer(self: Any, site: Site, /, *args: Any, **kwargs: Any) -> Any:
    kwargs = site.by_name(args, kwargs)
    streams, input_ids = kwargs.pop("hidden_states"), kwargs.pop("input_ids", None)
    if not _fits(streams) or layer_obstacle(self):
        return stock_forward(self, site)(self, streams, input_ids=input_ids, **kwargs)
    kwargs = {name: None for name in _ALWAYS_PASSED if name in site.parameters} | kwargs
    mixed = _pre(self.attn_hc, site_of(self.attn_hc), streams)
    normed = self.input_layernorm(mixed.layer_input)
    # As the stock layer passes it, for hooks that read their arguments.
    if "position_embeddings" in site.parameters:
        attended, _ = self.self_attn(hidden_states=normed, **kwargs)
    else:
        attended, _ = self.self_attn(normed, **kwargs)
    mixed = _pre(self.ffn_hc, site_of(self.ffn_hc), _post(attended, mixed))
    return _post(self.mlp(self.post_attention_layernorm(mixed.layer_input), input_ids=input_ids), mixed)
