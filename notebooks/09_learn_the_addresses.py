# %% [markdown]
# # Can a slot memory learn its addresses, on tasks that we did not design?
#
# The memory of notebook 05 has no trainable parameter. It works because that world's cues are ready-made addresses.
# Here the memory learns, from reward alone, what to store, under which key, and what to ask for. It is tested on any
# Gymnasium task with discrete actions, against rivals that get the same trainer, inputs and steps.
#
# | Arm | Its memory |
# |---|---|
# | `slots` | `kvmem.LearntMemory`: a fixed number of slots, and no recurrent layer |
# | `none` | nothing |
# | `gru` | a GRU of 128 |
# | `window` | the same reads, over as many recent steps as there are slots: a ring buffer |
# | `attention` | the same reads, over every step so far: the ceiling, at a growing cost |
# | `scrambled` | `slots`, with attention permuted at every read |
#
# **Prediction.** A ring buffer is enough when what matters is recent. Slots should beat it when that is older than the
# buffer is long, by merging steps that are alike.

# %% tags=["study"]
STUDY = "memory-tasks"
ARMS = ["slots", "none", "gru", "window", "attention", "scrambled"]
DEFAULT_ARMS = ["slots", "gru", "window"]
SEEDS = [42, 43]
HEADLINE = ["return_mean", "harm_per_tick", "reward_per_tick"]
LEAST = {"steps": 1, "num_slots": 0}

# %% tags=["parameters"]
arm = "slots"
seed = 42
env = "kvmem/CuedRandom-v0"  # any Gymnasium id with discrete actions, such as popgym-AutoencodeEasy-v0
num_slots = 0  # 0 is 16 in kvmem's cued worlds, and 64 elsewhere
steps = 600_000
rate = 0.006
discount = 0.7  # these tasks pay at once for what is remembered; raise it if rewards come late

# %%
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import torch
from torch.nn import functional as F

import kvmem
from kvmem import plots
from kvmem.agent.episodes import SPAN, Lives
from kvmem.agent.learning import Schedule, advantages_of, evaluate, outcome, train
from kvmem.agent.policies import FEATURES, Gru, NoMemory, Policy
from kvmem.agent.worlds import CuedWorld, make_env
from kvmem.diagnosis.lesions import scrambled
from kvmem.memory.writing import blend, place
from kvmem.studies.run import say, source

run = kvmem.Run(globals())

# %% [markdown]
# ## What a step writes
#
# From its input $x$, a step makes a unit key $k$, a value $v$ and a gate $g$ between 0 and 1, all by learnt linear
# maps. A slot holds the gate-weighted mean of its writes, their total weight $n$ (`mass`), and the time of the last.
# Older writes fade at a learnt rate $\phi$ when a new one joins them:
#
# $$n \leftarrow e^{-\phi\, \text{age}}\, n + g, \qquad m \leftarrow m + \frac{g}{n} \left([k, v] - m\right)$$
#
# This is notebook 02's rule, and the same two functions, with a learnt weight in place of 1.

# %%
source(kvmem.LearntMemory.writes, place, blend)

# %% [markdown]
# ## Where it goes
#
# To an empty slot while there is one, so that early in an episode learning sees each step apart. Then into the stalest
# slot whose key is like its own, or, if none is, in place of the weakest. That choice has no gradient, so nothing would
# teach it to spare a slot that is still needed. Instead it asks the memory's own query, run forward in time, which
# slots it is about to read.

# %%
source(kvmem.LearntMemory.choose)

# %% [markdown]
# ## What a step reads
#
# Before it writes, a step reads twice. One query is its own key plus a small learnt shift, and finds steps that were
# *like* this one. The other is a learnt turn $R$ of a clock $c(t)$ of sines and cosines, and finds a *time*:
#
# $$w^\text{like}_i \propto n_i \exp(\beta\, q \cdot k_i), \qquad
# w^\pm_i \propto n_i \exp\left(\pm\left[R\,c(t) \cdot c(t_i) + u \cdot v_i\right]\right)$$
#
# The read by time uses $w^+ - w^-$. The layers above start at random, so they are as likely to take a recalled card as
# a vote against that card as for it. A plain softmax then learns to look everywhere *but* the right step, gains almost
# nothing, and stays there. The difference works with either sign.
#
# With one read for both, the easy gain of "the last few steps" is found first, and the keys never learn. The factor
# $n_i$ makes a merged slot weigh what its writes would apart. A softmax gives shares and never counts, so the output
# also has the plain sum $\sum_i n_i v_i$.

# %%
source(kvmem.LearntMemory.step, kvmem.LearntMemory._matches, kvmem.LearntMemory._weights)

# %% [markdown]
# ## The rivals
#
# `window` and `attention` are this memory with only the choice of slot changed, so any difference is that choice's.
# `scrambled` keeps the plain sum, which no permutation changes.


