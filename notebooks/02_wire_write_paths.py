# %% [markdown]
# # When does each write mode write, where, and what?
#
# Notebook 01 repaired how an agent reads its slot memory. But nothing ever wrote to that memory while the agent was
# awake, so there was nothing in it to read. The specification (REE, by Daniel Golden of Latent Fields) answers with two
# hooks that write, and a flag that chooses between them.
#
# A write can fail in three ways: it may not happen, it may go to the wrong slot, or it may store the wrong thing. This
# notebook checks each. The hooks turn out to be sound and the drafted write rule does not, so we then build another.

# %% tags=["study"]
STUDY = "write-paths"
ARMS = {
    "off": {"sd016_writepath_mode": "off"},
    "train_only": {"sd016_writepath_mode": "train_only"},
    "sense_only": {"sd016_writepath_mode": "sense_only"},
    "both": {"sd016_writepath_mode": "both"},
}
SEEDS = [42, 43, 44]
HEADLINE = ["writes_per_tick", "slots_written", "slots_written_repaired", "payload_cosine", "payload_cosine_repaired"]
LEAST = {"episodes": 1}

# %% tags=["parameters"]
arm = "sense_only"
seed = 42
episodes = 10

# %%
from dataclasses import replace

import pandas as pd
import torch
from torch.nn import functional as F
from tqdm.auto import trange

import kvmem
from kvmem import plots
from kvmem.agent.testbed import Trainer, build_agent, random_walk
from kvmem.agent.worlds import make_worlds
from kvmem.diagnosis.metrics import pair_cosine
from kvmem.memory.context import FREE_MASS
from kvmem.memory.writing import blend, place
from kvmem.studies.run import say, show, source

run = kvmem.Run(globals())
worlds = make_worlds()

# %% [markdown]
# ## When writes fire
#
# At each *tick*, or step of its walk, the agent senses a state and adds it to a *replay buffer* of recent ones. It then
# trains a predictor on a stretch of that buffer. Now and then it *sleeps*: it goes *offline*, and works on the buffer
# alone.
#
# | Path | What it writes | In modes |
# |---|---|---|
# | hook B1 | a replayed state, once its prediction error is known | `train_only`, `both` |
# | hook B2 | the present state, as it is sensed | `sense_only`, `both` |
# | sleep | 8 states from the replay buffer | all |
#
# Both hooks go through one method, which does nothing while the agent is offline, so that sleep's own work cannot set
# them off. The code keeps the specification's names: `sd016` is its number for this design, `e1` is the predictor, and
# `sws` is slow-wave sleep. It can run several `lives` side by side, each with its own *bank* of slots; here there is
# one.

# %%
source(kvmem.Agent.sense, kvmem.Agent.compute_e1_prediction_loss, kvmem.Agent.update_from_observation)

# %% [markdown]
# A flag that is set but never read is the commonest way for such a hook to fail. So we count what reaches the memory
# during one call of each path.


# %%
def writes_by_path(offline):
    agent = build_agent(worlds[0], seed, design=kvmem.DRAFTED, **run.settings)
    observation, _ = next(random_walk(worlds[0], seed))
    for _ in range(10):
        agent.sense(observation)
    agent.offline = offline
    paths = {
        "hook B1": agent.compute_e1_prediction_loss,
        "hook B2": lambda: agent.sense(observation),
        "sleep": agent.run_sws_schema_pass,
    }
    counts = {}
    for name, call in paths.items():
        with kvmem.watch(agent.context_memory) as watcher:
            call()
        counts[name] = watcher.n_writes
    return counts


counts = pd.DataFrame({"awake": writes_by_path(offline=False), "offline": writes_by_path(offline=True)})
mode = run.settings["sd016_writepath_mode"]
assert list(counts.awake) == [mode in ("train_only", "both"), mode in ("sense_only", "both"), 8]
assert list(counts.offline) == [0, 0, 8]
show(counts)

# %% [markdown]
# ## The drafted rule
#
# For a whole state $x$, body and cue, with query $q$, the draft picks the slot that matches *worst*, on the idea that
# it is the least needed. It then moves that slot a tenth of the way to the output of a gate:
#
# $$j = \operatorname{argmin}_i\; q \cdot m_i$$
#
# $$m_j \leftarrow 0.9\, m_j + 0.1\, \sigma(W_g\, x + b_g)$$

# %%
source(kvmem.ContextMemory._write_drafted)

# %% [markdown]
# To see it at work, we let the agent walk and learn to predict its next states, which is the loss that hook B1 needs.
# Every write is logged at the memory's `on_write` probe point.


# %%
def loss(agent, tick):
    return agent.compute_e1_prediction_loss()


