import sys

import pytest

from warpsmith.liger.transformers import _building

pytest.register_assert_rewrite("support.clients")


@pytest.fixture(autouse=True)
def _no_lasting_patches(monkeypatch):
    """An entry point that is called without a model ends with the test."""
    monkeypatch.setattr(_building, "_lasting", {})


@pytest.fixture
def no_liger():
    """Neither Liger nor the alias is imported, and whichever was is back afterwards."""

    def take_out():
        if utils := sys.modules.get("transformers.utils.import_utils"):
            utils.is_liger_kernel_available.cache_clear()
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.split(".")[0] == "liger_kernel"}

    imported = take_out()
    yield
    take_out()
    sys.modules.update(imported)
