"""What `patch` replaced in a model, what it left and why."""

import re
from collections import Counter
from dataclasses import dataclass, field

from torch import nn

from warpsmith.hf import forwards, guards
from warpsmith.hf.families import Part, Site, recognise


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


def _status(module: nn.Module, site: Site) -> _Status:
    part = site.part
    if part is Part.NORM:
        obstacle = guards.weight_obstacle(module)
        return _Status(None, obstacle) if obstacle else _Status("rms_norm")
    if part is Part.MLP:
        if obstacle := guards.activation_obstacle(module):
            return _Status(None, obstacle)
        if obstacle := forwards.mlp_obstacle(module):
            return _Status("swiglu", f"separate matmuls, since {obstacle}", ("act_fn",))
        return _Status("one gate-and-up matmul, swiglu", None, ("gate_proj", "up_proj", "down_proj", "act_fn"))
    if part is Part.ATTENTION:
        if obstacle := forwards.attention_obstacle(module):
            return _Status("rope", f"separate matmuls, since {obstacle}")
        rotation = "rope" if site.family.normalises_qk else "rope in place"
        return _Status(f"one QKV matmul, {rotation}", None, ("q_proj", "k_proj", "v_proj"))
    if part is Part.LAYER:
        obstacle = forwards.layer_obstacle(module)
        return _Status(None, obstacle) if obstacle else _Status("residual adds fused with the norms")
    obstacle = guards.loss_obstacle(module)
    return _Status(None, obstacle) if obstacle else _Status("linear_cross_entropy", None, ("lm_head",))


def _unpatched_reason(module: nn.Module) -> str | None:
    if recognise(module):
        return "has a forward of its own" if guards.has_foreign_forward(module) else "is not patched"
    if isinstance(module, nn.ModuleList | nn.ModuleDict):
        return None
    if type(module) is nn.Linear:
        return "a plain matmul, which PyTorch runs"
    return f"warpsmith has no replacement for {type(module).__name__}"


def patch_report(model: nn.Module) -> PatchReport:
    """How the model would run a training step now, given its hooks, adapters and dtypes. Print it for a summary."""
    report = PatchReport()
    absorbed: set[nn.Module] = set()
    for name, module in model.named_modules():
        if module in absorbed:
            continue
        if guards.is_patched(module) and (site := recognise(module)):
            status = _status(module, site)
        else:
            status = _Status(None, _unpatched_reason(module))
        absorbed.update(getattr(module, child) for child in status.absorbed)
        if status.replaced:
            report.replaced[name] = status.replaced
        if status.left:
            report.left[name] = status.left
    return report
