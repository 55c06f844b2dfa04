"""What `patch` replaced in a model, what it left and why."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from warpsmith.hf import binding, guards
from warpsmith.hf.experts import fusion_obstacle
from warpsmith.hf.families import Part
from warpsmith.hf.forwards import attention, decoder, loss, sparse
from warpsmith.hf.sites import Site, recognise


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


def _mlp_status(module: nn.Module, site: Site) -> _Status:
    if obstacle := guards.activation_obstacle(module):
        return _Status(None, obstacle)
    if obstacle := decoder.mlp_obstacle(module):
        return _Status("swiglu", f"separate matmuls, since {obstacle}", ("act_fn",))
    return _Status(
        _in_recipe("one gate-and-up matmul, swiglu", site), None, ("gate_proj", "up_proj", "down_proj", "act_fn")
    )


def _attention_status(module: nn.Module, site: Site) -> _Status:
    if not site.rotates:
        return _Status(None, "rope is left on request")
    if obstacle := attention.attention_obstacle(module):
        return _Status("rope", f"separate matmuls, since {obstacle}")
    text = (
        "QKV matmuls that share one input gradient, rope"
        if site.family.qk_norm
        else "one QKV matmul, rope in place"
    )
    return _Status(
        text if site.recipe is None else f"one QKV matmul in {site.recipe}, rope",
        None,
        ("q_proj", "k_proj", "v_proj"),
    )


def _experts_status(module: nn.Module, site: Site) -> _Status:
    if obstacle := sparse.experts_obstacle(module):
        return _Status(None, obstacle)
    if obstacle := fusion_obstacle(module):
        lost = "its own activation" if site.recipe is None else "its own activation and no quantization"
        return _Status("expand, grouped_mm, reduce", f"{lost}, since {obstacle}")
    return _Status(_in_recipe("moe", site), None, ("act_fn",) if hasattr(module, "act_fn") else ())


def _loss_status(module: nn.Module, site: Site) -> _Status:
    balance = ", balance loss" if hasattr(site.family.modeling, "load_balancing_loss_func") else ""
    return _unless(loss.loss_obstacle(module), _in_recipe("linear_cross_entropy", site) + balance, "lm_head")


_STATUS: dict[Part, Callable[[nn.Module, Site], _Status]] = {
    Part.NORM: lambda module, _: _unless(guards.weight_obstacle(module), "rms_norm"),
    Part.MLP: _mlp_status,
    Part.ATTENTION: _attention_status,
    Part.ROUTER: lambda module, site: _unless(sparse.router_obstacle(module, site), "routing.gate"),
    Part.EXPERTS: _experts_status,
    Part.SPARSE_BLOCK: lambda module, site: _unless(
        sparse.block_obstacle(module, site), "input gradients added in the router's matmul"
    ),
    Part.LAYER: lambda module, _: _unless(decoder.layer_obstacle(module), "residual adds fused with the norms"),
    Part.CAUSAL_LM: _loss_status,
}


def _unpatched_reason(module: nn.Module) -> str | None:
    if guards.LEFT_MARK in vars(module):
        return "left on request"
    if recognise(module):
        return "has a forward of its own" if guards.has_foreign_forward(module) else "is not patched"
    if isinstance(module, nn.ModuleList | nn.ModuleDict):
        return None
    if type(module) is nn.Linear:
        return "a plain matmul, which PyTorch runs"
    return f"warpsmith has no replacement for {type(module).__name__}"


def _status(module: Any) -> _Status:
    if forward := binding.installed(module):
        given = forward.args[1]  # A projection's recipe, or a site.
        if type(module) is nn.Linear:
            return _unless(guards.weight_obstacle(module), f"linear, in {given}")
        if recognise(module):
            return _STATUS[given.part](module, given)
    return _Status(None, _unpatched_reason(module))


def patch_report(model: nn.Module) -> PatchReport:
    """How the model would run a training step now, given its hooks, adapters and dtypes. Print it for a summary."""
    report = PatchReport()
    absorbed: set[nn.Module] = set()
    for name, module in model.named_modules():
        if module in absorbed:
            continue
        status = _status(module)
        absorbed.update(getattr(module, child) for child in status.absorbed)
        if status.replaced:
            report.replaced[name] = status.replaced
        if status.left:
            report.left[name] = status.left
        elif status.replaced and guards.has_foreign_forward(module):
            report.left[name] = "has a forward of its own around the patched one, which it may not call"
    return report
