"""The optimizer of a run."""

import math
from typing import Any

import torch

from warpsmith.nn import Engram
from warpsmith.optim import AdamW
from warpsmith.train.settings import Settings

_BETAS = 0.9, 0.95
_TABLE_LR_FACTOR = 5


def parameter_groups(model: torch.nn.Module, settings: Settings) -> list[dict[str, Any]]:
    tables = [module.table for module in model.modules() if isinstance(module, Engram)]
    parameters = [p for p in model.parameters() if p.requires_grad and not any(p is table for table in tables)]
    groups = [
        {"params": [p for p in parameters if p.dim() > 1], "weight_decay": settings.weight_decay},
        {"params": [p for p in parameters if p.dim() <= 1], "weight_decay": 0.0},
    ]
    if tables:
        # Few steps reach any one row. Decay would act on it in all the others.
        groups.append({"params": tables, "weight_decay": 0.0, "lr_factor": _TABLE_LR_FACTOR})
    return groups


def _by_mesh(group: dict[str, Any]) -> list[dict[str, Any]]:
    """One fused update takes the tensors of one mesh."""
    meshes: dict[Any, list[torch.Tensor]] = {}
    for parameter in group["params"]:
        meshes.setdefault(getattr(parameter, "device_mesh", None), []).append(parameter)
    return [group | {"params": parameters} for parameters in meshes.values()] or [group]


def new_optimizer(model: torch.nn.Module, settings: Settings, **options: Any) -> torch.optim.AdamW:
    groups = [part for group in parameter_groups(model, settings) for part in _by_mesh(group)]
    if settings.stock:
        return torch.optim.AdamW(groups, betas=_BETAS, fused=True, **options)
    return AdamW(groups, betas=_BETAS, max_grad_norm=settings.max_grad_norm or math.inf, **options)


def _names(model: torch.nn.Module, groups: list[dict[str, Any]]) -> list[str]:
    names = {parameter: name for name, parameter in model.named_parameters()}
    return [names[parameter] for group in groups for parameter in group["params"]]


def named_state(model: torch.nn.Module, optimizer: Any) -> tuple[dict[str, torch.Tensor], list[dict[str, Any]]]:
    """Its state dict by the parameters' names, which hold on any mesh: tensors as `kind/name`, and the groups."""
    names, saved = _names(model, optimizer.param_groups), optimizer.state_dict()
    tensors = {
        f"{kind}/{names[number]}": x for number, state in saved["state"].items() for kind, x in state.items()
    }
    return tensors, [
        group | {"params": [names[number] for number in group["params"]]} for group in saved["param_groups"]
    ]


def load_named_state(
    model: torch.nn.Module, optimizer: Any, tensors: dict[str, torch.Tensor], groups: list[dict[str, Any]]
) -> None:
    names, saved = _names(model, optimizer.param_groups), optimizer.state_dict()
    numbers = {name: number for number, name in enumerate(names)}
    for key, tensor in tensors.items():
        kind, name = key.split("/", 1)
        saved["state"].setdefault(numbers[name], {})[kind] = tensor
    options = {numbers[name]: group for group in groups for name in group["params"]}
    for group in saved["param_groups"]:
        if group["params"]:
            group |= options.get(group["params"][0], {}) | {"params": group["params"]}
    optimizer.load_state_dict(saved)


def numbered_names(model: torch.nn.Module, settings: Settings) -> list[str]:
    """In the order of a checkpoint of format version 1."""
    return _names(model, parameter_groups(model, settings))
