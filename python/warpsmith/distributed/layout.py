"""How the ranks of a job divide a model and its data."""

import functools
from dataclasses import dataclass

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh


@dataclass(frozen=True)
class Layout:
    """The job has `replicate * shard * tensor` ranks, and the last of these axes runs over neighbours.

    - `tensor` ranks split each layer's matrices, and see the same tokens.
    - `shard` such groups split the weights, gradients and optimizer's state, as FSDP2 does. None means all that
      are left.
    - `replicate` copies of all that average their gradients.
    - `expert` of the `shard` ranks each keep a share of the experts, and tokens go to them.
    """

    device_type: str
    replicate: int = 1
    shard: int | None = None
    expert: int = 1
    tensor: int = 1

    def __post_init__(self) -> None:
        for name in ("replicate", "shard", "expert", "tensor"):
            size = getattr(self, name)
            if (type(size) is not int or size < 1) and not (name == "shard" and size is None):
                raise ValueError(f"Layout: {name} is {size!r}, expected a whole number, 1 or more")
        if not dist.is_initialized():
            raise RuntimeError("Layout: there is no process group; call torch.distributed.init_process_group first")
        world, given = dist.get_world_size(), self.replicate * self.tensor
        if self.shard is None and world % given:
            raise ValueError(f"Layout: replicate x tensor is {given}, expected a divisor of the {world} ranks")
        shard = self.shard or world // given
        if given * shard != world:
            raise ValueError(f"Layout: replicate x shard x tensor is {given * shard}, expected the {world} ranks")
        if self.expert > 1 and self.tensor > 1:
            raise ValueError(f"Layout: expert is {self.expert} and tensor is {self.tensor}, expected one to be 1")
        if shard % self.expert:
            raise ValueError(f"Layout: expert is {self.expert}, expected a divisor of shard, which is {shard}")
        object.__setattr__(self, "shard", shard)

    @property
    def data_ranks(self) -> int:
        """How many different batches the job takes at once."""
        return dist.get_world_size() // self.tensor

    @property
    def data_rank(self) -> int:
        """Which of them this process takes."""
        return dist.get_rank() // self.tensor

    # Making a mesh is a collective call, so every rank must first ask for these in the same order.

    @functools.cached_property
    def dense_mesh(self) -> DeviceMesh:
        """With axes "replicate", "shard" and "tensor"."""
        return self._mesh(replicate=self.replicate, shard=self.data_ranks // self.replicate, tensor=self.tensor)

    @functools.cached_property
    def expert_mesh(self) -> DeviceMesh:
        """With axes "replicate", "shard" and "expert". Ranks that keep the same experts shard them further."""
        shard = dist.get_world_size() // self.replicate // self.expert
        return self._mesh(replicate=self.replicate, shard=shard, expert=self.expert)

    def _mesh(self, **sizes: int) -> DeviceMesh:
        return init_device_mesh(self.device_type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
