"""The optimizer's update."""

from typing import Any

import torch

from warpsmith import reference
from warpsmith._core.native import native
from warpsmith.optim.updates import adamw_op
from warpsmith.quant import QuantizedTensor
from warpsmith.quant.casts import Target
from warpsmith.reference import quant as oracle
from warpsmith.reference.optimizer import adamw_inputs
from warpsmith.selftest.checks.drawn_case import Checks
from warpsmith.selftest.compare import assert_close, assert_equal
from warpsmith.selftest.oracles.quant import array, assert_cast, preset
from warpsmith.selftest.stage import Stage


def _adamw(stage: Stage) -> None:
    inputs = adamw_inputs(*stage.matrix(), stage.dtype, "cpu")
    options: dict[str, Any] = {
        "step": torch.tensor(stage.pick(1.0, 2.0, 70.0, 1e6)),
        "lr": stage.pick(0.0, 1e-3, 0.3),
        "beta1": stage.pick(0.0, 0.9),
        "beta2": stage.pick(0.0, 0.95, 0.9999),
        "eps": stage.pick(1e-8, 0.1),
        "weight_decay": stage.pick(0.0, 0.5),
    }
    key = stage.integer(0, 1000)
    exact = reference.adamw(**{name: x.double() for name, x in inputs.items()}, **options)

    def update(**given: Any) -> None:
        step, *rates = (given[name] for name in options)
        adamw_op(*([given[name]] for name in inputs), [step], [key], *rates, None, None, None)

    updated = "parameter", "exp_avg", "exp_avg_sq"
    stage.on_device(update, *updated, **options)(**inputs)
    for name, expected in zip(updated, exact, strict=True):
        assert_close(inputs[name], expected, ulps=1, floor=float(name == "parameter"), name=name)


def _adamw_quantize(stage: Stage) -> None:
    """Parts that lie one under another get the plain update's bits, and the casts of those."""
    sizes, columns = [128 * stage.size(2, 1) for _ in range(stage.size(3, 1))], 128 * stage.size(3, 1)
    format = preset("fp8_128x128", rule=stage.pick("amax", "ceil"))
    formats = format, format.columnwise(transposed_scales=stage.chance())
    rates = 0.3, 0.9, 0.95, 1e-8, 0.5, None, None, None

    def update(casts: bool, step: torch.Tensor, **given: torch.Tensor) -> Any:
        lists = [list(given[name].clone(memory_format=torch.contiguous_format).split(sizes)) for name in inputs]
        steps, keys = [step] * len(sizes), list(range(len(sizes)))
        if not casts:
            adamw_op(*lists, steps, keys, *rates)
            return [torch.cat(each) for each in lists]
        made = [QuantizedTensor.empty((sum(sizes), columns), each, device=step.device) for each in formats]
        copies = [x.bfloat16() if x.dtype == torch.float32 else None for x in lists[0]]
        targets = sum(sizes), *Target.of(made[0]), *Target.of(made[1])
        places = [(copy, sum(sizes[:index]), *targets) for index, copy in enumerate(copies)]
        native.adamw_quantize(*lists, steps, keys, places, *rates, "")
        return [torch.cat(each) for each in lists], made, copies

    inputs = adamw_inputs(sum(sizes), columns, stage.dtype, "cpu")
    run = stage.on_device(update, step=torch.tensor(3.0), **inputs)
    (updated, made, copies), plain = run(True), run(False)
    for name, actual, expected in zip(inputs, updated, plain, strict=True):
        assert_equal(actual, expected, name)
    for cast in made:
        assert_cast(cast, oracle.cast(array(plain[0]), cast.format))
    if stage.dtype == torch.float32:
        assert_equal(torch.cat(copies), plain[0].bfloat16(), "copy")


CHECKS: Checks = {"adamw": {"adamw": _adamw, "adamw_quantize": _adamw_quantize}}
