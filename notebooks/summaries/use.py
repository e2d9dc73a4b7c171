# %% [markdown]
# # Can the model use what it was taught?
#
# A model is taught facts, and then asked to use them: in reversed questions, yes/no questions, writing tasks, two-hop
# questions and follow-ups. Arm `slots` only recites. Arm `reading` also shows the model the facts that bear on a
# prompt, and for yes/no questions an entailment model's verdict. `retrieval` puts the nearest facts in the prompt, and
# `lora` fine-tunes. A use is right when the reply holds an accepted string and no rejected one.

# %% tags=["parameters"]
folder = "../../reports/reference/use"

# %%
from kvmem import plots
from kvmem.studies.run import show
from kvmem.studies.summary import Summary, in_words, targets

summary = Summary(folder)
KINDS = ["reverse", "yesno", "task", "twohop", "followup"]
CONTROLS = ["taught", "reworded", "near_miss_answered", "everyday_changed"]
means = summary.means(["use", *KINDS, "prose", *CONTROLS, "time_ratio"])

# %% [markdown]
# ## Uses, and what they cost

# %%
shown = {"use": "share of uses right", "near_miss_answered": "near misses given the taught answer"}
lines = {"use": ("target", 0.8), "near_miss_answered": ("limit", 0.15)}
plots.dots(summary.runs, {name: label for name, label in shown.items() if name in means}, summary.colours, lines)
show(means.T.rename(index=in_words).round(2))

# %% [markdown]
# ## Targets for reading

# %%
goals, answer = [], ""
if summary.has("reading"):
    ours = means.loc["reading"].dropna()
    limits = {"use": 0.8, "yesno": 0.7, "near_miss_answered": 0.15, "everyday_changed": 0, "time_ratio": 1.5}
    for name in (name for name in limits if name in ours):
        is_floor = name in ("use", "yesno")
        met = ours[name] >= limits[name] if is_floor else ours[name] <= limits[name]
        goal = f"{in_words(name)} {'at least' if is_floor else 'at most'} {limits[name]}"
        goals.append((goal, f"{ours[name]:.2f}", bool(met)))
    if summary.has("retrieval"):
        errors, theirs = 1 - ours.use, 1 - means.use["retrieval"]
        goals.append(("half of retrieval's errors", f"{errors:.2f} against {theirs:.2f}", bool(errors <= theirs / 2)))
    for name in ("taught", "reworded") if summary.has("slots") else ():
        if name in ours:
            alone = means[name]["slots"]
            goals.append((f"{name} no worse", f"{ours[name]:.2f} against {alone:.2f}", bool(ours[name] >= alone)))
    answer = targets(goals)

# %% [markdown]
# ## Runs

# %%
summary.every_run()
shares = ", ".join(f"{arm} {share:.0%}" for arm, share in means.use.items())
summary.verdict(f"Uses that are right: {shares}.", answer)
