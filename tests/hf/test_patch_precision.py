import copy
import pickle

import pytest
import torch
from torch import nn

import warpsmith as ws
from support import steps
from support.models import EXPERTS, FAMILY_OPTIONS, FINE, loss_and_gradients, small_batch, small_model
from warpsmith.selftest.compare import assert_identical, relative_error


def quantized_weights(model):
    return steps.quantized_weights(model, **small_batch(model.device))


def projections(model, layers=None):
    names = {name for name, _ in model.named_parameters() if "_proj" in name and not name.endswith("bias")}
    return {name for name in names if layers is None or int(name.split(".")[2]) in layers}


def assert_near(actual, expected, tolerance):
    for name in expected:
        if not name.endswith("k_proj.bias"):  # Its gradient is all but 0.
            assert relative_error(actual[name], expected[name]) < tolerance, name


@pytest.mark.parametrize("family", FAMILY_OPTIONS)
def test_every_projection_and_nothing_else_is_in_the_recipe(family):
    # With every expert chosen, no near-tie can send a token elsewhere.
    stock, batch = small_model(family, num_experts_per_tok=EXPERTS, topk_group=4), small_batch()
    patched = ws.patch(copy.deepcopy(stock), FINE)
    assert quantized_weights(patched) == projections(stock)
    assert_near(loss_and_gradients(patched, **batch), loss_and_gradients(stock, **batch), 0.05)
    assert_identical(patched.state_dict(), stock.state_dict())


@pytest.mark.parametrize("family", ["llama", "qwen3"])
@pytest.mark.parametrize("mixed", [False, True])
def test_fp8_is_near_the_unquantized_model(family, mixed, device):
    model = small_model(family, device, torch.float32 if mixed else torch.bfloat16, intermediate_size=128)
    batch = small_batch(device)
    with torch.autocast(device.type, torch.bfloat16, enabled=mixed):
        plain = loss_and_gradients(ws.patch(model), **batch)
        quantized = loss_and_gradients(ws.patch(model, "fp8", quantize_head=True), **batch)
    assert_near(quantized, plain, 0.35)
    assert quantized["loss"] != plain["loss"]


@pytest.mark.parametrize(
    ("precision", "layers", "chosen", "quantized"),
    [
        ("nvfp4", 1, None, [0]),
        ("nvfp4", 4, None, range(3)),
        ("nvfp4", 13, None, range(11)),
        ("nvfp4", 4, [], range(4)),
        ("fp8", 4, None, range(4)),
        ("fp8", 16, None, range(14)),
        ("fp8_blockwise", 6, None, range(5)),
        ("mxfp8", 6, None, range(5)),
        ("mxfp4", 2, None, [0, 1]),
        ("fp8", 4, (0, -1), [1, 2]),
    ],
)
def test_layers_left_in_bf16(precision, layers, chosen, quantized):
    model = ws.patch(small_model(num_hidden_layers=layers), precision, bf16_layers=chosen)
    assert quantized_weights(model) == projections(model, quantized)


def test_patching_again_replaces_the_precision_and_unpatch_ends_it():
    stock, batch = small_model("qwen3_moe"), small_batch()
    model = ws.patch(copy.deepcopy(stock), "mxfp4", quantize_head=True)
    for precision in ("fp8", "bf16"):
        fresh = pickle.loads(pickle.dumps(ws.patch(copy.deepcopy(stock), precision)))
        assert_identical(
            loss_and_gradients(ws.patch(model, precision), **batch), loss_and_gradients(fresh, **batch)
        )
    ws.unpatch(ws.patch(model, "nvfp4"))
    assert not any("forward" in vars(module) for module in model.modules())


def test_the_head_is_quantized_only_on_request():
    model, batch = small_model(), small_batch()
    plain = ws.patch(model)(**batch).loss
    assert ws.patch(model, "mxfp4", bf16_layers=[0, 1])(**batch).loss == plain
    assert ws.patch(model, "mxfp4", bf16_layers=[0, 1], quantize_head=True)(**batch).loss != plain
    assert ws.patch_report(model).replaced[""] == "linear_cross_entropy, in mxfp4"


