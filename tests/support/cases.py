"""One entry for each op. Adding one here puts it through the whole contract in ops/test_contract.py."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

import warpsmith as ws
from warpsmith import reference


@dataclass(frozen=True)
class Case:
    name: str
    ours: Callable
    oracle: Callable
    #: inputs(rows, width, dtype, device), by keyword.
    inputs: Callable
    #: What backends are selected by.
    op: str
    #: The size of the terms that cancel in the results when rows are narrow, or floor(inputs).
    floor: float | Callable = 0.0
    #: Whether it has matmuls, which autocast narrows and whose kernel depends on the layout.
    multiplies: bool = False


def randn(*shape, dtype, device, scale=1.0):
    return (torch.randn(shape, device=device) * scale).to(dtype)


def away_from_zero(*shape, dtype, device):
    """Keeps the RMS of a narrow row near 1, where the norm's gradient is well conditioned."""
    x = torch.randn(shape, device=device)
    return (x + x.sign() * 0.5).to(dtype)


def targets(rows, classes, device):
    target = torch.randint(classes, (rows,), device=device)
    target[2::5] = -100
    return target


def norm_inputs(rows, width, dtype, device):
    x = away_from_zero(rows, width, dtype=dtype, device=device)
    return {"x": x, "weight": 1 + randn(width, dtype=dtype, device=device, scale=0.3)}


def add_norm_inputs(rows, width, dtype, device):
    inputs = norm_inputs(rows, width, dtype, device)
    return inputs | {"residual": (torch.rand(rows, width, device=device) - 0.5).to(dtype) / 2}


def alternating(width, device):
    return 1.0 - 2 * (torch.arange(width, device=device) % 2)


def layer_norm_inputs(rows, width, dtype, device):
    """Signs alternate, which keeps the variance of a narrow row near 1."""
    inputs = norm_inputs(rows, width, dtype, device)
    x = (inputs["x"].abs() * alternating(width, device) + 0.5).to(dtype)
    return inputs | {"x": x, "bias": randn(width, dtype=dtype, device=device)}


def softmax_inputs(rows, width, dtype, device):
    return {"x": randn(rows, width, dtype=dtype, device=device)}


def _subnormal_floor(inputs):
    """The backward pass has only y, which in FP16 is subnormal on wide rows."""
    return 2 * torch.finfo(inputs["x"].dtype).smallest_normal


def swiglu_inputs(rows, width, dtype, device):
    return {name: randn(rows, width, dtype=dtype, device=device, scale=2) for name in ("gate", "up")}


def packed_swiglu_inputs(rows, width, dtype, device):
    return {"gate": randn(rows, 2 * width, dtype=dtype, device=device, scale=2)}


def rope_inputs(rows, width, dtype, device, batch=2, heads=(3, 1)):
    angles = torch.rand(batch, rows, width, device=device) * 6.3
    q, k = (randn(batch, count, rows, width, dtype=dtype, device=device) for count in heads)
    return {"q": q, "k": k, "cos": angles.cos().to(dtype), "sin": angles.sin().to(dtype)}


def loss_inputs(rows, width, dtype, device):
    return {
        "logits": randn(rows, width, dtype=dtype, device=device, scale=2),
        "target": targets(rows, width, device),
    }


def linear_loss_inputs(rows, width, dtype, device, hidden=24):
    return {
        "hidden": randn(rows, hidden, dtype=dtype, device=device),
        "head_weight": randn(width, hidden, dtype=dtype, device=device, scale=hidden**-0.5),
        "bias": randn(width, dtype=dtype, device=device, scale=0.3),
        "target": targets(rows, width, device),
    }


