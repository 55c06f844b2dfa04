"""What the gated MLPs share."""

from typing import Any

from torch import nn


def require_silu(module: nn.Module, config: Any) -> None:
    if config.hidden_act not in ("silu", "swish"):
        raise ValueError(
            f"{type(module).__name__}: config.hidden_act is {config.hidden_act!r}, expected 'silu' or 'swish'"
        )


class GatedMLP(nn.Module):
    """Three projections, which have biases if the config has `mlp_bias` set."""

    def __init__(self, config: Any, intermediate_size: int | None = None) -> None:
        super().__init__()
        hidden, bias = config.hidden_size, bool(getattr(config, "mlp_bias", False))
        width = config.intermediate_size if intermediate_size is None else intermediate_size
        self.config, self.hidden_size, self.intermediate_size = config, hidden, width
        self.gate_proj, self.up_proj = nn.Linear(hidden, width, bias), nn.Linear(hidden, width, bias)
        self.down_proj = nn.Linear(width, hidden, bias)
