"""The model families that `patch` knows: what each calls its parts, and where it departs from Llama."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from types import ModuleType
from typing import Any

Options = Callable[[Any], dict[str, Any]]


class Part(Enum):
    """The value is what usually follows the family's prefix in the name of the part's class."""

    NORM = "RMSNorm"
    MLP = "MLP"
    ATTENTION = "Attention"
    ROUTER = "TopKRouter"
    EXPERTS = "Experts"
    SPARSE_BLOCK = "SparseMoeBlock"
    LAYER = "DecoderLayer"
    CAUSAL_LM = "ForCausalLM"


class QkNorm(Enum):
    """What `q_norm` and `k_norm` span. They come before the rotation."""

    HEAD = auto()
    ALL_HEADS = auto()


def _no_options(_module: Any) -> dict[str, Any]:
    return {}


def _config_window(attention: Any) -> dict[str, Any]:
    return {"sliding_window": getattr(attention.config, "sliding_window", None)}


def _layer_window(attention: Any) -> dict[str, Any]:
    return {"sliding_window": attention.sliding_window}


def _window_and_sinks(attention: Any) -> dict[str, Any]:
    return {"sliding_window": attention.sliding_window, "s_aux": attention.sinks}


def _softmax_gate(router: Any) -> dict[str, Any]:
    return {"normalize": bool(router.norm_topk_prob)}


def _grouped_sigmoid_gate(router: Any) -> dict[str, Any]:
    return {
        "scoring": "sigmoid",
        "bias": router.e_score_correction_bias.float(),
        "groups": router.num_group,
        "top_groups": router.topk_group,
        "normalize": bool(router.norm_topk_prob),
        "scale": router.routed_scaling_factor,
    }


@dataclass(frozen=True)
class Router:
    #: The keywords of `routing.gate` that differ from a normalised softmax.
    gate_options: Options = _no_options
    #: Its name in the sparse block.
    name: str = "gate"
    #: The input and the weight are widened before their matmul.
    fp32_logits: bool = False
    #: The routing weights are FP32, rather than of the logits' dtype.
    fp32_weights: bool = False


@dataclass(frozen=True)
class Family:
    model_type: str
    prefix: str
    #: The keywords that the family adds to the call of its attention function.
    attention_options: Options = _no_options
    qk_norm: QkNorm | None = None
    #: q, k and v are clamped to `config.clip_qkv`, where that is set.
    clips_qkv: bool = False
    #: The rotary tables have a column for each pair of elements, rather than for each element.
    half_tables: bool = False
    #: Where its norms round, as `rms_norm` names it.
    casting: str = "llama"
    #: A norm's result goes into the cache, so it must have the stock dtype even under autocast.
    caches_norms: bool = False
    router: Router = Router()
    #: The sparse block returns the routing weights after its result.
    returns_weights: bool = False
    #: The ends of class names that are not the usual ones. None is a part that `patch` leaves.
    class_names: Mapping[Part, str | None] = field(default_factory=dict)

    @property
    def module_name(self) -> str:
        return f"transformers.models.{self.model_type}.modeling_{self.model_type}"

    @property
    def modeling(self) -> ModuleType:
        return sys.modules[self.module_name]


FAMILIES = (
    Family("llama", "Llama"),
    Family("mistral", "Mistral", _config_window),
    Family("qwen2", "Qwen2", _layer_window),
    Family("qwen3", "Qwen3", _layer_window, QkNorm.HEAD),
    Family("mixtral", "Mixtral", _config_window, router=Router(fp32_weights=True)),
    Family("qwen3_moe", "Qwen3Moe", _layer_window, QkNorm.HEAD, router=Router(_softmax_gate)),
    Family("olmoe", "Olmoe", _config_window, QkNorm.ALL_HEADS, clips_qkv=True, router=Router(_softmax_gate)),
    Family(
        "deepseek_v3",
        "DeepseekV3",
        caches_norms=True,
        router=Router(_grouped_sigmoid_gate, fp32_logits=True, fp32_weights=True),
        # Its latent attention and its block with a shared expert stay stock, and call the patched modules.
        class_names={Part.ROUTER: "TopkRouter", Part.ATTENTION: None, Part.SPARSE_BLOCK: None},
    ),
    Family(
        "gpt_oss",
        "GptOss",
        _window_and_sinks,
        half_tables=True,
        casting="gemma",
        router=Router(name="router"),
        returns_weights=True,
        class_names={Part.MLP: None, Part.SPARSE_BLOCK: "MLP"},
    ),
)
