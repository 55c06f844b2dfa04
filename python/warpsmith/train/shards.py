"""The tensors of a job's checkpoint: torch.distributed.checkpoint's shards, in safetensors files with no pickle."""

import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.hf_storage import HuggingFaceStorageReader, HuggingFaceStorageWriter
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save
from transformers import AutoConfig, GenerationConfig

from warpsmith.optim import empty_state
from warpsmith.presets import register_own_models
from warpsmith.train.checkpoint import UNFINISHED, Checkpoint, damaged, publish, writing
from warpsmith.train.models import empty_model, named_weights
from warpsmith.train.ranks import Ranks

_SHARDS = "shards"
_WEIGHT = "weight/"
_FILE_BYTES = 1 << 30  # Roughly. A file is put together in the host's memory.


def _first_failure(error: CheckpointException) -> tuple[int, Exception]:
    """The error's own text is a traceback for each rank."""
    rank, (cause, _) = min(error.failures.items())
    if not isinstance(cause, Exception):  # Such as a second Ctrl-C.
        raise cause from None
    return rank, cause


def _weights(model: Any) -> dict[str, Tensor]:
    return {_WEIGHT + name: weight.detach() for name, weight in named_weights(model).items()}


def _moments(model: Any, optimizer: Any) -> dict[str, Tensor]:
    states = {name: optimizer.state.get(parameter, {}) for name, parameter in model.named_parameters()}
    return {f"{kind}/{name}": tensor for name, state in states.items() for kind, tensor in state.items()}


def _list_tensors(folder: Path) -> dict[str, Any]:
    """Raises OSError unless the shards fill each tensor exactly, which their reader does not check."""
    tensors: dict[str, Any] = HuggingFaceStorageReader(str(folder / _SHARDS)).read_metadata().state_dict_metadata
    for key, tensor in tensors.items():
        if (found := sum(chunk.sizes.numel() for chunk in tensor.chunks)) != tensor.size.numel():
            raise OSError(f"the shards have {found} elements of {key}, expected {tensor.size.numel()}")
    return tensors


class Shards:
    """Reads what this process needs of a sharded checkpoint, whatever mesh wrote it. It asks no other rank."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        with self._reading():
            self._tensors = _list_tensors(folder)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except CheckpointException as error:
            raise damaged(self._folder, _first_failure(error)[1]) from None
        except (OSError, ValueError, KeyError, SafetensorError) as error:
            raise damaged(self._folder, error) from None

    def _fill(self, tensors: dict[str, Tensor]) -> None:
        with self._reading(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            reader = HuggingFaceStorageReader(str(self._folder / _SHARDS))
            load(tensors, storage_reader=reader, no_dist=True)

    def empty_model(self, device: torch.device) -> Any:
        register_own_models()
        with self._reading():
            configs = AutoConfig.from_pretrained(self._folder), GenerationConfig.from_pretrained(self._folder)
        dtypes = {
            key.removeprefix(_WEIGHT): tensor.properties.dtype
            for key, tensor in self._tensors.items()
            if key.startswith(_WEIGHT)
        }
        return empty_model(*configs, dtypes, device)

    def restore_weights(self, model: Any) -> None:
        self._fill(_weights(model))

    def whole_model(self, device: torch.device) -> Any:
        model = self.empty_model(device).to(device)
        self.restore_weights(model)
        return model

    def restore_optimizer(self, model: Any, optimizer: Any) -> None:
        for name, parameter in model.named_parameters():
            if f"step/{name}" in self._tensors:  # One that never had a gradient has no state.
                optimizer.state[parameter] = empty_state(parameter)
        self._fill(_moments(model, optimizer))


def _number_files(tensors: dict[str, Tensor], ranks: int) -> dict[str, int]:
    numbers, total = {}, 0
    for key, tensor in tensors.items():
        numbers[key] = 1 + total // (ranks * _FILE_BYTES)
        total += tensor.numel() * tensor.element_size()
    return numbers


def save_shards(job: Ranks, checkpoint: Checkpoint, model: Any, tokenizer: Any, optimizer: Any) -> None:
    """Every rank calls this. The checkpoint appears once all have written, or not at all."""
    folder, unfinished = checkpoint.folder, checkpoint.folder.parent / UNFINISHED
    tensors = _weights(model) | _moments(model, optimizer)
    try:
        with job.together(), writing(folder):
            if job.leads:
                shutil.rmtree(unfinished, ignore_errors=True)
                (unfinished / _SHARDS).mkdir(parents=True)
                for part in (model.config, model.generation_config, tokenizer):
                    part.save_pretrained(unfinished)
        numbers = _number_files(tensors, job.size)
        writer = HuggingFaceStorageWriter(str(unfinished / _SHARDS), numbers, save_distributed=True)
        try:
            save(tensors, storage_writer=writer, process_group=job.messages)
        except CheckpointException as error:  # Every rank gets it.
            with job.together(), writing(folder):
                raise OSError("on rank {}, {}".format(*_first_failure(error))) from None
        with job.together(), writing(folder):
            if job.leads:
                shapes = {key: tensor.size for key, tensor in _list_tensors(unfinished).items()}
                if any(shapes.get(key) != tensor.shape for key, tensor in tensors.items()):
                    raise OSError("rank 0 does not see every shard; give an --out that all ranks share")
                publish(checkpoint)
    finally:
        if job.leads:
            shutil.rmtree(unfinished, ignore_errors=True)
