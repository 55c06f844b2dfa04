"""What `patch` replaced in a model, what it left and why."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, cast

from torch import nn

from warpsmith._core.tensors import KERNEL_DTYPES, any_dtensor
from warpsmith.hf import binding, clients, guards, parts, plan_guards, steps, stored, trl
from warpsmith.hf.activations import op_name
from warpsmith.hf.experts import experts_step, glu_of
from warpsmith.hf.forwards import balance, causal_lm, decoder, hyper, norms, quantized, sparse
from warpsmith.hf.guards import Obstacle
from warpsmith.hf.parts import Part
from warpsmith.hf.projections import is_peft, projection
from warpsmith.hf.sites import Site, inherited_part, recognise
from warpsmith.layers.projection import Projection
from warpsmith.layers.recipe import is_under_fsdp


@dataclass
class PatchReport:
    """Both maps go by module name; the model itself is "". A module that is fused in part is in both."""

    replaced: dict[str, str] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        lines = []
        for title, entries in (("Replaced", self.replaced), ("Left", self.left)):
            groups = Counter((re.sub(r"\.\d+", ".*", name) or "(model)", text) for name, text in entries.items())
            lines.append(f"{title}:" if groups else f"{title}: nothing")
            for (name, text), count in groups.items():
                lines.append(f"  {name}{f' ({count})' if count > 1 else ''}: {text}")
        return "\n".join(lines)


@dataclass
class _Status:
    replaced: str | None
    left: str | None = None
    #: The children whose work the replacement does.
    absorbed: tuple[str, ...] = ()


def _unless(obstacle: str | None, replacement: str, *absorbed: str) -> _Status:
    return _Status(None, obstacle) if obstacle else _Status(replacement, None, absorbed)


def _in_recipe(text: str, site: Site) -> str:
    return text if site.recipe is None else f"{text}, in {site.recipe}"


def _with_adapters(text: str, site: Site, *projections: Projection) -> str:
    return _in_recipe(f"{text}, adapters" if any(each.adapters for each in projections) else text, site)


def _mlp_status(module: nn.Module, site: Site) -> _Status:
    kind, gate = site.kind, op_name(steps.mlp_glu(module, site.kind))
    try:
        step = steps.mlp(stored.any_inputs(), module, site)
    except Obstacle as obstacle:
        return _Status(gate, f"separate matmuls, since {obstacle}", (kind.activation,))
    text = _with_adapters(f"one gate-and-up matmul, {gate}", site, step.gate_up, step.down)
    return _Status(text, None, (*kind.inputs, "down_proj", kind.activation))


def _rotating_status(module: Any, site: Site) -> _Status:
    if site.kind.rotation is None or not getattr(module, "use_rope", True):
        return _Status("attention under a plan")
    return _unless(steps.rotation_obstacle(site), "rope")


def _attention_status(module: nn.Module, site: Site) -> _Status:
    try:
        step = steps.self_attention(stored.any_inputs(), module, site, {})
    except Obstacle as obstacle:
        rest = _rotating_status(module, site)
        return _Status(rest.replaced, rest.left or f"separate matmuls, since {obstacle}")
    text = "one QKV matmul" + (", rope" if not site.kind.rotates or site.kind.rotates(module) else "")
    try:
        out = projection(stored.any_inputs(), module, ("o_proj",), site.recipe)
    except Obstacle:
        return _Status(_with_adapters(text, site, step.qkv), None, site.kind.inputs)
    return _Status(_with_adapters(text, site, step.qkv, out), None, (*site.kind.inputs, "o_proj"))


def _experts_status(module: nn.Module, site: Site) -> _Status:
    guards.require(sparse.experts_obstacle(module))
    try:
        glu_of(module)
    except Obstacle as obstacle:
        lost = "its own activation" if site.recipe is None else "its own activation and no quantization"
        return _Status("expand, grouped_mm, reduce", f"{lost}, since {obstacle}")
    text = "moe, on its quantized weights" if stored.has_blocks(module) else _in_recipe("moe", site)
    return _Status(text, None, ("act_fn",) if hasattr(module, "act_fn") else ())


def _block_status(module: nn.Module, site: Site) -> _Status:
    step = steps.sparse_block(stored.any_inputs(), module, site)
    has_adapters = step.mlp.gate_up.adapters or step.mlp.down.adapters
    return _Status("router and experts in one pass" + (", adapters" if has_adapters else ""))


def _sharing_status(module: nn.Module, _site: Site) -> _Status:
    if not is_peft(module.experts, "ParamWrapper"):
        return _Status(None, "adds a shared expert")
    experts_step(stored.any_inputs(), module)
    return _Status("adapters on the experts, unmerged")


def _layer_status(module: nn.Module, site: Site) -> _Status:
    dtypes = (weight.dtype for weight in module.parameters() if weight.dtype in KERNEL_DTYPES)
    decoder.residual_norms(stored.any_inputs(next(dtypes, None)), module, site.kind)
    return _Status("residual adds fused with the norms")


def _backbone_status(module: Any, site: Site) -> _Status:
    guards.require(plan_guards.plan_obstacle(module, site))
    called = plan_guards.token_modules(module, module.layers)
    if obstacle := plan_guards.compaction_obstacle(site, called):
        return _Status("planned attention", f"padding is computed, since {obstacle}")
    if obstacle := plan_guards.sharing_obstacle(module, called):
        return _Status("planned attention, no padding", f"shared prompts are repeated, since {obstacle}")
    return _Status("planned attention, no padding, shared prompts once")


def _loss_status(module: nn.Module, site: Site) -> _Status:
    text = _in_recipe("linear_cross_entropy", site) + (
        ", balance loss" if balance.has_stock_balance_loss(site) else ""
    )
    return _unless(causal_lm.loss_obstacle(module, site), text, *([] if site.kind.inner else ["lm_head"]))


def _trl_status(module: nn.Module, choices: clients.Choices) -> _Status:
    """TRL's trainers go round the model's forward, so that one's loss is beside the point."""
    text = "linear_logprobs for TRL"
    text = text if choices.head_precision == "bf16" else f"{text}, in {choices.head_precision}"
    text = "linear_jsd for TRL" if trl.is_student(module) else text
    return _unless(trl.obstacle(module), text, *(["lm_head"] if "lm_head" in module._modules else []))


