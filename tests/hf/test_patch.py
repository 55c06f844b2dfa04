import copy
import functools
import inspect
import pickle
from unittest import mock

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from transformers import AutoModelForCausalLM, CompileConfig, LlamaForCausalLM
from transformers.models.llama import modeling_llama

import warpsmith as ws
from support.models import (
    DENSE_OPTIONS,
    EXPERTS,
    FAMILY_OPTIONS,
    SPARSE_OPTIONS,
    are_unmade,
    assert_patch_changes_nothing,
    assert_same_training,
    calls_of,
    loss_and_gradients,
    small_batch,
    small_model,
)
from support.steps import kernel_calls
from warpsmith.selftest.compare import assert_close, assert_identical, relative_error


@pytest.fixture(params=FAMILY_OPTIONS)
def family(request):
    return request.param


@pytest.mark.parametrize("family", DENSE_OPTIONS)
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_stock_loss_and_gradients(family, device, attention):
    model = small_model(family, device)
    model.set_attn_implementation(attention)
    report = assert_patch_changes_nothing(model)
    assert set(report.left) == {"model.embed_tokens", "model.rotary_emb"}


@pytest.mark.parametrize("family", DENSE_OPTIONS)
def test_the_fused_ops_run(family):
    model = ws.patch(small_model(family))
    with torch.profiler.profile() as profile:
        calls = calls_of(model)
    operators = {event.key.split("::")[-1] for event in profile.key_averages()}
    assert calls["rms_norm_forward"] == calls["rms_norm_backward"] == 5
    assert calls["attention_forward"] == calls["attention_backward"] == 2
    assert calls["rms_norm_rope_forward" if family == "qwen3" else "rope"] == 4
    assert {"linear_cross_entropy", "silu", "rsqrt", "log_softmax"} & operators == {"linear_cross_entropy"}


@pytest.mark.parametrize("mode", ["bf16", "fp16", "autocast"])
def test_16_bits_are_as_accurate_as_stock(family, device, mode):
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16, "autocast": torch.float32}[mode]
    # Every token takes every expert, or a near-tie that rounds the other way would swamp the error.
    options = {"num_experts_per_tok": EXPERTS, "topk_group": 4} if family in SPARSE_OPTIONS else {}
    model, batch = small_model(family, device, dtype, **options), small_batch(device, tokens=40)
    exact = loss_and_gradients(copy.deepcopy(model).double(), **batch)

    def error(model):
        with torch.autocast(device.type, torch.bfloat16, enabled=mode == "autocast"):
            loss = model(**batch).loss
        loss.backward()
        assert loss.item() == pytest.approx(exact["loss"].item(), rel=5e-3)
        pairs = [(p.grad.flatten(), exact[name].flatten()) for name, p in model.named_parameters()]
        return relative_error(*map(torch.cat, zip(*pairs, strict=True)))

    assert error(ws.patch(copy.deepcopy(model))) < 1.2 * error(model)


@pytest.mark.parametrize(
    "extra",
    [
        lambda batch: {"num_items_in_batch": 57},
        lambda batch: {"num_items_in_batch": torch.tensor(57)},
        lambda batch: {"shift_labels": batch["labels"].flip(1)},
        lambda batch: {"ignore_index": 7, "labels": batch["labels"].clamp(min=7)},
        lambda batch: {"attention_mask": (batch["labels"] != -100).long()},
        lambda batch: {"position_ids": torch.stack([torch.arange(13), torch.arange(13) % 7]), "use_cache": False},
        lambda batch: {"logits_to_keep": 5, "labels": batch["labels"][:, -5:]},
        lambda batch: {"logits_to_keep": torch.tensor([1, 4, 9]), "labels": batch["labels"][:, -3:]},
    ],
    ids=["items", "items-tensor", "shift", "ignore", "padding", "packed", "keep", "keep-tensor"],
)
def test_forward_keywords(family, extra):
    batch = small_batch()
    assert_patch_changes_nothing(small_model(family), **batch | extra(batch))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("stands_back", [False, True], ids=["fused", "stands-back"])
