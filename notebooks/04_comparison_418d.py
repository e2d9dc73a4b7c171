# %% [markdown]
# # Which write mode gives the agent a working memory?
#
# An agent can write to its slot memory when it trains, when it senses, at both times, or never. Experiment 418d of REE
# (Daniel Golden, Latent Fields) set out to choose among those four modes. We run it twice: on the memory as drafted,
# and with the repairs of notebooks 01 and 02.
#
# | Mode | `off` | `train_only` | `sense_only` | `both` |
# |---|---|---|---|---|
# | drafted | A0 | A1 | A2 | A3 |
# | repaired | R0 | R1 | R2 | R3 |
#
# The hard part is the word *working*. We will see that a memory to which nothing was ever written passes the
# experiment's own tests, and build one that it cannot pass. This notebook runs one arm. The study's summary
# (`summaries/418d`) compares them, and holds the decision rule.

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
p0_episodes = 20  # the first phase of training
p1_episodes = 40  # the second, with an action loss too
num_slots = 16

# %%
import copy
import math
import time
from dataclasses import dataclass, field, replace
from functools import partial

import pandas as pd
import torch
from torch.nn import functional as F
from tqdm.auto import trange

import kvmem
from kvmem import plots
from kvmem.agent.networks import LATENT
from kvmem.agent.testbed import Trainer, build_agent, cue_reads, held_out_states, measure
from kvmem.agent.worlds import make_worlds
from kvmem.diagnosis.lesions import scrambled
from kvmem.diagnosis.metrics import readback_error, slot_diversity
from kvmem.memory.addressing import cosine_scores
from kvmem.studies.run import say, source

run = kvmem.Run(globals())

# %% [markdown]
# ## The arm
#
# One class serves every arm: a design is a set of switches. To add an arm, add an entry with these fields to `ARMS`
# above, and run `kvmem run 418d --arm NAME --arm R2`.
#
# | Switch | What it repairs | Notebook |
# |---|---|---|
# | `cosine` | scores too small to select a slot | 01 |
# | `centre` | queries that are all alike | 01 |
# | `tied` | reads that do not look where writes went | 02 |
# | `nearest_write` | a constant, written to the worst slot | 02 |
# | `consolidate` | slots wasted on duplicates | 02 |


# %%
@dataclass
class Arm:
    mode: str
    drafted: bool = False
    change: dict = field(default_factory=dict)  # fields of MemoryDesign
    orthogonality: float = 0.0  # weight of that loss

    @property
    def design(self):
        return replace(kvmem.DRAFTED if self.drafted else kvmem.MemoryDesign(), **self.change)


Arm(**run.settings).design

# %% [markdown]
# ## The loss
#
# The agent walks at random in a safe and a dangerous grid world, and encodes what it senses into a state: 32 numbers
# for its body, and 32 for the world, with which it reads the memory. It learns to predict its next states, to say how
# near a hazard is and, from phase P1 on, a fixed function of the cue and the action. The specification's next remedy,
# should slots still become equal, is a fourth term that pushes them apart:
#
# $$\mathcal L = \mathcal L_\text{predict} + 0.1\, \mathcal L_\text{terrain} + 0.5\, \mathcal L_\text{action}
# + \lambda\, \mathcal L_\perp$$
#
# $$\mathcal L_\perp = \operatorname{mean}_{i \neq j} \cos^2(m_i, m_j)$$
#
# Only the `_orthogonal` arms have $\lambda > 0$.


# %%
def orthogonality_loss(slots):
    distinct = ~torch.eye(len(slots), dtype=torch.bool)
    return cosine_scores(slots, slots)[distinct].square().mean()


def loss(agent, tick, p0_episodes=20, orthogonality=0.0):
    total = agent.compute_e1_prediction_loss()
    action_bias, terrain = agent.cue_outputs(tick.state)
    if tick.terrain_target is not None:
        total = total + 0.1 * F.mse_loss(terrain, tick.terrain_target)
    if tick.episode >= p0_episodes:
        total = total + 0.5 * F.mse_loss(action_bias, tick.action_target())
    if orthogonality:
        total = total + orthogonality * orthogonality_loss(agent.context_memory.memory.clone())
    return total


# %% [markdown]
# Here is the fourth term alone, on 16 slots that have become nearly equal.

# %% tags=["folded"]
torch.manual_seed(seed)
slots = (0.01 * (torch.randn(128) + 0.2 * torch.randn(16, 128))).requires_grad_()
optimiser, spreading = torch.optim.Adam([slots], lr=1e-4), []
for _ in range(200):
    spreading.append(slot_diversity(slots))
    optimiser.zero_grad()
    orthogonality_loss(slots).backward()
    optimiser.step()
