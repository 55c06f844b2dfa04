"""A small random model of every family, with options off their defaults, and a batch that reaches all of it."""

import copy
import itertools

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from support.models import EXPERTS, FAMILY_OPTIONS, SHAPE, VOCABULARY, assert_same_results, randomized

IMAGE = VOCABULARY - 1
_TEXT = SHAPE | {"vocab_size": VOCABULARY, "pad_token_id": None, "bos_token_id": 1, "eos_token_id": 2}


def _rope(**parameters):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0} | parameters}


_BIASES = {"attention_bias": True, "mlp_bias": True}
_WINDOWS = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
_HALF_TURNED = _rope(partial_rotary_factor=0.5)
_GEMMA = _WINDOWS | {"head_dim": 32, "attention_bias": True, "final_logit_softcapping": 1.5}
_GEMMA2 = _GEMMA | {"query_pre_attn_scalar": 20}
_GEMMA4 = _GEMMA | {
    "num_hidden_layers": 4, "layer_types": _WINDOWS["layer_types"] * 2, "num_kv_shared_layers": 2,
    "global_head_dim": 32, "vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 8,
    "pad_token_id": 0,
}  # fmt: skip
_DELTA = {
    "layer_types": ["linear_attention", "full_attention"], "head_dim": 32, "attention_bias": True,
    "linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4,
}  # fmt: skip
_DELTA_3D = _DELTA | _rope(partial_rotary_factor=0.5, mrope_section=[4, 2, 2])
_MOE = {"num_experts_per_tok": 3, "moe_intermediate_size": 24, "router_aux_loss_coef": 0.5}
_QWEN_MOE = _MOE | {"num_experts": EXPERTS, "shared_expert_intermediate_size": 40}
_LLAMA4 = {
    "head_dim": 16, "num_local_experts": EXPERTS, "num_experts_per_tok": 2, "intermediate_size": 24,
    "intermediate_size_mlp": 88, "moe_layers": [1], "no_rope_layers": [1, 0], "floor_scale": 4,
    "attention_chunk_size": 6, "attention_bias": True,
}  # fmt: skip
_TURNED_3D = _rope(mrope_section=[4, 2, 2])
_HALF_TURNED_3D = _rope(partial_rotary_factor=0.5, mrope_section=[2, 1, 1])

TEXT = FAMILY_OPTIONS | {
    "ministral": _WINDOWS | {"head_dim": 32},
    "smollm3": _BIASES | {"no_rope_layers": [1, 0]},
    "granite": _BIASES | {
        "logits_scaling": 3.0, "residual_multiplier": 0.4, "embedding_multiplier": 2.0, "attention_multiplier": 0.1,
    },
    "phi3": _HALF_TURNED | {"sliding_window": 5, "resid_pdrop": 0.2},
    "qwen3_5_text": _DELTA_3D,
    "gemma": {"head_dim": 32, "hidden_act": "gelu", "attention_bias": True},
    "gemma2": _GEMMA2 | {"attn_logit_softcapping": 0.5, "attn_implementation": "eager"},
    "gemma3_text": _GEMMA2,
    "gemma4_text": _GEMMA4 | {
        "enable_moe_block": True, "num_experts": EXPERTS, "top_k_experts": 3, "moe_intermediate_size": 24,
        "attention_k_eq_v": True, "num_global_key_value_heads": 1,
    },
    "olmo2": {"attention_bias": True},
    "olmo3": _WINDOWS | {"attention_bias": True},
    "glm4": _HALF_TURNED | {"head_dim": 32},
    "nemotron": _BIASES | _HALF_TURNED | {"norm_eps": 1e-3},
    "falcon_h1": _BIASES | {
        "mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 8, "key_multiplier": 0.6,
        "lm_head_multiplier": 0.3, "mlp_multipliers": [0.7, 1.3], "attention_in_multiplier": 1.2,
    },
    "exaone4": _WINDOWS,
    "hunyuan_v1_dense": {"head_dim": 32, "attention_bias": True},
    "qwen3_next": _DELTA | _QWEN_MOE | {"norm_topk_prob": False, "mlp_only_layers": [0]},
    "qwen3_5_moe_text": _DELTA_3D | _QWEN_MOE,
    "hunyuan_v1_moe": {"head_dim": 32, "num_experts": EXPERTS, "moe_topk": 3, "intermediate_size": 24},
    "deepseek_v2": FAMILY_OPTIONS["deepseek_v3"] | {"topk_method": "group_limited_greedy", "mlp_bias": True},
    "deepseek_v4": _MOE | {
        "n_routed_experts": EXPERTS, "num_key_value_heads": 1, "head_dim": 32, "partial_rotary_factor": 0.25,
        "q_lora_rank": 32, "o_groups": 2, "o_lora_rank": 16, "index_n_heads": 2, "index_head_dim": 16,
        "index_topk": 8, "sliding_window": 5, "swiglu_limit": 0.8, "hc_mult": 2, "hc_sinkhorn_iters": 2,
        "layer_types": ["sliding_attention", "compressed_sparse_attention"], "mlp_layer_types": ["hash_moe", "moe"],
    },
    "llama4_text": _LLAMA4,
}  # fmt: skip

