# %% [markdown]
# # Does memory change what the agent does?
#
# Harm and reward in lives whose cues and meanings were drawn anew. `off` has no way to know what hurts, and `oracle` is
# told. `scrambled` writes like `sense_only` but reads values permuted against keys; `recurrent` has a GRU in place of
# the read. The `crowded` arms have only as many slots as there are contexts: `crowded_sleep` sleeps, and
# `crowded_replay` has sleep's replay without its merging of slots.

# %% tags=["parameters"]
folder = "../../reports/reference/cued-world"

# %%
import math

import numpy

from kvmem import plots
from kvmem.studies.run import show
from kvmem.studies.statistics import MIN_SEEDS, NOT_RUN, paired
from kvmem.studies.summary import Summary, in_words, targets

summary = Summary(folder)
runs, means = summary.runs, summary.means([*summary.headline, "harm_per_tick_late", "parameters_trained"])
harm = means.harm_per_tick
oracle = {name: ("oracle", means[name]["oracle"]) for name in summary.headline} if summary.has("oracle") else {}

# %% [markdown]
# ## Every seed

# %%
panels = {"harm_per_tick": "harm a tick", "reward_per_tick": "reward a tick"}
plots.dots(runs, panels, summary.colours, oracle)
show(means.rename(columns=in_words))

# %% [markdown]
# ## Targets

# %%
gain = paired(runs, "harm_per_tick", "off", "sense_only")


def share_target(target, share, is_met):
    """A share of the gain means nothing unless the gain itself is more than noise."""
    if math.isnan(share):
        return target, NOT_RUN, None
    return target, f"{share:.0%}", gain.shows("higher") and is_met(share)


def clear_target(target, metric, arm, other, reading):
    difference = paired(runs, metric, arm, other)
    return target, str(difference), difference.shows(reading)


off, own, told, scrambled = harm.reindex(["off", "sense_only", "oracle", "scrambled"]).to_numpy()
with numpy.errstate(all="ignore"):
    left, closed, kept = own / off, (off - own) / (off - told), (off - scrambled) / (off - own)
bad_news = targets(
    [
        share_target("sense_only has at most half the harm of off", left, lambda share: share <= 0.5),
        clear_target("and more reward", "reward_per_tick", "sense_only", "off", "higher"),
        share_target("it closes 80% of the gap to oracle", closed, lambda share: share >= 0.8),
        share_target("scrambled keeps under 25% of the gain", kept, lambda share: share < 0.25),
        clear_target("less harm than recurrent", "harm_per_tick", "sense_only", "recurrent", "lower"),
        clear_target("sleep lowers harm when slots are scarce", "harm_per_tick", "crowded_sleep", "crowded", "lower"),
        clear_target(
            "consolidation does, apart from replay", "harm_per_tick", "crowded_sleep", "crowded_replay", "lower"
        ),
    ]
)

# %% [markdown]
# ## Learning curves
#
# Across training, with exploration; and then within a new life, where only the memory can learn.

# %%
plots.curves(summary.tables("learning"), "generation", panels, summary.colours)
plots.curves(summary.tables("life"), "tick", panels, summary.colours)

# %% [markdown]
# ## Paired differences

# %%
pairs = [(arm, "sense_only") for arm in summary.arms if arm != "sense_only"]
summary.differences([*pairs, ("crowded_sleep", "crowded"), ("crowded_sleep", "crowded_replay")], summary.headline)

# %% [markdown]
# ## Runs
#
# A run's report has the trajectory of one life.

# %%
summary.every_run()
if gain.seeds < MIN_SEEDS:
    answer = f"That needs off and sense_only on {MIN_SEEDS} seeds, which were not run."
elif gain.shows("higher"):
    answer = f"Yes: writing what it senses cuts the agent's harm by {1 - left:.0%}."
else:
    answer = "Not clearly: writing what it senses does not lower the agent's harm by more than noise."
harms = ", ".join(f"{arm} {value:.3f}" for arm, value in harm.items())
summary.verdict(answer, f"Harm a tick: {harms}.", bad_news)
