"""transformers' quantizers for MXFP4 and block FP8, changed to keep a checkpoint's tensors as they are stored.

Importing this imports transformers. Either lets `Trainer` train once `patch` has set `is_trainable`.
"""

from typing import Any

import torch
from torch import nn
from transformers.core_model_loading import WeightRenaming
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer
from transformers.quantizers.quantizer_mxfp4 import Mxfp4HfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module

from warpsmith.hf.stored import EXPERT_WEIGHTS, Mxfp4Codes


def _accept_environment(*_: Any, **__: Any) -> None:
    """Any device will do, and no other library's kernels are needed."""


class Fp8Quantizer(FineGrainedFP8HfQuantizer):
    is_trainable, validate_environment = False, _accept_environment


def _set_frozen(
    module: nn.Module, name: str, tensor: torch.Tensor, kind: type[nn.Parameter] = nn.Parameter
) -> None:
    setattr(module, name, kind(tensor, requires_grad=False))


class Mxfp4Quantizer(Mxfp4HfQuantizer):
    """The experts keep their class. Their codes take the floats' names, which PEFT's configs use."""

    is_trainable, validate_environment = False, _accept_environment

    def _experts(self, model: Any) -> list[Any]:
        left = self.quantization_config.modules_to_not_convert
        named = (
            (name, module) for name, module in model.named_modules() if type(module).__name__ == "GptOssExperts"
        )
        return [module for name, module in named if should_convert_module(name, left)]

    def _process_model_before_weight_loading(self, model: Any, use_kernels: bool = False, **kwargs: Any) -> None:
        for module in self._experts(model):
            for name in EXPERT_WEIGHTS:
                experts, inputs, outputs = (floats := getattr(module, name)).shape
                _set_frozen(module, name, floats.new_empty((experts, outputs, inputs // 32, 16), dtype=torch.uint8))
                _set_frozen(
                    module, f"{name}_scales", floats.new_empty((experts, outputs, inputs // 32), dtype=torch.uint8)
                )

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> None:
        for module in self._experts(model):
            for name in EXPERT_WEIGHTS:
                _set_frozen(module, name, getattr(module, name).data, Mxfp4Codes)

    def get_weight_conversions(self) -> list[Any]:
        """Saving turns each round, and must then leave the names of the biases and scales alone."""
        return [WeightRenaming(f"{name}_blocks", f"{name}(?!_)") for name in EXPERT_WEIGHTS]


#: By a config's `quant_method`, the quantizer that transformers has and the one that takes its place.
KEEPING: dict[str, tuple[Any, Any]] = {
    "fp8": (FineGrainedFP8HfQuantizer, Fp8Quantizer),
    "mxfp4": (Mxfp4HfQuantizer, Mxfp4Quantizer),
}
