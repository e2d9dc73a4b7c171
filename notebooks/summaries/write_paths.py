# %% [markdown]
# # When does each write mode write, where, and what?
#
# Each mode under the drafted write rule, and under the repaired one. A cosine of 1 between writes means that they
# all store the same vector.

# %% tags=["parameters"]
folder = "../../reports/reference/write-paths"

# %%
from kvmem import plots
from kvmem.studies.run import show
from kvmem.studies.summary import Summary, in_words

summary = Summary(folder)
rates, writing = summary.means(["writes_per_tick"]).writes_per_tick, summary.runs[summary.runs.n_writes > 0]

# %% [markdown]
# ## Every seed

# %%
panels = {
    "slots_written": "slots written, drafted rule",
    "slots_written_repaired": "slots written, repaired rule",
    "payload_cosine": "cosine between writes, drafted rule",
    "payload_cosine_repaired": "cosine between writes, repaired rule",
}
lines = {name: ("all", 16) if name.startswith("slots") else ("all the same", 1) for name in panels}
plots.dots(summary.runs, panels, summary.colours, lines)
show(summary.means(summary.headline).rename(columns=in_words))
summary.differences([("sense_only", "train_only"), ("both", "train_only")], ["slots_written", "slots_written_repaired"])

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
