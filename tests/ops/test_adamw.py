"""The update, and ws.optim.AdamW beside PyTorch's."""

import copy
import math

import pytest
import torch

import warpsmith as ws
from warpsmith import reference
from warpsmith._core.native import native
from warpsmith.optim.updates import adamw_op
from warpsmith.quant.casts import Target
from warpsmith.reference.optimizer import adamw_inputs
from warpsmith.selftest.compare import assert_close, assert_equal
from warpsmith.selftest.layouts import LAYOUTS

OPTIONS = {"lr": 0.1, "beta1": 0.9, "beta2": 0.95, "eps": 1e-8, "weight_decay": 0.3}
UPDATED = "parameter", "exp_avg", "exp_avg_sq"


def update_all(tensors, step=3.0, keys=None, **changes):
    step = torch.tensor(step, device=tensors[0]["parameter"].device)
    lists = ([inputs[name] for inputs in tensors] for name in tensors[0])
    keys = keys or list(range(len(tensors)))
    adamw_op(*lists, [step] * len(tensors), keys, *(OPTIONS | changes).values(), None, None, None)


def update(inputs, step=3.0, **changes):
    update_all([inputs], step, **changes)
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


@pytest.mark.sanitizer
def test_many_tensors_in_one_call_get_the_bits_that_each_gets_alone(device):
    """More than a launch holds, of mixed dtypes, with empty and misaligned ones among them."""
    sizes, dtypes = [0, 1, 4096, 13, 8193, 24, 7], [torch.bfloat16] * 3 + [torch.float16, torch.float32]
    tensors = [adamw_inputs(1, sizes[i % 7] + i % 2, dtypes[i % 5], device) for i in range(300)]
    tensors = [{name: x[0, i % 2 :] for name, x in inputs.items()} for i, inputs in enumerate(tensors)]
    alone = [{name: x.clone() for name, x in inputs.items()} for inputs in tensors]
    update_all(tensors)
    for key, (together, inputs) in enumerate(zip(tensors, alone, strict=True)):
        for name, expected in zip(UPDATED, update(inputs, keys=[key]), strict=True):
            assert_equal(together[name], expected, f"{name} {key}")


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


@pytest.mark.parametrize(
    ("rows", "first_row", "changes", "message"),
    [
        (100, 0, {}, "expected multiples of 128 rows and columns"),
        (128, 256, {}, "first_row is 256, expected a multiple of 128 from 0 to 128"),
        (128, 64, {}, "first_row is 64"),
        (128, 0, {"transposed_data": False}, "columnwise has a format that is not fused here"),
        (128, 0, {"rule": "ceil"}, "the casts differ in their rule"),
    ],
)
def test_casts_that_do_not_fit_change_nothing(rows, first_row, changes, message):
    inputs, format = adamw_inputs(rows, 128, torch.bfloat16, "cpu"), ws.QuantFormat.preset("fp8_128x128")
    before = inputs["parameter"].clone()
    rowwise, columnwise = (
        Target.of(ws.QuantizedTensor.empty((256, 128), each)) for each in (format, format.columnwise(**changes))
    )
    lists = *([x] for x in inputs.values()), [torch.ones(())], [0], [(None, first_row, 256, *rowwise, *columnwise)]
    with pytest.raises(ValueError, match=message):
        native.adamw_quantize(*lists, *OPTIONS.values(), None, None, None, "")
    assert_equal(inputs["parameter"], before)


@pytest.mark.huge
@pytest.mark.xdist_group("huge")
def test_more_than_2_to_the_31_elements(big):
    inputs = {name: big(2**31 + 13).abs_() for name in adamw_inputs(0, 0, torch.float32, "cpu")}
    exact = exact_update({name: x[-99:] for name, x in inputs.items()})
    for actual, expected in zip(update(inputs), exact, strict=True):
        assert_close(actual[-99:], expected, ulps=1)


def new_parameters(device, dtype=torch.float32):
    """The third is transposed, and the last gets no gradient."""
    torch.manual_seed(1)
    tensors = torch.randn(30, 7), torch.randn(5), torch.randn(20, 9).T, torch.randn(9)
    return [x.to(device, dtype).requires_grad_() for x in tensors]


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


