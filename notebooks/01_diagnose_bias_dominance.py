# %% [markdown]
# # Is the key bias why attention is uniform?
#
# An agent had a memory of 16 slots, and it read the same thing whatever the agent saw. Nothing crashed, and the loss
# fell as usual. The project that found this (REE, by Daniel Golden of Latent Fields) blamed the bias of the key
# projection, which is nine times longer than what the slots contribute, and its *specification* prescribed removing it.
#
# This notebook builds that memory, which we call the *drafted* one, and reproduces the failure. It then tests the
# bias, finds two other causes, and repairs reading. Notebook 02 does the same for writing.

# %% tags=["study"]
STUDY = "bias"
ARMS = {
    "bias_on": {"key_bias": "default"},
    "bias_off": {"key_bias": "none"},
    "bias_zeroed": {"key_bias": "zeroed"},  # zero at first, and free to learn
}
SEEDS = [42, 43, 44]
HEADLINE = ["attn_entropy_mean", "bias_over_content_ratio_before", "slot_diversity", "weight_change_without_bias"]
LEAST = {"p0_episodes": 1, "p1_episodes": 1}

# %% tags=["parameters"]
arm = "bias_on"
seed = 42
p0_episodes = 20  # the first phase of training
p1_episodes = 40  # the second, with an action loss too

# %%
import math
from dataclasses import replace

import pandas as pd
import torch
from torch.nn import functional as F
from tqdm.auto import trange

import kvmem
from kvmem import plots
from kvmem.agent.networks import LATENT
from kvmem.agent.testbed import Trainer, build_agent, cue_reads, held_out_states, measure
from kvmem.agent.worlds import make_worlds
from kvmem.diagnosis.metrics import entropy, pair_cosine, slot_diversity
from kvmem.memory.addressing import SlotMemory, cosine_scores, dot_scores
from kvmem.studies.run import say, show, source

run = kvmem.Run(globals())
worlds, design = make_worlds(), replace(kvmem.DRAFTED, **run.settings)

# %% [markdown]
# ## What a slot memory is
#
# A slot memory is a table of $N$ vectors $m_i$, the *slots*, which is read by resemblance and not by index. An input
# $x$ becomes a query $q$, each slot offers a key $k_i$, and a softmax turns their products into weights:
#
# $$q = W_q\, x + b_q, \qquad k_i = W_k\, m_i + b_k$$
#
# $$w_i = \operatorname{softmax}_i\left(\frac{q \cdot k_i}{\sqrt d}\right)$$
#
# The read is a projection of $\sum_i w_i m_i$. It can say something about $x$ only if $w$ changes with $x$. Two numbers
# tell us whether it does. The *entropy* $-\sum_i w_i \log w_i$ is 0 when one slot is picked, and $\log N$ when all are
# weighted alike. *Slots used* counts the slots that win for some input. We want the first low and the second high.

# %%
source(dot_scores, SlotMemory.attend)

# %% [markdown]
# The agent walks at random in two small grid worlds, one safe and one dangerous. An encoder turns what it senses into
# a *state* of 64 numbers: 32 for its body, and 32 for the world. The world's half is the *cue*, with which it reads: it
# is the $x$ above. One step of a walk is a *tick*. Here is what an untrained memory makes of states from walks that
# training will never see.

# %%
untrained = build_agent(worlds[0], seed, design=design)
first_states = held_out_states(untrained, worlds, seed)


@torch.no_grad()
def weights_of(memory, states):
    return memory.attend(*memory.address(states[:, LATENT:]))


# %% tags=["folded"]
def draw_attention(axes, weights, title):
    plots.heat_map(axes, weights[:120].T, "slot", "step of a walk", title, most=1)


first_weights = weights_of(untrained.context_memory, first_states)
with plots.figure(size=(4.6, 2.4)) as (axes,):
    draw_attention(axes, first_weights, "attention weight, before training")
say(
    f"The picture is blank because every weight lies between {first_weights.min():.4f} and {first_weights.max():.4f}, "
    f"and 1/16 is {1 / 16}. That is normal at the start. The question is whether training changes it."
)

# %% [markdown]
# ## Training
#
# Three heads use the memory. A predictor guesses the next 20 states of a stretch that is replayed from a buffer of
# recent ones, from the first state and a read. A terrain head says how near a hazard is. After a first phase, P0, comes
# P1, in which an action head also learns a fixed function of the cue and the action. Each is a mean squared error:
#
# $$\mathcal L = \mathcal L_\text{predict} + 0.1\, \mathcal L_\text{terrain} + 0.5\, \mathcal L_\text{action}$$


