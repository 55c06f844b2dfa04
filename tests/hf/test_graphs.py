"""Small layers as CUDA graphs, against the same layers launched kernel by kernel."""

import contextlib
import copy
import os
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import warpsmith as ws
from support.graphs import emulate_graphs
from support.models import loss_and_gradients, padded_batch, small_batch, small_model
from support.steps import layer_runs
from warpsmith.hf import planner
from warpsmith.layers import graphs
from warpsmith.layers.buffers import Arguments, Bundle, Results
from warpsmith.selftest.compare import relative_error

peft = pytest.importorskip("peft")
LAYERS = graphs.MIN_LAYERS
SIZES = 0, 1, 7, 8, 4096, 8191, 20001


@pytest.fixture
def hopper(device, monkeypatch):
    if device.type == "cpu":
        emulate_graphs(monkeypatch)
    elif not ws.backends.goes_to("attention", device, "sm90"):
        pytest.skip("graphs serve Hopper alone")
    for name in ("_BY_DEVICE", "_BY_MODEL"):
        monkeypatch.setattr(graphs, name, type(getattr(graphs, name))())
    return device


def pair(device, family="qwen3", lora=None, checkpointing=False):
    model = small_model(family, device, torch.bfloat16, num_hidden_layers=LAYERS)
    if checkpointing:
        model.gradient_checkpointing_enable()
    if lora is not None:
        model = peft.get_peft_model(
            model, peft.LoraConfig(target_modules=".*_proj", init_lora_weights=False, **lora)
        )
    return ws.patch(copy.deepcopy(model), leave=["graphs"]), ws.patch(model)


def assert_same_bits(models, run):
    results = []
    for model in models:
        torch.manual_seed(0)
        results.append(run(model))
    torch.testing.assert_close(results[1], results[0], rtol=0, atol=0)


def launched_layers(model, batch):
    with layer_runs() as runs:
        model(**batch)
    return len(runs)


@pytest.mark.parametrize("checkpointing", [False, True], ids=["kept", "replayed"])
@pytest.mark.parametrize(
    ("family", "lora"),
    [
        ("llama", None),
        ("qwen3", None),
        ("gpt_oss", None),
        ("mixtral", None),
        ("qwen3", {}),
        ("llama", {"lora_dropout": 0.2}),
    ],
)
def test_steps_have_the_same_bits_as_shapes_and_weights_change(hopper, family, lora, checkpointing):
    models = pair(hopper, family, lora, checkpointing)
    for tokens in (13, 150, 13, 13):
        batch = padded_batch(hopper, tokens)
        assert_same_bits(models, lambda model, batch=batch: loss_and_gradients(model, **batch))
        for model in models:
            torch.optim.SGD(model.parameters(), 0.01).step()
    assert [launched_layers(model, batch) for model in models] == [LAYERS, 0]


def test_passes_that_overlap_keep_their_own_results(hopper):
    first, second = (padded_batch(hopper, 13) for _ in range(2))

    def run(model):
        outputs = model(**first, output_hidden_states=True), model(**second)
        with torch.inference_mode():
            held_out = model(**second).loss
        outputs[0].loss.backward(retain_graph=True)
        (outputs[0].loss + outputs[1].loss).backward()
        with ws.accumulate_in_place():
            model(**first).loss.backward()
        keys = outputs[0].past_key_values.layers[-1].keys
        return outputs[0].hidden_states, keys, held_out, [p.grad for p in model.parameters()]

    assert_same_bits(pair(hopper), run)


def test_a_capture_that_finds_no_memory_is_done_without(hopper):
    models, batch, dense = pair(hopper), padded_batch(hopper, 29), mock.Mock(side_effect=torch.OutOfMemoryError)
    with mock.patch.object(graphs, "dense", dense):
        assert_same_bits(models, lambda model: loss_and_gradients(model, **batch))
    assert dense.call_count == 2
    batch = padded_batch(hopper, 41)
    assert_same_bits(models, lambda model: loss_and_gradients(model, **batch))
    assert launched_layers(models[1], batch) == 0


