"""What only the fused form has. test_loss.py has the options."""

import functools
import itertools
import math

import pytest
import torch
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import warpsmith as ws
from warpsmith import reference
from warpsmith.layers import head
from warpsmith.reference.loss import linear_loss_inputs
from warpsmith.selftest.compare import assert_close, assert_matches, evaluate, leaves, relative_error

BF16 = torch.bfloat16
OPERANDS = ("hidden", "head_weight", "bias")


@pytest.mark.parametrize("trained", [c for n in (1, 2) for c in itertools.combinations(OPERANDS, n)], ids="+".join)
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_frozen_operands(device, trained, reduction, fenced):
    inputs = linear_loss_inputs(47, 4123, torch.float32, device)
    frozen = {name: inputs.pop(name) for name in OPERANDS if name not in trained}
    ours = functools.partial(ws.linear_cross_entropy, **frozen, reduction=reduction, chunk_tokens=16)
    wide = {name: x.double() for name, x in frozen.items()}
    assert_matches(ours, functools.partial(reference.linear_cross_entropy, **wide, reduction=reduction), inputs)


@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_leading_axes_and_per_token_gradients(device, dtype, reduction, fenced):
    inputs = linear_loss_inputs(63, 41, dtype, device)
    inputs |= {"hidden": inputs["hidden"].view(9, 7, -1), "target": inputs["target"].view(9, 7)}
    ours = functools.partial(ws.linear_cross_entropy, reduction=reduction, chunk_tokens=16)
    assert_matches(ours, functools.partial(reference.linear_cross_entropy, reduction=reduction), inputs, ulps=4)


@pytest.fixture
def chunks(monkeypatch):
    """Records, for each chunk, the size of its logits' buffer and which gradients it added to."""
    seen = []
    sweep = head.sweep

    def recording(matmuls, chunks, loss, gradients):
        def record(chunk):
            seen.append((chunk.bands[0].logits.untyped_storage().nbytes(), [x is not None for x in gradients]))
            return loss(chunk)

        sweep(matmuls, chunks, record, gradients)

    monkeypatch.setattr(head, "sweep", recording)
    return seen


def test_the_logits_buffer_stops_growing(device, chunks):
    largest = []
    for tokens in (4096 * 3, 4096 * 9):
        ws.linear_cross_entropy(**leaves(linear_loss_inputs(tokens, 64, BF16, device))).backward()
        largest.append(max(size for size, _ in chunks))
    assert largest[0] == largest[1] <= 4096 * 64 * 2


@pytest.mark.parametrize(
    ("tokens", "row_bytes", "expected"),
    [
        (0, 10, 1024),
        (8192, 256512, 3072),
        (10**6, 256512, 4096),
        (10**6, 303872, 4096),
        (10**6, 400000, 3072),
        (512, 10**9, 128),
    ],
)
def test_default_chunks(tokens, row_bytes, expected):
    assert head.default_chunk_tokens(tokens, row_bytes, on_gpu=True) == expected


@pytest.mark.parametrize(
    ("width", "row_bytes", "expected"), [(2048, 303872, 1024), (1024, 303872, 2048), (4096, 64000, 5120)]
)
def test_lean_chunks(width, row_bytes, expected):
    assert head.lean_chunk_tokens(width, row_bytes) == expected


@pytest.mark.parametrize(("trains_head", "is_lean"), [(False, True), (True, False)])
def test_log_probabilities_under_a_frozen_head_take_lean_chunks(device, chunks, monkeypatch, trains_head, is_lean):
    monkeypatch.setattr(head, "lean_chunk_tokens", lambda *_: 16)
    inputs = linear_loss_inputs(40, 64, torch.float16, device)
    inputs["hidden"].requires_grad_(), inputs["head_weight"].requires_grad_(trains_head)
    ws.linear_logprobs(**inputs).sum().backward()
    assert chunks[-1][0] == (16 if is_lean else 40) * 64 * 2


def test_no_gradient_is_made_without_grad_mode(device, chunks):
    with torch.no_grad():
        ws.linear_cross_entropy(**leaves(linear_loss_inputs(9, 41, BF16, device)))
    assert [made for _, made in chunks] == [[False] * 4]


def test_a_frozen_head_gets_no_buffer_and_logits_are_made_once(device, chunks):
    inputs = linear_loss_inputs(9, 41, BF16, device)
    inputs["hidden"].requires_grad_()
    ws.linear_cross_entropy(**inputs).backward()
    assert [made for _, made in chunks] == [[True, False, False, False]]


