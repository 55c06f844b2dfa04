"""Makes the plan of a backbone's forward pass from its arguments, and from what its loss reads."""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from warpsmith._core.tensors import product_dtype
from warpsmith.hf import guards, plan_guards, steps
from warpsmith.hf.likeness import Likeness
from warpsmith.hf.masks import PlannedMask
from warpsmith.hf.pending_cache import Updates
from warpsmith.hf.sites import Site
from warpsmith.layers.dense_masks import Intervals
from warpsmith.layers.graphs import MIN_LAYERS, Graphs, filled
from warpsmith.layers.plan import Batch, Plan, Sharing
from warpsmith.layers.transfers import Arriving
from warpsmith.ops.attention import MAX_HEAD_SIZE, is_tuned

_PLAIN_ARGUMENTS = {"config", "inputs_embeds", "attention_mask", "position_ids", *guards.CACHES}


@dataclass
class Labels:
    """What a loss tells the backbone before it, and learns from its plan."""

    #: The positions whose hidden state it reads, in any shape that has B * T of them. None stands for all.
    read: Tensor | None
    #: Nobody else can get at the hidden states, as the reader of a model's logits can.
    are_private: bool
    #: False for a call without labels, whose caller may or may not make a loss of the logits.
    is_loss: bool
    #: Gives those among the flattened tokens, if the plan can find them and they are worth picking out.
    rows: Callable[[], Tensor | None] = lambda: None


_labels: ContextVar[Labels | None] = ContextVar("labels", default=None)


@contextmanager
def labelled(read: Tensor | None, are_private: bool = False, is_loss: bool = True) -> Iterator[Labels]:
    token = _labels.set(labels := Labels(read, are_private, is_loss))
    try:
        yield labels
    finally:
        _labels.reset(token)


def _pooled_positions(x: Tensor, ids: Tensor | None, pad: int | None) -> Tensor:
    """transformers' classifiers go by the last id that is not `pad`, and never by the mask."""
    places = torch.arange(x.shape[1], device=x.device).expand(x.shape[:2])
    candidates = places if ids is None or pad is None else places * (ids.to(x.device) != pad)
    return places == candidates.amax(1, keepdim=True)


def _head_sizes(attention: Any) -> tuple[int, int]:
    size = attention.__dict__.get("qk_head_dim") or attention.head_dim
    return size, attention.__dict__.get("v_head_dim", size)


def has_loss() -> bool:
    """Whether a loss is waiting for the backbone that is being called."""
    return (labels := _labels.get()) is not None and labels.is_loss