def logged_training(design):
    agent = build_agent(worlds[0], seed, design=design, **run.settings)
    trainer, log = Trainer(agent, loss, seed), []

    def note(_, seen, slot):
        log.append((trainer.ticks, slot.item(), seen[1][0]))

    with (
        agent.context_memory.on_write.register_forward_hook(note),
        kvmem.watch(agent.context_memory, every=100) as watcher,
    ):
        for episode in trange(run.size(episodes, 3), desc="episodes", leave=False):
            trainer.live(worlds[episode // 5 % 2])
    return pd.DataFrame(log, columns=["tick", "slot", "payload"]), trainer.ticks, watcher.report()


drafted_log, ticks, drafted_report = logged_training(kvmem.DRAFTED)
run.done("train the drafted design")


# %% tags=["folded"]
def payload_cosine(log):
    return pair_cosine(torch.stack(list(log.payload))) if len(log) else float("nan")


def draw_writes(log):
    if log.empty:
        say(f"Mode {run.arm} never writes while awake, so there is nothing to draw.")
        return
    with plots.figure(2, size=(4.6, 2.5)) as (where, what):
        where.scatter(log.tick, log.slot, 6)
        where.set(
            title="where", xlabel="tick", ylabel="slot written", xlim=(0, ticks), ylim=(-1, 16), yticks=[0, 5, 10, 15]
        )
        what.plot(torch.stack(list(log.payload))[:: len(log) // 12 + 1].T, linewidth=0.6)
        what.set(title="what: a line a write, for 12 writes", xlabel="component", ylabel="value stored")
    say(
        f"{len(log)} writes reach {log.slot.nunique()} of 16 slots. The mean cosine between what two of them store is "
        f"{payload_cosine(log):.4f}."
    )


draw_writes(drafted_log)

# %% [markdown]
# Both halves of the rule are at fault.
#
# - **What.** States are small, so the sigmoid gives about 0.5 in every component, whatever the state. Writes carry no
#   gradient, so the gate never learns otherwise. Call that constant vector $c$.
# - **Where.** Each write moves a slot towards $c$. If $q \cdot c < 0$, that makes the worst slot worse, so it is picked
#   again for ever. If $q \cdot c > 0$, it makes it better, the slots take turns, and all become $c$. The seed decides
#   which; neither depends on the state.
#
# A walk shows only one of those, so here are two fresh memories, one of each sign, given the same random states.


# %%
def drafted_slots(sign):
    torch.manual_seed(seed)
    states, slots = 0.02 * torch.randn(64, 64), []
    while True:
        memory = kvmem.ContextMemory(64, design=kvmem.DRAFTED)
        if sign * memory.query_proj(states).mean(0) @ memory.write_gate(states).mean(0) > 0.3:
            break
    with memory.on_write.register_forward_hook(lambda _, __, slot: slots.append(slot.item())):
        for state in states:
            memory.write(state)
    return slots


by_sign = {"q · c < 0": drafted_slots(-1), "q · c > 0": drafted_slots(+1)}

# %% tags=["folded"]
with plots.figure(2, size=(4.6, 2.2)) as panels:
    for axes, (name, slots) in zip(panels, by_sign.items(), strict=True):
        axes.plot(slots, ".")
        axes.set(title=name, xlabel="write", ylabel="slot written", ylim=(-1, 16), yticks=[0, 5, 10, 15])
locked, rotating = (len(set(slots)) for slots in by_sign.values())
say(f"The first memory writes to {locked} of 16 slots. The second reaches {rotating}, by turns and not by content.")

# %% [markdown]
# ## Repair: store the state, where a read will look
#
# A memory is of use only if reading with a cue finds what was written with it. The draft has separate, trained
# projections for writing, keys, queries and output, and nothing makes them agree. The repair `tied` uses one fixed
# basis $B$ with orthonormal columns for all four, and the running mean $\mu$ of notebook 01:
#
# $$\text{store } B\,(x - \mu), \qquad \text{read } \mu + B^\top \sum_i w_i\, m_i$$
#
# Since $B^\top B = I$, a read that picks one slot returns the state that was stored. Keys and queries use only the
# state's cue half. And as nothing here is trained, gradients cannot pull the slots together.

# %%
source(kvmem.ContextMemory.read)


# %%
def toy_memory(**changes):
    """Three slots for states of two numbers, which we can draw."""
    torch.manual_seed(seed)
    memory = kvmem.ContextMemory(2, num_slots=3, design=replace(kvmem.MemoryDesign(), **changes))
    memory.observe(torch.zeros(2))
    return memory


def at_angles(*degrees):
    angles = torch.tensor(degrees, dtype=torch.float32).deg2rad()
    return torch.stack([angles.cos(), angles.sin()], -1)


def read_back(memory, states):
    memory.write(states)
    return memory.read(states).detach()


three = at_angles(10, 130, 250)
reads = {"tied": read_back(toy_memory(), three), "not tied": read_back(toy_memory(tied=False), three)}
errors = {name: float(F.mse_loss(read, three)) for name, read in reads.items()}
assert errors["tied"] < errors["not tied"]

# %% tags=["folded"]
with plots.figure(size=(4.6, 2.8)) as (axes,):
    axes.scatter(*three.T, 140, facecolors="none", edgecolors="0.3", label="written")
    for name, read in reads.items():
        axes.scatter(*read.T, 25, label=f"read, {name}")
    axes.set(xlabel="first component", ylabel="second component", aspect="equal")
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
say(f"Three states come back with squared error {errors['tied']:.2g} when tied, and {errors['not tied']:.2g} when not.")

# %% [markdown]
# ## Repair: write to the nearest slot
#
# The repair `nearest_write` picks the slot that a read would pick. If even that one has a cosine under 0.6, the state
# is new, and takes a free slot. A slot counts its writes, $n_j$ (`mass` in the code), and keeps the mean of what it was
# given:
#
# $$n_j \leftarrow n_j + 1, \qquad m_j \leftarrow m_j + \frac{B\,(x - \mu) - m_j}{n_j}$$
#
# Every count also *fades* by 1% at each write. So a busy slot can follow a drifting encoder, and one that goes unused
# falls below 0.1 and may be given up for a new state. Slots that were never written take no part in a read.
#
# That is the rule for a stream of noisy states, which is what an agent has. A memory that is only written, and never
# told to `observe`, takes each state for a thing to keep, and merges only copies while it has room.

# %%
source(kvmem.ContextMemory._write_nearest, place, blend)


# %%
def counts_over_time(memory, states):
    rows = []
    for state in states:
        memory.write(state)
        rows.append(memory.mass[0].clone())
    return torch.stack(rows)


masses = counts_over_time(toy_memory(), at_angles(*[10] * 5, *[130] * 450, *[250] * 145))
assert masses[454, 0] < FREE_MASS < masses[4, 0]

# %% tags=["folded"]
with plots.figure(size=(4.6, 2.6)) as (axes,):
    for slot in masses.any(0).nonzero()[:, 0].tolist():
        axes.plot(masses[:, slot].where(masses[:, slot] > 0, torch.nan), label=f"slot {slot}")
    axes.set(xlabel="write (three states, one after another)", ylabel="the slot's count")
    plots.log_scale(axes)
    plots.reference(axes, "free below", FREE_MASS)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
freed_at = 5 + int((masses[5:, 0] < FREE_MASS).nonzero()[0])
say(f"Each new state takes a slot of its own. The first was written 5 times, and its slot is free by write {freed_at}.")

# %% [markdown]
# Here is the same walk as before, with the repaired memory.

# %%
repaired_log, _, repaired_report = logged_training(kvmem.MemoryDesign())
run.done("train the repaired design")
draw_writes(repaired_log)

# %% [markdown]
# ## Repair: sleep merges duplicates
#
# Noise can put one thing in two slots, which matters when slots are scarce. Sleep replays some states and then
# *consolidates*: two slots with a cosine over 0.5 become one, and the other is empty. Merging loses detail, so sleep
# stops once two slots are empty.
#
# $$m_i \leftarrow \frac{n_i\, m_i + n_j\, m_j}{n_i + n_j}$$

# %%
source(kvmem.Agent.run_sws_schema_pass, kvmem.ContextMemory.consolidate)


# %%
def held_states(memory):
    return (memory.memory @ memory.query_proj.weight)[memory.mass[0] > 0]


sleeper = toy_memory()
sleeper.write(at_angles(0, 56, 200))
before = held_states(sleeper)
freed = sleeper.consolidate()
after = held_states(sleeper)
assert len(after) == len(before) - freed < len(before)

# %% tags=["folded"]
with plots.figure(size=(4.6, 2.8)) as (axes,):
    axes.scatter(*before.T, 140, facecolors="none", edgecolors="0.3", label="slots before")
    axes.scatter(*after.T, 25, label="slots after")
    axes.set(xlabel="first component", ylabel="second component", aspect="equal")
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
say(f"{len(before)} slots become {len(after)}. Notebook 05 measures what that is worth to an agent.")

# %% [markdown]
# ## Diagnosis
#
# What `kvmem.watch` found during the two walks: first the drafted design, then the repaired one.

# %%
drafted_report

# %%
repaired_report

# %% [markdown]
# ## Result

# %% tags=["folded"]
metrics = {
    "n_writes": len(drafted_log),
    "writes_per_tick": len(drafted_log) / ticks,
    "slots_written": drafted_log.slot.nunique(),
    "slots_written_repaired": repaired_log.slot.nunique(),
    "payload_cosine": payload_cosine(drafted_log),
    "payload_cosine_repaired": payload_cosine(repaired_log),
}
verdict = f"Mode {run.arm} makes {metrics['writes_per_tick']:.1f} waking writes a tick."
if metrics["n_writes"]:
    verdict += (
        f" Drafted writes reach {metrics['slots_written']} of 16 slots, and store vectors of cosine "
        f"{metrics['payload_cosine']:.4f}. Repaired writes reach {metrics['slots_written_repaired']}, with cosine "
        f"{metrics['payload_cosine_repaired']:.2f}."
    )
run.finish(metrics, verdict, after=["train the drafted design", "train the repaired design"])
