import numpy as np
import pandas as pd
import pytest
from scipy import stats

from kvmem.studies.borrowing import definitions
from kvmem.studies.statistics import paired
from kvmem.studies.study import NOTEBOOKS

summary = definitions(NOTEBOOKS / "summaries" / "418d.py")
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
        (dict.fromkeys(MODES, {"action_class_entropy_delta": 0}), "off"),  # sleep is asked only of writing arms
    ],
)
def test_the_decision_rule(changes, mode):
    assert summary.specified_rule(runs(**changes), MODES) == mode


def test_entropy_must_pass_in_two_seeds_of_three():
    table = runs(3)
    table.loc[[3, 6, 7], "attn_entropy_mean"] = 2.7
    assert [met["entropy"] for met in summary.criteria(table, MODES).values()] == [True, True, False, True]


@pytest.mark.parametrize(("seeds", "met"), [(6, False), (2, None)])
def test_a_large_but_noisy_effect_of_sleep_does_not_pass(seeds, met):
    table = runs(seeds)
    table["action_class_entropy_delta"] = 0.1 + 0.5 * (-1) ** table.seed
    assert summary.criteria(table, MODES)["A2"]["sleep"] is met


@pytest.mark.parametrize(
    ("errors", "harms", "mode"),
    [
        ([0.9, 0.4, 0.4, 0.4], [0.2, 0.05, 0.015, 0.01], "sense_only"),
        ([0.9, 0.4, 0.4, 0.4], [0.2, 0.05, 0.03, 0.01], "both"),
        ([0.9, 0.4, 0.4, 0.4], [0.2, 0.01, 0.01, 0.01], "train_only"),
        ([0.9, 0.4, 0.9, 0.4], [0.2, 0.05, 0.01, 0.02], "both"),
        ([1.5, 1.0, 1.0, 1.0], [0.2, 0.05, 0.01, 0.01], None),
    ],
)
def test_the_recommendation_follows_read_back_and_harm(errors, harms, mode):
    changes = {
        arm: {"readback_error": error, "harm_per_tick": harm}
        for arm, error, harm in zip(MODES, errors, harms, strict=True)
    }
    table = runs(**changes).assign(readback_error_scrambled=1.0)
    own, behaviour = table.assign(arm=table.arm.str.replace("A", "R")), table.replace({"arm": MODES})
    assert summary.recommend(summary.working_modes(own), behaviour) == mode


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