def test_the_report_names_the_precision():
    report = ws.patch_report(ws.patch(small_model("deepseek_v3"), "mxfp8"))
    for name in ("0.mlp", "0.self_attn.kv_b_proj", "1.self_attn.o_proj", "1.mlp.experts", "1.mlp.shared_experts"):
        assert report.replaced[f"model.layers.{name}"].endswith("in mxfp8")
    with pytest.warns(UserWarning, match="cannot quantize to nvfp4: 1 of MixtralExperts, as act_fn is ReLU"):
        report = ws.patch_report(ws.patch(small_model("mixtral", hidden_act="relu"), "nvfp4", bf16_layers=[1]))
    assert "in nvfp4" in report.replaced["model.layers.0.self_attn"]
    assert "nvfp4" not in report.replaced["model.layers.1.self_attn"]
    assert "no quantization" in report.left["model.layers.0.mlp.experts"]


class Adapter(nn.Module):
    def __init__(self, base_layer):
        super().__init__()
        self.base_layer = base_layer

    def forward(self, x):
        return self.base_layer(x) * 1.5


class Doubling(nn.Linear):
    def forward(self, x):
        return super().forward(x) * 2


@pytest.mark.filterwarnings("ignore:warpsmith.patch cannot quantize")
@pytest.mark.parametrize("patches_first", [False, True])
def test_hooks_and_adapters_run_around_quantized_projections(patches_first):
    stock, batch = small_model(num_hidden_layers=1), small_batch()
    patched = ws.patch(copy.deepcopy(stock), FINE if patches_first else "bf16")
    for layer in (stock.model.layers[0], patched.model.layers[0]):
        layer.self_attn.k_proj.register_forward_hook(lambda _module, _inputs, output: output * 1.5)
        layer.self_attn.o_proj.__class__ = Doubling
        layer.mlp.up_proj = Adapter(layer.mlp.up_proj)
    if not patches_first:
        ws.patch(patched, FINE)
    assert quantized_weights(patched) == {name for name in projections(stock) if "o_proj" not in name}
    assert_near(loss_and_gradients(patched, **batch), loss_and_gradients(stock, **batch), 0.05)


def test_a_precision_that_would_hold_nowhere_is_refused():
    model = small_model(dtype=torch.float64)
    with pytest.raises(ValueError, match=r"fp8 would hold for no layer .*14 of Linear in torch\.float64"):
        ws.patch(model, "fp8")
    for module in model.float().modules():
        if type(module) is nn.Linear:
            module.__class__ = Doubling
    with pytest.raises(ValueError, match="14 of Doubling, which has a forward of its own"):
        ws.patch(model, "fp8")
    assert not ws.patch_report(model).replaced


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_generates_what_its_forward_pass_predicts(family):
    model, prompt = ws.patch(small_model(family), "mxfp8").eval(), small_batch(tokens=5)["input_ids"]
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    generated = model.generate(prompt, attention_mask=torch.ones_like(prompt), do_sample=False, **options)
    assert relative_error(torch.stack(generated.logits, 1), model(generated.sequences).logits[:, 4:-1]) < 0.005


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_nothing(reentrant):
    model, batch = ws.patch(small_model("gpt_oss"), "mxfp8"), small_batch() | {"use_cache": False}
    plain = loss_and_gradients(model, **batch)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_identical(loss_and_gradients(model, **batch), plain)


@pytest.mark.compiles
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_compiles_as_one_graph(family, device):
    torch.compiler.reset()
    model = ws.patch(
        small_model(family, device, num_hidden_layers=1, attn_implementation="eager"),
        "fp8",
        quantize_head=True,
        leave=["plan"],  # As under the compiler. The head's blocks would otherwise hold other rows.
    )
    batch = small_batch(device) | {"use_cache": False}
    eager = loss_and_gradients(model, **batch)
    model.compile(fullgraph=True, backend="aot_eager")
    assert_near(loss_and_gradients(model, **batch), eager, 0.01)


def test_bad_layers_are_named():
    model = small_model()
    with pytest.raises(ValueError, match=r"bf16_layers is \[0, 2\], expected indices of the 2 decoder layers"):
        ws.patch(model, "fp8", bf16_layers=(0, 2))
    with pytest.raises(TypeError, match="bf16_layers is 1, expected indices"):
        ws.patch(model, "fp8", bf16_layers=1)
