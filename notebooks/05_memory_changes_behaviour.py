# %% [markdown]
# # Does memory change what the agent does?
#
# Good attention metrics do not show that a memory is of use. Here a noisy cue tells the context, and the context
# decides which of two kinds of object hurts. Cues and meanings are drawn anew in every life, so the weights cannot know
# them. The policy sees the world and the memory's read, and nothing else: what the body felt can reach it only by being
# written.
#
# **Prediction.** An agent that writes what it senses will be hurt about once a context, and then act like one that is
# told the answer. A recurrent network will have to find out again at every visit.

# %% tags=["study"]
STUDY = "cued-world"
ARMS = {
    "off": {"mode": "off"},
    "train_only": {"mode": "train_only"},
    "sense_only": {"mode": "sense_only"},
    "both": {"mode": "both"},
    "oracle": {"mode": "off", "oracle": True},
    "scrambled": {"mode": "sense_only", "scrambled": True},
    "recurrent": {"mode": "off", "recurrent": 128},
    # As many contexts as slots, so that a slot spent on a duplicate is missed.
    "crowded": {"mode": "sense_only", "crowded": True},
    "crowded_sleep": {"mode": "sense_only", "crowded": True, "sleep_every": 16},
    # Sleep's replay without its merging, so that the difference from the last arm is consolidation alone.
    "crowded_replay": {"mode": "sense_only", "crowded": True, "sleep_every": 16, "change": {"consolidate": False}},
}
SEEDS = [42, 43, 44]
HEADLINE = ["harm_per_tick", "reward_per_tick"]
LEAST = {"contexts": 2, "num_slots": 2, "generations": 1, "chunk": 1}

# %% tags=["parameters"]
arm = "sense_only"
seed = 42
contexts = 6
num_slots = 16
generations = 12  # each is 32 lives of 320 ticks
rate = 0.003
chunk = 4  # ticks an update, and so the span of the GRU's backpropagation

# %%
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial

import gymnasium as gym
import pandas as pd
import torch
from torch.nn import functional as F
from tqdm.auto import trange

import kvmem
from kvmem import plots
from kvmem.agent.testbed import build_agent, cue_reads
from kvmem.agent.worlds import CuedWorld
from kvmem.diagnosis.lesions import scrambled

run = kvmem.Run(globals())

# %% [markdown]
# ## Build
#
# The agent, its `sense()` hook and its memory are those of study 418d. It lives 32 lives side by side, each with its
# own slots. The predictor is small here, because only hook B1 needs it.


# %%
@dataclass
class Arm:
    mode: str
    oracle: bool = False
    scrambled: bool = False
    recurrent: int = 0  # the GRU's width
    crowded: bool = False
    sleep_every: int = 0  # ticks
    change: dict = field(default_factory=dict)  # fields of MemoryDesign


def build(settings, seed, contexts=6, num_slots=16, lives=32):
    make_world = partial(CuedWorld, contexts, oracle=settings.oracle)
    agent = build_agent(
        make_world(),
        seed,
        sd016_writepath_mode=settings.mode,
        design=kvmem.MemoryDesign(**settings.change),
        num_slots=contexts if settings.crowded else num_slots,
        recurrent=settings.recurrent,
        lives=lives,
        memory_dim=64,
        horizon=2,
        predictor_hidden=16,
        predictor_layers=1,
    )
    return Lives(agent, make_world, seed, settings.sleep_every)


# %% [markdown]
# ## A life
#
# A life starts with an empty memory. At each tick the agent senses, which may write, then reads, and takes the action
# of highest value or, while exploring, a random one.

# %%
HELD_OUT = 10**6  # generations from here on are for evaluation


@dataclass
class Tick:
    values: torch.Tensor  # [lives, actions]
    action: torch.Tensor  # [lives]
    reward: torch.Tensor  # [lives]


class Lives:
    def __init__(self, agent, make_world, seed, sleep_every=0):
        self.agent, self.seed, self.sleep_every = agent, seed, sleep_every
        self.worlds = gym.vector.SyncVectorEnv([make_world] * agent.config.lives)
        self.generator = torch.Generator().manual_seed(seed)

    def live(self, generation, exploration=0.0):
        agent = self.agent
        agent.reset(new_life=True)
        observation, _ = self.worlds.reset(seed=(self.seed * 2 * HELD_OUT + generation) * agent.config.lives)
        age, over = 0, False
        while not over:
            values = agent.action_values(agent.sense(observation), torch.as_tensor(observation["world"]))
            explores = torch.rand(len(values), generator=self.generator) < exploration
            guess = torch.randint(values.shape[1], explores.shape, generator=self.generator)
            action = torch.where(explores, guess, values.argmax(-1))
            observation, reward, ended, timed_out, _ = self.worlds.step(action.numpy())
            yield Tick(values, action, torch.as_tensor(reward, dtype=torch.float32))
            age, over = age + 1, (ended | timed_out).any()  # these worlds all end together
            if self.sleep_every and age % self.sleep_every == 0:
                agent.run_sws_schema_pass()


def outcome(rewards):
    """Pain and food a tick, each counted apart from the other."""
    return {"harm_per_tick": float((-rewards).relu().mean()), "reward_per_tick": float(rewards.relu().mean())}


