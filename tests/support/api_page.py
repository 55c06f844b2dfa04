"""docs/api.md, from the package's docstrings. `PYTHONPATH=tests python -m support.api_page` writes it."""

import inspect
import re
from pathlib import Path

import warpsmith as ws

PAGE = Path(__file__).parents[2] / "docs" / "api.md"
_HEAD = """# API reference

Every public name, with `import warpsmith as ws`. `help()` on any of them has the rest, and the C++ API is in the
headers under `include/warpsmith/`. Keyword-only arguments are listed without their defaults, and
the ops' [`backend`](backends.md) is left out. Modules that are not listed here or in the guides are internal.
"""
_GUIDES = {
    ws: "[Patching](patching.md), [Ops](ops.md), [Experts](moe.md), [Low precision](precision.md)",
    ws.nn: "[Modules](ops.md#modules), [Engram and hyper-connections](engram-mhc.md)",
    ws.optim: "[The optimizer](finetuning.md#the-optimizer)",
    ws.distributed: "[Several GPUs](distributed.md)",
    ws.routing: "[Routing](moe.md#routing)",
    ws.quant: "[Quantized tensors](quantization.md)",
    ws.scaled: "[Products](quantization.md#products)",
    ws.engram: "[Engram](engram-mhc.md#engram)",
    ws.mhc: "[The mHC ops](engram-mhc.md#the-mhc-ops)",
    ws.plugins: "[Plug-ins](backends.md#plug-ins)",
}
_CONSTANTS = {
    "PRESETS": "The formats that have names.",
    "OPT_IN": "The rank of a backend that runs only on request.",
}


def _call(name, thing):
    if name in _CONSTANTS or (inspect.isclass(thing) and issubclass(thing, BaseException)):
        return name
    signature, parameters = inspect.signature(thing), []
    for parameter in signature.parameters.values():
        is_simple = isinstance(parameter.default, bool | int | float | str | None)
        default = (
            parameter.default if is_simple and parameter.kind is not parameter.KEYWORD_ONLY else parameter.empty
        )
        if parameter.name != "backend":
            parameters.append(parameter.replace(annotation=parameter.empty, default=default))
    return name + str(inspect.Signature(parameters, __validate_parameters__=False))


def _summary(name, thing):
    text = _CONSTANTS.get(name) or re.split(r"(?<=\.)\s", thing.__doc__)[0]
    return None if text.startswith(f"{name}(") else " ".join(text.split()).replace("|", "\\|")


def fresh_page():
    lines, listed = [_HEAD], set()
    for module, guides in _GUIDES.items():
        lines += [f"## `{module.__name__.replace('warpsmith', 'ws')}`", "", f"See {guides}.", ""]
        lines += ["| Name | Summary |", "| --- | --- |"]
        tuples = []
        for name in sorted(module.__all__, key=lambda name: (name[0].isupper(), name)):
            if not inspect.ismodule(thing := getattr(module, name)) and id(thing) not in listed:
                listed.add(id(thing))
                if summary := _summary(name, thing):
                    lines.append(f"| `{_call(name, thing)}` | {summary} |")
                else:
                    tuples.append(f"`{_call(name, thing)}`")
        lines += [f"| {', '.join(tuples)} | Named tuples |", ""] if tuples else [""]
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(fresh_page())
