"""What the steps of a layer share: its tensors, what they keep for the backward pass, and the gradients.

A step is a hashable record of options that holds no tensor, only the slots of the tensors among the layer's inputs.
Its passes call kernels and record no graph. `node.py` makes one autograd node of a step and the steps inside it.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from warpsmith.layers.keeping import Result

#: The place of a tensor among a layer's inputs. The activations are in slot 0.
Slot = int
#: Tensors, quantized tensors and constants. Which of those each is must not depend on the tensors' sizes.
Kept = tuple[Any, ...]


def has_saving_hooks() -> bool:
    """Whether hooks get the tensors that are saved, as under a checkpoint or offloading."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


class Step(Protocol):
    def forward(self, x: Tensor, tape: "Tape", /) -> Any:
        """From a matrix with a row for each token. Returns another, or None if the tape has all the outputs."""

    def backward(self, grad: Any, tape: "Tape", /) -> Tensor | None:
        """Returns the gradient of `x`, or None if nothing before the step needs it."""


class Program(NamedTuple):
    """A step, and all that its passes depend on but the tensors' sizes and values."""

    step: Step
    #: That of the products' operands.
    dtype: torch.dtype
    #: The results to keep, if the backward pass replays the forward one.
    stores: tuple[Result, ...] | None
    #: For each slot, whether it gets a gradient.
    wanted: tuple[bool, ...] = ()
    dtypes: tuple[torch.dtype, ...] = ()


class Tape:
    def __init__(self, program: Program, leading: Sequence[int], is_traced: bool) -> None:
        _, self.dtype, stores, self.wanted, self.dtypes = program
        #: The axes of the tokens, before they were flattened.
        self.leading = leading
        #: The tensors may be fake, and results may share no memory with those of other calls.
        self.is_traced = is_traced
        self.inputs: Sequence[Tensor] = ()
        #: Further outputs, after the step's result.
        self.outputs: list[Tensor] = []
        #: Those of the further outputs. An unused one is None.
        self.output_gradients: Sequence[Any] = ()
        self.kept: list[Kept] = []
        self.stored: list[Kept] = []
        self.gradients: list[Tensor | None] = [None] * len(self.wanted)
        #: By slot, the tensors that gradients are added to in place.
        self.targets: dict[Slot, Tensor] = {}
        self.is_replay = False
        self._stores = stores or ()
        #: Whether the backward pass reads what this pass keeps.
        self.keeps = stores is None and any(self.wanted)
        #: Whether the value between two steps needs a gradient.
        self.flows = self.wanted[0]

    def wants(self, *slots: Slot | None) -> bool:
        for slot in slots:  # noqa: SIM110  # A generator would take three times as long.
            if slot is not None and self.wanted[slot]:
                return True
        return False

    @property
    def may_overwrite(self) -> bool:
        """Whether this backward pass is the last to read what was kept."""
        return not (self.is_traced or torch._C._autograd._get_current_graph_task_keep_graph())

    @property
    def holds(self) -> bool:
        """Whether what this pass keeps stays in memory through the later layers. Hooks would drop or offload it."""
        return not self.is_replay and (self.is_traced or not has_saving_hooks())

    def keep(self, *items: Any) -> None:
        if self.keeps:
            self.kept.append(items)

    def take(self) -> Kept:
        """The latest that was kept. Its memory goes with the caller's last use."""
        return self.kept.pop()

    def stores(self, result: Result | None) -> bool:
        return not self.is_replay and result in self._stores

    def restores(self, result: Result | None) -> bool:
        return self.is_replay and result in self._stores

    def store(self, result: Result | None, *items: Any) -> None:
        """Offers a result for the replay."""
        if self.stores(result):
            self.stored.append((result, *items))

    def restore(self, result: Result | None) -> Kept | None:
        """In a replay, the next of these results, if they were stored."""
        if self.restores(result):
            for index, stored in enumerate(self.stored):
                if stored[0] == result:
                    return self.stored.pop(index)[1:]
        return None

    def start_replay(self, inputs: Sequence[Tensor], stored: list[Kept]) -> None:
        self.inputs, self.stored, self.is_replay, self.keeps = inputs, stored, True, True