class Planner:
    """Plans one call of a backbone, when its stock forward asks for the first mask."""

    def __init__(self, backbone: Any, site: Site, arguments: dict[str, Any]) -> None:
        self.backbone, self.site, self.arguments = backbone, site, arguments
        self.layers = list(backbone.layers._modules.values())
        self.is_decided, self.is_ours = False, True
        self.plan: Plan | None = None
        self.updates: Updates | None = None
        self.graphs: Graphs | None = None
        self.likeness = Likeness()
        #: A 4-D mask serves every kind of layer.
        self._only_mask: PlannedMask | None = None

    def _asks_for(self, name: str) -> bool:
        return bool(self.arguments.get(name, getattr(self.backbone.config, name, False)))

    @functools.cached_property
    def _shows_padding(self) -> bool:
        """Whether the caller gets router logits with padding among them, and may train on them all."""
        is_private = (labels := _labels.get()) is not None and labels.are_private
        may_train = torch.is_grad_enabled() and not is_private and self._asks_for("output_router_logits")
        return may_train and self.arguments.get("attention_mask") is not None

    @functools.cached_property
    def _may_compact(self) -> bool:
        if not self.site.kind.compacts:  # Before the walk over its layers.
            return False
        # Hidden states that were put back in their rows would be copies, which the loss's gradient does not reach.
        if torch.is_grad_enabled() and self._asks_for("output_hidden_states"):
            return False
        return not (self._shows_padding or plan_guards.compaction_obstacle(self.site, self._token_modules))

    @functools.cached_property
    def _token_modules(self) -> list[Any]:
        return plan_guards.token_modules(self.backbone, self.likeness.unlike(self.layers))

    def _suits_graphs(self, device: torch.device) -> bool:
        # In a recipe only the few unquantized layers could share a graph.
        repays = len(self.layers) >= MIN_LAYERS and not (self.site.recipe or guards.is_replica(self.backbone))
        return repays and self.is_ours and device.type == "cuda"

    def _filled(self, device: torch.device, tokens: int) -> int:
        """The same with `leave=["graphs"]`, which changes no bit."""
        more = filled(tokens, list(self.layers[-1].parameters())) if self._suits_graphs(device) else tokens
        return more if more > tokens and steps.is_whole(self.layers[-1]) else tokens

    def _read_positions(self, x: Tensor) -> Tensor | None:
        """`[B, T]`, if it is known which a loss reads."""
        if (labels := _labels.get()) is None and self.site.kind.is_pooled:
            pad = getattr(self.backbone.config, "pad_token_id", None)
            return _pooled_positions(x, self.arguments.get("input_ids"), pad)
        is_known = labels is not None and labels.read is not None and labels.read.numel() == x.shape[:2].numel()
        return labels.read.reshape(x.shape[:2]) if is_known else None  # type: ignore[union-attr]

    def _choose_kernel(self, x: Any) -> bool:
        """Whether any takes a pass over these embeddings."""
        if x is None or guards.tensor_obstacle(x) or not x.numel():
            return False
        attentions, dtype = plan_guards.attentions(self.layers), product_dtype(x)
        sizes = set(map(_head_sizes, attentions))
        if not sizes or max(map(max, sizes)) > MAX_HEAD_SIZE:
            return False
        self.is_ours = x.is_cpu or all(is_tuned(x.device, dtype, *pair) for pair in sizes)
        if self.is_ours:
            return True
        config, is_plain = self.backbone.config, all(qk == v and qk % 8 == 0 for qk, v in sizes)
        has_extras = hasattr(attentions[0], "sinks") or getattr(config, "attn_logit_softcapping", None)
        is_chunked = getattr(config, "attention_chunk_size", None)
        return is_plain and dtype.itemsize == 2 and not (has_extras or is_chunked)

    def _read(self, x: Tensor, given: dict[str, Any], read: Tensor | None) -> Batch:
        """Documents are those that transformers would find, and those of `cu_seq_lens_q`."""
        config, arguments, mask = self.backbone.config, self.arguments, given.get("attention_mask")
        positions, own = given.get("position_ids"), arguments.get("position_ids")
        restarts = positions is not None and mask is None and not guards.has_cache(given)
        if own is not None and own.dim() == 2 and plan_guards.is_flash(config):
            positions, restarts = own, mask is None
        reach = min(
            getattr(config, name, None) or x.shape[1] for name in ("sliding_window", "attention_chunk_size")
        )
        may_share = self.is_ours and len(x) > 1 and reach >= x.shape[1] and (own is None or own.dim() == 2)
        if mask is None and read is None and has_loss():  # Then there may be nothing to wait for.
            may_share = False
        return Batch.read(
            (x.shape[0], x.shape[1]),
            mask,
            read,
            None if own is None else own if own.dim() == 2 else positions,
            restarts and own is not None,
            arguments.get("cu_seq_lens_q"),
            arguments.get("input_ids") if may_share and self.site.kind.compacts else None,
        )

    def _only_head_needs_labels(self, mask: Tensor | None) -> bool:
        """With whole rows, the layers can start before the host has seen any of the batch."""
        labels, layouts = _labels.get(), (mask, *map(self.arguments.get, ("position_ids", "cu_seq_lens_q")))
        return labels is not None and labels.is_loss and not labels.are_private and all(x is None for x in layouts)

    def _decide(self, given: dict[str, Any]) -> None:
        x: Any = given.get("inputs_embeds")
        backbone, mask = self.backbone, given.get("attention_mask")
        if not (given.keys() <= _PLAIN_ARGUMENTS and self._choose_kernel(x)):
            return
        if mask is not None and mask.shape != x.shape[:2]:
            return
        labels, read = _labels.get(), self._read_positions(x)
        filling, size = functools.cache(functools.partial(self._filled, x.device)), x.shape[:2].numel()
        # Asked before the wait, while the device still has work.
        compacts = (
            (mask is not None or filling(size) > size)
            and (labels is None or read is not None)
            and self._may_compact
        )
        late = Arriving(read) if read is not None and self._only_head_needs_labels(mask) else None
        batch = self._read(x, given, None if late else read)
        sharing = Sharing.find(batch) if compacts or mask is None else None
        if sharing and (not self._may_compact or plan_guards.sharing_obstacle(backbone, self._token_modules)):
            sharing = None
        plan = Plan(batch, x.device, compacts, sharing, filling)
        if labels is not None:
            labels.rows = lambda: plan.labelled_rows(late.wait() if late else batch.labelled)
        if not (self.is_ours or plan.is_documents(bool(getattr(backbone.config, "sliding_window", None)))):
            return
        # A query that sees no key gives zeros, but the eager function spreads it over all keys.
        reads_all = read is None and (labels is not None or not self.site.kind.compacts)
        read_padding = ~batch.present if reads_all or self._shows_padding else batch.live & ~batch.present
        is_blind = backbone.config._attn_implementation == "eager" and read_padding.any()
        if is_blind and not hasattr(plan_guards.attentions(self.layers)[0], "sinks"):
            return
        self._follow(plan)

    def _follow(self, plan: Plan) -> None:
        self.plan, self.updates = plan, Updates(plan) if plan.compacts else None
        if self.site.graphs and self._suits_graphs(plan.device):
            # Only fewer saved activations or a fused loss make up for the graphs' memory.
            self.graphs = Graphs(self.backbone, plan.device, torch.is_grad_enabled() or has_loss())

    def tokens_read(self) -> Tensor | None:
        """The live tokens whose last hidden state is read, unless nearly all may be."""
        labels, backbone = _labels.get(), self.backbone
        if self.plan is None or labels is None or not labels.are_private:
            return None
        is_watched = backbone._forward_hooks or not self.site.kind.compacts or guards.skip_obstacle(backbone.norm)
        return None if is_watched else self.plan.labelled_tokens()

    def from_dense(self, masks: dict[str, Any], x: Any, compacts: bool) -> dict[str, PlannedMask] | None:
        """For masks that the caller has made. Under SDPA, one that is None is causal."""
        self.is_decided, implementation = True, self.backbone.config._attn_implementation
        if not (self._choose_kernel(x) and self.is_ours):
            return None
        if implementation != "sdpa" and (implementation != "eager" or any(m is None for m in masks.values())):
            return None
        shape, labels, read = (x.shape[0], x.shape[1]), _labels.get(), self._read_positions(x)
        found = {name: Intervals.of(mask, *shape) for name, mask in masks.items() if mask is not None}
        dense = {name: intervals for name, intervals in found.items() if intervals is not None}
        if len(dense) < len(found):
            return None
        batch = Batch.read(shape, None, read, None, False, None, None)
        if len(dense) == len(masks):
            batch = batch._replace(present=np.any([intervals.seen for intervals in dense.values()], 0))
        reads_all = self._shows_padding or (labels is not None and read is None)
        if any((intervals.spread & (batch.live | reads_all)).any() for intervals in dense.values()):
            return None
        compacts = compacts and not reads_all and self._may_compact
        self._follow(plan := Plan(batch, x.device, compacts, None))
        if labels is not None:
            labels.rows = lambda: plan.labelled_rows(batch.labelled)
        bounds = {
            name: plan.bounds_of(dense[name].bounds) if name in dense else plan.bounds(None, None) for name in masks
        }
        return {name: PlannedMask.of_bounds(each, self.graphs) for name, each in bounds.items()}

    def mask(self, stock: Any, limits: dict[str, str], *args: Any, **given: Any) -> Any:
        if not self.is_decided and not args:
            if (dense := given.get("attention_mask")) is not None and dense.dim() == 4:
                # In a user's own mask, a token that none sees need not be padding.
                planned = self.from_dense({"": dense}, given.get("inputs_embeds"), compacts=False)
                self._only_mask = planned[""] if planned else None
            else:
                self._decide(given)
        self.is_decided = True
        if self.plan is None or self._only_mask:
            return self._only_mask or stock(*args, **given)
        sizes = {name: getattr(self.backbone.config, attribute) for name, attribute in limits.items()}
        if self.is_ours:
            # Later releases of transformers count a packed document's chunks by its positions, not by the row.
            by_positions = hasattr(sys.modules[stock.__module__], "remap_positions_for_packed_sequence")
            bounds = self.plan.bounds(sizes.get("window"), sizes.get("chunk"), by_positions)
            return PlannedMask.of_bounds(bounds, self.graphs)
        return PlannedMask.of_documents(self.plan, sizes.get("window"))
