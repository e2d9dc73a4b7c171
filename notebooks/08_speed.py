# %% [markdown]
# # Is every interface fast enough?
#
# Each arm times one kind of work beside its baseline, in the same process, at a small size and at ten times that.
# Ratios carry from one machine to another better than seconds do. Run this study with nothing else going on.

# %% tags=["study"]
STUDY = "speed"
ARMS = ["tick", "watch", "write", "learnt", "epoch", "teach", "lora", "large_memory", "load", "sweep", "command"]
SEEDS = [0]
JOBS = 1  # so that arms do not disturb each other's timings
HEADLINE = ["targets_met", "targets"]
FILES = ["facts"]
CHOICES = {"dtype": ["auto", "float32", "bfloat16"]}
LEAST = {"most_facts": 10, "threads": 0}

# %% tags=["parameters"]
arm = "tick"
seed = 0
model = "HuggingFaceTB/SmolLM2-135M"
dtype = "auto"
facts = ""  # a file of facts; empty for generated ones
most_facts = 1000  # the larger size of arm teach
threads = 1

# %%
import json
import os
import random
import subprocess
import sys
import tempfile
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

import jupytext
import pandas as pd
import torch
from torch.nn import functional as F

import kvmem
from kvmem.agent.learning import Schedule, train
from kvmem.agent.networks import Predictor
from kvmem.agent.testbed import Trainer, build_agent
from kvmem.agent.worlds import make_worlds
from kvmem.data import shipped
from kvmem.facts.matching import Matcher
from kvmem.facts.slots import Slots
from kvmem.lm.hardware import load_model
from kvmem.lm.lora import train_lora
from kvmem.lm.scoring import ask, forward_pass, left_padded
from kvmem.lm.splicing import choose_layer
from kvmem.lm.training import encode
from kvmem.memory.addressing import cosine_scores
from kvmem.studies.borrowing import definitions
from kvmem.studies.run import say, show
from kvmem.studies.timing import Cost, measured

run = kvmem.Run(globals())

# %% [markdown]
# ## Timing
#
# A pair is timed in turns, so that a busy moment does not favour either side, and each keeps its fastest round.


# %%
def alternating(ours, baseline, rounds):
    costs = {ours: [], baseline: []}
    for turn in range(rounds):
        for work in (ours, baseline) if turn % 2 else (baseline, ours):
            with measured() as cost:
                work()
            costs[work].append(cost)
    return [min(taken, key=lambda cost: cost.seconds) for taken in costs.values()]


def note(work, size, ours, baseline, most):
    """`most` is the target for our time ÷ the baseline's."""
    rows.append((work, size, ours.seconds, baseline.seconds, most, ours.peak_mb, baseline.peak_mb or None))


QUESTIONS = [
    "Who maintains {}?",
    "Where was {} born?",
    "When was {} founded?",
    "What is the capital of {}?",
    "Which company makes {}?",
    "What language is spoken in {}?",
    "Who wrote {}?",
    "Which river runs through {}?",
]


def invented(count):
    rng, syllables = random.Random(seed), ["ka", "lo", "mi", "ran", "tel", "vos", "un", "dre", "pa", "shi", "or", "bek"]
    names = ["".join(rng.choices(syllables, k=3)).title() for _ in range(2 * count)]
    return [kvmem.Fact(rng.choice(QUESTIONS).format(f"{names[-1 - i]} {i}"), names[i]) for i in range(count)]


def lesson(count):
    return kvmem.read_facts(facts)[:count] if facts else invented(count)


# %% [markdown]
# ## The agent
#
# `tick`: training at the testbed's sizes, against the original's predictor, which is rolled out step by step under
# default Adam. Ours feeds each step the true previous state, so it is one call; that is a different loss, and we report
# both. `watch`: the same training, watched against unwatched.


