"""KL and Jensen-Shannon divergences of log-probabilities that exist."""

from torch import Tensor

from warpsmith._core.entries import bind
from warpsmith._core.hooks import dtensor_rules
from warpsmith._core.native import native
from warpsmith._core.operator import Operator
from warpsmith._core.tensors import KERNEL_DTYPES, any_dtensor, as_rows, is_autocasting, new_fp32, new_workspace
from warpsmith.ops.batch_loss import flat_labels

_WORKSPACE_BYTES: int = native.divergence_workspace_bytes()
_ROWS = dict.fromkeys(("log_q", "log_p", "target", "grad_loss"), as_rows)

_kl_div: Operator[Tensor] = bind(
    "kl_div_forward",
    _ROWS,
    loss=lambda log_q, reduction: new_fp32(log_q, *(log_q.shape if reduction == "none" else ())),
    workspace=lambda loss: new_workspace(loss, _WORKSPACE_BYTES),
    backward=bind("kl_div_backward", _ROWS, gradients="log_q target"),
)
_jsd: Operator[tuple[Tensor, Tensor]] = bind(
    "jsd_forward",
    _ROWS,
    loss=lambda log_q: new_fp32(log_q),
    row_weight=lambda log_q: new_fp32(log_q),
    workspace=lambda loss: new_workspace(loss, _WORKSPACE_BYTES),
    backward=bind("jsd_backward", _ROWS, gradients="log_q log_p"),
)


def _in_one_dtype(student: Tensor, teacher: Tensor) -> tuple[Tensor, Tensor]:
    mixed = student.dtype != teacher.dtype and student.dtype in KERNEL_DTYPES and teacher.dtype in KERNEL_DTYPES
    return (student.float(), teacher.float()) if mixed else (student, teacher)


def kl_div(
    log_q: Tensor,
    target: Tensor,
    *,
    reduction: str = "mean",
    log_target: bool = False,
    eps: float = 1e-10,
    backend: str | None = None,
) -> Tensor:
    """`F.kl_div` in FP32: `P * (log(max(P, eps)) - log_q)`, where `target` is P, or log P with `log_target`.

    `reduction` is "mean" over the elements, "batchmean" over the first axis, "sum" or "none". Where P is 0 the term
    is 0, even if `log_q` is -inf. A target that requires grad gets its gradient.
    """
    if any_dtensor(log_q, target):
        options = {"log_target": log_target, "eps": eps, "backend": backend}
        return dtensor_rules().kl_div(kl_div, log_q, target, reduction, **options)
    return _kl_div(*_in_one_dtype(log_q, target), reduction, log_target, eps, backend or "")


def _fp32_jsd(
    log_q: Tensor, log_p: Tensor, labels: Tensor | None, beta: float, ignore_index: int, backend: str | None
) -> Tensor:
    labels = flat_labels("jsd", labels, log_q)
    return _jsd(*_in_one_dtype(log_q, log_p), labels, beta, ignore_index, backend or "")[0]


def jsd(
    log_q: Tensor,
    log_p: Tensor,
    *,
    beta: float = 0.5,
    labels: Tensor | None = None,
    ignore_index: int = -100,
    backend: str | None = None,
) -> Tensor:
    """The mean over rows of `beta * KL(P, M) + (1 - beta) * KL(Q, M)`, where `M = beta * P + (1 - beta) * Q`.

    `log_q` is the student's `[..., V]` and `log_p` the teacher's. `beta` of 0 means `KL(P, Q)`, and 1 `KL(Q, P)`.
    Rows whose `labels` `[...]` are `ignore_index` are left out, and a mean over no rows is 0. The loss has log_q's
    dtype, or FP32 under autocast. A teacher that requires grad gets its gradient.
    """
    if any_dtensor(log_q, log_p, labels):
        loss = dtensor_rules().jsd(_fp32_jsd, log_q, log_p, labels, beta, ignore_index, backend)
    else:
        loss = _fp32_jsd(log_q, log_p, labels, beta, ignore_index, backend)
    return loss if is_autocasting(log_q) else loss.to(log_q.dtype)