def test_gradient_checkpointing(family, device, reentrant, stands_back):
    model = small_model(family, device)
    patched = ws.patch(copy.deepcopy(model))
    patched.gradient_checkpointing_enable({"use_reentrant": reentrant})
    if stands_back:
        patched.model.layers[1].input_layernorm.register_forward_hook(lambda *_: None)
    runs = []
    for index, layer in enumerate(patched.model.layers):
        layer.self_attn.register_forward_pre_hook(lambda *_, index=index: runs.append(index))
    assert_same_training(model, patched, **small_batch(device))
    assert runs == [0, 1, 1, 0]


def test_a_subclass_that_keeps_the_forward_is_patched():
    model = small_model()
    layer = model.model.layers[0]
    layer.__class__ = type("Derived", (type(layer),), {})  # As FSDP does.
    assert "model.layers.0" in assert_patch_changes_nothing(model).replaced


@pytest.mark.parametrize("trained", ["lm_head", "up_proj.weight", "k_proj.bias", "layernorm", "down_proj", "embed"])
def test_frozen_parameters(trained):
    model = small_model(tie_word_embeddings=False)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(trained in name)
    assert_patch_changes_nothing(model)


def test_gradients_accumulate_and_an_optimizer_follows_stock(device):
    models = [small_model(device=device)]
    models.append(ws.patch(copy.deepcopy(models[0])))
    batches = [small_batch(device) for _ in range(4)]
    for model in models:
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for index, batch in enumerate(batches):
            model(**batch).loss.backward()
            if index % 2:
                optimizer.step()
                optimizer.zero_grad()
    for stock, patched in zip(*(model.parameters() for model in models), strict=True):
        assert_close(patched, stock, ulps=32)


@pytest.mark.compiles
@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_compiles_as_one_graph(family, device):
    torch.compiler.reset()
    model = small_model(family, device, num_hidden_layers=1)
    patched = ws.patch(copy.deepcopy(model))
    patched.compile(fullgraph=True)
    assert_same_training(model, patched, **small_batch(device), use_cache=False)


@pytest.mark.compiles
@pytest.mark.parametrize("form", ["padded", "packed", "own mask"])
def test_a_compiled_model_attends_without_transformers_dense_masks(form, device):
    torch.compiler.reset()
    model, batch = small_model("mistral", device, num_hidden_layers=1), small_batch(device)
    if form == "padded":
        batch["attention_mask"] = torch.tensor(
            [[0] * 3 + [1] * 10, [1] * 4 + [0] + [1] * 6 + [0] * 2], device=device
        )
    elif form == "packed":
        batch |= {"position_ids": torch.arange(13, device=device)[None] % 7, "use_cache": False}
    else:  # Its keys are not seen by intervals of queries.
        batch["attention_mask"] = (torch.arange(169, device=device) % 3 > 0).view(1, 1, 13, 13)
    patched, graphs = ws.patch(copy.deepcopy(model)), []
    patched.compile(fullgraph=True, backend=lambda graph, _: graphs.append(graph.code) or graph)
    assert_same_training(model, patched, **batch)
    assert ("scaled_dot_product_attention" in graphs[0]) == (form == "own mask" or device.type == "cuda")  # FP32.


@pytest.mark.parametrize("compiles", [False, pytest.param(True, marks=pytest.mark.compiles)])
@pytest.mark.parametrize("where", ["builder", "interface", "backbone"])
def test_a_mask_from_replaced_code_holds(where, compiles, monkeypatch):
    from transformers import AttentionMaskInterface
    from transformers.models.llama import modeling_llama

    torch.compiler.reset()
    model, mask = small_model(num_hidden_layers=1), (torch.arange(169) % 3 > 0).view(1, 1, 13, 13)
    patched, forward = ws.patch(copy.deepcopy(model)), type(model.model).forward
    if where == "builder":
        monkeypatch.setattr(modeling_llama, "create_causal_mask", lambda **_: mask)
    elif where == "interface":
        monkeypatch.setitem(AttentionMaskInterface._global_mapping, "sdpa", lambda **_: mask)
    else:
        monkeypatch.setattr(type(model.model), "forward", lambda x, **k: forward(x, **k | {"attention_mask": mask}))
    if compiles:
        patched.compile(fullgraph=True, backend="eager")
    assert_same_training(model, patched, **small_batch())


