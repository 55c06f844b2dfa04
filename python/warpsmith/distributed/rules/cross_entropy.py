"""The rules of cross-entropy, plain and fused. Neither gathers the logits or a head that is sharded by classes.

`function` takes local tensors, and options that tell it which ranks have the rest.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from warpsmith.distributed.rules.split import Operands, Split, divide
from warpsmith.ops.batch_loss import LossOptions, kernel_target

Function = Callable[..., Sequence[Any]]

#: The axes of the logits.
_TOKENS, _CLASSES = "...", "v"


def _labels(target: Tensor, weight: Tensor | None) -> Operands:
    return {"target": (kernel_target(target), _TOKENS), "weight": (weight, "_")}


def _of_shard(options: LossOptions, split: Split, classes: int) -> LossOptions:
    options = options._replace(token_groups=split.groups(_TOKENS))
    if not (groups := split.groups(_CLASSES)):
        return options
    return options._replace(class_groups=groups, first_class=split.span(_CLASSES, classes).start, classes=classes)


def _whole(split: Split, results: Sequence[Any], target: Tensor) -> list[Any]:
    def whole(x: Tensor) -> Tensor:
        return split.result(x, *((_TOKENS, target.shape) if x.dim() else ("", ())), summed=True)

    return [None if x is None else whole(x) for x in results]


@torch.compiler.disable  # type: ignore[untyped-decorator]
def of_logits(
    function: Function, logits: Tensor, target: Tensor, weight: Tensor | None, options: LossOptions
) -> list[Any]:
    if logits.dim() != 2:
        raise ValueError(f"cross_entropy: logits has shape {list(logits.shape)}, expected [rows, classes]")
    split, local = divide("cross_entropy", {"logits": (logits, _TOKENS + _CLASSES)}, _labels(target, weight))
    return _whole(split, function(*local, _of_shard(options, split, logits.shape[1]))[:4], target)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def of_hidden(
    op: str,
    function: Function,
    operands: Sequence[Any],
    target: Tensor,
    weight: Tensor | None,
    options: LossOptions,
) -> list[Any]:
    hidden, head, bias = operands
    named = {"head_weight": (head, _CLASSES + "_"), "hidden": (hidden, _TOKENS + "_"), "bias": (bias, _CLASSES)}
    split, (local_head, rows, local_bias, *labels) = divide(op, named, _labels(target, weight))
    results = function((rows, local_head, local_bias), *labels, _of_shard(options, split, head.shape[0]))
    return _whole(split, results, target)
