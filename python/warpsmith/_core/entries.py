"""Derives an operator from one entry of the binding, whose parameters `src/ffi` has named and typed already."""

import inspect
import itertools
from collections.abc import Container, Iterable, Iterator, Mapping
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
#: A function, and the names of what it is handed.
_Maker = tuple[Function, list[str]]


def _maker(make: Function, parameter: str, names: list[str]) -> _Maker:
    spec = inspect.getfullargspec(make)
    asked = spec.args[: len(spec.args) - len(spec.defaults or ())]
    return make, asked + (names[: names.index(parameter)] if spec.varargs else [])


def _further_arguments(makers: Iterable[_Maker], known: Container[str]) -> dict[str, Any]:
    """The first function that asks for one gives its type."""
    further: dict[str, Any] = {}
    for make, asked in makers:
        for name in (name for name in asked if name not in known):
            further.setdefault(name, annotations(make).get(name, bool if "needs_" in name else Tensor | None))
    return further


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

    - A keyword gives a parameter's constant value, or a function that allocates it. That function's parameters say
      by their names what it is handed, and `*tensors` takes all that come before. A name that the entry lacks is a
      further argument of the operator, after its leading tensors.
    - For each `x` in `gradients`, `grad_x` is allocated like it: if the entry can do without, only if `needs_x`.
    - What is allocated is returned, in the entry's order, but for the `scratch` memory.
    - `views` turn tensors, by name, into what the entry takes. `writes` names the arguments that it writes.

    `backward` and `save` are as for `operator`. The `name` defaults to the entry's, less "_forward".
    """
    kinds = {
        parameter: eval(text, {"Tensor": Written if parameter in writes.split() else Tensor})
        for parameter, text in (ENTRIES[entry] | {"backend": "str"}).items()
    }
    makers: dict[str, _Maker] = {
        f"grad_{x}": (dense_like, [x]) if kinds[f"grad_{x}"] is Tensor else (new_gradient, [x, f"needs_{x}"])
        for x in gradients.split()
    }
    makers |= {each: _maker(make, each, list(kinds)) for each, make in supplied.items() if callable(make)}
    given = {each: kind for each, kind in kinds.items() if each not in (*makers, *supplied)}
    leading = dict(itertools.takewhile(lambda item: "Tensor" in str(item[1]), given.items()))
    arguments = leading | _further_arguments(makers.values(), kinds) | given
    outputs = [each for each in kinds if each in makers and each != scratch]
    viewed = {each: view for each, view in (views or {}).items() if each in (*given, *outputs)}

    # It is compiled as the function that one would write by hand, so a call costs no more.
    made = {each: f"{each} = _make_{each}({', '.join(asked)})" for each, (_, asked) in makers.items()}
    body = [line for each, line in made.items() if each != scratch] + [f"yield {', '.join(outputs)}"]
    body += [f"{each} = _view_{each}({each})" for each in viewed]
    body += made.get(scratch, "pass"), f"native.{entry}({', '.join(kinds)})"
    scope = {f"_make_{each}": make for each, (make, _) in makers.items()} | supplied | {"native": native}
    scope |= {f"_view_{each}": view for each, view in viewed.items()}
    exec("\n    ".join([f"def {entry}({', '.join(arguments)}):", *body]), scope)

    results: Any = tuple(kinds[each] for each in outputs)
    result = results[0] if len(results) == 1 else tuple[results] if results else None
    scope[entry].__annotations__ = arguments | {"return": Iterator[result]}  # type: ignore[valid-type]
    return operator(name or entry.removesuffix("_forward"), " ".join(outputs), backward, save)(scope[entry])