# %% [markdown]
# ## Learn a policy, then live new lives
#
# One-step Q-learning trains the policy:
#
# $$\mathcal L = \left(Q(s_t, a_t) - r_t - \gamma \max_a Q(s_{t+1}, a)\right)^2$$
#
# Exploration falls over the first half of training, and the rate over the second. Then the weights are fixed, and the
# agent acts greedily in 64 lives that it has never met.

# %%
DISCOUNT = 0.5  # objects are visible two moves away, so little lies further ahead


def q_loss(tick, next_tick):
    target = tick.reward + DISCOUNT * next_tick.values.detach().amax(-1)
    return F.mse_loss(tick.values.gather(1, tick.action[:, None])[:, 0], target)


def train(lives, generations, rate, chunk):
    agent, curve = lives.agent, []
    agent.encoder.requires_grad_(False)  # the addresses of a life's writes must not move under it
    optimiser = torch.optim.Adam([p for p in agent.parameters() if p.requires_grad], lr=rate, fused=True)
    for generation in trange(generations, desc="generations", leave=False):
        left = 1 - generation / generations
        optimiser.param_groups[0]["lr"] = rate * min(1, 2 * left)
        losses, rewards, last = [], [], None
        for tick in lives.live(generation, exploration=max(0.05, 0.5 * (2 * left - 1))):
            if last is not None:
                losses.append(q_loss(last, tick))
            last = tick
            rewards.append(tick.reward)
            if len(losses) == chunk:
                optimiser.zero_grad()
                (torch.stack(losses).mean() + agent.compute_e1_prediction_loss()).backward()
                optimiser.step()
                losses, last = [], None  # the step changed the weights under this tick's graph
                agent.hidden = None if agent.hidden is None else agent.hidden.detach()
        curve.append({"generation": generation + 1, **outcome(torch.stack(rewards))})
    return pd.DataFrame(curve), sum(parameter.numel() for parameter in optimiser.state)


@torch.no_grad()
def evaluate(lives, batch):
    """Rewards [ticks, lives] under the greedy policy."""
    rewards = []
    for tick in lives.live(HELD_OUT + batch):
        lives.agent.compute_e1_prediction_loss()  # so that hook B1 still fires
        rewards.append(tick.reward)
    return torch.stack(rewards)


def experiment(settings):
    lives = build(settings, seed, contexts, num_slots)
    with scrambled(lives.agent.context_memory, seed=seed) if settings.scrambled else nullcontext():
        curve, parameters_trained = train(lives, run.size(generations, 1), rate, chunk)
        rewards = torch.cat([evaluate(lives, batch) for batch in range(2)], 1)
    return lives, curve, parameters_trained, rewards


lives, curve, parameters_trained, rewards = experiment(Arm(**run.settings))
run.done("train")

# %% tags=["folded"]
life = pd.DataFrame([{"tick": 20 * index + 10, **outcome(part)} for index, part in enumerate(rewards.split(20))])
run.save_table("learning", curve)
run.save_table("life", life)

with plots.figure(2, size=(4.6, 3)) as panels:
    curve.plot(x="generation", ax=panels[0], title="training, with exploration", ylabel="mean", ylim=0, marker=".")
    life.plot(x="tick", ax=panels[1], title="within a new life", ylabel="mean", ylim=0, marker=".")

# %% [markdown]
# ## One life
#
# First the context at each tick, and every touch that fed or hurt. Then the path over the last 40
# ticks, unrolled from the torus.

# %% tags=["folded"]
world = lives.worlds.envs[0]
felt, schedule = rewards[:, -32], torch.as_tensor(world.schedule[:-1])
path = torch.tensor(world.path[-41:]) - torch.tensor(world.path[-41])
with plots.figure(2, size=(4.6, 3.2)) as (timeline, trail):
    timeline.step(range(len(felt)), schedule, color="0.85", linewidth=0.8, where="post", zorder=0)
    trail.plot(*path.T, color="0.6", linewidth=1, zorder=0)
    for name, touched, style in [
        ("fed", felt > 0, {"c": "C2", "s": 8}),
        ("hurt", felt < 0, {"c": "C3", "marker": "x"}),
    ]:
        timeline.scatter(touched.nonzero(), schedule[touched], label=name, **style)
        trail.scatter(*path[1:][touched[-40:]].T, label=name, **style)
    timeline.set(xlabel="tick", ylabel="context")
    trail.set(xlabel="rows from the start", ylabel="columns from the start")
    trail.locator_params(integer=True, nbins=6)
    trail.legend(loc="upper left", bbox_to_anchor=(1, 1))

# %% [markdown]
# ## Diagnosis
#
# The memory at the end of that life, read with the life's last states and labelled by context. In arms that never
# write, this is a random bank that nothing depends on.

# %%
states = torch.stack(list(lives.agent.replay))[:, 0]
report = kvmem.diagnose(**cue_reads(lives.agent, states), labels=schedule[-len(states) :])
report

# %% [markdown]
# ## Result

# %%
metrics = outcome(rewards)
late = outcome(rewards[len(rewards) // 2 :])["harm_per_tick"]
run.finish(
    metrics | {"harm_per_tick_late": late, "parameters_trained": parameters_trained},
    f"Arm {run.arm} takes {metrics['harm_per_tick']:.3f} harm and {metrics['reward_per_tick']:.3f} reward a tick in "
    f"new lives; in their second half, harm is {late:.3f}.",
    after=["train"],
)
