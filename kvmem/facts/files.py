"""Read the rows of CSV, TSV, Markdown, xlsx, JSON and JSON Lines files, as people and the benchmarks save them."""

import csv
import datetime
import io
import json
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator
from itertools import chain, pairwise, takewhile
from os import PathLike
from pathlib import Path
from typing import Any

import openpyxl

from kvmem.facts.fact import Fact, refuse
from kvmem.facts.records import Formatted, facts_from, missing_columns, named

MAX_BYTES = 100 * 2**20
HEADER_WITHIN = 20  # rows; a title or notes may come first
SEPARATORS = ",\t;|"
Rows = Iterator[tuple[str, dict[str, Any]]]


def _below_header(header: list[Any], rows: Iterable[tuple[int, list[Any]]], surplus_hint: str) -> Rows:
    for number, row in rows:
        filled = [column for column, cell in enumerate(row) if str(cell).strip()]
        if not missing_columns(row):  # another table begins, perhaps with its columns in another order
            header = row
        elif filled:
            if surplus_hint and not any(name.strip() for name in header[filled[-1] :]):
                raise ValueError(f"row {number} has more cells than the header; {surplus_hint}")
            yield f"row {number}", named(zip(header, row + [""] * len(header), strict=False), "the header")


def _no_header(first_row: str) -> ValueError:
    missing = missing_columns(re.split(f"[{SEPARATORS}]", first_row.replace('"', ""))) or ["prompt"]
    return ValueError(f"no header row has the column {' or '.join(map(repr, missing))}; row 1 is {first_row[:80]!r}")


def _separated(lines: list[str], first: int, separator: str) -> Iterator[tuple[int, list[str]]]:
    number = first - 1
    try:
        for number, row in enumerate(csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True), first):
            # A lone quotation mark opens a cell that runs on, over the end of its row, to the next lone one.
            if any(re.fullmatch(rf"(?s)[ {separator}]*[\r\n].*{re.escape(separator)} *", cell) for cell in row):
                raise ValueError(f"row {number} has a ditto mark, which swallows the next row; write the text out")
            yield number, row
    except csv.Error as error:
        raise ValueError(f"row {number + 1} cannot be read ({error}); check its quotation marks") from None


def _markdown_cells(line: str) -> list[str]:
    inner = re.sub(r"^\||(?<!\\)\|$", "", line.strip())
    return [cell.replace(r"\|", "|") for cell in re.split(r"(?<!\\)\|", inner)]


def _markdown_tables(lines: list[str]) -> list[Rows]:
    """Those that have our columns. A table is a header, a rule, and the lines with a bar that follow."""
    tables = []
    for at, (first, rule) in enumerate(pairwise(lines)):
        header = _markdown_cells(first)
        if re.fullmatch(r"[\s|:+]*-[-\s|:+]*", rule) and not missing_columns(header):
            body = takewhile(lambda line: "|" in line, lines[at + 2 :])
            rows = enumerate(map(_markdown_cells, body), at + 3)
            tables.append(_below_header(header, rows, r"write a bar inside a cell as \|"))
    return tables


def _table(text: str) -> Rows:
    lines = io.StringIO(text, newline="").readlines()
    if "|" in text and (tables := _markdown_tables(lines)):
        return chain(*tables)
    # The separator is the one under which a header appears, which no guess from the data can get wrong.
    headers = (
        (at, separator, header)
        for at, line in enumerate(lines[:HEADER_WITHIN])
        for separator in SEPARATORS
        for header in csv.reader([line], delimiter=separator, skipinitialspace=True)
        if not missing_columns(header)
    )
    if (found := next(headers, None)) is None:
        raise _no_header(next((line.strip() for line in lines if line.strip()), ""))
    at, separator, header = found
    hint = f"quote any text that holds {separator!r}"
    return _below_header(header, _separated(lines[at + 1 :], at + 2, separator), hint)