# Each tower makes four tokens of an image of 4 x 4 patches of 2 x 2 pixels, or of one half as wide.
_TOWER = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 1, "num_attention_heads": 2}
_TOWER |= {"image_size": 8, "patch_size": 2}
_SMALL_TOWER = _TOWER | {"image_size": 4}
_SIGLIP = _SMALL_TOWER | {"model_type": "siglip_vision_model", "vision_use_head": False}
_GRID_TOWER = {"depth": 1, "hidden_size": 32, "intermediate_size": 40, "num_heads": 2, "patch_size": 2}
_GRID_TOWER |= {"out_hidden_size": 64, "num_position_embeddings": 9, "deepstack_visual_indexes": [0]}


def _pixels(*shape):
    return lambda is_image: {"pixel_values": torch.randn(2, *shape)}


def _typed_pixels(is_image):
    return {"pixel_values": torch.randn(2, 3, 4, 4), "token_type_ids": is_image.long()}


def _grid(is_image):
    grids = torch.tensor([[1, 4, 4], [1, 2, 8]])
    return {"pixel_values": torch.randn(32, 24), "image_grid_thw": grids, "mm_token_type_ids": is_image.int()}


def _placed_patches(is_image):
    places = torch.tensor(list(itertools.product(range(4), range(4)))).expand(2, 16, 2)
    return {
        "pixel_values": torch.rand(2, 16, 12),
        "image_position_ids": places,
        "mm_token_type_ids": is_image.int(),
    }


def _tiles(is_image):
    return {
        "pixel_values": torch.randn(2, 1, 1, 3, 4, 4),
        "aspect_ratio_ids": torch.ones(2, 1, dtype=torch.long),
        "aspect_ratio_mask": torch.ones(2, 1, 1, dtype=torch.long),
        "cross_attention_mask": is_image.cumsum(1).clamp(max=1)[..., None, None],
    }


def _tower_of(family):
    return TEXT[family] | {"model_type": family}


