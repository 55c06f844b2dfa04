"""list_entries.py OUT SOURCE...: writes the table that src/ffi/entries.hpp declares.

C++ cannot name a function's parameters, so they are read from the binding's sources. It understands
`WS_EXPORT(name, function)` and `WS_EXPORT(name, Adapter<function>::call)`, where `call` has a pack `Rest...` that
stands for the last parameters of `function`.
"""

import re
import sys
from pathlib import Path

TYPES = {
    "TensorView": "Tensor",
    "OptionalTensor": "Tensor | None",
    "TensorList": "list[Tensor]",
    "QuantFormat": "QuantFormat",
    "OptionalFormat": "QuantFormat | None",
    "string_view": "str",
    "Index": "int",
    "int64_t": "int",
    "double": "float",
}


def parameters(source: str, function: str) -> list[str]:
    """As they are written in the first definition of `function`."""
    found = re.search(rf"\w {function}\(([^()]*)\)\s*\{{", source)
    if found is None:
        return []
    return [" ".join(parameter.split()) for parameter in found[1].split(",") if parameter.strip()]


def exported_parameters(source: str, function: str) -> list[str]:
    adapted = re.fullmatch(r"(\w+)<(\w+)>::call", function)
    if adapted is None:
        return parameters(source, re.sub(r"<.*", "", function))
    adapter = re.search(rf"\(\*\w+\)\(([^()]*)Rest\.\.\.\)>\s*struct {adapted[1]}<", source)
    if adapter is None:
        sys.exit(f"list_entries.py: cannot tell the parameters of {function}")
    rest = parameters(source, adapted[2])[adapter[1].count(",") :]
    own = parameters(source[adapter.end() :], "call")
    return [item for parameter in own for item in (rest if parameter.startswith("Rest...") else [parameter])]


def in_python(parameter: str) -> str:
    kind, name = re.sub(r"const |&|std::", "", parameter).rsplit(" ", 1)
    optional = re.fullmatch(r"optional<(.*)>", kind)
    return (
        f"{name}: {TYPES.get(optional[1], optional[1])} | None" if optional else f"{name}: {TYPES.get(kind, kind)}"
    )


def rows(source: str) -> list[str]:
    source = re.sub(r"//.*", "", source)
    found = []
    for name, function in re.findall(r"^WS_EXPORT\((\w+),\s*(.*)\)$", source, re.MULTILINE):
        written = exported_parameters(source, function)
        if name.endswith("_bytes") or not any("Tensor" in parameter for parameter in written):
            continue
        typed = [in_python(parameter) for parameter in written]
        backend = typed.index("backend: str") if "backend: str" in typed else -1
        listed = ", ".join(parameter for parameter in typed if parameter != "backend: str")
        found.append(f'    {{"{name}", "{listed}", {len(typed)}, {backend}}},\n')
    return found


if __name__ == "__main__":
    out, *sources = map(Path, sys.argv[1:])
    table = "".join(sorted(row for source in sources for row in rows(source.read_text())))
    out.write_text(
        '// Written by cmake/list_entries.py.\n#include "ffi/entries.hpp"\n\n'
        f"constexpr warpsmith::ffi::Entry kEntries[] = {{\n{table}}};\n\n"
        "std::span<const warpsmith::ffi::Entry> warpsmith::ffi::entries() { return kEntries; }\n"
    )