def test_other_streams_and_recipes_launch_every_layer(hopper):
    model, batch = pair(hopper)[1], padded_batch(hopper, 13)
    if hopper.type == "cuda":
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            assert launched_layers(model, batch) == LAYERS
        torch.cuda.synchronize()
    assert launched_layers(ws.patch(model, "fp8"), batch) == LAYERS


def test_checks_of_values_run_in_every_layer(gpu, monkeypatch):
    monkeypatch.setenv("WARPSMITH_DEBUG", "1")
    model = ws.patch(small_model("mixtral", gpu, torch.bfloat16, num_hidden_layers=LAYERS))
    assert launched_layers(model, padded_batch(gpu, 13)) >= LAYERS


def test_batches_of_about_one_size_share_a_graph_with_or_without_a_mask(hopper):
    model = pair(hopper)[1]
    batches = padded_batch(hopper, 13), padded_batch(hopper, 30), small_batch(hopper, 21), padded_batch(hopper, 40)
    assert [launched_layers(model, batch) for batch in batches] == [1, 0, 0, 1]


@pytest.mark.parametrize("family", ["qwen3", "gemma2", "gpt_oss"])
@pytest.mark.parametrize("layout", ["padded", "whole", "shared"])
def test_further_tokens_change_only_the_rounding(hopper, family, layout):
    model, batch = pair(hopper, family)[1], (padded_batch if layout == "padded" else small_batch)(hopper, 45)
    if layout == "shared":
        batch["input_ids"][1, :20] = batch["input_ids"][0, :20]
    actual = loss_and_gradients(model, **batch)
    with mock.patch.object(planner, "filled", lambda tokens, _: tokens):
        expected = loss_and_gradients(model, **batch)
    assert all(relative_error(actual[name], expected[name]) < 0.02 for name in expected)


def test_layers_that_draw_the_stock_noise_get_no_further_tokens(hopper):
    stock = small_model("mixtral", hopper, torch.bfloat16, num_hidden_layers=LAYERS, router_jitter_noise=0.1)
    with layer_runs() as runs:
        ws.patch(stock.train())(**small_batch(hopper))
    assert {run.inputs[0].shape[:-1].numel() for run in runs} == {26}


def test_logits_alone_reserve_no_memory_for_graphs(hopper):
    model, batch = pair(hopper)[1].eval(), small_batch(hopper, 32) | {"use_cache": False}
    unlabelled = batch | {"labels": None}
    with torch.no_grad():
        assert [launched_layers(model, each) for each in (unlabelled, batch, unlabelled)] == [LAYERS, 1, 0]


def test_no_graph_runs_while_its_memory_is_lent(hopper):
    model, batch = pair(hopper)[1], padded_batch(hopper, 13)
    expected = loss_and_gradients(model, **batch)
    lent, other = (graphs.scratch(expected["loss"], (3, 50), torch.int32).fill_(each) for each in (1, 2))
    torch.testing.assert_close(loss_and_gradients(model, **batch), expected, rtol=0, atol=0)
    assert (launched_layers(model, batch), lent.unique().tolist(), other.unique().tolist()) == (LAYERS, [1], [2])
    del lent
    assert launched_layers(model, batch) == 0


def test_a_checkpoint_may_have_graphs_in_one_of_its_runs(hopper):
    batch = padded_batch(hopper, 13) | {"use_cache": False}

    def run(model):
        loss = checkpoint(lambda: model(**batch).loss, use_reentrant=False)
        lent = graphs.scratch(loss, (1,), torch.int32)
        loss.backward()
        del lent
        return [p.grad for p in model.parameters()]

    assert_same_bits(pair(hopper), run)


@pytest.mark.parametrize("checkpointing", [False, True], ids=["kept", "replayed"])
def test_a_dispatch_mode_may_watch_the_backward_pass_alone(hopper, checkpointing):
    batch = padded_batch(hopper, 13)

    def run(model, mode):
        model.zero_grad()
        loss = model(**batch).loss
        with mode:
            loss.backward()
        return [p.grad for p in model.parameters() if p.requires_grad]

    for model in pair(hopper, lora={}, checkpointing=checkpointing):
        expected = run(model, contextlib.nullcontext())
        torch.testing.assert_close(run(model, FlopCounterMode(display=False)), expected, rtol=0, atol=0)


