# %% [markdown]
# # How do the arms compare?

# %% tags=["parameters"]
folder = "../../reports/reference/cued-world/variants/contexts"

# %%
from pandas.api.types import is_numeric_dtype

from kvmem import plots
from kvmem.studies.run import say, show
from kvmem.studies.summary import Summary, in_words

summary = Summary(folder)
runs, metrics, swept = summary.runs, summary.headline, summary.swept

# %% [markdown]
# ## Every seed
#
# A dot is a seed; a bar or a line is the mean.

# %%
if metrics and swept:
    axis = next((name for name in swept if is_numeric_dtype(runs[name])), swept[0])
    drawn = runs if is_numeric_dtype(runs[axis]) else runs.astype({axis: str})
    for title, part in summary.split(drawn, [name for name in swept if name != axis]):
        plots.curves(part, axis, metrics, summary.colours, title=title)
elif metrics and len(runs) > 1:
    plots.dots(runs, metrics, summary.colours)
else:
    say("There is too little to plot. Each run's own report is linked under Runs, below.")

# %% [markdown]
# ## Means

# %%
if metrics:
    means = summary.means(summary.metrics)
    worded = means.rename(columns=in_words)
    show(worded.T if len(means) < len(means.columns) else worded)

# %% [markdown]
# ## Differences from the first arm
#
# Paired by seed.

# %%
summary.differences([(arm, summary.arms[0]) for arm in summary.arms[1:]], metrics)

# %% [markdown]
# ## Runs

# %%
summary.every_run()
if len(runs) == 1 and runs.verdict.iloc[0]:
    summary.verdict(runs.verdict.iloc[0])
elif metrics and len(first := means[metrics[0]].dropna()):
    named = first.rename(index=str).set_axis([summary.name(key) for key in first.index])
    lowest, highest = f"{named.min():.4g} ({named.idxmin()})", f"{named.max():.4g} ({named.idxmax()})"
    summary.verdict(f"Over {len(runs)} finished runs, mean {metrics[0]} ranges from {lowest} to {highest}.")
else:
    summary.verdict("There are no metrics to compare.")
