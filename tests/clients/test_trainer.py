"""transformers' Trainer."""

import copy

import pytest
import torch
import torch.nn.functional as F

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
