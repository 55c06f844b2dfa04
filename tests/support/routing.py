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


def exact_topk(keys, k):
    """A stable sort puts NaN first and leaves equals, the two zeros included, in order."""
    return keys.cpu().sort(dim=-1, descending=True, stable=True).indices[..., :k].to(keys.device)


def exact_group_topk(keys, k, summed):
    best = keys.sort(dim=-1, descending=True).values[..., :summed]
    return exact_topk(sum(best.unbind(-1)), k)


def exact_scores(logits, scoring):
    if scoring == "softmax":
        return logits.softmax(-1)
    return logits.sigmoid() if scoring == "sigmoid" else torch.nn.functional.softplus(logits).sqrt()


def exact_choice(logits, k, scoring="softmax", bias=None, groups=0, top_groups=0):
    logits = logits.detach().double()
    keys = (logits if scoring == "softmax" else exact_scores(logits, scoring)) + (0 if bias is None else bias)
    if groups:
        grouped = keys.unflatten(1, (groups, -1))
        kept = torch.zeros_like(grouped[..., 0], dtype=torch.bool)
        kept.scatter_(1, exact_group_topk(grouped, top_groups, 2), True)
        keys = grouped.where(kept[..., None], -torch.inf).flatten(1)
    return exact_topk(keys, k)


def exact_weights(logits, ids, scoring="softmax", normalize=True, scale=1.0):
    scores = exact_scores(logits, scoring).gather(1, ids.clamp(min=0)).where(ids >= 0, 0)
    return scale * (scores / (1e-20 + scores.sum(1, keepdim=True)) if normalize else scores)


def exact_tp_mask(ids, experts, ep_size, tp_rank, tp_size):
    kept = torch.arange(experts).view(ep_size, -1)[tp_rank::tp_size].flatten().tolist()
    numbers = {expert: number for number, expert in enumerate(kept)}
    return ids.cpu().clone().apply_(lambda expert: numbers.get(expert, -1)).to(ids.device)
