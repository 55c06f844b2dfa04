"""Draws benchmark records, a panel for each suite."""

from pathlib import Path
from typing import Any

from warpsmith.bench.report import Record

_COLOURS = {
    "warpsmith": "#0072b2",
    "warpsmith scatter": "#56b4e9",
    "warpsmith accumulator": "#56b4e9",
    "warpsmith sparse": "#56b4e9",
    "warpsmith floats": "#56b4e9",
    "warpsmith row scales": "#332288",
    "warpsmith fp8": "#332288",
    "warpsmith mxfp8": "#44aa99",
    "warpsmith mxfp4": "#999933",
    "warpsmith nvfp4": "#aa4499",
    "eager": "#999999",
    "compile": "#e69f00",
    "liger": "#009e73",
    "quack": "#cc6677",
    "deepgemm": "#d55e00",
    "sonicmoe": "#cc79a7",
    "tilekernels": "#882255",
    "copy": "#222222",
}
# The suites that are drawn as lines, with what the second size of their shapes is.
_ROWS = "rows of an active expert (the slowest shape at each)"
_VARIED = {"sweep": "row width", "few": _ROWS, "fp4": _ROWS}
_MOST_LEVEL_LABELS = 8


def _label(record: Record) -> str:
    return f"{record['op']}\n{'x'.join(map(str, record['shape']))}"


def _draw_races(axes: Any, records: list[Record]) -> None:
    ours = {_label(record): record["median_ms"] for record in records if record["contender"] == "warpsmith"}
    names = [name for name in _COLOURS if any(record["contender"] == name for record in records)]
    width, rotation = 0.8 / len(names), 0 if len(ours) <= _MOST_LEVEL_LABELS else 90
    for place, name in enumerate(names):
        own = [record for record in records if record["contender"] == name]
        positions = [list(ours).index(_label(record)) - 0.4 + (place + 0.5) * width for record in own]
        speeds = [ours[_label(record)] / record["median_ms"] for record in own]
        bars = axes.bar(positions, speeds, width, label=name, color=_COLOURS[name])
        axes.bar_label(bars, fmt="%.2f", fontsize=7, rotation=rotation)
    axes.set_xticks(range(len(ours)), list(ours), fontsize=7, rotation=rotation)
    axes.set_ylabel("speed relative to warpsmith")
    axes.margins(y=0.2 if rotation else 0.1)


def _draw_shares(axes: Any, records: list[Record], varied: str) -> None:
    lines: dict[str, list[Record]] = {}
    for record in records:
        if record["contender"] != "copy":
            lines.setdefault(f"{record['op']}, {record['contender']}", []).append(record)
    for label, line in lines.items():
        sizes = sorted({r["shape"][1] for r in line})
        shares = [100 * min(r["copy_share"] for r in line if r["shape"][1] == size) for size in sizes]
        axes.plot(sizes, shares, "o-" if label.endswith("warpsmith") else ".:", markersize=3, label=label)
    axes.set_xscale("log", base=2)
    axes.set(xlabel=varied, ylabel="% of copy speed", ylim=(0, None))
    axes.grid(alpha=0.3)


def plot(records: list[Record], path: Path) -> None:
    from matplotlib.figure import Figure

    suites = list(dict.fromkeys(record["suite"] for record in records))
    figure = Figure(figsize=(11, 0.4 + 3.2 * len(suites)), layout="constrained")
    figure.suptitle(f"{records[0]['device']}, {records[0]['dtype']}")
    for suite, (axes,) in zip(suites, figure.subplots(len(suites), squeeze=False), strict=True):
        own = [record for record in records if record["suite"] == suite]
        if suite in _VARIED:
            _draw_shares(axes, own, _VARIED[suite])
        else:
            _draw_races(axes, own)
        axes.set_title(suite, loc="left", fontsize=10)
        axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), fontsize=8, frameon=False)
    figure.savefig(path, dpi=110)
