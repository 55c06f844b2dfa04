"""What the losses' modules share."""

from typing import Any

from torch import nn


class Loss(nn.Module):
    """Keeps keywords for its function as attributes, which may be changed between calls."""

    def __init__(self, **options: Any) -> None:
        super().__init__()
        self._option_names = tuple(options)
        for name, value in options.items():
            setattr(self, name, value)

    def _options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._option_names}
