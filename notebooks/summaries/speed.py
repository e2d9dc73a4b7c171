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
with plots.figure(size=(4.8, 1 + 0.36 * timings.name.nunique())) as (axes,):
    names = timings.name.str.wrap(26)
    axes.scatter(timings.ratio / timings.target, names, color=list(timings.arm.map(summary.colours)))
    plots.reference(axes, "target", 1, upright=True)
    axes.set(xlabel="time ÷ the target's", xlim=0, ylim=(names.nunique() - 0.5, -0.5))
    axes.tick_params("y", labelsize=9)
missed = timings.ratio > timings.target
timings["met"] = missed.map({False: "pass", True: "FAIL"})
show(
    timings.drop(columns=["arm", "work", "size"]).set_index(["name", "met", "ratio", "target"]).reset_index(),
    index=False,
)

# %% [markdown]
# ## Runs

# %%
summary.every_run()
summary.verdict(
    f"{'Not every one' if missed.any() else 'Yes'}: {(~missed).sum()} of {len(timings)} timings meet their targets.",
    *(f"Missed: {row.name}, ratio {row.ratio:.3g} against {row.target:.3g}." for row in timings[missed].itertuples()),
)
