"""`AutoModelForCausalLM` that patches what it builds."""

import functools
from typing import Any

from warpsmith.liger.transformers._building import patching
from warpsmith.liger.transformers._models import PARTS
from warpsmith.liger.transformers.monkey_patch import MODEL_TYPE_TO_APPLY_LIGER_FN, _apply_liger_kernel_to_instance


def _build(method: str, *args: Any, **kwargs: Any) -> Any:
    from transformers import AutoModelForCausalLM

    flags = {name: kwargs.pop(name) for name in PARTS if name in kwargs}
    patch = functools.partial(_apply_liger_kernel_to_instance, **flags)
    # Not afterwards: by then a `device_map` has wrapped the forwards, and `patch` would leave them.
    with patching(dict.fromkeys(MODEL_TYPE_TO_APPLY_LIGER_FN, patch)):
        return getattr(AutoModelForCausalLM, method)(*args, **kwargs)


class AutoLigerKernelForCausalLM:
    """Takes the entry points' flags among its keywords. Models built in other ways stay as they are."""

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *model_args: Any, **kwargs: Any) -> Any:
        return _build("from_pretrained", pretrained_model_name_or_path, *model_args, **kwargs)

    @classmethod
    def from_config(cls, config: Any, **kwargs: Any) -> Any:
        return _build("from_config", config, **kwargs)
