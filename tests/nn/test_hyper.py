"""The hyper-connection modules, and the recomputation of their residuals."""

import contextlib
import copy
import gc

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

import warpsmith as ws
from support.models import randomized
from warpsmith.selftest.compare import assert_close, assert_equal, assert_identical, relative_error, upstream_for

WIDTH = 24


class Sublayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return self.linear(x).tanh()


class Network(nn.Module):
    def __init__(self, depth=5, streams=4, norm_weight=False, **options):
        super().__init__()
        self.connections = nn.Sequential(
            *(
                ws.nn.HyperConnection(Sublayer(), WIDTH, streams, norm_weight=norm_weight, **options)
                for _ in range(depth)
            )
        )
        self.head = ws.nn.HyperHead(WIDTH, streams, norm_weight=norm_weight)

    def forward(self, x):
        return self.head(self.connections(ws.mhc.expand(x, self.head.streams)))


def network(device, dtype=torch.float32, **options):
    model = randomized(Network(**options)).to(device)
    for connection in model.connections:
        connection.sublayer.to(dtype)
    return model, torch.randn(2, 7, WIDTH, device=device).to(dtype).requires_grad_()


def results(model, x, forward=None, context=contextlib.nullcontext):
    model.zero_grad()
    x.grad = None
    with context():
        y = model(x) if forward is None else forward(x)
    y.backward(upstream_for(y, 0))
    return {"y": y.detach(), "x": x.grad} | {name: p.grad for name, p in model.named_parameters()}


def exact_mixes(module, residual):
    flat = residual.flatten(-2)
    return nn.functional.rms_norm(flat, flat.shape[-1:], module.norm_weight, module.rms_eps) @ module.fn.T


def exact_connection(module, residual):
    sizes = [module.streams, module.streams, module.streams**2]
    scales = torch.cat([scale.expand(size) for scale, size in zip(module.scale, sizes, strict=True)])
    pre, post, comb = (exact_mixes(module, residual) * scales + module.base).split(sizes, -1)
    comb = comb.unflatten(-1, sizes[:2]).softmax(-1) + module.sinkhorn_eps
    for axis in [-2, *[-1, -2] * (module.repeat - 1)]:
        comb = comb / (comb.sum(axis, keepdim=True) + module.sinkhorn_eps)
    branch = module.sublayer(torch.einsum("...i,...ih->...h", pre.sigmoid() + module.pre_eps, residual))
    return module.post_mult * post.sigmoid()[..., None] * branch[..., None, :] + comb.mT @ residual


def exact_network(model, x):
    head = model.head
    residual = torch.stack([x] * head.streams, -2)
    for connection in model.connections:
        residual = exact_connection(connection, residual)
    pre = (exact_mixes(head, residual) * head.scale + head.base).sigmoid() + head.pre_eps
    return (pre[..., None] * residual).sum(-2)


def exact_results(model, x):
    model = copy.deepcopy(model).double()
    return results(model, x.detach().double().requires_grad_(), lambda x: exact_network(model, x))


OFF_DEFAULTS = {"post_mult": 1.5, "repeat": 3, "rms_eps": 0.1, "pre_eps": 0.02, "sinkhorn_eps": 0.03}


@pytest.mark.parametrize("options", [{}, {"streams": 3, "norm_weight": True} | OFF_DEFAULTS, {"streams": 8}])
def test_matches_fp64(device, options):
    model, x = network(device, depth=3, **options)
    actual = results(model, x)
    for name, exact in exact_results(model, x).items():
        assert_close(actual[name], exact, ulps=32, floor=0.1, name=name)


@pytest.mark.parametrize("mode", ["bf16", "cast whole", "autocast"])
def test_16_bits(device, mode):
    model, x = network(device, torch.float32 if mode == "autocast" else torch.bfloat16, depth=2)
    if mode == "cast whole":
        model.bfloat16()
    actual = results(model, x, context=lambda: torch.autocast(device.type, torch.bfloat16, mode == "autocast"))
    exact = exact_results(model, x)
    assert actual["y"].dtype == x.dtype
    for name in ("y", "x", "connections.1.fn", "connections.0.sublayer.linear.weight", "head.fn"):
        assert relative_error(actual[name], exact[name]) < 0.03, name


def test_evaluation_computes_the_function_of_training(device, dtype):
    model, x = network(device, dtype, norm_weight=True)
    trained = model(x)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert_equal(model.eval()(x), trained)


