"""Tensor and sequence parallelism for a whole model."""

from typing import TypeVar

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from warpsmith.distributed.tensor_plan import Plan, places, plan_for

Model = TypeVar("Model", bound=nn.Module)


def _distribute(model: nn.Module, plan: Plan, mesh: DeviceMesh) -> None:
    """One at a time, so that each whole parameter is freed before the next is split."""
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    owners_of: dict[nn.Parameter, list[tuple[nn.Module, str]]] = {}
    for module, name, parameter in places(model):
        owners_of.setdefault(parameter, []).append((module, name))
    while owners_of:
        parameter, owners = owners_of.popitem()
        placement = Shard(plan.dims.pop(parameter)) if parameter in plan.dims else Replicate()
        sharded = nn.Parameter(distribute_tensor(parameter.detach(), mesh, [placement]), parameter.requires_grad)
        for module, name in owners:
            module.register_parameter(name, sharded)


def shard_tensors(model: Model, mesh: DeviceMesh, *, sequence_parallel: bool = False) -> Model:
    """Splits a causal language model's attention heads, MLP widths and vocabulary over a 1-D mesh. Returns it.

    Every parameter becomes a DTensor on the mesh, with the first rank's values. All ranks must then pass the same
    batch, and all get the whole loss and logits. With `sequence_parallel`, each keeps a share of the tokens between
    the sublayers. Call it before `fully_shard` and the optimizer, and before or after `patch`.

    A model or a size that does not fit raises ValueError, and nothing is changed.
    """
    from warpsmith.distributed.tensor_hooks import attach_hooks  # It imports DTensor, which takes a second.

    if not isinstance(model, nn.Module):
        raise TypeError(f"shard_tensors: model is a {type(model).__name__}, expected a torch.nn.Module")
    if not isinstance(mesh, DeviceMesh) or mesh.ndim != 1:
        raise ValueError(f"shard_tensors: mesh is {mesh!r}, expected a DeviceMesh with one axis")
    plan = plan_for(model, mesh.size())
    attach_hooks(plan, mesh, sequence_parallel)
    _distribute(model, plan, mesh)
    return model
