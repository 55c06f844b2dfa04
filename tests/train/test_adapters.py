"""LoRA, quantized bases, and exports."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM, PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import warpsmith as ws
from support.checkpoints import write_quantized
from support.runs import command, losses, write_4_bit_model, write_model

IDS = torch.tensor([list(b"the assert statement")])


def _lose(file, part):
    save_file({name: x.clone() for name, x in load_file(file).items() if part not in name}, file, {"format": "pt"})


def _dtypes(file):
    return {weight.dtype for weight in load_file(file).values()}


def test_adapters_learn_resume_and_export(train, device):
    base = write_model("model")
    flags = ("--model", "model", "--eval-share", 0.1, "--lr", 0.01, "--steps", 4, "--save-every", 2)
    flags += ("--device", device, "--deterministic")
    assert "of them in adapters of rank 4" in train(*flags, "--lora", 4, "--out", "run")
    assert losses("run", "eval_loss")[-1] < losses("run", "initial_eval_loss")[0] - 0.1
    command("train", "--resume", "run/checkpoint-000002", "--out", "again", "--device", device)
    assert losses("again") == losses("run")[2:]

    command("export", "run", "--out", "merged")
    command("export", "run", "--out", "apart", "--adapters", "apart")
    apart = AutoPeftModelForCausalLM.from_pretrained("apart")
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained("merged")(IDS).logits, apart(IDS).logits)
    with apart.disable_adapter():
        torch.testing.assert_close(apart(IDS).logits, base(IDS).logits)
    prompt = ("--prompt", "the", "--max-new-tokens", 4, "--device", device)
    texts = [command("generate", name, *prompt) for name in ("merged", "apart", "run")]
    assert texts[0] == texts[1]
    assert texts[2] == texts[0] or device.type == "cuda"  # There the run's base is bf16.

    Path("apart/tokenizer.json").unlink()  # The base's then serves.
    assert "adapters of rank 4" in train(*flags, "--model", "apart", "--steps", 1, "--out", "more")
    assert losses("more", "initial_eval_loss") == pytest.approx(losses("run", "eval_loss")[-1:])
    assert losses("more", "eval_loss") < losses("more", "initial_eval_loss")
    assert "leave out the --lora flags" in train("--model", "apart", "--lora", 8, status=1)
    shutil.rmtree("model")
    assert "could not load the base of apart" in train("--model", "apart", status=1)


@pytest.mark.parametrize("flags", [("--lora", 4), ()], ids=["adapters", "in full"])
def test_a_4_bit_folder_trains_saves_and_exports(train, flags):
    write_4_bit_model("model")
    printed = train("--model", "model", *flags, "--lr", 0.01, "--steps", 3, "--save-every", 2, "--out", "run")
    assert ("decoded from quantized weights" in printed) == (not flags)
    assert losses("run")[-1] < losses("run")[0]
    command("train", "--resume", "run/checkpoint-000002", "--out", "again", "--device", "cpu")
    assert losses("again") == losses("run")[2:]
    command("export", "run", "--out", "export")
    assert _dtypes("export/model.safetensors") == {torch.float32}
    kind = AutoPeftModelForCausalLM if flags else AutoModelForCausalLM
    trained = kind.from_pretrained("run/checkpoint-000003", device_map="cpu").train()
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained("export")(IDS).logits, trained(IDS).logits)


@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_moe"], ids=["mxfp4", "fp8"])
def test_adapters_train_on_a_base_as_it_is_stored(train, family):
    write_quantized("model", family, intermediate_size=32)
    flags = (
        "--model",
        "model",
        "--lora",
        2,
        "--lora-targets",
        "q_proj",
        "gate_up_proj",
        "--lr",
        0.01,
        "--steps",
        2,
    )
    assert "parameters, quantized" in train(*flags, "--out", "run")
    assert "decoded from quantized weights" in train(*flags, "--stock", "--out", "stock")
    assert losses("run")[0] == pytest.approx(losses("stock")[0], rel=1e-4)
    assert any("experts.lora_A" in name for name in load_file("run/checkpoint-000002/adapter_model.safetensors"))
    command("export", "run", "--out", "merged")
    apart = PeftModel.from_pretrained(ws.load_quantized("model", dtype=torch.float32), "run/checkpoint-000002")
    merged = AutoModelForCausalLM.from_pretrained("merged")
    torch.testing.assert_close(merged(IDS).logits, apart(IDS).logits, rtol=1e-4, atol=1e-4)


def test_an_export_takes_a_dtype_and_a_new_folder(train):
    write_model("model")
    train(
        "--model",
        "model",
        "--lora",
        2,
        "--lora-targets",
        "q_proj",
        "--dtype",
        "mixed",
        "--steps",
        1,
        "--out",
        "run",
    )
    adapters = load_file("run/checkpoint-000001/adapter_model.safetensors")
    assert [(name.split(".")[-3], x.dtype) for name, x in adapters.items()] == [("q_proj", torch.float32)] * 4
    command("export", "run", "--out", "merged", "--dtype", "bf16")
    assert AutoModelForCausalLM.from_pretrained("merged").dtype == torch.bfloat16
    assert _dtypes("merged/model.safetensors") == {torch.bfloat16}
    command("export", "run", "--out", "apart", "--dtype", "fp16", "--adapters", "apart")
    assert _dtypes("apart/adapter_model.safetensors") == {torch.float16}
    assert "exists, expected a new or empty folder" in command("export", "run", "--out", "apart", status=1)
    assert "--lora does not fit" in train("--model", "model", "--lora", 2, "--lora-targets", "absent", status=1)


@pytest.mark.parametrize(
    ("family", "lost", "message"),
    [
        ("gpt_oss", "0.mlp.experts.down_proj_scales", "has no model.layers.0.mlp.experts.down_proj_scales"),
        ("qwen3_moe", "0.self_attn.q_proj.weight_scale_inv", "has no model.layers.0.self_attn.q_proj.weight_scale"),
        ("qwen3_moe", "experts.0.up_proj.weight_scale_inv", "some weights are missing"),
        ("gpt_oss", "layers.1.", "some weights are missing"),
    ],
)
def test_a_quantized_base_that_lacks_tensors_is_refused(train, family, lost, message):
    write_quantized("model", family, intermediate_size=32)
    _lose("model/model.safetensors", lost)
    assert message in train("--model", "model", "--lora", 2, "--steps", 1, status=1)


@pytest.mark.parametrize("lost", ["0.self_attn.q_proj.weight_scale_inv", "down_proj.weight_scale_inv"])
def test_fp8_codes_are_not_decoded_without_their_scales(train, lost):
    write_quantized("model", "qwen3_moe", intermediate_size=32)
    _lose("model/model.safetensors", lost)
    assert f"{lost}, expected the scales" in train("--model", "model", "--steps", 1, status=1)


def test_fp8_codes_are_not_taken_for_the_weights_of_a_plain_config(train):
    write_quantized("model", "llama")
    config = json.loads((file := Path("model/config.json")).read_text())
    del config["quantization_config"]
    file.write_text(json.dumps(config))
    assert "weight_scale_inv, but no quantization_config" in train("--model", "model", "--steps", 1, status=1)


@pytest.mark.parametrize("lost", ["layers.1.", "model.norm.", "lm_head."])
def test_a_base_that_lacks_weights_is_refused(train, lost):
    write_model("model", tie_word_embeddings=False)
    _lose("model/model.safetensors", lost)
    message = train("--model", "model", "--steps", 1, status=1)
    assert "some weights are missing" in message
    assert lost in message


def test_adapters_that_lack_tensors_are_refused(train):
    write_model("model")
    train("--model", "model", "--lora", 2, "--steps", 1, "--out", "run")
    command("export", "run", "--out", "apart", "--adapters", "apart")
    _lose("apart/adapter_model.safetensors", "layers.1.")
    assert "missing adapter keys" in train("--model", "apart", "--steps", 1, status=1)


def test_every_target_must_name_something(train):
    write_model("model"), write_model("sparse", "qwen3_moe")
    flags = "--lora", 2, "--steps", 1, "--save-every", 0, "--lora-targets"
    assert "'vproj', which names nothing" in train("--model", "model", *flags, "q_proj", "vproj", status=1)
    train("--model", "model", *flags, "all-linear")
    train("--model", "sparse", *flags, "q_proj", "gate_proj", "up_proj", "down_proj")
