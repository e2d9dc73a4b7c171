# %% [markdown]
# # Is the diagnosis right on real training?
#
# Six kinds of memory, five of them from other libraries, are trained with settings from careful to careless while
# `kvmem.watch` follows them. The truth comes from the held-out loss and a count of live slots; a run's report, under
# Runs below, defines it. Limits were tuned on four kinds, with other seeds. For `router` and `attention_bank`,
# only one known case of each was in view.

# %% tags=["parameters"]
folder = "../../reports/reference/diagnose-benchmark"

# %%
import pandas as pd

from kvmem import plots
from kvmem.studies.run import show
from kvmem.studies.summary import Summary, targets

summary = Summary(folder)
trials, goals = summary.tables("trials"), []

# %% [markdown]
# ## What was said of each run
#
# Runs between healthy and faulty are not scored.

# %%
if len(trials):
    shown = {"faulty_flagged": "share of faulty runs flagged", "healthy_flagged": "share of healthy runs flagged"}
    lines = {"faulty_flagged": ("target", 0.95), "healthy_flagged": ("limit", 0.05)}
    plots.dots(summary.of(*trials.arm.unique()), shown, summary.colours, lines)
    show(pd.crosstab([trials.arm, trials.truth], "called " + trials.status).rename_axis(columns=None))

# %% [markdown]
# ## Targets

# %%
for arm, own in trials.groupby("arm", sort=False) if len(trials) else ():
    for truth, goal in {"faulty": "at least 95%", "healthy": "at most 5%"}.items():
        flagged = own.status[own.truth == truth] == "faulty"
        met = flagged.mean() >= 0.95 if truth == "faulty" else flagged.mean() <= 0.05
        measured = f"{flagged.sum()} of {len(flagged)}"
        goals.append((f"{arm}: {goal} of {truth} runs flagged", measured, bool(met) if len(flagged) >= 20 else None))
    unsure = (own.status == "inconclusive").mean()
    goals.append((f"{arm}: at most 10% inconclusive", f"{unsure:.0%}", bool(unsure <= 0.1)))
if summary.has("gpt2"):
    share = summary.of("gpt2").heads_faulty.max()
    goals.append(("under 10% of GPT-2's heads called faulty", f"{share:.1%}", bool(share < 0.1)))
news = targets(goals)

# %% [markdown]
# ## Runs

# %%
summary.every_run()
overall = ""
if len(trials):
    faulty, healthy = (trials.status[trials.truth == truth] == "faulty" for truth in ("faulty", "healthy"))
    overall = (
        f"It flags {faulty.sum()} of {len(faulty)} faulty runs and {healthy.sum()} of {len(healthy)} healthy ones."
    )
summary.verdict(overall, news)
