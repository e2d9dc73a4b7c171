"""Turn rows into facts, whether they come from a file, a DataFrame or a list, in any layout that we know."""

import numbers
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from kvmem.facts.fact import MAX_FACTS, Fact, Trial, without_conflicts

PROMPTS = ("prompt", "question", "src")  # the first name present is used
ANSWERS = ("target_new", "answer", "target")
TRIALS = {
    "paraphrase": ("paraphrase", "rephrase_prompt", "rephrase", "paraphrase_prompts", "should_fire"),
    "near_miss": ("near_miss", "should_not_fire"),
    "same_subject": ("same_subject",),
    "unrelated": ("unrelated", "locality_prompt", "loc", "neighborhood_prompts", "locality"),
}
_KNOWN = {*PROMPTS, *ANSWERS, "alt", *(name for names in TRIALS.values() for name in names)}


class _BadRow(Exception):
    """A fault of one row, without which the others can still be taught."""


@dataclass
class Formatted:
    """A spreadsheet's number or date, whose text is not known."""

    value: str
    cell_format: str


def column_name(header: Any) -> str:
    return re.sub(r"[\s-]+", "_", str(header).strip().strip("*`").casefold())


def _columns(names: Iterable[str]) -> dict[str, str | None]:
    present = set(names)
    # Only in MEND's layout, where the question is `src`, is `alt` the new answer.
    answers = ("target_new", "alt", *ANSWERS) if "src" in present else ANSWERS
    return {
        "prompt": next((name for name in PROMPTS if name in present), None),
        "answer": next((name for name in answers if name in present), None),
    }


def missing_columns(headers: Iterable[Any]) -> list[str]:
    return [role for role, name in _columns(map(column_name, headers)).items() if name is None]


def named(cells: Iterable[tuple[Any, Any]], place: str) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for header, cell in cells:
        if (name := column_name(header)) in record and name in _KNOWN:
            raise ValueError(f"{place} has more than one column named {name!r}")
        record[name] = cell
    return record


def _text(cell: Any, role: str) -> str:
    if isinstance(cell, Mapping) and "str" in cell:  # CounterFact's targets
        cell = cell["str"]
    if isinstance(cell, str):
        return cell.replace("\xa0", " ").strip()
    if isinstance(cell, Formatted):
        raise _BadRow(f": {role} is {cell.value} in the format {cell.cell_format!r}; enter it as text, or save as CSV")
    if pd.isna(cell) is True:
        return ""
    if isinstance(cell, numbers.Integral) and not isinstance(cell, bool):  # other numbers can be written many ways
        return str(cell)
    hint = "; read a DataFrame with dtype=str" if isinstance(cell, float) else ""
    raise _BadRow(f": {role} must be text, not {cell!r:.60}{hint}")


def _trials(cell: Any, measure: str, kind: str = "") -> Iterator[Trial]:
    """A scoring column holds a prompt, a list of them, or objects that hold them."""
    if isinstance(cell, str):
        if prompt := _text(cell, measure).removeprefix("nq question: "):  # left in, it would make ZsRE's trivial
            yield Trial(measure, kind, prompt)
    elif isinstance(cell, Mapping):
        if name := next((name for name in ("text", "prompt", "loc") if name in cell), None):
            yield from _trials(cell[name], measure, str(cell.get("kind", "")))
        else:  # KnowEdit, whose other groups ask for the taught relation itself
            yield from _trials(cell.get("Relation_Specificity"), "same_subject")
    elif isinstance(cell, Iterable):
        for item in cell:
            yield from _trials(item, measure)


def _from_record(record: dict[str, Any]) -> Fact:
    if missing := missing_columns(record):
        raise _BadRow(f" has no column {' or '.join(map(repr, missing))}; it has {list(record)}")
    prompt, answer = (_text(record[str(name)], role) for role, name in _columns(record).items())
    if "subject" in record and "{}" in prompt:
        if not (subject := _text(record["subject"], "subject")):
            raise _BadRow(" has an empty subject for its prompt's {}")
        prompt = prompt.replace("{}", subject)
    trials = [
        trial for measure, names in TRIALS.items() for name in names for trial in _trials(record.get(name), measure)
    ]
    firsts = {trial.measure: trial.prompt for trial in reversed(trials) if trial.measure != "near_miss"}
    return Fact(prompt, answer, **firsts, trials=tuple(trials))


def _fact(row: Any, place: str) -> Fact:
    if isinstance(row, Mapping):
        fact = _from_record(named(row.items(), place))
    else:
        pair = tuple(row) if isinstance(row, Fact | tuple | list) else ()
        pair = tuple("" if pd.isna(part) is True else part for part in pair)
        if len(pair) != 2 or not all(isinstance(part, str) for part in pair):
            raise TypeError(f"{place} must be a (prompt, answer) pair of strings or a dict, not {row!r:.80}")
        prompt, answer = (part.strip() for part in pair)
        fact = replace(row, prompt=prompt, answer=answer) if isinstance(row, Fact) else Fact(prompt, answer)
    for role, text in zip(("prompt", "answer"), fact, strict=True):
        if not text:
            raise _BadRow(f" has an empty {role}")
        if text in ('"', "〃", "''"):
            raise _BadRow(f" has a ditto mark for its {role}; write the text out")
    return fact


def _edits(row: Any) -> list[Any]:
    """CounterFact nests its edit, and MQuAKE a list of them."""
    if not isinstance(row, Mapping) or not (edits := row.get("requested_rewrite")):
        return [row]
    return edits if isinstance(edits, list) else [{**row, **edits}]


def facts_from(rows: Iterable[tuple[str, Any]]) -> tuple[dict[str, Fact], list[str]]:
    """From (place, row): the usable facts by their place, and a line for each row that is not."""
    placed, problems = [], []
    for place, row in rows:
        for number, edit in enumerate(edits := _edits(row), 1):
            own_place = place if len(edits) == 1 else f"{place}, edit {number}"
            try:
                placed.append((own_place, _fact(edit, own_place)))
            except _BadRow as fault:
                problems.append(f"{own_place}{fault}")
        if len(placed) + len(problems) > MAX_FACTS:
            raise ValueError(f"there are more facts than the limit of {MAX_FACTS:,}")
    facts, conflicts = without_conflicts(placed)
    return facts, problems + conflicts


def given_rows(given: Any) -> Iterator[tuple[str, Any]]:
    """(place, row) for whatever `teach` takes."""
    if isinstance(given, str | bytes) or not isinstance(given, Iterable):
        raise TypeError(f"facts must be pairs, dicts or a DataFrame, not {given!r:.60}; kvmem.read_facts reads a file")
    if isinstance(given, Mapping) and not missing_columns(given):  # names of columns, not two prompts
        is_one_row = any(isinstance(given[name], str) for name in given if column_name(name) in PROMPTS)
        given = [given] if is_one_row else pd.DataFrame(given)
    if isinstance(given, pd.DataFrame):
        if missing := missing_columns(given.columns):
            raise ValueError(f"there is no column {' or '.join(map(repr, missing))}; there are {list(given.columns)}")
        for label, *cells in given.dropna(how="all").itertuples(name=None):
            yield f"row {label}", named(zip(given.columns, cells, strict=True), "the DataFrame")
        return
    if isinstance(given, Mapping):
        given = [given] if "requested_rewrite" in given else given.items()
    for number, row in enumerate([given] if isinstance(given, Fact) else given, 1):
        yield f"fact {number}", row
