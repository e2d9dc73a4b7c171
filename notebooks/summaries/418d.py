# %% [markdown]
# # Which write mode gives the agent a working memory?
#
# A0–A3 are the specification's arms (`off`, `train_only`, `sense_only`, `both`) on its drafted memory, and are expected
# to fail, as they did in the original project. R0–R3 are the same modes on the repaired memory.

# %% tags=["parameters"]
folder = "../../reports/reference/418d"

# %%
import math

import pandas as pd

from kvmem import plots
from kvmem.agent.agent import WRITE_MODES
from kvmem.studies.decision import criteria, recommend
from kvmem.studies.run import say, show
from kvmem.studies.statistics import Difference, paired
from kvmem.studies.summary import Summary, targets

summary = Summary(folder)
runs = summary.runs
designs = {
    name: {f"{letter}{index}": mode for index, mode in enumerate(WRITE_MODES)}
    for name, letter in [("Drafted", "A"), ("Repaired", "R")]
}

# %% [markdown]
# ## Every seed

# %%
lines = {
    "attn_entropy_mean": ("uniform", math.log(runs.num_slots.iloc[0])),
    "slot_diversity": ("criterion", 0.5),
    "slots_used": ("all", runs.num_slots.iloc[0]),
    "readback_error": ("guessing the mean", 1),
}
plots.dots(runs, list(lines), summary.colours, lines)

# %% [markdown]
# ## The specification's criteria
#
# The last one is met by all writing arms of a design if any of them meets it. Actions are random in this study, so it
# only shows that sleep changes an output that nothing uses.

# %%
passed = pd.concat([criteria(runs, modes) for modes in designs.values()])
show(passed.map({True: "pass", False: "FAIL"}.get)) if len(passed) else say("None of these arms was run.")

# %% [markdown]
# ## Side by side
#
# Means over seeds, and what the diagnosis found in how many runs.

# %%
table = summary.means(
    ["n_writes", *summary.headline[:4], "readback_error_scrambled", "readback_error_fitted", "ms_per_tick"]
)
deltas = runs.groupby("arm").action_class_entropy_delta.agg(lambda delta: str(Difference.of(delta)))
show(table.rename(columns=lambda name: name.replace("_", " ")))
show(
    pd.DataFrame({"action_class_entropy, with sleep − without": deltas, "diagnosis": summary.findings()}).loc[
        summary.arms
    ]
)

# %% [markdown]
# ## Beside the published run
#
# Seeds 42 / 43 / 44 of the original 418d (REE, Daniel Golden, Latent Fields). Our testbed shares its sizes and schedule
# but not its random numbers, so compare the pattern: in each run one slot takes every write, or all slots become equal.

# %%
published = {
    "n_writes": ["0 / 0 / 0", "1336 / 1338 / 1244", "1369 / 1371 / 1277", "2705 / 2709 / 2521"],
    "slot_diversity": ["0.191 / 0.198 / 0.208", "0.466 / 3e-5 / 4e-6", "0.467 / 0.580 / 5e-6", "0.464 / 3e-5 / 4e-6"],
    "attn_entropy_mean": [
        "2.773 / 2.773 / 2.773",
        "2.734 / 2.773 / 2.773",
        "2.733 / 2.758 / 2.773",
        "2.731 / 2.773 / 2.773",
    ],
    "action_class_entropy": ["0 / 0 / 0", "0 / 0.139 / 0.643", "0 / 0.693 / 0.691", "0 / 0.139 / 0.433"],
}
ours = (
    runs[runs.seed.isin([42, 43, 44])].groupby("arm")[list(published)].agg(lambda x: " / ".join(f"{v:.4g}" for v in x))
)
theirs = pd.DataFrame(published, index=list(designs["Drafted"]))
show(pd.concat({"here": ours.reindex(theirs.index), "published": theirs}).swaplevel().sort_index())

# %% [markdown]
# ## What a useless memory cannot meet
#
# A random bank can have low entropy, high diversity and many slots read. So the repaired arms must also read a state
# back better than when scrambled, and better than R0, which is such a bank. The probe takes the read as the state, up
# to one gain. A probe that is fitted freely (`readback_error_fitted`) can learn what each slot stands for, whatever it
# holds, so it says little about writing.

# %%
rows = []
for arm in (arm for arm in ("R1", "R2", "R3") if summary.has(arm)):
    own = summary.of(arm)
    scrambling = Difference.of(own.readback_error - own.readback_error_scrambled)
    writing = paired(runs, "readback_error", arm, "R0")
    rows += [
        (
            f"{arm}: entropy under 1.5 on every seed",
            f"at most {own.attn_entropy_mean.max():.2f}",
            own.attn_entropy_mean.max() < 1.5,
        ),
        (
            f"{arm}: diversity over 0.8 on every seed",
            f"at least {own.slot_diversity.min():.2f}",
            own.slot_diversity.min() > 0.8,
        ),
        (f"{arm}: 12 slots read on every seed", f"at least {own.slots_used.min():.0f}", own.slots_used.min() >= 12),
        (f"{arm}: read-back error lower than scrambled", str(scrambling), scrambling.reading == "lower"),
        (f"{arm}: read-back error lower than R0's", str(writing), writing.reading == "lower"),
    ]
repairs = targets(rows)

# %% [markdown]
# ## Paired differences

# %%
pairs = [(arm, "A0") for arm in ("A1", "A2", "A3", "A_neg", "A0_orthogonal")] + [("A2_orthogonal", "A2")]
pairs += [("R2", "R0"), ("R2", "R1"), ("R3", "R1")]
pairs += [(arm, "R2") for arm in summary.arms if not any(arm in pair for pair in pairs)]
summary.differences(pairs, ["attn_entropy_mean", "slot_diversity", "readback_error", "readback_error_fitted"])

# %% [markdown]
# ## Runs

# %%
summary.every_run()
sentences = []
for name, modes in designs.items():
    if present := [arm for arm in modes if summary.has(arm)]:
        mode, why = recommend(runs, modes)
        sentences.append(
            f"{name}: {passed.loc[present].all(axis=1).sum()} of {len(present)} arms pass the criteria, "
            f"and the specification's rule recommends {mode or 'none'} ({why})."
        )
if len(repairs):
    sentences.append(f"The repaired writing arms meet {repairs.met.sum()} of {len(repairs)} stricter targets.")
if not sentences:
    sentences += list(runs.drop_duplicates("arm").verdict)
summary.verdict(*sentences, "Whether a mode helps the agent act is the question of study cued-world.")
