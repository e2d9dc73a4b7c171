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
from kvmem.studies.statistics import ENOUGH_SEEDS, NOT_RUN, paired
from kvmem.studies.study import Refusal


class Summary:
    """`runs` holds the finished runs. Under `kvmem run`, the sweep's folder takes the place of `folder`."""

    def __init__(self, folder: str) -> None:
        self.folder = Path(os.environ.get("KVMEM_RESULTS", folder))
        if not (self.folder / "study.json").exists():
            raise Refusal(f"{self.folder} holds no runs; make some with kvmem run, and set folder to DIR/STUDY")
        self._linked = "" if "KVMEM_RESULTS" in os.environ else f"{quote(os.path.relpath(self.folder))}/"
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
                name = f"{arm} − {other} at {label}" if label else f"{arm} − {other}"
                rows[name] = {metric: str(paired(runs, metric, arm, other)) for metric in metrics}
        self.compared = self.compared or bool(rows)
        if rows:
            show(pd.DataFrame.from_dict(rows, orient="index").rename(columns=in_words))
        else:
            say("Not run: no pair of arms to compare.")

    def every_run(self) -> None:
        """Show a row a run, linked to its report if that was kept, with the reason for any failure."""

        def link(folder: str) -> str:
            name = Path(folder).name
            if not Path(folder, "report.html").exists():
                return escape(name)
            return f'<a href="{self._linked}runs/{quote(name)}/report.html">{escape(name)}</a>'

        runs = self.everything
        status = (runs.status + (": " + runs.error).where(runs.error != "", "")).map(escape)
        numbers = runs[[*self.headline, "seconds"]].rename(columns=lambda name: escape(in_words(name)))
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


def in_words(name: str) -> str:
    """A column's name that can wrap on a narrow page."""
    return name.replace("_", " ")


def _label(names: list[str], values: tuple) -> str:
    return ", ".join(f"{name} = {value}" for name, value in zip(names, values, strict=True))


def _order(value: object) -> object:
    return value if isinstance(value, int | float) else str(value)


def targets(rows: Iterable[tuple[str, str, bool | None]]) -> str:
    """Show (target, what was measured, whether it is met), and return the bad news in words, for the verdict.

    None means that the target could not be judged: it was not run, or on too few seeds.
    """
    table = pd.DataFrame(list(rows), columns=["target", "measured", "met"], dtype=object)
    table["met"] = [outcome(met) for met in table.met]
    table.loc[table.measured == NOT_RUN, "met"] = NOT_RUN
    show(table, index=False)
    missed = [f"{row.target} ({row.measured})" for row in table.itertuples() if row.met == "FAIL"]
    news = [f"Missed: {'; '.join(missed)}."] if missed else []
    if unjudged := int((~table.met.isin(["pass", "FAIL"])).sum()):
        news.append(f"{unjudged} of {len(table)} targets were not run, or on too few seeds to judge.")
    return " ".join(news) or f"All {len(table)} targets are met."


def outcome(met: bool | None) -> str:
    return "too few seeds" if met is None else "pass" if met else "FAIL"
