# %% [markdown]
# # Can training give each fact its own slot?
#
# A memory of 128 slots in a frozen language model is trained to answer questions. `baseline` trains on the answers
# alone (experiment 005), `recipe` adds three remedies for collapse (experiment 006), and each `no_…` arm lacks one of
# them. The `addressed` arms train the addresses first: `addressed_by_token` with the query as specified, and
# `addressed` with one that reads the whole line. A run's report, under Runs below, explains each.
#
# High recall alone proves little, since the layers above can decode any vector that the memory adds. Look at the
# slots, and at what happens to other text.

# %% tags=["parameters"]
folder = "../../reports/reference/anti-collapse"

# %%
from kvmem import plots
from kvmem.studies.run import say, show
from kvmem.studies.summary import Summary, in_words, targets

summary = Summary(folder)
runs, access = summary.runs, summary.tables("access")
n_facts = access.fact_id.nunique()

# %% [markdown]
# ## Every seed
#
# `everyday` is the share of 80 shipped questions, never trained on, whose replies are unchanged. They also stand in for
# `unrelated` if the facts come with none.

# %%
PANELS = {
    "slots_used": "slots used",
    "unrelated": "unrelated questions unchanged",
    "recall": "taught prompts answered",
    "paraphrase": "unseen wordings answered",
    "same_subject": "same-subject questions unchanged",
    "perplexity_ratio": "perplexity ÷ the bare model's",
}
lines = {
    "slots_used": ("one a fact", n_facts),
    "unrelated": ("target", 0.9),
    "recall": ("target", 0.97),
    "perplexity_ratio": ("bare model", 1),
}
plots.dots(runs, {name: label for name, label in PANELS.items() if name in runs}, summary.colours, lines)
further = ["everyday", "near_miss", "address_stability", "top_weight", "fact_slot_information", "collapse_epoch"]
means = summary.means([*PANELS, *further])
show(means.rename(columns=in_words))
show(summary.findings().to_frame("diagnosis (runs)"))

# %% [markdown]
# ## Which slot each fact reads
#
# At the end of each arm's first seed, for up to 24 facts. A diagonal is a slot a fact, and a column is a collapse.

# %%
with plots.figure(len(summary.arms), columns=3, size=(3.6, 3.4)) as panels:
    for axes, arm in zip(panels, summary.arms, strict=True):
        plots.slot_map(axes, access[access.arm == arm].query("seed == seed.min()").query("epoch == epoch.max()"), arm)

# %% [markdown]
# ## By epoch

# %%
labels = {"slots_used": "slots used", "score_margin": "top score − second", "recall": "answers that are likeliest"}
plots.curves(summary.tables("history"), "epoch", labels, summary.colours, {"slots_used": lines["slots_used"]})

# %% [markdown]
# ## Targets for `addressed`, on its worst seed

# %%
own, bad_news = summary.of("addressed"), "Arm addressed was not run."
if len(own):
    least = {"recall": 0.97, "slots_used": n_facts, "unrelated": 0.9}
    if not summary.about["settings"].get("facts"):  # these need the shipped facts' further wordings
        least |= {"everyday": 0.9, "address_stability": 0.95, "paraphrase": 0.65}
    rows = [
        (f"{in_words(name)} at least {bound}", f"{own[name].min():.3g}", own[name].min() >= bound)
        for name, bound in least.items()
    ]
    worst = (own.perplexity_ratio - 1).abs().max()
    bad_news = targets([*rows, ("perplexity within 1% of the bare model's", f"{worst:.2%}", worst <= 0.01)])
    bad_news = f"For arm addressed: {bad_news[0].lower()}{bad_news[1:]}"
else:
    say("Not run.")

# %% [markdown]
# ## Paired differences

# %%
summary.differences([(arm, "recipe") for arm in summary.arms if arm != "recipe"], ["slots_used", "unrelated"])

# %% [markdown]
# ## Runs
#
# A run that you make saves its memory in its folder, as `memory.safetensors`. The reference runs measure perplexity on
# WikiText-2 (Merity et al. 2016). Their variants use ZsRE (Levy et al. 2017; rephrasings by De Cao et al. 2021;
# unrelated questions from Kwiatkowski et al. 2019).

# %%
summary.every_run()
NAMES = {
    "addressed": "training the addresses, with a query that reads the whole line,",
    "addressed_by_token": "training them with the specified query",
    "recipe": "the anti-collapse recipe",
    "baseline": "training on the answers alone",
}
has_own_slots = (means.slots_used == n_facts) & (means.top_weight > 0.5)
sentences = ["Yes." if has_own_slots.any() else "Not in the arms that were run."]
for arm in [arm for arm in NAMES if summary.has(arm)] or summary.arms:
    row, name = means.loc[arm], NAMES.get(arm, f"arm {arm}").capitalize()
    parts = [f"puts {n_facts} facts in {row.slots_used:.3g} of 128 slots"]
    if has_own_slots[arm]:
        parts.append(f"recalls {row.recall:.0%}")
        parts += [f"answers {row.paraphrase:.0%} of unseen wordings"] if "paraphrase" in row else []
    outcome = "" if has_own_slots[arm] else " fails: it"
    sentences.append(f"{name}{outcome} {', '.join(parts)}, and changes {1 - row.unrelated:.0%} of unrelated questions.")
if summary.has("addressed"):
    row = means.loc["addressed"]
    for measure, name in [("same_subject", "other questions on a taught subject"), ("near_miss", "near misses")]:
        if measure in row:
            bad_news += f" But it changes {1 - row[measure]:.0%} of {name}."
    if not {"paraphrase", "same_subject", "near_miss"} & set(row.index):
        bad_news += " Rewordings and near misses, where it fails most, were not run: the file has none."
summary.verdict(*sentences, bad_news)
