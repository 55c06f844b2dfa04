"""Small layers as CUDA graphs, against the same layers launched kernel by kernel."""

import copy
import gc
import os
from unittest import mock

import pytest
import torch

import warpsmith as ws
from support.models import loss_and_gradients, small_batch, small_model
from support.steps import layer_runs
from warpsmith.layers import graphs

peft = pytest.importorskip("peft")
LAYERS = graphs.MIN_LAYERS


@pytest.fixture
def hopper(gpu):
    if not ws.backends.goes_to("attention", gpu, "sm90"):
        pytest.skip("graphs serve Hopper alone")
    yield gpu
    gc.collect()  # The graphs go with their models.


def pair(device, family="qwen3", lora=None, checkpointing=False):
    model = small_model(family, device, torch.bfloat16, num_hidden_layers=LAYERS)
    if checkpointing:
        model.gradient_checkpointing_enable()
    if lora is not None:
        model = peft.get_peft_model(
            model, peft.LoraConfig(target_modules=".*_proj", init_lora_weights=False, **lora)
        )
    return ws.patch(copy.deepcopy(model), leave=["graphs"]), ws.patch(model)


def batch_of(device, tokens):
    batch = small_batch(device, tokens)
    mask = torch.ones_like(batch["labels"])
    mask[1, -3:] = 0
    return batch | {"attention_mask": mask, "labels": batch["labels"].masked_fill(mask == 0, -100)}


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
        batch = batch_of(hopper, tokens)
        assert_same_bits(models, lambda model, batch=batch: loss_and_gradients(model, **batch))
        for model in models:
            torch.optim.SGD(model.parameters(), 0.01).step()
    assert [launched_layers(model, batch) for model in models] == [LAYERS, 0]


def test_passes_that_overlap_keep_their_own_results(hopper):
    first, second = (batch_of(hopper, 13) for _ in range(2))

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
    models, batch, dense = pair(hopper), batch_of(hopper, 29), mock.Mock(side_effect=torch.OutOfMemoryError)
    with mock.patch.object(graphs, "_dense", dense):
        assert_same_bits(models, lambda model: loss_and_gradients(model, **batch))
    assert dense.call_count == 2
    batch = batch_of(hopper, 31)
    assert_same_bits(models, lambda model: loss_and_gradients(model, **batch))
    assert launched_layers(models[1], batch) == 0


def test_other_streams_and_recipes_launch_every_layer(hopper):
    model, batch = pair(hopper)[1], batch_of(hopper, 13)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        assert launched_layers(model, batch) == LAYERS
    torch.cuda.synchronize()
    assert launched_layers(ws.patch(model, "fp8"), batch) == LAYERS


def test_a_key_is_captured_at_its_second_call_and_the_least_recent_is_dropped(monkeypatch):
    monkeypatch.setattr(torch.cuda, "Stream", mock.Mock())
    monkeypatch.setattr(graphs, "_MOST_KEYS", 2)
    monkeypatch.setattr(graphs._DeviceGraphs, "_capture", capture := mock.Mock())
    own = graphs._DeviceGraphs(None)
    launched = [own.call(key, lambda _: None, []) is None for key in "aabbacab"]
    assert launched == [True, False, True, False, False, True, False, True]
    assert capture.call_count == 2


@pytest.mark.parametrize("hazard", [None, "deterministic", "uncached", "allocator", "plug-in"])
def test_no_graph_is_asked_for_where_it_would_be_wrong(hazard, monkeypatch):
    x, asked = torch.ones(1), mock.Mock()
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: 0, raising=False)
    monkeypatch.setattr(graphs.Graphs, "_graphs", asked)
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: hazard == "deterministic")
    monkeypatch.setattr(torch.cuda, "get_allocator_backend", lambda: "other" if hazard == "allocator" else "native")
    monkeypatch.setattr(graphs, "BUILT_IN", () if hazard == "plug-in" else graphs.BUILT_IN)
    monkeypatch.setattr(os, "environ", {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"} if hazard == "uncached" else {})
    result = graphs.Graphs(None, x.device).call("key", lambda tensors: "launched", [x])
    assert result == ("launched" if hazard else asked.call.return_value)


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
