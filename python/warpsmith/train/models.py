"""Finds, loads and writes models, with their adapters."""

import copy
import json
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from warpsmith.failures import explain
from warpsmith.hf.loading import load_quantized
from warpsmith.presets import PRESETS, register_own_models
from warpsmith.usage import UsageError

_A_MODEL = f"a Hub name, a folder or a preset ({', '.join(PRESETS)})"
#: In an FP8 checkpoint: safetensors' dtypes of codes, and what takes the place of "weight" in their scales' name.
_CODES, _SCALES = ("F8_E4M3", "F8_E5M2", "I8"), ("weight_scale_inv", "_scale_inv", "scale", "qscale_weight")


@contextmanager
def loading(flag: str, name: str, expected: str) -> Iterator[None]:
    from safetensors import SafetensorError

    try:
        yield
    except (OSError, ValueError, ImportError, SafetensorError) as error:
        cause = (explain(error) or str(error)).strip().partition("\n")[0]
        raise UsageError(f"could not load {flag} {name!r}, expected {expected}: {cause}") from None
    except RuntimeError as error:
        # After its report on the weights, transformers raises, or tries to draw the codes that are missing.
        if not re.search("above report|normal_kernel.* not implemented", str(error)):
            raise
        raise UsageError(
            f"could not load {flag} {name!r}: some weights are missing or do not fit its config"
        ) from None


@dataclass(frozen=True)
class Source:
    """What a model's name stands for, as its configs tell."""

    #: A preset, a Hub name or a folder.
    base: str
    #: That of LoRA adapters for it, and their rank.
    adapter: str | None = None
    rank: int | None = None
    longest: int | None = None
    #: The method by which its weights are quantized, if they are.
    quantization: str | None = None

    @staticmethod
    def find(name: str) -> "Source":
        from transformers.utils.peft_utils import find_adapter_config_file

        if name in PRESETS:
            return Source(name, longest=PRESETS[name].config["max_position_embeddings"])
        register_own_models()
        base, adapter = name, dict[str, Any]()
        with loading("--model", name, _A_MODEL):
            _require_folder(name)
            if file := find_adapter_config_file(name):
                adapter = json.loads(Path(file).read_text(encoding="utf-8"))
                if adapter.get("peft_type") != "LORA" or not (base := adapter.get("base_model_name_or_path", "")):
                    raise ValueError("its adapter is not a LoRA that names its base model")
        with loading(f"the base of {name}," if adapter else "--model", base, _A_MODEL):
            _require_folder(base)
            config = _checked_config(base)
        longest = getattr(config.get_text_config(), "max_position_embeddings", None)
        quantization = getattr(config, "quantization_config", None)
        method = quantization.get("quant_method", "bitsandbytes") if quantization else None
        return Source(base, name if adapter else None, adapter.get("r"), longest, method)


def _checked_config(name: str) -> Any:
    from huggingface_hub.errors import StrictDataclassError
    from transformers import AutoConfig, GenerationConfig

    file = "generation_config.json"
    try:
        if Path(name, file).exists():  # Loading the model would drop a broken one with no word.
            GenerationConfig.from_pretrained(name)
        file = "config.json"
        return AutoConfig.from_pretrained(name)
    except (StrictDataclassError, KeyError, AttributeError, TypeError) as error:
        raise ValueError(f"in {file}: {' '.join(str(error).split())}") from None


def _require_folder(name: str) -> None:
    if name.startswith((".", "/")) and not Path(name).is_dir():
        raise ValueError("there is no such folder")


def _require_scales(name: str, unused: Collection[str]) -> None:
    """transformers takes FP8 codes whose scale it does not find for the weights themselves."""
    from safetensors import safe_open
    from transformers.utils import cached_file

    dtypes: dict[str, str] = {}
    for path in Path(cached_file(name, "config.json") or name).parent.glob("model*.safetensors"):
        with safe_open(path, "pt") as file:
            dtypes |= {key: file.get_slice(key).get_dtype() for key in sorted(file.keys())}
    for key, dtype in dtypes.items():
        is_codes = dtype in _CODES and key not in unused and not key.endswith(_SCALES)
        if is_codes and not any(key.removesuffix("weight") + end in dtypes for end in _SCALES):
            raise ValueError(f"it has no {key}_scale_inv, expected the scales of those FP8 codes")


def _whole(load: Callable[..., Any], name: str, **options: Any) -> Any:
    """transformers only warns of missing weights, which it draws at random, and of scales that it leaves out."""
    model, info = load(name, output_loading_info=True, **options)
    if missing := info["missing_keys"]:
        raise ValueError(f"some weights are missing, such as {min(missing)}")
    unused, weights = info["unexpected_keys"], model.state_dict()
    for key in sorted(unused):
        if (scale := re.fullmatch(r"(.+)_scale(_inv)?", key)) and scale[1] in weights:
            raise ValueError(f"it has {key}, but no quantization_config by which transformers applies that")
    if getattr(options.get("quantization_config"), "quant_method", None) == "fp8":
        _require_scales(name, unused)
    return model


