"""TRL's trainers, which put a chunked head of their own around the model's forward."""

import copy
import importlib
import sys
from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM

import warpsmith as ws
from support.clients import (
    MICRO_BATCHES,
    STEPS,
    OpCounts,
    assert_trainers_agree,
    settings,
    small_tokenizer,
    uneven_rows,
)
from support.lora import overall_error
from support.models import VOCABULARY, are_unmade, loss_and_gradients, small_batch, small_model
from support.runs import chat
from support.steps import layer_runs
from warpsmith.hf import trl as seams
from warpsmith.layers.decoder import DecoderLayer
from warpsmith.selftest.compare import assert_identical, relative_error

trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")


def sft_trainer(model, folder, trainer_options=None, **options):
    args = trl.SFTConfig(**settings(folder, model.device, eval_strategy="epoch", **{"max_length": 40} | options))
    rows = datasets.Dataset.from_list(uneven_rows())
    return trl.SFTTrainer(
        model,
        args,
        train_dataset=rows,
        eval_dataset=rows,
        processing_class=small_tokenizer(),
        **trainer_options or {},
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"loss_type": "dft", "gradient_checkpointing": False},
        {"packing": True, "per_device_train_batch_size": 1},
        {"padding_free": True, "max_length": None},
        {"label_smoothing_factor": 0.1},
        {"gradient_checkpointing_kwargs": {"selective": True}},
    ],
    ids=["nll", "dft", "packing", "padding-free", "smoothing", "selective-checkpointing"],
)
def test_sft_logs_the_stock_metrics(options, device, tmp_path):
    model = small_model(device=device)
    likely = torch.arange(VOCABULARY, device=device) >= VOCABULARY - 3  # So that it is often right.
    model.lm_head.bias = torch.nn.Parameter(4.0 * likely)
    trainer, calls = assert_trainers_agree(model, lambda m: sft_trainer(m, tmp_path, **copy.deepcopy(options)))
    logged = {name: value for entry in trainer.state.log_history for name, value in entry.items()}
    assert logged["entropy"] > 0
    assert logged["mean_token_accuracy"] > 0
    assert logged["eval_mean_token_accuracy"] > 0
    assert calls["layer_backward"] > 0
    assert calls["linear_cross_entropy"] >= STEPS * MICRO_BATCHES
    assert ws.patch_report(trainer.model).replaced[""] == "linear_logprobs for TRL"


@pytest.mark.parametrize("packing", [False, True])
def test_sft_on_the_assistants_turns_alone(packing, device, tmp_path):
    tokenizer = small_tokenizer()
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role[0] }}:{% if m.role == 'user' %}{{ m.content }}<end>{% else %}"
        "{% generation %}{{ m.content }}<end>{% endgeneration %}{% endif %}{% endfor %}"
    )
    rows = datasets.Dataset.from_list([chat("say" * n, "ab" * n, "more", "c", "bye") for n in range(1, 7)])

    def make(model):
        args = trl.SFTConfig(**settings(tmp_path, device, assistant_only_loss=True, packing=packing, max_length=90))
        return trl.SFTTrainer(model, args, train_dataset=rows, processing_class=tokenizer)

    trainer, calls = assert_trainers_agree(small_model(device=device), make)
    batch = next(iter(trainer.get_train_dataloader()))
    assert set(tokenizer.decode(batch["labels"][batch["labels"] > 0])) == set("abc")
    assert calls["linear_cross_entropy"] > 0


def test_sft_of_a_mixture_of_experts(device, tmp_path):
    trainer, _ = assert_trainers_agree(small_model("mixtral", device), lambda model: sft_trainer(model, tmp_path))
    assert trainer.state.log_history[0]["aux_loss"] > 0


def test_sft_with_a_lora_config(device, tmp_path):
    peft = pytest.importorskip("peft")

    def make(model):
        return sft_trainer(model, tmp_path, {"peft_config": peft.LoraConfig(target_modules="all-linear")})

    assert assert_trainers_agree(small_model(device=device), make)[1]["linear_cross_entropy"] > 0


def test_patching_after_the_trainer_is_made(tmp_path):
    def make(model):
        is_patched = bool(ws.patch_report(model).replaced)
        trainer = sft_trainer(ws.unpatch(model), tmp_path)
        if is_patched:
            ws.patch(trainer.model)
        return trainer

    assert assert_trainers_agree(small_model(), make)[1]["linear_cross_entropy"] > 0


def test_unpatch_reaches_under_the_trainers_forward(tmp_path):
    model, batch = small_model(), small_batch()
    expected = loss_and_gradients(model, **batch)
    sft_trainer(ws.patch(model), tmp_path)
    assert are_unmade(model(**batch).logits)
    assert_identical(loss_and_gradients(ws.unpatch(model), **batch), expected)


