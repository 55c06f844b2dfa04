"""Quicker walks over a model's modules, with PyTorch's results. Nothing is remembered between walks.

Adapters make thousands of modules. In every step Trainer, TRL and accelerate walk them about seven times, each time
through a generator or a call for every module, while the GPU has no work.
"""

from collections.abc import Iterator

import torch
from torch import nn

from warpsmith.hf import binding, clients, guards
from warpsmith.hf.binding import OwnMethod

#: None where another library had replaced it already.
_STOCK = {
    name: method if guards.is_known(method := getattr(nn.Module, name)) else None
    for name in ("named_modules", "named_parameters", "train")
}


def _is_stock(module: nn.Module, name: str) -> bool:
    return getattr(type(module), name) is _STOCK[name] and not torch.compiler.is_dynamo_compiling()


def _walks_as_stock(module: nn.Module) -> bool:
    own = vars(module).get("named_modules")
    return own is None or (type(own) is OwnMethod and own.args[0] is module)


def named_modules(
    self: nn.Module, memo: set[nn.Module] | None = None, prefix: str = "", remove_duplicate: bool = True
) -> Iterator[tuple[str, nn.Module]]:
    """As lazy as PyTorch's, since callers replace modules as they go."""
    if not _is_stock(self, "named_modules"):
        yield from type(self).named_modules(self, memo, prefix, remove_duplicate)
        return
    memo, stock = set() if memo is None else memo, _STOCK["named_modules"]
    if self in memo:
        return
    if remove_duplicate:
        memo.add(self)
    yield prefix, self
    levels = [(prefix and f"{prefix}.", iter(self._modules.items()))]
    while levels:
        start, children = levels[-1]
        for name, module in children:
            if module is None:
                continue
            has_own = "named_modules" in module.__dict__ and not _walks_as_stock(module)
            if type(module).named_modules is not stock or has_own:
                yield from module.named_modules(memo, start + name, remove_duplicate)
            elif module not in memo:
                if remove_duplicate:
                    memo.add(module)
                yield (path := start + name), module
                if inner := module._modules:
                    levels.append((f"{path}.", iter(inner.items())))
                    break
        else:
            levels.pop()


def named_parameters(
    self: nn.Module, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
) -> Iterator[tuple[str, nn.Parameter]]:
    if not (recurse and remove_duplicate and _is_stock(self, "named_parameters")) or not _walks_as_stock(self):
        yield from type(self).named_parameters(self, prefix, recurse, remove_duplicate)
        return
    seen = {}  # It holds them, so that none's id is used again.
    for path, module in named_modules(self, None, prefix):
        if parameters := module._parameters:
            for name, parameter in parameters.items():
                if parameter is not None and id(parameter) not in seen:
                    seen[id(parameter)] = parameter
                    yield f"{path}.{name}" if path else name, parameter


def train(self: nn.Module, mode: bool = True) -> nn.Module:
    if not (isinstance(mode, bool) and _is_stock(self, "train")):
        return type(self).train(self, mode)
    self.training, stock = mode, _STOCK["train"]
    pending = [*reversed(self._modules.values())]
    while pending:
        if (module := pending.pop()) is None:
            continue
        if type(module).train is not stock or "train" in module.__dict__:
            module.train(mode)
            continue
        if module.training is not mode:  # Setting it is the slow part.
            module.training = mode
        pending += reversed(module._modules.values())
    return self


def quicken(model: nn.Module) -> None:
    """For a model that is patched. Its own `named_modules` stays, since libraries make shallow copies of it."""
    lists = [each for each in model.modules() if type(each) is nn.ModuleList]
    lists = [each for each in lists if any(map(binding.installed, each.children()))]
    for layers in lists:
        for method in (named_modules, named_parameters, train):
            binding.set_method(layers, method)
    for module in model.modules() if lists else ():
        is_root = module is model and type(module).__module__.startswith(("transformers.", "peft."))
        if is_root or clients.choices_of(module):
            binding.set_method(module, named_parameters)