_STATUS: dict[type[parts.Kind], Callable[[nn.Module, Site], _Status]] = {
    parts.Norm: lambda module, _: _unless(norms.weight_obstacle(module), "rms_norm"),
    parts.LayerNorm: lambda module, _: _unless(norms.layer_norm_obstacle(module), "layer_norm"),
    parts.Mlp: _mlp_status,
    parts.Attention: _attention_status,
    parts.Rotating: _rotating_status,
    parts.Router: lambda module, site: _unless(sparse.router_obstacle(module, site), "routing.gate"),
    parts.Experts: _experts_status,
    parts.Block: _block_status,
    parts.SharingBlock: _sharing_status,
    parts.InputWeightedBlock: lambda module, site: _unless(
        sparse.input_weighted_obstacle(module, site), _in_recipe("moe", site), "experts", "experts.act_fn"
    ),
    parts.Layer: _layer_status,
    parts.Backbone: _backbone_status,
    parts.HyperConnection: lambda module, site: _unless(
        hyper.mixer_obstacle(module, site), "mhc.pre", "input_norm"
    ),
    parts.HyperHead: lambda module, site: _unless(hyper.mixer_obstacle(module, site), "mhc.head", "input_norm"),
    parts.HyperLayer: lambda module, _: _unless(hyper.layer_obstacle(module), "mhc.post"),
    parts.Loss: _loss_status,
}


def _unpatched_reason(module: nn.Module) -> str | None:
    if guards.LEFT_MARK in vars(module):
        return "left on request"
    if site := recognise(module):
        if isinstance(site.kind, parts.Stock):
            return site.kind.reason
        return "has a forward of its own" if guards.has_foreign_forward(module) else "is not patched"
    if isinstance(module, nn.ModuleList | nn.ModuleDict):
        return None
    if type(module) is nn.Linear:
        return "a plain matmul, which PyTorch runs"
    if type(module).__module__.startswith("warpsmith.nn."):
        return "is one of warpsmith's own modules"
    return f"warpsmith has no replacement for {type(module).__name__}"


def _status(module: Any) -> _Status:
    if (choices := clients.choices_of(module)) and choices.fuses_head and trl.has_its_head(module):
        return _trl_status(module, choices)
    if forward := binding.installed(module):
        given = forward.args[1]  # A projection's recipe, or a site.
        if type(module) is nn.Linear:
            return _unless(guards.weight_obstacle(module), f"linear, in {given}")
        if stored.is_fp8_linear(module):
            return _unless(quantized.obstacle(module), "linear, on its FP8 weight")
        if recognise(module):
            try:
                return _STATUS[type(given.kind)](module, given)
            except Obstacle as obstacle:
                return _Status(None, str(obstacle))
    return _Status(None, _unpatched_reason(module))


def _adapter_parts(module: nn.Module) -> list[nn.Module]:
    """What is inside one of PEFT's layers and not patched. It would only lengthen the report."""
    if not (type(module).__module__.startswith("peft.") and "base_layer" in module._modules):
        return []
    return [part for part in module.modules() if not binding.installed(part)]


@contextmanager
def _as_in_a_call(model: nn.Module) -> Iterator[None]:
    """Each kind of parallelism puts plain tensors in its DTensors' place while a module runs."""
    is_split = any(guards.SPLIT_MARK in vars(module) for module in model.modules())
    sharded = [
        (module._parameters, name, parameter)
        for module in model.modules()
        if is_split
        or is_under_fsdp(module)
        or (inherited_part(module) is Part.EXPERTS and guards.has_foreign_forward(module))
        for name, parameter in module._parameters.items()
        if any_dtensor(parameter)
    ]
    try:
        for parameters, name, parameter in sharded:
            parameters[name] = cast(Any, parameter).to_local()
        yield
    finally:
        for parameters, name, parameter in sharded:
            parameters[name] = parameter


def patch_report(model: nn.Module) -> PatchReport:
    """How the model would run a training step now, given its hooks, adapters and dtypes. Print it for a summary."""
    report = PatchReport()
    absorbed: set[nn.Module] = set()
    with _as_in_a_call(model):
        for name, module in model.named_modules():
            if module in absorbed:
                continue
            absorbed.update(_adapter_parts(module))
            status = _status(module)
            absorbed.update(part for child in status.absorbed for part in module.get_submodule(child).modules())
            if status.replaced:
                report.replaced[name] = status.replaced
            if status.left:
                report.left[name] = status.left
            elif status.replaced and guards.has_foreign_forward(module) and not trl.has_its_head(module):
                report.left[name] = "has a forward of its own around the patched one, which it may not call"
    return report