def pairs():
    return [{"prompt": f"{n} is", "chosen": " a number" * n, "rejected": " no word"} for n in range(1, 5)]


def prompts():
    return datasets.Dataset.from_list([{"prompt": f"{n} is"} for n in range(8)])


def dpo_trainer(model, folder, **options):
    args = trl.DPOConfig(**settings(folder, model.device, use_weighting=True))
    return trl.DPOTrainer(model, args=args, train_dataset=datasets.Dataset.from_list(pairs()), **options)


def kto_trainer(model, folder, **options):
    rows = [
        {"prompt": x["prompt"], "completion": x[key], "label": key == "chosen"}
        for x in pairs()
        for key in x
        if key != "prompt"
    ]
    args = trl.KTOConfig(**settings(folder, model.device))
    return trl.KTOTrainer(model, args=args, train_dataset=datasets.Dataset.from_list(rows), **options)


def grpo_trainer(model, folder, cls=trl.GRPOTrainer, **options):
    def reward(completion_ids, **_):
        return [float(sum(ids) % 7) for ids in completion_ids]

    sampling = {"num_generations": 2, "max_completion_length": 4, "temperature": 0.8}
    args = trl.GRPOConfig(**settings(folder, model.device, beta=0.1, **sampling))
    return cls(model, reward, args, prompts(), **options)


def distillation_trainer(model, folder, **options):
    args = trl.DistillationConfig(**settings(folder, model.device, max_completion_length=4, beta=0.3))
    return trl.DistillationTrainer(model, small_model("qwen2", model.device), args, prompts(), **options)


def saved_model(folder, device="cpu", family="llama"):
    """A trainer can build its reference from the folder."""
    small_model(family).save_pretrained(folder / "model")
    return AutoModelForCausalLM.from_pretrained(folder / "model").to(device)


@pytest.mark.parametrize("adapters", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize(
    "make", [dpo_trainer, kto_trainer, grpo_trainer, distillation_trainer], ids=lambda f: f.__name__
)
def test_our_head_gives_the_stock_metrics(make, adapters, device, tmp_path):
    def trainer_of(model):
        config = pytest.importorskip("peft").LoraConfig(target_modules="all-linear", init_lora_weights=False)
        return make(model, tmp_path, processing_class=small_tokenizer(), peft_config=config if adapters else None)

    trainer, calls = assert_trainers_agree(saved_model(tmp_path, device), trainer_of, 1e-3)
    if make is distillation_trainer:
        assert calls["linear_jsd"] == STEPS * MICRO_BATCHES
        assert "linear_jsd for TRL" in ws.patch_report(trainer.model).replaced.values()
    else:
        assert calls["linear_cross_entropy"] >= 2 * STEPS * MICRO_BATCHES  # The reference's too.
        assert adapters or ws.patch_report(trainer.ref_model).replaced[""] == "linear_logprobs for TRL"


@pytest.mark.parametrize("checkpoints", [False, True], ids=["kept", "replayed"])
@pytest.mark.parametrize(("family", "adapters"), [("llama", False), ("llama", True), ("qwen3_moe", False)])
@pytest.mark.parametrize("make", [sft_trainer, dpo_trainer], ids=lambda f: f.__name__)
def test_offloaded_activations(make, family, adapters, checkpoints, device, tmp_path, monkeypatch):
    """TRL lets a saved tensor be unpacked only once. On the CPU it makes its copies all the same."""
    from trl.models.activation_offloading import get_act_offloading_ctx_manager

    monkeypatch.setattr(torch.cpu, "empty_cache", lambda: None, raising=False)
    on_gpu = device.type == "cuda"

    def trainer_of(model):
        config = pytest.importorskip("peft").LoraConfig(target_modules="all-linear", init_lora_weights=False)
        options = {"peft_config": config if adapters else None}
        if make is sft_trainer:
            trainer = make(model, tmp_path, options)
        else:
            trainer = make(model, tmp_path, processing_class=small_tokenizer(), **options)
        trainer.args.gradient_checkpointing = checkpoints
        with mock.patch("torch.accelerator.current_accelerator", return_value=device):
            trainer.maybe_activation_offload_context = get_act_offloading_ctx_manager(
                trainer.model, use_pin_memory=on_gpu, use_streams=on_gpu, min_offload_size=1
            )
        return trainer

    trainer, calls = assert_trainers_agree(saved_model(tmp_path, device, family), trainer_of, 1e-3)
    assert trainer.maybe_activation_offload_context.tensor_id > 0
    assert calls["layer_backward"] > 0
    assert calls["linear_cross_entropy"] > 0


def with_reference_adapter(model, **options):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, **options)
    model = peft.get_peft_model(model, config)
    model.add_adapter("ref", config)
    model.gradient_checkpointing_enable()
    return model.train()


