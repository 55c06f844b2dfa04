"""What lets a model's stock forward run to its loss without making the logits."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from warpsmith._core.tensors import any_dtensor, product_dtype
from warpsmith.layers.head_logits import Sources, lazy_logits
from warpsmith.layers.recipe import is_under_fsdp


class StandIn:
    """Takes a model's place as `self` in its forward, with a few attributes of its own."""

    _stands_for: Any = None  # torch.compile looks at an instance before `__init__`.

    def __init__(self, model: Any, own: dict[str, Any]) -> None:
        object.__setattr__(self, "_stands_for", model)
        for name, value in own.items():
            object.__setattr__(self, name, value)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stands_for, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._stands_for, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self._stands_for)


def _real(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(_real(item) for item in value)
    return value.tensor() if isinstance(value, _TensorLike) else value


class _TensorLike:
    """Any use as a tensor goes to the one that `tensor` makes."""

    def tensor(self) -> Any:
        raise NotImplementedError

    def __add__(self, other: Any) -> Any:
        return self.tensor() + other

    def __sub__(self, other: Any) -> Any:
        return self.tensor() - other

    def __mul__(self, factor: Any) -> Any:
        return self.tensor() * factor

    def __rmul__(self, factor: Any) -> Any:
        return self * factor

    def __truediv__(self, divisor: Any) -> Any:
        return self.tensor() / divisor

    def __getitem__(self, index: Any) -> Any:
        return self.tensor()[index]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.tensor(), name)

    @classmethod
    def __torch_function__(cls, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.tanh and not kwargs:
            return args[0].tanh()
        return function(*_real(args), **{name: _real(value) for name, value in (kwargs or {}).items()})


class CompiledLogits(_TensorLike):
    """Stands for `LazyLogits` in the output of a compiled graph, which cannot make a subclass of Tensor."""

    def __init__(self, sources: Sources, shape: Any, dtype: torch.dtype) -> None:
        self.sources, self.shape, self.dtype, self.made = sources, shape, dtype, None

    def tensor(self) -> Any:
        if self.made is None:
            self.made = self.sources.logits().to(self.dtype)  # type: ignore[assignment]
        return self.made

    def float(self) -> "CompiledLogits":
        return CompiledLogits(self.sources, self.shape, torch.float32)


def finished(logits: Tensor, scale: float, cap: float | None) -> Tensor:
    logits = logits if scale == 1 else logits * scale
    return logits if cap is None else logits.tanh() * cap


def _logits(
    weight: Any, bias: Any, hidden: Tensor, *, dtype: torch.dtype, scale: float, cap: float | None, is_gone: bool
) -> Tensor:
    """As the stock head made them, whatever autocast says by now."""
    if is_gone:
        raise RuntimeError("FSDP has sharded the head again, so its logits need skip_logits=False in the call")
    parameters = [x.full_tensor() if any_dtensor(x) else x for x in (weight, bias) if x is not None]
    with torch.autocast(hidden.device.type, enabled=False):
        return finished(F.linear(*(x.to(dtype) for x in (hidden, *parameters))), scale, cap)


@dataclass(eq=False)
class DeferredLogits(_TensorLike):
    """`head(hidden) * scale`, or with a `cap`, `tanh(head(hidden) * scale) * cap`.

    It follows the forward's own scaling and capping, so no table has to say what those are. Any other use makes
    the logits after all.
    """

    head: Any
    hidden: Tensor
    scale: float = 1.0
    cap: float | None = None

    def tensor(self) -> Any:
        return finished(self.head(self.hidden), self.scale, self.cap)

    def for_output(self) -> Any:
        """The same logits, for a caller who may read them after the weights have changed."""
        hidden, weight = self.hidden, self.head.weight
        dtype = product_dtype(hidden)
        is_gone = any_dtensor(weight) and is_under_fsdp(self.head)
        formula = functools.partial(_logits, dtype=dtype, scale=self.scale, cap=self.cap, is_gone=is_gone)
        inputs, shape = (weight, self.head.bias, hidden), torch.Size((*hidden.shape[:-1], weight.shape[0]))
        if torch.compiler.is_compiling():
            return CompiledLogits(Sources(formula, inputs), shape, dtype)
        return lazy_logits(formula, inputs, shape, dtype)

    def operands(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """The hidden states, weight and bias that make the logits which `softcap=self.cap` takes."""
        scale, bias = self.scale * (self.cap or 1.0), self.head.bias
        if math.isclose(scale, 1.0, rel_tol=1e-12):
            return self.hidden, self.head.weight, bias
        return self.hidden * scale, self.head.weight, None if bias is None else bias * scale

    def apply(self, function: Callable[..., dict[str, Any]]) -> dict[str, Any]:
        """`function(*operands)`, which makes a "loss". A head that FSDP wraps is gathered for it, as for a call."""
        if not self.head._forward_pre_hooks:
            return function(*self.operands())
        results: dict[str, Any] = {}

        def forward(hidden: Tensor) -> Any:
            results.update(function(*DeferredLogits(self.head, hidden, self.scale, self.cap).operands()))
            return results["loss"]  # FSDP hooks its backward pass onto this, and may return a narrower copy.

        head: Any = StandIn(self.head, {"forward": forward})
        torch.nn.Module._call_impl(head, self.hidden)
        return results

    def __mul__(self, factor: Any) -> Any:
        if not (isinstance(factor, int | float) and factor > 0):
            return self.tensor() * factor
        if self.cap is None:
            return type(self)(self.head, self.hidden, self.scale * factor)
        return type(self)(self.head, self.hidden, self.scale, self.cap * factor)

    def __truediv__(self, divisor: Any) -> Any:
        return self * (1 / divisor) if isinstance(divisor, int | float) and divisor else self.tensor() / divisor

    def tanh(self) -> Any:
        return type(self)(self.head, self.hidden, self.scale, 1.0) if self.cap is None else self.tensor().tanh()

    def float(self) -> Any:
        return self  # The loss is FP32 anyway.
