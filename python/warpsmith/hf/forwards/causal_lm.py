"""The whole model: its head, its loss and a mixture of experts' balance loss."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from warpsmith import routing
from warpsmith.hf import guards
from warpsmith.hf.forwards.loss import Fields, LossRequest, active_head, loss_obstacle
from warpsmith.hf.sites import Site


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


def _losses(self: Any, loss: Tensor, aux_loss: Tensor | None) -> dict[str, Any]:
    if not isinstance(aux_loss, Tensor):
        return {"loss": loss}
    return {"loss": loss + self.router_aux_loss_coef * aux_loss.to(loss.device), "aux_loss": aux_loss}


def _without_logits(self: Any, site: Site, request: LossRequest, kwargs: dict[str, Any]) -> tuple[type, Fields]:
    kwargs.pop("labels", None)
    keep = kwargs.pop("logits_to_keep", 0)
    if "output_router_logits" in site.parameters and kwargs.get("output_router_logits") is None:
        kwargs["output_router_logits"] = self.config.output_router_logits
    modeling, outputs = site.family.modeling, self.model(**kwargs, return_dict=True)
    hidden = _kept_positions(modeling, outputs.last_hidden_state, keep)
    fields = request.of_hidden(hidden, active_head(self), precision=site.recipe or "bf16")
    others = {name: value for name, value in outputs.items() if name != "last_hidden_state"}
    aux_loss = _aux_loss(self, modeling, others.get("router_logits"), kwargs.get("attention_mask"))
    output_class = getattr(modeling, "MoeCausalLMOutputWithPast", None) or modeling.CausalLMOutputWithPast
    return output_class, {**others, **fields, **_losses(self, fields["loss"], aux_loss)}


def _with_logits(self: Any, request: LossRequest, kwargs: dict[str, Any]) -> tuple[type, Fields]:
    """The stock forward, and from its logits what the request adds."""
    if request.changes_loss:
        kwargs.pop("labels", None)
    output = type(self).forward(self, **kwargs, return_dict=True)
    fields = request.of_logits(output.logits)
    losses = _losses(self, fields["loss"], output.get("aux_loss")) if output.loss is None else {"loss": output.loss}
    return type(output), {**dict(output.items()), **fields, **losses}


def causal_lm(self: Any, site: Site, /, *args: Any, skip_logits: bool | None = None, **kwargs: Any) -> Any:
    """The stock forward, with `skip_logits`: compute the loss without the logits, and return None for them.

    None, the default, means "in training mode, when there are labels". `LossRequest` reads further keywords.
    """
    kwargs = site.by_name(args, kwargs)
    request = LossRequest.read(self, kwargs)
    if skip_logits and not request.has_labels:
        raise ValueError("skip_logits is True, expected labels or shift_labels with it")
    if skip_logits is None:
        skip_logits = self.training and request.labels is not None
    skip_logits = skip_logits and not loss_obstacle(self)
    if not skip_logits and not (request.given and request.has_labels):
        return type(self).forward(self, **kwargs)

    return_dict = kwargs.pop("return_dict", None)
    output_class, fields = (
        _without_logits(self, site, request, kwargs) if skip_logits else _with_logits(self, request, kwargs)
    )
    if request.wants_metrics:
        from warpsmith.hf.outputs import with_metrics  # It imports the compiler, which takes seconds.

        output_class = with_metrics(output_class)
    output = output_class(**fields)
    if self.config.return_dict if return_dict is None else return_dict:
        return output
    values, losses = output.to_tuple(), 1 + ("aux_loss" in fields)
    return (*values[:losses], None, *values[losses:]) if skip_logits else values  # All keep their stock places.
