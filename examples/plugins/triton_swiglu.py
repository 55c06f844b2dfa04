"""Registers SwiGLU in Triton as the backend "triton". With TRITON_INTERPRET=1 it runs on the CPU, truncating bf16.

python examples/plugins/triton_swiglu.py
pytest tests/ops --plugin examples/plugins/triton_swiglu.py
"""

import os

import torch

import warpsmith as ws

DEVICE = "cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda"

ws.plugins.register(
    "triton",
    "swiglu",
    {"swiglu_forward": "triton_swiglu_kernels:forward", "swiglu_backward": "triton_swiglu_kernels:backward"},
    device=DEVICE,
    min_sm=80,
    requires=["triton"],
)

if __name__ == "__main__":
    gate, up = torch.randn(2, 64, 1000, device=DEVICE)
    y = ws.swiglu(gate, up, backend="triton")
    error = (y - torch.nn.functional.silu(gate) * up).abs().max()
    print(f"swiglu ran on {ws.last_backend('swiglu')}, and is within {error:.1e} of PyTorch")
