"""CUDA graphs for layers so small that launching their kernels takes longer than running them.

A graph holds no state. A call copies its tensors in, weights included, and copies the results out to new tensors.
So one graph serves all like layers of a model, and repays its capture within the first pass over a new shape. All
graphs of a device work in the same memory, which holds the head's logits between the layers' passes.
"""

import contextlib
import functools
import itertools
import math
import os
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from warpsmith._core.native import native
from warpsmith._core.tensors import is_fake, round_up
from warpsmith.backends import BUILT_IN, explain_backend, op_names
from warpsmith.layers.buffers import Arguments, Results, dense
from warpsmith.layers.keeping import Result

#: What `Results` takes, and a note that is the same for each call of one key.
Outcome = tuple[list[Any], Any]
#: From tensors, any of which but the first may be None.
Pass = Callable[[list[Any]], Outcome]

#: With fewer layers, a pass over a new shape would not repay the capture.
MIN_LAYERS = 8
_MOST_KEYS = 256
#: The room for a layer's passes, in sizes of its results. It is an estimate, with some to spare for longer batches.
_WORKING_RESULTS = 3

# On an H100. Launching a layer's two passes takes about this many microseconds for each of its tensors.
_HOST_TIME = 65
#: In a microsecond: multiply-adds for each value of a result and each of its inputs, with the rest of the layer's
#: work spread over those; and bytes that are copied.
_PRODUCT_RATE, _COPY_RATE = 230e6, 1.1e6
#: `is_small` holds up to about this many tokens times weights, for each of a layer's parameters but the first six.
_SMALL_WORK, _IDLE_PARAMETERS = 12e9, 6


def filled(tokens: int, parameters: Sequence[Tensor]) -> int:
    """The tokens on which to run a small layer with these parameters, so that batches share their graphs.

    There are eight such counts for each doubling. It reads nothing that differs between passes over one batch.
    """
    if tokens * sum([each.numel() for each in parameters]) > (len(parameters) - _IDLE_PARAMETERS) * _SMALL_WORK:
        return tokens
    return round_up(tokens, 1 << max(tokens.bit_length() - 4, 6))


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
    if not torch.is_grad_enabled():  # One pass of two, for the host as for the graph, and it keeps nothing.
        kept = trained = 0
    # Decoding 4-bit codes takes about as long as copying them three times.
    copies = (2 * (given + kept + 3 * codes) + trained) / _COPY_RATE
    replays, trains_weights = stores is not None, 2 * trained > given
    products = (2 + trains_weights + 0.75 * replays) * results / 2 * x.shape[-1] / _PRODUCT_RATE
    return copies + products < len(inputs) * _HOST_TIME * (1.3 if replays else 1)


def _buffers_last() -> bool:
    """Whether what a capture allocates keeps its place, and its values until the graph's kernels read them."""
    if torch.are_deterministic_algorithms_enabled():  # The graph would begin by filling its inputs with NaN.
        return False
    return torch.cuda.get_allocator_backend() == "native" and "PYTORCH_NO_CUDA_MEMORY_CACHING" not in os.environ


def _is_in_order(device: torch.device) -> bool:
    """One stream, the default, orders the uses of the shared memory."""
    return not torch._C._cuda_getCurrentRawStream(device.index)


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    arguments: Arguments
    results: Results
    note: Any


@dataclass
class _Entry:
    #: None if the capture failed.
    graph: _Graph | None
    last_use: int = 0


