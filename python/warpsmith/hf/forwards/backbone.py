"""A text decoder. Its stock forward runs, with planned masks, and with layers that get the live tokens alone."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from warpsmith._core.tensors import is_capturing
from warpsmith.hf import brief, checkpointing, guards, plan_guards, traced_masks
from warpsmith.hf.clients import setting
from warpsmith.hf.deferred import StandIn
from warpsmith.hf.experts import parallel_of
from warpsmith.hf.forwards.decoder import whole_layer
from warpsmith.hf.planner import Planner, has_loss
from warpsmith.hf.rebinding import rebound
from warpsmith.hf.sites import Site
from warpsmith.hf.steps import whole_site
from warpsmith.layers.keeping import Budget, FreeMemory
from warpsmith.layers.plan import Plan
from warpsmith.layers.recipe import is_under_fsdp


def _replays_plainly(layer: Any) -> bool:
    """Whether its checkpointing is PyTorch's, with no policy or offloading of the user's."""
    function = layer.__dict__.get(checkpointing.FUNCTION)
    if not isinstance(function, functools.partial):
        return False
    return function.func is checkpoint and function.keywords.keys() <= {"use_reentrant"}


def _replays_on_all_ranks(layer: Any) -> bool:
    """Whether something inside it may reach other ranks, which would wait for a rank that skipped the replay."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return False
    inside = plan_guards.called_within(*layer.children())
    return any(parallel_of(each) or guards.skip_obstacle(each, guards.only_records(each)) for each in inside)


class _Pass(Planner):
    """One call of a backbone, which runs its layers as planned."""

    def __init__(self, backbone: Any, site: Site, arguments: dict[str, Any]) -> None:
        super().__init__(backbone, site, arguments)
        self.budget: Budget | None = None
        self._gathered: dict[int, Any] = {}
        #: Then hooks or forwards may have changed the later layers.
        self._has_called = False

    def _gather_once(self, plan: Plan, tables: Any) -> Any:
        if id(tables) not in self._gathered:
            gathered = plan.gather(tables) if isinstance(tables, Tensor) else tuple(map(plan.gather, tables))
            self._gathered[id(tables)] = tables, gathered
        return self._gathered[id(tables)][1]

    def _whole(self, layer: Any, x: Tensor, arguments: dict[str, Any], is_last: bool) -> Any:
        """The layer without its module's call, and with a replay of its own in place of PyTorch's checkpoint."""
        is_idle = guards.only_records(layer) and not self._asks_for("output_hidden_states")
        if (site := whole_site(layer)) is None or guards.skip_obstacle(layer, is_called=is_idle):
            return None
        read = self.tokens_read() if is_last and not self._asks_for("output_hidden_states") else None
        replays = layer.gradient_checkpointing and layer.training
        if replays and (not _replays_plainly(layer) or guards.has_cache(arguments)):
            return None
        member = None if self._has_called else self.likeness.member(layer)
        return whole_layer(layer, site, x, arguments, self._budget(x) if replays else None, read, member)

    def _budget(self, x: Tensor) -> Any:
        if self.budget is None:
            site, backbone = self.site, self.backbone
            count = sum(bool(each.gradient_checkpointing) for each in self.layers)
            if site.memory == "auto":
                weights, embedding = list(backbone.layers.parameters()), backbone.embed_tokens.weight
                self.budget = FreeMemory(count, x, weights, embedding, site.recipe is not None)
            else:
                self.budget = Budget(site.memory * 2**30, count)
        return self.budget

    def _called(self, layer: Any, x: Tensor, args: Any, arguments: dict[str, Any]) -> Any:
        """Under FSDP or "auto", what is kept is decided within the layer's hooks."""
        self._has_called = True
        is_due = layer.training and _replays_plainly(layer) and layer.gradient_checkpointing
        decides = is_due and (self.site.memory == "auto" or is_under_fsdp(layer))
        if not decides or guards.has_cache(arguments) or _replays_on_all_ranks(layer):
            return layer(x, *args, **arguments)
        site, stock, budget = None if args else whole_site(layer), layer.forward, self._budget(x)

        def plain(*args: Any, **arguments: Any) -> Any:
            with checkpointing.unchecked(layer, stock):
                return stock(*args, **arguments)

        def forward(x: Tensor, *args: Any, **arguments: Any) -> Any:
            if site and (y := whole_layer(layer, site, x, arguments, budget)) is not None:
                return y
            with budget.other_layer(x) as fits:
                run = functools.partial(plain, **arguments)
                return run(x, *args) if fits else getattr(layer, checkpointing.FUNCTION)(run, x, *args)

        with checkpointing.unchecked(layer, forward):
            return layer(x, *args, **arguments)

    def layer(self, index: int, x: Tensor, *args: Any, **arguments: Any) -> Any:
        layer = self.layers[index]  # One module may stand in several places.
        if (plan := self.plan) is None:
            return self._called(layer, x, args, arguments)
        if plan.compacts:
            x = plan.gather(x) if index == 0 else x
            arguments["position_embeddings"] = self._gather_once(plan, arguments["position_embeddings"])
            arguments.update({name: self.updates for name in guards.CACHES if arguments.get(name) is not None})
        y = None if args else self._whole(layer, x, arguments, index == len(self.layers) - 1)
        return self._called(layer, x, args, arguments) if y is None else y

    def add_visual(self, x: Tensor, is_visual: Tensor, *args: Any) -> Any:
        """Qwen3-VL adds its images' features between layers."""
        compacts = self.plan is not None and self.plan.compacts
        return self.backbone._deepstack_process(x, self.plan.gather(is_visual) if compacts else is_visual, *args)  # type: ignore[union-attr]

    def finish(self, output: Any) -> None:
        """Puts each token's results back in its place."""
        if (plan := self.plan) is None or not plan.compacts:
            return
        states = {
            id(x): x for x in (output.last_hidden_state, *(output.get("hidden_states") or ())) if x is not None
        }
        placed = {key: plan.scatter(x[0]).view(*plan.shape, -1) for key, x in states.items()}
        output["last_hidden_state"] = placed[id(output.last_hidden_state)]
        if output.get("hidden_states"):
            output["hidden_states"] = tuple(placed.get(id(x)) for x in output.hidden_states)
        if output.get("router_logits"):
            output["router_logits"] = tuple(map(plan.scatter, output.router_logits))
        if self.updates is not None and (cache := guards.cache_of(output)) is not None:
            self.updates.defer_to(cache)


