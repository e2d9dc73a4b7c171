"""What a study's notebook calls: start a run, show text and tables, and finish with metrics."""

import inspect
import math
import os
import platform
import random
import sys
import textwrap
import time
from collections.abc import Mapping, Sequence
from html import escape
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

from kvmem.files import write_atomically, write_json
from kvmem.studies.freshness import Steps
from kvmem.studies.plan import is_quick
from kvmem.studies.study import check

FORMAT = 1
Size = TypeVar("Size")
OUTCOMES = {  # cells of a table that must not look alike
    "pass": '<td style="color: #1a7f37; white-space: nowrap">✓ pass</td>',
    "FAIL": '<td style="color: #fff; background: #c62828; font-weight: bold; white-space: nowrap">✗ FAIL</td>',
}


def cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def say(text: str, verdict: bool = False) -> None:
    """Show a sentence computed from the run. It is text, whatever it holds."""
    from IPython.display import display

    page = f"<p><b>Verdict.</b> {escape(text)}</p>" if verdict else f"<p>{escape(text)}</p>"
    display({"text/html": page, "text/plain": text}, raw=True, metadata={"verdict": verdict})


def show(table: Any, index: bool = True, escaped: bool = False) -> None:
    """Show a whole DataFrame, with short numbers."""
    from IPython.display import display

    options = {
        "index": index,
        "index_names": False,
        "na_rep": "",
        "float_format": lambda x: f"{x:.0f}" if abs(x) >= 1e4 else f"{x:.4g}",
    }
    page = f'<div class="mathjax_ignore tex2jax_ignore">{table.to_html(border=0, escape=not escaped, **options)}</div>'
    for outcome, cell in OUTCOMES.items():
        page = page.replace(f"<td>{outcome}</td>", cell)
    display({"text/html": page, "text/plain": f"[a table of {len(table)} rows]"}, raw=True)


def source(*parts: Any) -> None:
    """Show the code of functions in the package, so that a notebook explains what really runs and never a copy."""
    from IPython.display import display
    from pygments import formatters, highlight, lexers

    code = "\n".join(textwrap.dedent(inspect.getsource(part)) for part in parts)
    formatter = formatters.HtmlFormatter(noclasses=True, nobackground=True, prestyles="background: none; margin: 0")
    homes = ", ".join(dict.fromkeys(part.__module__ for part in parts))
    page = f"<small>From the package: {homes}</small>{highlight(code, lexers.PythonLexer(), formatter)}"
    box = "background: #f4f1ea; color: #1c2128; border-radius: 6px; padding: .5em .8em; margin: .7em 0"
    display({"text/html": f'<div style="{box}">{page}</div>', "text/plain": code}, raw=True)


class Run:
    """One arm and seed. Make it with `Run(globals())` in the cell after the parameters.

    It seeds Python, NumPy and torch, and sets torch's `threads` (1 unless that is a parameter; 0 means every core),
    so that the same run gives the same numbers however it is started.
    """

    def __init__(self, namespace: Mapping[str, Any]) -> None:
        import numpy
        import torch

        self.arm, self.seed, arms = namespace.get("arm", "default"), namespace["seed"], namespace.get("ARMS")
        if arms is not None and self.arm not in arms:
            raise ValueError(f"unknown arm {self.arm!r}; choose from: {', '.join(arms)}")
        self.settings = arms[self.arm] if isinstance(arms, dict) else {}
        self.study = os.environ.get("KVMEM_STUDY") or namespace.get("STUDY", "notebook")
        # Run again in one kernel, the namespace also holds what later cells made, and those are not parameters.
        earlier = namespace["run"] if isinstance(namespace.get("run"), Run) else None
        names = earlier.params if earlier else namespace
        self.params: dict[str, Any] = {
            name: value
            for name, value in namespace.items()
            if name in names
            and isinstance(value, str | int | float)
            and name[0].islower()
            and name not in ("arm", "seed")
        }
        for name, value in self.params.items():
            check(namespace, name, value)
        parameters = {"arm": self.arm, "seed": self.seed} | self.params
        self._steps: Steps = Steps(namespace, parameters, earlier._steps if earlier else None)
        self.folder = Path(os.environ["KVMEM_OUT"]) if os.environ.get("KVMEM_OUT") else None
        self.quick, self.started = is_quick(), time.perf_counter()
        torch.set_num_threads(namespace.get("threads", 1) or cores())
        for seed in (random.seed, numpy.random.seed, torch.manual_seed):
            seed(self.seed)

    def size(self, full: Size, quick: Size) -> Size:
        """`quick` under KVMEM_QUICK=1, and otherwise `full`."""
        return quick if self.quick else full

    def done(self, step: str) -> None:
        """Note that a cell has made its results for this run. See `finish`."""
        self._steps.note(step)

    def save_table(self, name: str, table: Any) -> None:
        """Keep a DataFrame for the summary."""
        if self.folder:
            write_atomically(self.folder / f"{name}.json", table.to_json(orient="records", force_ascii=False))

    def finish(self, metrics: Mapping[str, Any], verdict: str = "", after: Sequence[str] = ()) -> None:
        """Show the verdict and the metrics, and write `result.json` if the run has a folder. NaN is stored as null.

        `after` names steps that must be `done`, in that order, with these parameters and definitions. It keeps a
        notebook that is run by hand from reporting one arm's numbers under another's name.
        """
        import pandas

        if after:
            self._steps.check(after)
        numbers: dict[str, float | None] = {}
        for name, value in metrics.items():
            if not hasattr(value, "__float__"):
                raise TypeError(f"the metric {name!r} must be a number, not {value!r:.60}")
            numbers[name] = value if type(value) is int else float(value) if math.isfinite(value) else None
        if verdict or self.quick:
            say(f"Quick run, too small to conclude from. {verdict}" if self.quick else verdict, verdict=True)
        show(pandas.DataFrame({"value": numbers}, dtype=float))
        if self.folder:
            packages = [
                name for name in ("kvmem", "torch", "numpy", "transformers", "gymnasium") if name in sys.modules
            ]
            result = {"format": FORMAT, "study": self.study, "arm": self.arm, "seed": self.seed, "params": self.params}
            result |= {"metrics": numbers, "verdict": verdict, "quick": self.quick}
            result["versions"] = {"python": platform.python_version()} | {name: version(name) for name in packages}
            write_json(self.folder / "result.json", result | {"seconds": round(time.perf_counter() - self.started, 2)})
