"""The ops' rules on DTensors. Sizes of 5 leave the last of four ranks nothing, and those of 7 leave it less."""

import functools
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import warpsmith as ws
from support.dtensors import S0, S1, S2, P, R, check, grid, line, placed
from support.models import FINE
from support.traffic import Traffic
from warpsmith import reference
from warpsmith.selftest.compare import assert_close, relative_error

GATHER, REDUCE, SCATTER = "all_gather", "all_reduce", "reduce_scatter"
Y = "output 0"


def _random(device, **shapes):
    return {name: torch.randn(shape).to(device) for name, shape in shapes.items()}


def _pair(name, **options):
    return functools.partial(getattr(ws, name), **options), functools.partial(getattr(reference, name), **options)


def _check_norms(device, mesh):
    row, rows = (12,), (5, 7, 12)
    for name, options, inputs in (
        ("rms_norm", {"offset": 1.0, "eps": 0.1}, _random(device, x=rows, weight=row)),
        ("add_rms_norm", {"eps": 0.1}, _random(device, x=rows, residual=rows, weight=row)),
        ("layer_norm", {"eps": 0.1}, _random(device, x=rows, weight=row, bias=row)),
        ("softmax", {}, _random(device, x=rows)),
    ):
        vectors = [key for key in ("weight", "bias") if key in inputs]
        for shard in (R, S0, S1) if mesh.ndim == 1 else ((S0, S1), (S1, S1), (R, S0)):
            whole, partial = (
                (R, R if shard == R else P) if mesh.ndim == 1 else ((R, R), (R if shard[0] == R else P, P))
            )
            placements = {key: whole if key in vectors else shard for key in inputs}
            gives = {Y: shard, "gradient of x": shard} | {f"gradient of {key}": partial for key in vectors}
            check(*_pair(name, **options), inputs, mesh, placements, {}, gives)
        if mesh.ndim == 1:  # A row must be whole.
            placements = dict.fromkeys(inputs, R) | {"x": S2}
            check(*_pair(name, **options), inputs, mesh, placements, {GATHER: 1}, {Y: R})


def _check_activations(device, mesh):
    for name, options in (("swiglu", {"gate_multiplier": 0.5}), ("geglu", {"approximate": "none"})):
        inputs = _random(device, gate=(5, 2, 7), up=(5, 2, 7))
        for shard in (S0, S2):
            check(*_pair(name, **options), inputs, mesh, {"gate": shard, "up": shard}, {}, {Y: shard})
        packed = _random(device, gate=(5, 8))
        check(*_pair(name, **options), packed, mesh, {"gate": S0}, {}, {Y: S0})
        check(*_pair(name, **options), packed, mesh, {"gate": S1}, {GATHER: 1}, {Y: R})


def _check_rope(device, mesh):
    for table in ((7, 4), (1, 7, 4), (5, 7, 4)):
        inputs = _random(device, q=(5, 6, 7, 8), k=(5, 3, 7, 8), cos=table, sin=table)
        for shard in (S0, S1, S2):
            check(*_pair("rope"), inputs, mesh, {"q": shard, "k": shard}, {}, {Y: shard, "output 1": shard})
    check(*_pair("rope"), inputs, mesh, {"q": S2, "k": S2, "cos": S1, "sin": R}, {})
    q, _ = ws.rope(placed(inputs["q"], mesh, S1), placed(inputs["k"], mesh, S1), inputs["cos"], inputs["sin"])
    assert q.transpose(1, 2).is_contiguous()


def _check_linear(device, mesh):
    inputs = _random(device, x=(2, 5, 7), weight=(5, 7), bias=(5,))
    oracle = lambda x, weight, bias: F.linear(x, weight, bias)  # noqa: E731
    for precision, ulps in (("bf16", 2), (FINE, 40_000)):
        for (x, weight, bias), moves, gives in (
            ((S1, R, R), {}, {Y: S1, "gradient of weight": P, "gradient of bias": P}),
            ((R, S0, S0), {}, {Y: S2, "gradient of x": P, "gradient of weight": S0}),
            ((S2, S1, R), {}, {Y: P, "gradient of x": S2, "gradient of weight": S1}),
            ((S1, S0, S0), {GATHER: 1, SCATTER: 1}, {Y: S2, "gradient of x": S1}),
        ):
            placements, linear = (
                {"x": x, "weight": weight, "bias": bias},
                functools.partial(ws.linear, precision=precision),
            )
            check(linear, oracle, inputs, mesh, placements, moves, gives, ulps=ulps)


def _check_recipes(device, mesh):
    """Shards of whole blocks quantize as the whole does. An empty one takes part."""
    inputs = _random(device, x=(512, 512), weight=(512, 512))
    for precision in ("fp8", "mxfp8", "mxfp4", "nvfp4"):
        for rows, columns, shards in (
            (512, 512, (R, S0)),
            (512, 512, (S1, S1)),
            (1, 32, (S0, R)),
            (16, 1, (S1, S1)),
        ):
            x, weight = inputs["x"][:rows, :columns].bfloat16(), inputs["weight"][:, :columns].bfloat16()
            operands = [
                placed(*pair[:1], mesh, pair[1]).requires_grad_() for pair in zip((x, weight), shards, strict=True)
            ]
            y = ws.linear(*operands, precision=precision).full_tensor()
            y.backward(upstream := torch.randn(y.shape).to(y))
            assert 0.005 < relative_error(y, x.double() @ weight.double().T) < 0.3
            assert relative_error(operands[1].grad.full_tensor(), upstream.double().T @ x.double()) < 0.5
            if precision != "nvfp4" and shards == (R, S0):  # That has a scale for each shard.
                assert_close(y, ws.linear(x, weight, precision=precision))


