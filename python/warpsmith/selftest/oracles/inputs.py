"""Well-conditioned inputs for the ops that have a `Case`, by keyword."""

import torch
from torch import Tensor

from warpsmith.selftest.compare import Device, Tensors


def randn(*shape: int, dtype: torch.dtype, device: Device, scale: float = 1.0) -> Tensor:
    return (torch.randn(shape, device=device) * scale).to(dtype)


def away_from_zero(*shape: int, dtype: torch.dtype, device: Device) -> Tensor:
    """Keeps the RMS of a narrow row near 1, where the norm's gradient is well conditioned."""
    x = torch.randn(shape, device=device)
    return (x + x.sign() * 0.5).to(dtype)


def targets(rows: int, classes: int, device: Device, distinct: bool = False) -> Tensor:
    target = (
        torch.randperm(classes, device=device)[:rows].clone()
        if distinct
        else torch.randint(classes, (rows,), device=device)
    )
    target[2::5] = -100
    return target


def norm_inputs(rows: int, width: int, dtype: torch.dtype, device: Device) -> Tensors:
    x = away_from_zero(rows, width, dtype=dtype, device=device)
    return {"x": x, "weight": 1 + randn(width, dtype=dtype, device=device, scale=0.3)}


def add_norm_inputs(rows: int, width: int, dtype: torch.dtype, device: Device) -> Tensors:
    inputs = norm_inputs(rows, width, dtype, device)
    return inputs | {"residual": (torch.rand(rows, width, device=device) - 0.5).to(dtype) / 2}


def alternating(width: int, device: Device) -> Tensor:
    return 1.0 - 2 * (torch.arange(width, device=device) % 2)


def layer_norm_inputs(rows: int, width: int, dtype: torch.dtype, device: Device) -> Tensors:
    """Signs alternate, which keeps the variance of a narrow row near 1."""
    inputs = norm_inputs(rows, width, dtype, device)
    x = (inputs["x"].abs() * alternating(width, device) + 0.5).to(dtype)
    return inputs | {"x": x, "bias": randn(width, dtype=dtype, device=device)}


def softmax_inputs(rows: int, width: int, dtype: torch.dtype, device: Device) -> Tensors:
    return {"x": randn(rows, width, dtype=dtype, device=device)}


def swiglu_inputs(rows: int, width: int, dtype: torch.dtype, device: Device) -> Tensors:
    return {name: randn(rows, width, dtype=dtype, device=device, scale=2) for name in ("gate", "up")}


def packed_swiglu_inputs(rows: int, width: int, dtype: torch.dtype, device: Device) -> Tensors:
    return {"gate": randn(rows, 2 * width, dtype=dtype, device=device, scale=2)}


def rope_inputs(
    rows: int, width: int, dtype: torch.dtype, device: Device, batch: int = 2, heads: tuple[int, int] = (3, 1)
) -> Tensors:
    angles = torch.rand(batch, rows, width, device=device) * 6.3
    q, k = (randn(batch, count, rows, width, dtype=dtype, device=device) for count in heads)
    return {"q": q, "k": k, "cos": angles.cos().to(dtype), "sin": angles.sin().to(dtype)}


def loss_inputs(rows: int, width: int, dtype: torch.dtype, device: Device) -> Tensors:
    return {
        "logits": randn(rows, width, dtype=dtype, device=device, scale=2),
        "target": targets(rows, width, device),
    }


def linear_loss_inputs(rows: int, width: int, dtype: torch.dtype, device: Device, hidden: int = 24) -> Tensors:
    """Among many classes, two tokens with one target may cancel down to their rounding, in PyTorch too."""
    return {
        "hidden": randn(rows, hidden, dtype=dtype, device=device),
        "head_weight": randn(width, hidden, dtype=dtype, device=device, scale=hidden**-0.5),
        "bias": randn(width, dtype=dtype, device=device, scale=0.3),
        "target": targets(rows, width, device, distinct=width > rows),
    }


def two_distributions(rows: int, width: int, dtype: torch.dtype, device: Device) -> list[Tensor]:
    """As log-probabilities. They lean opposite ways: the divergence of narrow rows that agree is all rounding."""
    lean = alternating(width, device)
    logits = [torch.randn(rows, width, device=device) / 2 + side for side in (lean, -lean)]
    return [side.log_softmax(-1).to(dtype) for side in logits]


def kl_inputs(rows: int, width: int, dtype: torch.dtype, device: Device) -> Tensors:
    return dict(zip(("log_q", "target"), two_distributions(rows, width, dtype, device), strict=True))


def jsd_inputs(rows: int, width: int, dtype: torch.dtype, device: Device) -> Tensors:
    log_q, log_p = two_distributions(rows, width, dtype, device)
    return {"log_q": log_q, "log_p": log_p, "labels": targets(rows, width, device)}


def linear_jsd_inputs(rows: int, width: int, dtype: torch.dtype, device: Device) -> Tensors:
    """The first feature is constant, and makes the sides lean opposite ways."""
    inputs: Tensors = {}
    for side, features, lean in (("student", 24, 0.5), ("teacher", 16, -0.5)):
        hidden = randn(rows, features, dtype=dtype, device=device)
        weight = randn(width, features, dtype=dtype, device=device, scale=features**-0.5 / 3)
        hidden[:, 0], weight[:, 0] = 1, lean * alternating(width, device)
        inputs |= {f"{side}_hidden": hidden, f"{side}_weight": weight}
    return inputs | {"labels": targets(rows, width, device)}


def grouped_inputs(rows: int, width: int, dtype: torch.dtype, device: Device, depth: int = 24) -> Tensors:
    return {
        "a": randn(rows, depth, dtype=dtype, device=device),
        "b": randn(3, width, depth, dtype=dtype, device=device, scale=depth**-0.5),
        "bias": randn(3, width, dtype=dtype, device=device, scale=0.3),
    }


def moe_inputs(
    rows: int,
    width: int,
    dtype: torch.dtype,
    device: Device,
    experts: int = 3,
    expert_width: int = 8,
    slots: int = 2,
) -> Tensors:
    return {
        "x": randn(rows, width, dtype=dtype, device=device),
        "gate_up": randn(experts, 2 * expert_width, width, dtype=dtype, device=device, scale=width**-0.5),
        "down": randn(experts, width, expert_width, dtype=dtype, device=device, scale=width**-0.5),
        "expert_ids": torch.randint(experts, (rows, slots), device=device),
        "expert_weights": (torch.rand(rows, slots, device=device) / 2 + 0.25).bfloat16().to(dtype),
    }


def sparse_layer(
    tokens: int,
    hidden: int,
    width: int,
    dtype: torch.dtype,
    device: Device,
    experts: int = 5,
    slots: int = 3,
    bias: bool = False,
    transposed: bool = False,
) -> Tensors:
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


def adamw_inputs(rows: int, width: int, dtype: torch.dtype, device: Device) -> Tensors:
    """The gradient has the sign of its average, so the two do not cancel."""
    gradient = away_from_zero(rows, width, dtype=dtype, device=device)
    return {
        "parameter": randn(rows, width, dtype=dtype, device=device),
        "gradient": gradient,
        "exp_avg": gradient * torch.rand_like(gradient),
        "exp_avg_sq": torch.rand_like(gradient),
    }
