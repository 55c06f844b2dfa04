import pytest

from warpsmith.selftest import fences


@pytest.fixture
def fenced_ids(fenced):
    """`fenced`, with a poison that does not read as -1 in a table of integers."""
    fenced.poison = fences.ID_POISON
