"""Replaces the allocators that the ops use with ones that poison and fence what they return."""

import torch

GUARD_BYTES = 256
POISON = 0xFF  # NaN in every floating dtype.


class Fences:
    def __init__(self, monkeypatch):
        self.guards = []
        for owner, name in (
            (torch, "empty_like"),
            (torch.Tensor, "new_empty"),
            (torch.Tensor, "new_empty_strided"),
        ):
            monkeypatch.setattr(owner, name, self._fenced(getattr(owner, name)))

    def _fenced(self, allocate):
        def fenced(*args, **kwargs):
            plain = allocate(*args, **kwargs)
            size = plain.untyped_storage().nbytes()
            raw = torch.full((size + 2 * GUARD_BYTES,), POISON, dtype=torch.uint8, device=plain.device)
            self.guards += [raw[:GUARD_BYTES], raw[-GUARD_BYTES:]]
            return plain.set_(
                raw.untyped_storage(), GUARD_BYTES // plain.element_size(), plain.shape, plain.stride()
            )

        return fenced

    def check(self):
        assert self.guards, "nothing was allocated through the fences"
        for device in {guard.device for guard in self.guards}:
            guards = torch.cat([guard for guard in self.guards if guard.device == device])
            assert (guards == POISON).all(), "a kernel wrote outside its output"
