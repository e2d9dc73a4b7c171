# %% [markdown]
# # Can training give each fact its own slot?
#
# One architecture, trained as experiment 005 (`baseline`), as experiment 006 (`recipe`), as 006 without each of its
# three ingredients, and with a loss on the addresses (`addressed`). High recall alone proves little: the layers above
# can decode any vector that the memory adds, so look at the slots and at perplexity.

# %% tags=["parameters"]
folder = "../../reports/reference/anti-collapse"

# %%
import torch

from kvmem import plots
from kvmem.diagnosis.metrics import contingency
from kvmem.studies.run import show
from kvmem.studies.summary import Summary, targets

summary = Summary(folder)
runs, access = summary.runs, summary.tables("access")

# %% [markdown]
# ## Every seed

# %%
lines = {
    "slots_used": ("one a fact", access.fact_id.nunique()),
    "top_weight": ("uniform", 1 / 128),
    "perplexity_ratio": ("bare model", 1),
}
plots.dots(runs, summary.headline, summary.colours, lines)
means = summary.means(
    [*summary.headline, "unrelated", "fact_slot_information", "fact_slot_information_shuffled", "collapse_epoch"]
)
show(means.T)
show(summary.findings().to_frame("diagnosis"))

# %% [markdown]
# ## Which slot each fact reads
#
# Each fact's two training wordings at the last probe, for each arm's first seed.

# %%
with plots.figure(len(summary.arms), size=(3.8, 2.7)) as panels:
    for axes, arm in zip(panels, summary.arms, strict=True):
        probe = access[access.arm == arm].query("seed == seed.min()").query("epoch == epoch.max()")
        counts = contingency(torch.tensor(probe.fact_id.values), torch.tensor(probe.slot.values), 128)
        plots.heat_map(axes, counts, "fact", "slot", arm)

# %% [markdown]
# ## By epoch
#
# Recall here is the share of prompts whose answer tokens are each the likeliest.

# %%
plots.curves(summary.tables("history"), "epoch", ["slots_used", "score_margin", "recall"], summary.colours, lines)

# %% [markdown]
# ## Targets for `addressed`, on every seed

# %%
own, rows = summary.of("addressed"), []
if len(own):
    for name, least in [("recall", 0.97), ("slots_used", 22), ("address_stability", 0.95)]:
        rows.append((f"{name} at least {least}", f"at least {own[name].min():.3g}", own[name].min() >= least))
    worst = (own.perplexity_ratio - 1).abs().max()
    rows.append(("perplexity within 1% of the bare model's", f"within {worst:.2%}", worst <= 0.01))
met = targets(rows)

# %% [markdown]
# ## Paired differences

# %%
summary.differences(
    [(arm, "recipe") for arm in summary.arms if arm != "recipe"], ["recall", "slots_used", "address_stability"]
)

# %% [markdown]
# ## Runs
#
# The reference runs measure perplexity on WikiText-2 (Merity et al. 2016).

# %%
summary.every_run()
summary.verdict(
    *(
        f"{arm}: recall {row.recall:.2f}, unseen wording {row.paraphrase:.2f}, slots used {row.slots_used:.3g}, "
        f"perplexity × {row.perplexity_ratio:#.4g}."
        for arm, row in means.iterrows()
        if not arm.startswith("no_") or len(means) < 4
    ),
    f"addressed meets {met.met.sum()} of {len(met)} targets." if len(met) else "",
)
