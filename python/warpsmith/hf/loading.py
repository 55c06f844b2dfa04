"""Loading a quantized checkpoint to train adapters on."""

import functools
import os
from typing import Any
from unittest import mock

from warpsmith.hf.patch import patch


def _quantizer(stock: Any, ours: Any, config: Any, pre_quantized: bool = True) -> Any:
    return (ours if pre_quantized and not config.dequantize else stock)(config, pre_quantized=pre_quantized)


def load_quantized(name: str | os.PathLike[str], **options: Any) -> Any:
    """`patch(AutoModelForCausalLM.from_pretrained(name, **options))`, with MXFP4 and block-FP8 weights as stored.

    They stay frozen, on any device, and gradients pass through them to adapters.
    """
    from transformers import AutoModelForCausalLM
    from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

    from warpsmith.hf.quantizers import KEEPING

    # transformers goes by the checkpoint's method alone, and lets no one register a second quantizer for it.
    own = {method: functools.partial(_quantizer, *pair) for method, pair in KEEPING.items()}
    with mock.patch.dict(AUTO_QUANTIZER_MAPPING, own):
        model, info = AutoModelForCausalLM.from_pretrained(name, **options | {"output_loading_info": True})
    # transformers only warns, and leaves these unset.
    if scales := [key for key in info["missing_keys"] if key.endswith(("_scale_inv", "_scales"))]:
        raise ValueError(f"{name} has no {min(scales)}, and modules_to_not_convert does not list that module")
    return (patch(model), info) if options.get("output_loading_info") else patch(model)
