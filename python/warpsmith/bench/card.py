"""A short look at a card: the products in each precision, and attention, at sizes that fit in 8 GB."""

import functools
from collections.abc import Iterator

import torch.nn.functional as F

import warpsmith
from warpsmith.bench import attention, experts
from warpsmith.bench.layer import time_layer
from warpsmith.bench.operands import Operands
from warpsmith.bench.report import Record
from warpsmith.bench.timing import Contender, Setting
from warpsmith.bench.trial import ROUNDING, Trial


def _time_linear(tokens: int, width: int, setting: Setting) -> Iterator[list[Record]]:
    x, weight, upstream = setting.random(tokens, width), setting.random(width, width), setting.random(tokens, width)
    operands = Operands((x, weight), 2, [upstream])
    recipes = [
        Contender(
            f"warpsmith {precision}",
            functools.partial(operands.run, functools.partial(warpsmith.linear, precision=precision)),
            operands.restore,
            rounding=rounding,
        )
        for precision, rounding in ROUNDING.items()
    ]
    trial = Trial("linear", (tokens, width, width), setting, "scaled_mm", flop=6 * tokens * width * width)
    ours, peers = operands.contenders({"warpsmith": warpsmith.linear}), operands.contenders({"eager": F.linear})
    return trial.run(
        ours + recipes + peers * ("eager" in setting.peers), lambda: operands.run(F.linear, setting.wider)
    )


def time_card(is_small: bool, setting: Setting) -> Iterator[list[Record]]:
    yield from _time_linear(*((32, 128) if is_small else (8192, 4096)), setting)
    layer = experts.SMALL_LAYERS[0] if is_small else experts.Layer(4096, 2048, 768, 32, 8)
    yield next(time_layer(layer, list(ROUNDING), setting))
    shape = attention.SMALL_SHAPES[0] if is_small else attention.Shape(2, 2048, 16, 8, 128)
    yield from attention.time_attention(shape, setting)
