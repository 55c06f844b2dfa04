"""Says where the GPU's time goes in one patched `llama-1b` training step."""

from collections import Counter

import torch
from torch.profiler import ProfilerActivity, profile

import warpsmith as ws
from warpsmith.bench.step import Training

# A kernel belongs to the first kind whose text is in its name.
KINDS = {
    "Swiglu": "swiglu",
    "CrossEntropy": "loss",
    "Scale<": "loss",
    "rope_kernel": "rope",
    "row_kernels": "norms",
    "column_sum": "norms",
    "cudnn": "attention (cuDNN)",
    "flash": "attention (flash)",
    "nvjet": "matmuls (cuBLAS)",
    "gemm": "matmuls (cuBLAS)",
    "FusedAdam": "optimizer",
    "CatArray": "joining weights",
    "": "other",
}


def main() -> None:
    training = Training("llama-1b", torch.bfloat16, torch.device("cuda"))
    model, steps = ws.patch(training.model), 3
    training.steps(model, 10)  # Until the card's clock has settled under load.
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profiler:
        training.steps(model, steps)
        torch.cuda.synchronize()
    microseconds: Counter[str] = Counter()
    for event in profiler.key_averages():
        microseconds[next(kind for text, kind in KINDS.items() if text in event.key)] += event.device_time_total
    for kind, time in [*microseconds.most_common(), ("all kernels", microseconds.total())]:
        print(f"{time / steps / 1e3:8.1f} ms  {kind}")


if __name__ == "__main__":
    main()
