"""transformers' Trainer."""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
from transformers import TrainerCallback

import warpsmith as ws
from support.clients import MICRO_BATCHES, STEPS, assert_same_logs, assert_trainers_agree, make_trainer
from support.models import small_model
from warpsmith.selftest.compare import assert_identical

FUSED = STEPS * MICRO_BATCHES


@pytest.mark.parametrize(
    ("options", "fused_losses"),
    [
        ({"eval_strategy": "steps", "eval_steps": 2}, FUSED + 2),
        ({"gradient_checkpointing": True}, FUSED),
        ({"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": True}}, FUSED),
        ({"neftune_noise_alpha": 5.0}, FUSED),
        ({"label_smoothing_factor": 0.1}, 0),
    ],
    ids=["evaluation", "checkpointing", "reentrant", "neftune", "smoothing"],
)
def test_accumulates_uneven_batches_as_stock(options, fused_losses, device, tmp_path):
    _, calls = assert_trainers_agree(small_model(device=device), lambda m: make_trainer(m, tmp_path, **options))
    assert calls["linear_cross_entropy"] == fused_losses
    # On a GPU no FP32 pass is planned, so a layer is several nodes.
    assert calls["layer_backward"] == (2 if device.type == "cpu" else 6) * FUSED


def test_a_mixture_of_experts_with_its_balance_loss(device, tmp_path):
    model = small_model("qwen3_moe", device, output_router_logits=True)
    _, calls = assert_trainers_agree(model, lambda m: make_trainer(m, tmp_path, eval_strategy="epoch"))
    assert calls["linear_cross_entropy"] == FUSED + 1  # The evaluation's.


def test_mixed_precision(device, tmp_path):
    _, calls = assert_trainers_agree(
        small_model(device=device), lambda m: make_trainer(m, tmp_path, bf16=True), 0.03
    )
    assert calls["linear_cross_entropy"] == FUSED


def test_compute_metrics_gets_the_logits(device, tmp_path):
    def metrics(prediction):
        labelled = prediction.predictions[prediction.label_ids != -100]
        return {"spread": labelled.std(), "width": prediction.predictions.shape[-1]}

    trainer, _ = assert_trainers_agree(
        small_model(device=device),
        lambda model: make_trainer(model, tmp_path, {"compute_metrics": metrics}, eval_strategy="epoch"),
    )
    assert any("eval_spread" in entry for entry in trainer.state.log_history)


def test_compute_loss_func_gets_the_logits(tmp_path):
    def loss(outputs, labels, num_items_in_batch):
        return F.cross_entropy(outputs.logits[:, :-1].mT, labels[:, 1:], reduction="sum") / num_items_in_batch

    assert_trainers_agree(small_model(), lambda model: make_trainer(model, tmp_path, {"compute_loss_func": loss}))


@pytest.mark.parametrize(("side", "padding_label"), [("left", -100), ("right", 0)])
def test_label_smoothing_may_read_padding(side, padding_label, tmp_path):
    def make(model):
        trainer = make_trainer(model, tmp_path, label_smoothing_factor=0.1, eval_strategy="epoch")
        trainer.data_collator.tokenizer.padding_side, trainer.data_collator.label_pad_token_id = side, padding_label
        for row in (*trainer.train_dataset, *trainer.eval_dataset):
            row["labels"] = row["input_ids"]
        return trainer

    assert_trainers_agree(small_model(), make)


