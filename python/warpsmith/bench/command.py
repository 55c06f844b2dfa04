"""Time warpsmith beside PyTorch, other kernel libraries and a plain copy, after checking the results."""

import argparse
import json
import os
import time
from pathlib import Path
from unittest import mock

import torch

from warpsmith import backends
from warpsmith.bench import report
from warpsmith.bench.job_list import JOBS
from warpsmith.bench.peers import PEERS, peer_versions, usable_peers
from warpsmith.bench.plot import plot
from warpsmith.bench.quant import CASTS
from warpsmith.bench.suites import SUITES, SWEEP_OPS, Selection
from warpsmith.bench.timing import Setting
from warpsmith.bench.trial import ROUNDING
from warpsmith.bench.wide import ROWS
from warpsmith.bench.workloads import WORKLOADS
from warpsmith.info import versions
from warpsmith.presets import PRESETS
from warpsmith.usage import UsageError, add_device_argument, at_least, use_device

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    suites = "; ".join(f"{name}: {suite.text}" for name, suite in SUITES.items())
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"{suites} (default: ops)")
    parser.add_argument(
        "--ops", nargs="+", choices=WORKLOADS, metavar="OP", help=f"only these of: {', '.join(WORKLOADS)}"
    )
    parser.add_argument(
        "--casts", nargs="+", choices=CASTS, metavar="CAST", help=f"for quant, only these of: {', '.join(CASTS)}"
    )
    parser.add_argument(
        "--models",
        nargs="+",
        choices=PRESETS,
        help="for step (default: llama-1b and qwen3-moe-4l, or the tiny ones with the small shapes)",
    )
    parser.add_argument("--jobs", nargs="+", choices=JOBS, help="for jobs, only these")
    parser.add_argument("--rows", nargs="+", choices=ROWS, help="for wide, only these")
    parser.add_argument(
        "--precisions",
        nargs="+",
        choices=ROUNDING,
        default=[],
        help="for scaled and fp4, only these; for moe, step and jobs, these recipes too",
    )
    parser.add_argument(
        "--peers",
        nargs="*",
        choices=PEERS,
        help="each suite takes those that do its work (default: all of them, but none for sweep and tokens)",
    )
    parser.add_argument(
        "--unsloth",
        type=Path,
        metavar="FOLDER",
        help="for jobs, race Unsloth too, from where `pip install --target` put it",
    )
    parser.add_argument("--dtype", choices=_DTYPES, default="bf16", help="(default: bf16)")
    parser.add_argument(
        "--repeats",
        type=at_least(2),
        help="(default: 30, but 20 for scaled and fp4, 7 for step, 3 for jobs and wide)",
    )
    parser.add_argument("--small", action="store_true", help="use the small shapes of the CPU on a GPU too")
    add_device_argument(parser)
    parser.add_argument(
        "--out", type=Path, help="a JSON Lines file; the plot goes beside it (default: under runs/)"
    )
    parser.add_argument("--compare", type=Path, metavar="FILE", help="an earlier --out file")


def run(arguments: argparse.Namespace) -> None:
    for name in arguments.suites:
        if name not in SUITES:
            raise UsageError(f"the suite is {name!r}, expected one of: {', '.join(SUITES)}")
    suites = {name: SUITES[name] for name in arguments.suites or ["ops"]}
    device, dtype = use_device(arguments.device), _DTYPES[arguments.dtype]
    selection = Selection(
        arguments.small or device.type == "cpu",
        arguments.ops or list(WORKLOADS),
        arguments.models,
        arguments.casts or list(CASTS),
        list(dict.fromkeys(arguments.precisions)),
        arguments.jobs,
        arguments.rows,
    )
    wanted = {name: suite.chosen_peers(arguments.peers) for name, suite in suites.items()}
    usable = usable_peers((peer for peers in wanted.values() for peer in peers), dtype, device, selection.small)
    if (unsloth := arguments.unsloth and arguments.unsloth.resolve()) and not (unsloth / "unsloth").is_dir():
        raise UsageError(f"--unsloth is {arguments.unsloth}, expected a folder that has the package unsloth")
    earlier = report.read_records(arguments.compare) if arguments.compare else {}
    out = arguments.out or Path("runs") / time.strftime("bench-%Y%m%d-%H%M%S.jsonl")
    if out.exists() or out.suffix == ".png":
        raise UsageError(f"--out is {out}, expected a new JSON Lines file")
    out.parent.mkdir(parents=True, exist_ok=True)

    context = {
        "dtype": arguments.dtype,
        "device": backends.describe_device(device),
        "versions": versions() | peer_versions(usable),
        "date": time.strftime("%Y-%m-%d"),
    }
    report.print_header(context)
    torch.manual_seed(0)
    records: list[report.Record] = []
    with mock.patch.dict(os.environ, WARPSMITH_STRICT="1"):
        for name, suite in suites.items():
            peers = [peer for peer in wanted[name] if peer in usable]
            races = []
            setting = Setting(dtype, device, peers, arguments.repeats or suite.repeats, unsloth)
            for race in suite.races(selection, setting):
                race = [{"suite": name} | report.rounded(record) | context for record in race]
                with out.open("a", encoding="utf-8") as file:
                    file.writelines(json.dumps(record) + "\n" for record in race)
                report.print_race(race, earlier)
                races.append(race)
                records += race
            if suite.has_means:
                report.print_means(races)
    if not records:
        raise UsageError(f"the sweep has none of {arguments.ops}; it has {', '.join(SWEEP_OPS)}")
    print(f"\nRecords: {out}")
    plot(records, out.with_suffix(".png"))
    print(f"Plot: {out.with_suffix('.png')}")
