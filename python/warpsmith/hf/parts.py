"""The kinds of module that `patch` knows, each with the ways in which one family's differs from another's."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, ClassVar, dataclass_transform

from warpsmith.hf import rotations

Options = Callable[[Any], dict[str, Any]]
_ATTENDING = "hidden_states position_embeddings attention_mask position_ids cache kwargs"
_ROUTED = "hidden_states top_k_index top_k_weights router_indices routing_weights"


class Part(Enum):
    NORM = "RMSNorm"
    LAYER_NORM = "LayerNorm"
    MLP = "MLP"
    ATTENTION = "Attention"
    ROUTER = "TopKRouter"
    EXPERTS = "Experts"
    SPARSE_BLOCK = "SparseMoeBlock"
    HYPER_CONNECTION = "HyperConnection"
    LAYER = "DecoderLayer"
    BACKBONE = "Model"
    CAUSAL_LM = "ForCausalLM"


@dataclass_transform(frozen_default=True)
class Kind:
    """Each subclass is a frozen dataclass.

    `takes` has the parameters that its stock forward may have, since one with others may compute something else.
    Without it the stock forward still runs, and so may take anything.
    """

    part: Part
    takes: frozenset[str] | None

    def __init_subclass__(cls, part: Part | None = None, takes: str | None = None) -> None:
        cls.takes = None if takes is None else frozenset(takes.split())
        if part is not None:
            cls.part = part
        dataclass(frozen=True)(cls)

    def knows(self, parameters: set[str]) -> bool:
        return self.takes is None or parameters <= self.takes


class Stock(Kind):
    """A module that is left, though a precision still finds the projections in it."""

    part: Part
    reason: str


class Norm(Kind, part=Part.NORM, takes="hidden_states x"):
    #: Its result goes into the cache, so it must have the stock dtype even under autocast.
    is_cached: bool = False
    # These differ between releases of one family, so `recognise` fills them in from the stock forward.
    offset: float = 0.0
    casting: str = "llama"
    eps_name: str = "variance_epsilon"


class LayerNorm(Kind, part=Part.LAYER_NORM, takes="input"):
    #: Added to the weight, in the weight's dtype.
    offset: float = 0.0


class Mlp(Kind, part=Part.MLP, takes="x hidden_state hidden_states"):
    """`down_proj(activation(gate) * up)`."""

    #: The projections that make the gate and then up.
    inputs: tuple[str, ...] = ("gate_proj", "up_proj")
    activation: str = "act_fn"
    #: `gate_multiplier` scales the gate, and `down_multiplier` the result.
    is_scaled: bool = False


class QkNorm(Enum):
    """What `q_norm` and `k_norm` are given. They come before the rotation."""

    HEAD = auto()  # [B, T, H, d] or [B, H, T, d]
    ALL_HEADS = auto()  # [B, T, H * d]


class Attention(Kind, part=Part.ATTENTION, takes=_ATTENDING):
    """Projections, norms if any, a rotation of halves, the model's attention function and `o_proj`."""

    function: ClassVar[str] = "apply_rotary_pos_emb"

    #: The keywords that the family adds to the call of its attention function.
    options: Options
    qk_norm: QkNorm | None = None
    inputs: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    dropout: str = "attention_dropout"
    #: Whether a module rotates at all, where only some do.
    rotates: Callable[[Any], bool] | None = None
    #: q, k and v are clamped to `config.clip_qkv`, where that is set.
    clips_qkv: bool = False
    #: The rotary tables have a column for each pair of elements, rather than for each element.
    half_tables: bool = False
    #: q and k keep their dtype beside wider tables.
    keeps_dtype: bool = False

    @property
    def rotation(self) -> Callable[..., Any]:
        """As that of `Rotating`, for when its stock forward must run."""
        return functools.partial(rotations.halves, keeps_dtype=self.keeps_dtype, half_tables=self.half_tables)


class Rotating(Kind, part=Part.ATTENTION):
    """Any other attention. Its stock forward runs, with `rope` behind the function that it rotates by."""

    #: Takes that function and then its arguments. None leaves it.
    rotation: Callable[..., Any] | None
    function: str = "apply_rotary_pos_emb"


class Router(Kind, part=Part.ROUTER, takes="hidden_states"):
    #: The keywords of `routing.gate` that differ from a normalised softmax.
    gate_options: Options
    #: The input and the weight are widened before their matmul.
    fp32_logits: bool = False
    #: The routing weights are FP32, rather than of the logits' dtype.
    fp32_weights: bool = False


class Experts(Kind, part=Part.EXPERTS, takes=_ROUTED):
    """Their weights lie in one parameter for each projection."""


class Block(Kind, part=Part.SPARSE_BLOCK, takes="hidden_states"):
    """A router and its experts, and nothing else."""

    router: str = "gate"
    #: It returns the routing weights after its result.
    returns_weights: bool = False


class SharingBlock(Kind, part=Part.SPARSE_BLOCK):
    """A block that adds a shared expert. Its stock forward runs, but PEFT merges no adapter into its experts."""


class InputWeightedBlock(Kind, part=Part.SPARSE_BLOCK, takes="hidden_states"):
    """Llama 4's: the scores scale the experts' inputs, and the stock forward gives every expert every token."""


class Layer(Kind, part=Part.LAYER, takes=f"{_ATTENDING} use_cache"):
    """Two residual branches that each begin with a norm: `self_attn` after `input_layernorm`, and the MLP."""

    second_norm: str = "post_attention_layernorm"
    mlp: str = "mlp"
    #: The modules that end the two branches: norms, or dropouts.
    ends: tuple[str, str] | None = None
    #: `residual_multiplier` scales both branches.
    is_scaled: bool = False
    #: Arguments that it does not pass to its attention.
    withholds: tuple[str, ...] = ()

    def knows(self, parameters: set[str]) -> bool:
        return super().knows(parameters.difference(self.withholds))


class HyperConnection(Kind, part=Part.HYPER_CONNECTION, takes="hidden_streams"):
    """Makes a sublayer's input from the residual's streams, and the coefficients that mix its result back."""

    #: The projection, its scales and its biases.
    weights: tuple[str, str, str] = ("fn", "scale", "base")


class HyperHead(Kind, part=Part.HYPER_CONNECTION, takes="x"):
    """Joins the streams after the last layer."""

    weights: tuple[str, str, str] = ("hc_fn", "hc_scale", "hc_base")


class HyperLayer(Kind, part=Part.LAYER, takes=f"{_ATTENDING} input_ids"):
    """A layer whose two branches are in the hyper-connections `attn_hc` and `ffn_hc`."""


class Backbone(Kind, part=Part.BACKBONE):
    """A text decoder. Its stock forward runs, and calls `layers` with the masks that it asks transformers for."""

    #: Its layers mix tokens only by attention and never count them, so they may be given the live ones alone.
    compacts: bool = True
    #: A classifier reads one position of each row, which may be padding.
    is_pooled: bool = False


class Loss(Kind, part=Part.CAUSAL_LM):
    """A whole model. Its stock forward runs, and hands `lm_head`'s result to `loss_function`."""

    #: The child that holds and calls `lm_head`, if the model does not.
    inner: str | None = None


Classes = Mapping[str, Kind]
