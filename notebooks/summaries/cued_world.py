# %% [markdown]
# # Does memory change what the agent does?
#
# Harm and reward in lives whose cues and meanings were drawn anew. `off` has no way to know what hurts, and `oracle` is
# told. `scrambled` writes like `sense_only` but reads values permuted against keys; `recurrent` has a GRU in place of
# the read. The `crowded` arms have only as many slots as there are contexts.

# %% tags=["parameters"]
folder = "../../reports/reference/cued-world"

# %%
from kvmem import plots
from kvmem.agent.agent import WRITE_MODES
from kvmem.studies.run import show
from kvmem.studies.statistics import MIN_SEEDS, paired
from kvmem.studies.summary import Summary, targets

summary = Summary(folder)
runs, means = summary.runs, summary.means([*summary.headline, "harm_per_tick_late", "parameters_trained"])
harm = means.harm_per_tick
oracle = {name: ("oracle", means[name]["oracle"]) for name in summary.headline} if summary.has("oracle") else {}

# %% [markdown]
# ## Every seed

# %%
plots.dots(runs, summary.headline, summary.colours, oracle)
show(means)

# %% [markdown]
# ## Targets

# %%
rows = []
if summary.has("sense_only", "off"):
    gain, reward = harm["off"] - harm["sense_only"], paired(runs, "reward_per_tick", "sense_only", "off")
    share = harm["sense_only"] / harm["off"]
    rows += [
        ("at most half the harm of off", f"{share:.0%}", share <= 0.5),
        ("no less reward", str(reward), reward.mean >= 0),
    ]
    if summary.has("oracle"):
        closed = gain / (harm["off"] - harm["oracle"])
        rows.append(("closes 80% of the gap to oracle", f"{closed:.0%}", closed >= 0.8))
    if summary.has("scrambled"):
        kept = (harm["off"] - harm["scrambled"]) / gain
        rows.append(("scrambled keeps under 25% of the gain", f"{kept:.0%}", kept < 0.25))
for target, pair in [
    ("less harm than recurrent", ("sense_only", "recurrent")),
    ("sleep lowers harm when slots are scarce", ("crowded_sleep", "crowded")),
]:
    if summary.has(*pair):
        difference = paired(runs, "harm_per_tick", *pair)
        rows.append((target, str(difference), difference.reading == "lower"))
met = targets(rows)

# %% [markdown]
# ## Learning curves
#
# Across training, with exploration; and then within a new life, where only the memory can learn.

# %%
plots.curves(summary.tables("learning"), "generation", summary.headline, summary.colours)
plots.curves(summary.tables("life"), "tick", summary.headline, summary.colours)

# %% [markdown]
# ## Paired differences

# %%
pairs = [(arm, "sense_only") for arm in summary.arms if arm != "sense_only"]
summary.differences([*pairs, ("crowded_sleep", "crowded")], summary.headline)

# %% [markdown]
# ## Runs
#
# Each run's report has the trajectory of one life.

# %%
summary.every_run()
modes = harm.reindex(WRITE_MODES).dropna()
# WRITE_MODES runs from the fewest writes to the most.
good = [mode for mode in modes.index if paired(runs, "harm_per_tick", mode, modes.idxmin()).reading != "higher"]
summary.verdict(
    "Harm a tick: " + ", ".join(f"{arm} {value:.3f}" for arm, value in harm.items()) + ".",
    f"{met.met.sum()} of {len(met)} targets are met." if len(met) else "",
    f"Behaviour recommends {good[0]}, the cheapest write mode that no other clearly beats."
    if len(modes) > 1 and runs.seed.nunique() >= MIN_SEEDS
    else "",
)
