"""A Qwen3-MoE with hyper-connections and Engram. Importing this registers it with transformers' Auto classes."""

from typing import Any

from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.qwen3_moe import modeling_qwen3_moe as qwen
from transformers.models.qwen3_moe.configuration_qwen3_moe import Qwen3MoeConfig

from warpsmith import mhc
from warpsmith.hf.guards import has_cache
from warpsmith.nn import Engram, HyperConnection, HyperHead


class EngramMoeConfig(Qwen3MoeConfig):
    """Qwen3-MoE's settings, the number of `streams`, the `engram_layers`, and `ws.nn.Engram`'s keywords."""

    model_type = "warpsmith_engram_moe"

    streams: int = 4
    engram_layers: list[int] | None = None
    engram_options: dict[str, Any] | None = None
    use_cache: bool = False


class _Branch(nn.Module):
    def __init__(self, norm: nn.Module, body: nn.Module) -> None:
        super().__init__()
        self.norm, self.body = norm, body

    def forward(self, x: Tensor, **kwargs: Any) -> Any:
        return self.body(self.norm(x), **kwargs)


class EngramMoeLayer(qwen.Qwen3MoeDecoderLayer):
    self_attn: Any
    mlp: Any

    def __init__(self, config: Any, index: int) -> None:
        super().__init__(config, index)
        shape = config.hidden_size, config.streams
        self.engram = None
        if index in (config.engram_layers or ()):
            options = {"layer_id": index, "layer_ids": config.engram_layers, **(config.engram_options or {})}
            self.engram = Engram(*shape, config.vocab_size, **options)
        self.self_attn = HyperConnection(_Branch(self.input_layernorm, self.self_attn), *shape)
        self.mlp = HyperConnection(_Branch(self.post_attention_layernorm, self.mlp), *shape)
        del self.input_layernorm, self.post_attention_layernorm

    def forward(self, hidden_states: Tensor, *, token_ids: Tensor, **kwargs: Any) -> Any:
        if hidden_states.dim() == 3:  # The embeddings.
            hidden_states = mhc.expand(hidden_states, self.mlp.streams)
        if self.engram is not None:
            hidden_states = self.engram(hidden_states, token_ids, kwargs["position_ids"].expand_as(token_ids))
        hidden_states, _ = self.self_attn(hidden_states, **kwargs)
        return self.mlp(hidden_states)


class _QwenExperts:
    @classmethod
    def _can_set_experts_implementation(cls) -> bool:
        return True  # transformers would look for the experts in this file's text.


class EngramMoeModel(_QwenExperts, qwen.Qwen3MoeModel):
    config_class = EngramMoeConfig
    _no_split_modules = ["EngramMoeLayer"]  # noqa: RUF012

    def __init__(self, config: Any) -> None:
        qwen.Qwen3MoePreTrainedModel.__init__(self, config)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size, config.pad_token_id)
        self.layers = nn.ModuleList(EngramMoeLayer(config, index) for index in range(config.num_hidden_layers))
        norm = qwen.Qwen3MoeRMSNorm(config.hidden_size, config.rms_norm_eps)
        self.norm = nn.Sequential(HyperHead(config.hidden_size, config.streams), norm)
        self.rotary_emb = qwen.Qwen3MoeRotaryEmbedding(config=config)
        self.gradient_checkpointing = False
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        if not isinstance(module, Engram | HyperConnection | HyperHead):
            super()._init_weights(module)
        elif not any(getattr(weight, "_is_hf_initialized", False) for weight in module.parameters(recurse=False)):
            module.reset_parameters()
            if isinstance(module, Engram):  # As large as the token embeddings.
                nn.init.normal_(module.table, std=self.config.initializer_range)

    def forward(self, input_ids: Tensor | None = None, **kwargs: Any) -> Any:
        if input_ids is None:
            raise ValueError("EngramMoeModel: input_ids is None, expected the tokens, which Engram looks up")
        if kwargs.get("use_cache") or has_cache(kwargs):
            raise ValueError("EngramMoeModel keeps no cache for Engram, so it expects use_cache=False and no cache")
        return super().forward(input_ids, **kwargs | {"use_cache": False}, token_ids=input_ids)


class EngramMoeForCausalLM(_QwenExperts, qwen.Qwen3MoeForCausalLM):
    config_class = EngramMoeConfig

    def __init__(self, config: Any) -> None:
        qwen.Qwen3MoePreTrainedModel.__init__(self, config)
        self.model = EngramMoeModel(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.vocab_size, self.router_aux_loss_coef = config.vocab_size, config.router_aux_loss_coef
        self.num_experts, self.num_experts_per_tok = config.num_experts, config.num_experts_per_tok
        self.post_init()


AutoConfig.register(EngramMoeConfig.model_type, EngramMoeConfig)
AutoModelForCausalLM.register(EngramMoeConfig, EngramMoeForCausalLM)
