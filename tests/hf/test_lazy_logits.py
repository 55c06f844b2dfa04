"""A call with labels makes its logits only if they are read, and they are those of the call."""

import copy
import pickle

import pytest
import safetensors.torch
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import warpsmith as ws
from support.clients import make_trainer
from support.models import VOCABULARY, are_unmade, assert_same_results, small_batch, small_model
from warpsmith.selftest.compare import assert_close

STALE = "not read before the head's weights or the hidden states changed"


@pytest.fixture
def call(device):
    """A patched model, a batch, and the stock logits."""
    model, batch = small_model(device=device), small_batch(device)
    expected = model(**batch).logits.detach()
    return ws.patch(model), batch, expected


@pytest.mark.parametrize("training", [True, False])
def test_the_fields_keep_their_places(call, training):
    model, batch, expected = call
    loss, logits = model.train(training)(**batch)[:2]
    assert (logits.shape, logits.dtype, logits.device) == (expected.shape, expected.dtype, expected.device)
    loss.backward()
    assert are_unmade(logits)
    assert_close(logits, expected, ulps=8)
    for output in (model(**batch, skip_logits=False), model(batch["input_ids"], skip_logits=True)):
        assert type(output.logits) is torch.Tensor


@pytest.mark.parametrize(
    "read",
    [
        lambda x: x.detach().cpu().numpy(),
        lambda x: x.tolist(),
        lambda x: pickle.loads(pickle.dumps(x)),
        lambda x: copy.deepcopy(x),
        lambda x: torch.from_dlpack(x.detach()),
        lambda x: torch.cat([x[:1], x[1:]]),
        lambda x: (x.clone(), x.mul_(2))[0],
        lambda x: (x.detach(), x.add_(1))[0] - 1,
        lambda x: x.double().clone(),
        lambda x: (setattr(x, "data", x.data.double() * 2), x / 2)[1],
        lambda x: (setattr(y := x.new_empty(0), "data", x.detach()), y)[1],
        lambda x: (setattr(y := x.new_empty(0), "data", x.data), y)[1],
        lambda x: torch.from_dlpack(torch.utils.dlpack.to_dlpack(x.detach())),
        lambda x: torch.detach(x).cpu().apply_(float),
        lambda x: x.detach().share_memory_(),
        lambda x: safetensors.torch.load(safetensors.torch.save({"logits": x.detach()}))["logits"],
        lambda x: ws.softmax(x).log() + x.logsumexp(-1, keepdim=True),
    ],
)
def test_ways_to_read_them(call, read):
    model, batch, expected = call
    torch.testing.assert_close(torch.as_tensor(read(model(**batch).logits)).to(expected), expected)


@pytest.mark.parametrize(
    "read", [torch.utils.dlpack.to_dlpack, lambda x: (setattr(y := x.new_empty(0), "data", x), y + 1)]
)
def test_their_raw_memory_is_refused(call, read):
    model, batch, _ = call
    with pytest.raises(RuntimeError, match="made on first use"):
        read(model(**batch).logits.clone())


@pytest.mark.parametrize(("calls_within", "reads_within"), [(False, True), (True, False), (True, True)])
def test_inference_mode_may_begin_or_end_before_they_are_read(call, calls_within, reads_within):
    model, batch, expected = call
    for read in (lambda x: x.detach(), torch.detach, lambda x: x[:], lambda x: x.double()[:].float()):
        with torch.inference_mode(calls_within):
            logits = model(**batch).logits
        with torch.inference_mode(reads_within):
            assert_close(read(logits), expected, ulps=8)
        assert_close(logits[0], expected[0], ulps=8)


class _Doubled(torch.autograd.Function):
    @staticmethod
    def forward(_ctx, x):
        return 2 * x

    @staticmethod
    def backward(_ctx, grad):
        return 2 * grad


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_a_loss_of_ones_own_gets_the_stock_gradients(family, device):
    stock, batch, results = (
        small_model(family, device, tie_word_embeddings=True, attn_logit_softcapping=None),
        small_batch(device),
        [],
    )
    for model in (ws.patch(copy.deepcopy(stock)), stock):
        output = model(**batch)
        (output.loss + _Doubled.apply(output.logits).square().mean() + output.logits[:, -1].mean()).backward()
        results.append({name: parameter.grad for name, parameter in model.named_parameters()})
    assert_same_results(*results)


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, ws.optim.AdamW])
def test_they_outlast_an_optimizers_step_until_the_next_pass(call, optimizer):
    model, batch, expected = call
    read, unread = model(**batch), model(**batch)
    read.loss.backward()
    optimizer(model.parameters(), lr=0.1).step()
    assert_close(read.logits, expected, ulps=8)
    model(**batch)
    assert_close(read.logits, expected, ulps=8)
    with pytest.raises(RuntimeError, match=STALE):
        unread.logits.argmax(-1)


@pytest.mark.parametrize(
    "change", [lambda w: w.data.mul_(2), lambda w: w.detach()[3, 5:].zero_()], ids=["data", "part"]
)
def test_other_changes_to_the_head_never_give_stale_ones(call, change):
    model, batch, _ = call
    logits = model(**batch).logits
    change(model.lm_head.weight)
    with pytest.raises(RuntimeError, match=STALE):
        logits.argmax(-1)


def test_autocast_is_that_of_the_call(call, device):
    model, batch, _ = call
    with torch.autocast(device.type, torch.bfloat16):
        lazy, eager = (model(**batch, skip_logits=skips).logits for skips in (True, False))
    assert are_unmade(widened := lazy.float())
    assert torch.equal(widened, eager.float())


@pytest.mark.compiles
def test_a_compiled_model_has_them_too(call):
    model, batch, expected = call
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    (loss, logits), stale = compiled(**batch, use_cache=False)[:2], compiled(**batch, use_cache=False).logits
    assert are_unmade(logits)
    assert_close(torch.softmax(logits / 2, -1), torch.softmax(expected / 2, -1), ulps=8)
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    with pytest.raises(RuntimeError, match=STALE):
        stale.argmax(-1)


class _LogitCount(TorchDispatchMode):
    made = 0

    def __torch_dispatch__(self, operator, _types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        self.made += type(result) is torch.Tensor and result.dim() == 3 and result.shape[-1] == VOCABULARY
        return result


@pytest.mark.parametrize("bf16", [False, True])
def test_trainer_evaluates_without_logits_unless_it_reads_them(bf16, device, tmp_path):
    def accuracy(prediction):
        return {"accuracy": (prediction.predictions[:, :-1].argmax(-1) == prediction.label_ids[:, 1:]).mean()}

    stock = small_model(device=device)
    stock.lm_head.bias = torch.nn.Parameter(9.0 * (torch.arange(VOCABULARY, device=device) == VOCABULARY - 1))
    with _LogitCount() as count:
        loss_only = make_trainer(ws.patch(copy.deepcopy(stock)), tmp_path, bf16=bf16).evaluate()
    assert count.made == 0
    ours, expected = (
        make_trainer(model, tmp_path, {"compute_metrics": accuracy}, bf16=bf16).evaluate()
        for model in (ws.patch(copy.deepcopy(stock)), stock)
    )
    assert ours["eval_accuracy"] == expected["eval_accuracy"] > 0
    assert loss_only["eval_loss"] == pytest.approx(expected["eval_loss"], rel=0.01 if bf16 else 1e-5)
