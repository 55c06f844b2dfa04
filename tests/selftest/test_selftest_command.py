"""What `warpsmith selftest` runs and prints."""

import os
import re
import shlex
import subprocess
import sys

import pytest
import torch

import warpsmith as ws
from support import plugins
from warpsmith import cli
from warpsmith.backends import op_names
from warpsmith.selftest import plan, runner
from warpsmith.selftest.checks import CHECKS

ALONE = """
import sys
sys.modules.update(dict.fromkeys(["pytest", "hypothesis", "transformers", "tokenizers", "matplotlib", "support"]))
from warpsmith.cli import main
sys.exit(main(sys.argv[1:]))
"""
# Wrong only in FP16, and raises only in FP32.
FAULTY = """
import torch
import warpsmith as ws

def forward(*, x, y):
    if x.dtype == torch.float32:
        raise KeyError("no such kernel")
    y.copy_(x.float().softmax(-1) * (1.02 if x.dtype == torch.float16 else 1))

ws.plugins.register("faulty", "softmax", {"softmax_forward": forward}, device="cpu")
"""


@pytest.fixture
def selftest(capsys):
    def run(*flags, status=0):
        assert cli.main(["selftest", *map(str, flags)]) == status
        return "".join(capsys.readouterr())

    return run


def test_the_default_passes_with_only_the_packages_own_dependencies(tmp_path):
    """On every backend that this machine has."""
    done = subprocess.run([sys.executable, "-c", ALONE, "selftest"], capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert f"warpsmith {ws.__version__}" in done.stdout
    assert f"torch {torch.__version__}" in done.stdout
    assert "cpu: CPU; backends: cpu" in done.stdout
    assert set(re.findall(rf"^\w+ +(\w+) +{plan.DEFAULT_CASES} ok", done.stdout, re.M)) == set(op_names())


def test_each_failure_is_reproduced_alone_by_its_line(selftest, tmp_path):
    source = tmp_path / "a faulty plug-in.py"
    source.write_text(FAULTY)
    flags = "--seed", 5, "--cases", 16, "--ops", "softmax", "geglu", "--device", "cpu", "--plugin", source
    printed = selftest(*flags, status=1)
    assert re.search(r"^softmax +softmax +8 ok +4 of 8 FAILED", printed, re.M)
    assert re.search(r"^geglu +geglu +8 ok +-$", printed, re.M)
    failures = re.findall(r"^FAILED .*\n.*\n  warpsmith selftest .*", printed, re.M)
    assert ["KeyError" in failure for failure in failures] == [True, False] * 2
    for failure in failures:
        ws.plugins.unregister("faulty")
        again = selftest(*shlex.split(failure.splitlines()[-1])[2:], status=1)
        assert failure in again
        assert "1 cases in 1 runs" in again


def test_the_report_says_which_backend_really_ran(selftest):
    plugins.register("half")
    plugins.register("never", plugins.declines)
    printed = selftest("--ops", "swiglu", "--cases", 2, "--device", "cpu")
    assert re.search(r"^check +op +cpu +half@cpu +never@cpu$", printed, re.M)
    assert re.search(r"^swiglu +swiglu +2 ok +2 ok \(2 by cpu\+half\) +2 ok \(2 by cpu\)$", printed, re.M)
    assert "plug-in never on cpu: swiglu_forward ran no call" in printed
    assert "nothing was checked" in selftest("--ops", "swiglu", "--cases", 2, "--backends", "never", status=1)


def test_shards_split_the_cases_and_narrowing_does_not_change_them():
    whole = plan.sweep(list(CHECKS), 3, 10_000, (0, 1))
    shards = [plan.sweep(list(CHECKS), 3, 10_000, (number, 16)) for number in range(16)]
    assert len(set(whole)) == 10_000
    assert sorted(job for shard in shards for job in shard) == sorted(whole)
    assert all({job.check for job in shard} == set(CHECKS) for shard in shards)
    assert set(plan.sweep(plan.chosen_checks(["grouped_mm"], ["moe"]), 3, 50, (0, 1))) < set(whole)


def test_a_case_follows_from_its_name_alone_and_leaves_no_trace(monkeypatch):
    def drawn(seed):
        return runner.run_case(plan.Job(seed, "gate", 1), plan.Target("cpu", torch.device("cpu")))

    first = drawn(1)
    monkeypatch.setenv("WARPSMITH_BACKEND", "unknown")
    monkeypatch.setenv("WARPSMITH_SM_COUNT", "nonsense")
    state, variables = torch.manual_seed(99).get_state(), dict(os.environ)
    assert drawn(1) == first
    assert first.failure is None
    assert drawn(2).arguments != first.arguments
    assert torch.equal(torch.get_rng_state(), state)
    assert os.environ == variables


def test_a_device_that_takes_no_more_calls_is_reported_once(selftest, monkeypatch):
    plugins.register("fatal", lambda **_: 1 / 0)
    monkeypatch.setattr(runner, "is_alive", lambda _: False)
    printed = selftest("--ops", "swiglu", "--backends", "fatal", status=1)
    assert "cpu takes no more calls. For the rest, add --skip swiglu" in printed
    assert f"{plan.DEFAULT_CASES} runs, of which 0 passed and 1 failed" in printed


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--ops rmsnorm", "--ops has 'rmsnorm', expected one of: adamw, "),
        ("--backends tpu", "--backends has 'tpu', expected one of: cpu"),
        ("--case rope", "--case is 'rope', expected a check and a number, such as rope/7"),
        ("--case robe/1", "--case has 'robe', expected one of: rms_norm, "),
        ("--ops rope --skip rope", "--skip leaves no check"),
        ("--plugin missing.py", "--plugin missing.py: "),
    ],
)
def test_bad_flags_are_named(selftest, flags, message):
    assert message in selftest(*flags.split(), status=1)


def test_a_shard_past_the_last_is_refused(selftest, capsys):
    with pytest.raises(SystemExit):
        selftest("--shard", "16/16")
    assert "expected I/N with I from 0 to N - 1" in capsys.readouterr().err
