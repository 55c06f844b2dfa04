"""The table in docs/patching.md. `PYTHONPATH=tests python -m support.family_table` rewrites it."""

from pathlib import Path

import warpsmith as ws
from support.families import SPECIMENS, specimen

PAGE = Path(__file__).parents[2] / "docs" / "patching.md"
_COLUMNS = {
    "Plan": {"no padding": "live tokens", "planned attention\n": "whole rows"},
    "Norms": {"rms_norm": "RMS", "layer_norm": "layer"},
    "Residual adds": {"residual adds": "yes", "mhc.post": "mHC"},
    "QKV": {"one QKV matmul": "yes"},
    "Rotation": {"rope": "yes"},
    "MLP": {"matmul, swiglu": "SwiGLU", "matmul, geglu": "GeGLU"},
    "MoE": {"routing.gate": "router", "moe": "experts"},
}


def _row(cells):
    return "| " + " | ".join(cells) + " |"


def _cells(name):
    texts = "\n".join(ws.patch_report(ws.patch(specimen(name)[0])).replaced.values())
    assert "linear_cross_entropy" in texts, f"the page says that every family's loss is fused, but {name}'s is not"
    return [", ".join(cell for key, cell in column.items() if key in texts) for column in _COLUMNS.values()]


def fresh_page():
    lines = PAGE.read_text().splitlines()
    start = next(index for index, line in enumerate(lines) if line.startswith("| Family |"))
    end = lines.index("", start)
    head = [_row(["Family", *_COLUMNS]), _row(["---"] * (1 + len(_COLUMNS)))]
    alike = {}
    for name in sorted(SPECIMENS):
        alike.setdefault(tuple(_cells(name)), []).append(f"`{name}`")
    lines[start:end] = head + [_row([", ".join(names), *cells]) for cells, names in alike.items()]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(fresh_page())
