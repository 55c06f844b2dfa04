"""Activation checkpointing, for releases of transformers that do it within a layer class's `forward`.

A patched layer does not call that forward, so it must checkpoint itself. transformers 5.17 checkpoints the whole
call instead, with the hooks and whichever forward the layer has.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from warpsmith.hf.guards import CACHES

Forward = Callable[..., Any]
#: The attribute in which transformers gives a layer `torch.utils.checkpoint.checkpoint`, with the user's options.
FUNCTION = "_gradient_checkpointing_func"


def is_wrapper(forward: Any) -> bool:
    """Whether it is what transformers puts round the forward of each layer class, be that an inherited one."""
    home = getattr(forward, "__globals__", {}).get("__name__")
    return home == "transformers.modeling_layers" and hasattr(forward, "__wrapped__")


@contextmanager
def unchecked(layer: Any, forward: Forward) -> Iterator[None]:
    """For a while a call of the layer runs its hooks round this forward, with no checkpoint."""
    attributes = vars(layer)
    before = {name: attributes[name] for name in ("forward", "gradient_checkpointing") if name in attributes}
    attributes.update(forward=forward, gradient_checkpointing=False)
    try:
        yield
    finally:
        del attributes["forward"], attributes["gradient_checkpointing"]
        attributes.update(before)


def _is_due(layer: Any, site: Any) -> bool:
    return bool(site.checkpoints and layer.gradient_checkpointing and layer.training and torch.is_grad_enabled())


def checkpointed(forward: Forward) -> Forward:
    """For a layer's patched forward, which then falls back by `stock_forward`."""

    @functools.wraps(forward)
    def layer(self: Any, site: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not _is_due(self, site):
            return forward(self, site, *args, **kwargs)
        if kwargs.get("use_cache"):
            kwargs["use_cache"] = False
        if not self._can_checkpoint_with_cache:  # The second run would add to it again.
            kwargs = {name: None if name in CACHES else value for name, value in kwargs.items()}
        return getattr(self, FUNCTION)(functools.partial(forward, self, site, **kwargs), *args)

    return layer


def stock_forward(layer: Any, site: Any) -> Forward:
    """That of the layer's class, less a checkpoint that `checkpointed` has made already."""
    forward: Any = type(layer).forward
    return forward.__wrapped__ if _is_due(layer, site) else forward  # type: ignore[no-any-return]
