"""The acceptance criteria and the decision rule of the 418d specification."""

import pandas as pd

from kvmem.studies.statistics import paired

MEASURABLE = 0.01  # nats: the mean size of the sleep delta. The specification asks only for "measurably different"


def criteria(runs: pd.DataFrame, modes: dict[str, str]) -> pd.DataFrame:
    """Pass or fail, a row an arm. `modes` maps the arms of one design to their write modes."""
    rows = {}
    for arm, mode in modes.items():
        if len(own := runs[runs.arm == arm]):
            rows[arm] = {
                "entropy < 2.5 in 2/3 of seeds": 3 * (own.attn_entropy_mean < 2.5).sum() >= 2 * len(own),
                "writes fire (none when off)": ((own.n_writes > 0) == (mode != "off")).all(),
                "diversity > 0.5": own.slot_diversity.mean() > 0.5,
                "sleep changes actions": own.action_class_entropy_delta.abs().mean() > MEASURABLE,
            }
    table = pd.DataFrame.from_dict(rows, orient="index", dtype=bool)
    if writing := [arm for arm in rows if modes[arm] != "off"]:  # the specification asks this of any one of them
        table.loc[writing, "sleep changes actions"] = table.loc[writing, "sleep changes actions"].any()
    return table


def recommend(runs: pd.DataFrame, modes: dict[str, str]) -> tuple[str | None, str]:
    """The write mode that the rule picks, or None, and why."""
    table = criteria(runs, modes)
    passing = {modes[arm]: arm for arm in table.index if table.loc[arm].all()}
    if not passing:
        return None, "no arm passes"
    if "off" in passing:
        return "off", "the arm that never writes already meets the criteria"
    runs = runs.assign(sleep_effect=runs.action_class_entropy_delta.abs())

    def beats(arm: str, other: str) -> bool:
        readings = {paired(runs, metric, arm, other).reading for metric in ("slot_diversity", "sleep_effect")}
        return "higher" in readings and "lower" not in readings

    best = [mode for mode, arm in passing.items() if not any(beats(other, arm) for other in passing.values())]
    if len(passing) == 1:
        return best[0], "it alone passes"
    if len(best) == 1:
        return best[0], "it leads on diversity or sleep delta, and trails on neither"
    tied = best or list(passing)
    return min(tied, key=["train_only", "sense_only", "both"].index), f"{' and '.join(tied)} are indistinguishable"
