"""The modules whose weights FSDP gathers together."""

from collections import Counter
from collections.abc import Collection, Iterator

import torch
from torch import nn


def _is_callable(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def _layers(module: nn.Module) -> Iterator[nn.Module]:
    """The members of the outermost lists."""
    for child in module.children():
        if isinstance(module, nn.ModuleList) and _is_callable(child):
            yield child
        else:
            yield from _layers(child)


def _uses(module: nn.Module) -> Counter[nn.Parameter]:
    return Counter(parameter for _, parameter in module.named_parameters(remove_duplicate=False))


def _dtypes(module: nn.Module, taken: Collection[nn.Parameter], recurse: bool = True) -> Counter[torch.dtype]:
    sizes: Counter[torch.dtype] = Counter()
    for parameter in module.parameters(recurse):
        if parameter.requires_grad and parameter not in taken:
            sizes[parameter.dtype] += parameter.numel()
    return sizes


def _split_by_dtype(unit: nn.Module, taken: Collection[nn.Parameter]) -> Iterator[nn.Module]:
    """The weights that train in one unit must share a dtype, so modules with another become units within it."""
    sizes = _dtypes(unit, taken, recurse=False) or _dtypes(unit, taken)
    dtype = {max(sizes, key=sizes.__getitem__, default=None)}
    pending = list(unit.children())
    while pending:
        module = pending.pop()
        inside, own = _dtypes(module, taken).keys(), _dtypes(module, taken, recurse=False).keys()
        if inside <= dtype:
            continue
        if _is_callable(module) and (len(inside) == 1 or not own <= dtype):
            yield from _split_by_dtype(module, taken)
        else:
            pending += module.children()
    yield unit


def units(model: nn.Module, taken: Collection[nn.Parameter]) -> list[nn.Module]:
    """Each layer and then the model, whose unit has the embeddings and the head. Inner ones come first."""
    uses, taken = _uses(model), set(taken)
    found: list[nn.Module] = []
    for layer in _layers(model):
        if (own := _uses(layer)) and all(uses[parameter] == count for parameter, count in own.items()):
            found += _split_by_dtype(layer, taken)
            taken.update(own)
    return [*found, *_split_by_dtype(model, taken)]