def test_few_tokens_without_gradients_run_only_the_ops_that_save_launches(device):
    model, ids = small_model("qwen3", device).eval(), small_batch(device)["input_ids"]
    options = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(ids, **options).logits
    with kernel_calls() as calls:
        logits = ws.patch(model).generate(ids, **options).logits
    assert_close(torch.stack(logits), torch.stack(expected), ulps=32)
    assert set(calls) == {"rms_norm_forward", "rope"}


@pytest.mark.parametrize("leave", [(), ["plan"]], ids=str)
def test_a_reference_pass_on_few_tokens_has_the_bits_of_the_policys(device, leave):
    model, ids = ws.patch(small_model("qwen3", device), leave=leave), small_batch(device)["input_ids"]
    model.model.layers[0].mlp.register_forward_hook(lambda *_: None)  # So that this layer is not fused whole.
    logits = model(ids, use_cache=False).logits
    with torch.no_grad():
        assert torch.equal(model.eval()(ids, use_cache=False).logits, logits)


def test_a_checkpointed_model_traces_as_one_graph():
    torch.compiler.reset()
    model = small_model(num_hidden_layers=1)
    patched = ws.patch(copy.deepcopy(model))
    patched.gradient_checkpointing_enable()
    graphs = []
    patched.compile(fullgraph=True, dynamic=True, backend=lambda graph, _: graphs.append(graph.code) or graph)
    assert_same_training(model, patched, **small_batch(), use_cache=False)
    assert ["tag_activation_checkpoint" in code for code in graphs] == [True]


def test_other_outputs_keep_their_values_and_places(family):
    model, batch = small_model(family), small_batch() | {"output_hidden_states": True, "return_dict": False}
    loss, _, cache, states = model(**batch)
    patched_loss, logits, patched_cache, patched_states = ws.patch(model)(**batch)
    assert are_unmade(logits)
    expected, actual = (
        (loss, cache.layers[0].keys, *states),
        (patched_loss, patched_cache.layers[0].keys, *patched_states),
    )
    for pair in zip(actual, expected, strict=True):
        assert_close(*pair, ulps=8)


def test_generate(family, device):
    model, prompt = small_model(family, device).eval(), small_batch(device)["input_ids"]
    options = {"max_new_tokens": 8, "do_sample": False, "attention_mask": torch.ones_like(prompt)}
    assert torch.equal(model.generate(prompt, **options), ws.patch(model).generate(prompt, **options))


def compiled_generation(model, prompt, **options):
    """The logits, and how many guards the compiler checks for each token."""
    torch.compiler.reset()
    counts = []

    def count(guards):
        counts.append(len(guards))
        return [True] * len(guards)

    config = CompileConfig(
        True, backend=lambda graph, *_, **__: graph, mode=None, options={"guard_filter_fn": count}
    )
    config._compile_all_devices = True
    options |= {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    output = model.eval().generate(prompt, cache_implementation="static", compile_config=config, **options)
    return torch.stack(output.logits), counts


def test_compiled_generation_checks_the_stock_guards_alone_and_leaves_the_model_patched():
    model, prompt = small_model(num_hidden_layers=1), small_batch()["input_ids"]
    patched = ws.patch(copy.deepcopy(model))
    report = str(ws.patch_report(patched))
    (expected, stock_counts), (logits, counts) = (compiled_generation(each, prompt) for each in (model, patched))
    assert_close(logits, expected, ulps=32)
    assert counts == stock_counts != []
    with pytest.raises(KeyboardInterrupt):
        compiled_generation(patched, prompt, streamer=mock.Mock(**{"put.side_effect": [0, 0, KeyboardInterrupt]}))
    assert str(ws.patch_report(patched)) == report
    assert inspect.signature(patched.generate) == inspect.signature(model.generate)


def test_one_instance_alone_changes_and_unpatch_restores_it(family):
    model, batch = small_model(family), small_batch()
    other, parameters = copy.deepcopy(model), dict(model.named_parameters())
    before, attributes = loss_and_gradients(model, **batch), [set(vars(module)) for module in model.modules()]
    assert ws.patch(ws.patch(model)) is model
    assert list(model.state_dict()) == list(other.state_dict())
    assert all(parameter is parameters[name] for name, parameter in model.named_parameters())
    assert_identical(loss_and_gradients(other, **batch), before)
    assert not are_unmade(small_model(family)(**batch).logits)
    assert ws.unpatch(model) is model
    assert [set(vars(module)) for module in model.modules()] == attributes
    assert_identical(loss_and_gradients(model, **batch), before)


def test_the_signature_that_trainer_reads_is_kept():
    model = small_model()
    stock = inspect.signature(model.forward)
    assert inspect.signature(ws.patch(model).forward) == stock


def test_positional_arguments():
    model, (ids, labels) = small_model(), small_batch().values()
    arguments = (ids, torch.ones_like(ids), None, None, None, labels)
    assert_close(model(*arguments).loss, ws.patch(model)(*arguments).loss)
    with pytest.raises(TypeError, match="multiple values"):
        model(ids, input_ids=ids)


def test_a_forward_with_unknown_parameters_is_left(monkeypatch):
    stock = modeling_llama.LlamaMLP.forward

    def forward(self, x, gain=2):
        return stock(self, x) * gain

    forward.__module__ = stock.__module__  # As if a later release of transformers had written it.
    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", forward)
    assert "model.layers.0.mlp" in assert_patch_changes_nothing(small_model()).left


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))], ids=["copy", "pickle"]
)
def test_a_clone_is_patched_and_has_its_own_weights(family, clone):
    model, batch = ws.patch(small_model(family)), small_batch()
    expected, cloned = loss_and_gradients(model, **batch), clone(model)
    for parameter in model.parameters():
        parameter.data.zero_()
    assert_identical(loss_and_gradients(cloned, **batch), expected)


