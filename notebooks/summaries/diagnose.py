# %% [markdown]
# # What is wrong with this memory?
#
# `kvmem.diagnose` names the fault in a batch of a memory's reads. The run's report, under Runs below, shows each fault
# with its evidence and its remedy. The study `diagnose-benchmark` measures how often it is right on real training.

# %% tags=["parameters"]
folder = "../../reports/reference/diagnose"

# %%
from kvmem import plots
from kvmem.studies.run import say, show
from kvmem.studies.summary import Summary

summary = Summary(folder)
outcomes, real = summary.tables("outcomes"), summary.tables("real")

# %% [markdown]
# ## Do the remedies work?
#
# Memories from other libraries, trained into collapse and then again with the report's remedy. The loss is on held-out
# data. The last column is how many steps before its end `watch` would have stopped the first run.

# %%
if len(real):
    show(real.drop(columns=["arm", "seed"]), index=False)

# %% [markdown]
# ## Is the root cause named first?
#
# On generated memories with one planted fault, or none. We wrote their generator, so real memories may be harder.

# %%
if len(outcomes):
    is_healthy = outcomes.kind.isin(["healthy", "shared_key_bias", "skewed_usage"])
    is_right = outcomes["first"] == outcomes.kind.mask(is_healthy, "healthy")
    totals = outcomes.assign(right=outcomes["count"].where(is_right, 0)).groupby("kind", sort=False)[["right", "count"]]
    shares = totals.sum().right / totals.sum()["count"]
    with plots.figure() as (axes,):
        plots.bars(axes, shares.to_dict(), "share of cases judged rightly")
        plots.reference(axes, "target", 0.95, upright=True)
else:
    say("Not run: your own tensors were diagnosed instead.")

# %% [markdown]
# ## Runs

# %%
summary.every_run()
caveat = "The planted faults come from our own generator." if len(outcomes) else ""
summary.verdict(summary.runs.verdict.iloc[0], caveat)
