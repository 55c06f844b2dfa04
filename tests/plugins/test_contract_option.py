"""`pytest --plugin`, on plug-ins that must fail it and on the Triton example, which must pass."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]


def contract(plugin, selection, **environment):
    """The exit status, the count of tests by outcome, and the output."""
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/ops/test_contract.py"]
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    run = subprocess.run(
        [*command, f"--plugin={plugin}", "-k", selection],
        cwd=ROOT,
        env=inherited | environment,
        text=True,
        capture_output=True,
    )
    counts = re.findall(r"(\d+) (passed|failed|skipped|error)", run.stdout.splitlines()[-1])
    return run.returncode, {outcome: int(count) for count, outcome in counts}, run.stdout


@pytest.mark.parametrize(
    ("forward", "outcome", "line"),
    [
        ("declines", "skipped", "swiglu: swiglu_forward FAILED: it ran no call"),
        ("lambda y, gate, **_: y.copy_(gate) is None or None", "failed", "elements are off"),
    ],
    ids=["declines everything", "wrong"],
)
def test_a_bad_plugin_does_not_pass(forward, outcome, line, tmp_path):
    (tmp_path / "bad.py").write_text(f"from support.plugins import *\nregister(forward={forward})")
    status, counts, output = contract(tmp_path / "bad.py", "test_small_shapes and fp32 and 37")
    assert (status, counts) == (1, {outcome: 2}), output
    assert line in output


def test_the_triton_example_passes_in_tritons_interpreter(examples):
    pytest.importorskip("triton")
    # The interpreter is slow, so this is a sample. A GPU runs it all.
    selection = "swiglu and (test_small_shapes and fp16 and 1031 or test_any_rank and 4 or test_negated)"
    status, counts, output = contract(examples / "triton_swiglu.py", selection, TRITON_INTERPRET="1")
    assert status == 0, output
    assert counts.keys() == {"passed"}, output


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_the_triton_example_keeps_the_contract_on_a_gpu(examples):
    status, counts, output = contract(examples / "triton_swiglu.py", "")
    assert (status, counts["passed"] > 100) == (0, True), output
