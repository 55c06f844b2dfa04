"""`warpsmith report`."""

from warpsmith import cli
from warpsmith.selftest import command as selftest


def test_one_file_has_the_selftest_and_the_timings_even_after_a_failure(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("warpsmith.bench.command.plot", lambda *_: None)
    flags = ["report", "--device", "cpu", "--cases", "2", "--out"]
    assert cli.main([*flags, "good.txt"]) == 0
    text = (tmp_path / "good.txt").read_text()
    assert text in capsys.readouterr().out
    assert all(
        words in text for words in ("2 passed and 0 failed", "linear ", "warpsmith nvfp4 (cpu)", "attention ")
    )

    assert cli.main([*flags, "good.txt"]) == 1
    assert (tmp_path / "good.txt").read_text() == text

    (tmp_path / "runs").rename(tmp_path / "earlier")
    monkeypatch.setattr(selftest, "run", lambda _: 1 / 0)
    assert cli.main([*flags, "bad.txt"]) == 1
    assert all(
        words in (tmp_path / "bad.txt").read_text() for words in ("STOPPED by ZeroDivisionError", "attention ")
    )
