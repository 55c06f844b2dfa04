"""What a patched backbone hands its layers in place of an attention mask."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from warpsmith._core.tensors import autocast_operand
from warpsmith.layers.attention import Attend
from warpsmith.layers.attention_kernels import Documents, Kernel, Masked
from warpsmith.layers.graphs import Graphs
from warpsmith.layers.node import Inputs, run
from warpsmith.layers.plan import Plan
from warpsmith.ops.attention import prepare_mask


class PlannedMask:
    """Serves all layers of one window."""

    def __init__(
        self, tensors: Sequence[Tensor], graphs: Graphs | None, flash: tuple[int, int | None] | None = None
    ) -> None:
        self.tensors, self.graphs, self._flash = tensors, graphs, flash

    @staticmethod
    def of_bounds(bounds: Tensor, graphs: Graphs | None) -> "PlannedMask":
        return PlannedMask(prepare_mask(bounds, bounds.shape[1]), graphs)

    @staticmethod
    def of_documents(plan: Plan, window: int | None) -> "PlannedMask":
        """For PyTorch's FlashAttention."""
        offsets, longest = plan.offsets()
        return PlannedMask((offsets,), None, (1 << (longest - 1).bit_length(), window))  # Few bounds, few programs.

    def kernel(self, inputs: Inputs, scale: float | None, options: dict[str, Any]) -> Kernel:
        """`options` are the keywords that the model's attention function would get."""
        slots = tuple([inputs.add(tensor.to(inputs.x.device)) for tensor in self.tensors])
        if self._flash is not None:
            return Documents(slots[0], *self._flash, scale)
        return Masked(slots, scale, options.get("softcap"), inputs.optional(options.get("s_aux")))


def _attend(_module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: PlannedMask, **options: Any) -> Any:
    q, k, v = map(autocast_operand, (q, k, v))
    inputs = Inputs(q.transpose(1, 2).flatten(2))
    kernel = attention_mask.kernel(inputs, options.get("scaling"), options)
    (out,) = run(Attend(kernel, q.shape[1], inputs.add(k), inputs.add(v)), inputs)
    return out.unflatten(2, (q.shape[1], -1)), None


class PlannedFunctions:
    """Stands in for `ALL_ATTENTION_FUNCTIONS` in a stock forward that is given a `PlannedMask`."""

    @staticmethod
    def get_interface(*_: Any) -> Any:
        return _attend