def _attends_plainly(self: Any, site: Site, arguments: dict[str, Any]) -> bool:
    """Not a call that makes or continues a cache for generation, or that wants more than attention's result."""
    if arguments.get("use_cache") or guards.has_cache(arguments):
        return False
    if arguments.get("output_attentions", self.config.output_attentions):
        return False
    if "logits_to_keep" in site.parameters and isinstance(kept := arguments.get("logits_to_keep"), int) and kept:
        return False  # Gemma 4 then drops the other queries midway.
    return arguments.get("is_causal", getattr(self.config, "is_causal", None)) is not False


def _is_training_call(self: Any, site: Site, arguments: dict[str, Any]) -> bool:
    config, use_cache = self.config, arguments.get("use_cache")
    if not _attends_plainly(self, site, arguments) or is_capturing():  # A graph cannot wait.
        return False
    return self.training or has_loss() or use_cache is False or not getattr(config, "use_cache", False)


def backbone(self: Any, site: Site, /, *args: Any, **kwargs: Any) -> Any:
    forward = type(self).forward
    arguments = site.by_name(args, kwargs)
    if torch.compiler.is_compiling():
        if _attends_plainly(self, site, arguments):
            kwargs |= traced_masks.keywords(self, site, arguments.get("attention_mask"))
        return forward(self, *args, **kwargs)
    if not _is_training_call(self, site, arguments):
        with setting(brief.may_generate, True):
            return forward(self, *args, **kwargs)
    if plan_guards.plan_obstacle(self, site):
        return forward(self, *args, **kwargs)
    call = _Pass(self, site, arguments)
    if isinstance(masks := arguments.get("attention_mask"), dict):
        arguments["attention_mask"] = call.from_dense(masks, arguments.get("inputs_embeds"), True) or masks
    builders = {
        name: functools.partial(call.mask, getattr(site.modeling, name, None), limits)
        for name, limits in plan_guards.BUILDERS.items()
    }
    own = {
        "layers": [functools.partial(call.layer, index) for index in range(len(call.layers))],
        "_deepstack_process": call.add_visual,
        "_maybe_slice_kv_shared_inputs": lambda *inputs, **_: inputs[:4],  # It would slice the masks, to keep all.
    }
    output = rebound(forward, builders)(StandIn(self, own), **arguments | {"return_dict": True})
    call.finish(output)
    return output if arguments.get("return_dict", self.config.return_dict) is not False else output.to_tuple()
