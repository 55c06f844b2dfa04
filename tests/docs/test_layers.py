"""The code depends only upwards in the tables of docs/architecture.md."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def _layers(heading):
    table = (ROOT / "docs/architecture.md").read_text().split(f"| {heading} |")[1].split("\n\n")[0]
    return [name for row in table.splitlines()[2:] for name in re.findall(r"`([^`]+)`", row.split("|")[1])]


def _upward_faults(layers, uses):
    def place(path):
        holders = [name for name in layers if f"{path}/".startswith(f"{name}/")]
        assert holders, f"{path} is in no layer"
        return layers.index(max(holders, key=len))

    assert len(uses) > 300
    return sorted((user, used) for user, used in uses if place(used) > place(user))


def test_cpp():
    files = {str(path.relative_to(ROOT / "src")): path.read_text() for path in (ROOT / "src").rglob("*.[ch]*")}
    includes = {(name, used) for name, text in files.items() for used in re.findall(r'#include "(.*)"', text)}
    assert not _upward_faults(_layers("In `src/`"), {pair for pair in includes if pair[1] in files})


def test_python():
    package, imports = ROOT / "python/warpsmith", set()
    for path in set(package.rglob("*.py")) - {package / "__init__.py", package / "__main__.py"}:
        user = str(path.relative_to(package).with_suffix(""))
        for source, names in re.findall(r"^ *from warpsmith\.?(\S*) import (.*)", path.read_text(), re.MULTILINE):
            used = [Path(*source.split("."), name.split()[0]) for name in names.split(", ")]
            imports |= {(user, str(each)) for each in used if source or any(package.glob(f"{each}*"))}
    assert not _upward_faults(_layers("In `python/warpsmith/`"), imports)
