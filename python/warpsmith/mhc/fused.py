"""The pre step and the head: project, split, Sinkhorn and apply as one operator."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from warpsmith._core.entries import bind
from warpsmith._core.limits import MAX_COUNT, require_within
from warpsmith._core.operator import Gradients, refuse_double_backward
from warpsmith._core.tensors import new_fp32
from warpsmith.mhc import coefficients as steps
from warpsmith.mhc.arguments import BY_TOKEN
from warpsmith.mhc.streams import one_stream
from warpsmith.ops.main_grad import with_main_grad


class PreStep(NamedTuple):
    layer_input: Tensor
    pre: Tensor
    post: Tensor
    #: As `[..., source, destination]`.
    comb: Tensor
    #: The input again, for `post`. Its gradient then joins the residual's other two in one kernel, in FP32.
    residual: Tensor


_op = bind(
    "mhc_pre_forward",
    BY_TOKEN,
    **steps.PROJECTION,
    layer_input=one_stream,
    pre=lambda residual: new_fp32(residual, *residual.shape[:-1]),
    **steps.SPLIT,
)
_backward_op = bind(
    "mhc_pre_backward",
    BY_TOKEN,
    **steps.PROJECTION_GRADIENTS,
    **steps.SPLIT_GRADIENTS,
    workspace=lambda residual, fn, repeat: steps.projection_workspace(residual, fn, repeat, True),
)


class _Pre(torch.autograd.Function):
    """The derivative is here and not on the operator, because an operator may not return its input."""

    @staticmethod
    def forward(
        ctx: Any,
        residual: Tensor,
        fn: Tensor,
        norm_weight: Tensor | None,
        scale: Tensor,
        base: Tensor,
        options: Any,
    ) -> tuple[Tensor, ...]:
        mixes, rstd, layer_input, pre, post, comb = _op(residual, fn, norm_weight, scale, base, *options)
        ctx.save_for_backward(residual, fn, norm_weight, mixes, rstd, scale, base, pre)
        ctx.options = options[2:]
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)
        return (layer_input,) if post is None else (layer_input, pre, post, comb, residual.view_as(residual))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Gradients:
        refuse_double_backward()
        upstream, needs = (*grads, None, None, None, None)[:5], (ctx.needs_input_grad[1], ctx.needs_input_grad[2])
        return *_backward_op(*ctx.saved_tensors, *upstream, *needs, *ctx.options), None


def _run(residual: Tensor, parameters: tuple[Tensor | None, ...], *options: Any) -> Any:
    named = zip(("fn", "norm_weight", "scale", "base"), parameters, strict=True)
    return _Pre.apply(residual, *(with_main_grad("mhc_pre", name, weight) for name, weight in named), options)


def pre(
    residual: Tensor,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    *,
    norm_weight: Tensor | None = None,
    rms_eps: float = 1e-6,
    pre_eps: float = 1e-6,
    sinkhorn_eps: float = 1e-6,
    post_mult: float = 1.0,
    repeat: int = 10,
    backend: str | None = None,
) -> PreStep:
    """All that comes before a sublayer: `project`, `split`, `sinkhorn` and `apply`, to their bits."""
    steps.require_fn("mhc_pre", residual, fn, head=False)
    require_within("mhc_pre", "repeat", repeat, MAX_COUNT, 1)
    options = rms_eps, pre_eps, sinkhorn_eps, post_mult, repeat, backend or ""
    return PreStep(*_run(residual, (fn, norm_weight, scale, base), *options))


def head(
    residual: Tensor,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    *,
    norm_weight: Tensor | None = None,
    rms_eps: float = 1e-6,
    pre_eps: float = 1e-6,
    backend: str | None = None,
) -> Tensor:
    """The streams as one, after the last layer: `project`, `head_mix` and `apply`, to their bits."""
    steps.require_fn("mhc_pre", residual, fn, head=True)
    x: Tensor = _run(residual, (fn, norm_weight, scale, base), rms_eps, pre_eps, 0.0, 1.0, 1, backend or "")[0]
    return x
