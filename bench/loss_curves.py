"""Compares the loss curves of `warpsmith train` runs with the first one's, and plots them all."""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

WINDOW = 20  # Steps. Averaging over them removes the noise of which batch came when.
# The logged values that are compared, where every run has them, and the scale that each is drawn on.
SCALES = {"loss": "log", "balance_loss": "linear"}


def read_steps(run: Path) -> list[dict[str, float]]:
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def smoothed(curve: np.ndarray, window: int = WINDOW) -> np.ndarray:
    return np.convolve(curve, np.ones(window) / window, mode="valid")


def compare(axes: Any, label: str, curves: list[tuple[str, np.ndarray]]) -> None:
    _, reference = curves[0]
    for name, curve in curves:
        gaps = curve[: len(reference)] - reference[: len(curve)]
        print(
            f"{name}: {label} {curve[0]:.3f} to {curve[-WINDOW:].mean():.3f}; mean gap to the first run"
            f" {np.abs(gaps).mean():.4f}, or {np.abs(smoothed(gaps)).mean():.4f} in {WINDOW}-step means"
        )
        axes.plot(np.arange(1, len(curve) + 1), curve, linewidth=0.9, label=name)
    axes.set(xlabel="step", ylabel=label)
    axes.legend(frameon=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, help="run folders; the reference first")
    parser.add_argument("--plot", type=Path, required=True)
    arguments = parser.parse_args()

    runs = [(run.name, read_steps(run)) for run in arguments.runs]
    fields = [field for field in SCALES if all(field in steps[0] for _, steps in runs)]
    figure = Figure(figsize=(8, 3.5), layout="constrained")
    for field, axes in zip(fields, figure.subplots(1, len(fields), squeeze=False)[0], strict=True):
        curves = [(name, np.array([step[field] for step in steps])) for name, steps in runs]
        compare(axes, field.replace("_", " "), curves)
        axes.set_yscale(SCALES[field])
    figure.savefig(arguments.plot, dpi=110)


if __name__ == "__main__":
    main()
