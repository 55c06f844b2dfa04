"""Picks the labelled positions for TRL's head without waiting for the layers.

TRL indexes with a mask, so the host would wait there until the GPU has run the whole forward pass. It also has a
path that hands its head every position and masks the results. A patched model takes that one, and picks by a copy
of the labels that left for the host before the layers ran.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch

from warpsmith._core.tensors import round_up
from warpsmith.layers.transfers import Arriving, send

#: cuBLAS takes milliseconds to plan each new shape, so rows are repeated up to a whole number of its tiles.
_TILE_ROWS = 128

#: Which of the head's positions have labels, while TRL's forward runs for a patched model.
positions: ContextVar[Arriving | None] = ContextVar("warpsmith TRL positions", default=None)


def replace_choice(utils: Any) -> None:
    """In that module the name only chooses between the two paths."""
    if (stock := getattr(utils, "_use_triton", None)) is not None:
        utils._use_triton = lambda device: _arriving() is None and stock(device)


def _arriving() -> Arriving | None:
    return None if torch.compiler.is_compiling() else positions.get()


def on_labelled(head: Callable[..., Any], hidden: Any, weight: Any, bias: Any, targets: Any, *rest: Any) -> Any:
    """`head`'s results for the labelled rows, with zeros for the others."""
    is_labelled = None if (arriving := _arriving()) is None else arriving.wait()
    if is_labelled is None or is_labelled.size != len(hidden) or is_labelled.all():
        return head(hidden, weight, bias, targets, *rest)
    count = len(labelled := np.flatnonzero(is_labelled))
    rows = send(np.resize(labelled, round_up(count, _TILE_ROWS)), hidden.device, np.int64)
    results: Sequence[Any] = head(hidden.index_select(0, rows), weight, bias, targets.index_select(0, rows), *rest)
    return tuple(
        x if x is None else x.new_zeros(len(hidden)).index_copy(0, rows[:count], x[:count]) for x in results
    )
