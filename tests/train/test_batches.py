"""From documents to the tokens, labels and positions that the model gets."""

import itertools
import tempfile
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers.processors import TemplateProcessing

from support.corpora import documents, read
from support.runs import chat, command, write_records
from warpsmith.train.data import examples
from warpsmith.train.data.batches import make_batch, shuffled
from warpsmith.train.data.packing import pack
from warpsmith.train.tokenizer import load_tokenizer
from warpsmith.usage import UsageError

BOS = 257
_EACH = "{{ bos_token }}{% for m in messages %}"
_PROMPT = "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
TEMPLATE = _EACH + "{{ m.role }}:{{ m.content | trim }}<end>" + _PROMPT


def with_bos(template=None):
    tokenizer = load_tokenizer("bytes")
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    tokenizer.add_tokens(["<end>"], special_tokens=True)
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    tokenizer.chat_template = template
    return tokenizer


def segments(rows, seq_len):
    """The ids and labels of each run of positions in one pass, with its padding."""
    batch = make_batch(rows, (shuffled(at, len(rows), 0) for at in range(len(rows))), seq_len)
    assert batch.input_ids.shape[1] <= seq_len
    assert batch.targets == rows.counts.targets == (batch.labels != -100).sum()
    positions = batch.position_ids.flatten().tolist()
    for start, end in itertools.pairwise([*(at for at, position in enumerate(positions) if not position), None]):
        assert positions[start:end] == list(range(len(positions[start:end])))
        yield batch.input_ids.flatten()[start:end].tolist(), batch.labels.flatten()[start:end].tolist()


@settings(max_examples=15)
@given(st.lists(st.integers(2, 40), min_size=1, max_size=12), st.integers(2, 20), st.booleans(), st.booleans())
def test_each_token_is_predicted_once_from_its_own_document(lengths, seq_len, packs, holds_out):
    ids = [[1000 * number + at for at in range(length)] for number, length in enumerate(lengths, start=1)]
    with tempfile.NamedTemporaryFile(suffix=".jsonl", dir=".") as file:
        parts = pack(
            read(write_records(file.name, [{"input_ids": x} for x in ids])), seq_len, packs, 0.3 * holds_out
        )
    assert bool(parts[1]) == holds_out
    targets = Counter()
    for tokens, labels in (segment for rows in parts if rows for segment in segments(rows, seq_len)):
        real = [token for token in tokens if token]
        assert real == list(range(real[0], real[0] + len(real)))
        assert labels == [-100, *real[1:]] + [-100] * (len(tokens) - len(real))
        assert len(real) == (length := lengths[real[0] // 1000 - 1]) or length > seq_len
        targets.update(real[1:])
    assert targets == Counter(token for document in ids for token in document[1:])


def test_a_long_text_has_every_token_in_a_pass_and_bos_in_every_row():
    Path("a.txt").write_text("x" * 999)
    found = list(segments(pack(read("a.txt", with_bos()), 512, True)[0], 512))
    assert [tokens[0] for tokens, _ in found] == [BOS, BOS]
    assert Counter(label for _, labels in found for label in labels if label >= 0) == {ord("x"): 999, 256: 1}


def test_texts_get_bos_and_eos_once():
    write_records("a.jsonl", ["ab", "<s>ab<|endoftext|>"])
    assert documents("a.jsonl", with_bos()) == ["<s>[[ab<|endoftext|>]]"] * 2


def test_long_documents_lose_nothing_to_being_tokenized_in_pieces(monkeypatch):
    monkeypatch.setattr(examples, "_PIECE_CHARACTERS", 20)
    text = "caf\u00e9 au lait\n" * 9 + "x" * 50 + " " * 50
    Path("a.txt").write_text(text)
    for name in ("a.txt", write_records("a.jsonl", [text])):
        assert documents(name, with_bos()) == [f"<s>[[{text}<|endoftext|>]]"]


@pytest.mark.parametrize("count", [1, 2, 5, 64, 257])
def test_each_pass_takes_every_row_in_a_new_order(count):
    orders = [
        [shuffled(at + first, count, seed) for at in range(count)] for first, seed in ((0, 0), (count, 0), (0, 1))
    ]
    assert all(sorted(order) == list(range(count)) for order in orders)
    assert count < 64 or len({*map(tuple, orders), tuple(range(count))}) == 4


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (TEMPLATE, "<s>user:a<end>assistant:[[a<end>]]user:b<end>assistant:[[c<end>]]"),
        (
            _EACH + "{{ m.role }}:{% if loop.last and m.role == 'assistant' %}<think/>{% endif %}"
            "{{ m.content | trim }}<end>" + _PROMPT,
            "<s>user:a<end>assistant:[[a<end>]]user:b<end>assistant:[[<think/>c<end>]]",
        ),
        (
            _EACH + "{{ m.role }}:{{ m.content | trim }}<end>{% endfor %}"
            "{{ 'assistant:<think>' if add_generation_prompt else '' }}",
            "<s>user:a<end>assistant:[[a<end>]]user:b<end>assistant:[[c<end>]]",
        ),
        (
            _EACH + "{{ m.role }}:{% if m.role == 'assistant' %}{% generation %}{{ m.content | trim }}"
            "{% endgeneration %}{% else %}{{ m.content }}{% endif %}<end>" + _PROMPT,
            "<s>user:a<end>assistant:[[a]]<end>user:b<end>assistant:[[c]]<end>",
        ),
        (
            """{{ strftime_now('%C') ~ strftime_now("%y") if strftime_now is defined }}""" + TEMPLATE,
            "2001<s>user:a<end>assistant:[[a<end>]]user:b<end>assistant:[[c<end>]]",
        ),
    ],
    ids=["plain", "rewrites earlier turns", "prompts for thought", "generation marks", "dated"],
)
def test_the_loss_is_on_the_assistants_turns(template, expected):
    assert documents(write_records("a.jsonl", [chat("a", " a ", "b", "c")]), with_bos(template)) == [expected]