@pytest.mark.parametrize("streams", [1, 4, 8])
def test_starts_as_a_plain_residual_network(streams):
    model, x = Network(3, streams), torch.randn(50, WIDTH)
    plain = x
    for connection in model.connections:
        plain = plain + connection.sublayer(plain)
    assert relative_error(model(x), plain) < 0.02


def test_the_streams_can_grow_apart():
    model, x = Network(3), torch.randn(50, WIDTH, requires_grad=True)
    gradients = results(model, x)
    for name in ("head.base", "connections.1.base", "connections.2.base"):
        assert gradients[name][:4].unique().numel() == 4


def test_parameters_are_fp32_and_can_be_made_on_the_meta_device():
    torch.set_default_dtype(torch.bfloat16)
    try:
        head = ws.nn.HyperHead(WIDTH, 4, norm_weight=True, device="meta").to_empty(device="cpu")
    finally:
        torch.set_default_dtype(torch.float32)
    head.reset_parameters()
    assert {parameter.dtype for parameter in head.parameters()} == {torch.float32}
    assert_close(head.base.sigmoid(), torch.full((4,), 0.25))


def test_arguments_and_tuples_pass_through(device):
    def sublayer(x, factor, *, residual):
        return x * factor, residual, None

    connection = randomized(ws.nn.HyperConnection(sublayer, WIDTH, 2, device=device))
    streams = torch.randn(5, 2, WIDTH, device=device)
    actual, *others = connection(streams, 3.0, residual="the sublayer's own")
    connection.sublayer = lambda x: x * 3.0
    assert others == ["the sublayer's own", None]
    assert_equal(actual, connection(streams))


def test_a_residual_with_another_use_gets_both_gradients(device):
    model, _ = network(device, depth=1)
    residual = torch.randn(7, 4, WIDTH, device=device, requires_grad=True)
    (actual,) = torch.autograd.grad((model.connections(residual) * residual).sum(), residual)
    (exact,) = torch.autograd.grad(
        (exact_connection(model.connections[0].double(), residual.double()) * residual).sum(), residual
    )
    assert_close(actual, exact, ulps=32)
    assert vars(residual) == vars(residual.untyped_storage()) == {}


