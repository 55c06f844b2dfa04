"""Adding a weight's gradient to its `.grad` inside the product that makes it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

# Not local to a thread: a GPU's backward pass runs on another.
_holders: set[object] = set()


@contextmanager
def accumulate_in_place() -> Iterator[None]:
    """While this is open, in any thread, `backward()` adds to a weight's `.grad` inside the product.

    That spares the temporary and the pass that autograd adds it with. It serves `moe`, and a patched model's MLPs
    and its q, k and v, where the weight has a `.grad` already and no hook. Keep it open for both passes, and do not
    use it under DDP or FSDP, whose hooks it cannot see.
    """
    _holders.add(holder := object())
    try:
        yield
    finally:
        _holders.remove(holder)


class Accumulator:
    """Make one for a weight in the forward pass. The weight is a parameter, or a transposed view of one."""

    def __init__(self, weight: Tensor) -> None:
        node: Any = weight.grad_fn
        self._is_transposed = node is not None and node.name() == "TransposeBackward0"
        owner: Any = getattr(node.next_functions[0][0], "variable", None) if self._is_transposed else weight
        fits = type(owner) is torch.nn.Parameter and owner.requires_grad
        self._owner = owner if fits and self._as_weight(owner).is_set_to(weight) else None

    @staticmethod
    def of(weight: Tensor) -> "Accumulator | None":
        return None if torch.compiler.is_compiling() or not _holders else Accumulator(weight)

    def _as_weight(self, x: Tensor) -> Tensor:
        return x.mT if self._is_transposed else x

    def target(self) -> Tensor | None:
        """In the backward pass, what to add the weight's gradient to, or None if autograd must have it."""
        owner = self._owner
        # The last is false in `autograd.grad` and in `backward(inputs=...)`.
        if owner is None or not _holders or not torch.autograd._is_checkpoint_valid():
            return None
        grad = owner.grad
        if owner._backward_hooks or owner._post_accumulate_grad_hooks or type(grad) is not Tensor:
            return None
        is_alike = grad.layout == torch.strided and grad.dtype == owner.dtype and grad.is_contiguous()
        return self._as_weight(grad) if is_alike else None


def target_of(accumulator: Accumulator | None) -> Tensor | None:
    return None if accumulator is None else accumulator.target()