def test_many_chunks_cost_no_precision(device):
    inputs = linear_loss_inputs(1024, 40, BF16, device)
    exact = evaluate(reference.linear_cross_entropy, inputs, torch.float64)["gradient of head_weight"]

    def error(**options):
        results = evaluate(functools.partial(ws.linear_cross_entropy, **options), inputs)
        return relative_error(results["gradient of head_weight"], exact)

    whole = error(chunk_tokens=1024)
    assert error(chunk_tokens=8) < 1.05 * whole
    assert 2 * whole < error(chunk_tokens=8, accum_dtype=None) < 0.03


def test_fp16_gradients_survive_under_a_loss_scaler(device):
    # Unscaled, the logits' gradient is about 1e-8, which FP16 cannot hold.
    inputs = linear_loss_inputs(64, 1000, torch.float16, device)
    ours = functools.partial(ws.linear_cross_entropy, reduction="sum", divisor=1e5)
    actual = evaluate(ours, inputs, upstream=lambda loss, _: torch.full_like(loss, 65536))
    oracle = functools.partial(reference.linear_cross_entropy, reduction="sum")
    exact = evaluate(oracle, inputs, torch.float64, upstream=lambda loss, _: torch.full_like(loss, 65536 / 1e5))
    for name in OPERANDS:
        assert_close(actual[f"gradient of {name}"], exact[f"gradient of {name}"], ulps=4, name=name)


@pytest.mark.parametrize("divisor", [7, torch.tensor(7), torch.tensor([7.0])], ids=["int", "tensor", "vector"])
def test_divisor(device, divisor):
    assert_matches(
        functools.partial(ws.linear_cross_entropy, reduction="sum", z_loss=0.1, divisor=divisor),
        lambda **inputs: reference.linear_cross_entropy(**inputs, reduction="sum", z_loss=0.1) / 7,
        linear_loss_inputs(20, 41, torch.float32, device),
    )


@pytest.mark.compiles
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_compiled_with_ignored_rows_and_a_split_head(device, reduction):
    torch.compiler.reset()
    ours = torch.compile(functools.partial(ws.linear_cross_entropy, reduction=reduction), fullgraph=True)
    oracle = functools.partial(reference.linear_cross_entropy, reduction=reduction)
    assert_matches(ours, oracle, linear_loss_inputs(20, 4123, torch.float32, device))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"divisor": 2}, ValueError, "reduction is 'mean', expected 'sum' with a divisor"),
        (
            {"divisor": torch.ones(2), "reduction": "sum"},
            ValueError,
            r"divisor has shape \[2\], expected one value",
        ),
        ({"chunk_tokens": 0}, ValueError, "chunk_tokens is 0, expected 1 or more"),
        ({"accum_dtype": torch.float64}, TypeError, "accum_dtype is torch.float64, expected"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        ws.linear_cross_entropy(**linear_loss_inputs(4, 9, BF16, "cpu"), **options)


@pytest.mark.parametrize("classes", [1000, 1024])
def test_the_bias_is_added_before_the_logits_are_rounded(device, classes):
    hidden, head, bias = (
        torch.zeros(shape, dtype=torch.bfloat16, device=device) for shape in ((1100, 24), (classes, 24), (classes,))
    )
    hidden[:, 0], hidden[:, 1], head[0, :2], bias[0] = 256, 1, 1, -256  # 257 alone would round to 256.
    target = torch.zeros(len(hidden), dtype=torch.int64, device=device)
    loss = ws.linear_cross_entropy(hidden, head, target, bias=bias, chunk_tokens=len(hidden))
    assert loss.item() == pytest.approx(math.log(math.e + classes - 1) - 1, rel=1e-5)


@pytest.mark.parametrize("function", ["linear_cross_entropy", "linear_jsd", "linear_logprobs"])
def test_selective_checkpointing_may_keep_every_result(device, function):
    def loss(hidden, head_weight, bias, target):
        hidden = hidden.sin()  # Its backward pass replays the region, after the loss's own has run.
        if function == "linear_jsd":
            return ws.linear_jsd(hidden, head_weight, -hidden.detach(), head_weight.detach()) + bias.sum()
        return getattr(ws, function)(hidden, head_weight, target, bias=bias)

    def checkpointed(**inputs):
        contexts = functools.partial(
            create_selective_checkpoint_contexts, lambda *_, **__: CheckpointPolicy.MUST_SAVE
        )
        return checkpoint(loss, **inputs, use_reentrant=False, context_fn=contexts)

    inputs = linear_loss_inputs(9, 41, torch.float32, device)
    torch.testing.assert_close(evaluate(checkpointed, inputs), evaluate(loss, inputs))


def test_scaling_in_place_raises_the_version(device):
    gradient = torch.ones(3, 4, device=device)
    head.finish_gradients([gradient, None, None, None], torch.tensor(2.0, device=device), gradient.dtype, True)
    assert gradient._version > 0
