"""CUDA graphs for layers so small that launching their kernels takes longer than running them.

A graph holds no state. A call copies its tensors in, weights included, and copies the results out to new tensors.
So one graph serves all like layers of a model, and repays its capture within the first pass over a new shape. All
graphs of a device work in the same memory.
"""

import contextlib
import functools
import itertools
import os
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import Tensor

from warpsmith.backends import BUILT_IN, explain_backend, op_names
from warpsmith.layers.keeping import Result

#: From tensors to tensors, any of which may be None, and to a note that is the same for each call of one key.
Pass = Callable[[Sequence[Any]], tuple[list[Any], Any]]

#: With fewer layers, a pass over a new shape would not repay the capture.
MIN_LAYERS = 8
_MOST_KEYS = 64

# On an H100. Launching a layer's two passes takes about this many microseconds for each of its tensors.
_HOST_TIME = 65
#: In a microsecond: multiply-adds for each value of a result and each of its inputs, with the rest of the layer's
#: work spread over those; and bytes that are copied.
_PRODUCT_RATE, _COPY_RATE = 230e6, 1.1e6


def is_small(inputs: Sequence[Tensor], sizes: Mapping[Result, int], stores: Sequence[Result] | None) -> bool:
    """Whether a graph, with its copies, would end before the host could launch the layer's kernels.

    `sizes` has the bytes of the layer's results. If it is replayed, it keeps only those in `stores`.
    """
    x, results = inputs[0], sum(sizes.values())
    given = trained = codes = 0
    for each in inputs:
        given += (size := each.nbytes)
        if each.requires_grad:
            trained += size
        elif each.dtype is torch.uint8:
            codes += size
    kept = 1.5 * results if stores is None else sum([sizes.get(name, 0) for name in stores])
    # Decoding 4-bit codes takes about as long as copying them three times.
    copies = (2 * (given + kept + 3 * codes) + trained) / _COPY_RATE
    replays, trains_weights = stores is not None, 2 * trained > given
    products = (2 + trains_weights + 0.75 * replays) * results / 2 * x.shape[-1] / _PRODUCT_RATE
    return copies + products < len(inputs) * _HOST_TIME * (1.3 if replays else 1)


class _Buffers:
    """A graph's inputs or results. They do not own their memory, so that the next capture may use it again."""

    def __init__(self, tensors: Sequence[Tensor | None]) -> None:
        self._tensors = [None if x is None else _borrowed(x) for x in tensors]
        by_dtype: dict[torch.dtype, dict[int, Tensor]] = {}
        for index, x in enumerate(self._tensors):
            if x is not None:
                by_dtype.setdefault(x.dtype, {})[index] = x
        self._groups = [(list(group), list(group.values())) for group in by_dtype.values()]

    def fill(self, tensors: Sequence[Any]) -> None:
        for indices, own in self._groups:
            torch._foreach_copy_(own, [tensors[index] for index in indices])

    def copies(self) -> list[Any]:
        copies: list[Any] = [None if x is None else torch.empty_like(x) for x in self._tensors]
        for indices, own in self._groups:
            torch._foreach_copy_([copies[index] for index in indices], own)
        return copies


def _buffers_last() -> bool:
    """Whether what a capture allocates keeps its place, and its values until the graph's kernels read them."""
    if torch.are_deterministic_algorithms_enabled():  # The graph would begin by filling its inputs with NaN.
        return False
    return torch.cuda.get_allocator_backend() == "native" and "PYTORCH_NO_CUDA_MEMORY_CACHING" not in os.environ


def _borrowed(x: Tensor) -> Tensor:
    storage = torch._C._construct_storage_from_data_pointer(x.data_ptr(), x.device, x.nbytes)
    return x.new_empty(0).set_(storage, 0, x.shape, x.stride())


def _dense(x: Tensor) -> Tensor:
    dense = torch.empty_like(x)
    return x if dense.stride() == x.stride() else dense.copy_(x)


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: _Buffers
    results: _Buffers
    note: Any


