"""The next-token loss that a call asks for, and the head that it may be fused with."""

from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

from warpsmith._core.tensors import KERNEL_DTYPES, any_dtensor, autocast_operand
from warpsmith.hf import guards
from warpsmith.hf.forwards import adapted_head
from warpsmith.hf.planner import Labels
from warpsmith.hf.projections import is_peft
from warpsmith.layers.head_cross_entropy import linear_cross_entropy
from warpsmith.layers.recipe import Recipe
from warpsmith.ops.cross_entropy import cross_entropy

#: Those of a model's output.
Fields = dict[str, Any]

METRICS = ("token_accuracy", "predicted_tokens")
# The keywords that the patched forward adds, under Liger's names, and those of the ops.
_LOSS_OPTIONS = {
    "ce_weight": "weight",
    "label_smoothing": "label_smoothing",
    "lse_square_scale": "z_loss",
    "use_token_scaling": "use_token_scaling",
}
_METRIC_OPTIONS = {f"return_{name}": f"return_{name}" for name in METRICS}
_OPTIONS = _LOSS_OPTIONS | _METRIC_OPTIONS


def _split_head_loss(hidden: Tensor, head_weight: Any, **options: Any) -> Any:
    """Every rank has all of `hidden`, and gets plain results."""
    from torch.distributed.tensor import DTensor

    whole = DTensor.from_local(autocast_operand(hidden), head_weight.device_mesh)
    results = linear_cross_entropy(whole, head_weight, **options)
    return tree_map_only(DTensor, lambda x: x.to_local().clone(), results)  # Models add to their loss in place.


@dataclass
class LossRequest:
    labels: Any
    shift_labels: Any
    ignore_index: int
    items: Tensor | int | None
    #: The added keywords that are not off.
    given: dict[str, Any]
    #: Keywords that only the fused loss has a use for.
    tuning: dict[str, Any]
    #: What the backbone is told of the labels, and finds.
    planned: Labels | None = None

    @staticmethod
    def read(model: Any, kwargs: dict[str, Any]) -> "LossRequest":
        """From a forward's keywords. A `loss_function` of the model's own is left to read the loss's options."""
        options = {name: kwargs.get(name) for name in (_OPTIONS if has_stock_loss(model) else _METRIC_OPTIONS)}
        accum_dtype = kwargs.get("accum_dtype")
        return LossRequest(
            kwargs.get("labels"),
            kwargs.get("shift_labels"),
            kwargs.get("ignore_index", -100),
            kwargs.get("num_items_in_batch"),
            {name: value for name, value in options.items() if isinstance(value, Tensor) or value},
            {} if accum_dtype is None else {"accum_dtype": accum_dtype},
        )

    @property
    def has_labels(self) -> bool:
        return self.labels is not None or self.shift_labels is not None

    @property
    def changes_loss(self) -> bool:
        return any(name in _LOSS_OPTIONS for name in self.given)

    @property
    def wants_metrics(self) -> bool:
        return any(name in _METRIC_OPTIONS for name in self.given)

    @property
    def target(self) -> Any:
        if self.shift_labels is not None:
            return self.shift_labels
        return F.pad(self.labels[..., 1:], (0, 1), value=self.ignore_index)

    def positions_read(self, logits_to_keep: Any) -> Tensor | None:
        """Those whose logits the loss reads. None if it cannot tell."""
        keeps_all = logits_to_keep is None or (isinstance(logits_to_keep, int) and logits_to_keep == 0)
        return self.target != self.ignore_index if keeps_all else None

    def _arguments(self, like: Tensor) -> dict[str, Any]:
        return {
            "target": self.target.to(like.device).flatten(),
            "ignore_index": self.ignore_index,
            "reduction": "mean" if self.items is None else "sum",
            **{_OPTIONS[name]: value for name, value in self.given.items()},
        }

    def _fields(self, result: Any) -> Fields:
        if not self.wants_metrics:
            return {"loss": result}
        return {name: getattr(result, name) for name in ("loss", *METRICS)}

    def _labelled(self, hidden: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """The rows that the loss reads, if the plan has found them."""
        hidden, rows = hidden.flatten(0, -2), None if self.planned is None else self.planned.rows()
        if rows is None or len(hidden) != len(target) or self.wants_metrics:
            return hidden, target
        rows = rows.to(hidden.device)
        return hidden.index_select(0, rows), target.index_select(0, rows)

    def of_adapted(self, logits: adapted_head.AdaptedLogits, recipe: Recipe | None) -> Fields:
        """The loss of a head with adapters. Only the added keywords need all of its logits."""
        if self.given:
            return self.of_logits(logits.tensor())
        hidden, target = self._labelled(logits.hidden, self.target.to(logits.hidden.device).flatten())
        items = (target != self.ignore_index).sum().clamp(min=1) if self.items is None else self.items
        items = items.to(hidden.device) if isinstance(items, Tensor) else items
        return {"loss": logits.summed_loss(hidden, target, recipe, self.ignore_index) / items}

    def of_hidden(self, hidden: Tensor, head_weight: Tensor, bias: Tensor | None, **options: Any) -> Fields:
        """The loss and the metrics, without the logits. `options` go to `linear_cross_entropy`."""
        options = {**self._arguments(hidden), **self.tuning, **options}
        hidden, options["target"] = self._labelled(hidden, options["target"])
        loss = _split_head_loss if any_dtensor(head_weight) else linear_cross_entropy
        return self._fields(loss(hidden, head_weight, bias=bias, divisor=self.items, **options))

    def of_logits(self, logits: Tensor) -> Fields:
        """The same from the logits, which are widened as in the stock loss."""
        fields = self._fields(cross_entropy(logits.flatten(0, -2).float(), **self._arguments(logits)))
        if self.items is not None:
            items = self.items.to(logits.device) if isinstance(self.items, Tensor) else self.items
            fields["loss"] = fields["loss"] / items
        return fields


def _head_owner(model: Any) -> tuple[Any, str]:
    """The parent and the name of the module that makes the logits. PEFT's `modules_to_save` keeps several."""
    head = model.lm_head
    is_wrapper = (type(head).__module__, type(head).__name__) == ("peft.utils.other", "ModulesToSaveWrapper")
    if not is_wrapper or guards.skip_obstacle(head):
        return model, "lm_head"
    active = head.active_adapters
    if head.disable_adapters or not active or any(name not in head.modules_to_save for name in active):
        return head, "original_module"
    return head.modules_to_save, active[0]


def active_head(model: Any) -> Any:
    owner, name = _head_owner(model)
    return getattr(owner, name)


def has_stock_loss(model: Any) -> bool:
    from transformers.loss.loss_utils import ForCausalLMLoss

    return model.loss_function is ForCausalLMLoss


def head_obstacle(model: Any) -> str | None:
    if is_peft(model.lm_head, "Linear"):
        return adapted_head.obstacle(model.lm_head)
    if not (obstacle := guards.linear_obstacle(*_head_owner(model))):
        return None
    head = active_head(model)
    is_split = guards.SPLIT_MARK in head.__dict__ and head.weight.dtype in KERNEL_DTYPES
    return None if guards.is_fsdp_linear(head) or (is_split and not guards.skip_obstacle(head)) else obstacle
