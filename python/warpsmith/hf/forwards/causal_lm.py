"""The whole model: its head, its loss and a mixture of experts' balance loss."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from warpsmith import routing
from warpsmith.hf import guards
from warpsmith.hf.sites import Site
from warpsmith.ops.linear_cross_entropy import linear_cross_entropy


def _fused_loss(head: Any, site: Site, hidden: Tensor, labels: Any, kwargs: dict[str, Any]) -> Any:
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
        precision=site.recipe or "bf16",
    )


def _kept_positions(modeling: Any, hidden: Tensor, keep: int | Tensor) -> Any:
    if hasattr(modeling, "slice_logits_to_keep"):
        return modeling.slice_logits_to_keep(hidden, keep)
    return hidden[:, keep] if isinstance(keep, Tensor) else hidden[:, -keep:]


def _balance_loss(router_logits: Sequence[Tensor], experts: int, top_k: int, mask: Tensor | None) -> Tensor:
    """transformers' `load_balancing_loss_func`, with no wait for the host."""
    device = router_logits[0].device
    row_weights = None if mask is None else mask.reshape(-1, 1).to(device, torch.float32)
    counts, probabilities = [], []
    for logits in (layer.to(device) for layer in router_logits):
        ids, _ = routing.gate(logits.detach(), top_k)
        scores = logits.softmax(-1)
        if row_weights is None:
            counts.append(routing.group_count(ids, experts))
        else:
            counts.append((torch.zeros_like(scores).scatter_(1, ids, 1.0) * row_weights).sum(0))
            scores = scores * row_weights
        probabilities.append(scores.sum(0, dtype=torch.float32))
    rows = router_logits[0].shape[0] if row_weights is None else row_weights.sum()
    load, probability = (torch.stack(sums).float().mean(0) / rows for sums in (counts, probabilities))
    return (load * probability).sum() * experts


def _aux_loss(self: Any, modeling: Any, router_logits: Any, mask: Tensor | None) -> Any:
    stock = getattr(modeling, "load_balancing_loss_func", None)
    if stock is None or not router_logits:
        return None
    is_replaced = getattr(stock, "__module__", None) != modeling.__name__ or hasattr(stock, "__wrapped__")
    function = stock if is_replaced or any(map(guards.tensor_obstacle, router_logits)) else _balance_loss
    return function(router_logits, self.num_experts, self.num_experts_per_tok, mask)


def causal_lm(self: Any, site: Site, /, *args: Any, skip_logits: bool | None = None, **kwargs: Any) -> Any:
    """The stock forward, with `skip_logits`: compute the loss without the logits, and return None for them.

    None, the default, means "in training mode, when there are labels".
    """
    kwargs = site.by_name(args, kwargs)
    labels = kwargs.get("labels")
    if skip_logits and labels is None and kwargs.get("shift_labels") is None:
        raise ValueError("skip_logits is True, expected labels or shift_labels with it")
    if skip_logits is None:
        skip_logits = self.training and labels is not None
    if not skip_logits or guards.loss_obstacle(self):
        return type(self).forward(self, **kwargs)

    kwargs.pop("labels", None)
    keep, return_dict = kwargs.pop("logits_to_keep", 0), kwargs.pop("return_dict", None)
    if "output_router_logits" in site.parameters and kwargs.get("output_router_logits") is None:
        kwargs["output_router_logits"] = self.config.output_router_logits
    modeling, outputs = site.family.modeling, self.model(**kwargs, return_dict=True)
    loss = _fused_loss(
        self.lm_head, site, _kept_positions(modeling, outputs.last_hidden_state, keep), labels, kwargs
    )
    losses = {"loss": loss}
    others = {name: value for name, value in outputs.items() if name != "last_hidden_state"}
    aux_loss = _aux_loss(self, modeling, others.get("router_logits"), kwargs.get("attention_mask"))
    if aux_loss is not None:
        losses = {"loss": loss + self.router_aux_loss_coef * aux_loss.to(loss.device), "aux_loss": aux_loss}

    output_class = getattr(modeling, "MoeCausalLMOutputWithPast", None) or modeling.CausalLMOutputWithPast
    output = output_class(**losses, **others)
    if self.config.return_dict if return_dict is None else return_dict:
        return output
    return *losses.values(), None, *output.to_tuple()[len(losses) :]  # The rest keep their stock places.
