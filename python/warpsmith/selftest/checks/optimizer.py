"""The optimizer's update."""

from typing import Any

import torch

from warpsmith import reference
from warpsmith.optim.updates import adamw_op
from warpsmith.reference.optimizer import adamw_inputs
from warpsmith.selftest.checks.drawn_case import Checks
from warpsmith.selftest.compare import assert_close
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


CHECKS: Checks = {"adamw": {"adamw": _adamw}}
