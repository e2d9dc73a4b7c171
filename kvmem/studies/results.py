"""Read runs back as a table."""

from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd

from kvmem.files import read_json
from kvmem.studies.run import FORMAT
from kvmem.studies.shelf import state_of

FIRST = ["study", "arm", "seed", "status", "error", "seconds", "quick", "verdict", "folder"]


def _row(folder: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    state, path = state_of(folder), folder / "result.json"
    row = {"study": folder.resolve().parents[1].name if state else None}
    row |= {"arm": state.get("arm"), "seed": state.get("seed")}
    row |= {"status": state.get("status", "finished"), "error": state.get("error", ""), "folder": str(folder)}
    if row["status"] != "finished" or not path.exists():
        return state["swept"] | row | {"status": "failed" if row["status"] == "failed" else "unfinished"}, {}
    result = read_json(path)
    if result.get("format") != FORMAT:
        raise ValueError(f"{path} has format {result.get('format')!r}, but this kvmem reads format {FORMAT}")
    params = {f"{name}_param" if name in FIRST else name: value for name, value in result["params"].items()}
    return params | row | {name: result[name] for name in FIRST if name in result}, result["metrics"]


def read_runs(folder: str | PathLike) -> tuple[pd.DataFrame, list[str]]:
    """The table, and which of its columns are metrics."""
    folder = Path(folder)
    marks = (path for depth in ("", "*/", "runs/*/", "*/runs/*/") for path in folder.glob(f"{depth}r*.json"))
    runs = sorted({path.parent for path in marks if path.name == "result.json" or state_of(path.parent)})
    if not runs:
        raise FileNotFoundError(f"there are no runs in {folder}")
    rows, metrics = zip(*map(_row, runs), strict=True)
    table, numbers = pd.DataFrame(list(rows)), pd.DataFrame(list(metrics), index=range(len(rows)), dtype=float)
    table = table.reindex(columns=[*FIRST, *(name for name in table if name not in FIRST)])
    numbers = numbers.rename(columns=lambda name: f"{name}_metric" if name in table else name)
    return table.join(numbers).sort_values(["study", "arm", "seed"], ignore_index=True), list(numbers)


def load_results(folder: str | PathLike) -> pd.DataFrame:
    """A row a run, from an output, study or run folder: its identity and status, then parameters, then metrics.

    A run that failed or has not finished has its row, without metrics. Superseded runs are left out.
    """
    return read_runs(folder)[0]
