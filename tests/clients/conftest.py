import pytest

pytest.register_assert_rewrite("support.clients")


@pytest.fixture(autouse=True)
def _no_telemetry(monkeypatch):
    """TRL reports each trainer to the Hub unless this is set."""
    monkeypatch.setenv("CI", "1")
