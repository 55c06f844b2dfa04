"""The two operators behind every cast: one returns new buffers, and one writes into the caller's."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warpsmith._core.operator import operator
from warpsmith._core.records import Written
from warpsmith._core.tensors import as_matrix
from warpsmith.quant.buffers import new_buffers
from warpsmith.quant.casts import SwigluStep, Target, launch_cast
from warpsmith.quant.format import parse
from warpsmith.quant.tensor import QuantizedTensor

# An output's buffers in order. An operator makes those from a `first` one on.
CODES, SCALES, AMAX = range(3)


class Cast(NamedTuple):
    x: Tensor | QuantizedTensor
    gather: Tensor | None
    swiglu: SwigluStep
    rows: int
    columns: int
    formats: list[str]
    given_scales: Tensor | None
    given_amax: Tensor | None
    second_given_amax: Tensor | None
    random_state: Tensor | None
    backend: str

    @property
    def source(self) -> Tensor:
        return self.x if isinstance(self.x, Tensor) else self.x.codes

    def launch(self, outputs: list[Tensor], first: int, clamp_counts: Tensor | None, skip: Tensor | None) -> None:
        remaining, targets, copies = iter(outputs), [], []
        given = (None, self.given_scales, self.given_amax), (None, None, self.second_given_amax)
        for index, format in enumerate(map(parse, self.formats)):
            target: list[Any] = [format.key, None, None, None]
            for part in range(first, AMAX + (format.rule == "nvfp4")):
                buffer, source = next(remaining), given[index][part]
                target[1 + part] = buffer if source is None else source
                if source is not None:
                    copies.append((buffer, source))
            targets.append(Target(*target))
        launch_cast(
            as_matrix(self.x) if isinstance(self.x, Tensor) else self.x,
            (self.rows, self.columns),
            *targets,
            gather=self.gather,
            swiglu=self.swiglu,
            clamp_counts=clamp_counts,
            random_state=self.random_state,
            skip=skip,
            given=(self.given_scales is not None, self.given_amax is not None),
            backend=self.backend,
        )
        # The result has copies of what was given, so it stays right when the caller updates those.
        for buffer, source in copies:
            buffer.copy_(source if skip is None else torch.where(skip.view(()) == 1, buffer, source))


@operator("quantize")
def quantize_op(call: Cast, first: int) -> Iterator[list[Tensor]]:
    """Autograd does not follow tensors in a list, so the results never require grad."""
    sizes = call.rows, call.columns, first
    yield (outputs := [x for format in call.formats for x in new_buffers(call.source, parse(format), *sizes)])
    call.launch(outputs, first, None, None)


@operator("quantize_into")
def quantize_into_op(call: Cast, out: list[Written], counts: Written | None, skip: Tensor | None) -> Iterator[None]:
    yield
    starts = [tensor.data_ptr() for tensor in (call.source, *out) if tensor.numel()]
    if len(set(starts)) < len(starts):
        raise ValueError("quantize: out shares memory with x or with the other out, expected buffers of its own")
    call.launch(out, CODES, counts, skip)
