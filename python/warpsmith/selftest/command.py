"""Check every op on every backend against its reference, and print a report to paste into a bug."""

import argparse
import platform
import shlex
import time
from collections.abc import Sequence

import torch
from tqdm import tqdm

from warpsmith import backends, info
from warpsmith.selftest import plan, report, runner
from warpsmith.selftest.checks import CHECKS
from warpsmith.usage import UsageError, at_least, use_device


def _shard(text: str) -> tuple[int, int]:
    number, _, count = text.partition("/")
    if not (number.isdecimal() and count.isdecimal() and int(number) < int(count)):
        raise argparse.ArgumentTypeError(f"got {text!r}, expected I/N with I from 0 to N - 1, such as 0/16")
    return int(number), int(count)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seed", type=at_least(0), default=0, help="(default: 0)")
    amount = parser.add_mutually_exclusive_group()
    amount.add_argument(
        "--cases", type=at_least(1), help=f"in all, each on every backend (default: {plan.DEFAULT_CASES} a check)"
    )
    amount.add_argument("--case", metavar="CHECK/N", help="this case alone, as a failure prints it")
    parser.add_argument("--ops", nargs="+", default=[], metavar="NAME", help="only these ops or checks")
    parser.add_argument("--skip", nargs="+", default=[], metavar="NAME", help="not these ops or checks")
    parser.add_argument("--backends", nargs="+", default=[], metavar="NAME", help="only these backends")
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: the CPU, and one GPU of each kind)")
    parser.add_argument("--shard", type=_shard, default=(0, 1), metavar="I/N", help="every Nth case, from case I")
    parser.add_argument(
        "--no-fences", action="store_true", help="allocate outputs plainly, so that a sanitizer sees their ends"
    )
    parser.add_argument("--verbose", action="store_true", help="print each case's command before it runs")
    info.add_plugin_argument(parser)


def _devices(name: str | None) -> list[torch.device]:
    if name is not None:
        return [use_device(name)]
    kinds: dict[str, torch.device] = {}
    for device in backends.devices():
        if device.type == "cpu" or torch.cuda.is_available():
            kinds.setdefault(backends.describe_device(device), device)
    return list(kinds.values())


def _reproduction(job: plan.Job, target: plan.Target, arguments: argparse.Namespace) -> str:
    words = ["--seed", job.seed, "--case", job, "--backends", target.backend, "--device", target.device]
    words += [word for source in arguments.plugin for word in ("--plugin", source)]
    return shlex.join(["warpsmith", "selftest", *map(str, words), *["--no-fences"] * arguments.no_fences])


def _print_machine(devices: Sequence[torch.device], targets: Sequence[plan.Target]) -> None:
    info.print_setup()
    print(f"{platform.platform()}, torch built for CUDA {torch.version.cuda}")
    for device in devices:
        print(f"{device}: {backends.describe_device(device)}; backends: {info.backend_names(device)}")
        if plan.Target(plan.TORCH, device) in targets:
            info.print_routes(device)
    print(flush=True)


def _run_all(runs: Sequence[tuple[plan.Job, plan.Target]], arguments: argparse.Namespace) -> list[runner.Outcome]:
    outcomes, lost = [], set()
    for job, target in tqdm(runs, unit="case", leave=False, disable=None):
        if target.device in lost:
            continue
        reproduction = _reproduction(job, target, arguments)
        if arguments.verbose:
            print(reproduction, flush=True)
        outcomes.append(outcome := runner.run_case(job, target, fenced=not arguments.no_fences))
        if outcome.failure is not None:
            with tqdm.external_write_mode():
                print(report.failure_lines(outcome, reproduction), end="\n\n", flush=True)
                if not runner.is_alive(target.device):
                    lost.add(target.device)
                    print(f"{target.device} takes no more calls. For the rest, add --skip {job.check}\n")
    return outcomes


def run(arguments: argparse.Namespace) -> None:
    if not __debug__:
        raise UsageError("Python runs with -O or PYTHONOPTIMIZE, which would leave the comparisons out")
    info.load_plugins(arguments.plugin)
    devices = _devices(arguments.device)
    targets = plan.chosen_targets(devices, arguments.backends)
    checks = plan.chosen_checks(arguments.ops, arguments.skip)
    if arguments.case is None:
        jobs = plan.sweep(checks, arguments.seed, arguments.cases, arguments.shard)
    else:
        jobs = [plan.named_job(arguments.case, arguments.seed)]
    ops = {target: {op for op in backends.op_names() if runner.implements(target, op)} for target in targets}
    runs = [(job, target) for target in targets for job in jobs if CHECKS[job.check].op in ops[target]]
    _print_machine(devices, targets)

    start = time.monotonic()
    outcomes = _run_all(runs, arguments)
    failed = sum(outcome.failure is not None for outcome in outcomes)
    print(report.table(outcomes, targets), *report.plugin_lines(), sep="\n")
    print(
        f"\nSeed {arguments.seed}: {len(jobs)} cases in {len(runs)} runs, of which {len(outcomes) - failed} passed"
        f" and {failed} failed, in {time.monotonic() - start:.0f} s"
    )
    if failed:
        raise UsageError(f"{failed} of {len(runs)} runs failed")
    if not any(outcome.target.backend in outcome.ran for outcome in outcomes):
        raise UsageError("the chosen backends ran none of these cases, so nothing was checked")
