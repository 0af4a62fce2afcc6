"""Reads the records or the text of a data file, in whichever form it was saved."""

import bz2
import codecs
import csv
import gzip
import io
import json
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from . import InputError

# A record has at least one of these.
FIELDS = ("messages", "conversations", "conversation", "instruction", "prompt", "text")
# A tokenizer takes about 100 bytes of memory a character, so long texts go in parts.
PART_CHARACTERS = 1 << 16

DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9]1AY": bz2.open,
    rb"\xfd7zXZ": lzma.open,
}
UNREADABLE = {
    b"\x28\xb5\x2f\xfd": "compressed with zstd; unpack it with unzstd",
    b"PK\x03\x04": "a zip archive or a spreadsheet; unpack it, or export it as CSV",
    b"\x93NUMPY": "a NumPy array; give it to parorch as --tokens",
    b"ARROW1": "an Arrow file; export it with the dataset's to_parquet",
    b"\xff\xff\xff\xff": "an Arrow file; export it with the dataset's to_parquet",
    b"%PDF-": "a PDF; extract its text",
    b"version https://git-lfs": "a Git LFS pointer; run `git lfs pull` there",
}


class Record(NamedTuple):
    fields: Any
    where: str


class Text(NamedTuple):
    """A document, or a stretch of a long one."""

    text: str
    first: bool = True
    last: bool = True


def read_json(text: str | bytes, where: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{where} is not valid JSON: {error}") from None


def text_parts(lines: Iterable[str]) -> Iterator[Text]:
    """Cuts between a word and its line's end, which no token of GPT-2 or Llama spans."""
    held: list[str] = []
    size, first = 0, True
    for line in lines:
        if size > PART_CHARACTERS and held[-1][-2:-1].isalnum():
            yield Text("".join(held)[:-1], first, False)
            held, size, first = ["\n"], 0, False
        held.append(line)
        size += len(line)
    if held:
        yield Text("".join(held), first, True)


def parquet_records(file: Any, path: Path) -> Iterator[Record]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise InputError(f"{path} is parquet, which needs pyarrow: pip install pyarrow") from None
    try:
        batches = pyarrow.parquet.ParquetFile(file).iter_batches(1024)
        for number, row in enumerate(chain.from_iterable(b.to_pylist() for b in batches), 1):
            yield Record(row, f"{path}, row {number},")
    except pyarrow.ArrowException as error:
        raise InputError(f"{path} is not a complete parquet file: {error}") from None


def json_line_records(lines: Iterable[str], path: Path) -> Iterator[Record]:
    for number, line in enumerate(lines, 1):
        # Files that were joined have a byte-order mark each.
        if text := line.lstrip("\ufeff").strip():
            where = f"{path}, line {number},"
            yield Record(read_json(text, where), where)


def json_records(text: str, path: Path) -> Iterator[Record]:
    """Of lists of records, or of single ones, one after another."""
    decoder, start = json.JSONDecoder(), re.compile(r"[^\s\ufeff]")
    number = end = 0
    while found := start.search(text, end):
        try:
            value, end = decoder.raw_decode(text, found.start())
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path} is not valid JSON: {error}") from None
        for record in value if isinstance(value, list) else [value]:
            number += 1
            yield Record(record, f"{path}, record {number},")


def table_records(heading: str, lines: Iterable[str], path: Path) -> Iterator[Record]:
    csv.field_size_limit(sys.maxsize)
    separator = max(",;\t", key=heading.count)
    rows = csv.reader(lines, delimiter=separator, strict=True)
    names: list[str] = []
    try:
        for row in rows:
            where = f"{path}, line {rows.line_num},"
            if not any(cell.strip() for cell in row):
                continue
            if not names:
                names = [name.strip().lower() for name in row]
            elif len(row) == len(names):
                yield Record(dict(zip(names, row, strict=True)), where)
            else:
                raise InputError(
                    f"{where} has {len(row)} cells under {len(names)} headings; the headings come "
                    f"first, and a cell with {separator!r} in it needs quotes"
                )
    except csv.Error as error:
        raise InputError(f"{path}, line {rows.line_num}, is not valid CSV: {error}") from None


def is_json_object(line: str) -> bool:
    try:
        return isinstance(json.loads(line), dict)
    except (ValueError, RecursionError):
        return False


def checked_lines(file: Iterable[str], path: Path) -> Iterator[str]:
    for number, line in enumerate(file, 1):
        if "\0" in line:
            raise InputError(
                f"{path} has a NUL character in line {number}, so it is not text, or UTF-16 "
                "without a byte-order mark; save it as UTF-8"
            )
        yield line


def text_contents(file: Iterable[str], path: Path) -> Iterator[Record | Text]:
    rest = checked_lines(file, path)
    head: list[str] = []
    filled: list[str] = []
    for line in rest:
        head.append(line)
        filled += [line] if line.strip() else []
        if len(filled) == 3:
            break
    lines = chain(head, rest)
    suffix = Path(re.sub(r"\.(gz|bz2|xz)$", "", path.name.lower())).suffix
    start = "".join(filled)
    is_json = suffix in (".json", ".jsonl", ".ndjson") or (
        re.match(r'\s*\[?\s*\{\s*"', start) and any(f'"{name}"' in start for name in FIELDS)
    )
    if is_json and filled and is_json_object(filled[0]):
        return json_line_records(lines, path)
    if is_json:
        return json_records("".join(lines), path)
    if suffix in (".csv", ".tsv") and filled:
        return table_records(filled[0], lines, path)
    return text_parts(lines)


def contents(file: Any, path: Path) -> Iterator[Record | Text]:
    for magic, decompress in DECOMPRESSORS.items():
        if re.match(magic, file.peek(8)):
            file = io.BufferedReader(decompress(file))
    head = file.peek(512)
    for magic, what in UNREADABLE.items():
        if head.startswith(magic):
            raise InputError(f"{path} is {what}")
    if head.startswith(b"PAR1"):
        return parquet_records(file, path)
    is_utf16 = head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return text_contents(io.TextIOWrapper(file, "utf-16" if is_utf16 else "utf-8-sig"), path)


def read_file(path: Path) -> Iterator[Record | Text]:
    with path.open("rb") as file:
        try:
            yield from contents(file, path)
        except UnicodeError:
            raise InputError(f"{path} is not UTF-8 text; convert it with iconv") from None
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            raise InputError(f"{path} is cut short or damaged: {error}") from None
