"""The model families that `patch` knows: the classes of each, and where they depart from Llama's."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from warpsmith.hf import rotations
from warpsmith.hf.parts import (
    Attention,
    Backbone,
    Block,
    Classes,
    Experts,
    HyperConnection,
    HyperHead,
    HyperLayer,
    InputWeightedBlock,
    Kind,
    Layer,
    LayerNorm,
    Loss,
    Mlp,
    Norm,
    Part,
    QkNorm,
    Rotating,
    Router,
    SharingBlock,
    Stock,
)


@dataclass(frozen=True)
class Family:
    """One modeling module of transformers, so "gemma3" has the classes of `gemma3_text` too."""

    model_type: str
    classes: Classes

    @property
    def module_name(self) -> str:
        return f"transformers.models.{self.model_type}.modeling_{self.model_type}"


def _no_options(_module: Any) -> dict[str, Any]:
    return {}


def _config_window(attention: Any) -> dict[str, Any]:
    return {"sliding_window": getattr(attention.config, "sliding_window", None)}


def _layer_window(attention: Any) -> dict[str, Any]:
    return {"sliding_window": attention.sliding_window}


def _window_if_sliding(attention: Any) -> dict[str, Any]:
    return {"sliding_window": attention.sliding_window if attention.is_sliding else None}


def _window_and_sinks(attention: Any) -> dict[str, Any]:
    return {"sliding_window": attention.sliding_window, "s_aux": attention.sinks}


def _window_and_cap(attention: Any) -> dict[str, Any]:
    return {"sliding_window": attention.sliding_window, "softcap": attention.attn_logit_softcapping}


def _uses_rope(attention: Any) -> bool:
    return bool(attention.use_rope)


def _slides_or_none_does(attention: Any) -> bool:
    return attention.sliding_window is None or bool(attention.is_sliding)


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


_PLAIN = Attention(_no_options)
_WINDOWED = Attention(_layer_window)
_ROTATING = Rotating(rotations.halves)
_VISION = Rotating(rotations.patches, "apply_rotary_pos_emb_vision")
_LATENT = Rotating(None)

#: For recurrent layers, and whatever else reads a token's place in its row.
_WHOLE_ROWS = Backbone(compacts=False)
_WRAPPER = Stock(Part.BACKBONE, "joins the towers")
_TOWER: dict[str, Any] = {"Model": _WRAPPER, "TextModel": Backbone()}

_PACKED_MLP = Mlp(("gate_up_proj",), "activation_fn")

_GEMMA_LAYER = Layer("pre_feedforward_layernorm", ends=("post_attention_layernorm", "post_feedforward_layernorm"))
_GLM_LAYER = Layer(ends=("post_self_attn_layernorm", "post_mlp_layernorm"))
_POST_NORM_LAYER = Stock(Part.LAYER, "has no norm after a residual add")

_ROUTER = Router(_no_options)
_GROUPED_ROUTER = Router(_grouped_sigmoid_gate, fp32_logits=True, fp32_weights=True)
_OTHER_ROUTER = Stock(Part.ROUTER, "scores the experts in its own way")
_SHARING = SharingBlock()


def _named(prefix: str, **ends: Kind) -> dict[str, Kind]:
    return {prefix + end: kind for end, kind in ends.items()}


def _dense(prefix: str, attention: Kind = _PLAIN, **others: Kind) -> dict[str, Kind]:
    """Llama's classes under another prefix. `others` add to them or replace them, by the ends of their names."""
    usual = _named(prefix, RMSNorm=Norm(), MLP=Mlp(), Attention=attention, DecoderLayer=Layer(), ForCausalLM=Loss())
    return usual | _named(prefix, Model=Backbone()) | _named(prefix, **others)


def _sparse(prefix: str, attention: Kind, **others: Kind) -> dict[str, Kind]:
    return _dense(prefix, attention, Experts=Experts(), **others)


def _multimodal(prefix: str, **others: Kind) -> dict[str, Kind]:
    return _named(prefix, ForConditionalGeneration=Loss(), **others)


