"""`apply_liger_kernel_to_<model>` and its kin. tests/hf shows that patching keeps what each family computes."""

import copy
import pickle

import pytest
import torch
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

import warpsmith as ws
from support.families import assert_same_step, specimen
from support.liger import profiled
from support.models import are_unmade, assert_same_training, small_batch, small_model
from warpsmith.liger import transformers as liger
from warpsmith.liger.transformers import _building
from warpsmith.liger.transformers.monkey_patch import MODEL_TYPE_TO_APPLY_LIGER_FN
from warpsmith.selftest.compare import assert_close

NORM, MLP, ATTENTION, LOSS = "model.norm", "model.layers.0.mlp", "model.layers.0.self_attn", ""


def fused(model):
    report = ws.patch_report(model).replaced
    parts = {name for name in (NORM, MLP, LOSS) if name in report}
    return parts | ({ATTENTION} if "rope" in report.get(ATTENTION, "") else set())


EVERYTHING = {NORM, MLP, ATTENTION, LOSS}


@pytest.mark.parametrize(
    ("flag", "part"),
    [("rope", ATTENTION), ("fused_linear_cross_entropy", LOSS), ("rms_norm", NORM), ("swiglu", MLP)],
)
def test_a_part_whose_flag_is_false_stays_stock(flag, part, device):
    stock = small_model(device=device)
    model = copy.deepcopy(stock)
    assert liger.apply_liger_kernel_to_llama(model=model, **{flag: False}) is None
    assert fused(model) == EVERYTHING - {part}
    assert_same_training(stock, model, **small_batch(device))
    assert not fused(small_model())


def test_flags_by_position():
    model = small_model()
    liger.apply_liger_kernel_to_llama(False, False, True, False, True, model)
    assert fused(model) == {LOSS, MLP}


def test_swiglu_covers_the_experts_and_is_off_for_gpt_oss():
    model = small_model("gpt_oss")
    liger.apply_liger_kernel_to_gpt_oss(model=model)
    assert f"{MLP}.experts" not in ws.patch_report(model).replaced
    liger.apply_liger_kernel_to_gpt_oss(model=model, swiglu=True)
    assert f"{MLP}.experts" in ws.patch_report(model).replaced


@pytest.mark.parametrize("model_type", MODEL_TYPE_TO_APPLY_LIGER_FN)
def test_every_entry_point_passes_its_flags_to_patch(model_type, monkeypatch):
    assert model_type in CONFIG_MAPPING_NAMES
    calls = []
    monkeypatch.setattr(ws, "patch", lambda model, leave: calls.append(set(leave)))
    model, entry_point = torch.nn.Module(), MODEL_TYPE_TO_APPLY_LIGER_FN[model_type]
    assert pickle.loads(pickle.dumps(entry_point)) is getattr(liger, entry_point.__name__)
    for value in (True, False):
        flags = dict.fromkeys(("rope", "rms_norm", "layer_norm", "swiglu", "geglu", "relu_squared"), value)
        liger._apply_liger_kernel(
            model_type, model=model, cross_entropy=False, fused_linear_cross_entropy=value, **flags
        )
    assert calls[0] <= ({"layer_norm", "loss"} if model_type == "pixtral" else {"layer_norm"})
    assert calls[1] == {"rope", "rms_norm", "layer_norm", "mlp", "experts", "loss"}


@pytest.mark.parametrize("extra", [{}, {"num_items_in_batch": torch.tensor(50)}])
def test_plain_cross_entropy_keeps_the_logits(device, extra):
    stock, batch = small_model(device=device), small_batch(device) | extra
    model, torchs = copy.deepcopy(stock), torch.nn.functional.cross_entropy
    liger.apply_liger_kernel_to_llama(cross_entropy=True, fused_linear_cross_entropy=False, model=model)
    assert torch.nn.functional.cross_entropy is torchs
    assert_same_training(stock, pickle.loads(pickle.dumps(model)), **batch)
    with profiled() as profile:
        output = model.bfloat16()(**batch)
    assert "warpsmith::cross_entropy" in {event.name for event in profile.events()}
    assert_close(output.loss, stock.loss_function(output.logits, vocab_size=output.logits.shape[-1], **batch))
    assert output.loss.dtype == torch.float32
    stock.load_state_dict(model.state_dict())
    assert_close(model.double()(**batch).loss, stock.double()(**batch).loss)
    liger.apply_liger_kernel_to_llama(model=model.float())
    assert fused(model) == EVERYTHING


def test_plain_cross_entropy_leaves_a_custom_loss():
    model = small_model()
    custom = model.loss_function = lambda logits, **_: logits.sum()
    liger.apply_liger_kernel_to_llama(cross_entropy=True, fused_linear_cross_entropy=False, model=model)
    assert model.loss_function is custom


