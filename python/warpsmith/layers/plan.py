"""The plan of a forward pass: which tokens are live, which have labels, and which keys each query sees.

It is made on the host, from one copy of the batch's small tensors. Layers run on the live tokens alone, as one row.
Where rows begin alike, their common tokens are live once.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from warpsmith import routing
from warpsmith.layers.transfers import send

Indices = NDArray[np.int64]
Flags = NDArray[np.bool_]

#: Sharing prompts must save at least this share of the live tokens.
_WORTH_SHARING = 0.1
#: The labelled tokens are picked out if they are less than this share.
_WORTH_PICKING = 0.97


class Batch(NamedTuple):
    """Each is `[B, T]`, on the host."""

    #: The tokens that are no padding. Only they are keys.
    present: Flags
    #: The positions whose result a loss reads, if that is known.
    labelled: Flags | None
    #: The first tokens of documents.
    starts: Flags
    #: With a further axis: what must be equal for two rows to share a token, if they may.
    identities: Indices | None
    #: The tokens' positions, if they restart within some row.
    packed_positions: Indices | None = None

    @staticmethod
    def read(
        shape: tuple[int, int],
        mask: Tensor | None,
        labelled: Tensor | None,
        positions: Tensor | None,
        restarts: bool,
        offsets: Tensor | None,
        ids: Tensor | None,
    ) -> "Batch":
        """With `restarts`, a document starts wherever the position does not rise by 1.

        So does one at each of the `offsets` among the flattened tokens. Rows with `ids` may share tokens.
        """
        given = [None if mask is None else mask != 0, labelled, positions, offsets, ids]
        present, is_labelled, places, firsts, tokens = _on_host(given)
        present = np.ones(shape, bool) if present is None else present.astype(bool)
        places = np.broadcast_to(np.arange(shape[1]) if places is None else places, shape)
        starts = np.zeros(shape, bool)
        starts[:, 0] = True
        if restarts:
            starts[:, 1:] = np.diff(places) != 1
        packed_positions = places if starts[:, 1:].any() else None
        if firsts is not None:
            if firsts.size and (firsts.min() < 0 or firsts.max() > starts.size):
                expected = f"offsets among the batch's {starts.size} tokens"
                raise ValueError(f"cu_seq_lens_q runs from {firsts.min()} to {firsts.max()}, expected {expected}")
            starts.flat[firsts[firsts < starts.size]] = True
        may_share = tokens is not None and starts.sum() == shape[0]
        identities = np.stack([tokens, places, present], -1) if may_share else None
        is_labelled = None if is_labelled is None else is_labelled.astype(bool)
        return Batch(present, is_labelled, starts, identities, packed_positions)

    @property
    def live(self) -> Flags:
        return self.present if self.labelled is None else self.present | self.labelled


def _on_host(tensors: list[Tensor | None]) -> list[Any]:
    """The one wait for the device."""
    given = [x for x in tensors if x is not None]
    if not given:
        return tensors
    joined = torch.cat([x.to(given[0].device, torch.int64).reshape(-1) for x in given]).cpu().numpy()
    parts = iter(np.split(joined, np.cumsum([x.numel() for x in given])))
    return [None if x is None else next(parts).reshape(x.shape) for x in tensors]


class Sharing(NamedTuple):
    """Rows in an order in which those that begin alike are neighbours."""

    #: For each row, the flat positions of its live tokens.
    rows: list[Indices]
    #: How many of them it has in common with the row before.
    common: list[int]

    @staticmethod
    def find(batch: Batch) -> "Sharing | None":
        if batch.identities is None:
            return None
        live, tokens = batch.live, batch.live.shape[1]
        texts = [identities[is_live] for identities, is_live in zip(batch.identities, live, strict=True)]
        order, common = sorted(range(len(texts)), key=lambda row: texts[row].tobytes()), [0]
        for before, row in zip(order, order[1:], strict=False):  # noqa: RUF007
            length = min(len(texts[before]), len(texts[row]))
            differs = np.flatnonzero((texts[before][:length] != texts[row][:length]).any(1))
            common.append(int(differs[0]) if differs.size else length)
        if sum(common) < max(_WORTH_SHARING * live.sum(), 1):
            return None
        return Sharing([row * tokens + np.flatnonzero(live[row]) for row in order], common)

    def places(self, size: int) -> tuple[Indices, Indices, Indices]:
        """Each live token's source, each position's token or -1, and the end of the queries that see each token."""
        sources = np.concatenate([row[shared:] for row, shared in zip(self.rows, self.common, strict=True)])
        places, ends, path, count = np.full(size, -1), np.empty_like(sources), sources[:0], 0
        for row, shared in zip(self.rows, self.common, strict=True):
            path = np.concatenate([path[:shared], np.arange(count, count := count + len(row) - shared)])
            places[row], ends[path] = path, count
        return sources, places, ends


class Plan:
    """Without `compacts`, the layers get all tokens in their rows, and only the masks are planned.

    With it, they get as many as `filled` makes of the live ones. The further tokens are zeros that nothing sees or
    reads, so their gradients are zeros too.
    """

    def __init__(
        self,
        batch: Batch,
        device: torch.device,
        compacts: bool,
        sharing: Sharing | None,
        filled: Callable[[int], int] = int,
    ) -> None:
        self.batch, self.device, self.shape = batch, device, batch.present.shape
        size, live = batch.present.size, batch.live.ravel()
        count = int(live.sum())
        self._shared_ends: Indices | None = None
        self.compacts = sharing is not None or (compacts and count > 0 and (count < size or filled(size) > size))
        if sharing is not None:
            self._sources, self._places, self._shared_ends = sharing.places(size)
        else:
            live = live if self.compacts else np.ones(size, bool)
            self._sources, self._places = np.flatnonzero(live), np.where(live, np.cumsum(live) - 1, -1)
        self._filler = filled(len(self._sources)) - len(self._sources) if self.compacts else 0

    def _on_device(self, values: Any, dtype: Any = np.int32) -> Tensor:
        return send(values, self.device, dtype)

    @cached_property
    def _source_indices(self) -> Tensor:
        return self._on_device(self._sources, np.int64)

    @cached_property
    def _copies(self) -> tuple[Tensor, Tensor]:
        """The positions of each live token, and for each position a number that is negative on padding."""
        positions = np.flatnonzero(self._places >= 0)
        positions = positions[np.argsort(self._places[positions], kind="stable")]
        tokens = self._places[positions]
        copy = np.arange(len(tokens)) - np.searchsorted(tokens, tokens)
        table = np.full((len(self._sources) + self._filler, copy.max() + 1), -1)
        table[tokens, copy] = positions
        return self._on_device(table), self._on_device(np.minimum(self._places, 0))

    def gather(self, x: Tensor) -> Tensor:
        """`[1, live, ...]` from `[B or 1, T, ...]`."""
        flat = x.expand(*self.shape, *x.shape[2:]).flatten(0, 1)
        live = flat.index_select(0, self._source_indices.to(x.device))
        return (F.pad(live, (0, 0) * (live.dim() - 1) + (0, self._filler)) if self._filler else live)[None]

    def scatter(self, x: Tensor) -> Tensor:
        """`[B * T, width]` from `[live, width]`, with zeros on padding."""
        return routing.expand(x, *(table.to(x.device) for table in self._copies))

    def _if_few(self, rows: Indices, count: int) -> Tensor | None:
        return self._on_device(rows, np.int64) if 0 < len(rows) < _WORTH_PICKING * count else None

    def labelled_rows(self, labelled: Flags | None) -> Tensor | None:
        """Among the flattened tokens, unless the labels are not known or nearly all tokens have one."""
        return None if labelled is None else self._if_few(np.flatnonzero(labelled), labelled.size)

    def labelled_tokens(self) -> Tensor | None:
        """The same among the live tokens."""
        if (labelled := self.batch.labelled) is None:
            return None
        return self._if_few(np.flatnonzero(np.bincount(self._places[labelled.ravel()])), len(self._sources))

    def _document_ends(self) -> Indices:
        starts = self.batch.starts.ravel()
        ends: Indices = np.append(np.flatnonzero(starts)[1:], starts.size)[np.cumsum(starts) - 1]
        return ends

    def _live_before(self, positions: Indices) -> Indices:
        return np.searchsorted(self._sources, positions) if self.compacts else positions

    def bounds(self, window: int | None, chunk: int | None, by_positions: bool = False) -> Tensor:
        """Those of `attention`. Chunks count from a row's first token that is present, or in a packed batch maybe
        `by_positions`. A plan that shares tokens takes no window or chunk that is shorter than a row.
        """
        (rows, tokens), keys = self.shape, self._sources
        if (ends := self._shared_ends) is None:
            ends = self._document_ends()[keys]
            if window is not None:
                ends = np.minimum(ends, keys + window)
            if chunk is not None:
                if (places := self.batch.packed_positions) is None or not by_positions:
                    places = np.arange(tokens) - self.batch.present.argmax(1)[:, None]
                ends = np.minimum(ends, keys + chunk - places.ravel()[keys] % chunk)
            ends = self._live_before(ends)
        bounds = np.stack([np.arange(len(keys)), ends], -1)
        if not self.compacts:
            bounds -= (keys // tokens * tokens)[:, None]
        bounds[~self.batch.present.ravel()[keys]] = 0
        bounds = np.pad(bounds, ((0, self._filler), (0, 0)))
        return self._on_device(bounds.reshape(1 if self.compacts else rows, -1, 2))

    def bounds_of(self, intervals: Indices) -> Tensor:
        """Those of `attention`, from `[B, T, 2]` that count all tokens of a row."""
        if not self.compacts:
            return self._on_device(intervals)
        firsts = np.arange(self.shape[0])[:, None, None] * self.shape[1]
        return self._on_device(self._live_before((intervals + firsts).reshape(1, -1, 2)[:, self._sources]))

    def is_documents(self, has_window: bool) -> bool:
        """Whether each live token is a key for the rest of a run of live tokens, as `offsets` describes them."""
        present = self.batch.present
        has_holes = (np.diff(present.astype(np.int8), prepend=0) > 0).sum(1).max() > 1
        are_keys = bool(present.ravel()[self._sources].all())
        return self._shared_ends is None and are_keys and not (has_window and has_holes)

    def offsets(self) -> tuple[Tensor, int]:
        """Where the documents start among the live tokens and the last one ends, and the length of the longest."""
        starts = self.batch.starts.ravel()
        offsets = np.unique(self._live_before(np.append(np.flatnonzero(starts), starts.size)))
        return self._on_device(offsets), int(np.diff(offsets).max())
