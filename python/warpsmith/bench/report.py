"""Prints, reads and compares benchmark records."""

import json
import statistics
from pathlib import Path
from typing import Any

from warpsmith.usage import UsageError

Record = dict[str, Any]
Key = tuple[str, ...]

_HEADER = f"{'op':<28}{'shape':<22}{'contender':<29}{'median ms':>10}  {'p10 to p90':<22}notes"


def is_ours(contender: str) -> bool:
    return contender.startswith("warpsmith")


def key_of(record: Record) -> Key:
    return tuple(str(record[name]) for name in ("suite", "op", "shape", "dtype", "contender"))


def rounded(record: Record) -> Record:
    return {name: float(f"{value:.5g}") if isinstance(value, float) else value for name, value in record.items()}


def read_records(path: Path) -> dict[Key, Record]:
    records = {}
    for number, line in enumerate(path.read_text(encoding="utf-8-sig", errors="replace").split("\n"), start=1):
        try:
            if line.strip():
                record = json.loads(line)
                if not (record["median_ms"] > 0 and record["p10_ms"] <= record["p90_ms"] and record["device"]):
                    raise ValueError("its times are not valid")
                records[key_of(record)] = record
        except (ValueError, KeyError, TypeError) as error:
            raise UsageError(f"{path}, line {number}: not a record of `warpsmith bench` ({error!r})") from None
    return records


def _change(record: Record, earlier: Record) -> str:
    overlaps = record["p10_ms"] <= earlier["p90_ms"] and earlier["p10_ms"] <= record["p90_ms"]
    text = f"{record['median_ms'] / earlier['median_ms'] - 1:+.1%} time against the earlier file"
    if earlier["device"] != record["device"]:
        return f"{text} (which ran on {earlier['device']})"
    return f"{text} (within the spread)" if overlaps else text


def _notes(record: Record, ours: Record, earlier: Record | None) -> list[str]:
    notes = []
    if record["contender"] == "copy":
        notes.append(f"{record['gb_per_s']:,.0f} GB/s")
    elif "copy_share" in record:
        notes.append(f"{record['copy_share']:.0%} of copy")
    if record["contender"] not in ("warpsmith", "copy"):
        notes.append(f"{record['median_ms'] / ours['median_ms']:.2f}x our time")
    formats = {
        "tflop_per_s": "{:.4g} TFLOP/s",
        "growth_per_token": "{:.2f}x the usual time a token",
        "extra_gib": "{:.2f} GiB extra",
        "peak_gib": "{:.1f} GiB peak",
        "graphs_gib": "{:.1f} more in graphs",
        "first_pass_s": "first pass {:.1f} s",
        "new_shapes": "{:.2f}x on new shapes",
        "loss": "loss {:.4f}",
        "gradient_error": "gradients {:.1%} off",
    }
    notes += [text.format(record[name]) for name, text in formats.items() if name in record]
    if record.get("correct") is False:
        notes.append("OUTSIDE THE TOLERANCE")
    if earlier:
        notes.append(_change(record, earlier))
    return notes


def print_header(setting: Record) -> None:
    versions = ", ".join(f"{name} {version}" for name, version in setting["versions"].items())
    print(f"{setting['device']}; {setting['dtype']}; {versions}\n\n{_HEADER}", flush=True)


def print_race(records: list[Record], earlier: dict[Key, Record]) -> None:
    """`records` are one race's, ours first."""
    for record in records:
        name = record["contender"] + (f" ({record['backend']})" if record.get("backend") else "")
        spread = f"{record['p10_ms']:.4g} to {record['p90_ms']:.4g}"
        notes = ", ".join(_notes(record, records[0], earlier.get(key_of(record))))
        shape = "x".join(map(str, record["shape"]))
        print(
            f"{record['op']:<28}{shape:<22}{name:<29}{record['median_ms']:>10.4g}  {spread:<21} {notes}", flush=True
        )


def print_means(races: list[list[Record]]) -> None:
    """Prints each peer's time over ours, for each op, as a geometric mean over the shapes."""
    ratios: dict[str, list[float]] = {}
    for ours, *peers in races:
        for peer in peers:
            label = f"{peer['op']:<28}{peer['contender']:<22}"
            ratios.setdefault(label, []).append(peer["median_ms"] / ours["median_ms"])
    if ratios:
        print("\nGeometric means over the shapes:")
        for label, values in ratios.items():
            print(f"{label}{statistics.geometric_mean(values):.3f}x our time")
        print(flush=True)