def test_it_follows_pytorch_through_groups_and_a_schedule(device):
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


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.t(), lambda x: x[:, ::2]], ids=["plain", "t", "gaps"])
def test_fp32_weights_and_gradients_may_have_any_layout(device, view):
    weight = torch.randn(6, 8, device=device)
    gradient = torch.randn(view(weight).shape, device=device)
    gradient = gradient.t().contiguous().t() if view(weight).is_contiguous() else gradient
    wholes = weight.clone(), weight.clone()
    for kind, whole in zip((ws.optim.AdamW, torch.optim.AdamW), wholes, strict=True):
        parameter = torch.nn.Parameter(view(whole))
        parameter.grad, optimizer = gradient, kind([parameter], 0.1)
        optimizer.step(), optimizer.step()
    torch.testing.assert_close(*wholes)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_moments_of_another_shape_are_refused(device, dtype):
    parameter = torch.nn.Parameter(torch.ones(6, 8, device=device, dtype=dtype))
    parameter.grad, optimizer = torch.ones_like(parameter), ws.optim.AdamW([parameter])
    optimizer.step()
    parameter.data = parameter.data.repeat(2, 1)  # As resize_token_embeddings does.
    parameter.grad = torch.ones_like(parameter)
    with pytest.raises(ValueError, match=r"exp_avg has shape \[6, 8\], expected \[12, 8\]"):
        optimizer.step()


@pytest.mark.parametrize("ours_first", [False, True])
def test_each_goes_on_from_the_state_of_the_other(device, ours_first):
    kinds = [torch.optim.AdamW, ws.optim.AdamW][:: -1 if ours_first else 1]
    first = kinds[0](new_parameters(device), 0.01)
    second = kinds[1](copy.deepcopy(train(first)))
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    train(first), train(second)
    assert_follows(first, second)


@pytest.fixture(params=["kernel", "widening"])
def route(request, monkeypatch):
    """Widening is for a device that the library cannot use."""
    if request.param == "widening":
        monkeypatch.setattr("warpsmith.optim.adamw._has_kernel", lambda device: False)


NARROW = pytest.mark.parametrize("narrow", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])


@NARROW
@pytest.mark.parametrize(("lr", "deviation", "mean"), [(1e-5, 0.02, 0), (2e-4, 0, 1)], ids=["matrix", "norm"])
def test_updates_below_the_spacing_are_kept_on_average(device, route, narrow, lr, deviation, mean):
    start = (mean + deviation * torch.randn(4001, device=device)).to(narrow)
    weight = start.clone().requires_grad_()
    weight.grad = torch.full_like(weight, 1e-3)  # Its square is 0 in float16.
    optimizer = ws.optim.AdamW([weight], lr, weight_decay=0)
    for _ in range(200):
        optimizer.step()
    moved = (start.float() - weight.detach().float()) / (200 * lr)
    assert moved.mean().item() == pytest.approx(1, abs=0.02)
    assert (moved == 0).float().mean() < 0.01


def test_moments_decay_at_a_beta_near_1(device, route):
    weight = torch.zeros(4001, dtype=torch.bfloat16, device=device, requires_grad=True)
    optimizer = ws.optim.AdamW([weight], betas=(0.999, 0.999))
    weight.grad = torch.ones_like(weight)
    optimizer.step()
    weight.grad.zero_()
    for _ in range(200):
        optimizer.step()
    for name in UPDATED[1:]:
        assert optimizer.state[weight][name].float().mean().item() == pytest.approx(1e-3 * 0.999**200, rel=0.005)


def test_what_a_dtype_holds_never_moves(device, route, dtype):
    limits = torch.finfo(dtype)
    values = [0, -0.0, 1, -3, limits.max, limits.smallest_normal, limits.smallest_normal / 4, math.nan]
    start = torch.tensor(values * 2000, dtype=dtype, device=device)
    weight = start.clone().requires_grad_()
    weight.grad = torch.zeros_like(weight)
    ws.optim.AdamW([weight], weight_decay=0).step()
    torch.testing.assert_close(weight.detach(), start, rtol=0, atol=0, equal_nan=True)


@NARROW
def test_a_resumed_run_gets_the_same_bits(device, route, narrow):
    first = ws.optim.AdamW(new_parameters(device, narrow), 1e-4)
    second = ws.optim.AdamW(copy.deepcopy(train(first)))
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    for actual, expected in zip(train(second), train(first), strict=True):
        assert_equal(actual, expected)


def test_equal_parameters_are_rounded_apart(device, route):
    weights = [torch.ones(999, dtype=torch.bfloat16, device=device, requires_grad=True) for _ in range(3)]
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    ws.optim.AdamW([{"params": weights[:2]}, {"params": weights[2:]}]).step()
    assert len({tuple(weight.tolist()) for weight in weights}) == 3


