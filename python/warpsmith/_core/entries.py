"""Derives an operator from one entry of the binding, whose parameters `src/ffi` has named and typed already."""

import inspect
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from warpsmith._core.native import native
from warpsmith._core.operator import Function, operator
from warpsmith._core.records import Written, annotations
from warpsmith._core.tensors import dense_like, new_gradient

#: By entry, the type of each parameter but `backend`, as Python would write it.
ENTRIES = {
    name: dict(parameter.split(": ") for parameter in parameters.removesuffix(")").split(", "))
    for name, parameters in (line.split("(") for line in str(native.list_entries()).splitlines())
}


def bind(
    entry: str,
    views: Mapping[str, Function] | None = None,
    *,
    name: str = "",
    gradients: str = "",
    writes: str = "",
    scratch: str = "workspace",
    backward: Function | None = None,
    save: Function | None = None,
    **supplied: Any,
) -> Function:
    """An operator that takes the entry's parameters in order, less those that are supplied here.

    - A keyword gives a parameter's constant value, or a function that allocates it, whose own parameters say by
      their names what it is handed. Those that the entry lacks are further arguments, after the leading tensors.
    - For each `x` in `gradients`, `grad_x` is allocated like it: if the entry can do without, only if `needs_x`.
    - What is allocated is returned, in the entry's order, but for the `scratch` memory.
    - `views` turn tensors, by name, into what the entry takes. `writes` names the arguments that it writes.

    `backward` and `save` are as for `operator`. The `name` defaults to the entry's, less "_forward".
    """
    kinds = {
        parameter: eval(text, {"Tensor": Written if parameter in writes.split() else Tensor})
        for parameter, text in (ENTRIES[entry] | {"backend": "str"}).items()
    }
    makers: dict[str, tuple[Function, list[str]]] = {}
    for x in gradients.split():
        makers[f"grad_{x}"] = (
            (dense_like, [x]) if kinds[f"grad_{x}"] is Tensor else (new_gradient, [x, f"needs_{x}"])
        )
    for parameter, make in supplied.items():
        if callable(make):
            asked = inspect.signature(make).parameters.values()
            makers[parameter] = make, [each.name for each in asked if each.default is each.empty]
    further: dict[str, Any] = {}
    for make, names in makers.values():
        for each in (each for each in names if each not in kinds):
            further.setdefault(each, annotations(make).get(each, bool if "needs_" in each else Tensor | None))
    given = {parameter: kind for parameter, kind in kinds.items() if parameter not in (*makers, *supplied)}
    leading = dict(itertools.takewhile(lambda item: "Tensor" in str(item[1]), given.items()))
    arguments, outputs = leading | further | given, [each for each in kinds if each in makers and each != scratch]
    viewed = {each: view for each, view in (views or {}).items() if each in (*given, *outputs)}

    # It is compiled as the function that one would write by hand, so a call costs no more.
    made = {each: f"{each} = _make_{each}({', '.join(asked)})" for each, (_, asked) in makers.items()}
    body = [line for each, line in made.items() if each != scratch] + [f"yield {', '.join(outputs)}"]
    body += [f"{each} = _view_{each}({each})" for each in viewed]
    body += made.get(scratch, "pass"), f"native.{entry}({', '.join(kinds)})"
    scope = {f"_make_{each}": make for each, (make, _) in makers.items()} | supplied | {"native": native}
    scope |= {f"_view_{each}": view for each, view in viewed.items()}
    exec(f"def {entry}({', '.join(arguments)}):\n    " + "\n    ".join(body), scope)
    results: Any = tuple(kinds[each] for each in outputs)
    result = results[0] if len(results) == 1 else tuple[results] if results else None
    scope[entry].__annotations__ = arguments | {"return": Iterator[result]}  # type: ignore[valid-type]
    return operator(name or entry.removesuffix("_forward"), " ".join(outputs), backward, save)(scope[entry])
