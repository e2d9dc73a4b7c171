# %% [markdown]
# # Which write mode gives the agent a working memory?
#
# This is the specification's experiment 418d. A random walker learns to predict a safe and a dangerous world while its
# memory is written in one of four modes. Arms A0–A3 use the memory as drafted; R0–R3 use the repaired one.
#
# **Prediction.** The drafted arms will fail, as the original did, whatever the mode. The repaired arms will attend
# selectively, and those that write will give back more of a state than a bank that was never written.

# %% tags=["study"]
STUDY = "418d"
ARMS = {
    "A0": {"mode": "off", "drafted": True},
    "A1": {"mode": "train_only", "drafted": True},
    "A2": {"mode": "sense_only", "drafted": True},
    "A3": {"mode": "both", "drafted": True},
    "R0": {"mode": "off"},
    "R1": {"mode": "train_only"},
    "R2": {"mode": "sense_only"},
    "R3": {"mode": "both"},
    "A_neg": {"mode": "off", "drafted": True, "change": {"key_bias": "default"}},
    # The specification's next remedy.
    "A0_orthogonal": {"mode": "off", "drafted": True, "orthogonality": 1.0},
    "A2_orthogonal": {"mode": "sense_only", "drafted": True, "orthogonality": 1.0},
    # R2 with one repair taken away.
    "no_cosine": {"mode": "sense_only", "change": {"cosine": False}},
    "no_centre": {"mode": "sense_only", "change": {"centre": False}},
    "no_tied": {"mode": "sense_only", "change": {"tied": False}},
    "no_nearest_write": {"mode": "sense_only", "change": {"nearest_write": False}},
    "no_consolidate": {"mode": "sense_only", "change": {"consolidate": False}},
}
DEFAULT_ARMS = ["A0", "A1", "A2", "A3", "R0", "R1", "R2", "R3"]
SEEDS = [42, 43, 44]
HEADLINE = ["attn_entropy_mean", "slot_diversity", "slots_used", "readback_error", "action_class_entropy_delta"]
LEAST = {"p0_episodes": 1, "p1_episodes": 1, "num_slots": 2}

# %% tags=["parameters"]
arm = "R2"
seed = 42
env = ""  # a Gymnasium id with discrete actions, such as MiniGrid-LavaGapS7-v0; empty for the two grid worlds
p0_episodes = 20
p1_episodes = 40
num_slots = 16

# %%
import copy
import time
from dataclasses import dataclass, field, replace

import pandas as pd

import kvmem
from kvmem.agent.testbed import SLEEP_EVERY, Trainer, build_agent, cue_reads, held_out_states, measure
from kvmem.agent.worlds import make_worlds
from kvmem.studies.run import say, show

run = kvmem.Run(globals())

# %% [markdown]
# ## Build
#
# One class serves every arm: a design is a set of switches. To add an arm, add an entry with these fields to `ARMS`
# above, and run `kvmem run 418d --arm NAME --arm R2`.


# %%
@dataclass
class Arm:
    mode: str
    drafted: bool = False
    change: dict = field(default_factory=dict)  # fields of MemoryDesign
    orthogonality: float = 0.0  # weight of that loss


settings, worlds = Arm(**run.settings), make_worlds(env)
design = replace(kvmem.DRAFTED if settings.drafted else kvmem.MemoryDesign(), **settings.change)
agent = build_agent(worlds[0], seed, design=design, num_slots=num_slots, sd016_writepath_mode=settings.mode)
awake = Trainer(agent, worlds, seed, run.size(p0_episodes, 10), settings.orthogonality)
episodes = run.size(p0_episodes + p1_episodes, 12)
design

# %% [markdown]
# ## Train, without sleep and with it
#
# The two conditions are one agent until the first sleep, after ten episodes. From there they meet the same worlds and
# take the same random actions, so sleep is all that differs. In a tied design the predictor's gradient reaches
# neither the encoder nor the memory, so the sleeper's predictor need not go on learning; no metric changes.

# %%
started = time.perf_counter()
awake.train(until=min(SLEEP_EVERY, episodes))
sleeper = copy.deepcopy(awake)
sleeper.agent.predictor.requires_grad_(not design.tied)
with kvmem.watch(agent.context_memory) as watcher:
    awake.train(until=episodes)
ms_per_tick = 1000 * (time.perf_counter() - started) / awake.ticks
sleeper.train(until=episodes, sleep=True)
say(f"{awake.ticks:,} ticks made {agent.n_writes:,} waking writes; sleep added {sleeper.agent.n_sleep_writes}.")

# %% [markdown]
# ## Probe
#
# On 1,024 held-out states, with writes off. `readback_error` is the error of a state recovered from the read alone,
# where 1 is no better than guessing the mean state. Scrambling permutes values against keys, so it should bring that
# back to 1. `readback_error_fitted` lets the probe learn what each slot stands for, so a random bank can do well on it.

# %%
states = held_out_states(agent, worlds, seed)
without = measure(agent, states)
with_sleep = measure(sleeper.agent, held_out_states(sleeper.agent, worlds, seed))
assert (without["n_writes"] > 0) == (settings.mode != "off")
show(pd.DataFrame({"without sleep": without, "with sleep": with_sleep}))

# %% [markdown]
# ## Diagnosis
#
# Of the agent without sleep: its writes and gradients during training, and its reads of the held-out states.

# %%
watcher.check(awake.ticks, **cue_reads(agent, states))
report = watcher.report()
run.save_table("findings", pd.DataFrame({"code": report.codes or [report.status]}))
report

# %% [markdown]
# ## Result

# %%
run.finish(
    without
    | {f"{name}_with_sleep": value for name, value in with_sleep.items()}
    | {
        "action_class_entropy_delta": with_sleep["action_class_entropy"] - without["action_class_entropy"],
        "n_sleep_writes": sleeper.agent.n_sleep_writes,
        "ticks": awake.ticks,
        "ms_per_tick": ms_per_tick,
    },
    f"Arm {arm} is {report.status}{': ' * bool(report.codes)}{', '.join(report.codes)}. Attention entropy is "
    f"{without['attn_entropy_mean']:.2f} over {without['slots_used']} of {num_slots} slots; read-back error is "
    f"{without['readback_error']:.2f}, and {without['readback_error_scrambled']:.2f} when scrambled.",
)
