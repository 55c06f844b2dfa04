"""A job's checkpoints: resuming anywhere, exporting, and damage."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from support.models import small_model
from support.ranks import run_ranks
from support.runs import SHORT, assert_follows, checkpoints, command
from warpsmith.train import sharded_trainer, shards
from warpsmith.train.settings import Settings
from warpsmith.usage import UsageError

pytestmark = pytest.mark.usefixtures("run_folder")

STORED = Path(__file__).parent / "stored"


def _train(runs):
    """Also keeps the weights that each run ends with, as DTensor gathers them."""
    train = sharded_trainer.ShardedTrainer.train

    def train_and_gather(trainer, run):
        last = train(trainer, run)
        weights = {
            name: (weight.full_tensor() if isinstance(weight, DTensor) else weight).cpu()
            for name, weight in trainer.model.named_parameters()
        }
        if trainer.job.leads:
            torch.save(weights, run / "weights.pt")
        return last

    sharded_trainer.ShardedTrainer.train = train_and_gather
    shards._FILE_BYTES = 1 << 21
    for name, flags in runs.items():
        command("train", *flags, "--out", name)


def _assert_has_the_weights(folder, run):
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    assert model.config.architectures == [type(model).__name__]
    torch.testing.assert_close(dict(model.named_parameters()), torch.load(f"{run}/weights.pt"), rtol=0, atol=0)
    assert AutoTokenizer.from_pretrained(folder)("ab").input_ids == [97, 98]


@pytest.mark.parametrize(
    ("model", "first", "second"),
    [
        ("tiny-moe", "--grad-accum 2", "--expert-parallel 2"),
        ("tiny", "--grad-accum 4 --tensor-parallel 2", "--tensor-parallel 2"),
    ],
)
def test_resumes_on_other_ranks_and_meshes_and_exports(device, model, first, second):
    place, tolerance = ("--device", device.type), 1e-5 if device.type == "cpu" else 1e-3
    start = (*SHORT, *place, "--steps", 6, "--keep", 3, "--model", model, "--dtype", "fp32", "--batch-size", 2)
    runs = {"two": (*start, *first.split()), "two again": (*place, "--resume", "two/checkpoint-000002")}
    run_ranks(_train, 2, device.type, runs=runs)
    assert_follows("two again", "two", tolerance)
    run_ranks(_train, 4, device.type, runs={"four": (*runs["two again"], *second.split())})
    assert_follows("four", "two", tolerance)
    command("train", *place, "--resume", "four/checkpoint-000004", "--out", "plain")
    assert_follows("plain", "two", tolerance, steps=2)

    for run in ("two", "four"):
        command("export", run, "--out", f"models/{run}")
        assert not {"shards", "training_state.json"} & {path.name for path in Path("models", run).iterdir()}
        _assert_has_the_weights(f"models/{run}", run)
        _assert_has_the_weights(f"{run}/checkpoint-000006", run)
    assert "exists, expected a new or empty folder" in command("export", "two", "--out", "four", status=1)
    command("export", "plain", "--out", "models/plain")
    assert checkpoints("models") == ["four", "plain", "two"]
    torch.testing.assert_close(
        load_file("models/plain/model.safetensors"), load_file("plain/checkpoint-000006/model.safetensors")
    )


def test_a_folder_model_keeps_its_buffers_dtypes_and_random_numbers():
    for family, options in (("deepseek_v3", {}), ("llama", {"attention_dropout": 0.3})):
        model = small_model(family, **options)
        model.resize_token_embeddings(300, mean_resizing=False)
        model.generation_config.max_new_tokens = 7
        model.save_pretrained(family)
    start = (*SHORT, "--device", "cpu", "--tokenizer", "bytes", "--batch-size", 2)
    sparse = (*start, "--model", "deepseek_v3", "--dtype", "bf16")
    run_ranks(_train, 2, runs={"sparse": sparse, "dropout": (*start, "--model", "llama")})
    run_ranks(_train, 1, runs={"again": ("--device", "cpu", "--resume", "dropout/checkpoint-000002")})
    assert_follows("again", "dropout", steps=2)

    command("train", *sparse, "--grad-accum", 2, "--steps", 1, "--out", "plain")
    ours, plain = (load_file(next(Path(run).glob("*/model.safetensors"))) for run in ("sparse", "plain"))
    assert {name: ours[name].dtype for name in ours} == {name: plain[name].dtype for name in plain}
    bias = "model.layers.1.mlp.gate.e_score_correction_bias"
    assert torch.equal(ours[bias], load_file("deepseek_v3/model.safetensors")[bias])
    assert AutoModelForCausalLM.from_pretrained("sparse/checkpoint-000004").generation_config.max_new_tokens == 7


def _stored(version):
    return "--resume", STORED / version / "checkpoint-000002", "--data", STORED / "data.txt", "--device", "cpu"


def test_the_stored_checkpoint_of_each_format_version_resumes():
    """Later releases must keep this passing, with those files unchanged."""
    versions = ("version-1", "version-2")
    run_ranks(_train, 2, runs={f"job {version}": _stored(version) for version in versions})
    for version in versions:
        command("train", *_stored(version), "--out", f"plain {version}")
        assert_follows(f"plain {version}", STORED / version, steps=3)
        assert_follows(f"job {version}", STORED / version, steps=3)


@pytest.mark.ranks(4)
def test_ranks_that_cannot_share_the_sequences_of_a_step_are_refused():
    printed = command("train", *_stored("version-1"), "--out", "run", status=1)
    assert printed.count("takes 6 sequences a step, which 4 data ranks cannot share evenly") == 1


@pytest.mark.parametrize(
    ("ranks", "flags", "split"),
    [
        (1, {}, (6, 4)),
        (4, {}, (6, 1)),
        (3, {}, (4, 2)),
        (8, {"batch_size": 6, "grad_accum": 2}, (3, 1)),
        (1, {"batch_size": 12, "grad_accum": 2}, (12, 2)),
        (4, {"grad_accum": 3}, (2, 3)),
        (4, {"batch_size": 4}, None),
        (4, {"grad_accum": 7}, None),
        (4, {"batch_size": 3, "grad_accum": 1}, None),
    ],
)
def test_other_ranks_take_the_same_sequences_in_a_step(ranks, flags, split):
    saved = Settings(batch_size=6, grad_accum=2)
    if split is None:
        with pytest.raises(
            UsageError, match="takes 24 sequences a step, so --batch-size x --grad-accum must now be 6"
        ):
            saved.resumed_with(flags, 2, ranks)
    else:
        assert saved.resumed_with(flags, 2, ranks) == Settings(batch_size=split[0], grad_accum=split[1])


def test_damaged_shards_get_a_message():
    def refusals():
        resumed = command("train", "--resume", "run", "--data", STORED / "data.txt", "--device", "cpu", status=1)
        exported = command("export", "run", "--out", "model", status=1)
        assert not Path("model").exists()
        assert resumed.partition(":")[2].partition("(")[2] == exported.partition(":")[2].partition("(")[2]
        assert "is damaged" in resumed
        return resumed

    shutil.copytree(STORED / "version-2", "run")
    shard = min(Path("run/checkpoint-000002/shards").iterdir())
    assert {path.suffix for path in Path("run/checkpoint-000002").rglob("*.*")} == {".json", ".safetensors"}
    whole = shard.read_bytes()
    shard.write_bytes(whole[:-1])
    assert f"shards/{shard.name} has {len(whole) - 1} bytes, expected {len(whole)}" in refusals()
    shard.write_bytes(bytes(len(whole)))
    assert "header" in refusals()
    shard.unlink()
    assert f"shards/{shard.name} is missing" in refusals()
    state = Path("run/checkpoint-000002/training_state.json")
    state.write_text(json.dumps(json.loads(state.read_text()) | {"file_sizes": {}}))
    assert "elements of" in refusals()
