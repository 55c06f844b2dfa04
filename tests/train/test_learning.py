"""What a run learns, on each preset and in each precision."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForCausalLM, AutoTokenizer

from support.recipes import WeightCasts
from support.runs import assert_follows, chat, checkpoints, command, losses, write_chats, write_model, write_records
from support.steps import layer_runs
from warpsmith.layers import keeping
from warpsmith.train import trainer

SMALL = ("--seq-len", 32, "--batch-size", 4, "--warmup-steps", 2)


def test_with_no_data_it_learns_pythons_documentation(device):
    printed = command("train", "--steps", 30, *SMALL, "--device", device, "--eval-share", 0.0005, "--charts")
    (run,) = Path("runs").iterdir()
    assert losses(run)[-1] < losses(run)[0] - 1.5
    assert losses(run, "eval_loss")[-1] < losses(run, "initial_eval_loss")[0] - 1.5
    for words in ("warpsmith's kernels", "tokens/s", "peak", "passes over the data", "tokens are labelled"):
        assert words in printed
    events = EventAccumulator(str(run / "tensorboard")).Reload()
    for name in ("loss", "eval_loss"):
        assert [event.value for event in events.Scalars(name)] == pytest.approx(losses(run, name))
    assert (run / "loss.png").read_bytes().startswith(b"\x89PNG")

    folder = run / "checkpoint-000030"
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    ids = tokenizer("the value of the statement is an object", return_tensors="pt").input_ids
    assert model(ids, labels=ids).loss < 4
    assert tokenizer.decode(tokenizer("caf\u00e9 x").input_ids) == "caf\u00e9 x"
    written = command("generate", run, "--prompt", "the value", "--max-new-tokens", 5, "--device", "cpu")
    assert written == tokenizer.decode(model.generate(ids[:, :9], max_new_tokens=5)[0]) + "\n"


@pytest.mark.parametrize(
    ("family", "options", "packs"),
    [
        ("llama", {}, True),
        ("gpt2", {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}, True),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, False),
        ("bloom", {}, False),
    ],
)
def test_a_step_has_the_loss_and_gradient_of_each_document_alone(train, device, family, options, packs):
    model = write_model("model", family, initializer_range=0.1, **options)
    texts = ["a", "one text", "another", "x" * 20, "and a last one"]
    documents = [torch.tensor([[*text.encode(), 256]]) for text in texts]
    loss = sum(model(ids, labels=ids).loss * (ids.numel() - 1) for ids in documents) / len("".join(texts))
    loss.backward()
    norm = torch.nn.utils.get_total_norm([weight.grad for weight in model.parameters()])

    data = write_records("texts.jsonl", texts)
    flags = ("--model", "model", "--data", data, "--eval-data", data, "--epochs", 1, "--save-every", 0)
    flags += ("--device", device, "--dtype", "fp32")
    assert ("one document in each" in train(*flags, "--batch-size", 1, "--grad-accum", 6, "--out", "run")) != packs
    assert losses("run") == losses("run")[:1] == pytest.approx([loss.item()], rel=1e-5)
    assert losses("run", "initial_eval_loss") == pytest.approx([loss.item()], rel=1e-5)
    assert losses("run", "grad_norm") == pytest.approx([norm.item()], rel=1e-4)


def test_other_ways_to_take_a_step_keep_its_losses(train):
    flags = ("--data", write_chats(), "--seq-len", 80, "--steps", 3, "--save-every", 0)
    train(*flags, "--out", "plain")
    for other in (("--batch-size", 1, "--grad-accum", 4), ("--checkpointing",), ("--stock",)):
        assert ("stock kernels" in train(*flags, *other, "--out", other[0][2:])) == ("--stock" in other)
        assert_follows(other[0][2:], "plain", 1e-3)
    train(*flags, "--seed", 1, "--out", "other")
    assert losses("other") != losses("plain")
    assert checkpoints("plain") == []


def test_a_model_learns_the_answer_of_a_chat_and_ends_it(train):
    data = write_records("chat.jsonl", [chat("hi", "hello")])
    train("--data", data, "--batch-size", 1, "--steps", 20, "--lr", 0.005, "--out", "run")
    assert command("generate", "run", "--prompt", "hi", "--device", "cpu") == "hello\n"


def test_a_mixture_of_experts_learns_and_follows_the_stock_model(train, device):
    flags = ("--model", "tiny-moe", "--steps", 15, "--device", device, "--dtype", "fp32")
    train(*flags, "--out", "ours")
    train(*flags, "--out", "stock", "--stock", "--save-every", 0)
    assert losses("ours")[-1] < losses("ours")[0] - 1.5
    # Once a near-tie sends one token elsewhere, the runs drift apart by more than rounding.
    assert losses("ours")[:2] == pytest.approx(losses("stock")[:2], abs=2e-3)
    assert losses("ours") == pytest.approx(losses("stock"), abs=0.1)
    assert losses("ours", "balance_loss")[:2] == pytest.approx(losses("stock", "balance_loss")[:2], abs=0.01)

    model = AutoModelForCausalLM.from_pretrained("ours/checkpoint-000015")
    ids = torch.tensor([list(b"the value of the statement"), list(b"the name of the expression")])
    assert model(ids, labels=ids).loss < 4
    assert model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=3).shape == (2, 29)


def test_engram_and_hyper_connections_learn(train, device):
    train("--model", "tiny-engram", "--steps", 30, "--device", device, "--out", "run")
    assert losses("run")[-1] < losses("run")[0] - 1.5

    model = AutoModelForCausalLM.from_pretrained("run/checkpoint-000030", dtype=torch.float32).to(device)
    ids = torch.tensor(list(Path("data.txt").read_bytes()[50:102]), device=device).view(2, 26)
    loss = model(ids, labels=ids).loss
    assert loss < 4
    generated = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=3)
    assert torch.equal(generated[:, -3:], model(generated).logits[:, -4:-1].argmax(-1))
    other_ends = torch.cat([ids[:, :20], ids[:, 20:].flip(0)], 1)
    torch.testing.assert_close(model(other_ends).logits[:, :20], model(ids).logits[:, :20], atol=1e-4, rtol=0)
    with pytest.raises(ValueError, match="expects use_cache=False"):
        model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=3, use_cache=True)
    model.model.layers[1].engram.table.detach().zero_()
    assert model(ids, labels=ids).loss > loss + 0.05


def test_by_default_only_what_does_not_fit_is_recomputed(train, monkeypatch):
    for room, flags, replays in ((1e9, (), False), (0, (), True), (1e9, ("--checkpointing",), True)):
        monkeypatch.setattr(keeping, "_free_and_total", lambda _, room=room: (room, room))
        with layer_runs() as runs:
            train("--steps", 1, "--save-every", 0, *flags)
        assert (runs[-1].program.stores is not None) == replays


def test_the_engram_preset_keeps_its_losses(train):
    flags = ("--model", "tiny-engram", "--steps", 2, "--save-every", 0)
    train(*flags, "--out", "plain")
    for flag in ("stock", "checkpointing"):
        assert ("stock kernels except in Engram" in train(*flags, f"--{flag}", "--out", flag)) == (flag == "stock")
        for name in ("loss", "grad_norm"):
            assert losses(flag, name) == pytest.approx(losses("plain", name), abs=2e-3)


def test_a_step_moves_only_the_table_rows_that_it_reads_and_at_five_times_the_rate(train):
    flags = ("--model", "tiny-engram", "--steps", 1, "--warmup-steps", 1, "--weight-decay", 1)
    tables = []
    for rate in (0, 0.01):
        train(*flags, "--lr", rate, "--out", rate)
        tables.append(load_file(f"{rate}/checkpoint-000001/model.safetensors")["model.layers.1.engram.table"])
    moves = (tables[1] - tables[0]).abs().amax(1)
    assert 0 < moves.count_nonzero() <= 4 * 32 * 6  # Tokens, and tables.
    assert moves.max() == pytest.approx(0.05, rel=0.01)  # Adam's first step is the rate.


def test_the_balance_loss_is_added_once_with_its_weight_and_is_no_part_of_the_held_out_loss(train):
    flags = ("--model", "tiny-moe", "--steps", 1, "--grad-accum", 2, "--eval-share", 0.1, "--save-every", 0)
    for weight in (0, 0.5):
        train(*flags, "--balance-loss", weight, "--out", weight)
    assert losses("0", "balance_loss") == []
    assert losses("0.5")[0] == pytest.approx(losses("0")[0] + 0.5 * losses("0.5", "balance_loss")[0])
    assert losses("0.5", "initial_eval_loss") == losses("0", "initial_eval_loss")


@pytest.mark.parametrize(("model", "precision"), [("tiny", "mxfp4"), ("tiny-moe", "fp8"), ("tiny-engram", "fp8")])
def test_learns_in_a_recipe(train, device, model, precision):
    flags = ("--model", model, "--steps", 4, "--device", device, "--save-every", 0)
    assert f"matmuls in {precision}" in train(*flags, "--precision", precision, "--quantize-head", "--out", "ours")
    train(*flags, "--out", "plain")
    assert losses("ours")[0] != losses("plain")[0]
    assert losses("ours") == pytest.approx(losses("plain"), rel=0.05)


def test_more_batches_in_a_step_cast_no_more_weights(train, monkeypatch):
    new_optimizer, casts = trainer.new_optimizer, []

    def count_casts(model, *arguments, **options):
        casts.append(WeightCasts(monkeypatch, *model.parameters()))
        return new_optimizer(model, *arguments, **options)

    monkeypatch.setattr(trainer, "new_optimizer", count_casts)
    counts = []
    for batches in (2, 3):
        train("--precision", "fp8", "--steps", 2, "--grad-accum", batches, "--checkpointing", "--save-every", 0)
        counts.append(casts[-1].take())
    assert counts[0] == counts[1] > 0
