"""The flags of each of Liger's entry points, and what they mean to `patch`."""

import inspect
from dataclasses import dataclass
from typing import Any

#: The parts of `patch` that each flag covers.
PARTS = {
    "rope": ("rope",),
    "cross_entropy": (),
    "fused_linear_cross_entropy": ("loss",),
    "layer_norm": ("layer_norm",),
    "rms_norm": ("rms_norm",),
    "swiglu": ("mlp", "experts"),
    "geglu": ("mlp", "experts"),
    "relu_squared": ("mlp",),
}


@dataclass(frozen=True)
class Entry:
    #: In order. Those after a minus are False by default, and `**kwargs` takes any other flag.
    parameters: str
    #: Model types that it serves beside the one that it is named after.
    aliases: tuple[str, ...] = ()

    @property
    def signature(self) -> inspect.Signature:
        def parameter(word: str) -> inspect.Parameter:
            if word == "**kwargs":
                return inspect.Parameter("kwargs", inspect.Parameter.VAR_KEYWORD)
            default = None if word == "model" else not word.startswith("-")
            return inspect.Parameter(word.lstrip("-"), inspect.Parameter.POSITIONAL_OR_KEYWORD, default=default)

        return inspect.Signature([parameter(word) for word in self.parameters.split()])

    def flags(self, given: dict[str, Any]) -> dict[str, bool]:
        """The value of each flag that it takes. Other keywords are dropped."""
        parameters = self.signature.parameters
        defaults = {name: parameter.default for name, parameter in parameters.items() if name in PARTS}
        if "kwargs" in parameters:
            defaults = dict.fromkeys(PARTS, True) | defaults
        flags = {name: bool(given.get(name, default)) for name, default in defaults.items()}
        if flags.get("cross_entropy") and flags.get("fused_linear_cross_entropy"):
            raise ValueError("cross_entropy and fused_linear_cross_entropy cannot both be True")
        return flags


def left_parts(flags: dict[str, bool]) -> tuple[str, ...]:
    """The parts that no flag covers, and those that any turns off."""
    covered = {part for name in flags for part in PARTS[name]}
    off = {part for name, value in flags.items() if not value for part in PARTS[name]}
    return tuple(sorted({part for parts in PARTS.values() for part in parts} - (covered - off)))


_LOSSES = "-cross_entropy fused_linear_cross_entropy"
_SWIGLU = f"rope {_LOSSES} rms_norm swiglu model"
_SWIGLU_ROPE_OFF = f"-{_SWIGLU}"
_SWIGLU_OFF = f"rope {_LOSSES} rms_norm -swiglu model"
_GEGLU = f"rope {_LOSSES} rms_norm geglu model"
_GEGLU_VISION = f"rope {_LOSSES} layer_norm rms_norm geglu model"
_ANY_TEXT_TOWER = f"{_LOSSES} rms_norm layer_norm model **kwargs"

ENTRIES = {
    "deepseek_v2": Entry(_SWIGLU_ROPE_OFF),
    "deepseek_v3": Entry(_SWIGLU_ROPE_OFF),
    "deepseek_v4": Entry(f"-{_SWIGLU_OFF}"),
    "exaone4": Entry(_SWIGLU),
    "falcon_h1": Entry(_SWIGLU),
    "gemma": Entry(_GEGLU),
    "gemma2": Entry(_GEGLU),
    "gemma3": Entry(_GEGLU_VISION),
    "gemma3_text": Entry(_GEGLU),
    "gemma4": Entry(f"-rope {_LOSSES} -layer_norm rms_norm geglu model"),
    "gemma4_text": Entry(f"-{_GEGLU}"),
    "glm4": Entry(_SWIGLU_ROPE_OFF),
    "glm4v": Entry(_SWIGLU_ROPE_OFF),
    "glm4v_moe": Entry(_SWIGLU_ROPE_OFF),
    "gpt_oss": Entry(_SWIGLU_OFF),
    "granite": Entry("rope cross_entropy -fused_linear_cross_entropy rms_norm swiglu model"),
    "hunyuan_v1_dense": Entry(_SWIGLU),
    "hunyuan_v1_moe": Entry(_SWIGLU),
    "internvl": Entry(_ANY_TEXT_TOWER),
    "llama": Entry(_SWIGLU),
    "llama4": Entry(f"{_SWIGLU} layer_norm", ("llama4_text",)),
    "llava": Entry(f"{_LOSSES} model **kwargs"),
    "ministral": Entry(_SWIGLU),
    "mistral": Entry(_SWIGLU),
    "mixtral": Entry(_SWIGLU),
    "mllama": Entry(f"rope {_LOSSES} layer_norm rms_norm swiglu model", ("mllama_text_model",)),
    "nemotron": Entry(f"relu_squared {_LOSSES} model **kwargs"),
    "olmo2": Entry(_SWIGLU),
    "olmo3": Entry(_SWIGLU),
    "olmoe": Entry(_SWIGLU),  # Liger has none for it.
    "paligemma": Entry(_GEGLU_VISION),
    "phi3": Entry(_SWIGLU),
    "pixtral": Entry("rope rms_norm swiglu model"),
    "qwen2": Entry(_SWIGLU),
    "qwen2_5_vl": Entry(_SWIGLU, ("qwen2_5_vl_text",)),
    "qwen2_vl": Entry(f"rope {_LOSSES} rms_norm layer_norm swiglu model", ("qwen2_vl_text",)),
    "qwen3": Entry(_SWIGLU),
    "qwen3_5": Entry(_SWIGLU, ("qwen3_5_text",)),
    "qwen3_5_moe": Entry(_SWIGLU, ("qwen3_5_moe_text",)),
    "qwen3_moe": Entry(_SWIGLU),
    "qwen3_next": Entry(_SWIGLU_ROPE_OFF),
    "qwen3_vl": Entry(_SWIGLU_OFF, ("qwen3_vl_text",)),
    "qwen3_vl_moe": Entry(_SWIGLU, ("qwen3_vl_moe_text",)),
    "smollm3": Entry(_SWIGLU),
    "smolvlm": Entry(_ANY_TEXT_TOWER),
}
