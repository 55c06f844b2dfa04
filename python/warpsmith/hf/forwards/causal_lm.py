"""The whole model. Its stock forward runs, with another head and another loss."""

import functools
from typing import Any

import torch

from warpsmith.hf import clients, guards
from warpsmith.hf.deferred import DeferredLogits, StandIn
from warpsmith.hf.forwards.adapted_head import AdaptedLogits
from warpsmith.hf.forwards.balance import balanced_forward
from warpsmith.hf.forwards.loss import METRICS, Fields, LossRequest, active_head, has_stock_loss, head_obstacle
from warpsmith.hf.planner import has_loss, labelled
from warpsmith.hf.projections import is_peft
from warpsmith.hf.sites import Site
from warpsmith.layers.head_logits import release_copies
from warpsmith.layers.recipe import is_under_fsdp, precision_for


def loss_obstacle(self: Any, site: Site) -> str | None:
    if not has_stock_loss(self):
        return "the model has a loss_function of its own"
    if (inner := site.kind.inner) is None:
        return head_obstacle(self)
    return guards.child_obstacle(self, inner, weight=None) or head_obstacle(getattr(self, inner))


def _deferring(model: Any, inner: str | None) -> dict[str, Any]:
    """The attributes with which a model's forward makes `DeferredLogits`."""
    if inner is None:
        head = active_head(model)
        if not torch.compiler.is_compiling():
            release_copies(head.weight)
        return {"lm_head": functools.partial(AdaptedLogits if is_peft(head, "Linear") else DeferredLogits, head)}
    child = getattr(model, inner)
    return {inner: functools.partial(type(child).forward, StandIn(child, _deferring(child, None)))}


def _run(self: Any, site: Site, request: LossRequest, skip_logits: bool, kwargs: Any) -> tuple[Any, Fields]:
    """The stock output, and the metrics."""
    made: Fields = {}

    def loss_function(logits: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(logits, AdaptedLogits):
            made.update(request.of_adapted(logits, site.recipe))
        elif isinstance(logits, DeferredLogits):
            precision = precision_for(logits.head, site.recipe) or "bf16"
            made.update(logits.apply(functools.partial(request.of_hidden, softcap=logits.cap, precision=precision)))
        else:
            made.update(request.of_logits(logits))
            if request.labels is not None and not request.changes_loss:
                return self.loss_function(logits, *args, **kwargs)
        return made["loss"]

    own = {"loss_function": loss_function, **(_deferring(self, site.kind.inner) if skip_logits else {})}
    labels = request.shift_labels if request.labels is None else request.labels
    output = balanced_forward(self, site)(StandIn(self, own), **{**kwargs, "labels": labels}, return_dict=True)
    return output, {name: made[name] for name in METRICS if made.get(name) is not None}


def _skips_by_default(self: Any, request: LossRequest) -> bool:
    """In evaluation, not where the logits could only be None or no true tensor, or would wait for other ranks."""
    if request.labels is None and not (request.has_labels and clients.follows_liger(self)):
        return False
    if self.training:
        return True
    if torch.compiler.is_compiling() or guards.is_replica(self):
        return False
    return not any(is_under_fsdp(child) or guards.SPLIT_MARK in vars(child) for child in self.children())


def causal_lm(self: Any, site: Site, /, *args: Any, skip_logits: bool | None = None, **kwargs: Any) -> Any:
    """The stock forward, with `skip_logits`: compute the loss without the logits, and make those on first use.

    None, the default, means "when there are labels". `LossRequest` reads further keywords.
    """
    kwargs = site.by_name(args, kwargs)
    request = LossRequest.read(self, kwargs)
    mask: Any = kwargs.get("attention_mask")
    if torch.compiler.is_compiling() or (not request.has_labels and (mask is None or has_loss())):
        return _with_loss(self, site, request, skip_logits, kwargs)
    if not request.has_labels:  # The caller's own loss may read the logits of any position, padding included.
        is_2d = isinstance(mask, torch.Tensor) and mask.dim() == 2
        with labelled(torch.ones_like(mask, dtype=torch.bool) if is_2d else None, is_loss=False):
            return _with_loss(self, site, request, skip_logits, kwargs)
    # Ids cannot be the ignored label, so with `labels=input_ids` the plan need not wait to learn which are.
    reads_all = request.labels is kwargs.get("input_ids", False) and mask is None
    read = request.positions_read(kwargs.get("logits_to_keep")) if has_stock_loss(self) and not reads_all else None
    with labelled(read) as request.planned:
        return _with_loss(self, site, request, skip_logits, kwargs)


def _with_loss(self: Any, site: Site, request: LossRequest, skip_logits: bool | None, kwargs: Any) -> Any:
    if skip_logits is None:
        skip_logits = _skips_by_default(self, request)
    skip_logits = skip_logits and request.has_labels and not loss_obstacle(self, site)
    if not skip_logits and not (request.has_labels and (request.given or clients.follows_liger(self))):
        return type(self).forward(self, **kwargs)

    return_dict = kwargs.pop("return_dict", None)
    output, metrics = _run(self, site, request, skip_logits, kwargs)
    fields = dict(output.items())
    if isinstance(logits := fields.get("logits"), DeferredLogits):
        # `nn.DataParallel` gathers every tensor of the output, which would make the logits in each step.
        fields["logits"] = None if guards.is_replica(self) else logits.for_output()
    if not (self.config.return_dict if return_dict is None else return_dict):
        return *fields.values(), *metrics.values()  # All keep their stock places.
    if request.wants_metrics:
        from warpsmith.hf.outputs import with_metrics  # It imports the compiler, which takes seconds.

        return with_metrics(type(output))(**fields, **metrics)
    return type(output)(**fields)
