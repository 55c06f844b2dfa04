import codecs
import gzip

import pytest

from warpsmith.train.batches import tokenize
from warpsmith.train.documents import read_documents
from warpsmith.train.models import load_tokenizer
from warpsmith.usage import UsageError

RECORDS = '{"text": "one\\ntwo", "id": "a"}\n{"id": "b", "text": "caf\u00e9 \u2028 \u0085 three"}\n'
DOCUMENTS = ["one\ntwo", "caf\u00e9 \u2028 \u0085 three"]

SAVED_AS = {
    "utf-8": lambda text: text.encode(),
    "bom": lambda text: codecs.BOM_UTF8 + text.encode(),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "joined-boms": lambda text: ("\ufeff" + text.replace("\n", "\n\ufeff", 1)).encode(),
    "ctrl-z": lambda text: (text + "\x1a").encode(),
}


@pytest.fixture
def read(tmp_path):
    def read(name, content, **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_documents(tmp_path / name, **options)

    return read


@pytest.mark.parametrize("save", SAVED_AS.values(), ids=SAVED_AS)
def test_files_as_people_save_them(read, save):
    assert read("data.jsonl", save(RECORDS)) == DOCUMENTS
    assert read("data.txt", save("caf\u00e9\n\nau lait\n")) == ["caf\u00e9\n\nau lait\n"]


@pytest.mark.parametrize("name", ["data.jsonl", "DATA.NDJSON", "data.json", "data", "data.dat"])
def test_blank_lines_and_no_final_newline(read, name):
    assert read(name, "\n \n" + RECORDS.replace("\n", "\n\t\n").rstrip()) == DOCUMENTS


def test_which_field_is_the_text(read):
    assert read("a.jsonl", '{"id": 1, "content": "x"}\n{"id": 2, "content": "y"}') == ["x", "y"]
    assert read("a.jsonl", RECORDS, text_field="id") == ["a", "b"]
    assert read("a.jsonl", '"x"\n""\n"y"') == ["x", "y"]


def test_the_format_can_be_stated(read):
    assert read("a.txt", RECORDS, data_format="jsonl") == DOCUMENTS
    assert read("a.txt", RECORDS, data_format="text") == [RECORDS]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "\n" + RECORDS, "line 2: this looks like JSON Lines but is named as text"),
        ("a.txt", b"fine\r\ncaf\xe9\r\n", "line 2: byte 0xe9 is not valid UTF-8"),
        ("a.txt", "text".encode("utf-16-le"), "line 1: a NUL byte"),
        ("a.jsonl", gzip.compress(RECORDS.encode(), mtime=0), "compressed"),
        ("a.jsonl", RECORDS + '\n{"text": "cut', r"line 4: not valid JSON \(Unterminated string"),
        ("a.json", '[\n{"text": "x"}\n]', "line 1: this is a JSON array; .* one whole object on each line"),
        ("a.jsonl", RECORDS + "# notes", "line 3: this is a comment"),
        ("a.jsonl", "12", "line 1: got 12, expected one JSON object or string"),
        ("a.jsonl", '{"a":' * 10**5, "line 1: the JSON is nested too deep"),
        ("a.jsonl", '{"prompt": "x", "answer": "y"}', r"line 1: .*\['prompt', 'answer'\].*--text-field"),
        ("a.jsonl", '{"id": "7", "messages": []}', "line 1: there is no 'text'"),
        ("a.jsonl", RECORDS + '{"body": "x"}', r"line 3: there is no 'text' among the keys \['body'\]"),
        ("a.jsonl", RECORDS + '{"text": null}', "line 3: 'text' is null, expected a string"),
        ("a.jsonl", '{"text": "x", "text": "y"}', "line 1: the key 'text' appears twice"),
        ("a.jsonl", '{"text": "\\ud83d"}', "line 1: the text has half a surrogate pair"),
        ("a.txt", "\ufeff \r\n", "has no text"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_broken_and_ambiguous_files(read, name, content, message):
    with pytest.raises(UsageError, match=message):
        read(name, content)


def test_long_documents_lose_nothing_to_being_cut():
    documents = ["caf\u00e9 au lait\n" * 30000, "x" * 300000]
    expected = [token for document in documents for token in (*document.encode(), 256)]
    assert tokenize(documents, load_tokenizer("bytes")).tolist() == expected
