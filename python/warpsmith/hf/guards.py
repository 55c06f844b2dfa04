"""When a fused path may stand in for calling a module.

Each function returns the obstacle, or None. They run at every call, since hooks and adapters may come and go
after `patch`, and `patch_report` shows what they return.
"""

import functools
from collections.abc import Mapping
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from warpsmith._core.operator import is_transformed
from warpsmith._core.tensors import KERNEL_DTYPES, PLAIN_TYPES
from warpsmith.hf.binding import PatchedForward

#: The attribute of a module that `patch` was asked to leave.
LEFT_MARK = "_warpsmith_left"
#: That of a head which `shard_tensors` has split. It holds the forward that gathers the logits.
SPLIT_MARK = "_warpsmith_split"
#: The names under which releases of transformers pass the cache.
CACHES = ("past_key_values", "cache")
#: The packages whose classes' forwards are known.
_KNOWN = ("transformers.", "torch.nn.", "peft.", "kernels.", "bitsandbytes.")


class Obstacle(Exception):
    """A fused path cannot run. Its one argument says why."""


def require(obstacle: str | None) -> None:
    if obstacle:
        raise Obstacle(obstacle)


def is_known(function: Any) -> bool:
    """Whether one of those packages wrote it. `functools.wraps` copies `__module__`, but not the globals."""
    return isinstance(function, FunctionType) and function.__globals__.get("__name__", "").startswith(_KNOWN)


#: The commonest known ones.
_PYTORCH_FORWARDS = tuple(filter(is_known, (nn.Linear.forward, nn.Identity.forward, nn.Dropout.forward)))


def is_stock_class(module: nn.Module) -> bool:
    """Whether nobody has replaced the forward of its class."""
    return is_known(type(module).forward)


def is_patched(module: nn.Module) -> bool:
    forward = module.__dict__.get("forward")
    if torch.compiler.is_dynamo_compiling():  # It takes any subclass for a plain partial.
        return isinstance(forward, functools.partial) and forward.func.__module__.startswith("warpsmith.hf.")
    return isinstance(forward, PatchedForward)


def has_foreign_forward(module: nn.Module) -> bool:
    attributes = module.__dict__
    if "forward" not in attributes or is_patched(module):
        return False
    return SPLIT_MARK not in attributes or attributes["forward"] is not attributes[SPLIT_MARK]


def cache_of(named: Mapping[str, Any]) -> Any:
    """That among a call's arguments or a model's outputs, or None."""
    cache = named.get(CACHES[0])
    return named.get(CACHES[1]) if cache is None else cache


def has_cache(arguments: Mapping[str, Any]) -> bool:
    return cache_of(arguments) is not None


def is_replica(module: nn.Module) -> bool:
    """Whether `nn.DataParallel` has made it, for one step."""
    return bool(module.__dict__.get("_is_replica"))


def tensor_obstacle(x: Tensor) -> str | None:
    if type(x) not in PLAIN_TYPES and not torch.compiler.is_compiling():
        return f"is a {type(x).__name__}"
    if x.dtype not in KERNEL_DTYPES:
        return f"is {x.dtype}"
    if not (x.is_cuda or x.is_cpu):
        return f"is on {x.device}"
    return "is under a forward-mode derivative or torch.func" if is_transformed() else None


def has_global_hooks() -> bool:
    forward = torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks
    return bool(forward or torch_module._global_backward_hooks or torch_module._global_backward_pre_hooks)


def may_be_changed(module: nn.Module) -> bool:
    """Whether the instance has a hook or a forward. Most have neither."""
    own = module.__dict__
    hooks = (
        own["_forward_hooks"] or own["_forward_pre_hooks"] or own["_backward_hooks"] or own["_backward_pre_hooks"]
    )
    return bool(hooks) or "forward" in own


def skip_obstacle(module: nn.Module, is_called: bool = False, knows_pre_hooks: bool = False) -> str | None:
    """Why something would be lost if the module's work were done outside it.

    One that `is_called` all the same, and returns that work, may have hooks on its output.
    """
    own = module.__dict__  # A layer with adapters asks this forty times in every call.
    if (own["_forward_hooks"] and not is_called) or (own["_forward_pre_hooks"] and not knows_pre_hooks):
        return "has a hook"
    if own["_backward_hooks"] or own["_backward_pre_hooks"]:
        return "has a hook"
    if has_global_hooks():
        return "is under a global hook"
    if (forward := type(module).forward) not in _PYTORCH_FORWARDS and not is_known(forward):
        return "is of a class whose forward was replaced"
    return "has a forward of its own" if "forward" in own and has_foreign_forward(module) else None


def parameter(module: nn.Module, name: str) -> Any:
    """`getattr`, without its slow way to a module's parameters."""
    own = module.__dict__
    return getattr(module, name) if name in own or name not in own["_parameters"] else own["_parameters"][name]


def only_records(module: nn.Module) -> bool:
    """Whether all hooks on its output are those by which transformers records it."""
    return all(
        getattr(hook, "__module__", "").startswith("transformers.") for hook in module._forward_hooks.values()
    )


def is_fsdp_linear(module: Any) -> bool:
    """Whether it is a plain `nn.Linear`, but for the class and the hooks that `fully_shard` gave it."""
    bases = type(module).__bases__
    if bases[0].__name__ != "FSDPModule" or bases[1:] != (nn.Linear,) or module.weight.dtype not in KERNEL_DTYPES:
        return False
    hooks = *module._forward_pre_hooks.values(), *module._forward_hooks.values()
    are_its_own = all(getattr(hook, "__module__", "").startswith("torch.distributed.fsdp.") for hook in hooks)
    return are_its_own and not skip_obstacle(module, is_called=True, knows_pre_hooks=True)


def weight_obstacle(module: Any, name: str = "weight") -> str | None:
    obstacle = tensor_obstacle(getattr(module, name))
    return obstacle and f"has a {name} that {obstacle}"


def linear_obstacle(parent: nn.Module, name: str) -> str | None:
    """Why the named child cannot be used as a plain weight and bias."""
    linear = getattr(parent, name)
    if type(linear) is not nn.Linear:
        return f"{name} is a {type(linear).__module__}.{type(linear).__name__}, not a plain nn.Linear"
    obstacle = skip_obstacle(linear) or weight_obstacle(linear)
    return obstacle and f"{name} {obstacle}"


def child_obstacle(
    parent: nn.Module, name: str, weight: str | None = "weight", is_called: bool = False
) -> str | None:
    """Why the named child, which `patch` knows too, cannot be fused with its neighbours."""
    child: Any = parent._modules[name]
    if not is_patched(child):
        return f"{name} is not patched"
    obstacle = skip_obstacle(child, is_called) or (weight and weight_obstacle(child, weight))
    return obstacle and f"{name} {obstacle}"
