"""Copies of small tensors between the host and a device, which do not wait for the layers."""

from typing import Any

import numpy as np
import torch
from torch import Tensor


class Arriving:
    """A tensor on its way to the host. Waiting for it is not waiting for the work that was launched since."""

    def __init__(self, x: Tensor) -> None:
        self._copy = x.to("cpu", non_blocking=x.is_cuda)
        self._event = torch.cuda.current_stream(x.device).record_event() if x.is_cuda else None

    def wait(self) -> Any:
        if self._event is not None:
            self._event.synchronize()
        return self._copy.numpy()


def send(values: Any, device: torch.device, dtype: Any = np.int32) -> Tensor:
    table = torch.from_numpy(np.ascontiguousarray(values, dtype))
    return table.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else table
