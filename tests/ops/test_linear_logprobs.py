"""Each token's log-probability and entropy, by kept bands of classes and by chunks of tokens."""

import functools
import math

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import warpsmith as ws
from warpsmith import reference
from warpsmith.layers import head, head_products
from warpsmith.reference.loss import linear_loss_inputs
from warpsmith.selftest.compare import (
    assert_close,
    assert_identical,
    assert_matches,
    evaluate,
    leaves,
    relative_error,
)

ROUTES = pytest.mark.parametrize("chunk_tokens", [None, 16], ids=["bands", "chunks"])


def first(count, function, **options):
    return lambda **inputs: function(**inputs, **options, entropy=True)[:count]


def exact_inputs(tokens, classes, dtype, device):
    """16 bits hold their logits exactly."""
    inputs = linear_loss_inputs(tokens, classes, dtype, device)
    return inputs | {
        name: inputs[name].sign() / size for name, size in (("hidden", 1), ("head_weight", 4), ("bias", 4))
    }


@ROUTES
@pytest.mark.parametrize("options", [{}, {"temperature": 0.7, "softcap": 4.0, "logit_scale": 1.5}], ids=str)
@pytest.mark.parametrize(("tokens", "classes"), [(0, 8), (1, 1), (47, 41), (130, 4123)])
def test_every_result_and_both_gradients(device, dtype, tokens, classes, options, chunk_tokens, fenced):
    inputs = exact_inputs(tokens, classes, dtype, device)
    ours = functools.partial(ws.linear_logprobs, **options, chunk_tokens=chunk_tokens)
    ulps = 4 * max(1, classes**0.5 / 16) if dtype == torch.float32 else 4  # FP32 sums along the classes.
    assert_matches(first(2, ours), first(2, reference.linear_logprobs, **options), inputs, ulps=ulps)
    actual = ours(**leaves(inputs), entropy=True)
    exact = reference.linear_logprobs(**leaves(inputs, torch.float64), **options, entropy=True)
    for own, wanted in zip(actual[:4], exact[:4], strict=True):
        assert_close(own, wanted, floor=5)  # They are differences from the largest logit, which is about that.
    assert torch.equal(actual.is_top1, exact[4])
    assert [x.requires_grad for x in actual] == [True, True, False, False, False]


@ROUTES
def test_the_entropy_alone_has_a_gradient(device, chunk_tokens):
    ours = first(2, ws.linear_logprobs, chunk_tokens=chunk_tokens)
    sides = (lambda side=side, **x: side(**x)[1] for side in (ours, first(2, reference.linear_logprobs)))
    assert_matches(*sides, linear_loss_inputs(20, 700, torch.float32, device), ulps=4)


@ROUTES
def test_confident_tokens_among_masked_classes(device, chunk_tokens):
    logits = torch.zeros(2, 1000, device=device)
    target = torch.tensor([300, 999], device=device)
    logits[range(2), target] = 27
    mask = torch.zeros(1000, device=device).index_fill(0, torch.arange(256, device=device), -math.inf)

    def run(function, logits, bias, **options):
        return function(torch.eye(2).to(logits), logits.T, target, bias=bias, entropy=True, **options)[:2]

    ours = functools.partial(run, ws.linear_logprobs, bias=mask, chunk_tokens=chunk_tokens)
    oracle = functools.partial(run, reference.linear_logprobs, bias=mask.double().clamp(min=-1e4))
    actual, exact = evaluate(ours, {"logits": logits}), evaluate(oracle, {"logits": logits}, torch.float64)
    assert exact["output 0"].abs().max() < 1e-8
    for name in exact:
        torch.testing.assert_close(actual[name].double(), exact[name], rtol=1e-4, atol=0)


@pytest.fixture
def products(monkeypatch):
    """How many logits each product has made or taken."""
    sizes = []
    into, outer = head_products.Product.into, head.weight_gradient

    def counted_into(product, out):
        sizes.append(max(product.a.numel(), out.numel()))
        return into(product, out)

    monkeypatch.setattr(head_products.Product, "into", counted_into)
    monkeypatch.setattr(head, "weight_gradient", lambda *x, **how: sizes.append(x[1].numel()) or outer(*x, **how))
    return sizes


