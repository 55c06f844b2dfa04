"""What the benchmark does and records. No test looks at how long anything took."""

import dataclasses
import json
import os
import runpy
from pathlib import Path

import pytest
import torch

import warpsmith as ws
from warpsmith.backends import op_names
from warpsmith.bench import experts, grouped, layer, ops, quant, report, step, timing, wide
from warpsmith.bench.step import Training
from warpsmith.bench.timing import Contender, Setting, race
from warpsmith.bench.workloads import WORKLOADS
from warpsmith.layers import reuse


@pytest.fixture
def bench(warpsmith):
    return lambda *flags, **options: warpsmith("bench", *flags, "--small", "--repeats", 2, **options)


def records(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def test_every_suite_writes_records_and_a_plot(bench, device):
    ws.set_backend(None)
    printed = bench("ops", "tokens", "--peers", "eager", "--device", device, "--out", "a.jsonl")
    bench("sweep", "host", "--ops", "rms_norm", "--peers", "--device", device, "--out", "b.jsonl")
    dtype = "fp32" if str(device) == "cpu" else "bf16"  # Many CPUs have no fast bf16 matmul.
    bench("step", "--peers", "eager", "--dtype", dtype, "--device", device, "--out", "c.jsonl")
    written = records("a.jsonl") + records("b.jsonl") + records("c.jsonl")
    assert {record["suite"] for record in written} == {"ops", "sweep", "tokens", "host", "step"}
    assert {record["op"] for record in written if record["suite"] == "ops"} == {
        *WORKLOADS,
        "linear_cross_entropy x4",
        "linear_jsd x4",
    }
    assert {record["op"] for record in written if record["suite"] == "step"} == {"tiny", "tiny-moe"}
    assert {record["contender"] for record in written} == {
        "warpsmith",
        "warpsmith accumulator",
        "warpsmith, our AdamW",
        "eager",
        "copy",
    }
    for record in written:
        assert record["p10_ms"] <= record["median_ms"] <= record["p90_ms"]
        assert record["versions"]["torch"] == torch.__version__
        assert record["device"] in printed
        assert record.get("correct", True)
        assert bool(record.get("backend")) == report.is_ours(record["contender"])
    assert Path("a.png").read_bytes().startswith(b"\x89PNG")


def test_the_moe_suites_check_every_contender(bench, device):
    ws.set_backend(None)
    printed = bench("grouped", "few", "routing", "moe", "--peers", "eager", "--device", device, "--out", "a.jsonl")
    written = [record for record in records("a.jsonl") if record["contender"] != "copy"]
    passes = {"forward", "forward x4", "input gradient", "weight gradient", "all three", "all three x4"}
    expected = {
        "grouped": passes,
        "few": {"all active", "a quarter active"},
        "routing": {"gate", "expert_mapping", "expand", "reduce"},
        "moe": {"moe", "moe x4"},
    }
    assert {(record["suite"], record["op"], record["contender"]) for record in written} == {
        (suite, op, contender)
        for suite, names in expected.items()
        for op in names
        for contender in ["warpsmith", "eager"] + ["warpsmith scatter"] * (suite == "moe")
    }
    for record in written:
        assert record["correct"]
        assert bool(record.get("backend")) == (record["contender"] != "eager")
    assert "Geometric means" in printed
    assert Path("a.png").read_bytes().startswith(b"\x89PNG")


def test_the_attention_suite_checks_every_contender(bench, device):
    ws.set_backend(None)
    bench("attention", "--peers", "eager", "--device", device, "--out", "a.jsonl")
    written = records("a.jsonl")
    assert [record["shape"][-1] for record in written if record["contender"] == "warpsmith"] == [1, 3]
    assert "sdpa" in {record["contender"] for record in written}
    assert all(record["correct"] for record in written)


def test_the_engram_and_mhc_suites_check_every_contender(bench, device):
    ws.set_backend(None)
    bench("engram", "mhc", "--peers", "eager", "--device", device, "--out", "a.jsonl")
    written = [record for record in records("a.jsonl") if record["contender"] != "copy"]
    expected = {
        "engram": {"engram_gate", "engram_gate backward", "engram"},
        "mhc": {"mhc_apply", "mhc_post", "mhc_recompute", "mhc_round"},
    }
    assert {(record["suite"], record["op"].removesuffix(" x4"), record["contender"]) for record in written} == {
        (suite, op, contender)
        for suite, names in expected.items()
        for op in names
        for contender in ["warpsmith", "eager"] + ["warpsmith sparse"] * (op == "engram")
    }
    for record in written:
        assert record["correct"]
        assert bool(record.get("backend")) == (record["contender"] != "eager")
    assert Path("a.png").read_bytes().startswith(b"\x89PNG")


def test_the_quantized_suites_check_every_contender(bench, device):
    ws.set_backend(None)
    flags = ("--precisions", "fp8", "nvfp4", "--peers", "--device", device)
    assert "fp8 forward x4              warpsmith floats" in bench(
        "scaled", "fp4", "moe", *flags, "--out", "a.jsonl"
    )
    races = {}
    for record in records("a.jsonl"):
        races.setdefault(record["op"], {})[record["contender"].removeprefix("warpsmith").strip()] = None
        assert record["contender"] == "copy" or (record["correct"] and record["backend"])
    assert {op: list(contenders) for op, contenders in races.items()} == {
        **{f"{name} {side} gradient": ["", "floats"] for name in ("fp8", "nvfp4") for side in ("input", "weight")},
        **{op: ["", "floats", "row scales"] for op in ("fp8 forward", "fp8 forward x4")},
        "nvfp4 forward": ["", "floats"],
        "nvfp4 weights": ["", "floats", "copy"],
        **{op: ["", "scatter", "fp8", "nvfp4"] for op in ("moe", "moe x4")},
        **{op: ["", "fp8", "nvfp4"] for op in ("moe, casts reused", "moe, casts reused x4")},
    }


def test_a_recipes_layer_reuses_its_casts_only_where_it_says(monkeypatch):
    found = []

    def watched(x, gate_up, *rest, moe=ws.moe, **options):
        if options.get("precision"):
            found.append(any(id(gate_up) in key for key in reuse._entries))
        return moe(x, gate_up, *rest, **options)

    monkeypatch.setattr(ws, "moe", watched)
    setting = Setting(torch.bfloat16, torch.device("cpu"), [], repeats=2)
    for ours, *_ in layer.time_layer(experts.SMALL_LAYERS[0], ["fp8"], setting):
        assert set(found[1:]) == {"reused" in ours["op"]}
        found.clear()


def test_a_recipe_that_drops_some_tokens_is_not_timed(bench, monkeypatch):
    def incomplete(x, *rest, moe=ws.moe, **options):
        y = moe(x, *rest, **options)
        return y * (torch.arange(len(y)) % 16 > 0)[:, None] if "precision" in options else y

    monkeypatch.setattr(ws, "moe", incomplete)
    assert "in warpsmith fp8, so" in bench("moe", "--precisions", "fp8", "--peers", "--device", "cpu", status=1)


def test_a_step_in_a_recipe_is_quantized(bench, device, monkeypatch):
    monkeypatch.setitem(step.PRESETS, "tiny", dataclasses.replace(step.PRESETS["tiny"], batch_size=1, seq_len=32))
    monkeypatch.setattr(step, "_STEPS", 1)
    ws.set_backend(None)
    flags = ("--models", "tiny", "--precisions", "fp8", "--peers", "--device", device, "--out", "a.jsonl")
    bench("step", *flags, "--dtype", "fp32" if str(device) == "cpu" else "bf16")
    plain, fp8, with_head, *_ = records("a.jsonl")
    assert (fp8["contender"], fp8["correct"]) == ("warpsmith fp8", True)
    assert with_head["gradient_error"] > fp8["gradient_error"] > 2 * plain["gradient_error"]


def test_a_job_is_checked_before_it_is_timed(bench, device):
    ws.set_backend(None)
    bench("jobs", "--small", "--peers", "--device", device, "--out", "a.jsonl")
    written = {record["contender"]: record for record in records("a.jsonl")}
    assert list(written) == ["warpsmith", "warpsmith auto"]
    assert all(record["correct"] for record in written.values())
    assert 0 < written["warpsmith"]["gradient_error"] == written["warpsmith auto"]["gradient_error"]


@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
def test_the_quant_suite_checks_every_contender(bench, device, dtype):
    ws.set_backend(None)
    flags = ("--peers", "eager", "tilekernels", "--dtype", dtype, "--device", device)
    assert "TileKernels is left out" in bench("quant", *flags, "--out", "a.jsonl")
    written = records("a.jsonl")
    assert [(record["op"], record["contender"]) for record in written] == [
        (name, contender) for name in quant.CASTS for contender in ("warpsmith", "eager", "copy")
    ]
    assert all(record["correct"] for record in written if record["contender"] != "copy")


@pytest.mark.parametrize(
    ("name", "bytes_each"),
    [
        ("fp8", 2 + 1 + 4 / 128),
        ("mxfp8_both", 2 + 2 * (1 + 1 / 32)),
        ("nvfp4", 2 * 2 + 1 / 2 + 1 / 16),
        ("nvfp4_both", 2 * 2 + 2 * (1 / 2 + 1 / 16)),
        ("back_mxfp4", 1 / 2 + 1 / 32 + 2),
        ("swiglu", 2 + (1 + 4 / 128) / 2),
        ("swiglu_backward", 2 * (1 + 4 / 128) + 1 + 1 + 2 + 12 / 512),
        ("transpose_fp8", 2),
    ],
)
def test_a_casts_traffic_is_the_least(name, bytes_each):
    ((ours, _),) = quant.time_cast(name, (256, 512), Setting(torch.bfloat16, torch.device("cpu"), [], repeats=2))
    assert ours["gb_per_s"] * ours["median_ms"] * 1e6 == pytest.approx(256 * 512 * bytes_each, rel=1e-4)


@pytest.mark.parametrize("name", ["fp8", "mxfp4"])
def test_a_cast_that_drops_part_of_a_row_is_not_timed(bench, monkeypatch, name):
    def incomplete(*args, quantize=ws.quant.quantize, **options):
        y = quantize(*args, **options)
        y.codes[-1, -32:] = 0
        return y

    monkeypatch.setattr(ws.quant, "quantize", incomplete)
    assert f"{name} gave a wrong result" in bench("quant", "--casts", name, "--peers", "--device", "cpu", status=1)


def test_rates_count_real_rows_and_active_weights_alone(monkeypatch):
    seen = []

    def watched(a, b, ends, grouped_mm=ws.grouped_mm):
        seen.append(ends.diff(prepend=ends.new_zeros(1)))
        return grouped_mm(a, b, ends)

    monkeypatch.setattr(ws, "grouped_mm", watched)
    setting, shape = Setting(torch.bfloat16, torch.device("cpu"), [], repeats=2), (8, 20, 32, 16)
    *_, (all_three,) = grouped.time_grouped(shape, setting)
    counts = seen[-1].tolist()
    assert len(set(counts)) > 1
    assert all(14 <= count <= 26 for count in counts)
    assert all_three["tflop_per_s"] * all_three["median_ms"] * 1e9 == pytest.approx(6 * sum(counts) * 32 * 16)

    *_, (quarter, _) = grouped.time_few_rows(shape, setting)
    assert sorted(seen[-1].tolist()) == [0] * 6 + [64] * 2
    assert quarter["gb_per_s"] * quarter["median_ms"] * 1e6 == pytest.approx(2 * 32 * 16 * 2)


def test_means_are_geometric(capsys):
    ours = {"op": "forward", "contender": "warpsmith", "median_ms": 2.0}
    report.print_means([[ours, ours | {"contender": "eager", "median_ms": time}] for time in (1.0, 16.0)])
    assert capsys.readouterr().out.split()[-5:] == ["forward", "eager", "2.000x", "our", "time"]


def test_a_layer_that_computes_less_is_caught(bench, monkeypatch):
    def without_the_weights_gradient(x, gate_up, down, ids, weights, **_options):
        return experts.moe(x, gate_up, down, ids, weights.detach() + 0 * weights)

    monkeypatch.setattr(ws, "moe", without_the_weights_gradient)
    assert "moe gave a wrong result" in bench("moe", "--peers", "--device", "cpu", status=1)


def test_a_sparse_model_without_one_layers_experts_is_not_timed(bench, monkeypatch):
    def broken(model):
        model.model.layers[0].mlp.register_forward_hook(lambda _module, _inputs, y: 0 * y)
        return model

    monkeypatch.setitem(step._VARIANTS, "warpsmith", broken)
    assert "off the stock ones" in bench("step", "--models", "tiny-moe", "--peers", "--device", "cpu", status=1)


def test_a_wide_row_that_is_wrong_is_reported_after_the_others_have_run(bench, monkeypatch):
    def broken(model):
        model.model.layers[0].mlp.register_forward_hook(lambda _module, _inputs, y: 8 * y)
        return model

    monkeypatch.setitem(wide.ROWS, "qwen2", dataclasses.replace(wide.ROWS["qwen2"], patch=broken))
    rows = ["vision", "own-loss", "evaluation", "generate", "train"]
    flags = "--dtype", "fp32", "--device", "cpu", "--out", "a.jsonl"
    assert "qwen2: UsageError: the patched model has" in bench("wide", "--rows", "qwen2", *rows, *flags, status=1)
    written = [(record["op"], record["contender"], record["correct"]) for record in records("a.jsonl")]
    assert written == [(row, contender, True) for row in rows for contender in ("warpsmith", "stock")]


def test_a_suite_names_the_peers_that_it_misses(bench):
    printed = bench("grouped", "--device", "cpu")
    assert "DeepGEMM is left out: it needs a GPU." in printed
    assert "Liger" not in printed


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
    setting = Setting(torch.float32, torch.device("cpu"), [], repeats=3)
    ((_, peer, _),) = ops.time_op(WORKLOADS["swiglu"], (4, 8), setting)
    assert peer["correct"] is False
    assert len(seen) > 3
    assert all(gate.any() and torch.equal(gate, seen[0]) for gate in seen)


def test_a_peer_that_refuses_a_call_is_left_out(monkeypatch, capsys):
    def refusing(x):
        raise RuntimeError("too wide")

    monkeypatch.setattr(ops, "implementations", lambda *_: {"warpsmith": ws.softmax, "peer": refusing})
    (race,) = ops.time_op(WORKLOADS["softmax"], (4, 8), Setting(torch.float32, torch.device("cpu"), [], repeats=2))
    assert [record["contender"] for record in race] == ["warpsmith", "copy"]
    assert "peer is left out of softmax on (4, 8): RuntimeError (too wide)." in capsys.readouterr().out


def test_contenders_take_turns_in_changing_order():
    calls = []
    contenders = [Contender(name, lambda name=name: calls.append(name)) for name in "abc"]
    results = race(contenders, lambda run: run() or float(len(calls) > 3), repeats=9)
    rounds = [tuple(calls[start : start + 3]) for start in range(0, 30, 3)]
    assert all(sorted(order) == ["a", "b", "c"] for order in rounds)
    assert len(set(rounds)) > 2
    assert [result["p10_ms"] for result in results] == [1.0] * 3  # The first round is not counted.


def test_a_steps_lasting_memory_is_the_weights_and_two_moments():
    training = Training.of_preset("tiny", torch.float32, torch.device("cpu"))
    training.steps(training.model, 1)
    assert training.lasting_bytes() == sum(4 * (3 * weight.numel() + 1) for weight in training.model.parameters())


def test_info_says_which_backend_and_why(warpsmith, monkeypatch):
    def rows():
        return {
            words[0]: " ".join(words[1:])
            for words in map(str.split, reversed(warpsmith("info").splitlines()))
            if words
        }

    found = rows()  # The CPU's come first.
    assert all(found[op].startswith("cpu rank 100") for op in op_names())
    monkeypatch.setenv("WARPSMITH_BACKEND_ROPE", "tpu")
    assert rows()["rope"].startswith("none WARPSMITH_BACKEND_ROPE asks for backend 'tpu'")


@pytest.mark.parametrize("fields", [["loss"], ["loss", "balance_loss"]])
def test_loss_curves_are_compared_with_the_first_run(fields, tmp_path, monkeypatch, capsys):
    for name, value in (("a", 2.0), ("b", 2.5)):
        (tmp_path / name).mkdir()
        (tmp_path / name / "metrics.jsonl").write_text((json.dumps(dict.fromkeys(fields, value)) + "\n") * 25)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["loss_curves.py", "a", "b", "--plot", "curves.png"])
    runpy.run_path(str(Path(__file__).parents[2] / "bench" / "loss_curves.py"), run_name="__main__")
    assert [line for line in capsys.readouterr().out.splitlines() if line.startswith("b:")] == [
        f"b: {field.replace('_', ' ')} 2.500 to 2.500; mean gap to the first run 0.5000, or 0.5000 in 20-step means"
        for field in fields
    ]
    assert Path("curves.png").read_bytes().startswith(b"\x89PNG")


def test_extra_memory_counts_results_that_outlive_the_run(monkeypatch):
    held = [100]
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: held[-1])
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda _: max(held))
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda _: None)
    assert timing.extra_bytes(torch.device("cuda"), lambda: held.extend([170, 140])) == 70
