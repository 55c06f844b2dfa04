import pytest
import torch


@pytest.fixture(autouse=True)
def _exact_convolutions(monkeypatch):
    """cuDNN would round the vision towers' FP32 to TF32, far past the tolerances."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