with plots.figure(size=(4.6, 2.3)) as (axes,):
    axes.plot(spreading)
    axes.set(xlabel="step", ylabel="1 − mean cosine", ylim=(0, 1.15))
    plots.reference(axes, "random slots", 1)
say(
    f"It takes 1 − the mean cosine between slots from {spreading[0]:.2f} to {spreading[-1]:.2f}. It does nothing for "
    "small scores or alike queries, so attention can stay as uniform as before."
)

# %% [markdown]
# Notice what is missing: no term needs the memory. Each head can get by on the state, or on a constant. So the loss
# will fall whether the memory works or not, and we must look elsewhere for evidence.
#
# ## The schedule, without sleep and with it
#
# The world changes every 5 episodes, and an agent that sleeps does so after every 10. An episode is the loop that
# notebooks 01 and 02 use too.

# %%
source(Trainer.live)

# %%
SLEEP_EVERY = 10


def live_until(trainer, worlds, episodes, sleeps=False):
    """Returns the slots' diversity after each episode."""
    diversity = {}
    for episode in trange(trainer.episodes, episodes, desc="with sleep" if sleeps else "awake", leave=False):
        trainer.live(worlds[episode // 5 % len(worlds)])
        if sleeps and trainer.episodes % SLEEP_EVERY == 0:
            trainer.agent.run_sws_schema_pass()
        diversity[trainer.episodes] = slot_diversity(trainer.agent.context_memory.memory)
    return diversity


# %% [markdown]
# The two conditions are one agent until the first sleep. From there they meet the same worlds and take the same random
# actions, so sleep is all that differs. In a tied design the predictor's gradient reaches neither the encoder nor the
# memory, so the sleeper need not run its predictor; no metric changes.


# %%
def train(settings, worlds):
    agent = build_agent(
        worlds[0], seed, design=settings.design, num_slots=num_slots, sd016_writepath_mode=settings.mode
    )
    own_loss = partial(loss, p0_episodes=run.size(p0_episodes, 10), orthogonality=settings.orthogonality)
    awake, episodes = Trainer(agent, own_loss, seed), run.size(p0_episodes + p1_episodes, 12)

    started = time.perf_counter()
    with kvmem.watch(agent.context_memory) as watcher:
        shared = live_until(awake, worlds, min(SLEEP_EVERY, episodes))
    sleeper = copy.deepcopy(awake)
    with watcher:
        curves = {"without sleep": shared | live_until(awake, worlds, episodes)}
    ms_per_tick = 1000 * (time.perf_counter() - started) / awake.ticks
    watcher.check(awake.ticks, **cue_reads(agent, held_out_states(agent, worlds, seed)))

    if settings.design.tied:
        sleeper.agent.predictor.forward = lambda window, read: window[:, 1:]
    if sleeper.episodes == SLEEP_EVERY:
        sleeper.agent.run_sws_schema_pass()
    curves["with sleep"] = shared | live_until(sleeper, worlds, episodes, sleeps=True)
    return awake, sleeper, pd.DataFrame(curves), watcher.report(), ms_per_tick


settings, worlds = Arm(**run.settings), make_worlds(env)
awake, sleeper, diversity, report, ms_per_tick = train(settings, worlds)
assert (awake.agent.n_writes > 0) == (settings.mode != "off")
assert sleeper.agent.n_sleep_writes == 8 * (sleeper.episodes // SLEEP_EVERY) and awake.agent.n_sleep_writes == 0
run.done("train")

# %% [markdown]
# ## The specification's tests
#
# On 1,024 states from new walks, with writes off, the specification asks that the attention weights $w$ are not
# uniform, and that the slots $m_i$ differ:
#
# $$\text{entropy} = -\sum_i w_i \log w_i < 2.5$$
#
# $$\text{diversity} = 1 - \operatorname{mean}_{i \neq j} \cos(m_i, m_j) > 0.5$$
#
# It also asks that sleep changes `action_class_entropy`: how varied the action head's largest output is over those
# states. The agent never acts on that output, and it is often constant. This needs several seeds, so the summary judges
# it.

# %%
agent, states = awake.agent, held_out_states(awake.agent, worlds, seed)
without = measure(agent, states)
with_sleep = measure(sleeper.agent, held_out_states(sleeper.agent, worlds, seed))
run.done("measure")

# %% tags=["folded"]
memory = agent.context_memory
weights = memory.attend(*memory.address(states[:120, LATENT:])).detach()
with plots.figure(2, size=(4.6, 2.5)) as (attention, spread):
    plots.heat_map(attention, weights.T, "slot", "step of a walk", "attention weight", most=1)
    for name, style in [("without sleep", "-"), ("with sleep", ":")]:
        spread.plot(diversity[name], style, label=name)
    spread.set(xlabel="episode", ylabel="slot diversity", ylim=(-0.05, 1.15))
    plots.reference(spread, "criterion", 0.5)
    spread.legend()
say(
    f"{awake.ticks:,} ticks made {agent.n_writes:,} waking writes. Entropy is {without['attn_entropy_mean']:.2f}, "
    f"where uniform is {math.log(num_slots):.2f}, and diversity is {without['slot_diversity']:.2f}."
)

# %% [markdown]
# ## A memory that holds nothing passes them
#
# Take a repaired memory, and never write to it. Its slots are random, and random vectors are nearly orthogonal, so
# diversity is 1. Centred queries point in many directions, and cosine scores are sharp, so each picks *some* slot and
# entropy is low. Both tests are about addressing. Neither asks what a slot holds.


# %%
def with_blank_memory(agent, states):
    blank = copy.deepcopy(agent)
    blank.context_memory = build_agent(worlds[0], seed, num_slots=num_slots).context_memory
    blank.context_memory.observe(states)
    return blank


blank = with_blank_memory(agent, states)
never_written = measure(blank, states)
say(
    f"With no write at all, entropy is {never_written['attn_entropy_mean']:.2f} and diversity is "
    f"{never_written['slot_diversity']:.2f}, and {never_written['slots_used']} of {num_slots} slots are read."
)

# %% [markdown]
# ## A test that needs content: read-back
#
# A memory that works gives back what it was given. So we read with half of a state $x$, and ask how well the read $r$
# recovers all of it, allowing one gain $a$:
#
# $$\text{error} = \frac{\sum \lVert (x - \bar x) - a\,(r - \bar r) \rVert^2}{\sum \lVert x - \bar x \rVert^2}$$
#
# An error of 1 is no better than guessing the mean state. There are two controls. One is the memory that was never
# written. The other is this memory *scrambled*, with its values permuted against its keys at every read, which leaves
# entropy and diversity as they are and should bring the error back to 1.

# %%
source(readback_error)

# %%
with torch.no_grad():
    reads = {"this arm": agent.cue_context(states), "never written": blank.cue_context(states)}
    with scrambled(agent.context_memory):
        reads["scrambled"] = agent.cue_context(states)
errors = {name: readback_error(read, states) for name, read in reads.items()}
assert errors["scrambled"] > 0.9
run.done("read back")

# %% tags=["folded"]
main_direction = torch.linalg.svd(states - states.mean(0), full_matrices=False).Vh[0]
truth = ((states - states.mean(0)) @ main_direction).numpy()
with plots.figure(3, columns=3, size=(3.4, 2.8)) as panels:
    for axes, (name, read) in zip(panels, reads.items(), strict=True):
        axes.scatter(truth, (read - read.mean(0)) @ main_direction, 3, alpha=0.4)
        axes.axline((0, 0), slope=1, color="0.4", linestyle="--", linewidth=1)
        axes.set(
            title=f"{name}: error {errors[name]:.2f}", xlabel="state, on its main axis", ylabel="read, on that axis"
        )
        axes.set(xlim=(truth.min(), truth.max()), ylim=(truth.min(), truth.max()))
        axes.locator_params(nbins=4)
say(
    f"A perfect memory would lie on the dashed line. This one's error is {errors['this arm']:.2f}, against "
    f"{errors['never written']:.2f} if never written and {errors['scrambled']:.2f} if scrambled."
)

# %% [markdown]
# The blank memory can come a little under 1, since a slot that wins a cue leans the cue's way. We allow only one gain
# because a freely fitted probe (`readback_error_fitted`) learns what each slot stands for, whatever it holds, and so
# flatters a blank memory.
#
# ## Diagnosis
#
# What `kvmem.watch` finds in the agent without sleep: in its writes and gradients, and in its reads of those states.

# %%
run.save_table("findings", pd.DataFrame({"code": report.codes or [report.status]}))
report

# %% [markdown]
# ## Result

# %% tags=["folded"]
metrics = without | {f"{name}_with_sleep": value for name, value in with_sleep.items()}
metrics |= {
    "action_class_entropy_delta": with_sleep["action_class_entropy"] - without["action_class_entropy"],
    "n_sleep_writes": sleeper.agent.n_sleep_writes,
    "ticks": awake.ticks,
    "ms_per_tick": ms_per_tick,
}
verdict = f"Arm {run.arm} (mode {settings.mode}) is {report.status}"
verdict += f": {', '.join(report.codes)}." if report.codes else "."
verdict += (
    f" It reads a state back with error {without['readback_error']:.2f}, against "
    f"{without['readback_error_scrambled']:.2f} when scrambled. Attention entropy is "
    f"{without['attn_entropy_mean']:.2f}, over {without['slots_used']} of {num_slots} slots."
)
run.finish(metrics, verdict, after=["train", "measure", "read back"])
