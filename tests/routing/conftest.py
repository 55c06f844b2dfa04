import pytest

from support import fences


@pytest.fixture
def fenced_ids(monkeypatch, fenced):
    """`fenced`, with a poison that does not read as -1 in a table of integers."""
    monkeypatch.setattr(fences, "POISON", 0x7B)
