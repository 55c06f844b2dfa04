"""Cross-entropy and the divergences."""

from typing import Any

import torch
from torch import Tensor, nn

from warpsmith.layers.head_cross_entropy import linear_cross_entropy
from warpsmith.layers.head_jsd import linear_jsd
from warpsmith.layers.recipe import Recipe, resolve
from warpsmith.ops.batch_loss import CrossEntropyOutput
from warpsmith.ops.cross_entropy import cross_entropy
from warpsmith.ops.divergence import jsd, kl_div

_CROSS_ENTROPY_OPTIONS = [name for name in cross_entropy.__kwdefaults__ or () if name not in ("weight", "backend")]
_FUSED_OPTIONS = ("accum_dtype", "chunk_tokens", "precision")


def _options(module: nn.Module, *names: str) -> dict[str, Any]:
    return {name: getattr(module, name) for name in names}


def _described(module: nn.Module, *names: str) -> str:
    """Leaves out what is turned off."""
    options = _options(module, *names).items()
    return ", ".join(f"{name}={value!r}" for name, value in options if value is not None and value is not False)


def _cross_entropy_by_target(module: Any, logits: Tensor, target: Tensor) -> Any:
    """Of logits `[..., V]`. What is not reduced has the target's shape."""
    if logits.dim() == 0 or logits.shape[:-1] != target.shape:
        raise ValueError(
            f"{type(module).__name__}: target has shape {list(target.shape)}, expected {list(logits.shape[:-1])},"
            " with one class index for each row of logits"
        )

    def shaped(result: Any) -> Any:
        return result if result is None or result.dim() == 0 else result.view(target.shape)

    rows = logits.reshape(target.numel(), logits.shape[-1])
    result = cross_entropy(rows, target.reshape(-1), **_options(module, "weight", *_CROSS_ENTROPY_OPTIONS))
    return shaped(result) if isinstance(result, Tensor) else CrossEntropyOutput(*map(shaped, result))


class CrossEntropyLoss(nn.CrossEntropyLoss):
    """`nn.CrossEntropyLoss` for class indices, with the further options of `warpsmith.cross_entropy`."""

    def __init__(
        self,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        *,
        softcap: float | None = None,
        z_loss: float = 0.0,
        use_token_scaling: bool = False,
        return_z_loss: bool = False,
        return_token_accuracy: bool = False,
        return_predicted_tokens: bool = False,
    ) -> None:
        super().__init__(weight, size_average, ignore_index, reduce, reduction, label_smoothing)
        self.softcap, self.z_loss, self.use_token_scaling = softcap, z_loss, use_token_scaling
        self.return_z_loss = return_z_loss
        self.return_token_accuracy = return_token_accuracy
        self.return_predicted_tokens = return_predicted_tokens

    def forward(self, input: Tensor, target: Tensor) -> Any:
        return _cross_entropy_by_target(self, input.movedim(1, -1) if input.dim() > 2 else input, target)

    def extra_repr(self) -> str:
        return _described(self, *_CROSS_ENTROPY_OPTIONS)


class LinearCrossEntropyLoss(CrossEntropyLoss):
    """A head, `linear`, and its loss on `warpsmith.linear_cross_entropy`. `options` are `CrossEntropyLoss`'s."""

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        bias: bool = False,
        accum_dtype: torch.dtype | None = torch.float32,
        chunk_tokens: int | None = None,
        precision: str | Recipe = "bf16",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        resolve("LinearCrossEntropyLoss", precision)
        super().__init__(**options)
        self.accum_dtype, self.chunk_tokens, self.precision = accum_dtype, chunk_tokens, precision
        self.linear = nn.Linear(in_features, num_classes, bias, device, dtype)

    def forward(self, input: Tensor, target: Tensor) -> Any:
        head = self.linear
        hooks = head._forward_pre_hooks, head._forward_hooks, head._backward_pre_hooks, head._backward_hooks
        if type(head) is not nn.Linear or "forward" in head.__dict__ or any(hooks):  # Its work must not be skipped.
            return _cross_entropy_by_target(self, head(input), target)
        options = _options(self, "weight", *_CROSS_ENTROPY_OPTIONS, *_FUSED_OPTIONS)
        return linear_cross_entropy(input, head.weight, target, bias=head.bias, **options)

    def extra_repr(self) -> str:
        return _described(self, *_CROSS_ENTROPY_OPTIONS, *_FUSED_OPTIONS)


class KLDivLoss(nn.KLDivLoss):
    """`nn.KLDivLoss` on `warpsmith.kl_div`."""

    def __init__(
        self,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: str = "mean",
        log_target: bool = False,
        *,
        eps: float = 1e-10,
    ) -> None:
        super().__init__(size_average, reduce, reduction, log_target)
        self.eps = eps

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return kl_div(input, target, reduction=self.reduction, log_target=self.log_target, eps=self.eps)

    def extra_repr(self) -> str:
        return _described(self, "reduction", "log_target", "eps")


class JSDLoss(nn.Module):
    """`warpsmith.jsd` of a student's and a teacher's log-probabilities."""

    def __init__(self, beta: float = 0.5, ignore_index: int = -100) -> None:
        super().__init__()
        self.beta, self.ignore_index = beta, ignore_index

    def forward(self, log_q: Tensor, log_p: Tensor, labels: Tensor | None = None) -> Tensor:
        return jsd(log_q, log_p, beta=self.beta, labels=labels, ignore_index=self.ignore_index)

    def extra_repr(self) -> str:
        return _described(self, "beta", "ignore_index")


class LinearJSDLoss(nn.Module):
    """`warpsmith.linear_jsd`. The heads come with each call, since they belong to two models."""

    _OPTIONS = ("beta", "ignore_index", "temperature", "low_memory", "chunk_tokens")

    def __init__(
        self,
        beta: float = 0.5,
        ignore_index: int = -100,
        temperature: float = 1.0,
        *,
        low_memory: bool = True,
        chunk_tokens: int | None = None,
    ) -> None:
        super().__init__()
        self.low_memory, self.chunk_tokens = low_memory, chunk_tokens
        self.beta, self.ignore_index, self.temperature = beta, ignore_index, temperature

    def forward(
        self,
        student_hidden: Tensor,
        student_weight: Tensor,
        teacher_hidden: Tensor,
        teacher_weight: Tensor,
        labels: Tensor | None = None,
    ) -> Tensor:
        operands = student_hidden, student_weight, teacher_hidden, teacher_weight
        return linear_jsd(*operands, labels=labels, **_options(self, *self._OPTIONS))

    def extra_repr(self) -> str:
        return _described(self, *self._OPTIONS)
