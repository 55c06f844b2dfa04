"""What the tests of quantized products share."""

import pytest

import warpsmith as ws
from support.groups import backend_that_ran
from warpsmith.selftest.oracles import scaled
from warpsmith.selftest.oracles.groups import assert_exact
from warpsmith.selftest.oracles.scaled import KINDS, RECIPES

every_recipe = pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
every_kind = pytest.mark.parametrize("recipe", KINDS.values(), ids=KINDS)
UNEVEN = [0, 1, 7, 0, 0, 127, 129, 0]


def check(a, b, groups, **options):
    assert_exact(ws.scaled.matmul(a, b, **groups.keywords, **options), scaled.product(a, b, groups, **options))


def assert_pinned_backend_ran(device):
    """Shapes meant for the Hopper kernels must not slip through to the portable one."""
    assert backend_that_ran("scaled_mm") == ws.explain_backend("scaled_mm", device).backend
