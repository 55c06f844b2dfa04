"""Mixture-of-experts modules, with parameters named and laid out as transformers has them."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from warpsmith import routing
from warpsmith._core.hooks import SpreadExperts
from warpsmith._core.limits import require_within
from warpsmith.layers.moe import moe
from warpsmith.layers.recipe import Recipe, precision_for, resolve
from warpsmith.ops.glu import Glu


class Experts(nn.Module):
    """The parameters of `warpsmith.moe`, for use behind any router."""

    expert_parallel: SpreadExperts | None = None  # `shard_experts` sets it.

    def __init__(
        self,
        hidden_size: int,
        expert_size: int,
        num_experts: int,
        *,
        bias: bool = False,
        glu: Glu | None = None,
        finalize: str = "gather",
        precision: str | Recipe = "bf16",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        resolve("Experts", precision)
        self.glu, self.finalize, self.precision = glu or Glu(), finalize, precision

        def parameter(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(num_experts, *shape, device=device, dtype=dtype))

        self.gate_up_proj = parameter(2 * expert_size, hidden_size)
        self.down_proj = parameter(hidden_size, expert_size)
        self.gate_up_proj_bias = parameter(2 * expert_size) if bias else None
        self.down_proj_bias = parameter(hidden_size) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws each expert as `nn.Linear` would."""
        for weight, bias in ((self.gate_up_proj, self.gate_up_proj_bias), (self.down_proj, self.down_proj_bias)):
            bound = 1 / math.sqrt(max(weight.shape[-1], 1))
            nn.init.uniform_(weight, -bound, bound)
            if bias is not None:
                nn.init.uniform_(bias, -bound, bound)

    def forward(self, x: Tensor, expert_ids: Tensor, expert_weights: Tensor) -> Tensor:
        return moe(
            x,
            self.gate_up_proj,
            self.down_proj,
            expert_ids,
            expert_weights,
            precision=precision_for(self, self.precision),
            gate_up_bias=self.gate_up_proj_bias,
            down_bias=self.down_proj_bias,
            glu=self.glu,
            finalize=self.finalize,
            parallel=self.expert_parallel,
        )

    def extra_repr(self) -> str:
        experts, hidden, width = self.down_proj.shape
        return f"hidden_size={hidden}, expert_size={width}, num_experts={experts}, precision={self.precision}"


class MoE(nn.Module):
    """A linear router and its experts. `scoring` and `normalize` are `routing.gate`'s; the rest go to `Experts`."""

    def __init__(
        self,
        hidden_size: int,
        expert_size: int,
        num_experts: int,
        top_k: int,
        *,
        scoring: str = "softmax",
        normalize: bool = True,
        **options: Any,
    ) -> None:
        super().__init__()
        require_within("MoE", "top_k", top_k, num_experts, 1)
        self.top_k, self.scoring, self.normalize = top_k, scoring, normalize
        placement = {name: options.get(name) for name in ("device", "dtype")}
        self.gate = nn.Linear(hidden_size, num_experts, bias=False, **placement)
        self.experts = Experts(hidden_size, expert_size, num_experts, **options)

    def forward(self, x: Tensor, *, return_logits: bool = False) -> Tensor | tuple[Tensor, Tensor]:
        """With `return_logits`, also returns the router's `[tokens, E]` logits, for a balance loss."""
        tokens = x.reshape(-1, x.shape[-1])
        logits = self.gate(tokens)
        ids, weights = routing.gate(logits, self.top_k, scoring=self.scoring, normalize=self.normalize)
        y: Tensor = self.experts(tokens, ids, weights).view(x.shape)
        return (y, logits) if return_logits else y

    def extra_repr(self) -> str:
        return f"top_k={self.top_k}, scoring={self.scoring!r}, normalize={self.normalize}"
