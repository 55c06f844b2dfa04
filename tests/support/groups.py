"""Sizes of groups for the grouped products' tests."""

import torch

import warpsmith as ws

SIZES = {
    "off the tile grid": [1, 7, 127, 129, 64, 65],
    "empty first, last and adjacent": [0, 130, 0, 0, 300, 0],
    "all empty": [0, 0, 0],
    "odd numbers of tiles": [384, 128, 641],
    "more groups than lanes": [(7 * e) % 11 for e in range(70)],
}


def backend_that_ran(op):
    """Under --torch-products, PyTorch's kernels count as `cuda`'s."""
    return ws.last_backend(op).replace("torch", "cuda")


def assert_pinned_backend_ran(device, dtype):
    """Shapes meant for the Hopper kernel must not slip through to the portable one."""
    pinned = ws.explain_backend("grouped_mm", device).backend
    assert backend_that_ran("grouped_mm") == ("cuda" if pinned == "sm90" and dtype == torch.float32 else pinned)
