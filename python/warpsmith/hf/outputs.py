"""transformers' output classes, with two more fields."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from warpsmith.hf.forwards.loss import METRICS

_SUBCLASSES: dict[type, type] = {}


def _rebuild(stock: type, values: dict[str, Any]) -> Any:
    return with_metrics(stock)(**values)


def _subclass(stock: type) -> type:
    return dataclasses.make_dataclass(
        f"{stock.__name__}AndMetrics",
        [(name, Tensor | None, None) for name in METRICS],
        bases=(stock,),
        namespace={"__module__": __name__, "__reduce__": lambda self: (_rebuild, (stock, dict(self)))},
    )


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _define(stock: type) -> None:
    if stock not in _SUBCLASSES:
        _SUBCLASSES[stock] = _subclass(stock)


def with_metrics(stock: type) -> type:
    """A subclass of `stock` whose last fields are `METRICS`."""
    _define(stock)
    return _SUBCLASSES[stock]  # The compiler can guard a class that it looks up, but not one that it is handed.