@pytest.mark.sanitizer
@pytest.mark.parametrize("count", [3, 64, 150])
def test_copies_of_any_size_alignment_and_layout(device, fenced, count):
    def drawn(index):
        size, dtype = SIZES[index % len(SIZES)], (torch.uint8, torch.bfloat16, torch.float32)[index % 3]
        x = torch.randint(200, (2 * size + index % 5,)).to(device, dtype)[index % 5 :].view(2, size)
        return (x, x.mT, x[:, ::2], x[:1].expand(3, size))[index % 4]

    given = [*map(drawn, range(1, count)), None]
    own = [None if x is None else torch.empty_like(x) for x in given]
    Arguments(own, given).fill(given)
    *apart, buffer = Results([*own, own[:-1]]).copies(given[0])
    torch.testing.assert_close([own, apart, [*Bundle(own[:-1]).split(buffer), None]], [given] * 3, rtol=0, atol=0)


def test_a_key_is_captured_once_and_the_least_recent_is_dropped(monkeypatch):
    monkeypatch.setattr(graphs, "_MOST_KEYS", 2)
    monkeypatch.setattr(graphs._DeviceGraphs, "_capture", capture := mock.Mock(return_value=None))
    own = graphs._DeviceGraphs(None)
    for key in "aabbacab":
        own.call(key, key, [], 0)
    assert [call.args[0] for call in capture.call_args_list] == list("abcb")


def test_small_layers_run_on_few_sizes_and_at_most_an_eighth_more_tokens():
    parameters = [torch.empty(2_000_000, device="meta")] * 25
    sizes = {tokens: graphs.filled(tokens, parameters) for tokens in range(1, 6000)}
    assert all(tokens <= size < max(tokens + 64, tokens * 9 / 8) for tokens, size in sizes.items())
    assert len({size for tokens, size in sizes.items() if tokens <= 4096}) == 32
    assert all(size == tokens for tokens, size in sizes.items() if tokens > 4560)


@pytest.mark.parametrize("hazard", [None, "deterministic", "uncached", "allocator", "plug-in"])
def test_no_graph_is_asked_for_where_it_would_be_wrong(hazard, monkeypatch):
    x, asked = torch.ones(1), mock.Mock()
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: 0, raising=False)
    monkeypatch.setattr(graphs.Graphs, "_graphs", asked)
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: hazard == "deterministic")
    monkeypatch.setattr(torch.cuda, "get_allocator_backend", lambda: "other" if hazard == "allocator" else "native")
    monkeypatch.setattr(graphs, "BUILT_IN", () if hazard == "plug-in" else graphs.BUILT_IN)
    monkeypatch.setattr(os, "environ", {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"} if hazard == "uncached" else {})
    result = graphs.Graphs(None, x.device, True).call("key", mock.Mock(), [x])
    assert result == (None if hazard else asked.call.return_value)


@pytest.mark.parametrize(
    ("width", "weights", "adapters", "stores", "most_tokens"),
    [(2048, 50e6, 14, ("low_rank",), 4500), (4096, 218e6, 14, ("low_rank",), 650), (2048, 50e6, 0, None, 900)],
    ids=["1.7B-lora", "8B-lora", "1.7B-full"],
)
def test_a_layer_is_small_while_the_host_would_be_the_slower(width, weights, adapters, stores, most_tokens):
    def is_small(tokens):
        def empty(*shape, trained=False):
            return torch.empty(shape, dtype=torch.bfloat16, device="meta", requires_grad=trained)

        inputs = [empty(tokens, width), empty(int(weights), trained=not adapters), *[empty(1)] * (12 + adapters)]
        return graphs.is_small(inputs, {"mlp": 2 * tokens * 10 * width}, stores)

    assert is_small(most_tokens * 8 // 10)
    assert not is_small(most_tokens * 12 // 10)
    if stores is None:
        assert torch.no_grad()(is_small)(most_tokens * 2)