@pytest.mark.parametrize("name", ["ref", None])
@pytest.mark.parametrize(
    "options", [{}, {"use_dora": True}, {"modules_to_save": ["norm"]}], ids=["lora", "dora", "saved"]
)
def test_a_reference_pass_has_pefts_results_and_leaves_no_trace(name, options, monkeypatch):
    model, batch = with_reference_adapter(ws.patch(small_model()), **options), small_batch()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.01 * torch.randn_like(parameter))
    before = loss_and_gradients(model, **batch)
    use_adapter, no_checkpoints = trl.trainer.utils.use_adapter, trl.models.utils.disable_gradient_checkpointing
    with use_adapter(model, name):  # With gradients, this is PEFT's own switch.
        expected = model(**batch).loss.detach()
    if not options:
        monkeypatch.setattr(model.base_model, "set_adapter", None)
        monkeypatch.setattr(model.base_model, "disable_adapter_layers", None)
    with torch.no_grad(), no_checkpoints(model), use_adapter(model, name):
        assert not model.is_gradient_checkpointing
        torch.testing.assert_close(model(**batch).loss, expected)
    assert model.is_gradient_checkpointing
    assert abs(expected - model(**batch).loss) > 1e-3
    assert_identical(loss_and_gradients(model, **batch), before)


class PreparingTrainer(trl.GRPOTrainer):
    def _prepare_inputs(self, batch):
        return super()._prepare_inputs(batch)


@pytest.mark.parametrize("cls", [trl.GRPOTrainer, PreparingTrainer])
def test_keep_groups_puts_a_prompts_answers_in_one_micro_batch(cls, tmp_path):
    def prompts_in_batches(keeps):
        torch.manual_seed(0)
        trainer = grpo_trainer(ws.patch(saved_model(tmp_path)), tmp_path, cls, processing_class=small_tokenizer())
        counts, stock = [], trainer.compute_loss

        def compute_loss(model, inputs, **options):
            counts.append(len(inputs["prompt_ids"].unique(dim=0)))
            return stock(model, inputs, **options)

        trainer.compute_loss = compute_loss
        (ws.keep_groups(trainer) if keeps else trainer).train()
        return set(counts), trainer.state.log_history[0]["grad_norm"]

    (kept, norm), (shuffled, expected) = prompts_in_batches(True), prompts_in_batches(False)
    assert (max(shuffled), kept) == (2, {1})
    assert norm == pytest.approx(expected, rel=1e-4)
    with pytest.raises(TypeError, match="trainer is a SFTTrainer, expected one of TRL's that shuffles"):
        ws.keep_groups(sft_trainer(small_model(), tmp_path))


def test_other_models_keep_trls_head(tmp_path):
    model, reference = ws.patch(small_model()), small_model()
    dpo_trainer(model, tmp_path, ref_model=reference, processing_class=small_tokenizer())
    stock = dpo_trainer(saved_model(tmp_path), tmp_path, processing_class=small_tokenizer())
    with OpCounts() as counts:
        for other in (reference, stock.model, stock.ref_model, ws.unpatch(model)):
            other(**small_batch(), fused_lm_head=True)
    assert not counts.calls


@pytest.mark.parametrize(
    ("family", "options"), [("gemma2", {"attn_logit_softcapping": None}), ("granite", {"logits_scaling": 3.0})]
)
def test_caps_scales_and_every_statistic(family, options, device):
    stock, batch = small_model(family, device, **options), small_batch(device)
    outputs = []
    for model in (ws.patch(copy.deepcopy(stock)), stock):
        trl.trainer.add_fused_lm_head(model, 0.7, outputs=("entropy", "log_sum_sq_probs", "mean_logits", "is_top1"))
        outputs.append(dict(model(**batch, fused_lm_head=True)))
    torch.testing.assert_close(*outputs)


LABELLED = {"some": slice(4, 9), "all": slice(None), "none": slice(0), "first": slice(1), "last": slice(-1, None)}


@pytest.mark.parametrize("name", ["labels", "shift_labels"])
@pytest.mark.parametrize("labelled", LABELLED)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["our head", "its own head"])
def test_the_head_gets_the_labelled_positions_alone(dtype, labelled, name, device, monkeypatch):
    stock, ids = small_model(device=device, dtype=dtype).train(), small_batch(device)["input_ids"]
    labels = torch.full_like(ids, -100)
    labels[:, LABELLED[labelled]] = ids[:, LABELLED[labelled]]
    model, batch = ws.patch(copy.deepcopy(stock)), {"input_ids": ids, name: labels, "fused_lm_head": True}
    for each in (model, stock):
        trl.trainer.add_fused_lm_head(each, outputs=("entropy", "is_top1"))
    torch.testing.assert_close(dict(model(**batch)), dict(stock(**batch)))
    torch.testing.assert_close(
        loss_and_gradients(model, **batch), loss_and_gradients(stock, **batch), atol=1e-5, rtol=1e-4
    )
    monkeypatch.setattr(seam := trl.trainer.utils._ChunkedLogProbFunction, "ours", mock.Mock(wraps=seam.ours))
    model(**batch)
    assert len(seam.ours.call_args.args[0].unique(dim=0)) == (labels[:, name == "labels" :] != -100).sum()