def wrapping(sublayer):
    return ws.nn.HyperConnection(sublayer, WIDTH)(torch.randn(3, 4, WIDTH))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ws.nn.HyperHead(WIDTH, 9), ValueError, "streams is 9, expected an integer from 1 to 8"),
        (lambda: ws.nn.HyperHead(0), ValueError, "hidden_size is 0"),
        (lambda: ws.nn.HyperConnection(nn.Tanh(), WIDTH, "4"), ValueError, "streams is '4'"),
        (lambda: ws.nn.HyperConnection(nn.Tanh(), WIDTH, repeat=0), ValueError, "repeat is 0"),
        (lambda: ws.nn.HyperConnection(WIDTH, 4), TypeError, "sublayer is a int"),
        (lambda: ws.nn.HyperHead(WIDTH)(torch.ones(3, WIDTH)), ValueError, r"\[3, 24\], expected \[..., 4, 24\]"),
        (lambda: ws.nn.HyperHead(WIDTH)((torch.ones(4, WIDTH),)), TypeError, "residual is a tuple"),
        (lambda: wrapping(nn.Linear(WIDTH, 5)), ValueError, r"gave shape \[3, 5\], expected .* \[3, 24\]"),
        (lambda: wrapping(lambda x: {"x": x}), TypeError, "gave a dict"),
        (lambda: ws.nn.recompute_residuals(0).__enter__(), ValueError, "every is 0"),
    ],
)
def test_mistakes(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.fixture
def rebuilds(monkeypatch):
    """The number of connections in each rebuild."""
    counts, recompute = [], ws.mhc.recompute
    monkeypatch.setattr(ws.mhc, "recompute", lambda *lists: counts.append(len(lists[1])) or recompute(*lists))
    return counts


@pytest.mark.parametrize(("every", "counts"), [(1, [1] * 5), (2, [1, 2, 2]), (9, [5])])
def test_recompute_gives_the_same_bits(device, dtype, rebuilds, every, counts):
    model, x = network(device, dtype)
    assert_identical(results(model, x, context=lambda: ws.nn.recompute_residuals(every)), results(model, x))
    assert rebuilds == counts


def watch(model):
    """Returns functions that list which connections' results, and which sublayers' inputs, still have memory."""
    outputs, inputs = [], []
    for connection in model.connections:
        connection.register_forward_hook(lambda _, __, y: outputs.append(StorageWeakRef(y.untyped_storage())))
        connection.sublayer.register_forward_pre_hook(
            lambda _, x: inputs.append(StorageWeakRef(x[0].untyped_storage()))
        )
    return lambda: [[index for index, ref in enumerate(refs) if not ref.expired()] for refs in (outputs, inputs)]


@pytest.fixture
def no_collector():
    """Memory must go with its last reference."""
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("finish", ["backward", "del"])
@pytest.mark.parametrize("recompute", [False, True])
def test_recompute_frees_the_residuals(device, no_collector, recompute, finish):
    model, x = network(device, depth=7)
    alive = watch(model)
    with ws.nn.recompute_residuals(3) if recompute else contextlib.nullcontext():
        loss = model(x).sum()
    assert alive() == ([[2, 5, 6], []] if recompute else [list(range(7))] * 2)
    if finish == "backward":
        loss.backward()
    else:
        del loss
    assert alive() == [[], []]


def test_a_second_backward_rebuilds_again_and_nothing_rebuilt_stays(device, no_collector, monkeypatch):
    rebuilt, recompute = [], ws.mhc.recompute

    def spy(*lists):
        assert all(ref.expired() for ref in rebuilt)
        inputs, residuals = recompute(*lists)
        rebuilt.extend(StorageWeakRef(tensor.untyped_storage()) for tensor in (*inputs, *residuals))
        return inputs, residuals

    monkeypatch.setattr(ws.mhc, "recompute", spy)
    model, x = network(device, depth=6)
    (expected,) = torch.autograd.grad(model(x).sum(), x)
    with ws.nn.recompute_residuals(3):
        loss = model(x).sum()
    for _ in range(2):
        assert_equal(torch.autograd.grad(loss, x, retain_graph=True)[0], expected)
    assert len(rebuilt) == 2 * 2 * (3 + 2)
    assert all(ref.expired() for ref in rebuilt)


def test_recompute_follows_whatever_happens_between_and_within_connections(device, rebuilds):
    model, x = network(device, depth=6)
    first, second, third, fourth, fifth, sixth = model.connections
    second.sublayer = nn.Sequential(nn.ReLU(inplace=True), Sublayer().to(device))
    fifth.sublayer = Network(depth=2).to(device)
    sixth.sublayer = lambda_module(lambda x: x[..., 3:].mT.square().sum(-2)[..., None] * x)

    def forward(x):
        residual = second(first(ws.mhc.expand(x, 4)))
        changed = third(residual * 2).mul_(0.5)
        return model.head(sixth(fifth(fourth(changed))) + first(residual))

    assert_identical(results(model, x, forward, ws.nn.recompute_residuals), results(model, x, forward))
    assert sorted(rebuilds) == [1, 1, 2, 3]


def lambda_module(function):
    module = nn.Module()
    module.forward = function
    return module


@pytest.mark.parametrize("what", ["residual", "weight"])
def test_recompute_still_notices_a_change_in_place(what):
    model, x = network("cpu")
    residual = ws.mhc.expand(x, 4).clone()
    with ws.nn.recompute_residuals():
        loss = model.connections(residual).sum()
    with torch.no_grad():
        (residual if what == "residual" else model.connections[2].sublayer.linear.weight).add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("place", ["outside", "inside", "around a sublayer's"])
def test_recompute_with_activation_checkpointing(device, reentrant, place):
    model, x = network(device)
    expected = results(model, x)
    if place == "outside":
        forward = ws.nn.recompute_residuals()(lambda x: checkpoint(model, x, use_reentrant=reentrant))
    elif place == "inside":
        forward = lambda x: checkpoint(ws.nn.recompute_residuals()(model), x, use_reentrant=reentrant)  # noqa: E731
    else:
        sublayer = model.connections[2].sublayer
        sublayer.forward = lambda x: checkpoint(Sublayer.forward, sublayer, x, use_reentrant=reentrant)
        forward = ws.nn.recompute_residuals()(model)
    assert_identical(results(model, x, forward), expected)


@pytest.mark.compiles
@pytest.mark.parametrize("place", ["outside", "inside"])
def test_compiles_as_one_graph(device, rebuilds, place):
    torch.compiler.reset()
    model, x = network(device, depth=2)

    def forward(x):
        with ws.nn.recompute_residuals():
            return model(x)

    compiled = torch.compile(forward if place == "inside" else model, fullgraph=True, backend="aot_eager")
    actual = results(model, x, compiled, ws.nn.recompute_residuals)
    for name, expected in results(model, x).items():
        assert_close(actual[name], expected, floor=0.1, name=name)
    assert not rebuilds
