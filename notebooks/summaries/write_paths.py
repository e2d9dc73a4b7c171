# %% [markdown]
# # When does each write mode write, where, and what?
#
# Each mode under the drafted write rule, and under the repaired one. A payload cosine of 1 means that every write
# stores the same vector.

# %% tags=["parameters"]
folder = "../../reports/reference/write-paths"

# %%
from kvmem import plots
from kvmem.studies.run import show
from kvmem.studies.summary import Summary

summary = Summary(folder)
rates, writing = summary.means(["writes_per_tick"]).writes_per_tick, summary.runs[summary.runs.n_writes > 0]

# %% [markdown]
# ## Every seed

# %%
plots.dots(
    summary.runs,
    summary.headline,
    summary.colours,
    dict.fromkeys(["slots_written", "slots_written_repaired"], ("all", 16)),
)
show(summary.means(summary.headline))
summary.differences([("sense_only", "train_only"), ("both", "train_only")], summary.headline[1:])

# %% [markdown]
# ## Runs

# %%
summary.every_run()
sentences = ["Waking writes a tick: " + ", ".join(f"{arm} {rate:.1f}" for arm, rate in rates.items()) + "."]
if len(writing):
    sentences.append(
        f"Drafted writes store vectors of cosine {writing.payload_cosine.mean():.4f}, and in "
        f"{(writing.slots_written == 1).sum()} of {len(writing)} runs one slot takes them all. Repaired writes have "
        f"cosine {writing.payload_cosine_repaired.mean():.2f} and reach "
        f"{writing.slots_written_repaired.mean():.0f} slots."
    )
summary.verdict(*sentences)
