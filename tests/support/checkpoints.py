"""Small checkpoints in the layouts that GPT-OSS, Qwen and DeepSeek are published in."""

import json
import re
from pathlib import Path

import peft
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import warpsmith as ws
from support import lora
from support.runs import write_model

_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def _in_mxfp4(name, weight):
    if not re.search(r"experts\.(gate_up|down)_proj$", name):
        return {name: weight}, weight
    experts, inputs, outputs = weight.shape
    blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
    scales = torch.randint(120, 124, blocks.shape[:-1], dtype=torch.uint8)
    values = _E2M1[torch.stack([blocks & 15, blocks >> 4], -1).long()].flatten(3) * 2 ** (scales[..., None] - 127.0)
    return {f"{name}_blocks": blocks, f"{name}_scales": scales}, values.flatten(2).mT.contiguous()


def _in_fp8(name, weight):
    if not re.search(r"_proj(_with_mqa)?\.weight$", name):
        return {name: weight}, weight
    rows, columns = weight.shape
    tiles = F.pad(weight, (0, -columns % 128, 0, -rows % 128)).unflatten(1, (-1, 128)).unflatten(0, (-1, 128))
    scales = tiles.abs().amax((1, 3)) / 448
    scales = (scales * 2 ** (3 * torch.rand(scales.shape))).log2().ceil().exp2()  # So that neighbours differ.
    each = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[:rows, :columns]
    codes = (weight / each).to(torch.float8_e4m3fn)
    return {name: codes, f"{name}_scale_inv": scales}, codes.float() * each


def write_quantized(folder, family, config=None, dtype=torch.float32, **options):
    """GPT-OSS in MXFP4, or any other family in FP8. Returns a stock model with the same values as floats."""
    method, folder = "mxfp4" if family == "gpt_oss" else "fp8", Path(folder)
    write_model(folder, family, **options)
    file, encode = folder / "model.safetensors", _in_mxfp4 if method == "mxfp4" else _in_fp8
    encoded = {name: encode(name, weight) for name, weight in load_file(file).items()}
    save_file({name: values for name, (_, values) in encoded.items()}, file, {"format": "pt"})
    stock = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, experts_implementation="eager")
    file.unlink()  # The model may have mapped it.
    save_file({name: x for parts, _ in encoded.values() for name, x in parts.items()}, file, {"format": "pt"})
    whole = json.loads((folder / "config.json").read_text())
    whole["quantization_config"] = {"quant_method": method} | (config or {})
    (folder / "config.json").write_text(json.dumps(whole))
    return stock.train()


def adapted(folder, device, options, quantization=None, dtype=torch.float32):
    """PEFT on the floats, and on the checkpoint, with the same adapters."""
    stock = write_quantized(folder, config=quantization, dtype=dtype, **options).to(device)
    ours = ws.load_quantized(folder, dtype=dtype, device_map=str(device)).train()
    targets = lora.ON_EXPERTS if hasattr(stock.config, "num_experts_per_tok") else {}
    stock, ours = (peft.get_peft_model(model, lora.config(**targets)) for model in (stock, ours))
    peft.set_peft_model_state_dict(ours, peft.get_peft_model_state_dict(stock))
    return stock, ours
