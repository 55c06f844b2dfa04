"""Turns documents into batches of tokens, in an order that the seed and the step alone decide."""

import hashlib
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from warpsmith.usage import UsageError

_PIECE_CHARACTERS = 1 << 18
_PIECES_AT_ONCE = 64


def _pieces(document: str) -> Iterator[tuple[str, bool]]:
    """Cuts a long document after line ends, to bound the tokenizer's memory. The flag marks its last piece."""
    start = 0
    while len(document) - start > _PIECE_CHARACTERS:
        limit = start + _PIECE_CHARACTERS
        end = document.rfind("\n", start, limit) + 1 or limit
        yield document[start:end], False
        start = end
    yield document[start:], True


def tokenize(documents: list[str], tokenizer: Any) -> np.ndarray:
    """One stream of tokens, with the tokenizer's end-of-text token after each document."""
    ending = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    pieces = itertools.chain.from_iterable(map(_pieces, documents))
    parts = []
    while group := list(itertools.islice(pieces, _PIECES_AT_ONCE)):
        encoded = tokenizer([text for text, _ in group], add_special_tokens=False, verbose=False)["input_ids"]
        for ids, (_, is_last) in zip(encoded, group, strict=True):
            parts.append(np.array(ids + ending if is_last else ids, dtype=np.int32))
    return np.concatenate(parts)


class Batches:
    """Sequences cut end to end from the stream, shuffled anew for each pass over them."""

    def __init__(self, tokens: np.ndarray, seq_len: int, batch_size: int, seed: int) -> None:
        count = len(tokens) // seq_len
        if count == 0:
            raise UsageError(
                f"the data has {len(tokens)} tokens, fewer than one sequence; lower --seq-len from {seq_len}"
            )
        self.fingerprint = hashlib.sha256(tokens.data).hexdigest()
        self._sequences = tokens[: count * seq_len].reshape(count, seq_len)
        self._batch_size, self._seed = batch_size, seed
        self._epoch, self._order = -1, np.arange(count)

    def _sequence(self, position: int) -> np.ndarray:
        epoch, place = divmod(position, len(self._sequences))
        if epoch != self._epoch:
            self._epoch, self._order = (
                epoch,
                np.random.default_rng([self._seed, epoch]).permutation(len(self._order)),
            )
        return np.asarray(self._sequences[self._order[place]])

    def __getitem__(self, index: int) -> Tensor:
        positions = range(index * self._batch_size, (index + 1) * self._batch_size)
        return torch.from_numpy(np.stack([self._sequence(position) for position in positions])).long()