def _check_divergences(device, mesh):
    inputs = {name: x.log_softmax(-1) for name, x in _random(device, log_q=(5, 7, 5), target=(5, 7, 5)).items()}
    shards = (S0, S2) if mesh.ndim == 1 else ((S1, S2),)
    for shard in shards:
        for reduction in ("mean", "batchmean", "sum", "none"):
            moves = {} if reduction == "none" else {REDUCE: mesh.ndim}
            check(
                *_pair("kl_div", reduction=reduction, log_target=True),
                inputs,
                mesh,
                dict.fromkeys(inputs, shard),
                moves,
            )
    labels = torch.zeros(5, 7, dtype=torch.long, device=device)
    labels[:2], labels[3, 2:] = -100, -100
    inputs["log_p"] = inputs.pop("target")
    for shard in shards:
        for given in (None, labels, torch.full_like(labels, -100)):
            moves = {REDUCE: mesh.ndim + (given is not None and shard != S2)}
            check(*_pair("jsd", beta=0.3, labels=given), inputs, mesh, dict.fromkeys(inputs, shard), moves)
    if mesh.ndim == 1:
        inputs = _random(
            device, student_hidden=(5, 7, 4), student_weight=(9, 4), teacher_hidden=(5, 7, 6), teacher_weight=(9, 6)
        )
        placements = {name: S0 if "hidden" in name else R for name in inputs}
        pair = _pair("linear_jsd", labels=labels, temperature=2.0)
        check(*pair, inputs, mesh, placements, {REDUCE: 2}, {"gradient of student_weight": P})


def _check_partial_input_and_module(device, mesh):
    inputs = _random(device, x=(2, 8, 6), residual=(2, 8, 6), weight=(6,))
    check(
        *_pair("add_rms_norm"),
        inputs,
        mesh,
        {"x": P, "residual": S1, "weight": R},
        {SCATTER: 1, GATHER: 1},
        {Y: S1},
    )
    x, weight = (placed(torch.ones(3, 7, device=device), mesh, S1).requires_grad_() for _ in range(2))
    ws.linear(x, weight).sum().backward()
    assert weight.grad.placements == (S1,)  # Uneven columns, in a leaf.
    norm = ws.nn.RMSNorm(6, 1e-6, device=device)
    norm.weight = torch.nn.Parameter(placed(inputs["weight"], mesh, R))
    with Traffic() as traffic:
        y = norm(placed(inputs["x"], mesh, S1))
    assert not traffic.calls
    assert_close(y.full_tensor(), reference.rms_norm(inputs["x"].double(), inputs["weight"].double()))


@pytest.mark.ranks(2, 4)
def test_rules_give_the_whole_result_with_no_needless_collective(device, world):
    mesh = line(device)
    for checks in (_check_norms, _check_activations, _check_rope, _check_linear, _check_divergences):
        checks(device, mesh)
    _check_partial_input_and_module(device, mesh)
    if world == 2:
        _check_recipes(device, mesh)
    else:
        _check_norms(device, mesh := grid(device))
        _check_divergences(device, mesh)
        inputs = _random(device, x=(5, 7), weight=(3, 7), bias=(3,))
        placements = {"x": (S0, S1), "weight": (R, S1), "bias": (R, R)}
        check(
            ws.linear, lambda x, weight, bias: F.linear(x, weight, bias), inputs, mesh, placements, {}, {Y: (S0, P)}
        )


@pytest.mark.ranks(2)
def test_what_has_no_rule_is_refused_on_every_rank(device):
    mesh = line(device)

    def sharded(*shape, dtype=torch.float32):
        return placed(torch.ones(shape, dtype=dtype, device=device), mesh, S0)

    x, ends = sharded(5, 8), sharded(2, dtype=torch.int32)
    for call, error, reason in (
        (
            lambda: ws.rms_norm(x, torch.ones(8)),
            TypeError,
            "rms_norm: weight is a Tensor, expected a DTensor, as x is",
        ),
        (
            lambda: ws.rms_norm(torch.ones(8, device=device), sharded(8)),
            RuntimeError,
            "mixed torch.Tensor and DTensor",
        ),
        (lambda: ws.swiglu(x, sharded(6, 8)), ValueError, r"swiglu: up has shape \[6, 8\], expected \[5, 8\]"),
        (lambda: ws.geglu(x, sharded(5)), ValueError, r"geglu: up has shape \[5\], expected \[5, 8\]"),
        (lambda: ws.cross_entropy(x, torch.zeros(3).long()), ValueError, r"target has shape \[3\], expected \[5\]"),
        (lambda: ws.rope(x, x, x, x), ValueError, r"rope: q has shape \[5, 8\]"),
        (lambda: ws.kl_div(x, x, reduction="all"), ValueError, "reduction is 'all'"),
    ):
        with pytest.raises(error, match=reason):
            call()
    for call in (
        lambda: ws.transpose(x),
        lambda: ws.topk_gate(x, 2),
        lambda: ws.routing.gate(x, 2),
        lambda: ws.grouped_mm(x, sharded(2, 8, 8), ends),
    ):
        with pytest.raises(NotImplementedError, match=r"warpsmith\..* does not have a sharding strategy"):
            call()


def test_importing_warpsmith_leaves_dtensor_unimported():
    script = "import sys, warpsmith.distributed; assert 'torch.distributed.tensor' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)
