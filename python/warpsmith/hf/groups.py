"""Keeps the answers to one prompt together in TRL's online trainers."""

import inspect
from typing import Any, TypeVar

from warpsmith.hf import switches

_Trainer = TypeVar("_Trainer")
_PREPARE, _SHUFFLE, _SORT = "_prepare_inputs", "shuffle_sequence_dict", "permute_sequence_dict"


def _as_they_are(rows: Any, *_order: Any) -> Any:
    return rows


def keep_groups(trainer: _Trainer) -> _Trainer:
    """Makes a `GRPOTrainer` or `RLOOTrainer` put a prompt's answers, which share it, in one micro-batch.

    TRL would shuffle the answers of all prompts, and sort them by length. The prompts still come in random order.
    """
    methods = (inspect.unwrap(vars(cls)[_PREPARE]) for cls in type(trainer).__mro__ if _PREPARE in vars(cls))
    scopes = [method.__globals__ for method in methods if _SHUFFLE in method.__code__.co_names]
    if not scopes:
        expected = "one of TRL's that shuffles generated answers, such as GRPOTrainer"
        raise TypeError(f"keep_groups: trainer is a {type(trainer).__name__}, expected {expected}")
    changes = [(scope, name, _as_they_are) for scope in scopes for name in (_SHUFFLE, _SORT) if name in scope]
    vars(trainer)[_PREPARE] = switches.changed(changes)(getattr(trainer, _PREPARE))
    return trainer
