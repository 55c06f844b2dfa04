"""Registers cross-entropy with a soft cap, for a vocabulary of any size, in cuTile as the backend "cutile".

python examples/plugins/cutile_cross_entropy.py
pytest tests/ops --plugin examples/plugins/cutile_cross_entropy.py
"""

import torch

import warpsmith as ws

# The op's other steps, which count the kept rows and sum their losses, stay with the built-in backends.
ws.plugins.register(
    "cutile",
    "cross_entropy",
    {
        "cross_entropy_rows": "cutile_cross_entropy_kernels:rows",
        "cross_entropy_backward": "cutile_cross_entropy_kernels:backward",
    },
    min_sm=80,
    requires=["cuda.tile"],
)

if __name__ == "__main__":
    logits, target = 20 * torch.randn(64, 50257, device="cuda"), torch.randint(50257, (64,), device="cuda")
    loss = ws.cross_entropy(logits, target, softcap=30.0, backend="cutile")
    expected = torch.nn.functional.cross_entropy(30 * torch.tanh(logits / 30), target)
    calls = ws.plugins.registered()[0].calls["cross_entropy_rows"]
    print(f"cutile ran {calls} calls, and the loss is within {(loss - expected).abs():.1e} of PyTorch's")