# %%
class RolledOut(Predictor):
    def forward(self, window, read):
        step, predictions, carry = self.prior(torch.cat([window[:, 0], read], -1))[:, None], [], None
        for _ in range(window.shape[1] - 1):
            output, carry = self.lstm(step, carry)
            step = self.decoder(output)
            predictions.append(step)
        return torch.cat(predictions, 1)


loss_of_418d = definitions("418d").loss


def train_agent(episodes, rollout=False, watched=False):
    worlds = make_worlds()
    agent = build_agent(worlds[0], seed, sd016_writepath_mode="sense_only")
    if rollout:
        agent.predictor = RolledOut()
    trainer = Trainer(agent, loss_of_418d, seed)
    if rollout:
        trainer.optimiser = torch.optim.Adam(trainer.parameters, lr=1e-4)
    with kvmem.watch(agent.context_memory) if watched else nullcontext():
        for episode in range(episodes):
            trainer.live(worlds[episode // 5 % 2])
    return agent


def time_tick():
    agents = {False: train_agent(1)}  # the first optimiser pays for imports
    for episodes in run.size([2, 20], [1]):
        jobs = [lambda r=rollout, n=episodes: agents.update({r: train_agent(n, r)}) for rollout in (False, True)]
        note("418d training", f"{episodes} episodes", *alternating(*jobs, rounds=2), 1 / 4)
    losses = [sum(agents[r].compute_e1_prediction_loss().item() for _ in range(20)) / 20 for r in (False, True)]
    say(f"Each one's own prediction loss at the end: {losses[0]:.2g} for ours, {losses[1]:.2g} rolled out.")


def time_watch():
    for episodes in run.size([2, 20], [1]):
        jobs = [partial(train_agent, episodes, watched=watched) for watched in (True, False)]
        rounds = run.size(6 + 40 // episodes, 1)  # a short loop needs more, to tell 5% from noise
        note("training under watch", f"{episodes} episodes", *alternating(*jobs, rounds), 1.05)


# %% [markdown]
# `write`: distinct states into as many slots, against release 0.2.0's way, which projected and searched every slot for
# each state. `learnt`: notebook 09's whole loop, acting and training, with slots against a GRU of 128 units.


# %%
@torch.no_grad()
def write_by_searching(memory, states):
    slots, mass = memory.memory.data, memory.mass[0]
    for state in states:
        mass *= memory.design.fade
        payload, free = memory.query_proj(state), mass < 0.1
        best, nearest = cosine_scores(payload[None], memory.key_proj(slots))[0].masked_fill(free, -2).max(-1)
        is_novel = (best < memory.design.novelty) & free.any()
        slot = torch.where(is_novel, mass.argmin(), nearest)
        mass[slot] = mass[slot] * ~is_novel + 1
        slots[slot] = slots[slot].lerp(payload, 1 / mass[slot])


def time_write():
    for width in run.size([64, 768], [8]):
        for count in run.size([160, 1600], [4]):
            ours, states = kvmem.ContextMemory(width, num_slots=count), torch.randn(count, width)
            # Untied slots are 128 wide whatever the state's width, as all of 0.2.0's were.
            narrow = kvmem.ContextMemory(width, num_slots=count, design=kvmem.MemoryDesign(tied=False))

            def afresh(write, memory, states=states):
                memory.clear()
                write(memory, states)

            jobs = partial(afresh, kvmem.ContextMemory.write, ours), partial(afresh, write_by_searching, narrow)
            note(f"writing states {width} wide", f"{count:,} states", *alternating(*jobs, 2), 1 / 10)


def time_learnt():
    tasks = definitions("memory-tasks")
    for slots in run.size([16, 64, 160], [4]):
        built = [tasks.build(arm, "kvmem/CuedRandom-v0", seed, slots, run.size(64, 2)) for arm in ("slots", "gru")]
        jobs = [partial(train, *each, tasks.ppo_loss, Schedule(run.size(24_000, 1))) for each in built]
        note("learnt slots ÷ a GRU", f"{slots} slots", *alternating(*jobs, run.size(3, 1)), 1 / 1.5)
        acting = alternating(*(partial(lives.play, policy) for policy, lives in built), run.size(4, 1))
        say(f"With {slots} slots, acting alone takes {acting[0].seconds / acting[1].seconds:.1f} times the GRU's time.")


# %% [markdown]
# ## Training a memory in a language model
#
# `epoch`: against the specification's way, which is the whole model with checkpointing, in float32, on padded batches
# of 8.


# %%
def time_epoch():
    training = definitions("anti-collapse")
    for count in run.size([48, 480], [8]):
        llm, tokenizer = load_model(model, dtype)
        layer = choose_layer(llm)
        examples = encode(llm, tokenizer, layer, [(*fact, 0) for fact in (lesson(count) * 3)[:count]])
        ours, optimiser = training.begin(llm, tokenizer, examples, [], training.Recipe())
        kvmem.splice(llm, ours, layer)
        epoch = partial(training.train_epoch, llm, layer, ours, optimiser, examples, training.Recipe(), 1)
        whole, memory = load_model(model, "float32")[0].train(), kvmem.ExplicitKVMemory(llm.config.hidden_size)
        kvmem.splice(whole, memory)
        whole.activation_checkpointing_enable({"use_reentrant": True})
        optimiser = torch.optim.AdamW(memory.parameters())

        def as_specified(examples=examples, whole=whole, optimiser=optimiser):
            for batch in (examples[start : start + 8] for start in range(0, len(examples), 8)):
                inputs = left_padded([example.ids for example in batch], whole.device)
                answers = left_padded([example.ids[example.first + 1 :] for example in batch], whole.device)
                labels = answers["input_ids"].masked_fill(answers["attention_mask"] == 0, -100)
                labels = F.pad(labels, (inputs["input_ids"].shape[1] - labels.shape[1], 0), value=-100)
                optimiser.zero_grad()
                whole(**inputs, labels=labels, use_cache=False).loss.backward()
                optimiser.step()

        costs = alternating(epoch, as_specified, rounds=2 if count < 100 else 1)
        most = 1 / 6 if llm.dtype == torch.float32 else 1 / 12
        note(f"anti-collapse epoch, {llm.dtype}", f"{count} prompts", *costs, most)


# %% [markdown]
# ## Teaching
#
# `teach`: attaching and teaching, with keys and the search for conflicts, against one forward pass over the prompts;
# once with the check by generation and once without. A fact should cost no more in the larger lesson. `lora`: against
# peft's LoRA, trained until it has the same recall. Like the model, the two encoders are loaded beforehand.


# %%
def teach(llm, tokenizer, taught):
    Matcher().checker.chances.cache_clear()
    recall = len(kvmem.attach(llm, tokenizer).teach(taught).learnt) / len(taught)
    kvmem.remove_memory(llm)
    return recall


def time_teach():
    llm, tokenizer = load_model(model, dtype)
    each, checks = {}, []
    Matcher().prepare()

    def timed_check(*args):
        with measured() as cost:
            checks.append(cost)
            return ask(*args)

    for taught in map(lesson, run.size([most_facts // 10, most_facts], [2])):
        prompts, size = [fact.prompt for fact in taught], f"{len(taught):,} facts"
        jobs = partial(teach, llm, tokenizer, taught), partial(forward_pass, llm, tokenizer, prompts)
        checks.clear()
        with patch("kvmem.facts.memory.ask", timed_check):
            ours, yardstick = alternating(*jobs, rounds=1)
        note("teaching ÷ a forward pass", size, ours, yardstick, 2.5)
        unchecked = replace(ours, seconds=ours.seconds - sum(check.seconds for check in checks))
        note("the same without the check", size, unchecked, yardstick, 1.5)
        each[len(taught)] = replace(ours, seconds=ours.seconds / len(taught))
    note("teaching, a fact", f"{max(each):,} ÷ {min(each):,} facts", each[max(each)], each[min(each)], 1)


def time_lora():
    Matcher().prepare()
    for taught in map(lesson, run.size([20, 200], [2])):
        llm, tokenizer = load_model(model, dtype)
        with measured() as ours:
            recall = teach(llm, tokenizer, taught)
        with measured() as theirs:
            adapted, epochs = train_lora(llm, tokenizer, taught, 0.002, min(recall, 0.99), run.size(40, 1))
        right = ask(adapted, tokenizer, *zip(*taught, strict=True))[1]
        say(f"{len(taught)} facts: recall {recall:.3f}; LoRA's is {sum(right) / len(right):.3f} in {epochs} epochs.")
        note("teaching ÷ LoRA", f"{len(taught)} facts", ours, theirs, 1 / 15)


# %% [markdown]
# ## A large memory
#
# `large_memory`: 16 facts are taught, and the memory is filled up with copies of their values under other prompts. The
# first 10,000 have real keys, and the rest random ones, which cost as much to search but are never near a prompt.
# Generation is 32 tokens for each of four taught and four reworded prompts, and eight everyday questions, against the
# model without a memory. Adding or forgetting one fact is held against two seconds.


# %%
def forget_judgements():
    """The matcher remembers what it has judged, which would flatter any repeat."""
    matcher = Matcher()
    matcher.encoder.known.clear()
    matcher.encoder.kinds.cache_clear()
    matcher.checker.chances.cache_clear()


def generate_afresh(llm, tokenizer, prompts):
    forget_judgements()
    for prompt in prompts:
        inputs, tokens = left_padded(tokenizer([prompt]).input_ids, llm.device), run.size(32, 2)
        llm.generate(**inputs, max_new_tokens=tokens, min_new_tokens=tokens, do_sample=False, pad_token_id=0)


def fill(memory, real, count, encoded):
    prompts = [fact.prompt for fact in lesson(count)[len(real) + 1 :]]
    prompts += [fact.prompt for fact in invented(count)[::-1]][: count - 1 - len(real) - len(prompts)]
    keys = F.normalize(torch.randn(len(prompts), len(real[0].key)))
    keys[:encoded] = torch.stack(memory.matcher.encoder.remember(prompts[:encoded]))
    copies = [replace(real[i % len(real)], prompt=prompt, key=keys[i]) for i, prompt in enumerate(prompts)]
    memory.slots = Slots(real + copies)


def time_large_memory():
    (llm, tokenizer), (added, *taught) = load_model(model, dtype), lesson(run.size(17, 3))
    bare = load_model(model, dtype)[0]
    bare.load_state_dict(llm.state_dict(), assign=True)  # the very same weights, so that only the memory differs
    memory = kvmem.attach(llm, tokenizer)
    memory.teach(taught)
    real = memory.slots.slots
    kinds = {
        "taught": ([fact.prompt for fact in taught[:4]], 1.05),
        "reworded": ([fact.paraphrase or f"Do you know {fact.prompt}" for fact in taught[:4]], 1.10),
        "unrelated": (shipped("questions.txt").read_text("utf-8").splitlines()[:: run.size(50, 400)], 1.05),
    }
    for count in run.size([10_000, 100_000], [20]):
        fill(memory, real, count, encoded=10_000)
        memory.explain(added.prompt)  # makes the indices
        with measured() as adding:
            memory.teach([added])
        with measured() as forgetting:
            memory.forget(added.prompt)
        note("adding one fact", f"{count:,} facts", adding, Cost(2), 1)
        note("forgetting one fact", f"{count:,} facts", forgetting, Cost(2), 1)
        for kind, (prompts, most) in kinds.items():
            jobs = [partial(generate_afresh, each, tokenizer, prompts) for each in (llm, bare)]
            note(f"generation, {kind} prompts", f"{count:,} facts", *alternating(*jobs, run.size(3, 1)), most)


# %% [markdown]
# `load`: in a new process and without the network, loading a saved memory against loading its model. The encoder and
# the checker are read when a prompt first needs them, so we also give the time of the first answer to a rewording.

# %%
LOADING = """import json, sys, torch, kvmem
from kvmem.lm.hardware import load_model
from kvmem.studies.timing import measured
torch.set_num_threads(1)
name, dtype, folder, prompt = sys.argv[1:]
with measured() as loading_model:
    llm, tokenizer = load_model(name, dtype)
with measured() as loading_memory:
    memory = kvmem.load(folder, llm, tokenizer)
with measured() as first:
    memory.explain(prompt)
print(json.dumps([vars(cost) for cost in (loading_memory, loading_model, first)]))
"""


def time_load():
    memory, taught = kvmem.attach(*load_model(model, dtype)), lesson(run.size(16, 2))
    memory.teach(taught)
    real, offline = memory.slots.slots, os.environ | {"HF_HUB_OFFLINE": "1"}
    for count in run.size([1000, 10_000], [20]):
        fill(memory, real, count, encoded=1)
        with tempfile.TemporaryDirectory() as folder:
            memory.save(folder)
            words = [sys.executable, "-c", LOADING, model, dtype, folder, f"Do you know {taught[0].prompt}"]
            printed = subprocess.run(words, env=offline, capture_output=True, check=True).stdout
        ours, baseline, first = (Cost(**cost) for cost in json.loads(printed))
        note("loading ÷ loading the model", f"{count:,} facts", ours, baseline, 1)
        say(f"With {count:,} facts, the first rewording then takes {first.seconds:.1f} s.")


# %% [markdown]
# ## The command
#
# `sweep`: runs of a notebook that only imports torch and makes an optimiser, one at a time, so that all is overhead;
# against a loop of plain `papermill` and `jupyter nbconvert`. Ours includes its summary. `command`: against one second.


# %%
def command(*words, check=True):
    subprocess.run([sys.executable, "-m", *map(str, words)], capture_output=True, check=check)


EMPTY = """# %% tags=["parameters"]
seed = 0
# %%
import torch, kvmem
run = kvmem.Run(globals())
torch.optim.Adam([torch.zeros(1, requires_grad=True)])
run.finish({"done": 1})
"""


def time_sweep():
    with tempfile.TemporaryDirectory() as folder:
        notebook, seeds = Path(folder, "empty.ipynb"), range(run.size(12, 1))
        jupytext.write(jupytext.reads(EMPTY, "py:percent"), notebook)
        with measured(children=True) as ours:
            command("kvmem", "run", notebook, "--jobs", 1, "--out", folder, *(f"--seed={seed}" for seed in seeds))
        with measured(children=True) as plain:
            for each in seeds:
                executed = f"{folder}/{each}.ipynb"
                command("papermill", notebook, executed, "-p", "seed", each, "-k", "python3", "-l", "python")
                command("nbconvert", "--to", "html", executed)
    note("a sweep's overhead", f"{len(seeds)} runs", ours, plain, 1 / 3)


def time_command():
    for words in ("--help", "list", "run 418d --set typo=1"):
        with measured(children=True) as cost:
            command("kvmem", *words.split(), check="typo" not in words)
        note(f"kvmem {words}", "", cost, Cost(1), 1)


# %% [markdown]
# ## This arm's timings
#
# `ratio` is our time ÷ the baseline's, and `target` is the most that it should be.

# %%
rows = []
globals()[f"time_{run.arm}"]()
table = pd.DataFrame(
    rows, columns=["work", "size", "ours (s)", "baseline (s)", "target", "peak MB", "baseline's peak MB"]
)
table.insert(4, "ratio", table["ours (s)"] / table["baseline (s)"])
run.save_table("timings", table)
run.done("time")
show(table, index=False)

# %%
met = int((table.ratio <= table.target).sum())
run.finish(
    {"targets_met": met, "targets": len(table), "worst_ratio_to_target": (table.ratio / table.target).max()},
    f"Arm {run.arm} meets {met} of its {len(table)} targets.",
    after=["time"],
)
