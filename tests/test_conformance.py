"""Runs every vector under $WARPSMITH_VECTORS, which has a folder of `.npz` files for each family of ops."""

import os
from pathlib import Path

import pytest

from support import engram_vectors, mhc_vectors, quant_vectors, routing_vectors
from support.vectors import Vector

# For each family that is built, the check for each start of a file's name.
FAMILIES = {
    "quant": quant_vectors.CHECKS,
    "routing": routing_vectors.CHECKS,
    "engram": engram_vectors.CHECKS | mhc_vectors.CHECKS,
}


def vector_files():
    if not (root := os.environ.get("WARPSMITH_VECTORS")):
        return [pytest.param(None, marks=pytest.mark.skip(reason="WARPSMITH_VECTORS is not set"))]
    if not (paths := sorted(Path(root).glob("*/*.npz"))):
        raise FileNotFoundError(f"WARPSMITH_VECTORS is '{root}', expected a folder with <family>/<case>.npz files")
    return [
        pytest.param(
            path,
            id=f"{path.parent.name}/{path.stem}",
            marks=pytest.mark.skipif(path.parent.name not in FAMILIES, reason="this family is not built"),
        )
        for path in paths
    ]


@pytest.mark.parametrize("path", vector_files())
def test_vector(path, device, fenced):
    checks = FAMILIES[path.parent.name]
    prefixes = [prefix for prefix in checks if path.stem.startswith(prefix)]
    assert prefixes, f"no op is known for {path.name}"
    vector = Vector(path, device)
    checks[max(prefixes, key=len)](vector)
    assert not vector.unread, f"{path.name} has keys that its check does not know"
