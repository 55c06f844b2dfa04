"""Which cases run, and on which backends."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from warpsmith import backends, info
from warpsmith.selftest.checks import CHECKS
from warpsmith.usage import UsageError

#: For each check, unless a number of cases is given.
DEFAULT_CASES = 24
#: Stands for `cuda` where it may hand products to PyTorch. Under its own name it runs the portable kernels.
TORCH = "torch"


class Job(NamedTuple):
    """One case. Nothing else bears on what it draws, so it can run again alone."""

    seed: int
    check: str
    number: int

    def __str__(self) -> str:
        return f"{self.check}/{self.number}"


class Target(NamedTuple):
    backend: str
    device: torch.device

    def __str__(self) -> str:
        return self.backend if self.backend == str(self.device) else f"{self.backend}@{self.device}"


def _require_known(flag: str, names: Sequence[str], known: Sequence[str]) -> None:
    for name in names:
        if name not in known:
            raise UsageError(f"{flag} has {name!r}, expected one of: {', '.join(dict.fromkeys(known))}")


def chosen_checks(wanted: Sequence[str], skipped: Sequence[str]) -> list[str]:
    """An op's name stands for all its checks."""
    for flag, names in (("--ops", wanted), ("--skip", skipped)):
        _require_known(flag, names, sorted([*CHECKS, *backends.op_names()]))
    chosen = [
        name
        for name, check in CHECKS.items()
        if (not wanted or {name, check.op} & {*wanted}) and not {name, check.op} & {*skipped}
    ]
    if not chosen:
        raise UsageError("--skip leaves no check to run")
    return chosen


def sweep(checks: Sequence[str], seed: int, cases: int | None, shard: tuple[int, int]) -> list[Job]:
    """The checks take turns, and so do the shards."""
    each, extra = (DEFAULT_CASES, 0) if cases is None else divmod(cases, len(checks))
    jobs = [Job(seed, name, n) for place, name in enumerate(checks) for n in range(each + (place < extra))]
    return jobs[shard[0] :: shard[1]]


def named_job(text: str, seed: int) -> Job:
    check, _, number = text.partition("/")
    _require_known("--case", [check], list(CHECKS))
    if not number.isdecimal():
        raise UsageError(f"--case is {text!r}, expected a check and a number, such as {check}/7")
    return Job(seed, check, int(number))


def chosen_targets(devices: Sequence[torch.device], wanted: Sequence[str]) -> list[Target]:
    present = [Target(name, device) for device in devices for name in backends.available_backends(device)]
    # Asking runs PyTorch's products, which racecheck cannot follow.
    if not (wanted and {target.backend for target in present}.issuperset(wanted)):
        present += [Target(TORCH, device) for device in devices if info.route_faults(device)]
    _require_known("--backends", wanted, [target.backend for target in present])
    return [target for target in present if not wanted or target.backend in wanted]
