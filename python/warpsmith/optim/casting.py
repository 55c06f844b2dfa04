"""The step of weights whose casts are being reused. One kernel updates them and writes the next step's casts."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

from warpsmith._core.native import native
from warpsmith._core.tensors import dense_like
from warpsmith.backends import goes_to
from warpsmith.layers import reuse
from warpsmith.layers.recipe import PRESETS
from warpsmith.optim.updates import Operands, Options, advance
from warpsmith.quant import casts

_FORMATS = PRESETS["fp8"].weights
_FP8 = {format.text for format in _FORMATS}
_SIDE = 128
_NO_CASTS = (*casts.Target(), *casts.Target())


def _suits(parameter: Tensor, gradient: Tensor, *moments: Tensor) -> bool:
    is_whole = parameter.dim() >= 2 and parameter.shape[-2] % _SIDE == parameter.shape[-1] % _SIDE == 0
    return (
        is_whole
        and gradient.dtype == parameter.dtype
        and all(x.is_contiguous() for x in (parameter, gradient, *moments))
    )


def _new_casts(parts: Sequence[Tensor], names: Sequence[str]) -> tuple[reuse.Copies, list[tuple[Any, ...]]]:
    """With each part's place in them, as the binding's record `Place` has it."""
    if names == [reuse.NARROWED]:
        copy = dense_like(parts[0], torch.bfloat16)
        return {reuse.NARROWED: copy}, [(copy, 0, 0, *_NO_CASTS)]
    sizes = [part.shape[:-1].numel() for part in parts]
    made = [casts.empty(parts[0], format, (sum(sizes), parts[0].shape[-1])) for format in _FORMATS]
    targets = *casts.Target.of(made[0]), *casts.Target.of(made[1])
    places = [(None, sum(sizes[:index]), sum(sizes), *targets) for index in range(len(parts))]
    return {each.format.text: each for each in made}, places


@_disable_dynamo  # It goes by the weights' identities and storages.
def update_and_cast(tensors: list[Operands], options: Options) -> list[Operands]:
    """For tensors of one kind. Returns those that are still to be updated."""
    if options.found_inf is not None or not goes_to("adamw", tensors[0][0].device):
        return tensors
    left, chosen, places, results = {id(each[0]): each for each in tensors}, [], [], []
    for key, parts, names in reuse.take_casts(each[0] for each in tensors):
        is_known = names == [reuse.NARROWED] or (names and _FP8.issuperset(names))
        are_left = len(left.keys() & key[1:]) == len(parts)  # A shared weight may be in two sets of casts.
        if is_known and are_left and all(_suits(*left[id(part)][:4]) for part in parts):
            copies, own_places = _new_casts(parts, names)
            chosen += [left.pop(id(part)) for part in parts]
            places += own_places
            results.append((key, parts, copies))
    if chosen:
        parameters, gradients, means, squares, steps, keys = map(list, zip(*chosen, strict=True))
        native.adamw_quantize(
            parameters, gradients, means, squares, steps, keys, places, *advance(steps, options), ""
        )
        torch.autograd.graph.increment_version([*parameters, *means, *squares])
    for result in results:
        reuse.hand_over_casts(*result)
    return list(left.values())
