# %% [markdown]
# # When does each write mode write, where, and what?
#
# The specification adds two hooks. B1 writes a replayed state once the prediction error is known; B2 writes the present
# state in `sense()`. The flag `sd016_writepath_mode` selects neither, one or both, and sleep writes on its own.
#
# **Prediction.** The hooks will fire as specified, and the drafted rule will waste them: it stores a sigmoid's output,
# about 0.5 everywhere, in the slot that matches *worst*. The repaired rule stores the state in the slot that matches
# best. We run both.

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
import pandas as pd
import torch

import kvmem
from kvmem import plots
from kvmem.agent.testbed import Trainer, build_agent, random_walk
from kvmem.agent.worlds import make_worlds
from kvmem.diagnosis.metrics import pair_cosine
from kvmem.studies.run import show

run = kvmem.Run(globals())
worlds = make_worlds()

# %% [markdown]
# ## When writes fire
#
# Count what reaches the memory during one call of each entry point, awake and then offline.

# %%
agent = build_agent(worlds[0], seed, design=kvmem.DRAFTED, **run.settings)
observation, _ = next(random_walk(worlds[0], seed))
for _ in range(10):
    agent.sense(observation)


def writes_during(call):
    with kvmem.watch(agent.context_memory) as watcher:
        call()
    return watcher.n_writes


calls = {
    "sense() (B2)": lambda: agent.sense(observation),
    "compute_e1_prediction_loss() (B1)": agent.compute_e1_prediction_loss,
    "run_sws_schema_pass()": agent.run_sws_schema_pass,
}
counts = {}
for condition in ("awake", "offline"):
    agent.offline = condition == "offline"
    counts[condition] = {name: writes_during(call) for name, call in calls.items()}
assert list(counts["offline"].values()) == [0, 0, 8]
show(pd.DataFrame(counts))

# %% [markdown]
# ## Where they go, and what they store
#
# Train each design, logging every write at the memory's `on_write` probe point.


# %%
def logged_training(design):
    agent = build_agent(worlds[0], seed, design=design, **run.settings)
    trainer, log = Trainer(agent, worlds, seed), []
    agent.context_memory.on_write.register_forward_hook(
        lambda _, seen, slot: log.append((trainer.ticks, slot.item(), seen[1][0]))
    )
    with kvmem.watch(agent.context_memory, every=100) as watcher:
        trainer.train(until=run.size(episodes, 3))
    return pd.DataFrame(log, columns=["tick", "slot", "payload"]), trainer.ticks, watcher.report()


designs = {"drafted": logged_training(kvmem.DRAFTED), "repaired": logged_training(kvmem.MemoryDesign())}
metrics = {}
with plots.figure(4, columns=2, size=(5, 2.6)) as panels:
    for column, (name, (log, ticks, _)) in enumerate(designs.items()):
        suffix = "_repaired" * (name == "repaired")
        metrics |= {
            "n_writes": len(log),
            "writes_per_tick": len(log) / ticks,
            f"slots_written{suffix}": log.slot.nunique(),
        }
        panels[column].scatter(log.tick, log.slot, 6)
        panels[column].set(title=name, xlabel="tick", ylabel="slot written", xlim=(0, ticks), ylim=(-1, 16))
        panels[column].locator_params("y", integer=True)
        panels[column + 2].set(xlabel="component", ylabel="stored value (12 writes)")
        if len(log):
            payloads = torch.stack(list(log.payload))
            metrics[f"payload_cosine{suffix}"] = pair_cosine(payloads)
            panels[column + 2].plot(payloads[:: len(log) // 12 + 1].T, linewidth=0.6)

# %% [markdown]
# ## Diagnosis
#
# First the drafted design, then the repaired one.

# %%
designs["drafted"][2]

# %%
designs["repaired"][2]

# %% [markdown]
# ## Result

# %%
verdict = f"Mode {run.settings['sd016_writepath_mode']} makes {metrics['writes_per_tick']:.1f} waking writes a tick."
if metrics["n_writes"]:
    verdict += (
        f" Drafted writes reach {metrics['slots_written']} of 16 slots with payloads of cosine "
        f"{metrics['payload_cosine']:.4f}; repaired ones reach {metrics['slots_written_repaired']}, with cosine "
        f"{metrics['payload_cosine_repaired']:.2f}."
    )
run.finish(metrics, verdict)
