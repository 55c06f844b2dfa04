"""Data files as people have them: each gives the documents of the clean JSON Lines file, or names its fault."""

import bz2
import codecs
import csv
import gzip
import io
import json
import lzma
import shutil
from pathlib import Path

import datasets
import pytest
import zstandard

from support.corpora import documents, read
from support.runs import chat, write_records
from warpsmith.train.data import records
from warpsmith.usage import UsageError

PAIRS = [('one, two;\n"three"', "007"), ("caf\u00e9 \u2028 \u0085", "2020-01-01"), ("NA", "null")]
CHATS = [f"User:\n{question}\n\nAssistant:\n[[{answer}<|endoftext|>]]" for question, answer in PAIRS]
FORMS = {
    "text": ([{"id": "a", "text": q} for q, _ in PAIRS], [f"{q[0]}[[{q[1:]}<|endoftext|>]]" for q, _ in PAIRS]),
    "messages": ([chat(*pair) for pair in PAIRS], CHATS),
    "sharegpt": (
        [{"conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]} for q, a in PAIRS],
        CHATS,
    ),
    "alpaca": ([{"instruction": q, "input": "", "output": a} for q, a in PAIRS], CHATS),
    "completion": (
        [{"prompt": q, "completion": a} for q, a in PAIRS],
        [f"{q}[[{a}<|endoftext|>]]" for q, a in PAIRS],
    ),
    "tokens": ([{"input_ids": [97, 98, 99], "labels": [-100, -100, 99]}], ["ab[[c]]"]),
}


def _lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def _table(rows, delimiter=",", ending="\n"):
    with io.StringIO() as text:
        cells = ([cell if isinstance(cell, str) else json.dumps(cell) for cell in row.values()] for row in rows)
        csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([rows[0], *cells])
        return text.getvalue().replace("\n", ending)


def _upper(value):
    if isinstance(value, dict):
        return {key.upper(): _upper(item) for key, item in value.items()}
    return [_upper(item) for item in value] if isinstance(value, list) else value


def _write(name, content):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


@pytest.mark.parametrize("form", FORMS)
def test_each_form_in_each_container(form):
    rows, expected = FORMS[form]
    files = {
        "clean.jsonl": _lines(rows),
        "windows.jsonl": "\ufeff\r\n" + _lines(_upper(rows)).replace("\n", "\r\n \r\n").rstrip(),
        "array.json": "\ufeff" + json.dumps(rows, indent=2).replace("\n", "\r\n"),
        "clean.csv": _table(rows),
        "excel.csv": "\ufeff" + _table(_upper(rows), ";", "\r\n") + "\r\n" + ";" * (len(rows[0]) - 1) + "\r\n",
        "hinted.csv": "\ufeffsep=;\r\n" + _table(rows, ";", "\r\n"),
        "unicode.tsv": _table(rows, "\t").encode("utf-16"),
    }
    table = datasets.Dataset.from_list(rows)
    table.to_parquet("table.parquet")
    table.save_to_disk("arrow")
    for name in [*(_write(*file) for file in files.items()), "table.parquet", "arrow"]:
        assert documents(name) == expected, name


ROWS, TEXTS = FORMS["text"]
SAVED_AS = {
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "joined": lambda text: ("\ufeff" + text.replace("\n", "\n\ufeff", 1) + "\x1a").encode(),
    "gz": lambda text: gzip.compress(text.encode()),
    "bz2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode()),
    "zst": lambda text: zstandard.compress(text.encode()),
}


@pytest.mark.parametrize("way", SAVED_AS)
def test_encodings_and_compression(way):
    suffix = f".{way}" if "z" in way else ""
    assert documents(_write(f"a.jsonl{suffix}", SAVED_AS[way](_lines(ROWS)))) == TEXTS
    text = _write(f"a.txt{suffix}", SAVED_AS[way]("caf\u00e9\n\nau lait\n"))
    assert documents(text) == ["c[[af\u00e9\n\nau lait\n<|endoftext|>]]"]


@pytest.mark.parametrize("name", ["DATA.NDJSON", "data.json", "data", "a[1]*.dat"])
def test_json_lines_under_other_names(name):
    assert documents(_write(name, _lines(ROWS))) == TEXTS


def test_folders_globs_and_archives():
    Path("set/more").mkdir(parents=True)
    for name, content in {"a.jsonl": _lines(ROWS[:1]), "more/b.csv": _table(ROWS[1:]), "README.md": "no"}.items():
        _write(f"set/{name}", content)
    archives = [shutil.make_archive("packed", kind, "set") for kind in ("zip", "gztar")]
    for source in ("set", "set/**/[ab].*", *archives):
        assert documents(source) == TEXTS, source


def test_a_folders_test_split_is_not_trained_on():
    Path("set").mkdir()
    write_records("set/train.jsonl", ROWS[:2])
    write_records("set/test.jsonl", ROWS[2:])
    assert documents("set") == TEXTS[:2]
    assert documents("set", held_out=True) == TEXTS[2:]


def test_a_dataset_of_the_hub(monkeypatch):
    splits = {"train": ROWS[:2], "test": ROWS[2:]}
    datasets.DatasetDict({name: datasets.Dataset.from_list(rows) for name, rows in splits.items()}).save_to_disk(
        "hub"
    )
    asked = []

    def download(*names):
        asked.append(names)
        return datasets.load_from_disk(Path("hub").absolute())

    monkeypatch.setattr(datasets, "load_dataset", download)
    assert documents("owner/name") == TEXTS[:2]
    assert documents("owner/name", held_out=True) == documents("owner/name:en:test") == TEXTS[2:]
    assert asked == [("owner/name", None)] * 2 + [("owner/name", "en")]
    with pytest.raises(UsageError, match=r"has the splits \['train', 'test'\]"):
        documents("owner/name::dev")


@pytest.mark.parametrize(
    ("rows", "fields", "expected", "printed"),
    [
        (
            [{"id": "doc-0", "content": None}, {"id": "doc-1", "content": "xy"}],
            {},
            "x[[y",
            "in 'content', not 'id'",
        ),
        ([{"id": 1, "blurb": "xy"}, {"id": "b", "blurb": " "}], {}, "x[[y", "Left out: 1 blank"),
        (["xy", ""], {}, "x[[y", "plain text"),
        ([{"text": "q", "response": "a"}], {}, "User:\nq\n\nAssistant:\n[[a", "pairs in 'text' and 'response'"),
        ([{"text": "xy", "target": 1}], {}, "x[[y", "not 'target'"),
        ([{"text": "q", "Name": "xy"}], {"text": "name"}, "x[[y", "text in 'name', not 'text'"),
        ([{"en": "q", "de": 42}], {"prompt": "en", "completion": "de"}, "User:\nq\n\nAssistant:\n[[42", "'de'"),
        (
            [{"system": "s", "instruction": "q", "input": "i", "output": "a", "text": "all"}],
            {},
            "System:\ns\n\nUser:\nq\n\ni\n\nAssistant:\n[[a",
            "with 'system', 'input', not 'text'",
        ),
        ([{"input_ids": [0, 120, 121, 256], "attention_mask": [0, 1, 1, 1]}], {}, "x[[y", "tokens in 'input_ids'"),
    ],
)
def test_which_fields_are_trained_on(rows, fields, expected, printed):
    write_records("a.jsonl", rows)
    assert documents("a.jsonl", **fields) == [expected + "<|endoftext|>]]"]
    assert printed in read("a.jsonl", **fields).describe()


def test_tables_typed_by_hand():
    assert documents(_write("a.csv", "text\none, two\n")) == ["o[[ne, two<|endoftext|>]]"]
    assert documents(_write("b.csv", 'prompt, completion\na, "b, c"\n')) == ["a[[b, c<|endoftext|>]]"]


def test_rows_of_units_and_totals_are_left_out():
    table = "id,question,answer,score\n,,,points\n1,a,b,2\nTotal,,,2\n"
    assert documents(_write("a.csv", table)) == documents(_write("b.csv", "question,answer\na,b\n"))
    assert "Left out: 2 records" in read("a.csv").describe()


def test_the_format_can_be_stated():
    assert documents(_write("a.txt", _lines(ROWS)), data_format="jsonl") == TEXTS
    assert documents("a.txt", data_format="text") == ["{[[" + _lines(ROWS)[1:] + "<|endoftext|>]]"]


GOOD = _lines(ROWS[:2])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "\n" + GOOD, "looks like JSON but is named as text"),
        ("a.txt", b"fine caf\xe9\r\n", "byte 0xe9, after 'fine caf', is not valid UTF-8"),
        ("a.txt", b"some\ntext\0", "line 2 has a NUL byte"),
        ("a.txt", "\ufeff \r\n", "nothing to train on: no text"),
        ("a.jsonl.gz", gzip.compress(GOOD.encode(), mtime=0)[:-9], "ended before"),
        ("a.parquet", GOOD, "Parquet magic bytes"),
        ("a.jsonl", GOOD + '\n{"text": "cut', r"line 4: not valid JSON \(Unterminated string"),
        ("a.json", '[\n{"text": "x"},\n]', "line 3: not valid JSON"),
        ("a.json", '[{"text": "x"}, 12]', "record 2: got 12, expected a JSON object"),
        ("a.jsonl", '{"a":' * 10**5, "line 1: maximum recursion"),
        ("a.jsonl", '{"name": "doc-0", "blurb": null}\n{"name": "doc-1", "blurb": "x"}', "line 2: .*--text-field"),
        ("a.jsonl", '{"prompt": "x", "answer": "y", "response": "z"}', "line 1: .*more than one pair"),
        ("a.jsonl", GOOD + '{"text": "x", "response": "y"}', "line 3: this record has pairs"),
        ("a.jsonl", '{"text": ["x"]}', "line 1: 'text' is .*expected a string"),
        ("a.jsonl", '{"text": "x", "Text": "y"}', "line 1: the key 'text' appears twice"),
        ("a.jsonl", '{"text": "\\ud83d"}', "line 1: 'text' has half a surrogate pair"),
        ("a.jsonl", '{"messages": [{"role": "Anna", "content": "x"}]}', 'line 1: a message has the role "Anna"'),
        ("a.jsonl", '{"messages": [{"role": "user", "content": [{"image": 1}]}]}', "expected text alone"),
        ("a.jsonl", json.dumps(chat("unanswered")), "none of its 1 records has an answer"),
        ("a.jsonl", '{"input_ids": [1, 2], "labels": [2, -100]}', "unshifted"),
        ("a.jsonl", '{"input_ids": [1, 2.5]}', "whole numbers"),
        ("a.csv", "prompt,completion\na,b\nc,d,e\n", "Expected 2 fields in line 3"),
        ("a.csv", 'prompt,completion\na,"b\nc,d\n', "unexpected end of data"),
        ("a.csv", "Report,\nquestion,answer\na,b\n", r"row 2: the keys \['report', 'column 2'\] are of no known"),
        ("a.jsonl", '{"instruction": " ", "output": "x"}', "none of its 1 records"),
        ("a.csv", "en,de\na,b\n", r"row 2: the keys \['en', 'de'\] .*--prompt-field"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_broken_and_ambiguous_files(name, content, message):
    with pytest.raises(UsageError, match=f"{name}.*{message}"):
        read(_write(name, content))


def _records(name):
    return records.read_records(Path(name), "auto", False, Path.cwd())


ITEMS = [{"text": '"}, {"text": "]\\' * n, "more": [n, -1.5e-7, None, {"\u00e9": True}]} for n in range(9)] + [
    "x",
    12,
]


@pytest.mark.parametrize("indent", [None, 2])
def test_an_array_gives_its_items_wherever_the_chunks_end(indent, monkeypatch):
    _write("a.json", "\ufeff\n " + json.dumps(ITEMS, indent=indent) + "\n")
    for size in range(1, 90):
        monkeypatch.setattr(records, "_CHUNK_CHARACTERS", size)
        assert [item for _, item in _records("a.json")] == ITEMS, size


@pytest.mark.parametrize("fault", ["", ",", ",]", ",,1]", " 1]", "] 1", ', {"a": tru}, 1]', ', "cut'])
def test_a_broken_array_names_its_line_wherever_the_chunks_end(fault, monkeypatch):
    text = json.dumps(ITEMS, indent=2).removesuffix("\n]") + fault
    with pytest.raises(json.JSONDecodeError) as expected:
        json.loads(text)
    _write("a.json", text)
    for size in range(1, 90):
        monkeypatch.setattr(records, "_CHUNK_CHARACTERS", size)
        with pytest.raises(
            UsageError, match=rf"line {expected.value.lineno}: not valid JSON \({expected.value.msg}"
        ):
            list(_records("a.json"))


@pytest.mark.parametrize(("name", "start"), [("a.json", '["x", '), ("a.txt", "")])
def test_a_file_of_one_line_is_not_read_whole(name, start):
    found = _records(_write(name, start + '"some words", ' * 200_000 + "\0"))
    assert next(found)[0].startswith(name)
    with pytest.raises(UsageError, match="line 1 has a NUL byte"):
        list(found)


def test_a_long_line_of_text_is_kept_whole(monkeypatch):
    monkeypatch.setattr(records, "_CHUNK_CHARACTERS", 2)
    assert documents(_write("a.txt", "ab\ufeff\x1acd\n")) == ["a[[b\ufeff\x1acd\n<|endoftext|>]]"]


def test_a_file_is_tokenized_once_until_it_changes(monkeypatch):
    write_records("a.jsonl", ["ab"])
    first = documents("a.jsonl")
    with monkeypatch.context() as patch:
        patch.delattr(records, "read_records")
        assert documents("a.jsonl") == first
    (tokens,) = Path(".cache").rglob("tokens.bin")
    tokens.write_bytes(b"")
    assert documents("a.jsonl") == first
    write_records("a.jsonl", ["cd"])
    assert documents("a.jsonl") == ["c[[d<|endoftext|>]]"]
    assert len(list(Path(".cache").rglob("tokens.bin"))) == 1
