import numpy as np
import pandas as pd
import pytest
from scipy import stats

from kvmem.studies.decision import criteria, recommend
from kvmem.studies.statistics import paired

MODES = {"A0": "off", "A1": "train_only", "A2": "sense_only", "A3": "both"}
GOOD = {"attn_entropy_mean": 1.0, "slot_diversity": 0.8, "action_class_entropy_delta": 0.2}
UNIFORM = {"attn_entropy_mean": 2.77}


def runs(seeds=6, **changes):
    noise, rows = np.random.default_rng(0).normal(0, 1e-3, seeds), []  # every arm gets the same draws, in turn
    for arm, mode in MODES.items():
        for name in range(seeds):
            metrics = {
                key: value + noise[(name + list(MODES).index(arm)) % seeds]
                for key, value in (GOOD | changes.get(arm, {})).items()
            }
            rows.append({"arm": arm, "seed": name, "n_writes": 100 * (mode != "off"), **metrics})
    return pd.DataFrame(rows)


@pytest.mark.parametrize(
    ("changes", "mode"),
    [
        ({}, "off"),
        ({"A0": UNIFORM}, "train_only"),
        ({"A0": UNIFORM, "A1": UNIFORM}, "sense_only"),
        ({"A0": UNIFORM, "A3": {"slot_diversity": 0.95}}, "both"),
        ({"A0": UNIFORM, "A2": {"action_class_entropy_delta": -0.6}}, "sense_only"),
        (dict.fromkeys(MODES, UNIFORM), None),
        (dict.fromkeys(MODES, {"slot_diversity": 0.4}), None),
        (dict.fromkeys(MODES, {"action_class_entropy_delta": 0}), None),
    ],
)
def test_the_decision_rule(changes, mode):
    assert recommend(runs(**changes), MODES)[0] == mode


def test_entropy_must_pass_in_two_seeds_of_three():
    table = runs(3)
    table.loc[[3, 6, 7], "attn_entropy_mean"] = 2.7
    assert criteria(table, MODES).iloc[:, 0].tolist() == [True, True, False, True]


def test_intervals_are_paired_and_admit_too_few_seeds():
    table = runs(A1={"slot_diversity": 0.9})
    sides = [table[table.arm == arm].slot_diversity for arm in ("A1", "A0")]
    difference = paired(table.sample(frac=1, random_state=0), "slot_diversity", "A1", "A0")
    assert (difference.low, difference.high) == pytest.approx(tuple(stats.ttest_rel(*sides).confidence_interval()))
    assert difference.reading == "higher" and paired(table, "slot_diversity", "A2", "A0").reading == "indistinguishable"
    assert paired(table[table.seed < 2], "slot_diversity", "A1", "A0").reading == "too few seeds to tell"


def test_arms_that_agree_exactly_need_no_more_seeds():
    same = paired(runs().query("seed < 3"), "slot_diversity", "A0", "A0")
    assert (same.reading, str(same)) == ("indistinguishable", "0 on every seed")
