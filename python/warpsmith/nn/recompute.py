"""Drops the residuals between hyper-connections, and rebuilds them in the backward pass."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import torch
from torch import Tensor

from warpsmith import mhc
from warpsmith.layers.tape import has_saving_hooks


class _Kept:
    """A saved tensor. Under hooks, autograd no longer checks that it stays unchanged."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._version = tensor.detach(), tensor._version

    def get(self) -> Tensor:
        if self._tensor._version != self._version:
            raise RuntimeError(
                f"recompute_residuals: a tensor of shape {list(self._tensor.shape)} that the backward pass needs"
                " has been modified by an inplace operation"
            )
        return self._tensor

    def holds(self, other: Tensor) -> bool:
        """Whether `other` views these values, as they were."""
        return (
            type(other) is Tensor
            and (other.layout, other.dtype) == (torch.strided, self._tensor.dtype)
            and other.untyped_storage() is self._tensor.untyped_storage()
            and self._tensor._version == self._version
        )


class _Dropped:
    """A saved view of one connection's residual or input. It has values only from a rebuild until its use."""

    def __init__(self, run: "Run", index: int, is_input: bool, view: Tensor) -> None:
        self.run, self.index, self.is_input = run, index, is_input
        self._layout = view.shape, view.stride(), view.storage_offset()
        self.values: Tensor | None = None

    def get(self) -> Tensor:
        if self.values is None:
            self.run.rebuild(self.index)
        values, self.values = self.values, None
        assert values is not None
        return values.as_strided(*self._layout)


class Run:
    """Connections that each took the last one's result. It keeps the first residual, and what rebuilds the rest."""

    def __init__(self, residual: Tensor) -> None:
        self._first = _Kept(residual)
        self._pres: list[_Kept] = []
        self._posts: list[tuple[_Kept, _Kept, _Kept]] = []
        # The graph owns these, and through them the run.
        self._dropped: weakref.WeakSet[_Dropped] = weakref.WeakSet()
        # The residual and the input of the connection that is running, by `is_input`.
        self._droppable: dict[bool, _Kept] = {}
        self._index = 0
        self._result: tuple[weakref.ref[Tensor], int] | None = None

    def goes_on_with(self, residual: Tensor, every: int) -> bool:
        if self._result is None or len(self._posts) >= every:
            return False
        return self._result[0]() is residual and self._result[1] == residual._version

    def _pack(self, tensor: Tensor) -> _Kept | _Dropped:
        for is_input, source in self._droppable.items():
            if source.holds(tensor):
                self._dropped.add(dropped := _Dropped(self, self._index, is_input, tensor))
                return dropped
        return _Kept(tensor)

    @contextmanager
    def dropping(self, residual: Tensor) -> Iterator[None]:
        """Spans one connection."""
        self._index, self._result = len(self._posts), None
        if self._index:
            self._droppable[False] = _Kept(residual)
        try:
            with torch.autograd.graph.saved_tensors_hooks(self._pack, lambda saved: saved.get()):
                yield
        finally:
            self._droppable.clear()

    def note_input(self, pre: Tensor, layer_input: Tensor) -> None:
        self._pres.append(_Kept(pre))
        self._droppable[True] = _Kept(layer_input)

    def note_output(self, branch: Tensor, post: Tensor, comb: Tensor, residual: Tensor) -> None:
        self._posts.append((_Kept(branch), _Kept(post), _Kept(comb)))
        self._result = weakref.ref(residual), residual._version

    @torch.no_grad()
    def rebuild(self, last: int) -> None:
        """Fills the views of the connections up to `last`, which are those that the backward pass has to come."""
        pres = [pre.get() for pre in self._pres[: last + 1]]
        branches, posts, combs = ([step[part].get() for step in self._posts[:last]] for part in range(3))
        inputs, residuals = mhc.recompute(self._first.get(), pres, branches, posts, combs)
        for dropped in self._dropped:
            if dropped.index <= last:
                dropped.values = inputs[dropped.index] if dropped.is_input else residuals[dropped.index - 1]


@dataclass
class _Scope:
    every: int
    run: Run | None = None


_SCOPE: ContextVar[_Scope | None] = ContextVar("warpsmith_recompute_residuals", default=None)


@contextmanager
def recompute_residuals(every: int = 4) -> Iterator[None]:
    """Within it, `HyperConnection`s keep one residual in `every`, and none of their sublayers' inputs.

    The backward pass rebuilds the others, to the same bits, without calling a sublayer again. It has no effect
    under torch.compile, activation checkpointing or other saved-tensor hooks, which decide for themselves.
    """
    if type(every) is not int or every < 1:
        raise ValueError(f"recompute_residuals: every is {every!r}, expected a positive integer")
    if torch.compiler.is_compiling():
        yield
        return
    token = _SCOPE.set(_Scope(every))
    try:
        yield
    finally:
        _SCOPE.reset(token)


def current_run(residual: Tensor) -> Run | None:
    """The run that a connection on `residual` belongs to, if it is to drop anything."""
    if torch.compiler.is_compiling() or (scope := _SCOPE.get()) is None or not torch.is_grad_enabled():
        return None
    if has_saving_hooks():
        return None
    if scope.run is None or not scope.run.goes_on_with(residual, scope.every):
        scope.run = Run(residual)
    return scope.run
