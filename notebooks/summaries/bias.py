# %% [markdown]
# # Is the key bias why attention is uniform?
#
# The drafted memory, trained with its key bias, without it, and with it zeroed at the start. If the bias were the
# cause, the last two would leave the uniform line.

# %% tags=["parameters"]
folder = "../../reports/reference/bias"

# %%
import math

from kvmem import plots
from kvmem.studies.run import show
from kvmem.studies.summary import Summary, in_words

summary = Summary(folder)
runs, uniform = summary.runs, ("uniform", math.log(16))

# %% [markdown]
# ## The bias changes how keys look, and nothing else

# %%
panels = {
    "attn_entropy_mean": "attention entropy after training (nats)",
    "keys_pair_sim_with_bias_before": "cosine between keys, at the start",
    "slot_diversity": "slot diversity after training",
}
plots.dots(runs, panels, summary.colours, {"attn_entropy_mean": uniform})
shown = [
    "bias_over_content_ratio",
    "keys_pair_sim_with_bias",
    "cue_context_per_channel_std",
    "slot_diversity",
    "attn_entropy_mean",
]
show(summary.means(name + when for name in shown for when in ("_before", "")).rename(columns=in_words).T)
summary.differences([("bias_off", "bias_on"), ("bias_zeroed", "bias_on")], ["attn_entropy_mean", "slot_diversity"])

# %% [markdown]
# ## What does move attention
#
# Changes to an untrained memory; means over all runs.

# %%
effects = summary.tables("effects").groupby("change", sort=False)[["entropy (nats)", "slots used"]].mean()
show(effects)

# %% [markdown]
# ## Runs

# %%
summary.every_run()
innocent = runs.weight_change_without_bias.max() < 1e-12
summary.verdict(
    f"{'No' if innocent else 'It may be'}: a key bias moves no attention weight by more than "
    f"{runs.weight_change_without_bias.max():.0e}, and entropy is at least {runs.attn_entropy_mean.min():.4f} in every "
    f"run (uniform: {uniform[1]:.4f}).",
    "The causes are tiny scores and alike queries: with cosine scores and centred queries without a bias, "
    f"{effects['slots used'].iloc[-1]:.0f} of 16 slots are read, "
    f"against {effects['slots used'].iloc[0]:.0f} as drafted.",
)
