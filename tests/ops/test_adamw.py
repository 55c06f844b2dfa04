"""The update of one tensor, and ws.optim.AdamW beside PyTorch's."""

import copy
import math

import pytest
import torch

import warpsmith as ws
from warpsmith import optim, reference
from warpsmith.ops.adamw import adamw_op
from warpsmith.selftest.compare import assert_close, assert_equal
from warpsmith.selftest.layouts import LAYOUTS
from warpsmith.selftest.oracles.inputs import adamw_inputs

OPTIONS = {"lr": 0.1, "beta1": 0.9, "beta2": 0.95, "eps": 1e-8, "weight_decay": 0.3}
UPDATED = "parameter", "exp_avg", "exp_avg_sq"
LARGE = 100


def update(inputs, step=3.0, **changes):
    step = torch.tensor(step, device=inputs["parameter"].device)
    adamw_op(*inputs.values(), step, *(OPTIONS | changes).values())
    return [inputs[name] for name in UPDATED]


def exact_update(inputs, step=3.0, **changes):
    return reference.adamw(*(x.double() for x in inputs.values()), torch.tensor(step), **OPTIONS | changes)


@pytest.mark.sanitizer
@pytest.mark.parametrize("shape", [(0, 5), (1, 1), (7, 333), (16, 1024)])
def test_the_update_matches_fp64(device, dtype, shape):
    inputs = adamw_inputs(*shape, dtype, device)
    exact = exact_update(inputs)
    for actual, expected in zip(update(inputs), exact, strict=True):
        assert_close(actual, expected, ulps=1)


@pytest.mark.parametrize("step", [1.0, 2.0, 1e7])
def test_a_beta_near_1_keeps_its_digits(device, step):
    inputs = adamw_inputs(3, 50, torch.float32, device)
    for name in UPDATED:
        inputs[name].zero_()
    exact = exact_update(inputs, step, beta2=0.999999)
    for actual, expected in zip(update(inputs, step, beta2=0.999999), exact, strict=True):
        assert_close(actual, expected, ulps=1)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_gradient_may_have_any_layout(device, layout):
    inputs = adamw_inputs(7, 333, torch.bfloat16, device)
    other = copy.deepcopy(inputs) | {"gradient": layout(inputs["gradient"])}
    for actual, expected in zip(update(other), update(inputs), strict=True):
        assert_equal(actual, expected)


def test_what_never_had_a_gradient_only_decays(device):
    inputs = {name: torch.zeros(9, device=device) for name in adamw_inputs(0, 0, torch.float32, "cpu")}
    inputs["parameter"] += 2
    inputs["gradient"][0] = math.nan
    parameter, *averages = update(inputs)
    assert parameter.tolist() == pytest.approx([math.nan, *8 * [1.94]], nan_ok=True)
    assert not any(x[1:].any() for x in averages)


@pytest.mark.parametrize(
    ("tensors", "options", "message"),
    [
        ({"gradient": torch.ones(3, 2)}, {}, "gradient has shape"),
        ({"exp_avg": torch.ones(2, 3).half()}, {}, "exp_avg has dtype"),
        ({"exp_avg_sq": torch.ones(3).expand(2, 3)}, {}, "exp_avg_sq "),
        ({}, {"step": [1.0, 2.0]}, "step has shape"),
        ({}, {"beta2": 1.0}, "beta2 is 1, expected"),
        ({}, {"lr": math.nan}, "lr is nan"),
        ({}, {"eps": -1.0}, "eps is -1"),
    ],
)
def test_bad_arguments_change_nothing(tensors, options, message):
    inputs = adamw_inputs(2, 3, torch.float32, "cpu") | tensors
    before = inputs["parameter"].clone()
    with pytest.raises((ValueError, TypeError), match=f"adamw: {message}"):
        update(inputs, **options)
    assert_equal(inputs["parameter"], before)


@pytest.mark.huge
@pytest.mark.xdist_group("huge")
def test_more_than_2_to_the_31_elements(big):
    inputs = {name: big(2**31 + 13).abs_() for name in adamw_inputs(0, 0, torch.float32, "cpu")}
    exact = exact_update({name: x[-99:] for name, x in inputs.items()})
    for actual, expected in zip(update(inputs), exact, strict=True):
        assert_close(actual[-99:], expected, ulps=1)


@pytest.fixture
def launches(monkeypatch):
    """Small tensors stand in for large ones. Lists the sizes that reach the kernel."""
    sizes = []
    monkeypatch.setattr(optim, "_is_faster", lambda x: x.numel() >= LARGE)
    monkeypatch.setattr(optim, "adamw_op", lambda x, *rest: (sizes.append(x.numel()), adamw_op(x, *rest)))
    return sizes


