"""Replaces the allocators that the ops use with ones that poison and fence what they return."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor

GUARD_BYTES = 256
NAN_POISON = 0xFF  # NaN in every floating dtype.
ID_POISON = 0x7B  # Does not read as -1 in a table of integers.

ALLOCATORS = ((torch, "empty_like"), (torch.Tensor, "new_empty"), (torch.Tensor, "new_empty_strided"))


class Fences:
    """`poison` may change until the first allocation."""

    def __init__(self, poison: int = NAN_POISON) -> None:
        self.poison = poison
        self.guards: list[Tensor] = []

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for owner, name in ALLOCATORS:
                stack.enter_context(mock.patch.object(owner, name, self._fenced(getattr(owner, name))))
            yield

    def _fenced(self, allocate: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def fenced(*args: Any, **kwargs: Any) -> Tensor:
            plain = allocate(*args, **kwargs)
            size = plain.untyped_storage().nbytes()
            raw = torch.full((size + 2 * GUARD_BYTES,), self.poison, dtype=torch.uint8, device=plain.device)
            self.guards += [raw[:GUARD_BYTES], raw[-GUARD_BYTES:]]
            return plain.set_(
                raw.untyped_storage(), GUARD_BYTES // plain.element_size(), plain.shape, plain.stride()
            )

        return fenced

    def check(self) -> None:
        assert self.guards, "nothing was allocated through the fences"
        for device in {guard.device for guard in self.guards}:
            guards = torch.cat([guard for guard in self.guards if guard.device == device])
            assert (guards == self.poison).all(), "a kernel wrote outside its output"
