"""Operands for grouped products whose sums are exact, so that results compare bit for bit."""

import itertools

import torch

import warpsmith as ws

SIZES = {
    "off the tile grid": [1, 7, 127, 129, 64, 65],
    "empty first, last and adjacent": [0, 130, 0, 0, 300, 0],
    "all empty": [0, 0, 0],
    "odd numbers of tiles": [384, 128, 641],
    "more groups than lanes": [(7 * e) % 11 for e in range(70)],
}


def integers(*shape, dtype, device, largest=2):
    return torch.randint(-largest, largest + 1, shape, device=device).to(dtype)


def ends_of(sizes, device):
    return torch.tensor(list(itertools.accumulate(sizes)), dtype=torch.int32, device=device)


def assert_exact(actual, exact, name="result"):
    """`actual` is the FP64 result rounded once."""
    assert actual.shape == exact.shape, name
    wrong = actual != exact.to(actual.dtype)
    assert not wrong.any(), f"{name}: {int(wrong.sum())} of {wrong.numel()} differ, first at {wrong.nonzero()[0]}"


def assert_pinned_backend_ran(device, dtype):
    """Shapes meant for the Hopper kernel must not slip through to the portable one."""
    pinned = ws.explain_backend("grouped_mm", device).backend
    assert ws.last_backend("grouped_mm") == ("cuda" if pinned == "sm90" and dtype == torch.float32 else pinned)
