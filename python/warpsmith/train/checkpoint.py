"""Checkpoints: plain Hugging Face folders with two more files. docs/training.md has the format."""

import json
import os
import pickle
import re
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from warpsmith.train.settings import Settings
from warpsmith.usage import UsageError

FORMAT_VERSION = 1
_STATE = "training_state.json"
_OPTIMIZER = "optimizer.pt"
_NAME = re.compile(r"checkpoint-(\d+)")
_UNFINISHED = ".unfinished-checkpoint"


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def list_checkpoints(run: Path) -> list[Path]:
    """Oldest first."""
    steps = {int(match[1]): path for path in run.glob("checkpoint-*") if (match := _NAME.fullmatch(path.name))}
    return [steps[step] for step in sorted(steps)]


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    step: int
    settings: Settings
    data_fingerprint: str

    @staticmethod
    def open(path: Path) -> "Checkpoint":
        """`path` is a checkpoint, or a run's folder for its latest."""
        folder = [path, *list_checkpoints(path)][-1]
        if not (folder / _STATE).is_file():
            raise UsageError(f"--resume {path} has no {_STATE}, expected a checkpoint or the folder of a run")
        try:
            state = json.loads((folder / _STATE).read_text(encoding="utf-8"))
            if state["format_version"] != FORMAT_VERSION:
                raise UsageError(
                    f"{folder} has format version {state['format_version']}, and this release reads"
                    f" {FORMAT_VERSION}; upgrade warpsmith"
                )
            for name, size in state["file_sizes"].items():
                if (found := (folder / name).stat().st_size) != size:
                    raise ValueError(f"{name} has {found} bytes, expected {size}")
            return Checkpoint(folder, int(state["step"]), Settings(**state["settings"]), state["data_fingerprint"])
        except (ValueError, KeyError, TypeError, AttributeError, OSError) as error:
            raise UsageError(f"{folder} is damaged ({error}); resume from an earlier checkpoint") from None

    def restore(self, optimizer: torch.optim.Optimizer, device: torch.device) -> None:
        """Restores the optimizer and the random generators. The model loads with `from_pretrained`."""
        try:
            saved = torch.load(self.folder / _OPTIMIZER, map_location="cpu", weights_only=True)
            optimizer.load_state_dict(saved["optimizer"])
        except (RuntimeError, ValueError, KeyError, EOFError, pickle.UnpicklingError) as error:
            raise UsageError(f"{self.folder / _OPTIMIZER} is damaged: {error}") from None
        torch.set_rng_state(saved["cpu_random_state"])
        if device.type == "cuda" and saved["gpu_random_state"] is not None:
            torch.cuda.set_rng_state(saved["gpu_random_state"], device)


def save_checkpoint(
    run: Path, step: int, settings: Settings, data_fingerprint: str, model: Any, tokenizer: Any, optimizer: Any
) -> Path:
    """The checkpoint appears whole or not at all, and older ones go only once it is on the disk."""
    from safetensors import SafetensorError

    folder, unfinished = run / f"checkpoint-{step:06d}", run / _UNFINISHED
    shutil.rmtree(unfinished, ignore_errors=True)
    try:
        model.save_pretrained(unfinished)
        tokenizer.save_pretrained(unfinished)
        tensors = {
            "optimizer": optimizer.state_dict(),
            "cpu_random_state": torch.get_rng_state(),
            "gpu_random_state": torch.cuda.get_rng_state(model.device) if model.device.type == "cuda" else None,
        }
        torch.save(tensors, unfinished / _OPTIMIZER)
        state = {
            "format_version": FORMAT_VERSION,
            "step": step,
            "settings": asdict(settings),
            "data_fingerprint": data_fingerprint,
            "file_sizes": {
                p.name: p.stat().st_size for p in unfinished.iterdir() if p.suffix in (".pt", ".safetensors")
            },
        }
        (unfinished / _STATE).write_text(json.dumps(state, indent=2) + "\n", encoding="utf-8")
        for path in (*unfinished.rglob("*"), unfinished):
            _sync(path)
        unfinished.rename(folder)
        _sync(run)
        for old in list_checkpoints(run)[: -settings.keep]:
            shutil.rmtree(old.rename(unfinished))  # Renamed first, so that half a checkpoint never has its name.
    except (OSError, RuntimeError, SafetensorError) as error:
        raise UsageError(f"could not write {folder}; earlier checkpoints are whole: {error}") from None
    finally:
        shutil.rmtree(unfinished, ignore_errors=True)
    return folder
