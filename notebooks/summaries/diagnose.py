# %% [markdown]
# # What is wrong with this memory?
#
# `kvmem.diagnose` names the fault in a batch of a memory's reads. The run's report, under Runs below, shows each fault
# with its evidence and its remedy.

# %% tags=["parameters"]
folder = "../../reports/reference/diagnose"

# %%
from kvmem import plots
from kvmem.studies.run import say
from kvmem.studies.summary import Summary

summary = Summary(folder)
outcomes = summary.tables("outcomes")

# %% [markdown]
# ## How often is it right?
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
caveat = "Those cases come from our own generator." if len(outcomes) else ""
summary.verdict(summary.runs.verdict.iloc[0], caveat)