# %%
class Window(kvmem.LearntMemory):
    def choose(self, state, key, turn):
        return state.time % state.mass.shape[1], torch.ones_like(state.time, dtype=torch.bool)


class Attention(Window):
    """A window that grows before it would wrap."""

    def grown(self, state, steps):
        more = int(state.time.max()) + steps - state.mass.shape[1]
        if more <= 0:
            return state
        wide = {name: F.pad(getattr(state, name), (0, 0, 0, more)) for name in ("slots", "clocks")}
        return replace(state, **wide, mass=F.pad(state.mass, (0, more)), written=F.pad(state.written, (0, more)))

    def reset(self, state, ended):
        return self.blank(len(ended)) if ended.all() else super().reset(state, ended)

    def step(self, inputs, state):
        return super().step(inputs, self.grown(state, 1))

    def forward(self, inputs, state, placed=None):
        return super().forward(inputs, self.grown(state, inputs.shape[1]), placed=placed)


def build(arm, env, seed, num_slots=0, count=64):
    lives = Lives(partial(make_env, env), count, seed)
    num_slots = num_slots or (16 if isinstance(lives.envs[0].unwrapped, CuedWorld) else 64)
    torch.manual_seed(seed)
    if arm in ("none", "gru"):
        memory = Gru() if arm == "gru" else NoMemory()
    else:
        kind = {"window": Window, "attention": Attention}.get(arm, kvmem.LearntMemory)
        memory = kind(FEATURES, FEATURES, 1 if arm == "attention" else num_slots)
    return Policy(lives.width, len(lives.actions), memory), lives


# %% [markdown]
# ## The loss
#
# Every arm learns by proximal policy optimisation (Schulman et al. 2017). Its inputs are the observation, its last
# action and its last reward. With $\rho$ the ratio of an action's probability now to what it was when taken, $A$ its
# advantage, $V$ the value and $H$ the policy's entropy:
#
# $$\mathcal L = -\min\left(\rho A,\ \operatorname{clip}(\rho, 0.8, 1.2)\, A\right)
# + 1.5\, (V - V_\text{target})^2 - 0.1\, H$$
#
# The value's weight is high, because predicting the return is much of what teaches the keys. But for the first
# 100,000 steps it is 0.01: the value's gradient would drown the faint one from which the read by time begins.

# %%
CLIP, VALUE_WEIGHT, ENTROPY_WEIGHT = 0.2, 1.5, 0.1
FIRST_VALUE_WEIGHT, WARM_UP = 0.01, 100_000


def ppo_loss(policy, episodes, advantages, steps):
    live = episodes.live
    log_probs, values = (part[live] for part in policy(episodes.inputs, episodes.start, episodes.placed))
    advantages = advantages[live]
    value_error = F.mse_loss(values, episodes.values[live] + advantages)
    advantages = (advantages - advantages.mean()) / (advantages.std(correction=0) + 1e-8)
    ratio = (log_probs.gather(1, episodes.actions[live][:, None])[:, 0] - episodes.log_probs[live]).exp()
    gain = torch.minimum(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages).mean()
    entropy = -(log_probs.exp() * log_probs).sum(-1).mean()
    value_weight = VALUE_WEIGHT if steps >= WARM_UP else FIRST_VALUE_WEIGHT
    return value_weight * value_error - gain - ENTROPY_WEIGHT * entropy


# %% [markdown]
# ## Train, then play new episodes
#
# The loop, which notebook 05 shares, plays 64 lives for up to 128 steps and then learns from them. Acting goes step by
# step. Learning keeps the slots that acting chose, and recomputes all steps side by side, with the same outputs. At the
# end the weights are fixed, and the policy plays 256 new episodes greedily.

# %%
source(train, advantages_of)


# %%
def experiment():
    policy, lives = build(run.arm, env, seed, num_slots, run.size(64, 8))
    schedule = Schedule(run.size(steps, 3000), rate, discount)
    with scrambled(policy.memory, seed=seed) if run.arm == "scrambled" else nullcontext():
        curve = train(policy, lives, ppo_loss, schedule)
        returns, spans = evaluate(policy, lives, seed, rounds=run.size(4, 1))
    return policy, lives, curve, returns, spans


policy, lives, curve, returns, spans = experiment()
run.done("train")

# %% tags=["folded"]
run.save_table("learning", curve)
with plots.figure(size=(4.6, 2.8)) as (axes,):
    axes.plot(curve.step / 1000, curve.return_mean.interpolate())
    axes.set(xlabel="thousands of steps", ylabel="return, while exploring")
say(f"On {len(returns)} new episodes of {env}, the greedy policy's mean return is {returns.mean():.3f}.")

