"""Checkpoints: plain Hugging Face folders with two more files, or a job's shards. docs/training.md has both."""

import json
import os
import pickle
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from warpsmith.train.settings import Settings
from warpsmith.usage import UsageError

FORMAT_VERSION = 1
SHARDED_FORMAT_VERSION = 2
_STATE = "training_state.json"
_OPTIMIZER = "optimizer.pt"
_NAME = re.compile(r"checkpoint-(\d+)")
UNFINISHED = ".unfinished-checkpoint"


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def damaged(folder: Path, cause: object) -> UsageError:
    return UsageError(f"{folder} is damaged ({cause}); resume from an earlier checkpoint")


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
    data_ranks: int = 1  # How many took a batch of the settings' size at once.
    is_sharded: bool = False

    @staticmethod
    def open(path: Path, flag: str = "--resume ") -> "Checkpoint":
        """`path` is a checkpoint, or a run's folder for its latest."""
        folder = [path, *list_checkpoints(path)][-1]
        if not (folder / _STATE).is_file():
            raise UsageError(f"{flag}{path} has no {_STATE}, expected a checkpoint or the folder of a run")
        try:
            state = json.loads((folder / _STATE).read_text(encoding="utf-8"))
            if state["format_version"] not in (FORMAT_VERSION, SHARDED_FORMAT_VERSION):
                raise UsageError(
                    f"{folder} has format version {state['format_version']}, and this release reads"
                    f" {FORMAT_VERSION} and {SHARDED_FORMAT_VERSION}; upgrade warpsmith"
                )
            for name, size in state["file_sizes"].items():
                if not (folder / name).exists():
                    raise ValueError(f"{name} is missing")
                if (found := (folder / name).stat().st_size) != size:
                    raise ValueError(f"{name} has {found} bytes, expected {size}")
            is_sharded = state["format_version"] == SHARDED_FORMAT_VERSION
            if (data_ranks := int(state["data_ranks"]) if is_sharded else 1) < 1:
                raise ValueError(f"data_ranks is {data_ranks}")
            step, settings = int(state["step"]), Settings(**state["settings"])
            return Checkpoint(folder, step, settings, state["data_fingerprint"], data_ranks, is_sharded)
        except (ValueError, KeyError, TypeError, AttributeError, OSError) as error:
            raise damaged(folder, error) from None

    @contextmanager
    def optimizer_file(self, mmap: bool = False) -> Iterator[dict[str, Any]]:
        """That of a checkpoint which is not sharded."""
        try:
            yield torch.load(self.folder / _OPTIMIZER, map_location="cpu", weights_only=True, mmap=mmap)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, ValueError, KeyError, EOFError, pickle.UnpicklingError) as error:
            raise UsageError(f"{self.folder / _OPTIMIZER} is damaged: {error}") from None

    def restore(self, optimizer: torch.optim.Optimizer, device: torch.device) -> None:
        """Restores the optimizer and the random generators. The model loads with `from_pretrained`."""
        with self.optimizer_file() as saved:
            optimizer.load_state_dict(saved["optimizer"])
        torch.set_rng_state(saved["cpu_random_state"])
        if device.type == "cuda" and saved["gpu_random_state"] is not None:
            torch.cuda.set_rng_state(saved["gpu_random_state"], device)


def checkpoint_folder(run: Path, step: int) -> Path:
    return run / f"checkpoint-{step:06d}"


@contextmanager
def writing(folder: Path, comfort: str = "earlier checkpoints are whole") -> Iterator[None]:
    from safetensors import SafetensorError

    try:
        yield
    except (OSError, RuntimeError, SafetensorError) as error:
        raise UsageError(f"could not write {folder}; {comfort}: {error}") from None


def publish(checkpoint: Checkpoint) -> None:
    """Gives the unfinished folder its state and its name. Older checkpoints go only once it is on the disk."""
    run = checkpoint.folder.parent
    unfinished = run / UNFINISHED
    tensor_files = [path for path in unfinished.rglob("*") if path.suffix in (".pt", ".safetensors")]
    state = {
        "format_version": SHARDED_FORMAT_VERSION if checkpoint.is_sharded else FORMAT_VERSION,
        "step": checkpoint.step,
        "settings": asdict(checkpoint.settings),
        **({"data_ranks": checkpoint.data_ranks} if checkpoint.is_sharded else {}),
        "data_fingerprint": checkpoint.data_fingerprint,
        "file_sizes": {str(path.relative_to(unfinished)): path.stat().st_size for path in tensor_files},
    }
    (unfinished / _STATE).write_text(json.dumps(state, indent=2) + "\n", encoding="utf-8")
    for path in (*unfinished.rglob("*"), unfinished):
        sync(path)
    unfinished.rename(checkpoint.folder)
    sync(run)
    for old in list_checkpoints(run)[: -checkpoint.settings.keep]:
        shutil.rmtree(old.rename(unfinished))  # Renamed first, so that half a checkpoint never has its name.


def save_checkpoint(
    run: Path, step: int, settings: Settings, data_fingerprint: str, model: Any, tokenizer: Any, optimizer: Any
) -> Path:
    """The checkpoint appears whole or not at all."""
    folder, unfinished = checkpoint_folder(run, step), run / UNFINISHED
    shutil.rmtree(unfinished, ignore_errors=True)
    try:
        with writing(folder):
            model.save_pretrained(unfinished)
            tokenizer.save_pretrained(unfinished)
            on_gpu = model.device.type == "cuda"
            tensors = {
                "optimizer": optimizer.state_dict(),
                "cpu_random_state": torch.get_rng_state(),
                "gpu_random_state": torch.cuda.get_rng_state(model.device) if on_gpu else None,
            }
            torch.save(tensors, unfinished / _OPTIMIZER)
            publish(Checkpoint(folder, step, settings, data_fingerprint))
    finally:
        shutil.rmtree(unfinished, ignore_errors=True)
    return folder
