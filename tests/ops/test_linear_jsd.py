import math
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import warpsmith as ws
from warpsmith import reference
from warpsmith.layers.head_jsd import token_divergences
from warpsmith.layers.head_products import Head
from warpsmith.reference.loss import linear_jsd_inputs
from warpsmith.selftest.compare import assert_identical, assert_matches, evaluate, leaves, relative_error

HEADS = ("student_hidden", "student_weight", "teacher_hidden", "teacher_weight")


@pytest.fixture(params=[True, False], ids=["bands", "accumulator"])
def ours(request):
    return partial(ws.linear_jsd, low_memory=request.param, chunk_tokens=16)


@pytest.mark.parametrize(("beta", "temperature"), [(0, 1), (0.1, 2), (0.5, -0.7), (1, 0.5)])
def test_options(device, dtype, ours, beta, temperature, fenced):
    inputs = linear_jsd_inputs(45, 333, dtype, device)
    inputs |= {name: inputs[name].unflatten(0, (5, 9)) for name in ("student_hidden", "teacher_hidden", "labels")}
    options = {"beta": beta, "temperature": temperature}
    results = assert_matches(partial(ours, **options), partial(reference.linear_jsd, **options), inputs, ulps=4)
    assert results["output 0"].dtype == torch.float32


def test_one_token_with_no_labels(device, fenced):
    inputs = linear_jsd_inputs(1, 1100, torch.float32, device)
    inputs = {name: inputs[name].squeeze(0) for name in HEADS}
    assert_matches(ws.linear_jsd, reference.linear_jsd, inputs, ulps=4)


@pytest.mark.parametrize("trained", HEADS)
def test_one_operand_is_trained(device, ours, trained):
    inputs = linear_jsd_inputs(45, 333, torch.bfloat16, device)
    expected, source = evaluate(ours, inputs), inputs.pop(trained)
    actual = evaluate(partial(ours, **inputs), {trained: source})
    assert_identical(actual, {name: expected[name] for name in ("output 0", f"gradient of {trained}")})


def test_a_second_backward_pass(device, ours):
    inputs = leaves(linear_jsd_inputs(45, 333, torch.bfloat16, device))
    loss, sources = ours(**inputs), [inputs[name] for name in HEADS]
    first = torch.autograd.grad(loss, sources, retain_graph=True)
    second = torch.autograd.grad(4 * loss, sources)
    assert all(torch.equal(4 * a, b) for a, b in zip(first, second, strict=True))


def test_every_row_ignored(device, dtype, ours, fenced):
    inputs = linear_jsd_inputs(20, 131, dtype, device)
    inputs["labels"].fill_(3)
    assert not any(x.any() for x in evaluate(partial(ours, ignore_index=3), inputs).values())


def test_many_chunks_round_the_weights_gradient_once(device, ours):
    inputs = linear_jsd_inputs(1024, 64, torch.bfloat16, device)
    exact = evaluate(reference.linear_jsd, inputs, torch.float64)["gradient of student_weight"]
    error = relative_error(evaluate(ours, inputs)["gradient of student_weight"], exact)
    assert error < 1.5 * relative_error(exact.bfloat16(), exact)


def test_fp16_gradients_survive_until_the_loss_scale_comes(device, ours):
    inputs = linear_jsd_inputs(64, 20000, torch.float16, device)
    scaled = partial(evaluate, inputs=inputs, upstream=lambda loss, _: torch.full_like(loss, 2.0**14))
    actual, exact = scaled(ours), scaled(reference.linear_jsd, dtype=torch.float64)
    for name in exact:
        assert relative_error(actual[name], exact[name]) < 2e-3, name


