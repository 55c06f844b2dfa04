"""A weight's quantized copies are never stale, and are made no more often than they must be."""

import contextlib
import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

import warpsmith as ws
from support.recipes import WeightCasts
from warpsmith.selftest.compare import assert_identical


@pytest.fixture
def model(device):
    return torch.nn.Sequential(
        ws.nn.Linear(32, 32, precision="fp8", device=device),
        ws.nn.MoE(32, 16, 3, 2, precision="fp8", device=device),
    )


@pytest.fixture
def casts(model, monkeypatch):
    return WeightCasts(monkeypatch, model[0].weight, *model[1].experts.parameters())


def step(model, call=None):
    x = torch.linspace(-1, 1, 5 * 32, device=model[0].weight.device).view(5, 32).requires_grad_()
    model.zero_grad()
    y = model(x) if call is None else call(model, x)
    y.square().sum().backward()
    return {"y": y.detach(), "x": x.grad} | {
        name: p.grad for name, p in model.named_parameters() if p.requires_grad
    }


def fused_optimizer(model):
    torch.optim.AdamW(model.parameters(), lr=0.1, fused=True).step()


def state_dict(model):
    model.load_state_dict({name: -value for name, value in model.state_dict().items()})


def new_storage(model):
    for parameter in model.parameters():
        values = -parameter.data
        parameter.data = values.clone()
        parameter.data = values.clone()  # Most likely where the first storage was.


def through_data(model):
    for parameter in model.parameters():
        parameter.data.add_(0.1)


def optimizer_through_data(model):
    class Plain(torch.optim.Optimizer):
        def step(self):
            through_data(model)

    Plain(model.parameters(), {}).step()


@pytest.mark.parametrize(
    ("change", "reuses"),
    [(through_data, False)]
    + [(change, True) for change in (fused_optimizer, state_dict, new_storage, optimizer_through_data)],
)
def test_no_change_of_the_weights_is_missed(model, change, reuses):
    with ws.reuse_weight_casts() if reuses else contextlib.nullcontext():
        before = step(model)
        change(model)
        after = step(model)
    assert not torch.equal(after["y"], before["y"])
    assert_identical(after, step(copy.deepcopy(model)))


def test_a_pass_that_does_not_train_shares_casts_and_sees_writes_through_data(model, casts):
    x = torch.ones(5, 32, device=model[0].weight.device)
    with ws.reuse_weight_casts():
        step(model)
        for _ in range(2):
            through_data(model)
            casts.take()
            with torch.no_grad():
                results = model(x), model(x)
                assert casts.take() == 3
                assert all(torch.equal(y, copy.deepcopy(model)(x)) for y in results)


@torch.no_grad()
def in_place(model):
    for parameter in model.parameters():
        parameter.neg_()


def other_dtype(model):
    model.bfloat16().float()


def thawed_for_a_step(model):
    step(model.requires_grad_())
    fused_optimizer(model)
    model.requires_grad_(False)


@pytest.mark.parametrize(
    "change", [through_data, in_place, state_dict, new_storage, other_dtype, thawed_for_a_step]
)
def test_a_frozen_weight_is_cast_once_and_again_after_any_change(model, casts, change):
    before = step(model.requires_grad_(False))
    assert casts.take() == 3
    with torch.no_grad():
        model(before["x"])
    assert_identical(step(model), before)
    assert casts.take() == 0
    change(model)
    after = step(model)
    assert not torch.equal(after["y"], before["y"])
    assert_identical(after, step(copy.deepcopy(model)))


def test_frozen_weights_that_share_a_storage(device):
    flat = torch.randn(2, 32, 32, device=device)
    model = torch.nn.Sequential(*(ws.nn.Linear(32, 32, precision="fp8", device=device) for _ in flat))
    for layer, weight in zip(model, flat, strict=True):
        layer.weight = torch.nn.Parameter(weight.data, requires_grad=False)
    step(model)
    flat[1].neg_()
    assert_identical(step(model), step(copy.deepcopy(model)))


def test_a_frozen_weight_s_casts_come_with_training_and_go_with_its_memory_or_the_patch(model, casts):
    model.requires_grad_(False)
    for _ in range(2):
        model(torch.ones(5, 32, device=model[0].weight.device))
    assert casts.take() == 6
    for release in (ws.unpatch, new_storage):
        y = model[0](torch.ones(5, 32, device=model[0].weight.device, requires_grad=True))
        kept = StorageWeakRef(next(x for x in y.grad_fn.saved_tensors if x.numel()).untyped_storage())
        del y
        assert not kept.expired()
        release(model)
        assert kept.expired()


def test_each_weight_is_read_once_in_a_step_that_reuses_casts(model, casts):
    alone = step(model)
    assert casts.take() == 5  # The experts' are read again in the backward pass.
    with ws.reuse_weight_casts():
        with ws.reuse_weight_casts():
            step(model)
        assert_identical(step(model), alone)
        assert_identical(step(model, lambda *call: checkpoint(*call, use_reentrant=False)), alone)
        with ThreadPoolExecutor(1) as pool:
            assert_identical(pool.submit(step, model).result(), alone)
    assert casts.take() == 3
    step(model)
    assert casts.take() == 5


def test_the_backward_copy_is_added_when_it_is_first_needed(model, casts):
    with ws.reuse_weight_casts():
        for _ in range(3):
            recomputed = step(model, lambda *call: checkpoint(*call, use_reentrant=True))
    assert casts.take() == 6
    assert_identical(recomputed, step(model))


def test_copies_go_at_the_exit_or_with_their_weight(device):
    x = torch.randn(4, 32, device=device, requires_grad=True)

    def backward_copy(weight):
        y = ws.linear(x, weight, precision="mxfp8")
        return StorageWeakRef(next(x for x in y.grad_fn.saved_tensors if x.numel()).untyped_storage())

    lasting = torch.randn(8, 32, device=device)
    with ws.reuse_weight_casts():
        kept, passing = backward_copy(lasting), backward_copy(lasting + 1)
        assert passing.expired()
        assert not kept.expired()
    assert kept.expired()


def test_weights_with_no_version_counter_are_cast_every_time(device):
    with ws.reuse_weight_casts(), torch.inference_mode():
        x, weight = torch.randn(4, 32, device=device), torch.randn(8, 32, device=device)
        first = ws.linear(x, weight, precision="fp8")
        assert torch.equal(ws.linear(x, weight.neg_(), precision="fp8"), -first)
