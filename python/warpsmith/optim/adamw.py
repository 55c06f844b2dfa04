"""AdamW that keeps the updates of 16-bit weights."""

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.optim.optimizer import ParamsT

from warpsmith import backends
from warpsmith._core.tensors import DTENSOR_MARK, KERNEL_DTYPES
from warpsmith.layers.reuse import is_reusing
from warpsmith.optim import updates
from warpsmith.optim.casting import update_and_cast
from warpsmith.optim.norm import clipping_factor, gradient_norm

_MOMENTS = "exp_avg", "exp_avg_sq"


def empty_state(parameter: Tensor) -> dict[str, Tensor]:
    """What `AdamW` keeps for a parameter, placed as it would place it."""
    # In float16 the second moment of an ordinary gradient would be 0.
    dtype = torch.bfloat16 if parameter.dtype == torch.float16 else parameter.dtype
    step = torch.zeros((), dtype=torch.float32, device=parameter.device)
    return {"step": step} | {name: torch.zeros_like(parameter, dtype=dtype) for name in _MOMENTS}


def _has_kernel(device: torch.device) -> bool:
    return device.type == "cpu" or (device.type == "cuda" and backends.why_unusable(device) is None)


def _update_for(
    kind: type, dtype: torch.dtype, grad_dtype: torch.dtype, device: torch.device
) -> Callable[..., None]:
    if dtype.itemsize != 2:
        return updates.by_pytorch
    suits = kind in (Tensor, torch.nn.Parameter) and grad_dtype == dtype and _has_kernel(device)
    return updates.by_kernel if suits else updates.by_widening


def _local(parameter: Any, *others: Any) -> list[Tensor]:
    """This rank's shards of a DTensor, and of others that are cut as it is."""
    placed = (
        x if x.placements == parameter.placements else x.redistribute(placements=parameter.placements)
        for x in others
    )
    return [x.to_local() for x in (parameter, *placed)]


def _parameters(groups: Iterable[dict[str, Any]]) -> Iterator[Any]:
    return itertools.chain.from_iterable(group["params"] for group in groups)


class AdamW(torch.optim.AdamW):
    """`torch.optim.AdamW(fused=True)`, but that 16-bit weights and moments are rounded stochastically, so that on
    average they follow an FP32 run.

    The two load each other's state. There is no `amsgrad` or `maximize`.

    With `max_grad_norm` it clips as `clip_grad_norm_` would before the step, but with no pass to scale the
    gradients. `grad_norm` is then their norm in the latest step.
    """

    grad_norm: Tensor | None = None

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        capturable: bool = False,
        max_grad_norm: float | None = None,
    ) -> None:
        if max_grad_norm is not None and not max_grad_norm > 0:
            raise ValueError(f"AdamW: max_grad_norm is {max_grad_norm}, expected more than 0, or None")
        super().__init__(params, lr, betas, eps, weight_decay, capturable=capturable, fused=True)
        self.defaults["max_grad_norm"] = max_grad_norm  # It is for all the groups together.

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self.param_groups:  # One that was not fused counted its steps on the CPU.
            group.update(fused=True, foreach=None)
            for parameter in group["params"]:
                if kept := self.state.get(parameter):
                    kept["step"] = kept["step"].to(parameter.device, torch.float32)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)  # It casts the moments to their parameter's dtype.
        numbers = _parameters(state_dict["param_groups"])
        for number, parameter in zip(numbers, _parameters(self.param_groups), strict=True):
            if parameter.dtype == torch.float16 and (saved := state_dict["state"].get(number)):
                for name in _MOMENTS:
                    self.state[parameter][name] = saved[name].to(parameter.device, torch.bfloat16, copy=True)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            if unknown := [name for name in ("amsgrad", "maximize", "differentiable") if group[name]]:
                raise ValueError(f"AdamW: a group has {unknown[0]}=True, expected False; use torch.optim.AdamW")
            if any(p.grad is not None and p.grad.is_sparse for p in group["params"]):
                raise ValueError("AdamW: a gradient is sparse, expected dense ones; use torch.optim.SparseAdam")
        first_key = 0
        with torch.no_grad():
            divisor = self._divisor()
            for group in self.param_groups:
                self._update(group, first_key, divisor)
                first_key += len(group["params"])
        return loss

    def _divisor(self) -> Tensor | None:
        """That of the gradients. A GradScaler sets `grad_scale` for the length of a step."""
        scale: Tensor | None = getattr(self, "grad_scale", None)
        most = self.defaults.get("max_grad_norm")
        return scale if most is None else self._clipping_divisor(scale, most)

    @_disable_dynamo  # The compiler cannot set an optimizer's attribute.
    def _clipping_divisor(self, scale: Tensor | None, most: float) -> Tensor:
        norm = gradient_norm(_parameters(self.param_groups))
        scale = torch.ones_like(norm) if scale is None else scale.to(norm).view(())
        self.grad_norm = norm / scale
        return scale / clipping_factor(self.grad_norm, most)

    def _update(self, group: dict[str, Any], first_key: int, divisor: Tensor | None) -> None:
        batches: dict[tuple[Any, ...], list[updates.Operands]] = collections.defaultdict(list)
        for key, parameter in enumerate(group["params"], first_key):
            if (gradient := parameter.grad) is None:
                continue
            if not (state := self.state[parameter]):
                state.update(empty_state(parameter))
            mean, square = state["exp_avg"], state["exp_avg_sq"]
            if hasattr(parameter, DTENSOR_MARK):
                parameter, gradient, mean, square = _local(parameter, gradient, mean, square)
            kind = type(parameter), parameter.dtype, gradient.dtype, parameter.device
            batches[kind].append((parameter, gradient, mean, square, state["step"], key))

        beta1, beta2 = map(float, group["betas"])
        scaling = divisor, getattr(self, "found_inf", None)
        options = updates.Options(group["lr"], beta1, beta2, group["eps"], group["weight_decay"], *scaling)
        for kind, tensors in batches.items():
            may_cast = is_reusing() and kind[1] in KERNEL_DTYPES and _has_kernel(kind[3])
            if left := update_and_cast(tensors, options) if may_cast else tensors:
                _update_for(*kind)(left, options)