def test_turns_that_are_context_alone_have_no_labels():
    messages = chat("a", "b", "c", "d")["messages"]
    rows = {
        "weight": {"messages": [messages[0], messages[1] | {"weight": 0}, *messages[2:]]},
        "prompt": {"prompt": messages[:3], "completion": messages[3:]},
        "history": {"history": [["a", "b"]], "instruction": "c", "output": "d"},
    }
    expected = ["<s>user:a<end>assistant:b<end>user:c<end>assistant:[[d<end>]]"]
    for name, row in rows.items():
        assert documents(write_records(f"{name}.jsonl", [row]), with_bos(TEMPLATE)) == expected


def test_a_prompt_goes_through_the_template_once():
    rows = [{"prompt": "a", "completion": "b"}, {"prompt": "<s>user:a<end>assistant:", "completion": "b"}]
    found = documents(write_records("a.jsonl", rows), with_bos(TEMPLATE))
    assert found == [f"<s>user:a<end>assistant:[[b{end}]]" for end in ("<end>", "<|endoftext|>")]


def test_tool_calls_are_labelled_or_refused():
    call = {
        "role": "assistant",
        "content": None,
        "tool_calls": [{"function": {"name": "add", "arguments": '{"x": 1}'}}],
    }
    write_records(
        "a.jsonl", [{"messages": [{"role": "user", "content": "a"}, call, {"role": "tool", "content": "2"}]}]
    )
    calls = "{% for c in m.tool_calls or [] %}{{ c.function.name }}({{ c.function.arguments.x }}){% endfor %}<end>"
    found = documents("a.jsonl", with_bos(TEMPLATE.replace("<end>", calls)))
    assert found == ["<s>user:a<end>assistant:[[add(1)<end>]]tool:2<end>"]
    with pytest.raises(UsageError, match="line 1: the chat template leaves out tool calls"):
        read("a.jsonl", with_bos(TEMPLATE))
    with pytest.raises(UsageError, match="line 1: the chat template refuses this chat: no tools"):
        read("a.jsonl", with_bos("{{ raise_exception('no tools') }}"))


def test_chats_that_are_cut_or_dropped_are_counted(train):
    rows = [chat("a", "b"), chat("a", "b" * 50), chat("a" * 50, "b"), chat("a" * 60, "b"), chat("a")]
    printed = train("--data", write_records("a.jsonl", rows), "--steps", 1, "--save-every", 0)
    assert "Left out: 1 records that lack a prompt or an answer" in printed
    assert "Longer than --seq-len 32: 1 cut short, and 2 left out" in printed
    assert "no answer of" in train("--data", "a.jsonl", "--seq-len", 8, status=1)


def test_a_flag_shows_a_sample_under_a_template_of_the_users():
    Path("own.jinja").write_text(TEMPLATE)
    data = write_records("a.jsonl", [chat("a", "b"), chat("c", "d")])
    printed = command(
        "train", "--data", data, "--chat-template", "own.jinja", "--show-sample", 2, "--device", "cpu"
    )
    assert printed.endswith("\nuser:c<end>assistant:[[d<end>]]\n")
    assert not Path("runs").exists()