@dataclass
class _Entry:
    last_use: int
    is_tried: bool = False
    graph: _Graph | None = None


class _DeviceGraphs:
    def __init__(self, device: torch.device) -> None:
        self._stream, self._lock = torch.cuda.Stream(device), threading.Lock()
        self._entries: dict[Hashable, _Entry] = {}
        self._clock = itertools.count()
        #: The latest, which keeps the memory that all of them share.
        self._latest: torch.cuda.CUDAGraph | None = None

    def _capture(self, function: Pass, tensors: Sequence[Tensor | None]) -> _Graph:
        graph, pool = torch.cuda.CUDAGraph(), self._latest.pool() if self._latest else None
        with torch.inference_mode(False), torch.no_grad(), torch.cuda.stream(self._stream):
            graph.capture_begin(pool, capture_error_mode="relaxed")
            try:
                inputs = [None if x is None else torch.empty_like(x) for x in tensors]
                results, note = function(inputs.copy())  # It may empty the list.
                results = [None if x is None else _dense(x) for x in results]
            finally:
                graph.capture_end()
            self._latest = graph
            return _Graph(graph, _Buffers(inputs), _Buffers(results), note)

    def call(self, key: Any, function: Pass, tensors: Sequence[Any]) -> tuple[list[Any], Any]:
        """A key's first call launches the kernels, and its second captures them."""
        key = key, *[None if x is None else (x.shape, x.stride(), x.dtype) for x in tensors]
        with self._lock:
            entry = self._entries.setdefault(key, new := _Entry(next(self._clock)))
            entry.last_use = new.last_use
            if len(self._entries) > _MOST_KEYS:
                del self._entries[min(self._entries.items(), key=lambda item: item[1].last_use)[0]]
            if not (entry is new or entry.is_tried):
                entry.is_tried = True
                with contextlib.suppress(torch.OutOfMemoryError):  # A capture cannot free what PyTorch has cached.
                    entry.graph = self._capture(function, tensors)
            if (graph := entry.graph) is not None:
                graph.inputs.fill(tensors)
                graph.graph.replay()
                return graph.results.copies(), graph.note
        return function(tensors)


_BY_DEVICE: WeakValueDictionary[torch.device, _DeviceGraphs] = WeakValueDictionary()
#: A device's graphs, and their memory, go with the last model that used them.
_BY_MODEL: WeakKeyDictionary[object, _DeviceGraphs] = WeakKeyDictionary()


class Graphs:
    """Those of one pass of a model."""

    def __init__(self, model: object, device: torch.device) -> None:
        self._model, self._device = model, device

    @functools.cached_property
    def _settings(self) -> str | None:
        """All else that chooses kernels. None if a plug-in is chosen, whose calls may not be skipped."""
        try:
            backends = [explain_backend(op, self._device).backend for op in op_names()]
        except (RuntimeError, ValueError):  # Only the op's own call may report that.
            return None
        cublas = torch.backends.cuda.matmul
        precisions = (
            cublas.allow_bf16_reduced_precision_reduction,
            cublas.allow_fp16_reduced_precision_reduction,
            cublas.allow_fp16_accumulation,
        )
        return repr((backends, precisions)) if set(backends) <= set(BUILT_IN) else None

    @functools.cached_property
    def _graphs(self) -> _DeviceGraphs:
        graphs = _BY_DEVICE.get(self._device) or _DeviceGraphs(self._device)
        _BY_DEVICE[self._device] = _BY_MODEL[self._model] = graphs
        return graphs

    def call(self, key: Any, function: Pass, tensors: Sequence[Any]) -> tuple[list[Any], Any]:
        """`function(tensors)`, where `key` has all that it depends on but the tensors."""
        # One stream, the default, orders the uses of the shared memory.
        is_in_order = tensors[0].device == self._device and not torch._C._cuda_getCurrentRawStream(
            self._device.index
        )
        if not (is_in_order and self._settings and _buffers_last()):
            return function(tensors)
        return self._graphs.call((key, self._settings), function, tensors)
