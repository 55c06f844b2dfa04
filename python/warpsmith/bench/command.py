"""Time warpsmith beside eager PyTorch, torch.compile, Liger and a plain copy, after checking the results."""

import argparse
import importlib.util
import json
import os
import time
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import torch

from warpsmith import backends
from warpsmith.bench import report
from warpsmith.bench.host import time_host
from warpsmith.bench.ops import time_op
from warpsmith.bench.plot import plot
from warpsmith.bench.step import time_step
from warpsmith.bench.workloads import WORKLOADS
from warpsmith.info import versions
from warpsmith.usage import UsageError, add_device_argument, at_least, use_device

_SUITES = {
    "ops": "each op, forward plus backward",
    "sweep": "the row ops across widths",
    "tokens": "linear_cross_entropy across token counts",
    "host": "the host's time for a small call",
    "step": "a whole training step",
}
_PEERS = ("eager", "compile", "liger")
_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}

_SWEEP_OPS = ("rms_norm", "add_rms_norm", "cross_entropy", "swiglu")
# Each power of two, the odd widths that fit worst beside some of them, and the sizes of real models.
_SWEEP_WIDTHS = sorted(
    [2**power for power in range(7, 19)]
    + [129, 255, 513, 1023, 2049, 4095, 8193, 16383, 32769, 65535, 131073, 262143]
    + [576, 768, 3072, 5120, 14336, 50257, 151936]
)
_SWEEP_ELEMENTS, _SMALL_SWEEP_ELEMENTS = 2**28, 2**15


def add_arguments(parser: argparse.ArgumentParser) -> None:
    suites = "; ".join(f"{name}: {text}" for name, text in _SUITES.items())
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"{suites} (default: ops)")
    parser.add_argument(
        "--ops", nargs="+", choices=WORKLOADS, metavar="OP", help=f"only these of: {', '.join(WORKLOADS)}"
    )
    parser.add_argument(
        "--peers",
        nargs="*",
        choices=_PEERS,
        help="(default: all for ops, host and step; none for sweep and tokens)",
    )
    parser.add_argument("--dtype", choices=_DTYPES, default="bf16", help="(default: bf16)")
    parser.add_argument("--repeats", type=at_least(2), help="(default: 30, and 7 for step)")
    parser.add_argument("--small", action="store_true", help="use the small shapes of the CPU on a GPU too")
    add_device_argument(parser)
    parser.add_argument(
        "--out", type=Path, help="a JSON Lines file; the plot goes beside it (default: under runs/)"
    )
    parser.add_argument("--compare", type=Path, metavar="FILE", help="an earlier --out file")


def _usable_peers(wanted: list[str], device: torch.device) -> list[str]:
    if "liger" in wanted and (device.type != "cuda" or importlib.util.find_spec("liger_kernel") is None):
        print("Liger is left out: " + ("it is not installed." if device.type == "cuda" else "it needs a GPU."))
        return [peer for peer in wanted if peer != "liger"]
    return wanted


def _races(
    suite: str, arguments: argparse.Namespace, device: torch.device, peers: list[str]
) -> Iterator[list[report.Record]]:
    small, ops = arguments.small or device.type == "cpu", arguments.ops or list(WORKLOADS)
    if arguments.peers is None and suite in ("sweep", "tokens"):
        peers = []
    setting = (_DTYPES[arguments.dtype], device, peers, arguments.repeats or (7 if suite == "step" else 30))
    if suite == "ops":
        for workload in map(WORKLOADS.__getitem__, ops):
            yield from time_op(workload, workload.small_shape if small else workload.shape, *setting)
    elif suite == "sweep":
        elements = _SMALL_SWEEP_ELEMENTS if small else _SWEEP_ELEMENTS
        for op in (op for op in _SWEEP_OPS if op in ops):
            for width in (width for width in _SWEEP_WIDTHS if 4 * width <= elements):
                yield from time_op(WORKLOADS[op], (elements // width, width), *setting)
    elif suite == "tokens":
        workload = WORKLOADS["linear_cross_entropy"]
        tokens, *rest = workload.small_shape if small else workload.shape
        for count in (tokens // 2, tokens, tokens * 2, tokens * 3):
            yield from time_op(workload, (count, *rest), *setting)
    elif suite == "host":
        yield from time_host(*setting)
    else:
        yield time_step("tiny" if small else "llama-1b", *setting)


def run(arguments: argparse.Namespace) -> None:
    for suite in arguments.suites:
        if suite not in _SUITES:
            raise UsageError(f"the suite is {suite!r}, expected one of: {', '.join(_SUITES)}")
    device = use_device(arguments.device)
    peers = _usable_peers(list(dict.fromkeys(_PEERS if arguments.peers is None else arguments.peers)), device)
    earlier = report.read_records(arguments.compare) if arguments.compare else {}
    out = arguments.out or Path("runs") / time.strftime("bench-%Y%m%d-%H%M%S.jsonl")
    if out.exists() or out.suffix == ".png":
        raise UsageError(f"--out is {out}, expected a new JSON Lines file")
    out.parent.mkdir(parents=True, exist_ok=True)

    setting = {
        "dtype": arguments.dtype,
        "device": backends.describe_device(device),
        "versions": versions(),
        "date": time.strftime("%Y-%m-%d"),
    }
    report.print_header(setting)
    torch.manual_seed(0)
    records: list[report.Record] = []
    with mock.patch.dict(os.environ, WARPSMITH_STRICT="1"):
        for suite in dict.fromkeys(arguments.suites or ["ops"]):
            for race in _races(suite, arguments, device, peers):
                race = [{"suite": suite} | report.rounded(record) | setting for record in race]
                with out.open("a", encoding="utf-8") as file:
                    file.writelines(json.dumps(record) + "\n" for record in race)
                report.print_race(race, earlier)
                records += race
    if not records:
        raise UsageError(f"the sweep has none of {arguments.ops}; it has {', '.join(_SWEEP_OPS)}")
    print(f"\nRecords: {out}")
    plot(records, out.with_suffix(".png"))
    print(f"Plot: {out.with_suffix('.png')}")
