import warnings
from pathlib import Path

import pytest

import warpsmith as ws


@pytest.fixture(autouse=True)
def _no_plugin_is_left():
    yield
    for name in {plugin.name for plugin in ws.plugins.registered()}:
        ws.plugins.unregister(name)


@pytest.fixture
def examples():
    return Path(__file__).parents[2] / "examples" / "plugins"


@pytest.fixture
def fallbacks():
    """A function that lists the fall-back warnings so far."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield lambda: [str(warning.message) for warning in caught if warning.category is ws.FallbackWarning]