@pytest.mark.parametrize(("tokens", "trains_head", "expected"), [(96, False, 2), (48, True, 3), (96, True, 3.225)])
def test_the_number_of_products(device, tokens, trains_head, expected, products):
    inputs = linear_loss_inputs(tokens, 10240, torch.float32, device)
    hidden, weight = inputs["hidden"].requires_grad_(), inputs["head_weight"].requires_grad_(trains_head)
    result = ws.linear_logprobs(hidden, weight, inputs["target"], temperature=0.9, entropy=True)
    (result.logprobs * torch.randn(tokens, device=device)).sum().backward()
    assert sum(products) / (tokens * 10240) == pytest.approx(expected)


@pytest.mark.parametrize("count", [1, 2], ids=["logprobs", "and entropy"])
def test_a_frozen_head(device, dtype, count):
    inputs = exact_inputs(47, 700, dtype, device)
    frozen = {name: inputs.pop(name) for name in ("head_weight", "bias")}
    wide = {name: x.double() for name, x in frozen.items()}
    sides = first(count, ws.linear_logprobs, **frozen), first(count, reference.linear_logprobs, **wide)
    assert_matches(*sides, inputs, ulps=4)


def test_kept_logits_serve_a_retained_graph_and_a_checkpoint(device):
    inputs = leaves(linear_loss_inputs(130, 4123, torch.bfloat16, device))
    sources = [inputs[name] for name in ("hidden", "head_weight", "bias")]
    total = ws.linear_logprobs(**inputs).sum()
    passes = [
        dict(enumerate(torch.autograd.grad(total, sources, retain_graph=retains))) for retains in (True, False)
    ]
    assert_identical(*passes)
    replayed = checkpoint(ws.linear_logprobs, **inputs, use_reentrant=False).sum()
    assert_identical(dict(enumerate(torch.autograd.grad(replayed, sources))), passes[0])


def test_in_a_recipe(device):
    inputs = linear_loss_inputs(40, 256, torch.bfloat16, device, 128)
    actual = evaluate(first(2, ws.linear_logprobs, precision="fp8"), inputs)
    for name, exact in evaluate(first(2, reference.linear_logprobs), inputs, torch.float64).items():
        assert 1e-4 < relative_error(actual[name], exact) < 0.1, name


@pytest.mark.compiles
def test_compiles_as_one_graph(device):
    torch.compiler.reset()
    ours = torch.compile(first(2, ws.linear_logprobs, temperature=0.5), fullgraph=True, backend="aot_eager")
    oracle = first(2, reference.linear_logprobs, temperature=0.5)
    assert_matches(ours, oracle, linear_loss_inputs(20, 41, torch.float32, device), ulps=4)


@pytest.mark.parametrize("option", ["temperature", "softcap", "logit_scale"])
def test_bad_options_are_named(option):
    with pytest.raises(ValueError, match=f"linear_logprobs: {option} is 0, expected a finite number above 0"):
        ws.linear_logprobs(**linear_loss_inputs(4, 9, torch.float32, "cpu"), **{option: 0})


@pytest.mark.parametrize("trains", [False, True])
def test_a_bad_target_shows(device, trains):
    inputs = linear_loss_inputs(4, 9, torch.float32, device)
    inputs["target"][1] = 9
    inputs["head_weight"].requires_grad_(trains)
    if device.type == "cpu":
        with pytest.raises(ValueError, match=r"target\[1\] is 9"):
            ws.linear_logprobs(**inputs)
    else:
        for result in ws.linear_logprobs(**inputs, entropy=True)[:4]:
            assert result.isnan().tolist() == [False, True, False, False]


def test_a_learned_temperature_is_refused():
    x, temperature = torch.randn(2, 8), torch.tensor(0.5, requires_grad=True)
    with pytest.raises(TypeError, match="temperature is a tensor, expected a number"):
        ws.linear_logprobs(x, x, torch.arange(2), temperature=temperature)
