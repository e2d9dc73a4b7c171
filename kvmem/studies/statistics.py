"""Differences between arms, paired by seed."""

import math
from dataclasses import dataclass

import pandas as pd
from scipy import stats

NOT_RUN = "not run"
MIN_SEEDS = 3  # for an interval at all
ENOUGH_SEEDS = 5  # with fewer, an interval that spans zero is too wide to call two arms alike


@dataclass(frozen=True)
class Difference:
    """A mean over seeds with its 95% t interval, which is unbounded when there are too few."""

    mean: float
    low: float
    high: float
    seeds: int

    @classmethod
    def of(cls, differences: pd.Series) -> Difference:
        differences = differences.dropna()
        count, mean = len(differences), float(differences.mean())
        if count < MIN_SEEDS:
            return cls(mean, -math.inf, math.inf, count)
        half = float(stats.t.ppf(0.975, count - 1) * differences.sem())
        return cls(mean, mean - half, mean + half, count)

    @property
    def reading(self) -> str:
        if self.low > 0 or self.high < 0:
            return "higher" if self.low > 0 else "lower"
        return "indistinguishable" if self.seeds >= ENOUGH_SEEDS or self.low == self.high else "too few seeds to tell"

    def shows(self, *readings: str) -> bool | None:
        """Whether it is one of these readings; None if there are too few seeds for an interval."""
        return self.reading in readings if self.seeds >= MIN_SEEDS else None

    def __str__(self) -> str:
        if not self.seeds:
            return NOT_RUN
        if self.low == self.high == 0:
            return "0 on every seed"
        interval = f"95% interval {self.low:+.3g} to {self.high:+.3g}, " if self.seeds >= MIN_SEEDS else ""
        return f"{self.mean:+.3g} ({interval}{self.reading})"


def paired(runs: pd.DataFrame, metric: str, arm: str, reference: str) -> Difference:
    """`arm` minus `reference`, over the seeds that both have."""
    by_seed = runs.pivot(index="seed", columns="arm", values=metric).reindex(columns=[*dict.fromkeys([arm, reference])])
    return Difference.of(by_seed[arm] - by_seed[reference])
