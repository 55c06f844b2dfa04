"""The ops that mix streams by given coefficients."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from warpsmith._core.checks import require_axes, require_shape
from warpsmith._core.entries import bind
from warpsmith._core.limits import MAX_STREAMS, require_within
from warpsmith._core.native import native
from warpsmith._core.operator import Operator, operator
from warpsmith._core.tensors import by_token, dense_like
from warpsmith.mhc.arguments import BY_TOKEN, residual_sizes


def one_stream(residual: Tensor) -> Tensor:
    return residual.new_empty((*residual.shape[:-2], residual.shape[-1]))


def _new_residual(x: Tensor, streams: int) -> Tensor:
    return x.new_empty((*x.shape[:-1], streams, x.shape[-1]))


_expand_backward = bind("mhc_expand_backward", BY_TOKEN, grad_x=lambda grad_residual: one_stream(grad_residual))
_expand_op: Operator[Tensor] = bind(
    "mhc_expand_forward", BY_TOKEN, residual=_new_residual, backward=_expand_backward
)
_apply_backward = bind("mhc_apply_backward", BY_TOKEN, gradients="residual pre")
_apply_op: Operator[Tensor] = bind("mhc_apply_forward", BY_TOKEN, layer_input=one_stream, backward=_apply_backward)
_post_op: Operator[Tensor] = bind(
    "mhc_post_forward",
    BY_TOKEN,
    out=lambda residual: dense_like(residual),
    backward=bind("mhc_post_backward", BY_TOKEN, gradients="layer_output residual post comb"),
)


def expand(x: Tensor, streams: int, *, backend: str | None = None) -> Tensor:
    """Copies `x[..., H]` into every stream of a residual `[..., streams, H]`."""
    require_axes("mhc_expand", "x", x, "width")
    require_within("mhc_expand", "streams", streams, MAX_STREAMS, 1)
    return _expand_op(x, streams, backend or "")


def apply(residual: Tensor, pre: Tensor, *, backend: str | None = None) -> Tensor:
    """A sublayer's input `[..., H]`: the streams of `residual[..., M, H]`, weighted by `pre[..., M]` and added."""
    tokens, streams, _ = residual_sizes("mhc_apply", residual)
    require_shape("mhc_apply", "pre", pre.shape, (*tokens, streams))
    return _apply_op(residual, pre, backend or "")


def post(
    layer_output: Tensor, residual: Tensor, post: Tensor, comb: Tensor, *, backend: str | None = None
) -> Tensor:
    """The next residual, of the same dtype: `out[j] = post[j] * layer_output + sum_i comb[i, j] * residual[i]`."""
    tokens, streams, width = residual_sizes("mhc_post", residual)
    require_shape("mhc_post", "layer_output", layer_output.shape, (*tokens, width))
    require_shape("mhc_post", "post", post.shape, (*tokens, streams))
    require_shape("mhc_post", "comb", comb.shape, (*tokens, streams, streams))
    return _post_op(layer_output, residual, post, comb, backend or "")


class Recomputed(NamedTuple):
    layer_inputs: list[Tensor]
    #: The one after each post step.
    residuals: list[Tensor]


@operator("mhc_recompute")
def _recompute_op(
    residual: Tensor,
    pres: list[Tensor],
    branches: list[Tensor],
    posts: list[Tensor],
    combs: list[Tensor],
    backend: str,
) -> Iterator[Recomputed]:
    yield (outputs := Recomputed([one_stream(residual) for _ in pres], [dense_like(residual) for _ in branches]))
    lists = zip((pres, branches, posts, combs, *outputs), (1, 1, 1, 2, 1, 2), strict=True)
    native.mhc_recompute(
        by_token(residual, 2), *([by_token(x, axes) for x in each] for each, axes in lists), backend
    )


def recompute(
    residual: Tensor,
    pres: Sequence[Tensor],
    layer_outputs: Sequence[Tensor],
    posts: Sequence[Tensor],
    combs: Sequence[Tensor],
    *,
    backend: str | None = None,
) -> Recomputed:
    """`apply` and `post` for each of `len(pres)` layers, to their bits, in one pass that records no gradient.

    The last layer's post step may be left out.
    """
    tokens, streams, width = residual_sizes("mhc_recompute", residual)
    lists = []
    for name, tensors, shape in (
        ("pres", pres, (streams,)),
        ("layer_outputs", layer_outputs, (width,)),
        ("posts", posts, (streams,)),
        ("combs", combs, (streams, streams)),
    ):
        for index, x in enumerate(tensors):
            require_shape("mhc_recompute", f"{name}[{index}]", x.shape, (*tokens, *shape))
        lists.append([x.detach() for x in tensors])
    return _recompute_op(residual.detach(), lists[0], lists[1], lists[2], lists[3], backend or "")
