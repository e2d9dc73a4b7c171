# %% [markdown]
# # Is the key bias why attention is uniform?
#
# An agent's slot memory read the same thing for every input. Its specification blames the bias of the key projection,
# which is nine times longer than what the slots contribute, and prescribes removing it.
#
# **Prediction.** The symptoms will reproduce, and removing the bias will change nothing. A slot's score is
# q·(W m + b) = q·W m + q·b. The last term is the same for every slot, and a softmax ignores what all its inputs share.

# %% tags=["study"]
STUDY = "bias"
ARMS = {
    "bias_on": {"key_bias": "default"},
    "bias_off": {"key_bias": "none"},  # the specification's option A1
    "bias_zeroed": {"key_bias": "zeroed"},  # its option A2
}
SEEDS = [42, 43, 44]
HEADLINE = ["attn_entropy_mean", "bias_over_content_ratio_before", "slot_diversity", "weight_change_without_bias"]
LEAST = {"p0_episodes": 1, "p1_episodes": 1}

# %% tags=["parameters"]
arm = "bias_on"
seed = 42
p0_episodes = 20
p1_episodes = 40

# %%
import copy
import math
from dataclasses import replace

import pandas as pd
import torch

import kvmem
from kvmem import plots
from kvmem.agent.testbed import Trainer, build_agent, cue_reads, held_out_states, measure
from kvmem.agent.worlds import make_worlds
from kvmem.diagnosis.metrics import entropy
from kvmem.memory.addressing import dot_scores
from kvmem.studies.run import say, show

run = kvmem.Run(globals())

# %% [markdown]
# ## The symptoms
#
# A random walker learns to predict a grid world. Its memory is the drafted one and is never written, so only gradients
# move the slots. We measure it on held-out states before training, after phase P0 (prediction and terrain losses)
# and after P1 (an action loss too). `published` is the original project's run (REE, Daniel Golden, Latent Fields).

# %%
worlds = make_worlds()
design = replace(kvmem.DRAFTED, **run.settings)
agent = build_agent(worlds[0], seed, design=design)
trainer = Trainer(agent, worlds, seed, run.size(p0_episodes, 2))

stages = {"before": measure(agent, held_out_states(agent, worlds, seed))}
with kvmem.watch(agent.context_memory) as watcher:
    for phase, episodes in enumerate([p0_episodes, p1_episodes]):
        trainer.train(until=trainer.episodes + run.size(episodes, 2))
        states = held_out_states(agent, worlds, seed)
        stages[f"after P{phase}"] = measure(agent, states)

published = {  # run EXQ-477 of the original project, with the bias
    "bias_over_content_ratio": (9.88, 3.41, 4.24),
    "keys_pair_sim_with_bias": (0.990, 0.991, 0.991),
    "keys_pair_sim_content_only": (0.002, 0.880, 0.816),
    "cue_context_per_channel_std": (2.9e-8, 9.5e-8, 7.5e-8),
    "slot_diversity": (0.999, 0.135, 0.203),
    "attn_entropy_mean": (2.7726, 2.7726, 2.7726),
    "scores_range_mean": (0.0034, 0.0066, 0.0061),
}
theirs = pd.DataFrame(published, index=list(stages)).T
show(pd.concat({"here": pd.DataFrame(stages).loc[list(published)], "published": theirs}, axis=1))

# %% [markdown]
# ## Take the bias away
#
# In float64, compare the trained memory's attention with its key bias, with none, and with one 100 times as long as a
# key. If the bias mattered, the weights would move, and it would receive a gradient.

# %%
queries, keys = (part.detach().double() for part in agent.context_memory.address(states[:, 32:]))
content = agent.context_memory.memory.detach().double() @ agent.context_memory.key_proj.weight.detach().double().T
huge_bias = (100 * content.std() * torch.randn(128, dtype=torch.float64)).requires_grad_()
own_bias = (keys - content).mean(0)


def attention(bias):
    return dot_scores(queries, content + bias).softmax(-1)


change = max((attention(bias) - attention(0)).abs().max().item() for bias in (own_bias, huge_bias))
gradient = torch.autograd.grad(attention(huge_bias)[:, 0].sum(), huge_bias)[0].abs().max().item()
assert change < 1e-12 and gradient < 1e-12
say(f"No weight moves by more than {change:.0e}, and the bias's gradient is at most {gradient:.0e}: rounding.")

# %% [markdown]
# ## What does move attention
#
# Two things are wrong, and neither is the bias: scores span a few thousandths, and the encoder gives nearly the same
# query for every state. We change one thing at a time in a memory that has not been trained. The *query's* bias does
# matter, since it undoes the centring; the repaired design's tied basis has none.

# %%
changes = {
    "as drafted": {},
    "no key bias": {"key_bias": "none"},
    "slots of std 1": {},
    "centred queries": {"centre": True},
    "cosine scores": {"cosine": True, "key_bias": "none"},
    "centred and cosine": {"centre": True, "cosine": True, "key_bias": "none"},
    "the same, no query bias": {"centre": True, "cosine": True, "key_bias": "none", "tied": True},
}
effects = {}
for name, repair in changes.items():
    probe = copy.deepcopy(agent)
    probe.context_memory = build_agent(worlds[0], seed, design=replace(design, **repair)).context_memory
    probe.context_memory.observe(states)
    if name == "slots of std 1":
        probe.context_memory.memory.data *= 100
    scores = dot_scores(*probe.context_memory.address(states[:, 32:])).detach()
    effects[name] = {
        "entropy (nats)": entropy(scores.softmax(-1)).mean().item(),
        "slots used": len(scores.argmax(-1).unique()),
    }
effects = pd.DataFrame(effects).T
run.save_table("effects", effects.reset_index(names="change"))

with plots.figure(2, size=(5, 2.8)) as panels:
    lines = [("uniform", math.log(16)), ("all", 16)]
    for axes, column, (label, value) in zip(panels, effects, lines, strict=True):
        effects[column][::-1].plot.barh(ax=axes, xlabel=f"{column}; dashed: {label}")
        axes.axvline(value, color="0.4", linestyle="--", linewidth=1)

# %% [markdown]
# ## Diagnosis

# %%
watcher.check(trainer.ticks, **cue_reads(agent, states))
watcher.report()

# %% [markdown]
# ## Result

# %%
last, repaired = stages["after P1"], effects.iloc[-1]
run.finish(
    last
    | {f"{name}_before": stages["before"][name] for name in published}
    | {"weight_change_without_bias": change, "entropy_centred_and_cosine": repaired["entropy (nats)"]},
    f"Attention entropy is {last['attn_entropy_mean']:.4f} (uniform: {math.log(16):.4f}), and a key bias moves no "
    f"weight by more than {change:.0e}. Centred queries without a bias, scored by cosine, give entropy "
    f"{repaired['entropy (nats)']:.2f} over {repaired['slots used']:.0f} slots.",
)
