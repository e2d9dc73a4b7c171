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
from dataclasses import dataclass
from functools import partial

import pandas as pd
import torch

import kvmem
from kvmem import plots
from kvmem.agent.policy import Lives, outcome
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


settings = Arm(**run.settings)
make_world = partial(CuedWorld, contexts, oracle=settings.oracle)
agent = build_agent(
    make_world(),
    seed,
    sd016_writepath_mode=settings.mode,
    num_slots=contexts if settings.crowded else num_slots,
    recurrent=settings.recurrent,
    lives=32,
    memory_dim=64,
    horizon=2,
    predictor_hidden=16,
    predictor_layers=1,
)
lives = Lives(agent, make_world, seed, settings.sleep_every)

# %% [markdown]
# ## Learn a policy, then live new lives
#
# Q-learning trains the policy. Then the weights are fixed, and the agent acts greedily in 64 lives that it has
# never met, starting each with an empty memory.

# %%
with scrambled(agent.context_memory, seed=seed) if settings.scrambled else nullcontext():
    curve = pd.DataFrame(lives.train(run.size(generations, 1), rate, chunk))
    rewards = torch.cat([lives.evaluate(batch) for batch in range(2)], 1)
metrics = outcome(rewards)
life = pd.DataFrame([{"tick": 20 * index + 10, **outcome(part)} for index, part in enumerate(rewards.split(20))])
run.save_table("learning", curve)
run.save_table("life", life)

with plots.figure(2, size=(4.8, 3)) as panels:
    curve.plot(x="generation", ax=panels[0], title="training, with exploration", ylabel="mean", ylim=0, marker=".")
    life.plot(x="tick", ax=panels[1], title="within a new life", ylabel="mean", ylim=0, marker=".")

# %% [markdown]
# ## One life
#
# On the left, the context at each tick, and every touch that fed or hurt. On the right, the path over the last 40
# ticks, unrolled from the torus.

# %%
world = lives.worlds.envs[0]
felt, schedule = rewards[:, -32], torch.as_tensor(world.schedule[:-1])
path = torch.tensor(world.path[-41:]) - torch.tensor(world.path[-41])
with plots.figure(2, size=(5, 3.2)) as (timeline, trail):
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
report = kvmem.diagnose(**cue_reads(agent, states), labels=schedule[-len(states) :])
report

# %% [markdown]
# ## Result

# %%
late = outcome(rewards[len(rewards) // 2 :])["harm_per_tick"]
run.finish(
    metrics | {"harm_per_tick_late": late, "parameters_trained": lives.parameters_trained},
    f"Arm {arm} takes {metrics['harm_per_tick']:.3f} harm and {metrics['reward_per_tick']:.3f} reward a tick in new "
    f"lives; in their second half, harm is {late:.3f}.",
)
