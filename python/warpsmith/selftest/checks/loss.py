"""Cross-entropy and the divergences, with and without a head."""

from functools import partial
from typing import Any
from unittest import mock

import torch

import warpsmith as ws
from warpsmith import reference
from warpsmith.layers import head_cross_entropy
from warpsmith.layers.head import finish_gradients
from warpsmith.selftest.checks.drawn_case import (
    Checks,
    compare,
    with_exact_product,
    with_leading_axes,
    without_some,
)
from warpsmith.selftest.compare import Function, Tensors, assert_close, assert_equal, evaluate
from warpsmith.selftest.oracles import cast_head
from warpsmith.selftest.stage import Stage

_BETAS = (0, 0.1, 0.3, 0.5, 0.9, 1)


def _loss_options(stage: Stage, classes: int) -> dict[str, Any]:
    options = {
        "weight": (torch.rand(classes) + 0.1).to(stage.pick(torch.float32, torch.bfloat16)),
        "label_smoothing": stage.pick(0.1, 1.0),
        "softcap": stage.pick(3.0, 30.0),
        "z_loss": 1e-2,
        "use_token_scaling": True,
    }
    # With few classes the terms that these add to the gradient cancel each other.
    chosen = {name: value for name, value in options.items() if classes >= 31 and stage.chance(0.3)}
    return chosen | {"reduction": stage.pick("mean", "sum", "none")}


