"""Says where the GPU's time goes in one patched training step."""

import argparse
import itertools
from collections import Counter
from typing import Any

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

import warpsmith as ws
from warpsmith.bench.step import Training
from warpsmith.layers.recipe import PRECISIONS
from warpsmith.presets import PRESETS

# A kernel belongs to the first kind whose text is in its name.
KINDS = {
    "ExponentialsEpilogue": "the head's product, with the exponentials",
    "hopper_gemm": "our other GEMMs",
    "portable_gemm": "our other GEMMs",
    "fp8_gemm": "FP8 GEMMs",
    "cast_back_kernel": "decoding",
    "patch_kernel": "decoding",
    "warpsmith::quant": "casts",
    "gate_kernel": "routing",
    "warpsmith::Slots": "routing",
    "MappingCall": "routing",
    "expand_kernel": "expand and reduce",
    "warpsmith::(anonymous namespace)::reduce_": "expand and reduce",
    "Swiglu": "swiglu",
    "CrossEntropy": "loss",
    "exponentials_kernel": "loss",
    "Scale<": "loss",
    "norm_rope": "norms",
    "rope_kernel": "rope",
    "row_kernels": "norms",
    "column_sum": "norms",
    "warpsmith::attention": "attention",
    "cudnn": "attention (cuDNN)",
    "flash": "attention (flash)",
    "nvjet": "matmuls (cuBLAS)",
    "gemm": "matmuls (cuBLAS)",
    "FusedAdam": "optimizer",
    "adamw": "optimizer",
    "CatArray": "joining weights",
    "": "other",
}
NAME_LENGTH = 160


def kind_of(kernel: str) -> str:
    return next(kind for text, kind in KINDS.items() if text in kernel)


def gaps_before(events: Any, steps: int) -> Counter[str]:
    """The GPU's idle ms a step, by the kernel that ends each wait."""
    on_gpu = [event for event in events if event.device_type == DeviceType.CUDA]
    gaps: Counter[str] = Counter()
    for last, event in itertools.pairwise(sorted(on_gpu, key=lambda event: event.time_range.start)):
        gaps[event.name] += max(event.time_range.start - last.time_range.end, 0) / steps / 1e3
    return gaps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=PRESETS, default="llama-1b")
    parser.add_argument("--precision", choices=PRECISIONS, default="bf16")
    parser.add_argument(
        "--kernels", type=int, default=0, metavar="N", help="also list the N longest kernels and waits"
    )
    parser.add_argument("--our-optimizer", action="store_true", help="update with ws.optim.AdamW")
    parser.add_argument("--quantize-head", action="store_true")
    arguments = parser.parse_args()

    training = Training.of_preset(arguments.model, torch.bfloat16, torch.device("cuda"))
    model, steps = ws.patch(training.model, precision=arguments.precision, quantize_head=arguments.quantize_head), 3
    training.steps(model, 10, arguments.our_optimizer)  # Until the card's clock has settled under load.
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profiler:
        training.steps(model, steps, arguments.our_optimizer)
        torch.cuda.synchronize()
    kernels = Counter({event.key: event.device_time_total / steps / 1e3 for event in profiler.key_averages()})
    kinds: Counter[str] = Counter()
    for name, milliseconds in kernels.items():
        kinds[kind_of(name)] += milliseconds
    for kind, milliseconds in [*kinds.most_common(), ("all kernels", kinds.total())]:
        print(f"{milliseconds:8.1f} ms  {kind}")
    gaps = gaps_before(profiler.events(), steps)
    print(f"{gaps.total():8.1f} ms  gaps between kernels")
    for name, milliseconds in gaps.most_common(arguments.kernels):
        print(f"{milliseconds:8.2f} ms  waiting for {name[:NAME_LENGTH]}")
    for name, milliseconds in kernels.most_common(arguments.kernels):
        print(f"{milliseconds:8.2f} ms  {kind_of(name)}: {name[:NAME_LENGTH]}")


if __name__ == "__main__":
    main()