# %% [markdown]
# ## What was learnt
#
# We follow the start of one new episode through the memory. First, which steps the gate keeps: a step's gate is its
# weight in the slot that it joins. Then which slot each step writes, and which each read picks.


# %%
@torch.no_grad()
def followed(policy, episodes):
    """Gates [lives, steps], and attention [lives, steps, 2 reads, slots]."""
    features, weights = policy.to_remember(episodes.inputs), []
    with policy.memory.on_weights.register_forward_hook(lambda _, __, seen: weights.append(seen)):
        policy(episodes.inputs, episodes.start, episodes.placed)
    like, towards, away = torch.cat(weights, 1).unbind(2)
    return policy.memory.writes(features)[1], torch.stack([like, (towards - away).abs()], 2)


has_slots, first = isinstance(policy.memory, kvmem.LearntMemory), spans[0]
gates, weights = followed(policy, first) if has_slots else (None, None)
run.done("follow")

# %% tags=["folded"]
learnt = {}
if has_slots:
    length = int(first.live[0].sum())
    after_reward = F.pad(first.rewards[:, :-1] != 0, (1, 0))
    with plots.figure(4, size=(4.6, 2.5)) as (kept, written, *reads):
        for name, chosen in [("after a reward or a loss", after_reward[0]), ("other steps", ~after_reward[0])]:
            shown = chosen[:length].nonzero()[:, 0]
            kept.plot(shown, gates[0, shown], ".", label=name)
        kept.set(xlabel="step", ylabel="write gate", ylim=(0, 1.5 * float(gates[0, :length].max())))
        kept.legend(loc="upper center", ncols=2)
        for name, is_novel in [("replaces", 1), ("merges", 0)]:
            shown = (first.placed[0, :length, 1] == is_novel).nonzero()[:, 0]
            written.plot(shown, first.placed[0, shown, 0], ".", label=name)
        written.set(xlabel="step", ylabel="slot written")
        written.locator_params(integer=True)
        written.invert_yaxis()
        written.legend(loc="upper left", bbox_to_anchor=(1, 1))
        for read, (axes, name) in enumerate(zip(reads, ["read by likeness", "read by time"], strict=True)):
            plots.heat_map(axes, weights[0, :length, read].T, "slot", "step", name)
    learnt["merged_share"] = 1 - first.placed[..., 1][first.live].float().mean()
    top = weights.amax(-1)[first.live].mean(0)
    say(
        f"In the first {SPAN} steps, {learnt['merged_share']:.0%} of writes merge. The favourite slot gets "
        f"{top[0]:.0%} of the read by likeness, and {top[1]:.0%} of the read by time."
    )
else:
    say(f"Arm {run.arm} has no slots to look into.")

# %% [markdown]
# ## What the key came to ignore
#
# Up to its length, a key is a linear function of the inputs, so each input has a weight in it. In the cued worlds we
# know which inputs are worth any: the last 16 bits of the cue.


# %%
@torch.no_grad()
def key_weights(policy):
    embedding, norm = policy.to_remember
    return ((policy.memory.key.weight * norm.weight) @ (embedding.weight - embedding.weight.mean(0))).norm(dim=0)


# %% tags=["folded"]
world = lives.envs[0].unwrapped
if has_slots:
    before, after = key_weights(build(run.arm, env, seed, num_slots, 1)[0]), key_weights(policy)
    useless = max(world.random_bits, world.shared_bits) if isinstance(world, CuedWorld) else 0
    cue = 2 * CuedWorld.KINDS  # the body's inputs come first
    with plots.figure(size=(4.6, 2.8)) as (axes,):
        axes.plot(before / before.mean(), ".", color="0.7", label="untrained")
        axes.plot(after / after.mean(), ".", label="trained")
        if useless:
            axes.axvspan(cue - 0.5, cue + useless - 0.5, color="0.92", zorder=0, label="cue bits that say nothing")
        axes.set(xlabel="input (observation, last action, last reward)", ylabel="weight in the key ÷ mean", ylim=0)
        axes.figure.legend(loc="outside upper center", ncols=2)
    if useless:
        learnt["useless_bit_weight"] = after[cue:][:useless].mean() / after[cue:][useless : CuedWorld.CUE].mean()
        say(f"A bit that says nothing weighs {learnt['useless_bit_weight']:.0%} of one that tells the context.")
else:
    say(f"Arm {run.arm} has no keys.")

# %% [markdown]
# ## Result
#
# Harm is the negative rewards a step, and reward the positive ones, counted apart.

# %%
metrics = {"return_mean": returns.mean(), **outcome(*spans), **learnt}
run.finish(
    metrics | {"parameters_trained": sum(parameter.numel() for parameter in policy.parameters())},
    f"Arm {run.arm} gets a mean return of {metrics['return_mean']:.3f} on new episodes of {env}.",
    after=["train", "follow"],
)