def _chunk_tokens(stage: Stage, tokens: int) -> int | None:
    return stage.pick(None, max(16, tokens // 3))


def _label_terms(inputs: Tensors, options: dict[str, Any], upstream: Function) -> torch.Tensor:
    """The size of what the labels take from each logit's gradient. Where its two terms cancel, both have it."""
    logits, target = inputs["logits"].double(), inputs["target"]
    kept, smoothing = target != options.get("ignore_index", -100), options.get("label_smoothing", 0.0)
    hits = torch.nn.functional.one_hot(target.where(kept, 0), logits.shape[1]).double()
    weight = options.get("weight", torch.ones(logits.shape[1])).double()
    rows = kept.double()
    if options["reduction"] == "mean":
        rows /= (hits @ weight * kept).sum().clamp(min=1e-30)
    if options.get("use_token_scaling"):
        cap = options.get("softcap")
        rows *= ((logits if cap is None else cap * (logits / cap).tanh()).softmax(1) * hits).sum(1)
    rows *= upstream(rows if options["reduction"] == "none" else rows.sum(), 0).abs()
    terms: torch.Tensor = rows[:, None] * weight * ((1 - smoothing) * hits + smoothing / logits.shape[1])
    return terms


def _cross_entropy(stage: Stage) -> None:
    rows, classes = stage.matrix()
    inputs = reference.loss_inputs(rows, classes, stage.dtype, "cpu")
    options = _loss_options(stage, classes)
    options["ignore_index"] = stage.pick(-100, -123, 2, 10**6)
    logits, target = inputs.values()
    target[target == -100] = options["ignore_index"]
    ours = stage.on_device(ws.cross_entropy, **options)
    # Near a cap its slope, 1 - tanh**2, cancels.
    ulps = 3 if "softcap" in options else 2
    upstream, oracle = stage.upstream(), partial(reference.cross_entropy, **options)
    floors = {"gradient of logits": _label_terms(inputs, options, upstream)}
    compare(stage, "cross_entropy", ours, oracle, inputs, ulps=ulps, upstream=upstream, floors=floors)
    if stage.chance(0.3):
        predicted = ours(logits, target, return_predicted_tokens=True).predicted_tokens
        assert_equal(predicted, logits.argmax(-1).masked_fill(target == options["ignore_index"], -1), "predictions")


def _linear_cross_entropy(stage: Stage) -> None:
    tokens, classes = stage.matrix(widest=50257, elements=2**16)
    inputs = reference.linear_loss_inputs(
        tokens, classes, stage.dtype, "cpu", stage.width(24 if classes > 4099 else 70, 8)
    )
    inputs = with_leading_axes(stage, without_some(stage, inputs, "bias"), "hidden", "target")
    options = _loss_options(stage, classes)
    # Smoothing's gradient, p - 1 / V, cancels down to the logits' rounding.
    if stage.dtype != torch.float32:
        inputs = with_exact_product(inputs, "hidden", "head_weight", "bias")
    elif "label_smoothing" in options:
        options["label_smoothing"] = 0.1
    if stage.dtype == torch.float16 and classes > 1000:  # Products of two probabilities would underflow.
        options.pop("use_token_scaling", None)
    ours = stage.on_device(ws.linear_cross_entropy, **options, chunk_tokens=_chunk_tokens(stage, tokens))

    def oracle(hidden: torch.Tensor, **rest: Any) -> torch.Tensor:
        return reference.linear_cross_entropy(torch.atleast_2d(hidden), **rest, **options)

    compare(stage, "linear_cross_entropy", ours, oracle, inputs)


def _exponential_head(stage: Stage) -> None:
    """The route that Hopper takes, on any backend. Half of the cases have logits far from 0."""
    tokens, classes = stage.matrix(widest=50257, elements=2**16)
    width = stage.width(24 if classes > 4099 else 300, 8)
    inputs = reference.linear_loss_inputs(tokens, classes, torch.bfloat16, "cpu", width)
    del inputs["bias"]
    options = _loss_options(stage, classes)
    options = {name: value for name, value in options.items() if name not in ("label_smoothing", "softcap")}
    offsets = torch.randn(tokens, 1).mul(stage.pick(0, 100)).bfloat16().expand(-1, 8)
    ours = stage.on_device(ws.linear_cross_entropy, **options, chunk_tokens=_chunk_tokens(stage, tokens))

    def offset(loss: Function, hidden: torch.Tensor, head_weight: torch.Tensor, **rest: Any) -> Any:
        hidden = torch.cat((hidden, offsets.to(hidden.dtype)), 1)
        return loss(hidden, torch.nn.functional.pad(head_weight, (0, 8), value=0.125), **rest)

    oracle = partial(offset, partial(reference.linear_cross_entropy, **options))
    # Each token's gradient is a sum over the classes, of terms whose roundings stay when they cancel.
    upstream, head = stage.upstream(), inputs["head_weight"].double()
    of_logits = {"logits": inputs["hidden"].double() @ head.T + offsets[:, :1], "target": inputs["target"]}
    grad_logits = evaluate(partial(reference.cross_entropy, **options), of_logits, None, upstream)
    floors = {"gradient of hidden": (grad_logits["gradient of logits"].square() @ head.square()).sqrt()}
    with mock.patch.object(head_cross_entropy, "exponentials_are_faster", return_value=True):
        compare(
            stage, "linear_cross_entropy", partial(offset, ours), oracle, inputs, upstream=upstream, floors=floors
        )


def _cast_exponential_head(stage: Stage) -> None:
    tokens, classes = stage.size(300, 1), 128 * stage.size(5, 1)
    options = _loss_options(stage, classes)
    options = {name: value for name, value in options.items() if name in ("weight", "reduction")}
    ours = stage.on_device(
        ws.linear_cross_entropy, **options, chunk_tokens=_chunk_tokens(stage, tokens), precision="fp8"
    )
    inputs = cast_head.inputs_of(tokens, classes, "cpu", stage.pick(0, 4))
    inputs["target"][0] = 0  # A mean needs one.
    cast_head.check(ours, inputs, **options)


def _linear_logprobs(stage: Stage) -> None:
    tokens, classes = stage.matrix(widest=50257, elements=2**16)
    inputs = reference.linear_loss_inputs(
        tokens, classes, stage.dtype, "cpu", stage.width(24 if classes > 4099 else 70, 8)
    )
    inputs = with_leading_axes(stage, without_some(stage, inputs, "bias"), "hidden", "target")
    if stage.dtype != torch.float32:  # The FP32 results would show the logits' rounding.
        inputs = with_exact_product(inputs, "hidden", "head_weight", "bias")
    options: dict[str, Any] = {
        "temperature": stage.pick(1.0, 0.7, 2.0),
        "softcap": stage.pick(None, None, 5.0),
        "logit_scale": stage.pick(1.0, 1.0, 0.5),
        "entropy": True,
    }
    ours = stage.on_device(ws.linear_logprobs, **options, chunk_tokens=_chunk_tokens(stage, tokens))
    oracle: Function = partial(reference.linear_logprobs, **options)
    count, frozen = stage.pick(1, 2), ("head_weight", "bias") if stage.chance(0.3) else ()

    def differentiable(function: Function, **given: Any) -> Any:
        results = function(**{name: x.detach() if name in frozen else x for name, x in given.items()})
        unused = sum((0 * x).sum() for name, x in given.items() if name in frozen)  # So that they get a gradient.
        return [result + unused for result in results[:count]]

    compare(stage, "linear_cross_entropy", partial(differentiable, ours), partial(differentiable, oracle), inputs)
    actual = ours(**inputs)
    exact = oracle(**{name: x.double() if x.is_floating_point() else x for name, x in inputs.items()})
    logits = torch.nn.functional.linear(
        *(inputs[name].double() for name in ("hidden", "head_weight", "bias") if name in inputs)
    )
    largest = 1 + logits.abs().amax(-1) / options["temperature"]  # They are differences from a row's largest.
    for name, own, wanted in zip(actual._fields[1:4], actual[1:4], exact[1:4], strict=True):
        assert_close(own, wanted, floor=largest, name=name)
    assert_equal(actual.is_top1, exact[4], "is_top1")


def _scale_gradient(stage: Stage) -> None:
    rows, width = stage.matrix(widest=9000)
    hidden, head, bias = (
        torch.randn(rows, width).to(stage.dtype),
        torch.randn(rows + 1, width),
        torch.randn(rows + 1),
    )
    split, factor = stage.integer(1, rows + 1), torch.tensor(stage.pick(0.3, 1.0, -1024.0))
    expected = [(x.float() * factor).to(stage.dtype) for x in (hidden, head, bias)]

    def finish(factor: torch.Tensor, **sums: torch.Tensor) -> Any:
        return finish_gradients(list(sums.values()), factor, stage.dtype, in_place=True)

    sums = {"hidden": hidden, "first": head[:split], "rest": head[split:], "bias": bias}
    for actual, wanted in zip(stage.on_device(finish, *sums)(factor, **sums), expected, strict=True):
        assert_equal(actual, wanted)


def _kl_div(stage: Stage) -> None:
    inputs = with_leading_axes(stage, reference.kl_inputs(*stage.matrix(), stage.dtype, "cpu"), "log_q", "target")
    options: dict[str, Any] = {"reduction": stage.pick("mean", "batchmean", "sum", "none"), "log_target": True}
    if inputs["target"].shape[-1] <= 600 and stage.chance():  # Smaller probabilities are subnormal in FP16.
        inputs["target"], options["log_target"] = inputs["target"].exp(), False
    compare(stage, "kl_div", stage.on_device(ws.kl_div, **options), partial(reference.kl_div, **options), inputs)


def _jsd(stage: Stage) -> None:
    inputs = without_some(stage, reference.jsd_inputs(*stage.matrix(), stage.dtype, "cpu"), "labels")
    inputs, beta = with_leading_axes(stage, inputs, *inputs), stage.pick(*_BETAS)
    compare(stage, "jsd", stage.on_device(ws.jsd, beta=beta), partial(reference.jsd, beta=beta), inputs)


def _linear_jsd(stage: Stage) -> None:
    tokens, classes = stage.matrix(widest=50257, elements=2**16)
    inputs = reference.linear_jsd_inputs(tokens, classes, stage.dtype, "cpu")
    # A low temperature magnifies the rounding of the logits, which few tokens or classes do not average out.
    options: dict[str, Any] = {
        "beta": stage.pick(*_BETAS),
        "temperature": stage.pick(1.0, 2.0, 0.7 if min(tokens, classes) >= 45 else 1.0),
    }
    how = {"low_memory": stage.chance(), "chunk_tokens": _chunk_tokens(stage, tokens)}
    ours = stage.on_device(ws.linear_jsd, **options, **how)
    compare(stage, "linear_jsd", ours, partial(reference.linear_jsd, **options), inputs)


CHECKS: Checks = {
    "cross_entropy": {
        "cross_entropy": _cross_entropy,
        "linear_cross_entropy": _linear_cross_entropy,
        "cross_entropy_exponentials": _exponential_head,
        "cross_entropy_cast_exponentials": _cast_exponential_head,
        "linear_logprobs": _linear_logprobs,
    },
    "grouped_mm": {"head_exponentials": _exponential_head},
    "scaled_mm": {"head_exponentials_quantize": _cast_exponential_head},
    "scale_gradient": {"scale_gradient": _scale_gradient},
    "kl_div": {"kl_div": _kl_div},
    "jsd": {"jsd": _jsd},
    "linear_jsd": {"linear_jsd": _linear_jsd},
}
