import pytest

from warpsmith.cli import main


@pytest.fixture
def warpsmith(capsys, tmp_path, monkeypatch):
    """Runs the command in an empty folder. Returns what it printed, after checking how it ended."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        actual = main([str(argument) for argument in arguments])
        printed = "".join(capsys.readouterr())
        assert actual == status, printed
        return printed

    return run