def _shown(cell: Any) -> Any:
    """A cell's text. How a spreadsheet shows a date or a price depends on who opens it, so those are not guessed."""
    value, form = cell.value, cell.number_format
    if value is None or cell.data_type == "e":
        return ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float) and form in ("General", "@"):
        return f"{value:.15g}"
    if isinstance(value, int) and re.fullmatch("0+", form):
        return str(value).zfill(len(form))
    if isinstance(value, datetime.datetime) and form.lower().replace("\\", "") == "yyyy-mm-dd":
        return value.date().isoformat()
    return value if isinstance(value, str) else Formatted(str(value), form)


def _workbook(content: bytes) -> Rows:
    """Every sheet that has a header."""
    if sum(part.file_size for part in zipfile.ZipFile(io.BytesIO(content)).infolist()) > 5 * MAX_BYTES:
        raise ValueError(f"it unpacks to more than the limit of {5 * MAX_BYTES // 2**20} MB")
    book, found, first_row = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True), False, ""
    for sheet in book.worksheets:
        sheet.reset_dimensions()  # some programs state them wrongly
        rows = [list(map(_shown, row)) for row in sheet.iter_rows()]
        first_row = first_row or next((",".join(map(str, row)) for row in rows if any(row)), "")
        at = next((at for at, row in enumerate(rows[:HEADER_WITHIN]) if not missing_columns(row)), None)
        if at is not None and sheet.sheet_state == "visible":
            found = True
            for place, record in _below_header(rows[at], enumerate(rows[at + 1 :], at + 2), ""):
                yield f"sheet {sheet.title!r}, {place}", record
    if not found:
        raise _no_header(first_row)


def _json(text: str) -> Rows:
    """One array, or one value after another. Numbers stay as they were written, and NaN is an empty cell."""
    decoder, at, records = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None), 0, []
    while start := re.compile(r"\S").search(text, at):
        value, at = decoder.raw_decode(text, start.start())
        if isinstance(value, dict) and missing_columns(value) and "requested_rewrite" not in value:
            lists = [part for part in value.values() if isinstance(part, list) and part and isinstance(part[0], dict)]
            lists = [part for part in lists if not missing_columns(part[0])] or lists
            value = lists[0] if len(lists) == 1 else value  # such as {"facts": [...]}
        records += value if isinstance(value, list) else [value]
    for number, record in enumerate(records, 1):
        if not isinstance(record, dict):
            raise ValueError(f"row {number} is not an object with a prompt and an answer")
        yield f"row {number}", record


def _rows(path: Path) -> Rows:
    content, suffix = path.read_bytes(), path.suffix.lower()
    if suffix in (".xlsx", ".xlsm"):
        return _workbook(content)
    if suffix in (".xls", ".ods", ".numbers"):
        raise ValueError("that format is not read; save it as xlsx or CSV")
    text = content.decode(json.detect_encoding(content))
    return _json(text) if suffix in (".json", ".jsonl", ".ndjson") else _table(text)


def read_facts(path: str | PathLike, skip_bad: bool = False) -> list[Fact]:
    """Facts from a file with `prompt` and `answer` columns. Every cell stays text.

    Empty and conflicting rows are all named: in an error, or with `skip_bad` in a warning.
    """
    path = Path(path).expanduser()
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"{path.name} is larger than the limit of {MAX_BYTES // 2**20} MB")
    try:
        facts, problems = facts_from(_rows(path))
        if not facts:
            raise ValueError("\n".join(["; ".join(["it holds no facts", *problems[:1]]), *problems[1:]]))
        if not skip_bad:
            refuse(problems)
    except UnicodeDecodeError:
        raise ValueError(f'{path.name} is not UTF-8 text; save it as "CSV UTF-8"') from None
    except json.JSONDecodeError as error:
        raise ValueError(f"{path.name} is not valid JSON: {error}") from None
    except zipfile.BadZipFile, KeyError:
        raise ValueError(f"{path.name} is not an xlsx workbook, or is damaged or has a password") from None
    except ValueError as error:
        raise ValueError(f"{path.name}: {error}") from None
    if problems:
        warnings.warn("\n".join([f"{path.name}: these were skipped:", *problems]), stacklevel=2)
    return list(facts.values())
