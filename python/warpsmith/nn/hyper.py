"""Manifold hyper-connections: a residual of several streams round any sublayer."""

import contextlib
from typing import Any

import torch
from torch import Tensor, nn

from warpsmith import mhc
from warpsmith._core.limits import MAX_STREAMS
from warpsmith.nn.recompute import current_run

_INITIAL_SCALE = 0.01
# With four streams, each starts by keeping 95% of itself. More would leave the mixing little gradient.
_INITIAL_DIAGONAL = 4.0


def _logit(share: float) -> float:
    return torch.tensor(share, device="cpu", dtype=torch.float64).logit(eps=0.01).item()


class _Mixer(nn.Module):
    """The parameters from which a token's residual gives its mixing coefficients."""

    norm_weight: nn.Parameter | None

    def __init__(
        self,
        hidden_size: int,
        streams: int,
        shape: tuple[int, int],
        norm_weight: bool,
        eps: tuple[float, float],
        device: torch.device | str | None,
    ) -> None:
        super().__init__()
        name = type(self).__name__
        if type(hidden_size) is not int or hidden_size < 1:
            raise ValueError(f"{name}: hidden_size is {hidden_size!r}, expected a positive integer")
        if type(streams) is not int or not 1 <= streams <= MAX_STREAMS:
            raise ValueError(f"{name}: streams is {streams!r}, expected an integer from 1 to {MAX_STREAMS}")
        self.hidden_size, self.streams, (self.rms_eps, self.pre_eps) = hidden_size, streams, eps

        def parameter(*sizes: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(sizes, device=device, dtype=torch.float32))

        mixes, scales = shape
        self.fn = parameter(mixes, streams * hidden_size)
        self.scale, self.base = parameter(scales), parameter(mixes)
        self.register_parameter("norm_weight", parameter(streams * hidden_size) if norm_weight else None)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Reads the mean of the streams. The small random part is what lets equal streams grow apart."""
        self.fn.normal_(std=self.fn.shape[1] ** -0.5)
        self.scale.fill_(_INITIAL_SCALE)
        self.base.fill_(_logit(1 / self.streams))
        if self.norm_weight is not None:
            self.norm_weight.fill_(1.0)

    def _operands(self, residual: Tensor) -> dict[str, Any]:
        if not isinstance(residual, Tensor):
            raise TypeError(f"{type(self).__name__}: residual is a {type(residual).__name__}, expected a tensor")
        if residual.shape[-2:] != (self.streams, self.hidden_size):
            raise ValueError(
                f"{type(self).__name__}: residual has shape {list(residual.shape)}, expected"
                f" [..., {self.streams}, {self.hidden_size}], as ws.mhc.expand makes it"
            )
        weights = {"fn": self.fn, "scale": self.scale, "base": self.base, "norm_weight": self.norm_weight}
        return {**weights, "rms_eps": self.rms_eps, "pre_eps": self.pre_eps}

    def extra_repr(self) -> str:
        return f"{self.hidden_size}, streams={self.streams}, norm_weight={self.norm_weight is not None}"


class HyperConnection(_Mixer):
    """Stands in for `x + sublayer(x)`, on a residual of shape [..., streams, hidden_size].

    Further arguments go to the sublayer. If that returns a tuple, its first item is the branch, and the others
    follow the new residual in the result.
    """

    def __init__(
        self,
        sublayer: nn.Module,
        hidden_size: int,
        streams: int = 4,
        *,
        norm_weight: bool = False,
        post_mult: float = 2.0,
        repeat: int = 20,
        rms_eps: float = 1e-6,
        pre_eps: float = 1e-6,
        sinkhorn_eps: float = 1e-6,
        device: torch.device | str | None = None,
    ) -> None:
        if not callable(sublayer):
            raise TypeError(f"HyperConnection: sublayer is a {type(sublayer).__name__}, expected a module")
        if type(repeat) is not int or repeat < 1:
            raise ValueError(f"HyperConnection: repeat is {repeat!r}, expected a positive integer")
        mixes = streams * (streams + 2) if type(streams) is int else 0
        super().__init__(hidden_size, streams, (mixes, 3), norm_weight, (rms_eps, pre_eps), device)
        self.sublayer, self.post_mult, self.repeat, self.sinkhorn_eps = sublayer, post_mult, repeat, sinkhorn_eps
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Starts close to a plain residual: the branch is added whole to every stream. Leaves the sublayer."""
        super().reset_parameters()
        streams = self.streams
        self.base[streams : 2 * streams] = _logit(1 / self.post_mult) if self.post_mult > 1 else 0.0
        self.base[2 * streams :].zero_()[:: streams + 1] = _INITIAL_DIAGONAL

    def _branch(self, result: Any, layer_input: Tensor) -> Tensor:
        branch = result[0] if isinstance(result, tuple | list) and result else result
        if not isinstance(branch, Tensor):
            raise TypeError(
                f"HyperConnection: the sublayer gave a {type(branch).__name__}, expected a tensor, or a tuple"
                " that starts with one"
            )
        if branch.shape != layer_input.shape:
            raise ValueError(
                f"HyperConnection: the sublayer gave shape {list(branch.shape)}, expected that of its input,"
                f" {list(layer_input.shape)}"
            )
        return branch

    def forward(self, residual: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        operands = self._operands(residual)
        run = current_run(residual)
        with run.dropping(residual) if run else contextlib.nullcontext():
            mixed = mhc.pre(
                residual, **operands, sinkhorn_eps=self.sinkhorn_eps, post_mult=self.post_mult, repeat=self.repeat
            )
            if run:
                run.note_input(mixed.pre, mixed.layer_input)
            result = self.sublayer(mixed.layer_input, *args, **kwargs)
            branch = self._branch(result, mixed.layer_input)
            residual = mhc.post(branch, mixed.residual, mixed.post, mixed.comb)
        if run:
            run.note_output(branch, mixed.post, mixed.comb, residual)
        return residual if isinstance(result, Tensor) else (residual, *result[1:])

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, post_mult={self.post_mult}, repeat={self.repeat}"


class HyperHead(_Mixer):
    """Joins the streams after the last layer: [..., streams, hidden_size] to [..., hidden_size]."""

    def __init__(
        self,
        hidden_size: int,
        streams: int = 4,
        *,
        norm_weight: bool = False,
        rms_eps: float = 1e-6,
        pre_eps: float = 1e-6,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__(hidden_size, streams, (streams, 1), norm_weight, (rms_eps, pre_eps), device)
        self.reset_parameters()

    def forward(self, residual: Tensor) -> Tensor:
        return mhc.head(residual, **self._operands(residual))