def test_saves_as_a_stock_model(tmp_path):
    model = ws.patch(small_model())
    model.save_pretrained(tmp_path)
    assert_same_training(AutoModelForCausalLM.from_pretrained(tmp_path).train(), model, **small_batch())


class Adapter(nn.Linear):
    def forward(self, x):
        return super().forward(x) * 1.5


def adapt(model, name):
    model.get_submodule(name).__class__ = Adapter


def hook(model, name):
    model.get_submodule(name).register_forward_hook(lambda _module, _inputs, output: output * 1.5)


def rebind(model, name):
    module = model.get_submodule(name)
    module.forward = lambda x: type(module).forward(module, x) * 1.5


@pytest.mark.parametrize("before_patch", [True, False])
@pytest.mark.parametrize(
    ("change", "name", "owner", "reason"),
    [
        (adapt, "lm_head", "", "not a plain nn.Linear"),
        (hook, "lm_head", "", "lm_head has a hook"),
        (adapt, "model.layers.0.self_attn.v_proj", "model.layers.0.self_attn", "not a plain nn.Linear"),
        (hook, "model.layers.1.mlp.down_proj", "model.layers.1.mlp", "down_proj has a hook"),
        (rebind, "model.layers.1.mlp.up_proj", "model.layers.1.mlp", "up_proj has a forward of its own"),
        (hook, "model.layers.1.mlp.act_fn", "model.layers.1.mlp", "act_fn has a hook"),
        (hook, "model.layers.0.post_attention_layernorm", "model.layers.0", "layernorm has a hook"),
        (rebind, "model.layers.0.input_layernorm", "model.layers.0", "input_layernorm is not patched"),
    ],
)
def test_adapters_and_hooks_are_honoured_and_reported(change, name, owner, reason, before_patch):
    stock = small_model()
    patched = copy.deepcopy(stock)
    change(stock, name)
    change(patched if before_patch else ws.patch(patched), name)
    assert_same_training(stock, ws.patch(patched), **small_batch())
    assert reason in ws.patch_report(patched).left[owner]


def test_a_head_bias_is_used():
    model = small_model(tie_word_embeddings=False)
    model.lm_head = nn.Linear(64, model.config.vocab_size, bias=True)
    assert assert_patch_changes_nothing(model).replaced[""] == "linear_cross_entropy"


def test_another_activation_is_left():
    report = assert_patch_changes_nothing(small_model(hidden_act="relu"))
    assert "not SiLU or GELU" in report.left["model.layers.0.mlp"]


def test_a_custom_loss_is_left():
    model = small_model()
    model.loss_function = lambda logits, **_: logits.square().mean()
    assert "loss_function" in assert_patch_changes_nothing(model).left[""]


def test_float64_is_left():
    model, batch = small_model(dtype=torch.float64), small_batch()
    expected = loss_and_gradients(model, **batch)
    assert_identical(loss_and_gradients(ws.patch(model), **batch), expected)
    assert "torch.float64" in ws.patch_report(model).left["model.norm"]


