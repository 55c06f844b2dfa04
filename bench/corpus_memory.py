"""Measures the peak memory and the time of `warpsmith train`'s first and second start, as its data grows."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from warpsmith.presets import PRESETS, Preset
from warpsmith.train.data.examples import builtin_documents

_VOCABULARY = 1 << 16


def write_data(path: Path, megabytes: float, as_text: bool, as_array: bool) -> None:
    """Records of 100 to 900 tokens or words, drawn at random. The first 1,000 repeat."""
    random, words = np.random.default_rng(0), " ".join(builtin_documents()).split()
    lines = []
    for length in random.integers(100, 900, 1000):
        if as_text:
            record = {"text": " ".join(words[index] for index in random.integers(len(words), size=length))}
        else:
            record = {"input_ids": random.integers(_VOCABULARY, size=length).tolist()}
        lines.append(json.dumps(record).encode())
    opening, between, closing = (b"[", b", ", b"]") if as_array else (b"", b"\n", b"\n")
    with path.open("wb") as file:
        count = 0
        while not count or file.tell() < megabytes * 1e6:
            file.write((between if count else opening) + lines[count % len(lines)])
            count += 1
        file.write(closing)


def start(folder: Path, flags: list[str]) -> str:
    """One step, in a process of its own."""
    command = [
        sys.executable,
        "-m",
        "warpsmith",
        "train",
        "--steps",
        "1",
        "--save-every",
        "0",
        "--no-charts",
        *flags,
    ]
    environment, began = os.environ | {"WARPSMITH_CACHE": str(folder / "cache")}, time.perf_counter()
    with subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{' '.join(command)} failed")
    seconds, cpu_seconds = time.perf_counter() - began, usage.ru_utime + usage.ru_stime
    return f"{usage.ru_maxrss / 1024:.0f} MiB, {seconds:.1f} s ({cpu_seconds:.1f} s of CPU)"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("megabytes", nargs="+", type=float, help="0 is one line")
    parser.add_argument("--tokenizer", help="write text for this tokenizer, in place of input_ids")
    parser.add_argument("--array", action="store_true", help="write a JSON array on one line, not JSON Lines")
    arguments = parser.parse_args()

    model = Preset("llama", PRESETS["tiny"].config | {"vocab_size": _VOCABULARY}, 1, 128, 0)
    flags = ["--model", "model", "--data", "data.jsonl", "--batch-size", "1", "--seq-len", "128", "--device", "cpu"]
    flags += ["--tokenizer", arguments.tokenizer or "bytes"]
    for megabytes in arguments.megabytes:
        with tempfile.TemporaryDirectory() as name:
            model.build(torch.device("cpu"), torch.float32).save_pretrained(Path(name, "model"))
            write_data(Path(name, "data.jsonl"), megabytes, bool(arguments.tokenizer), arguments.array)
            print(
                f"{megabytes:g} MB: first {start(Path(name), flags)}; second {start(Path(name), flags)}", flush=True
            )


if __name__ == "__main__":
    main()