def new_parameters(device):
    """Large, small, large but transposed, and one that gets no gradient."""
    torch.manual_seed(1)
    tensors = torch.randn(30, 7), torch.randn(5), torch.randn(20, 9).T, torch.randn(LARGE)
    return [x.to(device).requires_grad_() for x in tensors]


def loss_of(parameters):
    return sum((3 * x).sin().sum() for x in parameters[:3])


def train(optimizer, steps=3):
    parameters = [x for group in optimizer.param_groups for x in group["params"]]
    for _ in range(steps):
        optimizer.zero_grad()
        optimizer.step(lambda: loss_of(parameters).backward())
    return parameters


def assert_follows(ours, stock):
    torch.testing.assert_close(train(ours, 0), train(stock, 0))
    torch.testing.assert_close(ours.state_dict()["state"], stock.state_dict()["state"], check_device=False)


def test_it_follows_pytorch_through_groups_and_a_schedule(device, launches):
    optimizers = []
    for kind in (ws.optim.AdamW, torch.optim.AdamW):
        first, *rest = new_parameters(device)
        optimizer = kind([{"params": [first], "weight_decay": 0.5}, {"params": rest}], 0.01, (0.8, 0.9))
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        for _ in range(3):
            train(optimizer, 1)
            schedule.step()
        optimizers.append(optimizer)
    assert_follows(*optimizers)
    assert launches == [210] * 3


@pytest.mark.parametrize("ours_first", [False, True])
def test_each_goes_on_from_the_state_of_the_other(device, launches, ours_first):
    kinds = [torch.optim.AdamW, ws.optim.AdamW][:: -1 if ours_first else 1]
    first = kinds[0](new_parameters(device), 0.01)
    second = kinds[1](copy.deepcopy(train(first)))
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    train(first), train(second)
    assert_follows(first, second)
    assert len(launches) == (6 if ours_first else 3)


def test_a_scaler_and_a_rate_on_the_device_go_to_pytorch(device, launches):
    scaled, stock = ws.optim.AdamW(new_parameters(device), 0.01), torch.optim.AdamW(new_parameters(device), 0.01)
    scaler = torch.amp.GradScaler(device.type)
    for factor in (1, math.inf, 1, 1):
        scaled.zero_grad()
        scaler.scale(loss_of(train(scaled, 0)) * factor).backward()
        scaler.step(scaled)
        scaler.update()
    with_tensor = ws.optim.AdamW(new_parameters(device), torch.tensor(0.01, device=device))
    train(stock), train(with_tensor)
    assert_follows(scaled, stock)
    assert_follows(with_tensor, stock)
    assert not launches


def test_a_step_is_seen_by_autograd_and_by_hooks_once(device, launches):
    optimizer, calls = ws.optim.AdamW(new_parameters(device)), []
    optimizer.register_step_post_hook(lambda *_: calls.append(1))
    stale = train(optimizer, 0)[0].square().sum()
    train(optimizer, 1)
    assert (calls, launches, train(optimizer, 0)[0]._version) == ([1], [210], 1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def test_what_it_lacks_is_refused_before_any_update():
    dense, table = torch.ones(3, requires_grad=True), torch.ones(3, requires_grad=True)
    dense.grad, table.grad = torch.ones(3), torch.ones(3).to_sparse()
    for options, message in [({"amsgrad": True}, "amsgrad=True"), ({}, "a gradient is sparse")]:
        with pytest.raises(ValueError, match=message):
            ws.optim.AdamW([{"params": [dense]}, {"params": [table], **options}]).step()
    assert dense.tolist() == [1, 1, 1]


def test_a_large_bf16_weight_takes_the_kernel_in_a_cuda_graph(gpu):
    ours = torch.randn(2048, 2048, dtype=torch.bfloat16, device=gpu, requires_grad=True)
    stock = copy.deepcopy(ours)
    ours.grad = stock.grad = torch.randn_like(ours)
    optimizer, graph = ws.optim.AdamW([ours], 0.1), torch.cuda.CUDAGraph()
    optimizer.step()
    assert ours._version == 1  # PyTorch's fused update does not count.
    with torch.cuda.graph(graph):
        optimizer.step()
    graph.replay(), graph.replay()
    theirs = torch.optim.AdamW([stock], 0.1, fused=True)
    for _ in range(3):
        theirs.step()
    assert_close(ours, stock)
