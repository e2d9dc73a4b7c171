# %% [markdown]
# # Does memory change what the agent does?
#
# Good attention metrics do not show that a memory is of use. Here a noisy cue tells the context, and the context
# decides which of two kinds of object hurts. Cues and meanings are drawn anew in every life, so the weights cannot know
# them. The policy sees the cells nearby and the memory's read, and nothing else: what the body felt can reach it only
# by being written.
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
    "recurrent": {"mode": "off", "recurrent": True},
    # As many contexts as slots, so that a slot spent on a duplicate is missed.
    "crowded": {"mode": "sense_only", "crowded": True},
    "crowded_sleep": {"mode": "sense_only", "crowded": True, "sleep_every": 16},
    # Sleep's replay without its merging, so that the difference from the last arm is consolidation alone.
    "crowded_replay": {"mode": "sense_only", "crowded": True, "sleep_every": 16, "change": {"consolidate": False}},
}
SEEDS = [42, 43, 44]
HEADLINE = ["harm_per_tick", "reward_per_tick"]
LEAST = {"contexts": 2, "num_slots": 2, "generations": 1}

# %% tags=["parameters"]
arm = "sense_only"
seed = 42
contexts = 6
num_slots = 16
generations = 24  # each is 32 lives of 320 ticks
rate = 0.006

# %%
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial

import pandas as pd
import torch

import kvmem
from kvmem import plots
from kvmem.agent.episodes import Lives
from kvmem.agent.learning import Schedule, evaluate, outcome, train
from kvmem.agent.networks import STATE
from kvmem.agent.policies import Gru, NoMemory, Policy
from kvmem.agent.testbed import build_agent, cue_reads
from kvmem.agent.worlds import CuedWorld
from kvmem.diagnosis.lesions import scrambled
from kvmem.studies.borrowing import definitions
from kvmem.studies.run import source

run = kvmem.Run(globals())

# %% [markdown]
# ## A tick
#
# The agent, its `sense()` hook and its memory are those of study 418d, with an encoder that is not trained, so that the
# addresses of a life's writes do not move under it. It lives many lives side by side, each with its own slots, which
# are emptied when that life begins. At each tick it senses, which may write, and then reads. The policy is given the
# read and the cells nearby. Arm `recurrent` is given the state in place of the read, and a GRU to remember it with.

# %%
GAIN = 10  # brings centred states to about unit size
B1_EVERY = 4  # ticks between the predictor's updates, at which hook B1 writes
BODY, TICKS = 2 * CuedWorld.KINDS, 320


@dataclass
class Arm:
    mode: str
    oracle: bool = False
    scrambled: bool = False
    recurrent: bool = False
    crowded: bool = False
    sleep_every: int = 0  # ticks
    change: dict = field(default_factory=dict)  # fields of MemoryDesign


class Mind:
    """Stands between the lives' inputs and the policy."""

    def __init__(self, agent, settings):
        self.agent, self.settings, self.ticks = agent, settings, 0

    def __call__(self, inputs, restarted):
        agent, world = self.agent, inputs[:, BODY : BODY + self.agent.config.world_dim]
        if restarted.any():  # lives here are all as long, so they begin together
            agent.reset(new_life=True)
            self.ticks = 0
        state = agent.sense({"body": inputs[:, :BODY], "world": world})
        self.ticks += 1
        if self.settings.mode in ("train_only", "both") and self.ticks % B1_EVERY == 0:
            agent.compute_e1_prediction_loss()
        if self.settings.sleep_every and self.ticks % self.settings.sleep_every == 0:
            agent.run_sws_schema_pass()
        context = state if self.settings.recurrent else agent.cue_context(state)
        return torch.cat([(context - agent.context_memory.centre) * GAIN, world[:, CuedWorld.CUE :]], -1)


def build(settings, seed, contexts=6, num_slots=16, count=64):
    make_world = partial(CuedWorld, contexts, TICKS, oracle=settings.oracle)
    agent = build_agent(
        make_world(),
        seed,
        sd016_writepath_mode=settings.mode,
        design=kvmem.MemoryDesign(**settings.change),
        num_slots=contexts if settings.crowded else num_slots,
        lives=count,
        memory_dim=64,
        horizon=2,  # the predictor is small, because only hook B1 needs it
        predictor_hidden=16,
        predictor_layers=1,
    )
    lives = Lives(make_world, count, seed, Mind(agent, settings))
    inputs = STATE + agent.config.world_dim - CuedWorld.CUE
    return agent, Policy(inputs, len(lives.actions), Gru() if settings.recurrent else NoMemory()), lives


# %% [markdown]
# ## Learn a policy, then live new lives
#
# The trainer and its loss are those of notebook 09, which explains them: proximal policy optimisation,
# with $\rho$ the ratio of an action's probability to what it was, and $A$ its advantage.
#
# $$\mathcal L = -\min\left(\rho A,\ \operatorname{clip}(\rho, 0.8, 1.2)\, A\right)
# + 1.5\, (V - V_\text{target})^2 - 0.1\, H$$
#
# Then the weights are fixed, and the agent acts greedily in 64 lives that it has never met.

# %%
source(train)

# %%
LOSS = definitions("memory-tasks").ppo_loss


def experiment(settings):
    agent, policy, lives = build(settings, seed, contexts, num_slots, run.size(64, 4))
    schedule = Schedule(run.size(generations * 32 * TICKS, 1000), rate)
    with scrambled(agent.context_memory, seed=seed) if settings.scrambled else nullcontext():
        curve = train(policy, lives, LOSS, schedule)
        return agent, policy, lives, curve, evaluate(policy, lives, seed)[1]


agent, policy, lives, curve, spans = experiment(Arm(**run.settings))
run.done("train")

# %% tags=["folded"]
rewards = torch.cat([span.rewards for span in spans], 1)  # [lives, ticks]
parts = {"harm_per_tick": (-rewards).relu(), "reward_per_tick": rewards.relu()}
life = pd.DataFrame({name: part.mean(0).view(-1, 20).mean(1) for name, part in parts.items()})
life["tick"] = 20 * life.index + 10
learning = curve[list(parts)].assign(generation=curve.step / (32 * TICKS))
run.save_table("learning", learning)
run.save_table("life", life)

with plots.figure(2, size=(4.6, 3)) as panels:
    learning.plot(x="generation", ax=panels[0], title="training, with exploration", ylabel="mean", ylim=0, marker=".")
    life.plot(x="tick", ax=panels[1], title="within a new life", ylabel="mean", ylim=0, marker=".")

# %% [markdown]
# ## One life
#
# First the context at each tick, and every touch that fed or hurt. Then the path over the last 40
# ticks, unrolled from the torus.

# %% tags=["folded"]
world = lives.envs[0]
felt, schedule = rewards[0], torch.as_tensor(world.schedule[:-1])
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
states = torch.stack(list(agent.replay))[:, 0]
report = kvmem.diagnose(**cue_reads(agent, states), labels=torch.as_tensor(world.schedule[-len(states) :]))
report

# %% [markdown]
# ## Result

# %%
metrics = outcome(*spans)
late = parts["harm_per_tick"][:, TICKS // 2 :].mean()
parameters_trained = sum(parameter.numel() for parameter in policy.parameters() if parameter.grad is not None)
run.finish(
    metrics | {"harm_per_tick_late": late, "parameters_trained": parameters_trained},
    f"Arm {run.arm} takes {metrics['harm_per_tick']:.3f} harm and {metrics['reward_per_tick']:.3f} reward a tick in "
    f"new lives; in their second half, harm is {late:.3f}.",
    after=["train"],
)
