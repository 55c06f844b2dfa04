"""The peak memory and step time of LoRA on all of GPT-OSS-20B, with its experts in MXFP4 and random weights.

    python bench/mxfp4_lora.py

Adapters of rank 16 go on the attention and the experts. A step is one row of 4096 tokens under checkpointing, with
PyTorch's fused AdamW. Building the model takes 40 GiB for a moment, which the peak leaves out.
"""

import argparse
import json

import peft
import torch
from transformers import AutoModelForCausalLM, GptOssConfig, Mxfp4Config

import warpsmith as ws
from warpsmith.bench.step import Training
from warpsmith.bench.timing import wall_clock
from warpsmith.hf.quantizers import Mxfp4Quantizer

_STEPS = 3


def build(config: GptOssConfig, device: torch.device) -> torch.nn.Module:
    """As `ws.load_quantized` leaves it."""
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    quantizer = Mxfp4Quantizer(Mxfp4Config())
    quantizer.preprocess_model(model)
    for name, parameter in model.named_parameters():
        if parameter.dtype == torch.uint8:
            parameter.random_(*((118, 121) if name.endswith("_scales") else (0, 256)))
    quantizer.postprocess_model(model)
    model.gradient_checkpointing_enable()
    adapters = peft.LoraConfig(
        r=16,
        target_modules=["q_proj", "k_proj", "v_proj", "o_proj"],
        target_parameters=["experts.gate_up_proj", "experts.down_proj"],
    )
    return peft.get_peft_model(ws.patch(model), adapters)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, default=4096)
    tokens, device = parser.parse_args().tokens, torch.device("cuda")
    model = build(GptOssConfig(num_hidden_layers=24, num_local_experts=32), device)
    ids = torch.randint(model.config.vocab_size, (1, tokens))
    training = Training(model, [{"input_ids": ids, "labels": ids}], autocasts=True)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    training.steps(model, 2)
    record = {
        "device": torch.cuda.get_device_name(),
        "tokens": tokens,
        "ms": wall_clock(device)(lambda: training.steps(model, _STEPS)) / _STEPS,
        "peak_gib": torch.cuda.max_memory_allocated() / 2**30,
        "reserved_gib": torch.cuda.max_memory_reserved() / 2**30,
        "loss": model(**training.batches[0]).loss.item(),
    }
    print(json.dumps(record))


if __name__ == "__main__":
    main()
