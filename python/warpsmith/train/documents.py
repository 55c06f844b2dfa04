"""Reads text and JSON Lines files into documents."""

import codecs
import json
import re
from pathlib import Path
from typing import Any

from warpsmith.usage import UsageError

FORMATS = ("auto", "text", "jsonl")

# UTF-32's marks first: the little-endian one starts with UTF-16's.
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
    (codecs.BOM_UTF8, "utf-8"),
)
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TEXT_SUFFIXES = (".txt", ".md", ".rst")
_STARTS_RECORD = re.compile(r'\s*\{\s*"')
_NOT_RECORDS = (("[", "a JSON array"), ("```", "a Markdown fence"), ("#", "a comment"), ("//", "a comment"))
_ONE_A_LINE = "JSON Lines has one whole object on each line"


class DataError(UsageError):
    def __init__(self, path: Path, line: int, cause: str) -> None:
        super().__init__(f"{path}, line {line}: {cause}")


def builtin_documents() -> list[str]:
    """The language reference that comes with Python, as `help()` shows it."""
    from pydoc_data.topics import topics

    return [topics[name] for name in sorted(topics)]


def _unix_lines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _decode(path: Path) -> str:
    raw = path.read_bytes()
    if raw.startswith((b"\x1f\x8b", b"PK\x03\x04", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ")):
        raise DataError(path, 1, "this is a compressed file; unpack it first")
    mark, encoding = next((pair for pair in _BYTE_ORDER_MARKS if raw.startswith(pair[0])), (b"", "utf-8"))
    raw = raw.removeprefix(mark)
    try:
        text = _unix_lines(raw.decode(encoding))
    except UnicodeDecodeError as error:
        line = _unix_lines(raw[: error.start].decode(encoding)).count("\n") + 1
        cause = f"byte 0x{raw[error.start]:02x} is not valid {encoding.upper()}; save the file as UTF-8"
        raise DataError(path, line, cause) from None
    if (null := text.find("\0")) >= 0:
        cause = "a NUL byte, so this is binary data or UTF-16 with no byte order mark; save the file as UTF-8"
        raise DataError(path, text.count("\n", 0, null) + 1, cause)
    # Joining files leaves their marks at the starts of lines, and DOS ends a file with Ctrl-Z.
    return text.replace("\n\ufeff", "\n").removesuffix("\x1a")


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"the key {next(key for key in keys if keys.count(key) > 1)!r} appears twice")
    return record


def _parse(line: str) -> Any:
    for start, cause in _NOT_RECORDS:
        if line.lstrip().startswith(start):
            raise ValueError(f"this is {cause}; {_ONE_A_LINE}")
    try:
        return json.loads(line, object_pairs_hook=_unique_keys, strict=False)
    except json.JSONDecodeError as error:
        raise ValueError(f"not valid JSON ({error.msg}, column {error.colno}); {_ONE_A_LINE}") from None
    except RecursionError:
        raise ValueError("the JSON is nested too deep") from None


def _choose_field(record: dict[str, Any]) -> str:
    if "text" in record:
        return "text"
    strings = [key for key, value in record.items() if isinstance(value, str)]
    # Beside a list or an object, such as a chat's messages, a lone string is more likely a name than the text.
    if len(strings) == 1 and not any(isinstance(value, list | dict) for value in record.values()):
        return strings[0]
    raise ValueError(f"there is no 'text' among the keys {list(record)}; name a string field with --text-field")


def _text_of(record: Any, field: str | None) -> str:
    if isinstance(record, dict):
        if field not in record:
            raise ValueError(f"there is no {field!r} among the keys {list(record)}")
        if not isinstance(record[field], str):
            raise ValueError(f"{field!r} is {json.dumps(record[field])[:40]}, expected a string")
        record = record[field]
    if not isinstance(record, str):
        raise ValueError(f"got {json.dumps(record)[:40]}, expected one JSON object or string on each line")
    if surrogate := re.search("[\ud800-\udfff]", record):
        raise ValueError(f"the text has half a surrogate pair, \\u{ord(surrogate[0]):x}")
    return _unix_lines(record)


def _json_lines(path: Path, text: str, field: str | None) -> list[str]:
    documents = []
    # Not splitlines(), which also splits at characters that a JSON string may hold.
    for number, line in enumerate(text.split("\n"), start=1):
        if not line.strip():
            continue
        try:
            record = _parse(line)
            if field is None and isinstance(record, dict):
                field = _choose_field(record)
            documents.append(_text_of(record, field))
        except ValueError as error:
            raise DataError(path, number, str(error)) from None
    return documents


def _detect_format(path: Path, text: str) -> str:
    suffix = path.suffix.lower()
    if suffix in _JSON_SUFFIXES:
        return "jsonl"
    start = _STARTS_RECORD.match(text)
    if start and suffix in _TEXT_SUFFIXES:
        cause = "this looks like JSON Lines but is named as text; say which with --data-format text or jsonl"
        raise DataError(path, text.count("\n", 0, text.index("{")) + 1, cause)
    return "jsonl" if start else "text"


def read_documents(path: Path, data_format: str = "auto", text_field: str | None = None) -> list[str]:
    """A text file is one document, and JSON Lines has one on each line. Blank documents are dropped."""
    if not path.exists() or path.is_dir():
        raise UsageError(f"--data {path} {'is a folder' if path.is_dir() else 'does not exist'}, expected a file")
    text = _decode(path)
    if data_format == "auto":
        data_format = "jsonl" if text_field else _detect_format(path, text)
    documents = _json_lines(path, text, text_field) if data_format == "jsonl" else [text]
    documents = [document for document in documents if document.strip()]
    if not documents:
        raise UsageError(f"--data {path} has no text")
    return documents