def test_a_scaler_and_a_rate_on_the_device_change_no_bit(device, route, dtype):
    scaled, plain = (ws.optim.AdamW(new_parameters(device, dtype), 2**-7) for _ in range(2))
    with_tensor = ws.optim.AdamW(new_parameters(device, dtype), torch.tensor(2**-7, device=device))
    scaled.grad_scale = torch.tensor(4.0, device=device)  # As a GradScaler sets them.
    for factor in (4, math.inf, 4, 4):
        scaled.found_inf = torch.tensor(float(factor == math.inf), device=device)
        scaled.zero_grad()
        scaled.step(lambda factor=factor: (loss_of(train(scaled, 0)) * factor).backward())
    for results in zip(train(plain), train(scaled, 0), train(with_tensor), strict=True):
        assert_equal(results[1], results[0])
        assert_equal(results[2], results[0])


@pytest.mark.parametrize("most", [0.5, 1e6])
@pytest.mark.parametrize("loss_scale", [1.0, 4.0])
def test_it_clips_as_pytorch_does(device, most, loss_scale):
    """With so large an eps, the update depends on the gradients' scale."""
    first, *others = new_parameters(device)
    ours = ws.optim.AdamW([{"params": [first]}, {"params": others}], eps=0.1, max_grad_norm=most)
    stock = torch.optim.AdamW(new_parameters(device), eps=0.1)
    if loss_scale != 1:
        ours.grad_scale = torch.full((1,), loss_scale, device=device)
    for optimizer, factor in ((ours, loss_scale), (stock, 1)):
        (loss_of(train(optimizer, 0)) * factor).backward()
    norm = torch.nn.utils.clip_grad_norm_(train(stock, 0), most)
    ours.step(), stock.step()
    torch.testing.assert_close(ours.grad_norm, norm)
    assert_follows(ours, stock)
    assert copy.deepcopy(ours).defaults["max_grad_norm"] == most


def test_64_bit_gradients_are_clipped(device):
    weight = torch.zeros(4, dtype=torch.float64, device=device, requires_grad=True)
    weight.grad = torch.ones_like(weight)
    optimizer = ws.optim.AdamW([weight], betas=(0.5, 0.5), max_grad_norm=1)
    optimizer.step()
    assert optimizer.state[weight]["exp_avg"].tolist() == pytest.approx([0.25] * 4, rel=1e-5)


def test_16_bit_gradients_are_clipped(device, route):
    weight = torch.zeros(4096, dtype=torch.bfloat16, device=device, requires_grad=True)
    weight.grad = torch.ones_like(weight)
    optimizer = ws.optim.AdamW([weight], betas=(0.5, 0.5), max_grad_norm=8)
    optimizer.step()
    assert optimizer.grad_norm == 64
    assert optimizer.state[weight]["exp_avg"].float().mean().item() == pytest.approx(1 / 16, rel=1e-3)


def test_a_step_is_seen_by_autograd_and_by_hooks_once(device, dtype):
    optimizer, calls = ws.optim.AdamW(new_parameters(device, dtype)), []
    optimizer.register_step_post_hook(lambda *_: calls.append(1))
    stale = train(optimizer, 0)[0].square().sum()
    train(optimizer, 1)
    assert (calls, [x._version for x in train(optimizer, 0)]) == ([1], [1, 1, 1, 0])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def test_what_it_lacks_is_refused_before_any_update():
    dense, table = torch.ones(3, requires_grad=True), torch.ones(3, requires_grad=True)
    dense.grad, table.grad = torch.ones(3), torch.ones(3).to_sparse()
    for options, message in [({"amsgrad": True}, "amsgrad=True"), ({}, "a gradient is sparse")]:
        with pytest.raises(ValueError, match=message):
            ws.optim.AdamW([{"params": [dense]}, {"params": [table], **options}]).step()
    assert dense.tolist() == [1, 1, 1]
    with pytest.raises(ValueError, match="max_grad_norm is 0, expected more than 0"):
        ws.optim.AdamW([dense], max_grad_norm=0)


def test_each_replay_of_a_cuda_graph_is_the_next_step(gpu):
    graphed, eager = (ws.optim.AdamW(new_parameters(gpu, torch.bfloat16), 1e-3) for _ in range(2))
    train(graphed, 1), train(eager, 1)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        graphed.step()
    for _ in range(2):
        graph.replay(), eager.step()
    for actual, expected in zip(train(graphed, 0), train(eager, 0), strict=True):
        assert_equal(actual, expected)