def _chunked_loss(hidden, head_weight, bias, target):
    return ws.linear_cross_entropy(hidden, head_weight, target, bias=bias, chunk_tokens=max(16, len(target) // 3))


def two_distributions(rows, width, dtype, device):
    """As log-probabilities. They lean opposite ways: the divergence of narrow rows that agree is all rounding."""
    lean = alternating(width, device)
    logits = [torch.randn(rows, width, device=device) / 2 + side for side in (lean, -lean)]
    return [side.log_softmax(-1).to(dtype) for side in logits]


def kl_inputs(rows, width, dtype, device):
    return dict(zip(("log_q", "target"), two_distributions(rows, width, dtype, device), strict=True))


def jsd_inputs(rows, width, dtype, device):
    log_q, log_p = two_distributions(rows, width, dtype, device)
    return {"log_q": log_q, "log_p": log_p, "labels": targets(rows, width, device)}


def linear_jsd_inputs(rows, width, dtype, device):
    """The first feature is constant, and makes the sides lean opposite ways."""
    inputs = {}
    for side, features, lean in (("student", 24, 0.5), ("teacher", 16, -0.5)):
        hidden = randn(rows, features, dtype=dtype, device=device)
        weight = randn(width, features, dtype=dtype, device=device, scale=features**-0.5 / 3)
        hidden[:, 0], weight[:, 0] = 1, lean * alternating(width, device)
        inputs |= {f"{side}_hidden": hidden, f"{side}_weight": weight}
    return inputs | {"labels": targets(rows, width, device)}


def _chunked_jsd(labels, **heads):
    return ws.linear_jsd(**heads, labels=labels, beta=0.3, chunk_tokens=max(16, len(labels) // 3))


def grouped_inputs(rows, width, dtype, device, depth=24):
    return {
        "a": randn(rows, depth, dtype=dtype, device=device),
        "b": randn(3, width, depth, dtype=dtype, device=device, scale=depth**-0.5),
        "bias": randn(3, width, dtype=dtype, device=device, scale=0.3),
    }


def _in_three_groups(multiply):
    def grouped(a, b, bias):
        ends = torch.arange(1, 4, device=a.device, dtype=torch.int32) ** 2 * a.shape[0] // 10
        return multiply(a, b.mT, ends, bias=bias)

    return grouped


def moe_inputs(rows, width, dtype, device, experts=3, expert_width=8, slots=2):
    return {
        "x": randn(rows, width, dtype=dtype, device=device),
        "gate_up": randn(experts, 2 * expert_width, width, dtype=dtype, device=device, scale=width**-0.5),
        "down": randn(experts, width, expert_width, dtype=dtype, device=device, scale=width**-0.5),
        "expert_ids": torch.randint(experts, (rows, slots), device=device),
        "expert_weights": (torch.rand(rows, slots, device=device) / 2 + 0.25).bfloat16().to(dtype),
    }


def sparse_layer(tokens, hidden, width, dtype, device, experts=5, slots=3, bias=False, transposed=False):
    """Some slots are dead, some ids repeat in a row, and expert 1 is idle."""
    inputs = moe_inputs(tokens, hidden, dtype, device, experts, width, slots)
    ids = inputs["expert_ids"]
    ids[ids == 1], ids[::7, 0], ids[3::11] = 0, -1, experts
    if bias:
        inputs["gate_up_bias"] = randn(experts, 2 * width, dtype=dtype, device=device, scale=0.5)
        inputs["down_bias"] = randn(experts, hidden, dtype=dtype, device=device, scale=0.1)
    if transposed:
        inputs |= {name: inputs[name].mT.contiguous() for name in ("gate_up", "down")}
    return inputs


CASES = (
    Case("rms_norm", ws.rms_norm, reference.rms_norm, norm_inputs, "rms_norm", floor=1),
    Case("add_rms_norm", ws.add_rms_norm, reference.add_rms_norm, add_norm_inputs, "add_rms_norm", floor=1),
    Case("layer_norm", ws.layer_norm, reference.layer_norm, layer_norm_inputs, "layer_norm", floor=1),
    Case("softmax", ws.softmax, reference.softmax, softmax_inputs, "softmax", floor=_subnormal_floor),
    Case("geglu", ws.geglu, reference.geglu, swiglu_inputs, "geglu", floor=1),
    Case("swiglu", ws.swiglu, reference.swiglu, swiglu_inputs, "swiglu", floor=1),
    Case("packed_swiglu", ws.swiglu, reference.swiglu, packed_swiglu_inputs, "swiglu", floor=1),
    Case("rope", ws.rope, reference.rope, rope_inputs, "rope"),
    Case("cross_entropy", ws.cross_entropy, reference.cross_entropy, loss_inputs, "cross_entropy"),
    Case(
        "linear_cross_entropy",
        _chunked_loss,
        reference.linear_cross_entropy,
        linear_loss_inputs,
        "cross_entropy",
        multiplies=True,
    ),
    Case(
        "kl_div",
        partial(ws.kl_div, reduction="batchmean", log_target=True),
        partial(reference.kl_div, reduction="batchmean", log_target=True),
        kl_inputs,
        "kl_div",
    ),
    Case("jsd", partial(ws.jsd, beta=0.3), partial(reference.jsd, beta=0.3), jsd_inputs, "jsd", floor=1e-9),
    Case(
        "linear_jsd",
        _chunked_jsd,
        partial(reference.linear_jsd, beta=0.3),
        linear_jsd_inputs,
        "linear_jsd",
        floor=lambda inputs: 0.1 / max(len(inputs["labels"]) * len(inputs["student_weight"]), 1),
        multiplies=True,
    ),
    Case(
        "grouped_mm",
        _in_three_groups(ws.grouped_mm),
        _in_three_groups(reference.grouped_mm),
        grouped_inputs,
        "grouped_mm",
        floor=1,
        multiplies=True,
    ),
    Case("moe", ws.moe, reference.moe, moe_inputs, "grouped_mm", multiplies=True),
)
