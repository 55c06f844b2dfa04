"""Sets a forward on one module, so that libraries which wrap, copy or replicate forwards take it for a method."""

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import FunctionType, MethodType
from typing import Any

from torch import nn

# Keeps the forward within reach after another library has wrapped it.
_FORWARD = "_warpsmith_forward"
_REPLICATE = "_replicate_for_data_parallel"
# What the hooks of a `device_map` call, once the module's inputs and weights are on its device.
_HOOKED = "_old_forward"
#: What `install` sets on a module that no other library has wrapped.
FORWARD_NAMES = "forward", _FORWARD, _REPLICATE


class _Unbound:
    """A `__func__`: calls the forward of whichever module it is bound to, be that a copy."""

    def __init__(self, module_class: type[nn.Module]) -> None:
        self.__name__, self.__signature__ = "forward", inspect.signature(module_class.forward)

    def __call__(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(module, _FORWARD, functools.partial(type(module).forward, module))(*args, **kwargs)

    def __eq__(self, other: object) -> bool:
        """accelerate puts a forward back if it equals what its wrappers wrap."""
        return other is self or isinstance(other, _BoundForward)

    __hash__ = object.__hash__


class _BoundForward(functools.partial[Any]):
    """Its first argument is the module. Unlike a method, it survives pickling."""

    @property
    def __self__(self) -> Any:
        return self.args[0]

    @property
    def __func__(self) -> _Unbound:
        return _Unbound(type(self.__self__))

    @property
    def __signature__(self) -> inspect.Signature:
        """The stock forward's. Trainer and `generate` read it to decide what to pass."""
        return inspect.signature(type(self.__self__).forward.__get__(self.__self__))


class PatchedForward(_BoundForward):
    """A forward that `patch` has set on one module."""


class OwnMethod(functools.partial[Any]):
    """A quicker form of a method, that `patch` has set on one module. Its one argument is the module."""

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(getattr(type(self.args[0]), self.func.__name__).__get__(self.args[0]))


def _drop_own_methods(module: nn.Module) -> None:
    for name in [name for name, value in vars(module).items() if type(value) is OwnMethod]:
        del vars(module)[name]


def _become(forward: Any, kind: type[_BoundForward], function: Callable[..., Any], *args: Any) -> None:
    """Changes a forward in place, where a wrapper holds it."""
    forward.__class__ = kind
    forward.__setstate__((function, args, None, None))


def _replicate(module: nn.Module) -> nn.Module:
    """`nn.DataParallel` copies a module's attributes, and the replica's methods would run the original."""
    replica: nn.Module = type(module)._replicate_for_data_parallel(module)
    forward = vars(replica).pop(_FORWARD, None)
    del vars(replica)[_REPLICATE]
    _drop_own_methods(replica)
    if forward is not None and vars(replica).get("forward") is forward:
        del replica.forward
        if isinstance(forward, PatchedForward):
            install(replica, forward.func, *forward.args[1:])
    return replica


def _hooks_stock_forward(module: nn.Module) -> bool:
    attributes = vars(module)
    return "_hf_hook" in attributes and attributes.get(_HOOKED) == MethodType(type(module).forward, module)


def _parallel_places(module: nn.Module) -> list[tuple[Any, str]]:
    """The objects and attributes in which transformers' expert or tensor parallelism keeps the stock forward."""
    wrapper = vars(module).get("forward")
    if not (isinstance(wrapper, FunctionType) and wrapper.__module__.startswith("transformers.distributed.")):
        return []
    cells = dict(zip(wrapper.__code__.co_freevars, wrapper.__closure__ or (), strict=True))
    places: list[tuple[Any, str]] = [(cells.get("original_forward"), "cell_contents")]
    if "implementation" in cells:  # It brings the experts their tokens, or holds others that do.
        exchange = cells["implementation"].cell_contents
        places += [(each, "experts_forward") for each in (exchange, *getattr(exchange, "__dict__", {}).values())]
    stock = MethodType(type(module).forward, module)
    return [(holder, name) for holder, name in places if getattr(holder, name, None) == stock]


def is_free(module: nn.Module) -> bool:
    """Whether `install` would take effect: any forward that the instance has is ours, or would call ours."""
    if "forward" not in vars(module) or _FORWARD in vars(module):
        return True
    return _hooks_stock_forward(module) or bool(_parallel_places(module))


def installed(module: nn.Module) -> PatchedForward | None:
    """The module's patched forward, even if another library has wrapped it since."""
    forward = vars(module).get(_FORWARD, vars(module).get("forward"))
    return forward if isinstance(forward, PatchedForward) else None


def install(module: nn.Module, function: Callable[..., Any], *args: Any) -> None:
    """Makes `function(module, *args, ...)` the forward of a module that `is_free`."""
    attributes = vars(module)
    if "forward" in attributes and _FORWARD in attributes:
        _become(attributes[_FORWARD], PatchedForward, function, module, *args)
    elif places := _parallel_places(module):
        attributes[_FORWARD] = PatchedForward(function, module, *args)
        for holder, name in places:
            setattr(holder, name, attributes[_FORWARD])
    else:
        name = _HOOKED if "forward" in attributes else "forward"
        attributes[name] = attributes[_FORWARD] = PatchedForward(function, module, *args)
        attributes[_REPLICATE] = functools.partial(_replicate, module)


def set_method(module: nn.Module, function: Callable[..., Any]) -> None:
    """In place of the method of the same name, unless the instance has one already or the class has none."""
    name, method = function.__name__, OwnMethod(function, module)
    if not hasattr(type(module), name):
        return
    # torch.compile asks whether the method is PyTorch's. Ours has the same results as the class's.
    vars(method)["__func__"] = getattr(type(module), name)
    vars(module).setdefault(name, method)
    vars(module).setdefault(_REPLICATE, functools.partial(_replicate, module))


@contextmanager
def lifted(modules: Sequence[nn.Module]) -> Iterator[None]:
    """For a while these modules have their class's forward, unless another library has wrapped ours."""
    every = map(vars, modules)
    taken = [(own, own.pop("forward")) for own in every if type(own.get("forward")) is PatchedForward]
    try:
        yield
    finally:
        for own, forward in taken:
            own["forward"] = forward


def remove(module: nn.Module) -> None:
    """Undoes `install` and `set_method`. Another library's wrapper stays, round the stock forward from now on."""
    attributes = vars(module)
    _drop_own_methods(module)
    if _FORWARD in attributes:
        _become(attributes[_FORWARD], _BoundForward, type(module).forward, module)
    if isinstance(attributes.get("forward"), _BoundForward):
        del attributes["forward"]
    if "forward" not in attributes:
        attributes.pop(_FORWARD, None)
    if _FORWARD not in attributes:
        attributes.pop(_REPLICATE, None)
