"""Logits that are worked out on first use, from the hidden states and weights as they were at the call."""

import weakref
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._pytree import tree_map_only

from warpsmith._core.operator import refuse_double_backward
from warpsmith._core.tensors import any_dtensor, is_capturing

#: Makes the logits from the head's weight, its bias, and whatever gives the hidden states. It holds no tensor.
Formula = Callable[..., Tensor]

_aten = torch.ops.aten
_NO_MEMORY = (
    "this is the memory of a patched model's logits, which have none since they are made on first use: pass"
    " `logits.detach()` in their place, or skip_logits=False to the model's call"
)


def _local(x: Any) -> Tensor:
    local: Tensor = x.to_local() if any_dtensor(x) else x
    return local


def _is_freed(x: Tensor) -> bool:
    """FSDP takes a gathered weight's memory away after the pass."""
    return x.numel() > 0 and _local(x).untyped_storage().nbytes() == 0


def _sample(parameter: Tensor) -> Tensor:
    """A value of each class. It shows the updates that raise no version counter, such as those through `.data`."""
    local = _local(parameter.detach())
    return local if local.dim() == 1 else local[:, :1]


class Sources:
    """What logits come from: the head's weight and bias, and then the other inputs of the formula."""

    def __init__(self, formula: Formula, inputs: Sequence[Tensor | None]) -> None:
        self.formula, self.inputs = formula, list(inputs)
        self._samples = [None if x is None else _sample(x).clone() for x in inputs[:2]]

    def are_unchanged(self) -> bool:
        pairs = ((x, sample) for x, sample in zip(self.inputs, self._samples, strict=False) if x is not None)
        return bool(self.inputs) and all(
            not _is_freed(x) and sample is not None and sample.allclose(_sample(x).to(sample), 0, 0, equal_nan=True)
            for x, sample in pairs
        )

    def logits(self) -> Tensor:
        if not self.are_unchanged():
            raise RuntimeError(
                "these logits were not read before the head's weights or the hidden states changed, and a patched"
                " model makes them only on first use: read them earlier, or pass skip_logits=False to the call"
            )
        return self.formula(*self.inputs)


class _WatchedSources(Sources):
    """Outside torch.compile they also follow version counters, and outlast an optimizer's step."""

    def __init__(self, formula: Formula, inputs: Sequence[Tensor | None]) -> None:
        super().__init__(formula, [None if x is None else x.detach() for x in inputs])
        self.weight_id, self.is_copy, self._versions = id(inputs[0]), False, self._current_versions()
        if any(x is not None and x.requires_grad for x in inputs[:2]):
            _watch_optimizers()
            _unread.add(self)

    def _current_versions(self) -> list[int]:
        return [0 if x is None or x.is_inference() else x._version for x in self.inputs]

    def are_unchanged(self) -> bool:
        return self._versions == self._current_versions() and (is_capturing() or super().are_unchanged())

    def copy_parameters(self, copies: dict[int, list[Tensor | None]]) -> None:
        weight = self.inputs[0]
        if self.is_copy or weight is None or _is_freed(weight) or self._versions != self._current_versions():
            return
        key = _local(weight).data_ptr()
        if key not in copies:
            copies[key] = [None if x is None else x.clone() for x in self.inputs[:2]]
        self.inputs[:2] = copies[key]
        self.is_copy, self._versions = True, self._current_versions()


_unread: weakref.WeakSet[_WatchedSources] = weakref.WeakSet()


def _before_step(*_: Any) -> None:
    if not torch.compiler.is_compiling() and _unread and not is_capturing():
        copies: dict[int, list[Tensor | None]] = {}
        for sources in list(_unread):
            sources.copy_parameters(copies)


@cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)


def release_copies(weight: Tensor) -> None:
    """Call before a head's next pass, whose peak should not have the copy that served logits across a step."""
    for sources in list(_unread):
        if sources.is_copy and sources.weight_id == id(weight):
            sources.inputs = []
            _unread.remove(sources)


class _Cell:
    """A tensor, or the way to make it. A cell and its copies are filled together, and keep none of them alive."""

    def __init__(self, make: Callable[[], Tensor], dtype: torch.dtype, caches: bool) -> None:
        self.make, self.dtype, self.caches = make, dtype, caches
        self.value: Tensor | None = None
        self._original: Callable[[], _Cell | None] = lambda: None
        self._copies: weakref.WeakSet[_Cell] = weakref.WeakSet()

    def copy(self, dtype: torch.dtype) -> "_Cell":
        make = self.make
        copy = _Cell(lambda: make().to(dtype), dtype, self.caches)
        copy._original = weakref.ref(self)
        self._copies.add(copy)
        return copy

    def _fill(self, value: Tensor) -> None:
        self.value = value
        del self.make
        for copy in self._copies:
            copy._fill(value.to(copy.dtype, copy=True))

    def read(self) -> Tensor:
        if torch.is_inference_mode_enabled():  # An inference tensor could not be the view of logits that are none.
            with torch.inference_mode(False), torch.no_grad():
                return self.read()
        if not self.caches:
            return self.make()
        if self.value is None and (original := self._original()) is not None:
            original.read()
        if self.value is None:
            self._fill(self.make())
        assert self.value is not None
        return self.value


