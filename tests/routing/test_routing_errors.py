"""The routing ops' errors."""

import re

import pytest
import torch

import warpsmith as ws
from warpsmith import routing

X, IDS = torch.ones(3, 8), torch.zeros(3, 2, dtype=torch.int64)
POSITIONS, OWNERS = torch.arange(6, dtype=torch.int32).view(3, 2), torch.zeros(6, dtype=torch.int32)
ROWS = torch.ones(6, 8)
BAD_VALUES = {
    "topk_gate: k is 9, expected 1 to 8": lambda: ws.topk_gate(X, 9),
    "topk_gate: k is 0, expected 1 to 8": lambda: ws.topk_gate(X, 0),
    "topk_gate: scores has shape [8], expected rank 2": lambda: ws.topk_gate(X[0], 1),
    "group_topk: k is 3, expected 1 to 2": lambda: routing.group_topk(X.view(3, 2, 4), 3),
    "group_topk: summed is 5, expected 1 to 4": lambda: routing.group_topk(X.view(3, 2, 4), 1, summed=5),
    "gate: k is 5, expected at most the 4 experts of the top_groups": lambda: routing.gate(
        X, 5, groups=4, top_groups=2
    ),
    "gate: groups is 3, expected a divisor of the 8 experts": lambda: routing.gate(X, 1, groups=3, top_groups=1),
    "gate: top_groups is 0, expected 1 to 4": lambda: routing.gate(X, 1, groups=4),
    "gate: scoring is 'identity', expected 'softmax', ": lambda: routing.gate(X, 1, scoring="identity"),
    "gate: scale is inf, expected a finite number": lambda: routing.gate(X, 1, scale=torch.inf),
    "gate: bias has shape [3], expected [8]": lambda: routing.gate(X, 1, bias=X[:, 0]),
    "gate: fixed_ids has shape [3, 2], expected [3, 1]": lambda: routing.gate(X, 1, fixed_ids=IDS),
    "gate: fixed_mask is given alone": lambda: routing.gate(X, 1, fixed_mask=X[:, 0] > 0),
    "gate: logical_ids_out has shape [3, 2], expected [3, 1]": lambda: routing.gate(X, 1, logical_ids_out=IDS),
    "gate: ep_rank is 2, expected 0 to 1": lambda: routing.gate(X, 1, placement=routing.Placement(2, 2)),
    "gate: one of to_physical_map and logical_count": lambda: routing.gate(
        X, 1, placement=routing.Placement(to_physical_map=IDS)
    ),
    "expert_mapping: alignment is 0, expected 1 or more": lambda: routing.expert_mapping(IDS, 4, alignment=0),
    "expert_mapping: the mapping has 3221225472 rows": lambda: routing.expert_mapping(IDS, 3, alignment=2**30),
    "group_count: num_experts is 0, expected 1 to": lambda: routing.group_count(IDS, 0),
    "aux_fi: aux_topk is 0, expected 1 to": lambda: routing.aux_fi(IDS, 4, 0),
    "expand: token_topk_to_pos has shape [3, 2], expected [6, 2]": lambda: routing.expand(ROWS, POSITIONS, OWNERS),
    "expand_with_scales: scales has shape [3, 8], expected [3, 1]": lambda: routing.expand_with_scales(
        X, X, POSITIONS, OWNERS, block_size=32
    ),
    "reduce: weights has shape [3, 8], expected [3, 2]": lambda: routing.reduce(ROWS, POSITIONS, X),
    "reduce: out has shape [6, 8], expected [3, 8]": lambda: routing.reduce(ROWS, POSITIONS, out=ROWS),
    "reduce: out is given and a tensor requires grad": lambda: routing.reduce(
        ROWS.clone().requires_grad_(), POSITIONS, out=X
    ),
    "mask_by_tp: ep_size is 3, expected a divisor of the 8 experts": lambda: routing.mask_by_tp(
        IDS, 8, ep_size=3, tp_rank=0, tp_size=2
    ),
    "mask_by_tp: tp_rank is 2, expected 0 to 1": lambda: routing.mask_by_tp(
        IDS, 8, ep_size=4, tp_rank=2, tp_size=2
    ),
}
BAD_TYPES = {
    "gate: logits has dtype float64, expected float32 or bfloat16 or float16": lambda: routing.gate(X.double(), 1),
    "gate: mask has dtype float32, expected bool": lambda: routing.gate(X, 1, mask=X[:, 0]),
    "gate: weight_dtype is torch.int32, expected float32": lambda: routing.gate(X, 1, weight_dtype=torch.int32),
    "expert_mapping: ids has dtype float32, expected int64 or int32": lambda: routing.expert_mapping(X, 4),
    "reduce: token_topk_to_pos has dtype int64, expected int32": lambda: routing.reduce(ROWS, IDS),
    "reduce: out_dtype is torch.float16, expected torch.float32 or": lambda: routing.reduce(
        ROWS, POSITIONS, out_dtype=torch.float16
    ),
}


@pytest.mark.parametrize("message", [*BAD_VALUES, *BAD_TYPES])
def test_bad_arguments_are_named(message):
    with pytest.raises(ValueError if message in BAD_VALUES else TypeError, match=re.escape(message)):
        (BAD_VALUES | BAD_TYPES)[message]()
