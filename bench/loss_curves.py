"""Compares the loss curves of `warpsmith train` runs with the first one's, and plots them all."""

import argparse
import json
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

WINDOW = 20  # Steps. Averaging over them removes the noise of which batch came when.


def read_losses(run: Path) -> np.ndarray:
    return np.array([json.loads(line)["loss"] for line in (run / "metrics.jsonl").read_text().splitlines()])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, help="run folders of the same length; the reference first")
    parser.add_argument("--plot", type=Path, required=True)
    arguments = parser.parse_args()

    reference = read_losses(arguments.runs[0])
    figure = Figure(figsize=(8, 3.5), layout="constrained")
    axes = figure.subplots()
    for run in arguments.runs:
        losses = read_losses(run)
        smoothed = np.convolve(losses - reference, np.ones(WINDOW) / WINDOW, mode="valid")
        print(
            f"{run.name}: loss {losses[0]:.3f} to {losses[-WINDOW:].mean():.3f}; mean gap to the first run"
            f" {np.abs(losses - reference).mean():.4f}, or {np.abs(smoothed).mean():.4f} in {WINDOW}-step means"
        )
        axes.plot(np.arange(1, len(losses) + 1), losses, linewidth=0.9, label=run.name)
    axes.set(xlabel="step", ylabel="loss", yscale="log")
    axes.legend(frameon=False)
    figure.savefig(arguments.plot, dpi=110)


if __name__ == "__main__":
    main()
