"""Times the experts of an MoE layer, forward plus backward, from the router's choices on."""

import dataclasses
import functools
import importlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

import warpsmith
from warpsmith import reference
from warpsmith.bench import experts
from warpsmith.bench.operands import Operands
from warpsmith.bench.peers import torch_peers
from warpsmith.bench.report import Record
from warpsmith.bench.timing import Contender, Setting
from warpsmith.bench.trial import ROUNDING, Trial

_DIFFERENTIATED = 4


def ids_last(moe: Callable[..., Tensor], **options: Any) -> Callable[..., Tensor]:
    """`moe` on the order of `layer_operands`, where the inputs that get gradients come first."""
    return lambda x, gate_up, down, weights, ids: moe(x, gate_up, down, ids, weights, **options)


def layer_operands(layer: experts.Layer, setting: Setting) -> Operands:
    x, upstream = (setting.random(layer.tokens, layer.hidden) for _ in range(2))
    gate_up = setting.random(layer.experts, 2 * layer.width, layer.hidden) / math.sqrt(layer.hidden)
    down = setting.random(layer.experts, layer.hidden, layer.width) / math.sqrt(layer.width)
    ids, weights = experts.gate(torch.randn(layer.tokens, layer.experts, device=setting.device), layer.top)
    return Operands((x, gate_up, down, weights.to(setting.dtype), ids), _DIFFERENTIATED, [upstream])


def _liger(x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, weights: Tensor) -> Any:
    function = importlib.import_module("liger_kernel.ops.fused_moe").LigerFusedMoEFunction
    return function.apply(x, gate_up, down, ids.int(), weights)


def _sonicmoe(shared: Operands) -> Contender:
    """SonicMoE on its own layouts, made outside the timing: gate and up rows alternate, slots are flat."""
    layer = importlib.import_module("sonicmoe.functional").moe_general_routing_inputs
    swiglu = importlib.import_module("sonicmoe.enums").ActivationType.SWIGLU
    x, gate_up, down, weights, ids = shared.inputs
    alternating = gate_up.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)
    tokens = torch.arange(len(x), dtype=torch.int32, device=x.device).repeat_interleave(ids.shape[1])
    inputs = (x.clone(), alternating, down.clone(), weights.flatten().float(), ids.flatten().int())
    operands = Operands(inputs, _DIFFERENTIATED, shared.upstream)

    def moe(x: Tensor, gate_up: Tensor, down: Tensor, weights: Tensor, ids: Tensor) -> Any:
        up_and_down = gate_up.permute(1, 2, 0), None, down.permute(1, 2, 0), None  # Each without a bias.
        stream = torch.cuda.current_stream().cuda_stream
        return layer(x, weights, tokens, ids, *up_and_down, len(down), stream, swiglu)[0]

    def converted(results: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        out, x_grad, gate_up_grad, down_grad, weights_grad = results
        halves = gate_up_grad.unflatten(1, (-1, 2)).transpose(1, 2).flatten(1, 2)
        return out, x_grad, halves, down_grad, weights_grad.view_as(weights)

    return Contender("sonicmoe", functools.partial(operands.run, moe), operands.restore, converted=converted)


def layer_peers(operands: Operands, peers: list[str]) -> list[Contender]:
    functions = torch_peers(experts.moe, peers) | ({"liger": _liger} if "liger" in peers else {})
    contenders = operands.contenders({name: ids_last(moe) for name, moe in functions.items()})
    return contenders + ([_sonicmoe(operands)] if "sonicmoe" in peers else [])


def _recipes(operands: Operands, precisions: Sequence[str]) -> list[Contender]:
    return [
        Contender(
            f"warpsmith {precision}",
            functools.partial(operands.run, ids_last(warpsmith.moe, precision=precision)),
            dispatched_as="scaled_mm",
            rounding=ROUNDING[precision],
        )
        for precision in precisions
    ]


def time_layer(layer: experts.Layer, precisions: Sequence[str], setting: Setting) -> Iterator[list[Record]]:
    operands = layer_operands(layer, setting)
    ours = {
        "warpsmith": ids_last(warpsmith.moe),
        "warpsmith scatter": ids_last(warpsmith.moe, finalize="scatter"),
    }

    def race(name: str, contenders: list[Contender]) -> Iterator[list[Record]]:
        # Three projections, each with three products of two operations an element.
        flop = 18 * layer.tokens * layer.top * layer.hidden * layer.width
        return Trial(name, layer, setting, "grouped_mm", flop=flop, sustained=True).run(
            contenders, lambda: operands.run(ids_last(reference.moe), setting.wider)
        )

    recipes = [dataclasses.replace(recipe, prepare=operands.restore) for recipe in _recipes(operands, precisions)]
    yield from race("moe", operands.contenders(ours) + recipes + layer_peers(operands, setting.peers))
    if not precisions:
        return
    # Casts are reused for the same tensors, as long as nothing writes to them.
    operands.restore()
    leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in operands.inputs]
    lasting = Operands(leaves, _DIFFERENTIATED, operands.upstream)
    plain = Contender("warpsmith", functools.partial(lasting.run, ours["warpsmith"]))
    with warpsmith.reuse_weight_casts():
        yield from race("moe, casts reused", [plain, *_recipes(lasting, precisions)])