_CLASSES: dict[str, Classes] = {
    # Dense
    "llama": _dense("Llama"),
    "mistral": _dense("Mistral", Attention(_config_window)),
    "ministral": _dense("Ministral", _WINDOWED),
    "smollm3": _dense("SmolLM3", Attention(_layer_window, rotates=_uses_rope)),
    "granite": _dense("Granite", DecoderLayer=Layer(is_scaled=True)),
    "phi3": _dense(
        "Phi3",
        Attention(_config_window, inputs=("qkv_proj",)),
        MLP=_PACKED_MLP,
        DecoderLayer=Layer(ends=("resid_attn_dropout", "resid_mlp_dropout")),
    ),
    "qwen2": _dense("Qwen2", _WINDOWED),
    "qwen3": _dense("Qwen3", Attention(_layer_window, QkNorm.HEAD)),
    "qwen3_5": _dense("Qwen3_5", _ROTATING, Model=_WRAPPER, TextModel=_WHOLE_ROWS)
    | _multimodal("Qwen3_5", VisionAttention=_VISION),
    "gemma": _dense("Gemma"),
    "gemma2": _dense("Gemma2", Attention(_window_and_cap), DecoderLayer=_GEMMA_LAYER),
    "gemma3": _dense("Gemma3", Attention(_layer_window, QkNorm.HEAD), DecoderLayer=_GEMMA_LAYER, **_TOWER)
    | _multimodal("Gemma3"),
    "gemma4": _multimodal("Gemma4", RMSNorm=Norm(), ForCausalLM=Loss(), VisionMLP=Mlp())
    | _sparse(
        "Gemma4Text",
        Rotating(rotations.one_tensor),
        Router=_OTHER_ROUTER,
        DecoderLayer=Stock(Part.LAYER, "has further branches"),
        Model=_WHOLE_ROWS,
    ),
    "olmo2": _dense(
        "Olmo2", Attention(_no_options, QkNorm.ALL_HEADS, keeps_dtype=True), DecoderLayer=_POST_NORM_LAYER
    ),
    "olmo3": _dense(
        "Olmo3", Attention(_layer_window, QkNorm.ALL_HEADS, keeps_dtype=True), DecoderLayer=_POST_NORM_LAYER
    ),
    "glm4": _dense("Glm4", Rotating(rotations.pairs), MLP=_PACKED_MLP, DecoderLayer=_GLM_LAYER),
    "nemotron": _dense(
        "Nemotron",
        LayerNorm1P=LayerNorm(offset=1.0),
        MLP=Stock(Part.MLP, "has no gate"),
        DecoderLayer=Stock(Part.LAYER, "has layer norms, which take no residual"),
    ),
    "falcon_h1": _dense(
        "FalconH1",
        _ROTATING,
        MLP=Mlp(is_scaled=True),
        DecoderLayer=Stock(Part.LAYER, "runs a Mamba mixer beside its attention"),
        Model=_WHOLE_ROWS,
    ),
    "exaone4": _dense(
        "Exaone4",
        Attention(_window_if_sliding, QkNorm.HEAD, rotates=_slides_or_none_does),
        DecoderLayer=_POST_NORM_LAYER,
    ),
    "hunyuan_v1_dense": _dense("HunYuanDenseV1", _ROTATING),
    # Mixtures of experts
    "mixtral": _sparse(
        "Mixtral",
        Attention(_config_window),
        TopKRouter=Router(_no_options, fp32_weights=True),
        SparseMoeBlock=Block(),
    ),
    "qwen3_moe": _sparse(
        "Qwen3Moe", Attention(_layer_window, QkNorm.HEAD), TopKRouter=Router(_softmax_gate), SparseMoeBlock=Block()
    ),
    "qwen3_next": _sparse(
        "Qwen3Next", _ROTATING, TopKRouter=Router(_softmax_gate), SparseMoeBlock=_SHARING, Model=_WHOLE_ROWS
    ),
    "qwen3_5_moe": _sparse(
        "Qwen3_5Moe", _ROTATING, TopKRouter=_ROUTER, SparseMoeBlock=_SHARING, Model=_WRAPPER, TextModel=_WHOLE_ROWS
    )
    | _multimodal("Qwen3_5Moe", VisionAttention=_VISION),
    "olmoe": _sparse(
        "Olmoe",
        Attention(_config_window, QkNorm.ALL_HEADS, clips_qkv=True),
        TopKRouter=Router(_softmax_gate),
        SparseMoeBlock=Block(),
    ),
    "hunyuan_v1_moe": _sparse("HunYuanMoEV1", _ROTATING, Gate=_OTHER_ROUTER, Moe=_SHARING),
    "gpt_oss": _sparse(
        "GptOss",
        Attention(_window_and_sinks, half_tables=True),
        TopKRouter=_ROUTER,
        MLP=Block("router", returns_weights=True),
    ),
    "deepseek_v2": _sparse(
        "DeepseekV2", _LATENT, RMSNorm=Norm(is_cached=True), TopkRouter=_OTHER_ROUTER, Moe=_SHARING
    ),
    "deepseek_v3": _sparse(
        "DeepseekV3", _LATENT, RMSNorm=Norm(is_cached=True), TopkRouter=_GROUPED_ROUTER, MoE=_SHARING
    ),
    "deepseek_v4": _sparse(
        "DeepseekV4",
        Stock(Part.ATTENTION, "is compressed attention"),
        RMSNorm=Norm(is_cached=True),
        MLP=Stock(Part.MLP, "clamps its gate"),
        TopKRouter=_OTHER_ROUTER,
        HashRouter=_OTHER_ROUTER,
        SparseMoeBlock=_SHARING,
        HyperConnection=HyperConnection(),
        HyperHead=HyperHead(),
        DecoderLayer=HyperLayer(),
        Model=Stock(Part.BACKBONE, "has compressed attention"),
    ),
    "llama4": _named("Llama4", ForCausalLM=Loss(), ForConditionalGeneration=Loss(inner="language_model"))
    | _dense(
        "Llama4Text",
        Rotating(rotations.complex_pairs, "apply_rotary_emb"),
        L2Norm=Norm(),
        WeightlessRMSNorm=Norm(),
        MLP=Mlp(activation="activation_fn"),
        Moe=InputWeightedBlock(),
        Model=_WHOLE_ROWS,
        DecoderLayer=Layer(mlp="feed_forward", withholds=("position_ids",)),
    ),
    # Multimodal. Those with little here have a text tower of another family.
    "llava": _multimodal("Llava"),
    "paligemma": _multimodal("PaliGemma"),
    "smolvlm": _multimodal("SmolVLM"),
    "internvl": _multimodal("InternVL", VisionRMSNorm=Norm()),
    "pixtral": _named("Pixtral", RMSNorm=Norm(), MLP=Mlp(), Attention=_ROTATING),
    "mllama": _multimodal(
        "Mllama",
        ForCausalLM=Loss(),
        TextRMSNorm=Norm(),
        TextMLP=Mlp(),
        TextModel=_WHOLE_ROWS,
        TextSelfAttention=Attention(_no_options, dropout="dropout"),
        TextCrossAttention=Stock(Part.ATTENTION, "attends to the image"),
        SelfAttentionDecoderLayer=Layer(
            withholds=("cross_attention_states", "cross_attention_mask", "full_text_row_masked_out_mask")
        ),
        CrossAttentionDecoderLayer=Stock(Part.LAYER, "gates its branches"),
    ),
    "qwen2_vl": _dense("Qwen2VL", _WINDOWED, **_TOWER)
    | _multimodal("Qwen2VL")
    | {"Qwen2MLP": Mlp(), "VisionAttention": _VISION},
    "qwen2_5_vl": _dense("Qwen2_5_VL", _WINDOWED, **_TOWER)
    | _multimodal("Qwen2_5_VL", VisionAttention=_VISION)
    | {"Qwen2MLP": Mlp()},
    "qwen3_vl": _dense("Qwen3VLText", Attention(_no_options, QkNorm.HEAD))
    | _multimodal("Qwen3VL", VisionAttention=_VISION),
    "qwen3_vl_moe": _sparse(
        "Qwen3VLMoeText", Attention(_no_options, QkNorm.HEAD), TopKRouter=_ROUTER, SparseMoeBlock=Block()
    )
    | _multimodal("Qwen3VLMoe", VisionAttention=_VISION),
    "glm4v": _dense(
        "Glm4vText", Rotating(partial(rotations.pairs, doubled=True)), MLP=_PACKED_MLP, DecoderLayer=_GLM_LAYER
    )
    | _multimodal("Glm4v", RMSNorm=Norm(), VisionAttention=_VISION)
    | {"Glm4VisionMlp": Mlp()},
    "glm4v_moe": _sparse("Glm4vMoeText", _PLAIN, TopkRouter=_GROUPED_ROUTER, MoE=_SHARING)
    | _multimodal("Glm4vMoe", RMSNorm=Norm(), VisionAttention=_VISION)
    | {"Glm4vMoeisionMlp": Mlp()},
}

FAMILIES = tuple(Family(*entry) for entry in _CLASSES.items())