def count_products(monkeypatch):
    """The logits of each product that makes some."""
    sizes, write_logits = [], Head.write_logits

    def counted(head, chunk):
        logits = chunk.bands[0].logits
        sizes.append(logits.untyped_storage().nbytes() // logits.element_size())
        write_logits(head, chunk)

    monkeypatch.setattr(Head, "write_logits", counted)
    return sizes


def test_the_logits_never_all_exist(device, monkeypatch):
    sizes = count_products(monkeypatch)
    evaluate(ws.linear_jsd, linear_jsd_inputs(3072, 3072, torch.float32, device))
    assert 0 < max(sizes) <= 3072 * 3072 // 3


@pytest.mark.parametrize(("grad_mode", "frozen"), [(False, False), (True, True)])
def test_no_gradient_is_made_that_nobody_wants(device, ours, grad_mode, frozen):
    made = []

    class Watched(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            results = func(*args, **(kwargs or {}))
            if func.namespace == "warpsmith":
                made.append([x is not None for x in results[2:6]])
            return results

    inputs = leaves(linear_jsd_inputs(20, 131, torch.float32, device))
    inputs["student_weight"].requires_grad_(not frozen)
    with torch.set_grad_enabled(grad_mode), Watched():
        ours(**inputs)
    assert made == [[grad_mode, False, False, False]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"beta": -0.5}, "beta is -0.5, expected 0 to 1"),
        ({"temperature": 0}, "temperature is 0, expected a finite number other than 0"),
        ({"temperature": math.inf}, "temperature is inf, expected a finite number other than 0"),
        ({"chunk_tokens": 0}, "chunk_tokens is 0, expected 1 or more"),
    ],
)
@pytest.mark.parametrize("rows", [0, 4])
def test_bad_options_are_named(device, options, message, rows):
    with pytest.raises(ValueError, match=f"linear_jsd: {message}"):
        ws.linear_jsd(**linear_jsd_inputs(rows, 8, torch.float16, device), **options)


def test_the_sides_must_agree_on_tokens_and_classes(device):
    inputs = linear_jsd_inputs(4, 8, torch.float32, device)
    with pytest.raises(ValueError, match=r"teacher_hidden has shape \[3, 16\], expected \[4, 16\]"):
        ws.linear_jsd(**inputs | {"teacher_hidden": inputs["teacher_hidden"][1:]})
    with pytest.raises(ValueError, match=r"teacher_weight has shape \[7, 16\], expected \[8, 16\]"):
        ws.linear_jsd(**inputs | {"teacher_weight": inputs["teacher_weight"][1:]})


@pytest.mark.parametrize("beta", [0, 1e-6, 0.5, 1 - 1e-6, 1])
@pytest.mark.parametrize(("student", "teacher"), [([-40, 40], [40, -40]), ([20, 0], [18, 0]), ([20, 0], [0, 2])])
def test_confident_tokens_keep_their_loss_and_gradient(device, dtype, student, teacher, beta):
    def of_logits(function, logits):
        one, other = logits.new_ones(1, 1), logits.new_tensor(teacher)
        return function(one, logits[:, None], one, other[:, None], beta=beta)

    inputs = {"logits": torch.tensor(student, dtype=dtype, device=device)}
    actual = evaluate(partial(of_logits, ws.linear_jsd), inputs)
    exact = evaluate(partial(of_logits, reference.linear_jsd), inputs, torch.float64)
    assert actual["output 0"].item() == pytest.approx(exact["output 0"].item(), rel=2e-3, abs=1e-16)
    # The two are opposite, and FP64 has only the less likely class's to full precision.
    unlikely = student.index(min(student))
    wanted = exact["gradient of logits"][unlikely].item()
    floor = 1e-7 if dtype == torch.float16 else 1e-30
    gradient = actual["gradient of logits"].tolist()
    assert [gradient[unlikely], -gradient[1 - unlikely]] == pytest.approx([wanted] * 2, rel=0.01, abs=floor)


def test_each_tokens_divergence_with_biases(device, dtype):
    inputs = linear_jsd_inputs(21, 1100, dtype, device)
    del inputs["labels"]
    inputs |= {name: torch.randn(1100, device=device).to(dtype) for name in ("student_bias", "teacher_bias")}
    entropies = []

    def sides(given):
        return [
            [given[f"{side}_{part}"] for part in ("hidden", "weight", "bias")] for side in ("student", "teacher")
        ]

    def ours(**given):
        divergences, entropy = token_divergences(*sides(given), 0.3, 2.0)
        entropies.append(entropy)
        return divergences

    def oracle(**given):
        log_q, log_p = ((torch.nn.functional.linear(*side) / 2).log_softmax(-1) for side in sides(given))
        entropies.append(-(log_q.exp() * log_q).sum(-1))
        return torch.stack([reference.jsd(*row, beta=0.3) for row in zip(log_q, log_p, strict=True)])

    actual, exact = evaluate(ours, inputs), evaluate(oracle, inputs, torch.float64)
    for name in exact:
        assert relative_error(actual[name], exact[name]) < 8 * torch.finfo(dtype).eps, name
    assert relative_error(*entropies) < 8 * torch.finfo(dtype).eps
