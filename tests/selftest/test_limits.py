"""Each limit of docs/ops.md refuses a call before much is allocated. The inputs are one element, expanded."""

import re

import pytest
import torch

import warpsmith as ws
from support.memory import memory_left
from warpsmith import engram, mhc, quant, routing
from warpsmith._core.limits import MAX_COUNT, MAX_EXTENT, MAX_GATED
from warpsmith._core.native import native
from warpsmith.selftest.oracles.quant import FP8_COLUMNS, FP8_ROWS

COUNT, GATED, EXTENT = MAX_COUNT + 1, MAX_GATED + 1, MAX_EXTENT + 1


def x(*shape, dtype=torch.bfloat16):
    return torch.zeros((), dtype=dtype).expand(shape)


def fp32(*shape):
    return x(*shape, dtype=torch.float32)


def ids(*shape):
    return x(*shape, dtype=torch.int32)


def weights():
    return ws.quantize(x(1, 32, 32), "mxfp8").mT


def conv(tokens, taps, dilation):
    tensors = x(tokens, 1, 8), x(tokens, 2, 8), fp32(1, 8), fp32(1, 8), fp32(1, 8, taps), ids(tokens)
    return engram.gated_conv(*tensors, dilation=dilation)


def moe(tokens, precision):
    return ws.moe(x(tokens, 8), x(8, 16, 8), x(8, 8, 8), ids(tokens, 8), x(tokens, 8), precision=precision)


def glu_backward(rows):
    kept = ws.QuantizedTensor(FP8_ROWS, (rows, 256), x(rows, 256, dtype=torch.uint8), fp32(2 * rows))
    return quant.glu_backward(kept, x(rows, 128), FP8_ROWS, FP8_COLUMNS)


