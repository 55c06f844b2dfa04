"""What the benchmark does and records. No test looks at how long anything took."""

import json
import os
from pathlib import Path

import pytest
import torch

import warpsmith as ws
from warpsmith.bench import ops
from warpsmith.bench.timing import Contender, race
from warpsmith.bench.workloads import WORKLOADS


@pytest.fixture
def bench(warpsmith):
    return lambda *flags, **options: warpsmith("bench", *flags, "--small", "--repeats", 2, **options)


def records(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def test_every_suite_writes_records_and_a_plot(bench, device):
    ws.set_backend(None)
    printed = bench("ops", "tokens", "step", "--peers", "eager", "--device", device, "--out", "a.jsonl")
    bench("sweep", "host", "--ops", "rms_norm", "--peers", "--device", device, "--out", "b.jsonl")
    written = records("a.jsonl") + records("b.jsonl")
    assert {record["suite"] for record in written} == {"ops", "sweep", "tokens", "host", "step"}
    assert {record["op"] for record in written if record["suite"] == "ops"} == {
        *WORKLOADS,
        "linear_cross_entropy x4",
    }
    assert {record["contender"] for record in written} == {"warpsmith", "eager", "copy"}
    for record in written:
        assert record["p10_ms"] <= record["median_ms"] <= record["p90_ms"]
        assert record["versions"]["torch"] == torch.__version__
        assert record["device"] in printed
        assert record.get("correct", True)
        assert ("backend" in record) == (record["contender"] == "warpsmith")
    assert Path("a.png").read_bytes().startswith(b"\x89PNG")


def test_compares_with_an_earlier_file(bench):
    flags = ("--ops", "swiglu", "--device", "cpu", "--peers", "liger")
    assert "Liger is left out" in bench(*flags, "--out", "a.jsonl")
    assert "expected a new JSON Lines file" in bench(*flags, "--out", "a.jsonl", status=1)
    slow = [record | {"median_ms": 1e12, "device": "Abacus"} for record in records("a.jsonl")]
    Path("a.jsonl").write_text("".join(json.dumps(record) + "\r\n\r\n" for record in slow), encoding="utf-8-sig")
    assert "-100.0% time against the earlier file (which ran on Abacus)" in bench(*flags, "--compare", "a.jsonl")
    Path("b.jsonl").write_text('\n{"op": "swiglu"}')
    assert "b.jsonl, line 2: not a record" in bench(*flags, "--compare", "b.jsonl", status=1)


def test_a_wrong_result_is_not_timed_and_the_run_is_strict(bench, monkeypatch):
    def one_wrong_element(gate, up, swiglu=ws.swiglu):
        assert os.environ["WARPSMITH_STRICT"] == "1"
        y = swiglu(gate, up).clone()
        y[-1, -1] += 5
        return y

    monkeypatch.setattr(ws, "swiglu", one_wrong_element)
    assert "swiglu gave a wrong result" in bench("--ops", "swiglu", "--peers", "--out", "a.jsonl", status=1)
    assert not Path("a.jsonl").exists()
    assert "WARPSMITH_STRICT" not in os.environ


def test_overwritten_inputs_are_restored(monkeypatch):
    seen = []

    def overwriting(gate, up):
        seen.append(gate.detach().clone())
        gate.data.zero_()
        return gate * up

    monkeypatch.setattr(ops, "implementations", lambda *_: {"warpsmith": ws.swiglu, "peer": overwriting})
    ((_, peer, _),) = ops.time_op(WORKLOADS["swiglu"], (4, 8), torch.float32, torch.device("cpu"), [], repeats=3)
    assert peer["correct"] is False
    assert len(seen) > 3
    assert all(gate.any() and torch.equal(gate, seen[0]) for gate in seen)


def test_contenders_take_turns_in_changing_order():
    calls = []
    contenders = [Contender(name, lambda name=name: calls.append(name)) for name in "abc"]
    results = race(contenders, lambda run: run() or float(len(calls) > 3), repeats=9)
    rounds = [tuple(calls[start : start + 3]) for start in range(0, 30, 3)]
    assert all(sorted(order) == ["a", "b", "c"] for order in rounds)
    assert len(set(rounds)) > 2
    assert [result["p10_ms"] for result in results] == [1.0] * 3  # The first round is not counted.


def test_info_says_which_backend_and_why(warpsmith, monkeypatch):
    assert "rms_norm        cpu   rank 100" in warpsmith("info")
    monkeypatch.setenv("WARPSMITH_BACKEND_ROPE", "tpu")
    assert "rope            none  WARPSMITH_BACKEND_ROPE asks for backend 'tpu'" in warpsmith("info")