# %%
def loss(agent, tick):
    total = agent.compute_e1_prediction_loss()
    action_bias, terrain = agent.cue_outputs(tick.state)
    total = total + 0.1 * F.mse_loss(terrain, tick.terrain_target)
    if tick.episode >= run.size(p0_episodes, 2):
        total = total + 0.5 * F.mse_loss(action_bias, tick.action_target())
    return total


# %% [markdown]
# An episode is the same loop in notebooks 01, 02 and 04, so it lives in the package and is given the loss. The
# world changes every 5 episodes. Nothing writes to the memory here: only gradients move the slots.

# %%
source(Trainer.live)


# %%
def train(design):
    agent = build_agent(worlds[0], seed, design=design)
    trainer, curve = Trainer(agent, loss, seed), []
    stages = {"before": measure(agent, held_out_states(agent, worlds, seed))}
    with kvmem.watch(agent.context_memory) as watcher:
        for phase, episodes in [("P0", p0_episodes), ("P1", p1_episodes)]:
            for _ in trange(run.size(episodes, 2), desc=phase, leave=False):
                trainer.live(worlds[trainer.episodes // 5 % 2])
                diversity = slot_diversity(agent.context_memory.memory)
                curve.append((trainer.episodes, agent.compute_e1_prediction_loss().item(), diversity))
            states = held_out_states(agent, worlds, seed)
            stages[f"after {phase}"] = measure(agent, states)
    watcher.check(trainer.ticks, **cue_reads(agent, states))
    return agent, states, stages, pd.DataFrame(curve, columns=["episode", "loss", "diversity"]), watcher.report()


agent, states, stages, curve, report = train(design)
run.done("train")

# %% [markdown]
# ## The symptoms
#
# *Diversity* is 1 minus the mean cosine between slots: about 1 for random slots, and 0 when all are equal.

# %% tags=["folded"]
last = stages["after P1"]
with plots.figure(3, size=(4.6, 2.4)) as (falling, merging, attention):
    falling.plot(curve.episode, curve.loss)
    falling.set(xlabel="episode", ylabel="prediction loss", ylim=0)
    merging.plot(curve.episode, curve.diversity)
    merging.set(xlabel="episode", ylabel="slot diversity", ylim=(0, 1.15))
    plots.reference(merging, "random slots", 1)
    draw_attention(attention, weights_of(agent.context_memory, states), "attention weight, after training")
say(
    f"The prediction loss goes from {curve.loss.iloc[0]:.2g} to {curve.loss.iloc[-1]:.2g}, and gives no warning. Yet "
    f"entropy ends at {last['attn_entropy_mean']:.4f}, where uniform is {math.log(16):.4f}, and diversity goes from "
    f"{stages['before']['slot_diversity']:.2f} to {last['slot_diversity']:.2f}."
)

# %% [markdown]
# The second symptom follows from the first. Through the read $r = \sum_i w_i m_i$, a slot's gradient is
#
# $$\frac{\partial \mathcal L}{\partial m_i} = w_i\, \frac{\partial \mathcal L}{\partial r}$$
#
# With equal weights, every slot takes the same step, again and again, until what they share outweighs how they began.
# Equal slots then keep the weights equal, so training deepens the fault. Beside our figures are those of the original
# project's run EXQ-477, which had the bias.

# %% tags=["folded"]
PUBLISHED = {
    "bias_over_content_ratio": (9.88, 3.41, 4.24),
    "keys_pair_sim_with_bias": (0.990, 0.991, 0.991),
    "keys_pair_sim_content_only": (0.002, 0.880, 0.816),
    "cue_context_per_channel_std": (2.9e-8, 9.5e-8, 7.5e-8),
    "slot_diversity": (0.999, 0.135, 0.203),
    "attn_entropy_mean": (2.7726, 2.7726, 2.7726),
    "scores_range_mean": (0.0034, 0.0066, 0.0061),
}
MEANINGS = {
    "bias_over_content_ratio": "key bias ÷ the rest of a key, in length",
    "keys_pair_sim_with_bias": "cosine between keys",
    "keys_pair_sim_content_only": "the same, without the bias",
    "cue_context_per_channel_std": "how much the read varies",
    "slot_diversity": "slot diversity",
    "attn_entropy_mean": "attention entropy",
    "scores_range_mean": "top score − lowest",
}
theirs = pd.DataFrame(PUBLISHED, index=list(stages)).T
both = pd.concat({"here": pd.DataFrame(stages).loc[list(PUBLISHED)], "published": theirs}, axis=1)
show(both.rename(index=MEANINGS))

# %% [markdown]
# ## The accused: the key bias
#
# The case against $b_k$ looks strong. It is so long that all keys point the same way, and alike keys sound like alike
# scores. But split a score in two:
#
# $$q \cdot k_i = q \cdot W_k\, m_i + q \cdot b_k$$
#
# The last term has no $i$ in it. It lifts every slot's score by the same amount, and a softmax ignores what all its
# inputs share. We can test that. In float64, compare attention with the memory's own bias, with none, and with one 100
# times as long as a key. If the bias mattered, the weights would move, and it would receive a gradient.

# %%
memory = agent.context_memory
queries, keys = (part.detach().double() for part in memory.address(states[:, LATENT:]))
content = F.linear(memory.memory.double(), memory.key_proj.weight.double()).detach()
own_bias = (keys - content).mean(0)
direction = torch.randn(128, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
huge_bias = (100 * content.std() * direction).requires_grad_()


def attention_with(bias):
    return dot_scores(queries, content + bias).softmax(-1)


change = max((attention_with(bias) - attention_with(0)).abs().max().item() for bias in (own_bias, huge_bias))
(gradient,) = torch.autograd.grad(attention_with(huge_bias)[:, 0].sum(), huge_bias)
assert change < 1e-12 and gradient.abs().max() < 1e-12
run.done("test the bias")

# %% tags=["folded"]
biases = {"no bias": (0, "o"), "a huge bias": (huge_bias.detach(), "x")}
with plots.figure(2, size=(4.6, 2.4)) as (lifted, same):
    for name, (bias, marker) in biases.items():
        lifted.plot(dot_scores(queries[:1], content + bias)[0], marker, label=name)
        same.plot(attention_with(bias)[0], marker, label=name)
    lifted.set(xlabel="slot", ylabel="score of one query", xticks=[0, 5, 10, 15])
    same.set(xlabel="slot", ylabel="attention weight", xticks=[0, 5, 10, 15])
    same.ticklabel_format(useOffset=False)
    lifted.legend()
say(
    f"The bias lifts all scores together. No weight moves by more than {change:.0e}, and the bias's gradient is at "
    f"most {gradient.abs().max():.0e}. That is rounding, so removing the bias cannot help."
)

# %% [markdown]
# ## Cause 1: the scores are tiny
#
# A softmax selects only when scores differ by a few units. Here both factors are small: slots start with a standard
# deviation of 0.01, and states are not much larger. So scores differ by thousandths. The repair `cosine` takes size out
# of the matter, and scores by direction alone, times a fixed sharpness $\beta = 9$:
#
# $$w_i = \operatorname{softmax}_i\left(\beta\, \frac{q \cdot k_i}{\lVert q \rVert\, \lVert k_i \rVert}\right)$$
#
# Under a cosine a key bias would matter, because it changes each key's length. So from here on there is none.

# %%
source(kvmem.ContextMemory.address)


# %%
def repaired_with(query_bias=True, slot_scale=1, **repairs):
    """An untrained memory with these repairs, which has seen the trained agent's states go by."""
    memory = build_agent(worlds[0], seed, design=replace(design, **repairs)).context_memory
    memory.observe(states)
    memory.memory.data *= slot_scale
    if not query_bias:
        memory.cue_query_proj.bias.data.zero_()
    return memory


def effect_of(memory):
    weights = weights_of(memory, states)
    return {"entropy (nats)": entropy(weights).mean().item(), "slots used": len(weights.argmax(-1).unique())}


sharp = repaired_with(key_bias="none", cosine=True)
assert effect_of(sharp)["entropy (nats)"] < effect_of(repaired_with())["entropy (nats)"] - 0.05

# %% tags=["folded"]
with plots.figure(size=(4.6, 2.4)) as (axes,):
    draw_attention(axes, weights_of(sharp, states), "attention weight, with cosine scores")
winners = weights_of(sharp, states).argmax(-1).bincount()
say(
    f"Entropy is now {effect_of(sharp)['entropy (nats)']:.2f}, but the picture has rows, and not steps: the favourite "
    f"slot wins {winners.max() / winners.sum():.0%} of all reads. Attention hardly depends on the state."
)

# %% [markdown]
# ## Cause 2: the queries are all alike
#
# A query is mostly a constant, with a little on top that depends on the input, and sharper scores just pick the slot
# that suits the constant. It has two sources, and both must go. One is the encoder, whose states differ little from
# their mean; the repair `centre` subtracts a running mean $\mu$, which forgets after about 50 states so as to follow an
# encoder that is still learning. The other is $b_q$. So a bias does matter after all, but it is the *query's*.
#
# $$\mu \leftarrow \mu + \frac{x - \mu}{\min(t,\, 50)}, \qquad q = W_q\,(x - \mu)$$

# %%
source(kvmem.ContextMemory.observe)

# %%
centred = repaired_with(key_bias="none", cosine=True, centre=True)
unbiased = repaired_with(key_bias="none", cosine=True, centre=True, query_bias=False)
stepwise = {"as drafted": sharp, "centred": centred, "centred, no query bias": unbiased}
queries_of = {name: each.address(states[:, LATENT:])[0].detach() for name, each in stepwise.items()}
query_cosines = [pair_cosine(each) for each in queries_of.values()]
assert query_cosines[2] < query_cosines[0] - 0.5

# %% tags=["folded"]
with plots.figure(2, size=(4.6, 2.4)) as (spread, attention):
    for name, each in queries_of.items():
        cosines = cosine_scores(each[::8], each[::8]).flatten().numpy()
        spread.hist(cosines, 41, range=(-1, 1.01), histtype="step", label=name, log=True)
    spread.set(xlabel="cosine between two states' queries", ylabel="pairs", xticks=[-1, -0.5, 0, 0.5, 1], ylim=(1, 1e7))
    plots.log_scale(spread)
    spread.set_yticks([1, 100, 10_000])
    spread.legend(loc="upper left")
    draw_attention(attention, weights_of(unbiased, states), "attention weight, with both causes gone")
say(
    f"The mean cosine between queries is {query_cosines[0]:.3f} as drafted, {query_cosines[1]:.3f} once centred, and "
    f"{query_cosines[2]:.2f} without the query's bias too. "
    f"Then {effect_of(unbiased)['slots used']} of 16 slots are read."
)

# %% [markdown]
# ## Which changes are needed
#
# Each row is an untrained memory, read with the same states. A repair must lower the entropy *and* use many slots.

# %%
CHANGES = {
    "as drafted": {},
    "no key bias": {"key_bias": "none"},
    "slots × 100": {"slot_scale": 100},
    "cosine": {"key_bias": "none", "cosine": True},
    "cosine, centred": {"key_bias": "none", "cosine": True, "centre": True},
    "cosine, no query bias": {"key_bias": "none", "cosine": True, "query_bias": False},
    "centred, no query bias": {"key_bias": "none", "centre": True, "query_bias": False},
    "all three": {"key_bias": "none", "cosine": True, "centre": True, "query_bias": False},
}
memories = {name: repaired_with(**repairs) for name, repairs in CHANGES.items()}
effects = pd.DataFrame({name: effect_of(each) for name, each in memories.items()}).T
run.done("compare the repairs")

# %% tags=["folded"]
run.save_table("effects", effects.reset_index(names="change"))
with plots.figure(2, size=(4.6, 2.6)) as panels:
    for axes, column, line in zip(panels, effects, [("uniform", math.log(16)), ("all", 16)], strict=True):
        plots.bars(axes, effects[column].to_dict(), column)
        plots.reference(axes, *line, upright=True)
enough = effects[(effects["entropy (nats)"] < math.log(16) - 0.1) & (effects["slots used"] >= 12)]
say(f"Attention leaves uniform and uses at least 12 slots with: {'; '.join(enough.index) or 'none of these'}.")

# %% [markdown]
# Even so, attention is soft, because a random slot resembles no query closely. It sharpens once the slots hold states,
# which is the business of notebook 02. There the query's bias goes as part of the repair `tied`.

# %% [markdown]
# ## Diagnosis
#
# `kvmem.watch` followed the training above. This is what it finds without being told any of this.

# %%
report

# %% [markdown]
# ## Result

# %% tags=["folded"]
last, repaired = stages["after P1"], effects.iloc[-1]
metrics = last | {f"{name}_before": stages["before"][name] for name in PUBLISHED}
metrics |= {"weight_change_without_bias": change, "entropy_centred_and_cosine": repaired["entropy (nats)"]}
run.finish(
    metrics,
    f"{'No' if change < 1e-12 else 'It may be'}: a key bias moves no weight by more than {change:.0e}, and arm "
    f"{run.arm} ends with attention entropy {last['attn_entropy_mean']:.4f} (uniform: {math.log(16):.4f}). Cosine "
    f"scores and centred queries without a bias give {repaired['entropy (nats)']:.2f}, "
    f"over {repaired['slots used']:.0f} slots.",
    after=["train", "test the bias", "compare the repairs"],
)
