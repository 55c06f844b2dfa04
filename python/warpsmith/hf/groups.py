"""Keeps the answers to one prompt together in TRL's online trainers."""

import inspect
from types import MethodType
from typing import Any, TypeVar

from warpsmith.hf.rebinding import rebound

_Trainer = TypeVar("_Trainer")
_SHUFFLE, _SORT = "shuffle_sequence_dict", "permute_sequence_dict"


def _as_they_are(rows: Any, *_order: Any) -> Any:
    return rows


def keep_groups(trainer: _Trainer) -> _Trainer:
    """Makes a `GRPOTrainer` or `RLOOTrainer` put a prompt's answers, which share it, in one micro-batch.

    TRL would shuffle the answers of all prompts, and sort them by length. The prompts still come in random order.
    """
    prepare = getattr(type(trainer), "_prepare_inputs", None)
    if prepare is None or _SHUFFLE not in inspect.unwrap(prepare).__code__.co_names:
        expected = "one of TRL's that shuffles generated answers, such as GRPOTrainer"
        raise TypeError(f"keep_groups: trainer is a {type(trainer).__name__}, expected {expected}")
    in_order = rebound(prepare, {_SHUFFLE: _as_they_are, _SORT: _as_they_are})
    vars(trainer)["_prepare_inputs"] = MethodType(in_order, trainer)
    return trainer