def test_the_head_does_not_wait_for_the_layers(gpu):
    model, batch = ws.patch(small_model("llama", gpu, torch.bfloat16)), small_batch(gpu)
    batch["labels"][:, :3] = -100
    trl.trainer.add_fused_lm_head(model)
    model(**batch, fused_lm_head=True).loss.backward()
    model.model.register_forward_hook(lambda *_: torch.cuda.set_sync_debug_mode("error"))
    try:
        model(**batch, fused_lm_head=True).loss.backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_quantize_head_reaches_trls_head(tmp_path):
    model, results = small_model(), []
    for quantize_head in (False, True):
        sft_trainer(patched := ws.patch(copy.deepcopy(model), "fp8", quantize_head=quantize_head), tmp_path)
        torch.manual_seed(0)
        results.append(patched(**small_batch(), fused_lm_head=True).log_probs)
    assert 1e-4 < relative_error(*results) < 0.1
    assert ws.patch_report(patched).replaced[""] == "linear_logprobs for TRL, in fp8"


def test_an_unknown_release_keeps_its_head_and_is_reported(tmp_path, monkeypatch):
    model, utils = ws.patch(small_model()), sys.modules["trl.trainer.utils"]

    class Newer(utils._ChunkedLogProbFunction.stock):
        @staticmethod
        def forward(ctx, *arguments):
            return Newer.__base__.forward(ctx, *arguments)

    monkeypatch.setattr(utils, "_ChunkedLogProbFunction", Newer)
    assert not seams._replace_function(utils, "_ChunkedLogProbFunction", seams._logprobs)
    sft_trainer(model, tmp_path)
    report = ws.patch_report(model)
    assert "" not in report.replaced
    assert report.left[""] == f"TRL's own head, since warpsmith does not know that of TRL {trl.__version__}"
    assert model(**small_batch(), fused_lm_head=True).loss.isfinite()


def test_the_report_follows_the_head_that_runs(tmp_path):
    model = ws.patch(small_model("gemma2"))
    distillation_trainer(model, tmp_path, processing_class=small_tokenizer()).train()
    assert ws.patch_report(model).left[""].startswith("TRL's own divergence")
    sft_trainer(model, tmp_path)
    assert ws.patch_report(model).replaced[""] == "linear_logprobs for TRL"
    model.train()(small_batch()["input_ids"])  # As GKD, which derives from the SFT trainer, calls it.
    assert "reads whole logits" in ws.patch_report(model).left[""]
    model(**small_batch(), fused_lm_head=True)
    assert ws.patch_report(model.double()).left[""] == "TRL's own head, since its weight is torch.float64"


def test_a_trainer_that_is_imported_after_patch_is_served(monkeypatch):
    ws.patch(small_model())
    name = "trl.trainer.distillation_trainer"
    importlib.import_module(name)
    monkeypatch.setattr(trl.trainer, "distillation_trainer", sys.modules[name])
    monkeypatch.delitem(sys.modules, name)
    assert isinstance(importlib.import_module(name).ChunkedDivergenceFunction, seams._Seam)


@pytest.mark.parametrize("checkpoints", [False, True], ids=["kept", "replayed"])
@pytest.mark.parametrize("family", ["qwen3", "gemma3_text", "qwen3_moe"])
def test_the_last_layer_skips_tokens_that_trls_head_does_not_read(family, checkpoints, device):
    dtype, tolerance = (torch.float32, 1e-5) if device.type == "cpu" else (torch.bfloat16, 0.05)
    stock, batch = small_model(family, device, dtype).train(), small_batch(device)
    batch["labels"] = batch["labels"].masked_fill(torch.arange(batch["labels"].shape[1], device=device) < 6, -100)
    model = ws.patch(copy.deepcopy(stock))
    for each in (model, stock):
        trl.trainer.add_fused_lm_head(each)
        if checkpoints:
            each.gradient_checkpointing_enable()

    def layers_that_skip(**more):
        with layer_runs() as runs:
            actual = loss_and_gradients(model, **batch, fused_lm_head=True, **more)
        assert overall_error(actual, loss_and_gradients(stock, **batch, fused_lm_head=True, **more)) < tolerance
        return [layer.read is not None for run in runs for layer in run.steps(DecoderLayer)]

    assert layers_that_skip() == [False, True]
    assert not any(layers_that_skip(output_hidden_states=True))
    with model.model.register_forward_hook(lambda *_: None):
        assert not any(layers_that_skip())