#: The text tower's options, the vision tower's, the whole model's, and the batch's images.
MULTIMODAL = {
    "llava": (
        _tower_of("llama"), _SMALL_TOWER | {"model_type": "clip_vision_model"}, {"vision_feature_layer": -1},
        _pixels(3, 4, 4),
    ),
    "paligemma": (_tower_of("gemma"), _SIGLIP | {"projection_dim": 64}, {"projection_dim": 64}, _typed_pixels),
    "smolvlm": (_tower_of("llama"), _TOWER, {"pad_token_id": 0}, _pixels(1, 3, 8, 8)),
    "internvl": (_tower_of("qwen2"), _TOWER | {"use_qk_norm": True}, {}, _pixels(3, 8, 8)),
    "gemma3": (_GEMMA2, _SIGLIP, {"mm_tokens_per_image": 4}, _typed_pixels),
    "gemma4": (
        _GEMMA4,
        _TOWER | {"num_key_value_heads": 2, "head_dim": 16, "pooling_kernel_size": 2, "position_embedding_size": 8},
        {}, _placed_patches,
    ),
    "llama4": (
        _LLAMA4,
        _TOWER | {"intermediate_size": 128, "projector_input_dim": 48, "projector_output_dim": 48,
                  "vision_output_dim": 48},
        {}, _pixels(3, 8, 8),
    ),
    "mllama": (
        {"cross_attention_layers": [1], **_rope()},
        _SMALL_TOWER | {"attention_heads": 2, "num_global_layers": 1, "intermediate_layers_indices": [0],
                        "vision_output_dim": 64, "max_num_tiles": 1, "supported_aspect_ratios": [[1, 1]]},
        {}, _tiles,
    ),
    "qwen2_vl": (_TURNED_3D, _GRID_TOWER | {"embed_dim": 32, "hidden_size": 64}, {}, _grid),
    "qwen2_5_vl": (
        _TURNED_3D | _WINDOWS | {"use_sliding_window": True}, _GRID_TOWER | {"window_size": 8}, {}, _grid,
    ),
    "qwen3_vl": (_TURNED_3D | {"head_dim": 16, "attention_bias": True}, _GRID_TOWER, {}, _grid),
    "qwen3_vl_moe": (_TURNED_3D | _QWEN_MOE | {"mlp_only_layers": [0]}, _GRID_TOWER, {}, _grid),
    "qwen3_5": (_DELTA_3D, _GRID_TOWER, {}, _grid),
    "qwen3_5_moe": (_DELTA_3D | _QWEN_MOE, _GRID_TOWER, {}, _grid),
    "glm4v": (_HALF_TURNED_3D, _GRID_TOWER | {"image_size": 8}, {}, _grid),
    "glm4v_moe": (
        _HALF_TURNED_3D | _MOE | {"n_routed_experts": EXPERTS, "n_group": 4, "topk_group": 2},
        _GRID_TOWER | {"image_size": 8}, {}, _grid,
    ),
    # A vision tower alone, which Llava puts before a Mistral.
    "pixtral": (
        _tower_of("mistral"), _SMALL_TOWER | {"model_type": "pixtral", "hidden_act": "silu"},
        {"model_type": "llava", "vision_feature_layer": -1, "vision_feature_select_strategy": "full"},
        lambda is_image: {"pixel_values": torch.randn(2, 3, 4, 4), "image_sizes": torch.tensor([[4, 4], [4, 4]])},
    ),
}  # fmt: skip
SPECIMENS = [*TEXT, *MULTIMODAL]


def _model(name, options):
    if name in TEXT:
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(name, **_TEXT | TEXT[name] | options))
    text, vision, whole, _ = copy.deepcopy(MULTIMODAL[name])
    whole = {"model_type": name, "image_token_id": IMAGE, "experts_implementation": "eager"} | whole
    config = AutoConfig.for_model(text_config=_TEXT | text | options, vision_config=vision, **whole)
    return AutoModelForImageTextToText.from_config(config)


@torch.no_grad()
def _condition(model, name):
    """At these weights' random sizes, the stock model's own FP32 rounding would pass the tests' tolerance."""
    for path, parameter in model.named_parameters():
        if path.endswith("linear_attn.A_log"):
            parameter.sub_(4)
        if name.startswith("gemma4") and ("q_norm" in path or ".post_" in path):
            parameter.mul_(0.25)


def converted(model, batch, device, dtype):
    """`to(dtype)` would make Llama 4's complex table real."""

    def moved(x):
        return x.to(device, dtype if x.is_floating_point() else x.dtype) if torch.is_tensor(x) else x

    return model._apply(moved), {key: moved(value) for key, value in batch.items()}


def specimen(name, device="cpu", dtype=torch.float32, **options):
    """The model and a batch for it. `options` are those of its text tower."""
    model = randomized(_model(name, copy.deepcopy(options)))
    _condition(model, name)
    model.set_experts_implementation("eager")
    ids = torch.randint(3, IMAGE, (2, 13))
    batch = {"input_ids": ids, "labels": ids.masked_fill(torch.arange(13) < 6, -100), "use_cache": False}
    if name in MULTIMODAL:
        ids[:, 2:6] = IMAGE
        batch |= MULTIMODAL[name][-1](ids == IMAGE)
    if "router_aux_loss_coef" in (TEXT[name] if name in TEXT else MULTIMODAL[name][0]):
        batch["output_router_logits"] = True
    return converted(model.train(), batch, device, dtype)


def step(model, batch, autocast=False):
    """The loss and the gradients that it has, with the same dropout masks each time."""
    torch.manual_seed(1)
    model.zero_grad()
    with torch.autocast(model.device.type, torch.bfloat16, enabled=autocast):
        loss = model(**batch).loss
    loss.backward()
    return {"loss": loss.detach()} | {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def assert_same_step(stock, patched, batch):
    assert_same_results(step(patched, batch), step(stock, batch))
