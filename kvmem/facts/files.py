"""Read facts from CSV, TSV, JSON and JSON Lines files, as people and the editing benchmarks save them."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator
from os import PathLike
from pathlib import Path
from typing import Any

from kvmem.facts.fact import Fact, checked_facts

MAX_BYTES = 100 * 2**20
HEADER_WITHIN = 20  # rows; a title or notes may come first
COLUMNS = {  # the first name present is used; in ZsRE files the new answer is `alt`
    "prompt": ("prompt", "question", "src"),
    "answer": ("target_new", "alt", "answer"),
    "paraphrase": ("paraphrase", "rephrase_prompt", "rephrase"),
    "unrelated": ("unrelated", "locality_prompt", "loc"),
    "same_subject": ("same_subject",),
}
Records = Iterator[tuple[str, dict[str, Any]]]


def _name(header: str) -> str:
    return re.sub(r"[\s-]+", "_", header.strip().casefold())


def _missing(names: Iterable[str]) -> list[str]:
    present = set(names)
    return [column for column in ("prompt", "answer") if present.isdisjoint(COLUMNS[column])]


def _named(pairs: list[tuple[str, Any]], place: str) -> dict[str, Any]:
    names = [_name(name) for name, _ in pairs]
    if twice := [name for known in COLUMNS.values() for name in known if names.count(name) > 1]:
        raise ValueError(f"{place} has more than one column named {twice[0]!r}")
    return dict(zip(names, (value for _, value in pairs), strict=True))


def _table(text: str) -> Records:
    # The separator is the one under which a header appears, which no guess from the data can get wrong.
    lines = io.StringIO(text, newline="").readlines()
    headers = (
        (at, separator, header)
        for at, line in enumerate(lines[:HEADER_WITHIN])
        for separator in ",\t;|"
        for header in csv.reader([line], delimiter=separator, skipinitialspace=True)
        if not _missing(map(_name, header))
    )
    if (found := next(headers, None)) is None:
        first = next((line.strip() for line in lines if line.strip()), "")
        missing = _missing(map(_name, re.split(r"[,\t;|]", first.replace('"', "")))) or ["prompt"]
        raise ValueError(f"no header row has the column {' or '.join(map(repr, missing))}; row 1 is {first[:80]!r}")
    at, separator, header = found
    rows, number = csv.reader(lines[at + 1 :], delimiter=separator, skipinitialspace=True, strict=True), at + 1
    width = max(column for column, name in enumerate(header, 1) if name.strip())
    try:
        for number, row in enumerate(rows, at + 2):
            if any(cell.strip() for cell in row[width:]):
                raise ValueError(
                    f"row {number} has more cells than the header; quote any text that holds {separator!r}"
                )
            if any(cell.strip() for cell in row) and list(map(_name, row)) != list(map(_name, header)):
                yield f"row {number}", _named(list(zip(header, row + [""] * len(header), strict=False)), "the header")
    except csv.Error as error:
        raise ValueError(f"row {number + 1} cannot be read ({error}); check its quotation marks") from None


def _json(text: str) -> Records:
    """One array, or one value after another. Numbers stay as they were written."""
    decoder, at, records = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str), 0, []
    while start := re.compile(r"\S").search(text, at):
        value, at = decoder.raw_decode(text, start.start())
        if isinstance(value, dict) and _missing(map(_name, value)):  # such as {"facts": [...]}
            lists = [part for part in value.values() if isinstance(part, list) and part and isinstance(part[0], dict)]
            value = lists[0] if len(lists) == 1 else value
        records += value if isinstance(value, list) else [value]
    for number, record in enumerate(records, 1):
        if not isinstance(record, dict):
            raise ValueError(f"row {number} is not an object with a prompt and an answer")
        yield f"row {number}", _named(list(record.items()), f"row {number}")


def _fact(place: str, record: dict[str, Any]) -> Fact:
    if missing := _missing(record):
        raise ValueError(f"{place} has no column {' or '.join(map(repr, missing))}; it has {list(record)}")
    cells = {column: next((record[name] for name in names if name in record), "") for column, names in COLUMNS.items()}
    if isinstance(locality := record.get("locality"), dict):  # KnowEdit
        cells["same_subject"] = next((item.get("prompt") for item in locality.get("Relation_Specificity", [])), "")
    for column, cell in cells.items():
        if not isinstance(cell, str | None):
            raise ValueError(f"{place}: {column} must be text, not {cell!r:.60}")
    texts = {column: (cell or "").replace("\xa0", " ").strip() for column, cell in cells.items()}
    return Fact(**texts | {"unrelated": texts["unrelated"].removeprefix("nq question: ")})


def read_facts(path: str | PathLike) -> list[Fact]:
    """Facts from a UTF-8 or UTF-16 file with `prompt` (or `question`) and `answer` columns. Every cell stays text."""
    path = Path(path)
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"{path.name} is larger than the limit of {MAX_BYTES // 2**20} MB")
    content = path.read_bytes()
    try:
        text = content.decode(json.detect_encoding(content))
        is_json = path.suffix.lower() in (".json", ".jsonl", ".ndjson")
        places = dict(_json(text) if is_json else _table(text))
        if not places:
            raise ValueError("it holds no facts")
        return checked_facts([_fact(place, record) for place, record in places.items()], places)
    except UnicodeDecodeError:
        raise ValueError(f'{path.name} is not UTF-8 text; save it as "CSV UTF-8"') from None
    except json.JSONDecodeError as error:
        raise ValueError(f"{path.name} is not valid JSON: {error}") from None
    except ValueError as error:
        raise ValueError(f"{path.name}: {error}") from None
