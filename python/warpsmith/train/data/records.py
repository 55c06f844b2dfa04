"""Reads the records of a file. `datasets` unpacks it and reads tables, but would hold a line or an array whole."""

import csv
import json
import re
import tempfile
from collections.abc import Generator, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import datasets
from datasets.utils.extract import ExtractManager

from warpsmith.train.data.examples import Cells, cut_text, unique_keys
from warpsmith.train.data.sources import folder_files, named_format
from warpsmith.usage import UsageError

#: Where it is, for messages, and a JSON value, a table's row or a piece of a text file.
Record = tuple[str, Any]

_ROWS_AT_ONCE = 256
_CHUNK_CHARACTERS = 1 << 20
_STARTS_RECORD = re.compile(r'\s*(\[\s*)?\{\s*"')
_NEXT_ITEM = re.compile(r"[ \t\n]*,[ \t\n]*(?=[^\s\]])")
_NO_SEPARATOR = "\x1f"
#: A first line that exports write for Excel.
_SEPARATOR_HINT = re.compile(r"sep=(.)")


def _rows(builder: str, path: Path, **options: Any) -> Iterator[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as scratch:
        link = Path(scratch, "data")  # `datasets` would take a name such as a[1].csv for a pattern.
        link.symlink_to(path)
        datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # It would report even a local file's reader online.
        reader = datasets.load_dataset_builder(builder, data_files=str(link), cache_dir=scratch, **options)
        for table in reader.as_streaming_dataset("train").with_format("arrow").iter(_ROWS_AT_ONCE):
            yield from table.to_pylist()


def _encoding(path: Path) -> str:
    with path.open("rb") as file:
        return json.detect_encoding(file.read(4))


def _lines(path: Path, longest: int = -1) -> Iterator[str]:
    """One of more than `longest` characters comes in pieces."""
    with path.open(encoding=_encoding(path)) as file:
        number, starts = 1, True
        while piece := file.readline(longest):
            if "\0" in piece:
                raise ValueError(f"line {number} has a NUL byte, so this is binary data and no text")
            # Joining files leaves their byte order marks at the starts of lines, and DOS ends a file with Ctrl-Z.
            line = piece.removeprefix("\ufeff") if starts else piece
            yield line if len(piece) == longest else line.removesuffix("\x1a")
            starts = piece.endswith("\n")
            number += starts


_JSON = json.JSONDecoder(object_pairs_hook=unique_keys, strict=False)


def _parse(text: str, name: str, line: int) -> Any:
    try:
        return _JSON.decode(text.rstrip())
    except json.JSONDecodeError as error:
        near = text[max(error.pos - 15, 0) : error.pos + 15]
        cause = f"not valid JSON ({error.msg}, near {near!r}); expected an object on each line, or one array"
        raise UsageError(f"{name}, line {line + error.lineno - 1}: {cause}") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{name}, line {line}: {error}") from None


def _array_items(pieces: Iterable[str], name: str) -> Iterator[Any]:
    """Takes the whole items off the front of the text as it comes. What is left is an array too."""
    held, line, wanted = list[str](), 1, _CHUNK_CHARACTERS
    for piece in pieces:
        held.append(piece)
        if (wanted := wanted - len(piece)) > 0 or not piece.strip():
            continue
        text = "".join(held)
        start = len(text) - len(text.partition("[")[2].lstrip(" \t\n"))
        with suppress(ValueError, RecursionError):  # The item is cut short, or `_parse` will name its fault.
            while True:
                item, end = _JSON.raw_decode(text, start)
                if (comma := _NEXT_ITEM.match(text, end)) is None:
                    break
                yield item
                start = comma.end()
        held, line = ["[", text[start:]], line + text.count("\n", 0, start)
        wanted = _CHUNK_CHARACTERS + len(text) - start  # So that a long item is parsed only a few times.
    yield from _parse("".join(held), name, line)


def _json_records(path: Path, head: str, name: str) -> Iterator[Record]:
    """Each record is parsed alone. Arrow's reader wants one type for a key, and makes dates of some strings."""
    if head.lstrip().startswith("["):
        for number, record in enumerate(_array_items(_lines(path, _CHUNK_CHARACTERS), name), start=1):
            yield f"{name}, record {number}", record
    elif re.match(r"\s*\{\s*\n", head):
        yield f"{name}, record 1", _parse("".join(_lines(path)), name, 1)
    else:
        for number, line in enumerate(_lines(path), start=1):
            if line.strip():
                yield f"{name}, line {number}", _parse(line, name, number)


def _csv_records(path: Path, name: str) -> Iterator[Record]:
    """The header is read as a row, so that a longer row is an error, and every cell as a string."""
    filled = (line.removesuffix("\n") for line in _lines(path) if line != "\n")
    header = next(filled)
    separator = max(_NO_SEPARATOR + ",;\t|", key=header.count)
    if hint := _SEPARATOR_HINT.fullmatch(header):
        header, separator = next(filled, header), hint[1]
    columns = [str(index) for index, _ in enumerate(next(csv.reader([header], delimiter=separator)))]
    features = datasets.Features(dict.fromkeys(columns, datasets.Value("string")))
    options = {"header": None, "names": columns, "features": features, "na_filter": False, "engine": "python"}
    options |= {"skipinitialspace": f"{separator} " in header, "skiprows": int(bool(hint))}
    keys: list[str] = []
    rows = _rows("csv", path, sep=separator, encoding=_encoding(path), chunksize=_ROWS_AT_ONCE, **options)
    for number, row in enumerate(rows, start=2 if hint else 1):
        cells = [cell or "" for cell in row.values()]
        if not keys and any(cells):
            keys = [cell.strip() or f"column {index}" for index, cell in enumerate(cells, start=1)]
        elif [cell.strip().removeprefix("\ufeff") for cell in cells] != keys and any(cells):  # Files get joined.
            yield f"{name}, row {number}", Cells(unique_keys(list(zip(keys, cells, strict=True))))


def _without_nulls(value: Any) -> Any:
    """Arrow gives each object the keys of all the others."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    is_nested = isinstance(value, list) and value and isinstance(value[0], dict)
    return [_without_nulls(item) for item in value] if is_nested else value


def _file_records(path: Path, name: str, data_format: str, has_fields: bool) -> Iterator[Record]:
    kind = named_format(name) if data_format == "auto" else data_format
    if kind in ("parquet", "arrow"):
        for number, row in enumerate(_rows(kind, path), start=1):
            yield f"{name}, row {number}", {key: _without_nulls(value) for key, value in row.items()}
        return
    head = ""
    for line in _lines(path, _CHUNK_CHARACTERS):
        head += line
        if line.strip(" \t\n[{"):
            break
    if not head.strip():
        return
    if data_format == "auto" and kind in (None, "text") and (has_fields or _STARTS_RECORD.match(head)):
        if kind and not has_fields:
            raise ValueError(
                "this looks like JSON but is named as text; say which with --data-format text or jsonl"
            )
        kind = "jsonl"
    if kind == "jsonl":
        yield from _json_records(path, head, name)
    elif kind == "csv":
        yield from _csv_records(path, name)
    else:
        yield from ((name, piece) for piece in cut_text(_lines(path, _CHUNK_CHARACTERS)))


def read_records(path: Path, data_format: str, has_fields: bool, scratch: Path) -> Generator[Record, None, None]:
    """A compressed file or an archive is unpacked in `scratch`, until its records have been read."""
    name = str(path)
    try:
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            unpacked = path
            while unpacked.is_file() and (inner := Path(ExtractManager(folder).extract(str(unpacked)))) != unpacked:
                unpacked = inner
            members = {name: unpacked}
            if unpacked.is_dir():
                files = folder_files(unpacked, data_format != "auto")
                members = {str(path / file.relative_to(unpacked)): file for file in files}
                if not members:
                    raise ValueError(
                        "this archive has no data files; save a spreadsheet as CSV, a document as text"
                    )
            for name, file in members.items():
                yield from _file_records(file, name, data_format, has_fields)
    except UnicodeDecodeError as error:
        before = error.object[max(error.start - 30, 0) : error.start].decode(error.encoding, "ignore")
        cause = f"byte 0x{error.object[error.start]:02x}, after {before!r}, is not valid {error.encoding.upper()}"
        raise UsageError(f"{name}: {cause}; save the file as UTF-8") from None
    except (UsageError, MemoryError):
        raise
    except Exception as error:  # Each format and each compression has classes of its own.
        raise UsageError(f"{name}: {str(error).strip()}") from None
