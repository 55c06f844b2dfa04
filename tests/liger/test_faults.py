"""Inputs that other kernel libraries have got wrong, through Liger's names. tests/ops has more of them."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoConfig
from transformers.models.falcon_h1.modeling_falcon_h1 import FalconH1MLP
from transformers.models.gemma4.modeling_gemma4 import Gemma4TextMLP
from transformers.models.llama.modeling_llama import LlamaMLP

import warpsmith as ws
from support.liger import CALLS, OURS, ROWS, WIDTH, profiled
from support.models import assert_same_training, small_batch, small_model
from warpsmith import reference
from warpsmith.liger import transformers as liger
from warpsmith.liger.transformers import functional as fn
from warpsmith.reference.heads import rope_inputs
from warpsmith.reference.inputs import randn
from warpsmith.reference.loss import linear_loss_inputs
from warpsmith.selftest.compare import (
    as_tuple,
    assert_close,
    assert_matches,
    evaluate,
    is_float,
    leaves,
    relative_error,
)
from warpsmith.selftest.layouts import every_other_column, in_layout

BF16, FP32 = torch.bfloat16, torch.float32
functions = pytest.mark.parametrize("call", [call for call in CALLS if ".functional." in call.path], ids=str)

# Every function


@functions
def test_nothing_is_overwritten_and_a_second_backward_pass_is_right(call, device):
    inputs = leaves(call.inputs(ROWS, WIDTH, FP32, device))
    sources = [x for x in inputs.values() if is_float(x) and x.requires_grad]
    outputs = as_tuple(call.on(OURS)(**inputs))
    upstream = [torch.randn_like(output) for output in outputs]
    before = [x.detach().clone() for x in sources + upstream]
    first = [gradient.clone() for gradient in torch.autograd.grad(outputs, sources, upstream, retain_graph=True)]
    assert all(map(torch.equal, torch.autograd.grad(outputs, sources, upstream), first))
    with torch.no_grad():
        call.on(OURS)(**inputs)
    assert all(map(torch.equal, sources + upstream, before))


@functions
def test_strided_inputs_and_the_gradient_of_a_sum(call, device):
    def summed(function):
        return lambda **inputs: sum(output.sum() for output in as_tuple(function(**inputs)))

    inputs = in_layout(every_other_column, call.inputs(ROWS, WIDTH, FP32, device))
    assert_matches(summed(call.on(OURS)), summed(call.oracle), inputs, ulps=16, floor=0.1)


@functions
def test_no_value_is_read_on_the_host(call):
    inputs = leaves(call.inputs(ROWS, WIDTH, FP32, "meta"))  # Reading one of these raises.
    sum(output.sum() for output in as_tuple(call.on(OURS)(**inputs))).backward()
    assert next(iter(inputs.values())).grad.is_meta


# Norms and rotation


@pytest.mark.parametrize("adds", [False, True])
def test_in_place_spares_a_gradient_that_another_branch_shares(device, adds):
    def ours(x, weight):
        if adds:
            return 2 * x + fn.liger_fused_add_rms_norm(x, torch.zeros_like(x), weight, 1e-6, in_place=True)[0]
        return 2 * x + fn.liger_rms_norm(x, weight, 1e-6, in_place=True)

    inputs = {"x": torch.randn(9, 40, device=device), "weight": torch.randn(40, device=device)}
    assert_matches(ours, lambda x, weight: 2 * x + reference.rms_norm(x, weight), inputs)


def test_layer_norm_keeps_its_statistics_in_fp32(device):
    # bf16 would put a mean near 101 a quarter of a standard deviation out.
    x = (torch.randn(64, 512, device=device) + 101.25).bfloat16()
    inputs = {"X": x, "W": randn(512, dtype=BF16, device=device), "B": randn(512, dtype=BF16, device=device)}
    ours = evaluate(lambda X, W, B: fn.liger_layer_norm(X, W, B, 1e-5), inputs)
    exact = evaluate(lambda X, W, B: F.layer_norm(X, (512,), W, B), inputs, torch.float64)
    for name, expected in exact.items():
        assert relative_error(ours[name], expected) <= 1.05 * relative_error(expected.bfloat16(), expected), name


def test_an_fp32_residual_is_not_narrowed(device):
    x, residual = randn(4, 16, dtype=BF16, device=device), torch.randn(4, 16, device=device)
    assert torch.equal(liger.LigerFusedAddRMSNorm(16).to(device)(x, residual)[1], x + residual)


@pytest.mark.parametrize("columns", [16, 6])
def test_narrow_tables_and_tables_without_a_batch_axis(device, columns):
    inputs = rope_inputs(5, 16, FP32, device, batch=3)
    inputs |= {name: inputs[name][0, :, :columns].contiguous() for name in ("cos", "sin")}
    assert_matches(liger.liger_rotary_pos_emb, reference.rope, inputs)


@pytest.mark.parametrize("width", [2**power + extra for power in (12, 13, 14, 15, 16) for extra in (0, 8)])
def test_a_row_shared_by_blocks_counts_each_column_once(device, width):
    # Where all columns are alike, one counted twice moves each result by 1 / width, far above FP32's rounding.
    x, tolerance = torch.ones(2, width, device=device), {"rtol": 0.25 / width, "atol": 0.0}
    torch.testing.assert_close(fn.liger_softmax(x), x / width, **tolerance)
    torch.testing.assert_close(fn.liger_rms_norm(x, None, 0.0), x, **tolerance)
    signs = x.index_fill(1, torch.arange(width // 2, width, device=device), -1)
    torch.testing.assert_close(fn.liger_layer_norm(signs, x[0], x[0] * 0, 0.0), signs, **tolerance)
    loss = fn.liger_cross_entropy(x, x.new_zeros(2, dtype=torch.long))
    assert loss.item() == pytest.approx(math.log(width), abs=0.5 / width)


# Losses


def test_the_default_accumulator_loses_nothing_over_many_chunks(device):
    inputs = linear_loss_inputs(12288, 40, BF16, device)

    def error(**options):
        def loss(hidden, head_weight, bias, target):
            return fn.liger_fused_linear_cross_entropy(hidden, head_weight, target, bias, **options)

        return relative_error(evaluate(loss, inputs)["gradient of head_weight"], exact)

    exact = evaluate(reference.linear_cross_entropy, inputs, torch.float64)["gradient of head_weight"]
    assert error() == error(accum_dtype=FP32) < error(accum_dtype=BF16)


def test_a_vocabulary_of_one(device):
    hidden, head, _, target = leaves(linear_loss_inputs(5, 1, FP32, device)).values()
    for loss in (
        fn.liger_cross_entropy(hidden @ head.T, target),
        fn.liger_fused_linear_cross_entropy(hidden, head, target),
    ):
        assert all(x.abs().max() < 1e-6 for x in (loss, *torch.autograd.grad(loss, (hidden, head))))


@pytest.mark.parametrize(
    ("beta", "in_student", "in_teacher"),
    [(beta, value, value) for beta in (0.0, 0.3, 1.0) for value in (-math.inf, -200.0)]
    + [(0.3, -math.inf, None), (0.3, None, -math.inf), (0.0, None, -math.inf), (1.0, -math.inf, None)],
)
def test_jsd_of_probabilities_that_are_zero(device, beta, in_student, in_teacher):
    log_q, log_p = torch.randn(2, 4, 9, device=device).log_softmax(-1)
    for rows, value in ((log_q, in_student), (log_p, in_teacher)):
        if value is not None:
            rows[:, 2] = value
    ours = evaluate(lambda log_q: fn.liger_jsd(log_q, log_p, beta=beta), {"log_q": log_q})
    near_q, near_p = (x.double().clamp(min=-300) for x in (log_q, log_p))  # FP64 tells these from 0.
    exact = evaluate(lambda log_q: reference.jsd(log_q, near_p, beta=beta), {"log_q": near_q})
    for name, expected in exact.items():
        assert_close(ours[name], expected, name=name)


def test_fused_jsd_allocates_nothing_the_size_of_the_logits(device):
    student, head, *teacher = (torch.randn(3072, 8, device=device, requires_grad=True) for _ in range(4))
    logits_bytes = 3072 * 3072 * 4
    if device.type == "cuda":
        fn.liger_fused_linear_jsd(student, head, *teacher).backward()  # cuBLAS allocates its workspaces.
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        fn.liger_fused_linear_jsd(student, head, *teacher).backward()
        assert torch.cuda.max_memory_allocated() - before < logits_bytes
    else:
        with profiled() as profile:
            fn.liger_fused_linear_jsd(student, head, *teacher).backward()
        assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) < logits_bytes / 2


def test_fused_jsd_makes_no_gradient_without_grad_mode(device):
    def matmuls():
        with profiled() as profile:
            fn.liger_fused_linear_jsd(student, head, student, head)
        return sum(event.name in ("aten::mm", "aten::addmm") for event in profile.events())

    student, head = (torch.randn(8, 8, device=device, requires_grad=True) for _ in range(2))
    assert matmuls() > 2
    with torch.no_grad():
        assert matmuls() == 2


# Models

FALCON = {
    "mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_state": 4, "mamba_chunk_size": 8, "head_dim": 16,
    "mlp_bias": True, "mlp_multipliers": [0.7, 1.3], "lm_head_multiplier": 0.5,
}  # fmt: skip


def built_afterwards(family, device, **options):
    """A stock model, and one with its weights that was built after the entry point was called."""
    stock = small_model(family, device, **options)
    getattr(liger, f"apply_liger_kernel_to_{family}")()
    model = small_model(family, device, **options)
    model.load_state_dict(stock.state_dict())
    assert "model.layers.0.input_layernorm" in ws.patch_report(model).replaced
    return stock, model


def test_falcon_h1_keeps_its_multipliers(device):
    assert_same_training(*built_afterwards("falcon_h1", device, **FALCON), **small_batch(device))


def test_a_llama_built_afterwards_has_its_mlp_biases(device):
    stock, model = built_afterwards("llama", device, mlp_bias=True)
    assert model.model.layers[0].mlp.down_proj.bias is not None
    assert_same_training(stock, model, **small_batch(device))


@pytest.mark.parametrize(
    ("family", "stock_class", "our_class"),
    [
        ("llama", LlamaMLP, liger.LigerSwiGLUMLP),
        ("falcon_h1", FalconH1MLP, liger.LigerFalconH1SwiGLUMLP),
        ("falcon_h1", FalconH1MLP, liger.LigerFalconH1MLP),
        ("llama", LlamaMLP, liger.LigerMLP),
        ("llama", LlamaMLP, liger.swiglu.LigerHunyuanV1SwiGLUMLP),
    ],
)
def test_an_mlp_with_biases_is_the_stock_one(device, family, stock_class, our_class):
    config = AutoConfig.for_model(family, hidden_size=32, intermediate_size=24, **FALCON)
    stock, ours = stock_class(config).to(device, torch.float64), our_class(config).to(device)
    ours.load_state_dict(stock.state_dict())
    assert_matches(ours, stock, {"x": torch.randn(5, 32, device=device)}, ulps=4)


def test_the_norms_inside_attention_of_an_existing_model_are_patched():
    model = small_model("qwen3")
    liger.apply_liger_kernel_to_qwen3(model=model)
    assert {f"model.layers.0.self_attn.{name}_norm" for name in "qk"} <= ws.patch_report(model).replaced.keys()


@pytest.mark.parametrize("addition", ["bias", "lora"])
def test_what_is_added_to_the_head_counts(device, addition):
    stock = small_model("qwen2", device)
    if addition == "bias":
        stock.lm_head.bias = torch.nn.Parameter(torch.randn(stock.lm_head.out_features, device=device))
    else:
        peft = pytest.importorskip("peft")
        stock = peft.get_peft_model(stock, peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False))
    model = copy.deepcopy(stock)
    liger._apply_liger_kernel_to_instance(model)
    assert ws.patch_report(model).replaced
    assert_same_training(stock, model, **small_batch(device))


@pytest.mark.parametrize("family", ["olmo2", "gpt_oss"])
def test_families_that_multiply_by_the_norms_weight_in_fp32(device, family):
    model = small_model(family, device, BF16)
    x = randn(64, 64, dtype=BF16, device=device)
    expected = model.model.norm(x)
    liger._apply_liger_kernel_to_instance(model)
    assert "model.norm" in ws.patch_report(model).replaced
    assert (model.model.norm(x) != expected).float().mean() < 0.01  # Llama's rounding changes about a quarter.


@pytest.mark.parametrize("layer", [0, 3])
def test_gemma4s_mlp_is_twice_as_wide_where_the_stock_one_is(layer):
    sizes = {"hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 4, "num_kv_shared_layers": 2}
    layer_types = ["sliding_attention", "full_attention"] * 2
    config = AutoConfig.for_model("gemma4_text", use_double_wide_mlp=True, layer_types=layer_types, **sizes)
    stock, ours = Gemma4TextMLP(config, layer), liger.geglu.LigerGEGLUMLPForGemma4(config, layer)
    ours.load_state_dict(stock.state_dict())
    x = torch.randn(3, 32)
    torch.testing.assert_close(ours(x), stock(x))
