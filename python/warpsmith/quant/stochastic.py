"""The parts of stochastic rounding: its state, its generator and its rule for one element."""

import torch
from torch import Tensor

from warpsmith._core.checks import require_at_least, require_rank, require_tensors, require_type
from warpsmith._core.entries import bind
from warpsmith._core.operator import Operator
from warpsmith._core.tensors import dense_like


def fresh_state(device: torch.device, *leading: int) -> Tensor:
    """Drawn on the device, so that `torch.manual_seed` repeats it and each replay of a CUDA graph draws again."""
    return torch.randint(2**63 - 1, (*leading, 2), device=device)


def _new_words(state: Tensor, draws: int) -> Tensor:
    require_rank("philox", "state", state, 2)
    require_at_least("philox", "draws", draws, 0)
    return state.new_empty((state.shape[0], 4 * draws), dtype=torch.int32)


philox_op: Operator[Tensor] = bind("philox", words=_new_words)
round_stochastically_op: Operator[Tensor] = bind("round_stochastically", codes=lambda x: dense_like(x, torch.uint8))


def philox(state: Tensor, draws: int = 1, *, backend: str | None = None) -> Tensor:
    """Philox4x32-10. A row of `state`, int64 `[N, 3]`, is a key, a subsequence and an offset.

    Each row of the int32 `[N, 4 * draws]` result has that many successive draws of four words.
    """
    require_tensors("philox", state=state)
    require_type("philox", "draws", draws, (int, torch.SymInt), "an int")
    return philox_op(state, draws, backend or "")


def round_stochastically(x: Tensor, random: Tensor, *, backend: str | None = None) -> Tensor:
    """A uint8 E2M1 code for each of the float32 `x` `[N]`, rounded with its byte of the uint8 `random` `[N]`."""
    require_tensors("round_stochastically", x=x, random=random)
    return round_stochastically_op(x, random, backend or "")
