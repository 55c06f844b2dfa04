"""How each kind of Engram vector is run and checked."""

import torch

from warpsmith import engram
from warpsmith.selftest.compare import assert_equal

WEIGHTS = ("weight_hidden", "weight_embed")


def ngram_hash(vector):
    ids, multipliers, sizes, offsets = map(
        vector.input, ("ngram_token_ids", "multipliers", "vocab_sizes", "offsets")
    )
    assert_equal(engram.table_offsets(sizes), offsets)
    vector.expect_equal(indices=engram.ngram_hash(ids, multipliers, sizes, offsets))


def gate(vector):
    x, k, v = map(vector.input, "xkv")
    weights = {name: vector[f"in_{name}"].requires_grad_() for name in WEIGHTS}
    for weight in weights.values():  # The stored gradients are FP32.
        weight.main_grad = torch.zeros_like(weight, dtype=torch.float32)
    options = {"eps": vector.option("eps"), "clamp": vector.option("clamp_value")}

    fused = engram.fused_weight(**weights)
    vector.expect_equal(weight_fused=fused)
    statistics = engram.gate_forward(x, k, v, fused, **options)[1]
    for name, actual in engram.GateStatistics(*statistics.unbind(-1))._asdict().items():
        vector.expect_close(f"out_{name}", actual)

    y = engram.gate(x, k, v, **weights, **options)
    vector.expect_close("out_y", y)
    vector.expect_gradients("y", y)
    for name, weight in weights.items():
        stored = vector[f"grad_{name}"]  # Itself within 2e-6 of FP64, as a share of its largest magnitude.
        torch.testing.assert_close(weight.main_grad, stored, rtol=0, atol=4e-6 * stored.abs().max().item())


def grad_w_reduce(vector):
    gradients = {name: vector[f"in_grad_{name}"] for name in WEIGHTS}
    gradients = {name: torch.empty_like(before).copy_(before) for name, before in gradients.items()}  # Fenced.
    engram.grad_w_reduce(vector.input("grad_w_partial"), *map(vector.input, WEIGHTS), *gradients.values())
    for name, gradient in gradients.items():
        vector.expect_close(f"out_grad_{name}", gradient)


CHECKS = {"hash_": ngram_hash, "gate_": gate, "grad_w_reduce_": grad_w_reduce}
