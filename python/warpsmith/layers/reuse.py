"""Sharing the weights' casts: within a step, from the optimizer to the next step, and for frozen weights always.

A write through `.data`, as when PEFT merges an adapter, leaves a tensor's version alone. So where a cast outlasts a
step or serves a pass that does not train, its weight's storage is made copy-on-write, with no other owner. Its
first write then copies nothing, but ends that state. A step's training passes go without, since FSDP gathers the
same values again for each.
"""

import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from warpsmith._core.tensors import is_capturing

Copies = dict[str, Any]  # Quantized tensors by the text of their format, or else the one that is `NARROWED`.
Key = tuple[int, ...]  # The padding, and the weights' ids.
NARROWED = "bfloat16"


class _Entry(NamedTuple):
    stamp: list[Any]
    has_contents: bool  # In its stamp.
    copies: Copies
    watchers: list[Any]  # They drop the entry with its weights, or with a frozen weight's memory.


# Not local to a thread: autograd recomputes checkpointed layers on its own.
_entries: dict[Key, _Entry] = {}
_frozen: dict[Key, _Entry] = {}
#: From the optimizer's step until their first use.
_written: dict[Key, _Entry] = {}
#: For each copy-on-write storage, a token that is replaced when it is found written.
_contents: weakref.WeakKeyDictionary[torch.UntypedStorage, object] = weakref.WeakKeyDictionary()
_holders: set[object] = set()
_lock = threading.Lock()


@contextmanager
def reuse_weight_casts() -> Iterator[None]:
    """While this is open, in any thread, each weight is cast once and not in every forward pass.

    It is cast again after an optimizer's step, an in-place operation on it or a change of its storage. A write
    through `.data` is seen too, except between two training passes of one step. The casts are dropped at the exit.

    `ws.optim.AdamW` writes the next step's casts as it updates the weights.
    """
    with (
        register_optimizer_step_pre_hook(lambda *_: _written.clear()),
        register_optimizer_step_post_hook(lambda *_: _entries.clear()) as hook,
    ):
        with _lock:
            _holders.add(hook)
        try:
            yield
        finally:
            with _lock:
                _holders.remove(hook)
                if not _holders:
                    _entries.clear()
                    _written.clear()


def is_reusing() -> bool:
    return bool(_holders)


def are_frozen(weights: Sequence[Tensor]) -> bool:
    return all(type(weight) is torch.nn.Parameter and not weight.requires_grad for weight in weights)


def forget_casts(weights: Iterable[Tensor]) -> None:
    ids = set(map(id, weights)) if _frozen else set()
    for key in list(_frozen):
        if key[1] in ids:
            _frozen.pop(key, None)


def bytes_to_cast(weights: Sequence[Tensor]) -> int:
    """At most those of the lasting casts that a training pass in a recipe would add."""
    done = {each for key in (*_frozen, *_entries, *_written) for each in key[1:]}
    lasting = (w for w in weights if id(w) not in done and (_holders or are_frozen([w])))
    return sum([2 * weight.numel() for weight in lasting if weight.element_size() > 1])


def _content(weight: Tensor) -> object:
    storage = weight.untyped_storage()
    if not torch._C._is_cow_tensor(weight) or storage not in _contents:  # type: ignore[attr-defined]
        _contents[storage] = object()
    return _contents[storage]


def _watch_contents(weights: Sequence[Tensor]) -> None:
    """Only after the casts are made, since a cast's own access to the memory counts as a write."""
    for weight in weights:
        if not torch._C._is_cow_tensor(weight):  # type: ignore[attr-defined]
            with suppress(RuntimeError):  # Memory that PyTorch does not own always counts as written.
                torch._lazy_clone(weight)


def _stamp(weights: Sequence[Tensor], with_contents: bool) -> list[Any]:
    stamp: list[Any] = [
        (w._version, StorageWeakRef(w.untyped_storage()), w.storage_offset(), w.shape, w.stride(), w.dtype)
        for w in weights
    ]
    if with_contents:
        stamp += map(_content, weights)
    if weights[0].is_cuda:  # Another stream would not wait for the cast, and a graph would not repeat it.
        stamp += torch.cuda.current_stream(weights[0].device), torch.cuda.is_current_stream_capturing()
    return stamp


def _watchers(entries: dict[Key, _Entry], key: Key, owners: Iterable[Any]) -> list[Any]:
    return [weakref.ref(owner, lambda _: entries.pop(key, None)) for owner in owners]


def _copies(entries: dict[Key, _Entry], key: Key, weights: Sequence[Tensor], with_contents: bool) -> Copies:
    stamp = _stamp(weights, with_contents)
    with _lock:
        entry = entries.get(key)
        if entry is None or entry.stamp != stamp:
            written = _written.pop(key, None)
            copies = written.copies if written and written.stamp == _stamp(weights, True) else {}
            owners = (weight.untyped_storage() if entries is _frozen else weight for weight in weights)
            entry = _Entry(stamp, with_contents, copies, _watchers(entries, key, owners))
            if _holders or entries is _frozen:
                entries[key] = entry
    return entry.copies


@contextmanager
def shared_copies(weights: Sequence[Tensor], pitch: int, is_training: bool) -> Iterator[Copies]:
    """The valid casts of these weights, joined and with this padding. The caller adds those that it makes.

    Those of frozen weights last from the first pass that `is_training`, so a model that only infers holds none.
    """
    key, is_frozen = (pitch, *map(id, weights)), are_frozen(weights)
    if not is_frozen:
        _frozen.pop(key, None)
    if any(weight.is_inference() for weight in weights):  # They have no version.
        yield {}
    elif is_frozen and (is_training or key in _frozen) and not is_capturing():
        yield _copies(_frozen, key, weights, True)
        _watch_contents(weights)
    elif _holders and (not is_training or ((entry := _entries.get(key)) and entry.has_contents)):
        yield _copies(_entries, key, weights, True)
        _watch_contents(weights)
    else:
        yield _copies(_entries, key, weights, False) if _holders else {}


def narrowed(weight: Tensor, dtype: torch.dtype, shares: bool) -> Tensor:
    """`weight.to(dtype)`. If it `shares`, that may be the copy which the optimizer has made of a master weight."""
    is_master = (weight.dtype, dtype) == (torch.float32, torch.bfloat16) and weight.requires_grad
    if _holders and shares and is_master and not is_capturing():
        # Only the optimizer makes one that lasts, so FSDP's gathered weights get none.
        copy: Tensor | None = _copies(_entries, (0, id(weight)), [weight], True).setdefault(NARROWED, None)
        if copy is not None:
            return copy
    return weight.to(dtype)


def take_casts(weights: Iterable[Tensor]) -> Iterator[tuple[Key, list[Tensor], list[str]]]:
    """Drops the casts that this step has used of these weights alone, and yields their keys, parts and names."""
    by_id = {id(weight): weight for weight in weights} if _entries and not is_capturing() else {}
    for key in list(_entries):
        if all(each in by_id for each in key[1:]):
            yield key, [by_id[each] for each in key[1:]], list(_entries.pop(key).copies)


def hand_over_casts(key: Key, weights: Sequence[Tensor], copies: Copies) -> None:
    """From the optimizer, once it has written them and raised the weights' versions."""
    _written[key] = _Entry(_stamp(weights, True), True, copies, _watchers(_written, key, weights))
    _watch_contents(weights)
