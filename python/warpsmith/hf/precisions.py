"""Which of a model's modules `patch` puts in a recipe."""

import warnings
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from torch import nn

from warpsmith._core.tensors import KERNEL_DTYPES
from warpsmith.hf import stored
from warpsmith.hf.experts import glu_of
from warpsmith.hf.guards import Obstacle
from warpsmith.hf.parts import Part
from warpsmith.hf.sites import inherited_part, recognise
from warpsmith.layers.recipe import Recipe


def _layers_left(count: int, recipe: Recipe | None, chosen: Iterable[int] | None) -> Iterable[int]:
    if chosen is None:
        share = 0 if recipe is None else recipe.bf16_share
        return range(count - round(share * count), count)
    if not isinstance(chosen, Iterable):
        raise TypeError(f"patch: bf16_layers is {chosen!r}, expected indices of decoder layers")
    chosen = list(chosen)
    if any(type(index) is not int or not -count <= index < count for index in chosen):
        raise ValueError(f"patch: bf16_layers is {chosen}, expected indices of the {count} decoder layers")
    return chosen


def _projections(module: nn.Module, part: Part | None) -> Iterable[nn.Module]:
    if part not in (Part.ATTENTION, Part.MLP):
        return ()
    bases = (getattr(child, "base_layer", child) for child in module.children())  # Under an adapter.
    return (base for base in bases if hasattr(base, "in_features"))


def quantized_modules(
    modules: Sequence[nn.Module], recipe: Recipe | None, bf16_layers: Iterable[int] | None, head: bool
) -> set[nn.Module]:
    """Attentions, MLPs and their projections, experts, the backbone, and with `head` the whole model.

    Of a model with decoder layers, only what is in those: a vision tower is not quantized.
    """
    parts = {module: inherited_part(module) for module in modules}
    layers = [module for module in modules if parts[module] is Part.LAYER]
    left = {
        module for index in _layers_left(len(layers), recipe, bf16_layers) for module in layers[index].modules()
    }
    if recipe is None:
        return set()
    inside = {module for layer in layers for module in layer.modules()} if layers else set(modules)
    kinds = (Part.ATTENTION, Part.MLP, Part.EXPERTS, Part.SPARSE_BLOCK)
    chosen = {module for module in inside if parts[module] in kinds}
    attentions = [getattr(layer, "self_attn", nn.Identity()) for layer in layers]  # Of any class.
    chosen.update(*(_projections(module, parts[module]) for module in inside))
    chosen.update(*(_projections(module, Part.ATTENTION) for module in attentions))
    wholes = (Part.BACKBONE, Part.CAUSAL_LM) if head else (Part.BACKBONE,)
    return (chosen - left) | {module for module in modules if parts[module] in wholes}


def _is_stored_in(module: Any, recipe: Recipe) -> bool:
    names = ("weight",) if hasattr(module, "in_features") else stored.EXPERT_WEIGHTS
    try:
        return all(stored.blocks(stored.any_inputs(), module, name).takes(recipe) for name in names)
    except Obstacle:
        return False


def _refusals(module: Any, recipe: Recipe, left: Collection[Part]) -> Iterator[str | None]:
    """For each matrix that the module holds itself, why it cannot be quantized, or None."""
    name = type(module).__name__
    if inherited_part(module) is Part.EXPERTS:
        if Part.EXPERTS in left:
            return
        weight = module.down_proj
        try:
            glu_of(module)
        except Obstacle as obstacle:
            yield f"{name}, as {obstacle.args[0]}"
            return
        is_plain = recognise(module) is not None
    elif hasattr(module, "in_features"):
        weight, is_plain = getattr(module, "weight", None), type(module) is nn.Linear
    else:
        return
    if stored.has_blocks(module):
        yield None if _is_stored_in(module, recipe) else f"{name}, which is stored in another format"
    elif not is_plain:
        yield f"{name}, which has a forward of its own"
    else:
        yield None if weight.dtype in KERNEL_DTYPES else f"{name} in {weight.dtype}"


def require_quantizable(
    model: nn.Module, chosen: Collection[nn.Module], recipe: Recipe, left: Collection[Part]
) -> None:
    """Refuses a precision that would hold nowhere, and says where it does not hold."""
    refusals = Counter(refusal for module in chosen for refusal in _refusals(module, recipe, left))
    quantized, listed = refusals.pop(None, 0), "; ".join(f"{count} of {what}" for what, count in refusals.items())
    has_layers = any(inherited_part(module) is Part.LAYER for module in model.modules())
    if not quantized and (refusals or not (chosen or has_layers)):
        cause = f"it cannot quantize {listed}" if refusals else "it knows none of its projections"
        raise ValueError(f"patch: {recipe} would hold for no layer of this {type(model).__name__}: {cause}")
    if refusals:
        warnings.warn(f"warpsmith.patch cannot quantize to {recipe}: {listed}", stacklevel=3)