def test_without_a_model_it_holds_for_those_built_afterwards(device, tmp_path):
    before = small_model(device=device)
    before.save_pretrained(tmp_path)
    liger.apply_liger_kernel_to_llama(rms_norm=False)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path).to(device).train()
    assert fused(loaded) == fused(LlamaForCausalLM(before.config)) == EVERYTHING - {NORM}
    assert_same_training(before, loaded, **small_batch(device))
    assert not loaded.use_kernels  # Later releases of transformers turn Hub kernels on.
    assert not fused(before)
    assert not fused(small_model("qwen2"))
    assert not fused(ws.unpatch(loaded))
    liger._apply_liger_kernel("llama", unknown=1)
    assert fused(small_model()) == EVERYTHING


@pytest.mark.parametrize("name", ["granite", "gemma3", "llava", "nemotron", "qwen3_moe", "qwen3_5_text"])
def test_other_families_built_afterwards(name, device):
    stock, batch = specimen(name, device)
    liger._apply_liger_kernel(stock.config.model_type)
    model, _ = specimen(name, device)
    model.load_state_dict(stock.state_dict())
    assert "model.layers.0.input_layernorm" in {
        name.replace("language_model.", "") for name in ws.patch_report(model).replaced
    }
    assert are_unmade(model(**batch).logits) == (name != "granite")
    assert_same_step(stock, model, batch)


def test_a_model_derived_from_the_family_is_patched_too():
    class Config(LlamaConfig):
        model_type = "derived"

    liger.apply_liger_kernel_to_llama()
    sizes = {"hidden_size": 32, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    assert fused(LlamaForCausalLM(Config(vocab_size=8, **sizes))) == EVERYTHING


def test_a_device_map_wraps_the_patched_forwards(tmp_path):
    pytest.importorskip("accelerate")
    stock, batch = small_model().eval(), small_batch()
    stock.save_pretrained(tmp_path)
    places = {"model.layers.1": "disk", "lm_head": "cpu"}
    places |= {f"model.{name}": "cpu" for name in ("embed_tokens", "layers.0", "norm", "rotary_emb")}
    model = liger.AutoLigerKernelForCausalLM.from_pretrained(
        tmp_path, device_map=places, offload_folder=tmp_path / "offloaded"
    )
    with torch.no_grad(), profiled() as profile:
        assert_close(model(**batch).logits, stock(**batch).logits, ulps=32)
    assert {"warpsmith::rms_norm", "warpsmith::rope"} <= {event.name for event in profile.events()}


def test_the_auto_class_patches_what_it_builds_and_nothing_else(tmp_path):
    stock = small_model()
    stock.save_pretrained(tmp_path)
    model = liger.AutoLigerKernelForCausalLM.from_pretrained(tmp_path, swiglu=False, attn_implementation="eager")
    assert type(model) is LlamaForCausalLM
    assert model.config._attn_implementation == "eager"
    assert fused(model) == EVERYTHING - {MLP}
    assert_same_training(stock, model.train(), **small_batch())
    assert fused(liger.AutoLigerKernelForCausalLM.from_config(stock.config, rope=False)) == EVERYTHING - {ATTENTION}
    with pytest.raises(ValueError, match="cannot both be True"):
        liger.AutoLigerKernelForCausalLM.from_config(stock.config, cross_entropy=True)
    assert not fused(small_model())


def test_the_underscore_functions_drop_unknown_keywords_and_log_unknown_types(caplog):
    model = small_model("qwen3")
    liger._apply_liger_kernel_to_instance(model=model, rope=False, geglu=False, unknown=1)
    assert fused(model) == EVERYTHING - {ATTENTION}
    liger._apply_liger_kernel("gpt2")
    liger._apply_liger_kernel_to_instance(torch.nn.Linear(1, 1))
    assert "no entry point for model type 'gpt2'" in caplog.text
    assert "no entry point for model type None" in caplog.text


def test_bad_arguments_change_nothing():
    with pytest.raises(ValueError, match="cross_entropy and fused_linear_cross_entropy cannot both be True"):
        liger.apply_liger_kernel_to_llama(cross_entropy=True)
    with pytest.raises(TypeError, match="geglu"):
        liger.apply_liger_kernel_to_llama(geglu=True)
    with pytest.raises(TypeError, match="model is a str"):
        liger.apply_liger_kernel_to_llama(model="llama")
    assert not _building._lasting


@pytest.mark.parametrize("options", [{}, {"skip_logits": False}], ids=str)
def test_shift_labels_alone_give_a_loss(options):
    model, batch = small_model(), small_batch()
    expected = model(**batch).loss
    shifted = {"input_ids": batch["input_ids"], "shift_labels": batch["labels"].roll(-1, 1)}
    shifted["shift_labels"][:, -1] = -100
    assert ws.patch(model)(**shifted, **options).loss is None  # As in the stock model.
    liger.apply_liger_kernel_to_llama(model=model)
    torch.testing.assert_close(model(**shifted, **options).loss, expected)
