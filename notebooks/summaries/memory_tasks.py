# %% [markdown]
# # Can a slot memory learn its addresses, on tasks that we did not design?
#
# Returns on new episodes, after reinforcement learning. `slots` is the learnt slot memory and `gru` a recurrent rival.
# `window` has the slots' reads over only the latest steps, and `attention` over all of them. `scrambled` is `slots`
# with its attention permuted, and `none` has no memory. All share one trainer, its settings and its inputs.

# %% tags=["parameters"]
folder = "../../reports/reference/memory-tasks"

# %%
from kvmem import plots
from kvmem.files import read_json
from kvmem.studies.run import show
from kvmem.studies.statistics import MIN_SEEDS, NOT_RUN, paired
from kvmem.studies.summary import Summary, in_words, targets

summary = Summary(folder)
runs, means = summary.runs, summary.means([*summary.headline, "merged_share", "parameters_trained", "seconds"])
env = read_json(next(summary.folder.glob("runs/*/result.json")))["params"]["env"]
is_cued = env.startswith("kvmem/Cued")
metric, better, worse = ("harm_per_tick", "lower", "higher") if is_cued else ("return_mean", "higher", "lower")

# %% [markdown]
# ## Every seed

# %%
panels = {"harm_per_tick": "harm a tick", "reward_per_tick": "reward a tick"} if is_cued else {metric: "mean return"}
plots.dots(runs, panels, summary.colours)
show(means.rename(columns=in_words))

# %% [markdown]
# ## Targets for `slots`
#
# On any task, it should not be clearly worse than the GRU. The other targets were set for particular tasks.

# %%
slots = runs[runs.arm == "slots"]


def level(target, value, is_met):
    return (target, f"{value:.3g}", bool(is_met(value))) if value == value else (target, NOT_RUN, None)


def against(target, name, other, is_met):
    difference = paired(runs, name, "slots", other)
    return target, str(difference), is_met(difference.reading) if difference.seeds >= MIN_SEEDS else None


rows = [against("not clearly worse than gru", metric, "gru", lambda reading: reading != worse)]
if env == "popgym-RepeatPreviousMedium-v0":
    rows.append(level("a return of 0.95 on every seed", slots.return_mean.min(), lambda value: value >= 0.95))
if env == "popgym-AutoencodeEasy-v0":
    rows.append(level("a mean return of 0.8", slots.return_mean.mean(), lambda value: value >= 0.8))
if env == "popgym-CountRecallEasy-v0":
    target = "the 0.89 of a GRU that was trained another way"
    rows.append(level(target, slots.return_mean.mean(), lambda value: value >= 0.89))
if is_cued:
    own, rival = means.harm_per_tick.reindex(["slots", "gru"])
    rows.append(level("at most half of gru's harm", own / rival, lambda share: share <= 0.5))
    rows.append(against("less harm than window", metric, "window", lambda reading: reading == "lower"))
    for other in ("gru", "window"):
        rows.append(against(f"no less reward than {other}", "reward_per_tick", other, lambda seen: seen != "lower"))
bad_news = targets(rows)

# %% [markdown]
# ## Learning curves
#
# While exploring, so below the greedy policy's results.

# %%
curves = summary.tables("learning").dropna(subset=list(panels))
curves["thousands of steps"] = (curves.step / (width := curves.step.max() / 20)).round() * width / 1000
curves = curves.groupby(["arm", "seed", "thousands of steps"], sort=False, as_index=False)[list(panels)].mean()
plots.curves(curves, "thousands of steps", panels, summary.colours)

# %% [markdown]
# ## Paired differences

# %%
summary.differences([("slots", arm) for arm in summary.arms if arm != "slots"], list(panels))

# %% [markdown]
# ## Runs
#
# A run's report shows what its memory learnt. POPGym's tasks are by Morad et al. 2023; the cued worlds are our own.

# %%
summary.every_run()
to_gru, to_window = (paired(runs, metric, "slots", other) for other in ("gru", "window"))
task = f"{env}, a world of our own" if is_cued else env
if to_gru.shows(better):
    answer = f"On {task}, yes: slots beat the GRU."
elif to_gru.shows(worse):
    answer = f"On {task}, not well enough: slots do worse than the GRU."
elif to_gru.seeds:
    answer = f"On {task}, these seeds cannot tell slots from the GRU."
else:
    answer = f"On {task}, there is no answer without runs of both slots and gru."
ring = ""
if to_window.shows(better):
    ring = "They also beat a window of as many steps, so the gain is not a ring buffer's."
elif to_window.seeds and to_gru.shows(better):
    ring = "They do not clearly beat a window of as many steps, so this win is a ring buffer's."
scores = ", ".join(f"{arm} {value:.3f}" for arm, value in means[metric].items())
summary.verdict(answer, ring, f"{panels[metric].capitalize()}: {scores}.", bad_news)
