"""Finds the layers that differ only in their parameters' values, so that a pass describes one of them for all.

With adapters a layer has eighty modules, and comparing them takes about half as long as describing them. All
that the instances hold is compared, but for a few names that no description reads. Nothing outlasts the pass.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from itertools import chain, compress
from typing import Any, NamedTuple, TypeVar

from torch import Tensor, nn

from warpsmith.hf import binding
from warpsmith.layers.node import Inputs

Step = TypeVar("Step")

_READ = "training", "_buffers", "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
#: PEFT's `kwargs` have the module's path, and the last two hold wrappers that each instance makes for itself.
_OWN = "layer_idx", "kwargs", "act", "_kernel_funcs"
#: Forwards, children and parameters are compared apart.
_UNREAD = {*vars(nn.Module()), *binding.FORWARD_NAMES, *_OWN}.difference(_READ)
#: They cannot be called, so only their children matter.
_CONTAINERS = nn.ModuleDict, nn.ParameterDict
_MOST_KINDS = 3

_traits = operator.attrgetter("__class__", "dtype", "shape", "device", "requires_grad")


@functools.lru_cache(maxsize=256)
def _reader(names: tuple[str, ...]) -> Callable[[dict[str, Any]], Any]:
    return operator.itemgetter(*[name for name in names if name not in _UNREAD])


def _tree(layer: nn.Module) -> tuple[list[Any], list[Any]]:
    """Its modules, and their names and nesting."""
    modules: list[Any] = [layer]
    names: list[Any] = []
    for module in modules:
        if children := module._modules:
            modules += children.values()
            names += children
        names.append(len(modules))
    return modules, names


class _Description(NamedTuple):
    step: Any
    #: For each slot, a place among the layer's parameters, a shared tensor, or None for a random state.
    sources: list[int | Tensor | None]


class Kind:
    """The layers that are like a first one."""

    def __init__(self, layer: nn.Module) -> None:
        modules, _ = _tree(layer)
        self.layer, self._is_called = layer, [type(module) not in _CONTAINERS for module in modules]
        instances = [module.__dict__ for module in compress(modules, self._is_called)]
        self._readers = [_reader(tuple(each)) for each in instances]
        self._is_patched = ["forward" in each for each in instances]
        self._state, self.parameters = self._read(layer)
        self.descriptions: dict[Hashable, _Description] = {}
        # Comparing tensors would wait for the device.
        values = set(map(type, chain.from_iterable(map(dict.values, instances))))
        if any(each["_buffers"] for each in instances) or any(issubclass(cls, Tensor) for cls in values):
            raise TypeError("a module holds a tensor that is no parameter")

    def _read(self, layer: nn.Module) -> tuple[Any, list[Any]]:
        modules, names = _tree(layer)
        instances = [module.__dict__ for module in compress(modules, self._is_called)]
        by_module = [each["_parameters"] for each in instances]
        parameters = list(chain.from_iterable(map(dict.values, by_module)))
        forwards = [each["forward"] for each in compress(instances, self._is_patched)]
        state = (
            (names, list(map(type, modules)), list(map(len, instances)), list(map(tuple, by_module))),
            [x if x is None else _traits(x) for x in parameters],
            [(type(forward), forward.func, forward.args[1:]) for forward in forwards],
            list(map(operator.call, self._readers, instances)),
        )
        return state, parameters

    def parameters_of(self, layer: nn.Module) -> list[Any] | None:
        """None unless the layer is of this kind."""
        with contextlib.suppress(Exception):  # It may lack an attribute, or have one that cannot be compared.
            state, parameters = self._read(layer)
            return parameters if state == self._state else None
        return None


class Member(NamedTuple):
    """A layer of a kind."""

    kind: Kind
    parameters: list[Any]

    def describe(self, inputs: Inputs, shared: Sequence[Tensor], afresh: Callable[[], Step]) -> Step:
        """`afresh()`, which adds to `inputs`. Within a pass only the layer and the `shared` tensors change it."""
        key = inputs.x.shape, inputs.x.dtype, inputs.x.device, *map(id, shared)
        if known := self.kind.descriptions.get(key):
            for source in known.sources:
                if source is None:
                    inputs.add_random_state()
                else:
                    inputs.tensors.append(self.parameters[source] if isinstance(source, int) else source)
            return known.step  # type: ignore[no-any-return]
        step, own = afresh(), [(id(x), place) for place, x in enumerate(self.parameters) if x is not None]
        sources: dict[int, Any] = dict(own)
        are_untied = len(sources) == len(own)
        sources |= {id(x): x for x in shared} | {id(inputs.tensors[slot]): None for slot in inputs.random_states}
        if are_untied and all(id(x) in sources for x in inputs.tensors[1:]):
            self.kind.descriptions[key] = _Description(step, [sources[id(x)] for x in inputs.tensors[1:]])
        return step


class Likeness:
    """Holds for as long as nothing changes the layers."""

    def __init__(self) -> None:
        self._kinds: list[Kind] = []
        self._tries = 0
        self._members: dict[nn.Module, Member | None] = {}

    def _find(self, layer: nn.Module) -> Member | None:
        for kind in self._kinds:
            if (parameters := kind.parameters_of(layer)) is not None:
                return Member(kind, parameters)
        self._tries += 1
        with contextlib.suppress(AttributeError, TypeError):
            self._kinds.append(kind := Kind(layer))
            return Member(kind, kind.parameters)
        return None

    def member(self, layer: nn.Module) -> Member | None:
        """Once too many layers have been unlike the earlier ones, no more are compared."""
        if layer not in self._members:
            self._members[layer] = self._find(layer) if self._tries <= _MOST_KINDS else None
        return self._members[layer]

    def unlike(self, layers: Sequence[nn.Module]) -> list[nn.Module]:
        """Some that stand for them all."""
        return [layer for layer in layers if (member := self.member(layer)) is None or member.kind.layer is layer]
