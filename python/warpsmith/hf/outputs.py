"""transformers' output classes, with two more fields."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from warpsmith.hf.forwards.loss import METRICS

_SUBCLASSES: dict[type, type] = {}


def _rebuild(stock: type, values: dict[str, Any]) -> Any:
    return with_metrics(stock)(**values)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _define(stock: type) -> None:
    if stock not in _SUBCLASSES:
        name, fields = f"{stock.__name__}AndMetrics", [(metric, Tensor | None, None) for metric in METRICS]
        namespace = {"__module__": __name__, "__reduce__": lambda self: (_rebuild, (stock, dict(self)))}
        _SUBCLASSES[stock] = dataclasses.make_dataclass(name, fields, bases=(stock,), namespace=namespace)


def with_metrics(stock: type) -> type:
    """A subclass of `stock` whose last fields are `METRICS`."""
    _define(stock)
    return _SUBCLASSES[stock]  # The compiler can guard a class that it looks up, but not one that it is handed.
