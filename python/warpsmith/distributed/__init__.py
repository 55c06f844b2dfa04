"""Training on several GPUs, with torch.distributed."""

from warpsmith.distributed.layout import Layout

__all__ = ["Layout"]
