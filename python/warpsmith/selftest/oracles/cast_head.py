"""The FP8 head with its exponentials in the product's epilogue, element by element.

The head's weight is a permutation, so the hidden states are the logits, and their gradient is the logits' gradient.
"""

from typing import Any
from unittest import mock

import torch
from torch import Tensor

from warpsmith import reference
from warpsmith.layers import head_cross_entropy
from warpsmith.layers.head_products import wide_channels
from warpsmith.selftest.compare import Device, Function, Tensors, assert_close, evaluate

#: Of a rounding to E4M3, with room for those to bfloat16 beside it. Below the second share of its block's amax, a
#: value may become 0.
_ROUNDING, _UNDERFLOW = 2**-4 + 2**-6, 2**-17


def inputs_of(tokens: int, classes: int, device: Device, spread: int = 0) -> Tensors:
    """FP8 holds the hidden states exactly. Their deviation is 2, times up to `2**spread`."""
    codes = (64 * torch.randn(tokens, classes)).clamp(-448, 448).to(torch.float8_e4m3fn).float()
    codes[:, ::128] = -448
    codes[:, 1 : 1 + wide_channels(classes)] = -896  # So these are the channels that stay in bfloat16.
    hidden = codes / 32 * 2 ** torch.randint(spread + 1, (tokens, 1))
    head = torch.eye(classes)[torch.randperm(classes)]
    target = torch.randint(classes, (tokens,)).masked_fill(torch.rand(tokens) < 0.1, -100)
    floats = {"hidden": hidden, "head_weight": head}
    return {name: x.to(device, torch.bfloat16) for name, x in floats.items()} | {"target": target.to(device)}


def _assert_within(actual: Tensor, exact: Tensor, bound: Tensor, name: str) -> None:
    off = ~((actual.double() - exact).abs() <= bound + 2**-62)  # The recipe's least amax is 2^-64.
    assert not off.any(), f"{name}: {int(off.sum())} of {off.numel()} elements are off"


def check(ours: Function, inputs: Tensors, **options: Any) -> None:
    """`ours` is `linear_cross_entropy` in FP8, with these options already."""
    with mock.patch.object(head_cross_entropy, "exponentials_are_faster", return_value=True):
        actual = evaluate(ours, inputs)
    exact = evaluate(lambda **given: reference.linear_cross_entropy(**given, **options), inputs, torch.float64)
    assert_close(actual["output 0"], exact["output 0"], ulps=64, floor=1.0, name="output 0")

    hidden, head = inputs["hidden"].double(), inputs["head_weight"].double()
    size = (exact["gradient of hidden"] @ head.T).abs()
    blocks = size.unflatten(1, (-1, 128)).amax(2).repeat_interleave(128, 1)
    # The target's block is rounded again, under the target's own amax.
    roundings = 1 + (torch.arange(len(head), device=head.device) // 128 == inputs["target"][:, None] // 128)
    bound = roundings * (_ROUNDING * size + _UNDERFLOW * blocks)
    _assert_within(actual["gradient of hidden"], exact["gradient of hidden"], bound @ head, "gradient of hidden")
    if len(size):  # The weight's gradient has them cast once more, and the hidden states in blocks of 128 x 128.
        bound += _ROUNDING * (size + bound) + _UNDERFLOW * size.amax(0)
        bound = bound.T @ hidden.abs() + _UNDERFLOW * hidden.abs().max() * size.sum(0)[:, None]
        name = "gradient of head_weight"
        _assert_within(actual[name], exact[name], bound, name)
