"""Inputs and independent oracles for the routing ops, written from their definitions in NumPy and FP64."""

import numpy as np
import torch

import warpsmith as ws


def random_ids(tokens, k, experts, device, dead=0.2, dtype=torch.int64):
    """Ids that repeat within rows. A share `dead` of them is negative or past the last expert."""
    ids = torch.randint(experts, (tokens, k))
    far = 2**32 if dtype == torch.int64 else 2**31 - 1
    nothing = torch.tensor([-1, -1, experts, -7, far])[torch.randint(5, ids.shape)]
    return torch.where(torch.rand(ids.shape) < dead, nothing, ids).to(device, dtype)


def exact_mapping(ids, experts, alignment=1, rows=None):
    flat = ids.cpu().numpy().reshape(-1)
    if rows is None:
        rows = (flat.size + (alignment - 1) * experts) // alignment * alignment
    live = np.flatnonzero((flat >= 0) & (flat < experts))
    slots = live[np.argsort(flat[live], kind="stable")]
    counts = np.bincount(flat[live], minlength=experts)
    padded = -(-counts // alignment) * alignment
    starts = padded.cumsum() - padded
    places = np.arange(slots.size) + (starts - (counts.cumsum() - counts))[flat[slots]]

    def table(size, where, values):
        result = np.full(size, -1)
        result[where] = values
        return result

    by_row = (table(rows, places, values) for values in (flat[slots], slots // max(ids.shape[1], 1), slots))
    fields = (*by_row, table(flat.size, slots, places).reshape(ids.shape), starts, starts + padded, padded)
    return ws.routing.ExpertMapping(*(torch.from_numpy(field).to(ids.device, torch.int32) for field in fields))


def exact_expand(x, mapping):
    with_zero_row = torch.cat([x, x.new_zeros(1, x.shape[1])])
    return with_zero_row[mapping.pos_to_token.long()]


def exact_reduce(x, positions, weights=None):
    rows = torch.cat([x, x.new_zeros(1, x.shape[1])])[positions.long()]
    return (rows if weights is None else rows * weights.where(positions >= 0, 0)[..., None]).sum(1)


def assert_equal(actual, expected, name="result"):
    """The same dtype, shape and bits."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), name
    bits = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[actual.element_size()]
    assert torch.equal(actual.detach().view(bits).cpu(), expected.detach().view(bits).cpu()), name