def load_base(source: Source, device: torch.device, dtype: torch.dtype | str, keeps_quantized: bool = False) -> Any:
    """Quantized weights are decoded, unless they are to be kept and gradients can pass through them."""
    from transformers import AutoModelForCausalLM, FineGrainedFP8Config, Mxfp4Config

    if source.base in PRESETS:
        assert isinstance(dtype, torch.dtype)
        return PRESETS[source.base].build(device, dtype)
    register_own_models()
    with loading("--model", source.base, _A_MODEL):
        if not source.quantization:
            return _whole(AutoModelForCausalLM.from_pretrained, source.base, dtype=dtype).to(device)
        options: dict[str, Any] = {"dtype": dtype, "device_map": {"": device}}
        if decoding := {"fp8": FineGrainedFP8Config, "mxfp4": Mxfp4Config}.get(source.quantization):
            if (
                keeps_quantized
                and (model := _whole(load_quantized, source.base, **options)).hf_quantizer.is_trainable
            ):
                return model
            model, options["quantization_config"] = None, decoding(dequantize=True)
        model = _whole(AutoModelForCausalLM.from_pretrained, source.base, **options)
    if source.quantization == "mxfp4" and isinstance(dtype, torch.dtype):  # Its experts come in bf16 regardless.
        for weight in (weight for weight in model.parameters() if weight.dim() == 3):
            weight.data = weight.data.to(dtype)
    if (quantizer := getattr(model, "hf_quantizer", None)) and not (keeps_quantized and quantizer.is_trainable):
        try:
            model = model.dequantize(None if isinstance(dtype, str) else dtype)
        except NotImplementedError:
            advice = "use its unquantized release" + ", or adapters on it" * quantizer.is_trainable
            raise UsageError(f"transformers cannot decode the quantized {source.base}; {advice}") from None
    # Saving would undo the quantizer's conversions too, and they have no inverse.
    if not getattr(model, "hf_quantizer", None) and hasattr(model, "_weight_conversions"):
        model._weight_conversions = [each for each in model._weight_conversions if not _decodes(each)]
    return model


def _decodes(conversion: Any) -> bool:
    return any(hasattr(operation, "hf_quantizer") for operation in getattr(conversion, "operations", ()))


def named_weights(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The state dict, with tied weights under their first name alone."""
    weights = model.state_dict(keep_vars=True)
    names = {id(weight): name for name, weight in reversed(weights.items())}
    return {name: weight for name, weight in weights.items() if names[id(weight)] == name}


def set_weight(model: torch.nn.Module, name: str, weight: torch.Tensor) -> None:
    owner, _, leaf = name.rpartition(".")
    setattr(model.get_submodule(owner), leaf, weight)


def _to_meta(_module: Any, _name: str, parameter: torch.nn.Parameter) -> Any:
    return None if parameter.is_meta else torch.nn.Parameter(parameter.to("meta"), parameter.requires_grad)


def empty_model(config: Any, generation_config: Any, dtypes: dict[str, torch.dtype], device: torch.device) -> Any:
    """A model whose `named_weights` are unset, and have these dtypes. Its other buffers are worked out as usual."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM

    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise UsageError(f"transformers makes no model from a {type(config).__name__} alone, which sharding needs")
    with torch.nn.modules.module.register_module_parameter_registration_hook(_to_meta):
        model = AutoModelForCausalLM.from_config(config, dtype=config.dtype)
    model.generation_config = generation_config
    weights, made = model.state_dict(keep_vars=True), dict[int, torch.Tensor]()
    if strangers := dtypes.keys() - weights.keys():
        raise UsageError(f"a {type(model).__name__} made from its config has no {min(strangers)}")
    for name, old in weights.items():
        if name in dtypes:
            new = torch.empty_like(old, dtype=dtypes[name], device=device)
            made[id(old)] = (
                torch.nn.Parameter(new, old.requires_grad) if isinstance(old, torch.nn.Parameter) else new
            )
        elif id(old) not in made:
            raise UsageError(f"a {type(model).__name__} made from its config has {name}, and the weights do not")
        set_weight(model, name, made[id(old)])
    return model


def set_balance_loss(model: Any, weight: float | None) -> dict[str, Any]:
    """Returns the keywords that turn the loss on or off in a call. None leaves that to the model's config.

    The config is not changed: with router logits always on, transformers could not generate from a checkpoint.
    """
    if weight is None:
        return {}
    if not hasattr(model, "router_aux_loss_coef"):
        if weight == 0:
            return {}
        raise UsageError(f"--balance-loss is {weight}, but {type(model).__name__} has no balance loss")
    model.router_aux_loss_coef = weight
    return {"output_router_logits": weight > 0}


def write_configs(model: Any, folder: Path) -> None:
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__.removeprefix("FSDP")]
    config.save_pretrained(folder)
    _write_generation_config(model.generation_config, folder)


def _write_generation_config(config: Any, folder: Path) -> None:
    """As it was loaded. Its `save_pretrained` refuses much that loads, such as a temperature with no sampling."""
    config.to_json_file(folder / "generation_config.json", use_diff=True, keys_to_pop=["compile_config"])


def write_model(model: Any, folder: Path) -> None:
    """As `from_pretrained` reads it."""
    from transformers import GenerationConfig

    own, model.generation_config = model.generation_config, GenerationConfig()
    try:
        model.save_pretrained(folder)
    finally:
        model.generation_config = own
    _write_generation_config(own, folder)