class _DeviceGraphs:
    def __init__(self, device: torch.device) -> None:
        self._device, self._lock = device, threading.Lock()
        self._entries: dict[Hashable, _Entry] = {}
        self._clock = itertools.count()
        #: The latest, which keeps the memory that all of them share.
        self._latest: torch.cuda.CUDAGraph | None = None
        #: Most of that memory is one block, since PyTorch cannot join several for a longer batch.
        self._block_address, self._block_size = 0, 0
        self._loan: StorageWeakRef | None = None

    @functools.cached_property
    def _stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self._device)

    @contextlib.contextmanager
    def _capturing(self, room: int) -> Iterator[torch.cuda.CUDAGraph]:
        graph, pool = torch.cuda.CUDAGraph(), self._latest.pool() if self._latest else None
        size = room if room > 2 * self._block_size else self._block_size
        with torch.cuda.device(self._device):
            torch.cuda.current_blas_handle()  # A capture cannot make one.
        with torch.inference_mode(False), torch.no_grad(), torch.cuda.stream(self._stream):
            graph.capture_begin(pool, capture_error_mode="relaxed")
            try:
                block = torch.empty(size, dtype=torch.uint8, device=self._device)
                torch.cuda.current_blas_handle()  # Its workspace is never freed, so it stays out of the block.
                address = block.data_ptr()
                del block
                yield graph
            finally:
                graph.capture_end()
        self._latest, self._block_address, self._block_size = graph, address, size

    def _capture(self, function: Pass, tensors: Sequence[Tensor | None], result_bytes: int) -> _Graph | None:
        given = [x for x in tensors if x is not None]
        if any(x.device != self._device for x in given):  # The kernels will say so.
            return None
        room = sum([x.nbytes * (1 + x.requires_grad) for x in given]) + _WORKING_RESULTS * result_bytes
        # A capture cannot free what PyTorch has cached.
        with contextlib.suppress(torch.OutOfMemoryError), self._capturing(room) as graph:
            inputs = [None if x is None else torch.empty_like(x) for x in tensors]
            results, note = function(inputs.copy())  # It may empty the list.
            results = [dense(x) if isinstance(x, Tensor) else x for x in results]
            return _Graph(graph, Arguments(inputs, tensors), Results(results), note)
        return None

    def _is_lent(self) -> bool:
        return self._loan is not None and not self._loan.expired()

    def call(self, key: Any, function: Pass, tensors: Sequence[Any], result_bytes: int) -> Outcome | None:
        key = key, *[None if x is None else (x.shape, x.stride(), x.dtype, x.get_device()) for x in tensors]
        with self._lock:
            if self._is_lent():
                return None
            if (entry := self._entries.get(key)) is None:
                if len(self._entries) == _MOST_KEYS:
                    del self._entries[min(self._entries.items(), key=lambda item: item[1].last_use)[0]]
                entry = self._entries[key] = _Entry(self._capture(function, tensors, result_bytes))
            entry.last_use = next(self._clock)
            if (graph := entry.graph) is None:
                return None
            graph.arguments.fill(tensors)
            graph.graph.replay()
            return graph.results.copies(tensors[0]), graph.note

    def lend(self, size: int) -> torch.UntypedStorage | None:
        """No graph runs while the storage lives."""
        with self._lock:
            if self._is_lent() or not 0 < size <= self._block_size:
                return None
            storage: Any = torch._C._construct_storage_from_data_pointer(self._block_address, self._device, size)
            storage.owner, self._loan = self._latest, StorageWeakRef(storage)
            return storage  # type: ignore[no-any-return]


_BY_DEVICE: WeakValueDictionary[torch.device, _DeviceGraphs] = WeakValueDictionary()
#: A device's graphs, and their memory, go with the last model that used them.
_BY_MODEL: WeakKeyDictionary[object, _DeviceGraphs] = WeakKeyDictionary()


def scratch(beside: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """An empty tensor that will be gone before the next layer runs. It lies in the graphs' memory if it fits."""
    graphs = None if is_fake(beside) else _BY_DEVICE.get(beside.device)
    storage = graphs.lend(math.prod(shape) * dtype.itemsize) if graphs and _is_in_order(beside.device) else None
    if storage is None:
        return beside.new_empty(shape, dtype=dtype)
    return beside.new_empty(0, dtype=dtype).set_(storage).view(shape)


class Graphs:
    """Those of one pass of a model. Unless it `may_reserve` memory, it has some only if another pass has."""

    def __init__(self, model: object, device: torch.device, may_reserve: bool) -> None:
        self._model, self._device, self._result_bytes = model, device, 0
        self._has_memory = may_reserve or device in _BY_DEVICE

    def takes(self, inputs: Sequence[Tensor], sizes: Mapping[Result, int], stores: Sequence[Result] | None) -> bool:
        """Whether to run this layer as a graph. The arguments are those of `is_small`."""
        self._result_bytes = sum(sizes.values())
        return self._has_memory and is_small(inputs, sizes, stores)

    @functools.cached_property
    def _settings(self) -> str | None:
        """All else that chooses kernels. None if a plug-in or a check of values must see every call."""
        try:
            if self._device.type == "cuda" and native.waits_for_values(self._device.index):
                return None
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

    def call(self, key: Any, function: Pass, tensors: Sequence[Any]) -> Outcome | None:
        """`function(tensors)`, where `key` has all that it depends on but the tensors. None if it has no graph."""
        if not (_is_in_order(self._device) and self._settings and _buffers_last()):
            return None
        return self._graphs.call((key, self._settings), function, tensors, self._result_bytes)
