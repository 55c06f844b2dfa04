from functools import partial

import pytest
import torch

import warpsmith as ws
from support import recipes
from warpsmith import reference
from warpsmith.layers import head_cross_entropy, head_products
from warpsmith.ops import matmul
from warpsmith.reference.inputs import randn
from warpsmith.selftest.compare import assert_identical, evaluate, is_float, relative_error
from warpsmith.selftest.oracles import cast_head

BF16 = torch.bfloat16


def head(device, tokens=150):
    return {
        "hidden": randn(tokens, 128, dtype=BF16, device=device),
        "head_weight": randn(272, 128, dtype=BF16, device=device, scale=0.1),
        "bias": randn(272, dtype=BF16, device=device),
        "target": torch.randint(272, (tokens,), device=device),
    }


def test_is_a_linear_layer_and_its_loss(device, precision, fenced, monkeypatch):
    def apart(hidden, head_weight, bias, target):
        return ws.cross_entropy(ws.linear(hidden, head_weight, bias, precision=precision), target)

    monkeypatch.setattr(head_products, "_MOST_WIDE_CHANNELS", 0)

    # NVFP4's amax and random bits go by the chunk. The upstream gradient comes after the fused casts.
    inputs, chunk = head(device), 256 if precision == "nvfp4" else 128
    results = []
    for function in (partial(ws.linear_cross_entropy, precision=precision, chunk_tokens=chunk), apart):
        torch.manual_seed(1)
        results.append(evaluate(function, inputs, upstream=lambda loss, _: torch.ones_like(loss)))
    for name, result in results[0].items():
        assert relative_error(result, results[1][name]) < 0.005, name
    recipes.assert_near_unquantized(
        results[0],
        evaluate(ws.linear_cross_entropy, inputs, upstream=lambda loss, _: torch.ones_like(loss)),
        precision,
    )


@pytest.mark.parametrize("has_bias", [False, True])
def test_a_few_large_channels_stay_in_16_bits(device, precision, dtype, has_bias, monkeypatch):
    inputs = {name: x if name == "target" else x.to(dtype) for name, x in head(device).items()}
    inputs["head_weight"] = inputs["head_weight"][:256]
    inputs |= {"bias": inputs["bias"][:256] if has_bias else None, "target": inputs["target"] % 256}
    inputs["hidden"][:, [3, 77]] = 40
    wide = {name: x.double() if is_float(x) else x for name, x in inputs.items()}
    exact, errors = reference.linear_cross_entropy(**wide, reduction="none"), []
    for channels in (64, 0):
        monkeypatch.setattr(head_products, "_MOST_WIDE_CHANNELS", channels)
        errors.append((ws.linear_cross_entropy(**inputs, precision=precision, reduction="none") - exact).norm())
    assert errors[0] < 0.6 * errors[1]


@pytest.mark.parametrize("trained", ["hidden", "head_weight", "bias"])
def test_one_gradient_alone(device, trained):
    inputs, function = head(device, 20), partial(ws.linear_cross_entropy, precision="mxfp8")
    alone = evaluate(lambda source: function(**inputs | {trained: source}), {"source": inputs[trained]})
    assert torch.equal(alone["gradient of source"], evaluate(function, inputs)[f"gradient of {trained}"])


IN_FP8 = partial(ws.linear_cross_entropy, precision="fp8")


@pytest.fixture
def exponentials(monkeypatch):
    monkeypatch.setattr(head_cross_entropy, "exponentials_are_faster", lambda *_: True)


@pytest.mark.sanitizer
@pytest.mark.parametrize("reduction", ["sum", "none"])
@pytest.mark.parametrize(("tokens", "classes", "spread"), [(0, 128, 0), (1, 128, 0), (131, 384, 0), (290, 640, 4)])
def test_cast_exponentials(device, tokens, classes, spread, reduction, fenced, monkeypatch):
    monkeypatch.setattr(matmul, "LARGEST_WHOLE_BYTES", 128 * 384)  # So the last case's gradient comes in slices.
    ours = partial(IN_FP8, reduction=reduction, chunk_tokens=160)
    cast_head.check(ours, cast_head.inputs_of(tokens, classes, device, spread), reduction=reduction)


@pytest.mark.parametrize("options", [{}, {"z_loss": 0.01}, {"use_token_scaling": True}], ids=str)
@pytest.mark.parametrize("width", [72, 256])
def test_cast_exponentials_err_no_more_than_cast_logits(device, options, width, monkeypatch):
    inputs = {
        "hidden": randn(200, width, dtype=BF16, device=device),
        "head_weight": randn(2048, width, dtype=BF16, device=device, scale=0.2),
        "target": torch.randint(2048, (200,), device=device),
    }
    exact, results = evaluate(partial(ws.linear_cross_entropy, **options), inputs), []
    for takes_them in (True, False):
        monkeypatch.setattr(head_cross_entropy, "exponentials_are_faster", lambda *_, answer=takes_them: answer)
        results.append(evaluate(partial(IN_FP8, **options), inputs))
    for name in exact:
        ours, plain = (relative_error(each[name], exact[name]) for each in results)
        assert ours != plain
        assert ours < 1.05 * plain + 0.005, name


def test_a_nan_among_cast_exponentials_stays_in_its_row_unless_that_is_ignored(device, exponentials):
    inputs = cast_head.inputs_of(20, 256, device)
    inputs["target"][:2] = torch.tensor([5, -100])
    inputs["hidden"][:2, 0] = torch.nan
    results = evaluate(partial(IN_FP8, reduction="none"), inputs)
    assert results["output 0"].isnan().tolist() == [True] + [False] * 19
    assert results["gradient of hidden"].isnan().any(1).tolist() == [True] + [False] * 19


def test_a_bad_target_among_cast_exponentials_gives_nan_on_a_gpu(gpu, exponentials, fenced):
    inputs = cast_head.inputs_of(20, 256, gpu)
    inputs["target"][3:6] = torch.tensor([256, -1, 2**40])
    results = evaluate(partial(IN_FP8, reduction="none"), inputs)
    assert results["output 0"].isnan().nonzero().flatten().tolist() == [3, 4, 5]
    assert results["gradient of hidden"][3:6].isnan().all()


def test_only_hopper_casts_exponentials(device, monkeypatch):
    made, make = [], head_cross_entropy.CastExponentialHead.__init__
    monkeypatch.setattr(
        head_cross_entropy.CastExponentialHead, "__init__", lambda *given: made.append(make(*given))
    )
    IN_FP8(**cast_head.inputs_of(20, 256, device))
    assert bool(made) == (ws.explain_backend("scaled_mm", device).backend == "sm90")


def test_no_tokens(device):
    inputs = head(device, 0)
    quantized = evaluate(partial(ws.linear_cross_entropy, precision="fp8"), inputs)
    assert_identical(quantized, evaluate(ws.linear_cross_entropy, inputs))


def test_needs_wide_sums():
    with pytest.raises(TypeError, match="accum_dtype is None, expected float32 with fp8"):
        ws.linear_cross_entropy(**head("cpu", 2), precision="fp8", accum_dtype=None)
