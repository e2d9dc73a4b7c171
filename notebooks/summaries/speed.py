# %% [markdown]
# # Is every interface fast enough?
#
# `ratio` is our time ÷ the baseline's in the same run, and `target` is the most that it should be. Where there is no
# alternative to compare with, the baseline is a time limit. Peak memory is that of the whole process; for a command,
# of its largest process. In 418d training the baseline rolls its predictor out, which is a different loss from ours.

# %% tags=["parameters"]
folder = "../../reports/reference/speed"

# %%
from kvmem import plots
from kvmem.studies.run import show
from kvmem.studies.summary import Summary

summary = Summary(folder)
timings = summary.tables("timings").astype({"peak MB": float, "baseline's peak MB": float})
timings["name"] = (timings.work + ", " + timings["size"]).str.removesuffix(", ")

# %% [markdown]
# ## Every timing

# %%
with plots.figure(size=(8, 1 + 0.25 * timings.name.nunique())) as (axes,):
    axes.scatter(timings.ratio / timings.target, timings.name, color=list(timings.arm.map(summary.colours)))
    axes.axvline(1, color="0.4", linestyle="--", linewidth=1)
    axes.set(xlabel="time ÷ the target's (left of the line meets it)", xlim=0)
    axes.invert_yaxis()
missed = timings.ratio > timings.target
show(timings.drop(columns=["arm", "name"]).assign(met=missed.map({False: "pass", True: "FAIL"})), index=False)

# %% [markdown]
# ## Runs

# %%
summary.every_run()
summary.verdict(
    f"{(~missed).sum()} of {len(timings)} timings meet their targets.",
    *(f"Missed: {row.name}, ratio {row.ratio:.3g} against {row.target:.3g}." for row in timings[missed].itertuples()),
)