class LazyLogits(Tensor):
    """A tensor whose values are made by the first operator that reads them.

    Copies and casts stay unmade, since accelerate and DDP apply them to every output.
    """

    _cell: _Cell
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def of(cell: _Cell, shape: Sequence[int], device: torch.device) -> "LazyLogits":
        lazy = Tensor._make_wrapper_subclass(LazyLogits, shape, dtype=cell.dtype, device=device)
        lazy._cell = cell
        # Whatever goes round both the dispatcher and the methods below would read a null pointer.
        storage = torch._C._storage_address(lazy)  # type: ignore[attr-defined]
        torch._C._set_storage_data_ptr_access_error_msg(storage, _NO_MEMORY)
        return lazy

    @property
    def is_made(self) -> bool:
        return self._cell.value is not None

    @classmethod
    def __torch_dispatch__(cls, operator: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, kwargs = args[0], kwargs or {}
        if isinstance(first, LazyLogits):
            if operator is _aten.detach.default:
                with torch.inference_mode(first.is_inference()):
                    return LazyLogits.of(first._cell, first.shape, first.device)
            keeps_layout = kwargs.get("memory_format") in (None, torch.preserve_format)
            stays = keeps_layout and kwargs.get("device") in (None, first.device)
            if operator in (_aten.clone.default, _aten._to_copy.default) and stays and not first.is_made:
                return LazyLogits.of(
                    first._cell.copy(kwargs.get("dtype") or first.dtype), first.shape, first.device
                )
        args, kwargs = tree_map_only(LazyLogits, lambda lazy: lazy._cell.read(), (args, kwargs))
        return operator(*args, **kwargs)

    # These reach for the memory without an operator, or give what is handed to code that does.

    def _plain(self) -> Tensor:
        return self.view(self.shape)

    def detach(self) -> Tensor:
        return self._plain().detach()

    def apply_(self, callable: Callable[..., Any]) -> Tensor:
        self._plain().apply_(callable)
        return self

    def data_ptr(self) -> int:
        return self._plain().data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self._plain().untyped_storage()

    @property
    def data(self) -> Tensor:
        return self._plain().data

    @data.setter
    def data(self, value: Tensor) -> None:
        plain = value.detach().view(value.shape)
        cell = _Cell(lambda: plain, plain.dtype, caches=True)
        cell.read()
        vars(torch._C.TensorBase)["data"].__set__(self, LazyLogits.of(cell, plain.shape, plain.device))
        self._cell = cell

    def tolist(self) -> Any:
        return self._plain().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self._plain().numpy(force=force)

    def __dlpack__(self, **options: Any) -> Any:
        return self._plain().__dlpack__(**options)

    def __reduce_ex__(self, protocol: Any) -> Any:
        plain: Any = self._cell.read().detach().requires_grad_(self.requires_grad)
        return plain.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self._cell.read().clone()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self._plain())


class _Logits(torch.autograd.Function):
    """A node from the start, so that hooks and other Functions can take the logits before they are made."""

    @staticmethod
    def forward(ctx: Any, formula: Formula, shape: Sequence[int], dtype: torch.dtype, *inputs: Any) -> Tensor:
        ctx.formula = formula
        ctx.save_for_backward(*inputs)
        ctx.set_materialize_grads(False)
        # Each replay of a CUDA graph gives the same object new values.
        cell = _Cell(_WatchedSources(formula, inputs).logits, dtype, caches=not is_capturing())
        return LazyLogits.of(cell, shape, inputs[-1].device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        needs = ctx.needs_input_grad[3:]
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        refuse_double_backward()
        inputs: list[Any] = [
            x if x is None else x.detach().requires_grad_(need)
            for x, need in zip(ctx.saved_tensors, needs, strict=True)
        ]
        with torch.enable_grad():
            logits = ctx.formula(*inputs)
        gradients = iter(
            torch.autograd.grad(logits, [x for x, need in zip(inputs, needs, strict=True) if need], grad)
        )
        return None, None, None, *(next(gradients) if need else None for need in needs)


def lazy_logits(
    formula: Formula, inputs: Sequence[Tensor | None], shape: Sequence[int], dtype: torch.dtype
) -> Tensor:
    """`formula(*inputs)`, of this shape and dtype. The inputs are the weight, the bias and at least one more."""
    logits: Tensor = _Logits.apply(formula, shape, dtype, *inputs)
    return logits
