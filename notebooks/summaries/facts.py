# %% [markdown]
# # Can a frozen language model be taught facts, and stay itself?
#
# `recall` and `paraphrase` are the shares of taught and of reworded prompts that get the answer. `unrelated` and
# `same_subject` are the shares of other prompts whose output does not change. All come from free greedy generation.

# %% tags=["parameters"]
folder = "../../reports/reference/facts"

# %%
from kvmem import plots
from kvmem.studies.run import say, show
from kvmem.studies.summary import Summary, targets

summary = Summary(folder)
runs, means = summary.runs, summary.means(["n_facts", *summary.headline, "forward_passes", "peak_mb"])

# %% [markdown]
# ## Scores

# %%
show(means.T)
if means.n_facts.nunique() > 1:
    say("The slower arms were taught fewer facts, which makes their task easier.")
if len(runs) > 1:
    plots.dots(runs, summary.headline, summary.colours, {"perplexity_ratio": ("bare model", 1)})
    summary.differences([(arm, "written") for arm in summary.arms if arm != "written"], summary.headline[:4])

# %% [markdown]
# ## Targets for `written`
#
# They were set for 1,000 ZsRE facts. With few facts, fixed costs weigh on the teaching time.

# %%
least = {"recall": 0.99, "paraphrase": 0.85, "unrelated": 0.99, "same_subject": 0.8}
most = {"perplexity_ratio": 1.005, "forward_passes": 10}
own = means.loc["written"].dropna() if summary.has("written") else {}
met = targets(
    [
        (f"{name} at least {bound}", f"{own[name]:.3f}", own[name] >= bound)
        for name, bound in least.items()
        if name in own
    ]
    + [
        (f"{name} at most {bound}", f"{own[name]:.3f}", own[name] <= bound)
        for name, bound in most.items()
        if name in own
    ]
)

# %% [markdown]
# ## Paraphrase against same subject

# %%
if len(curve := summary.tables("trade_off")):
    plots.trade_off(curve.groupby("threshold")[["same_subject", "paraphrase"]].mean(), own)
else:
    say("This needs arm written, and facts with both of those columns.")

# %% [markdown]
# ## Runs
#
# A run's report shows answers before and after, and every miss with its reason. The written memory is saved in its
# run's folder, such as `runs/written-seed0/memory`. Reference runs on public data use ZsRE (Levy et al. 2017;
# rephrasings by De Cao et al. 2021; unrelated questions from Kwiatkowski et al. 2019), CounterFact (Meng et al. 2022)
# and WikiText-2 (Merity et al. 2016).

# %%
summary.every_run()
summary.verdict(*runs.drop_duplicates("arm").verdict)
