"""The processes that make a run: here one alone, and in ranks.py those of torchrun."""

import argparse
import os
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, fields
from typing import Any, TypeVar

import torch

from warpsmith import backends
from warpsmith.usage import UsageError, at_least, use_device

Value = TypeVar("Value")

_TORCHRUN_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


@dataclass(frozen=True)
class JobOptions:
    """Each field is a flag. No checkpoint stores them."""

    replicate: int = 1
    expert_parallel: int = 1
    tensor_parallel: int = 1
    sequence_parallel: bool = False
    send_fp8: bool = False
    collectives: str | None = None
    timeout: float | None = None

    @staticmethod
    def add_arguments(parser: argparse.ArgumentParser) -> None:
        group = parser.add_argument_group("under torchrun", "By default FSDP2 shards the model over all ranks.")
        size: dict[str, Any] = {"type": at_least(1), "default": 1, "metavar": "N"}
        group.add_argument("--replicate", help="keep N copies of the model, each on its share of the ranks", **size)
        group.add_argument(
            "--expert-parallel", help="divide the experts among N ranks, and send them tokens", **size
        )
        group.add_argument("--tensor-parallel", help="split each layer's matrices among N ranks", **size)
        group.add_argument(
            "--sequence-parallel", action="store_true", help="split the norms' tokens among those too"
        )
        group.add_argument("--send-fp8", action="store_true", help="send tokens to the experts in FP8")
        group.add_argument(
            "--collectives", choices=("nccl", "gloo"), help="(default: nccl if each rank has a GPU of its own)"
        )
        group.add_argument(
            "--timeout",
            type=at_least(1, float),
            metavar="SECONDS",
            help="how long a rank waits for the others (default: PyTorch's, 600 on NCCL and 1800 on Gloo)",
        )

    def flags(self, *names: str) -> str:
        """As a user would type them, but for those at their defaults. With no names, all of them."""
        words = []
        for field in fields(self):
            if (value := getattr(self, field.name)) != field.default and field.name in (names or [field.name]):
                words += [f"--{field.name.replace('_', '-')}", *([] if value is True else [str(value)])]
        return " ".join(words)


class Job:
    """A plain process."""

    has_ranks = False
    leads = True  # It shows the progress, and writes what there is one of.
    data_rank, data_ranks = 0, 1

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def together(self) -> AbstractContextManager[None]:
        """An error in this block, on any rank, ends them all with one message. None leaves it before the last."""
        return nullcontext()

    def from_leader(self, value: Value) -> Value:
        return value

    def require_same(self, what: str, value: object) -> None:
        pass

    def say(self, text: str) -> None:
        if self.leads:
            print(text, flush=True)

    def describe(self) -> str:
        return f"Device: {self.device} ({backends.describe_device(self.device)})"

    def command(self, flags: str) -> str:
        """What starts such a job with these flags."""
        return f"warpsmith train {flags}"


def open_job(arguments: argparse.Namespace) -> AbstractContextManager[Job]:
    options = JobOptions(**{field.name: getattr(arguments, field.name) for field in fields(JobOptions)})
    has_group = torch.distributed.is_available() and torch.distributed.is_initialized()
    if has_group or all(name in os.environ for name in _TORCHRUN_VARIABLES):
        from warpsmith.train.ranks import join

        return join(options, arguments.device)
    if flags := options.flags():
        raise UsageError(f"{flags} needs ranks: torchrun --nproc-per-node N -m warpsmith train {flags}")
    return nullcontext(Job(use_device(arguments.device)))
