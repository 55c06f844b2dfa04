"""Trains two small models, or fine-tunes a pretrained one, and compares each precision's losses with bf16's."""

import argparse
import itertools
import json
import time
from collections import defaultdict
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
from loss_curves import smoothed
from matplotlib.figure import Figure

FINAL_STEPS = 100
WINDOW = 50
PRECISIONS = [name + head for name in ("fp8", "fp8_blockwise", "mxfp8") for head in ("", "+head")] + [
    "mxfp4",
    "nvfp4",
]
# For each model and precision, the runs by seed.
Results = dict[str, dict[str, dict[int, Any]]]


def train(arguments: argparse.Namespace) -> None:
    import precision_runs as runs

    import warpsmith as ws
    from warpsmith import backends

    device, paths = backends.default_device(), arguments.data or runs.library_sources()
    tasks = runs.finetuning(arguments.model) if arguments.model else runs.pretraining()
    text, held_out = runs.read_text(paths, next(iter(tasks.values())))
    print(f"{backends.describe_device(device)}; {len(text):,} tokens to train on, {len(held_out):,} held out")
    with arguments.results.open("x", buffering=1) as file:
        for seed, (model, task) in itertools.product(range(arguments.seeds), tasks.items()):
            start, steps = time.perf_counter(), arguments.steps or task.steps
            batches = runs.draw_batches(text, task, steps, seed, device)
            tests = runs.draw_batches(held_out, task, min(steps, 64), 0, device)
            group = {
                precision: runs.Run(task, precision, seed, batches) for precision in ("bf16", *arguments.precisions)
            }
            facts = {
                "device": backends.describe_device(device),
                "passes": round(batches.numel() / len(text), 3),
                "held_out_at_start": group["bf16"].held_out_loss(tests),
            }
            runs.train_together(list(group.values()))
            for precision, run in group.items():
                record = {
                    "model": model,
                    "precision": precision,
                    "seed": seed,
                    **facts,
                    "held_out": run.held_out_loss(tests),
                }
                ws.patch(run.model)
                record |= {
                    "held_out_in_bf16": run.held_out_loss(tests),
                    "losses": [round(loss, 3) for loss in run.losses.tolist()],
                }
                print(json.dumps(record), file=file)
            print(f"{model}, seed {seed}: {time.perf_counter() - start:.1f} s", flush=True)


def read_results(path: Path) -> Results:
    results: Results = defaultdict(lambda: defaultdict(dict))
    for record in map(json.loads, path.read_text().splitlines()):
        results[record["model"]][record["precision"]][record["seed"]] = record
    return results


def _with_gaps(runs: dict[str, dict[int, Any]], precision: str, measure: Any) -> tuple[np.ndarray, np.ndarray]:
    """A row for each seed, and its excess in percent over bf16 from the same weights and batches."""
    ours, plain = (
        np.array([measure(runs[name][seed]) for seed in runs[precision]]) for name in (precision, "bf16")
    )
    return ours, 100 * (ours / plain - 1)


def print_table(results: Results) -> None:
    print(
        f"| Model | Precision | Last {FINAL_STEPS} steps | Gap to bf16 | Held out | Gap | Run in bf16 | Gap |\n|"
        + " --- |" * 8
    )
    for model, runs in results.items():
        for precision in runs:
            cells = [model, precision]
            for measure in (
                lambda run: np.mean(run["losses"][-FINAL_STEPS:]),
                itemgetter("held_out"),
                itemgetter("held_out_in_bf16"),
            ):
                losses, gaps = _with_gaps(runs, precision, measure)
                gap = f"{gaps.mean():+.2f}% ({gaps.min():+.2f} to {gaps.max():+.2f})"
                cells += [f"{losses.mean():.4f} ± {np.ptp(losses) / 2:.4f}", "" if precision == "bf16" else gap]
            print(f"| {' | '.join(cells)} |")


def plot(results: Results, path: Path) -> None:
    figure = Figure(figsize=(5 * len(results), 6), layout="constrained")
    columns = figure.subplots(2, len(results), sharex=True, squeeze=False).T
    for (model, runs), (top, bottom) in zip(results.items(), columns, strict=True):
        for precision in runs:
            steps = len(next(iter(runs[precision].values()))["losses"])
            window = min(WINDOW, steps)
            curves = _with_gaps(runs, precision, lambda run, window=window: smoothed(run["losses"], window))
            for axes, seeds in zip((top, bottom), curves, strict=True):
                x = np.arange(window, steps + 1)
                (line,) = axes.plot(x, seeds.mean(0), linewidth=1, label=precision)
                axes.fill_between(x, seeds.min(0), seeds.max(0), color=line.get_color(), alpha=0.2, linewidth=0)
        top.set(title=f"{model}: mean and range of {len(runs['bf16'])} seeds", ylabel=f"loss, over {window} steps")
        bottom.set(xlabel="step", ylabel="gap to bf16, %")
        top.legend(frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="JSON Lines; if it exists, it is read and nothing is trained")
    parser.add_argument("--plot", type=Path)
    parser.add_argument("--model", help="a pretrained model's name or folder")
    parser.add_argument(
        "--precisions", nargs="+", default=PRECISIONS, help='one that ends in "+head" holds for the head too'
    )
    parser.add_argument("--steps", type=int, help="(default: 1000, or 500 with --model)")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument(
        "--data", type=Path, nargs="+", help="text files (default: the source of Python's standard library)"
    )
    arguments = parser.parse_args()

    if not arguments.results.exists():
        train(arguments)
    results = read_results(arguments.results)
    print_table(results)
    if arguments.plot:
        plot(results, arguments.plot)


if __name__ == "__main__":
    main()
