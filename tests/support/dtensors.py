"""Running a function on DTensors, and counting its collectives."""

from collections import Counter

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

from support.jobs import whole
from support.traffic import Traffic
from warpsmith.selftest.compare import as_tuple, assert_close, evaluate, is_float, leaves, upstream_for

R, P, S0, S1, S2 = Replicate(), Partial(), Shard(0), Shard(1), Shard(2)


def line(device):
    return init_device_mesh(device.type, (dist.get_world_size(),))


def grid(device):
    return init_device_mesh(device.type, (2, 2))


def kinds(traffic):
    return Counter(call.kind for call in traffic.calls)


def placed(x, mesh, placements):
    """With no communication: every rank has all of `x`."""
    placements = placements if isinstance(placements, tuple) else (placements,)
    shards = distribute_tensor(x.detach(), mesh, [R if p == P else p for p in placements], src_data_rank=None)
    local = shards.to_local()
    for mesh_dim in (mesh_dim for mesh_dim, p in enumerate(placements) if p == P):
        local = local / mesh.size(mesh_dim)
    return DTensor.from_local(local, mesh, placements, shape=x.shape, stride=shards.stride())


def check(function, oracle, inputs, mesh, placements, moves=None, gives=None, **tolerance):
    """The results and gradients are the FP64 oracle's. Inputs without `placements` stay plain.

    `moves` are all the collectives of both passes, and `gives` some results' placements, by name.
    """
    given = {name: placed(x, mesh, placements[name]) if name in placements else x for name, x in inputs.items()}
    given = leaves(given)
    sources = {name: x for name, x in given.items() if is_float(x) and x.requires_grad}
    exact = evaluate(oracle, inputs, torch.float64)
    with Traffic() as traffic:
        outputs = as_tuple(function(**given))
        upstream = [
            placed(
                upstream_for(exact[f"output {i}"], i).to(y.dtype),
                mesh,
                tuple(R if p == P else p for p in y.placements),
            )
            for i, y in enumerate(outputs)
        ]
        gradients = torch.autograd.grad(outputs, sources.values(), upstream)
    actual = dict(zip(exact, (*outputs, *gradients), strict=True))
    narrowest = max((x.dtype for x in sources.values()), key=lambda dtype: torch.finfo(dtype).eps)
    for name, result in actual.items():
        assert_close(whole(result.detach()), exact[name], narrowest, name=f"{name}, from {placements}", **tolerance)
    assert moves is None or kinds(traffic) == moves, (placements, traffic.calls)
    for name, expected in (gives or {}).items():
        assert actual[name].placements == (expected if isinstance(expected, tuple) else (expected,)), name