CALLS = [
    ("13 axes, expected at most 12", lambda: ws.rms_norm(x(*[1] * 13))),
    (f"slots in ids is {COUNT}, expected 0 to 2147418111", lambda: routing.expert_mapping(ids(COUNT, 1), 8)),
    (f"slots in ids is {COUNT}, expected 0 to 2147418111", lambda: routing.group_count(ids(COUNT, 1), 8)),
    (f"num_experts is {COUNT}, expected 1 to", lambda: routing.expert_mapping(ids(4, 1), COUNT)),
    (f"num_experts is {COUNT}, expected 1 to", lambda: routing.group_count(ids(4, 1), COUNT)),
    (f"num_experts is {COUNT}, expected 1 to", lambda: routing.aux_fi(ids(4, 1), COUNT, 1)),
    (f"{COUNT} rows, expected at most", lambda: routing.expert_mapping(ids(4, 1), 8, rows=COUNT)),
    (f"{2**33 - 2**30} rows, expected at most", lambda: routing.expert_mapping(ids(4, 1), 8, alignment=2**30)),
    (f"pos_to_expert is {COUNT}, expected 0 to", lambda: routing.expand(x(4, 8), ids(4, 1), ids(COUNT))),
    (f"rows of x is {COUNT}, expected 0 to", lambda: routing.reduce(x(COUNT, 8), ids(4, 1))),
    (f"experts is {GATED}, expected 1 to 1073709055", lambda: ws.topk_gate(x(2**30, GATED), 1)),
    (f"experts is {GATED}, expected 1 to 1073709055", lambda: routing.gate(x(2**30, GATED), 1)),
    (f"shared_experts is {GATED}, expected 0 to", lambda: routing.gate(x(4, 8), 2, shared_experts=GATED)),
    (f"k is {2**40}, expected 1 to 8", lambda: ws.topk_gate(x(4, 8), 2**40)),
    ("k is 9, expected 1 to 8", lambda: routing.gate(x(2**30, 8), 9)),
    ("k is 3, expected 1 to 2", lambda: routing.group_topk(x(2**30, 2, 4), 3)),
    ("expected no extent over 1073741824", lambda: ws.grouped_mm(x(8, EXTENT), x(1, EXTENT, 8), ids(1))),
    (f"an axis is {EXTENT}", lambda: ws.grouped_mm(x(EXTENT, 8), x(1, 8, 8), ids(1))),
    (f"an axis is {EXTENT}", lambda: ws.grouped_mm(x(8, 8), x(8, EXTENT), ids(1))),
    (f"moe: the length of an axis is {2**31}", lambda: moe(2**28, "bf16")),
    (f"moe: the length of an axis is {2**31}", lambda: moe(2**28, "fp8")),
    (f"an axis is {EXTENT}, expected 0 to 1073741824", lambda: ws.scaled.matmul(x(EXTENT, 32), weights(), ids(1))),
    (f"an axis is {EXTENT}", lambda: ws.scaled.glu(x(4, 32), weights(), ids(1), gather=ids(EXTENT))),
    (f"values is {2**53}, expected 0 to {2**52}", lambda: ws.quantize(x(2**27, 2**26), "fp8")),
    (f"an axis is {2**30}, expected 0 to {2**30 - 1}", lambda: glu_backward(2**30)),
    (
        f"weights has {2**31} elements, expected fewer",
        lambda: ws.quantize(x(4, 8), "fp8", swiglu=quant.Swiglu(slots=ids(4), weights=fp32(2**31, 1))),
    ),
    ("streams is 9, expected 1 to 8", lambda: mhc.expand(x(2**30, 8), 9)),
    ("9 streams, expected 1 to 8", lambda: mhc.apply(x(2**30, 9, 8), fp32(2**30, 9))),
    ("streams is 9, expected 1 to 8", lambda: mhc.sinkhorn(fp32(2**30, 9, 9))),
    ("streams is 9, expected 1 to 8", lambda: mhc.split(fp32(2**30, 99), fp32(3), fp32(99))),
    ("streams is 9, expected 1 to 8", lambda: mhc.head_mix(fp32(2**30, 9), fp32(1), fp32(9))),
    (f"an axis is {EXTENT}", lambda: mhc.project(x(EXTENT, 1, 8), fp32(3, 8))),
    (f"an axis is {2**31}", lambda: mhc.head(x(1, 2, 2**30), fp32(2, 2**31), fp32(1), fp32(2))),
    # In 32 bits these would be 1.
    (f"repeat is {2**32 + 1}, expected", lambda: mhc.sinkhorn(fp32(2, 2), repeat=2**32 + 1)),
    (f"repeat is {1 - 2**32}, expected", lambda: mhc.pre(x(1, 8), fp32(3, 8), fp32(3), fp32(3), repeat=1 - 2**32)),
    ("taps is 5, expected 1 to 4", lambda: conv(2**30, 5, 1)),
    (f"dilation is {COUNT}, expected 1 to", lambda: conv(2, 4, COUNT)),
    ("rows in all, expected at most 2147483647", lambda: ws.nn.Engram(8, 1, 9, table_size=2**28)),
]


@pytest.mark.parametrize(("message", "call"), CALLS, ids=range(len(CALLS)))
def test_a_size_past_its_limit_is_refused_in_little_memory(message, call):
    with memory_left("cpu", 256 << 20), pytest.raises(ValueError, match=re.escape(message)):
        call()


def test_the_limits_themselves_are_taken():
    tokens = torch.empty(MAX_COUNT, 1, dtype=torch.int32, device="meta")
    assert len(routing.expert_mapping(tokens, MAX_COUNT).pos_to_token) == MAX_COUNT
    assert ws.topk_gate(torch.empty(1, MAX_GATED, device="meta"), MAX_GATED).shape == (1, MAX_GATED)
    assert mhc.project(x(0, 1, MAX_EXTENT).to("meta"), torch.empty(3, MAX_EXTENT, device="meta")).shape == (0, 3)


def test_the_library_has_the_same_limit_on_a_gates_experts():
    with pytest.raises(ValueError, match=f"experts is {GATED}, expected 1 to {MAX_GATED}"):
        native.topk_gate(x(1, GATED), torch.empty(1, 1, dtype=torch.int64), None, None, 0, "")
