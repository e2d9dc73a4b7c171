"""What a summary notebook calls: a study's runs, and the tables that every summary shows."""

import os
from collections.abc import Iterable
from html import escape
from pathlib import Path
from urllib.parse import quote

import pandas as pd

from kvmem import plots
from kvmem.files import read_json
from kvmem.studies.results import read_runs
from kvmem.studies.run import say, show
from kvmem.studies.statistics import ENOUGH_SEEDS, paired


class Summary:
    """`runs` holds the finished runs. Under `kvmem run`, the sweep's folder takes the place of `folder`."""

    def __init__(self, folder: str) -> None:
        self.folder = Path(os.environ.get("KVMEM_RESULTS", folder))
        self.about = read_json(self.folder / "study.json")
        everything, self.metrics = read_runs(self.folder)
        self.compared = False
        self.swept = self.about["swept"]
        self.colours = plots.colours(self.about["arms"])
        position = everything.arm.map(self.about["arms"].index)
        self.everything = everything.loc[position.sort_values(kind="stable").index]
        self.runs = self.everything[self.everything.status == "finished"]
        self.arms = list(self.runs.arm.unique())
        self.headline = [name for name in self.about["headline"] if name in self.metrics] or self.metrics[:6]

    def has(self, *arms: str) -> bool:
        return set(arms) <= set(self.arms)

    def of(self, *arms: str) -> pd.DataFrame:
        return self.runs[self.runs.arm.isin(arms)]

    def means(self, metrics: Iterable[str]) -> pd.DataFrame:
        runs = self.runs.sort_values(self.swept, key=lambda column: column.map(_order), kind="stable")
        keys = [runs.arm, *(runs[name].astype(str) for name in self.swept)]
        return runs[[name for name in metrics if name in runs]].groupby(keys, sort=False).mean()

    def name(self, key: str | tuple) -> str:
        """A row of `means`, in words."""
        return key if isinstance(key, str) else f"{key[0]} at {_label(self.swept, key[1:])}"

    @staticmethod
    def split(runs: pd.DataFrame, names: list[str]) -> list[tuple[str, pd.DataFrame]]:
        """The runs at each setting of these parameters, with that setting in words."""
        groups = runs.groupby([runs[name].astype(str) for name in names], sort=False) if names else [((), runs)]
        return [(_label(names, values), part) for values, part in groups]

    def findings(self) -> pd.Series:
        """For each arm, what the diagnosis found and in how many of its runs."""
        counts = self.tables("findings").groupby(["arm", "code"], sort=False).size().reset_index(name="runs")
        counts["text"] = counts.code + " (" + counts.runs.astype(str) + ")"
        return counts.groupby("arm", sort=False).text.agg(", ".join)

    def tables(self, name: str) -> pd.DataFrame:
        """What the runs kept with `save_table`, with their arm and seed."""
        parts = [
            pd.DataFrame(read_json(path)).assign(arm=run.arm, seed=run.seed)
            for run in self.runs.itertuples()
            if (path := Path(run.folder) / f"{name}.json").exists()
        ]
        return pd.concat(parts, ignore_index=True) if parts else pd.DataFrame()

    def differences(self, pairs: Iterable[tuple[str, str]], metrics: list[str]) -> None:
        """Show each pair's differences, paired by seed, at each swept setting."""
        pairs, rows = [pair for pair in pairs if self.has(*pair)], {}
        for label, runs in self.split(self.runs, self.swept):
            for arm, other in pairs:
                name = f"{arm} − {other}" + f" at {label}" * bool(label)
                rows[name] = {metric: str(paired(runs, metric, arm, other)) for metric in metrics}
        self.compared = self.compared or bool(rows)
        show(pd.DataFrame.from_dict(rows, orient="index")) if rows else say("No pair of arms to compare was run.")

    def every_run(self) -> None:
        """Show a row a run, linked to its report, with the reason for any failure."""

        def link(folder: str) -> str:
            name = Path(folder).name
            page = next(page for page in ("report.html", "result.json", "run.json") if Path(folder, page).exists())
            return f'<a href="runs/{quote(name)}/{page}">{escape(name)}</a>'

        runs = self.everything
        status = (runs.status + (": " + runs.error).where(runs.error != "", "")).map(escape)
        numbers = runs[[*self.headline, "seconds"]].rename(columns=escape)
        show(pd.concat([runs.folder.map(link).rename("run"), status.rename("status"), numbers], axis=1), False, True)
        if settings := self.about["settings"]:
            say("Set for every run: " + ", ".join(f"{name} = {value}" for name, value in settings.items()) + ".")

    def verdict(self, *sentences: str) -> None:
        """Show the verdict, after whatever should make a reader doubt it."""
        missing, doubts = len(self.everything) - len(self.runs), []
        if missing:
            doubts.append(f"{missing} of {len(self.everything)} runs failed or did not finish.")
        if self.about["quick"]:
            doubts.append("Quick runs, too small to conclude from.")
        seeds = self.runs.groupby("arm").seed.nunique()
        if self.compared and seeds.min() < ENOUGH_SEEDS:
            sentences += (f"There are too few seeds ({seeds.min()} an arm) to tell small differences.",)
        say(" ".join(filter(None, [*doubts, *sentences])), verdict=True)


def _label(names: list[str], values: tuple) -> str:
    return ", ".join(f"{name} = {value}" for name, value in zip(names, values, strict=True))


def _order(value: object) -> object:
    return value if isinstance(value, int | float) else str(value)


def targets(rows: Iterable[tuple[str, str, bool]]) -> pd.DataFrame:
    """Show (target, what was measured, whether it is met)."""
    table = pd.DataFrame(list(rows), columns=["target", "measured", "met"])
    if len(table):
        show(table.assign(met=table.met.map({True: "pass", False: "FAIL"})), index=False)
    return table
