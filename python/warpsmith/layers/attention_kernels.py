"""The attention kernels that a layer may call. All tensors are `[B, T, H, d]`, and `own` those in `slots`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warpsmith.layers.tape import Slot
from warpsmith.ops.attention import Attention, Mask


class Masked(NamedTuple):
    """`warpsmith.attention`, under a mask that is prepared."""

    mask: tuple[Slot, ...]
    scale: float | None
    softcap: float | None
    sinks: Slot | None

    @property
    def slots(self) -> tuple[Slot, ...]:
        return self.mask if self.sinks is None else (*self.mask, self.sinks)

    def _call(self, heads: Sequence[Tensor], own: Sequence[Tensor]) -> Attention:
        return Attention(
            heads[0], heads[1], heads[2], None if self.sinks is None else own[-1], self.scale, self.softcap
        )

    def forward(self, heads: Sequence[Tensor], own: Sequence[Tensor]) -> Any:
        """From q, k and v, the result and its log-sum-exp."""
        return self._call(heads, own).forward(Mask(*own[: len(self.mask)]))

    def backward(
        self,
        grad: Tensor,
        results: Sequence[Tensor],
        heads: Sequence[Tensor],
        own: Sequence[Tensor],
        places: Sequence[Tensor],
    ) -> Any:
        """Writes the gradients of q, k and v to their places, and returns that of the sinks."""
        return self._call(heads, own).backward(Mask(*own[: len(self.mask)]), results, grad, places)


class Documents(NamedTuple):
    """PyTorch's FlashAttention over causal documents, for the GPUs that have no tuned kernel of ours."""

    #: int32: where the documents start among the flattened tokens, and where the last one ends.
    offsets: Slot
    #: No document is longer.
    longest: int
    window: int | None
    scale: float | None
    sinks: None = None

    @property
    def slots(self) -> tuple[Slot, ...]:
        return (self.offsets,)

    def _options(self) -> dict[str, Any]:
        window = {} if self.window is None else {"window_size_left": self.window - 1, "window_size_right": 0}
        return {"scale": self.scale, **window}

    def forward(self, heads: Sequence[Tensor], own: Sequence[Tensor]) -> Any:
        lengths = own[0], own[0], self.longest, self.longest
        flat = [x.flatten(0, 1) for x in heads]
        out, lse, *_ = torch.ops.aten._flash_attention_forward(*flat, *lengths, 0.0, True, False, **self._options())
        return out.view(heads[0].shape), lse

    def backward(
        self,
        grad: Tensor,
        results: Sequence[Tensor],
        heads: Sequence[Tensor],
        own: Sequence[Tensor],
        places: Sequence[Tensor],
    ) -> Any:
        lengths, no_dropout = (own[0], own[0], self.longest, self.longest), own[0].new_empty(2, dtype=torch.uint64)
        flat = [x.flatten(0, 1) for x in (grad, *heads, results[0])]
        gradients = torch.ops.aten._flash_attention_backward(
            *flat, results[1], *lengths, 0.0, True, no_dropout, no_dropout, **self._options()
        )
        for place, gradient in zip(places, gradients, strict=True):
            place.copy_(gradient.view(place.shape))


Kernel = Masked | Documents
