# %% [markdown]
# # Can a frozen language model be taught facts, and be right or silent?
#
# `recall` and `paraphrase` are the shares of taught and of reworded prompts that get the answer, by free greedy
# generation. The shares that end in `_answered` are of prompts that should have been left alone. Arm `written` puts
# each fact in a slot, `trained` trains a slot memory's addresses, and `lora` fine-tunes.

# %% tags=["parameters"]
folder = "../../reports/reference/facts"

# %%
from kvmem import plots
from kvmem.studies.run import say, show
from kvmem.studies.summary import Summary, in_words, targets

summary = Summary(folder)
further = ["everyday_answered", "paraphrase_wrong", "perplexity_ratio", "seconds_per_fact", "forward_passes", "peak_mb"]
runs, means = summary.runs, summary.means(["n_facts", *summary.headline, *further])

# %% [markdown]
# ## Scores

# %%
show(means.rename(columns=in_words).T)
if means.n_facts.nunique() > 1:
    say("The slower arms were taught fewer facts, which makes their task easier.")
if runs.seed.nunique() > 1:
    summary.differences([(arm, "written") for arm in summary.arms if arm != "written"], summary.headline)

# %% [markdown]
# ## Targets for `written`
#
# With few facts, fixed costs weigh on the teaching time.

# %%
own = means.loc["written"].dropna() if summary.has("written") else {}
# Files with hard near misses have the lower target for rewordings.
least = {"recall": 0.99, "paraphrase": 0.8 if "near_miss_answered" in own else 0.85}
most = {
    "near_miss_answered": 0.05,
    "same_subject_answered": 0.05,
    "unrelated_answered": 0.01,
    "everyday_answered": 0,
    "perplexity_ratio": 1.005,
}
rows = [
    (f"{name} at least {least[name]}", f"{own[name]:.3f}", own[name] >= least[name]) for name in least if name in own
]
rows += [(f"{name} at most {most[name]}", f"{own[name]:.3f}", own[name] <= most[name]) for name in most if name in own]
if rows:
    bad_news = targets(rows)
else:
    bad_news = "Arm written was not run."
    say("Not run.")

# %% [markdown]
# ## Rewordings against near misses
#
# Each line sweeps one method's own setting, and a large dot marks where it runs by default.

# %%
if len(curves := summary.tables("trade_off")):
    # Each run draws the lookups, and `written` may draw LoRA; the first arm to draw a method has the most facts.
    curves = curves[curves.arm == curves.groupby("method").arm.transform("first")]
    plots.trade_off(curves, curves.against.iloc[0])
else:
    say("Not run: this needs facts with both rewordings and prompts that must not be answered.")

# %% [markdown]
# ## By kind of prompt

# %%
if len(kinds := summary.tables("kinds")):
    table = kinds.pivot_table("answered", ["measure", "kind", "prompts"], "arm", sort=False)
    show(table.add_prefix("answered by ").reset_index(), index=False)

# %% [markdown]
# ## Runs
#
# The report of a run that you make lists its misses with their reasons, and its folder holds the written memory, such
# as `runs/written-seed0/memory`. Reference runs on public data use ZsRE (Levy et al. 2017; rephrasings by De Cao et al.
# 2021; unrelated questions from Kwiatkowski et al. 2019), QAEdit ("The Mirage of Model Editing", 2025), CounterFact
# (Meng et al. 2022) and WikiText-2 (Merity et al. 2016). All other sets are model-written.

# %%
summary.every_run()
answer = ""
if summary.has("written") and own["recall"] >= least["recall"]:
    worst = own.filter(regex="_answered$|_wrong$").max()  # the commonest way of being neither right nor silent
    if worst == 0:
        answer = "Yes."
    elif worst > 0:
        answer = "Mostly." if worst <= 0.1 else "Often not."
summary.verdict(answer, *runs.drop_duplicates("arm").verdict, bad_news)