@pytest.mark.parametrize("spoils", ["before", "in place", "afresh"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_loss_that_is_not_finite_is_left_out_of_the_logs(spoils, value, device, tmp_path):
    """It is spoilt before the backward pass or after it, as a subclass might. The gradients stay finite."""

    def make(model):
        trainer = make_trainer(model, tmp_path)
        compute_loss, training_step = trainer.compute_loss, trainer.training_step

        def addend(stage):
            return value if trainer.state.global_step == 1 and spoils == stage else 0

        def step(*args, **kwargs):
            loss = training_step(*args, **kwargs)
            assert type(loss) is torch.Tensor
            if trainer.state.global_step != 1 or spoils == "before":
                return loss
            return loss.add_(value) if spoils == "in place" else loss + value

        trainer.compute_loss = lambda *args, **kwargs: compute_loss(*args, **kwargs) + addend("before")
        trainer.training_step = trainer.own_step = step
        return trainer

    trainer, _ = assert_trainers_agree(small_model(device=device), make)
    assert [entry["loss"] > 0 for entry in trainer.state.log_history[:STEPS]] == [True, False, True]
    assert trainer.training_step is trainer.own_step
    assert "backward" not in vars(trainer.accelerator)


@pytest.mark.parametrize("is_patched", [True, False])
def test_the_update_is_launched_without_a_wait_for_the_backward_pass(is_patched, gpu, tmp_path):
    model = small_model("llama", gpu, torch.bfloat16)
    trainer = make_trainer(ws.patch(model) if is_patched else model, tmp_path, gradient_accumulation_steps=1)
    training_step, callback = trainer.training_step, TrainerCallback()

    def step(*args, **kwargs):
        loss = training_step(*args, **kwargs)
        torch.cuda.set_sync_debug_mode("error")
        return loss

    callback.on_step_end = lambda *_, **__: torch.cuda.set_sync_debug_mode("default")
    trainer.training_step = step
    trainer.add_callback(callback)
    try:
        with contextlib.nullcontext() if is_patched else pytest.raises(RuntimeError, match="synchronizing"):
            trainer.train()
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_models_unwrap_as_ever_during_training(tmp_path):
    utils, model = pytest.importorskip("accelerate.utils.other"), ws.patch(small_model())
    stock, trainer, callback = utils.has_compiled_regions, make_trainer(model, tmp_path), TrainerCallback()
    partly = torch.nn.Sequential(torch.compile(torch.nn.Identity()))
    models = [model, partly, torch.compile(model), utils.compile_regions(small_model())]

    def unwrapped():
        unwrap = trainer.accelerator.unwrap_model
        return [unwrap(each, keep_torch_compile=keeps) for each in models for keeps in (True, False)]

    expected, found = unwrapped(), []
    callback.on_step_end = lambda *_, **__: found.append(unwrapped())
    trainer.add_callback(callback)
    trainer.train()
    assert found == [expected] * STEPS
    assert expected[-1] is not models[-1]
    assert utils.has_compiled_regions is stock


def test_resumes_to_the_same_bits(tmp_path):
    options = {"optim": "adamw_torch", "learning_rate": 1e-3, "save_strategy": "steps", "save_steps": 1}
    whole = make_trainer(ws.patch(small_model()), tmp_path / "whole", **options)
    whole.train()
    resumed = make_trainer(ws.patch(small_model()), tmp_path / "resumed", **options)
    resumed.train(str(tmp_path / "whole/checkpoint-1"))
    assert_identical(resumed.model.state_dict(), whole.model.state_dict())
    assert "" in ws.patch_report(resumed.model).replaced


def test_torch_compile_in_mixed_precision(tmp_path, monkeypatch):
    torch.compiler.reset()
    model = small_model(num_hidden_layers=1)
    eager = make_trainer(ws.patch(copy.deepcopy(model)), tmp_path, bf16=True)
    eager.train()
    graphs, compile_ = [], torch.compile

    def backend(graph, _inputs):
        graphs.append(graph.code)
        return graph

    monkeypatch.setattr(torch, "compile", lambda model, **_: compile_(model, backend=backend, dynamic=True))
    monkeypatch.setenv("ACCELERATE_DYNAMO_BACKEND", "eager")  # torch_compile=True would turn TF32 on for good.
    compiled = make_trainer(ws.patch(model), tmp_path, bf16=True)
    compiled.train()
    assert_same_logs(compiled, eager)
    assert any("add_rms_norm" in code and "linear_cross_entropy" in code for code in graphs)
