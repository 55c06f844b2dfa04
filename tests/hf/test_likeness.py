"""Like layers share one description, and a layer that differs in any way has its own."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn

import warpsmith as ws
from support.models import assert_same_training, loss_and_gradients, padded_batch, small_model
from warpsmith.hf import likeness, steps

peft = pytest.importorskip("peft")
LAYERS = 4


def adapted(**lora):
    config = peft.LoraConfig(target_modules=".*_proj", init_lora_weights=False, **lora)
    return peft.get_peft_model(small_model("qwen3", num_hidden_layers=LAYERS, use_sliding_window=False), config)


def layers_of(model):
    return model.get_decoder().layers


def descriptions(model):
    with mock.patch.object(steps, "decoder_layer", wraps=steps.decoder_layer) as described:
        model(**padded_batch())
    return described.call_count


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def along_rows(_module, _inputs, output):
    return output + output.roll(1, 1)


def second_adapter(layer):
    (linear := layer.mlp.down_proj).update_layer("other", 4, 8, peft.LoraConfig(init_lora_weights=False))
    linear.set_adapter(["default", "other"])


def swap_children(layer):
    layer.mlp._modules["gate_proj"] = layer.mlp._modules.pop("gate_proj")


CHANGES = {
    "hook": lambda layer: layer.mlp.up_proj.lora_A.default.register_forward_hook(along_rows),
    "pre-hook": lambda layer: layer.input_layernorm.register_forward_pre_hook(lambda _, x: 1 + x[0]),
    "forward": lambda layer: setattr(layer.mlp.act_fn, "forward", torch.tanh),
    "patched forward": lambda layer: setattr(layer.self_attn.q_norm, "forward", torch.tanh),
    "class": lambda layer: setattr(layer.mlp.up_proj.base_layer, "__class__", Doubled),
    "activation": lambda layer: setattr(layer.mlp, "act_fn", nn.GELU()),
    "epsilon": lambda layer: setattr(layer.self_attn.k_norm, "variance_epsilon", 0.5),
    "attention scale": lambda layer: setattr(layer.self_attn, "scaling", 1.0),
    "scale as a tensor": lambda layer: layer.mlp.up_proj.scaling.update(default=torch.tensor(3.0)),
    "adapter scale": lambda layer: layer.self_attn.v_proj.scale_layer(3),
    "disabled": lambda layer: layer.self_attn.o_proj.enable_adapters(False),
    "merged": lambda layer: layer.mlp.gate_proj.requires_grad_(False).merge(),
    "second adapter": second_adapter,
    "no adapter": lambda layer: setattr(layer.mlp, "up_proj", layer.mlp.up_proj.base_layer),
    "bias": lambda layer: setattr(layer.mlp.down_proj.base_layer, "bias", nn.Parameter(torch.randn(64))),
    "trained": lambda layer: layer.mlp.requires_grad_(),
    "tied": lambda layer: setattr(layer.input_layernorm, "weight", layer.post_attention_layernorm.weight),
    "order": swap_children,
    "buffer": lambda layer: layer.mlp.register_buffer("counts", torch.zeros(3)),
    "absent child": lambda layer: layer.mlp.add_module("extra", None),
}


@pytest.mark.parametrize("place", [0, 2])
@pytest.mark.parametrize("change", CHANGES)
def test_one_layer_that_differs(change, place):
    stock, batch = adapted(), padded_batch()
    patched = ws.patch(copy.deepcopy(stock))
    for model in (stock, patched):
        torch.manual_seed(1)
        CHANGES[change](layers_of(model)[place])
    assert_same_training(stock, patched, **batch)


def test_a_hook_may_change_a_later_layer():
    stock = adapted()
    patched = ws.patch(copy.deepcopy(stock))
    for layers in map(layers_of, (stock, patched)):
        change = mock.Mock(side_effect=lambda *_, last=layers[-1]: CHANGES["adapter scale"](last))
        change.__module__ = "torch.distributed.fsdp.api"  # Those hooks leave the padding dropped.
        layers[1].register_forward_pre_hook(change)
    assert_same_training(stock, patched, **padded_batch())


@pytest.mark.parametrize(("family", "kinds"), [("llama", 1), ("qwen2", 2), ("gemma2", 2), ("mixtral", 1)])
def test_each_kind_of_layer_is_described_once(family, kinds):
    model = ws.patch(small_model(family, num_hidden_layers=LAYERS))
    assert descriptions(model) == kinds
    model.gradient_checkpointing_enable()
    assert descriptions(model) == kinds


def test_adapters_drop_what_they_would_if_each_layer_were_described():
    model, batch, results = ws.patch(adapted(lora_dropout=0.3)).train(), padded_batch(), []
    assert descriptions(model) == 1
    for most in (likeness._MOST_KINDS, -1):
        torch.manual_seed(0)
        with mock.patch.object(likeness, "_MOST_KINDS", most):
            results.append(loss_and_gradients(model, **batch))
    torch.testing.assert_close(*results, rtol=0, atol=0)