def test_a_subclass_with_its_own_forward_is_left():
    class Scaled(LlamaForCausalLM):
        def forward(self, **batch):
            output = super().forward(**batch)
            output.loss = output.loss * 3
            return output

    model = small_model()
    model.__class__ = Scaled
    assert "no replacement for Scaled" in assert_patch_changes_nothing(model).left[""]


def test_a_class_that_another_library_changed_is_left(monkeypatch):
    monkeypatch.setattr(
        modeling_llama.LlamaMLP, "forward", lambda self, x: self.down_proj(self.up_proj(x) + self.gate_proj(x))
    )
    assert "model.layers.0.mlp" in assert_patch_changes_nothing(small_model()).left


@pytest.mark.parametrize("name", ["LlamaMLP", "LlamaRMSNorm", "LlamaAttention", "LlamaDecoderLayer", "Linear"])
@pytest.mark.parametrize("before_patch", [True, False])
def test_a_forward_that_is_wrapped_on_its_class_is_called(name, before_patch, monkeypatch):
    cls, stock = getattr(modeling_llama, name, nn.Linear), small_model()
    patched, forward = ws.patch(copy.deepcopy(stock)), cls.forward

    @functools.wraps(forward)
    def scaled(*args, **kwargs):
        output = forward(*args, **kwargs)
        return (output[0] * 0.9, *output[1:]) if isinstance(output, tuple) else output * 0.9

    monkeypatch.setattr(cls, "forward", scaled)
    assert_same_training(stock, ws.patch(patched) if before_patch else patched, **small_batch())


@pytest.mark.parametrize("name", ["mlp", "self_attn", "input_layernorm", ""])
def test_a_hook_may_change_an_output_in_place(name):
    stock = small_model()
    stock.model.layers[0].get_submodule(name).register_forward_hook(
        lambda *given: [(given[2][0] if isinstance(given[2], tuple) else given[2]).mul_(0.5), None][1]
    )
    assert_patch_changes_nothing(stock)


def test_forward_mode_derivatives_are_the_stock_ones(family):
    stock = small_model(family, attn_implementation="eager")
    x, tangent = torch.randn(2, 2, 13, 64)

    def derivative(model):
        return torch.func.jvp(lambda x: model(inputs_embeds=x, use_cache=False).logits, (x,), (tangent,))[1]

    actual = derivative(ws.patch(copy.deepcopy(stock)))
    assert actual.any()
    assert_close(actual, derivative(stock), ulps=32)


def test_dual_tensors_keep_their_tangents_without_grad_mode():
    stock = small_model(attn_implementation="eager")
    x, tangent = torch.randn(2, 2, 13, 64)

    def derivative(model):
        with torch.no_grad(), forward_ad.dual_level():
            logits = model(inputs_embeds=forward_ad.make_dual(x, tangent), use_cache=False).logits
            return forward_ad.unpack_dual(logits).tangent

    torch.testing.assert_close(derivative(ws.patch(copy.deepcopy(stock))), derivative(stock))


def test_hub_kernels_give_way():
    model = small_model()
    norm = model.model.norm
    # As transformers 5.27 leaves a model that it has loaded.
    norm.forward, model._use_kernels = lambda x: x, True
    model.reset_kernels = lambda: vars(norm).pop("forward")
    assert ws.patch_report(ws.patch(model)).replaced["model.norm"] == "rms_norm"


def test_an_unknown_family_is_left_with_a_warning():
    model = small_model("cohere", logit_scale=0.3, eos_token_id=2)
    with pytest.warns(UserWarning, match="left all of this CohereForCausalLM as it is"):
        report = assert_patch_changes_nothing(model)
    assert not report.replaced


def test_the_report_reads_well():
    text = str(ws.patch_report(ws.patch(small_model("qwen3"))))
    assert "  model.layers.*.self_attn.q_norm (2): rms_norm\n" in text
    assert "\nLeft:\n" in text


def test_bad_arguments():
    with pytest.raises(ValueError, match="precision is 'int3', expected 'bf16'"):
        ws.patch(small_model(), precision="int3")
    with pytest.raises(TypeError, match=r"model is a str, expected a torch\.nn\.Module"):
        ws.patch("llama")
