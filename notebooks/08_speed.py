# %% [markdown]
# # Is every interface fast enough?
#
# Each arm times one kind of work beside its baseline, in the same process, at a small size and at ten times that.
# Ratios carry from one machine to another better than seconds do. Run this study with nothing else going on.

# %% tags=["study"]
STUDY = "speed"
ARMS = {"tick": {}, "watch": {}, "epoch": {}, "teach": {}, "lora": {}, "large_memory": {}, "sweep": {}, "command": {}}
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
import random
import subprocess
import sys
import tempfile
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

import jupytext
import pandas as pd
import torch
from torch.nn import functional as F

import kvmem
from kvmem.agent.networks import Predictor
from kvmem.agent.testbed import Trainer, build_agent
from kvmem.agent.worlds import make_worlds
from kvmem.facts.matching import Matcher
from kvmem.facts.slots import Slots
from kvmem.lm.hardware import load_model
from kvmem.lm.lora import train_lora
from kvmem.lm.scoring import ask, forward_pass, left_padded
from kvmem.lm.splicing import choose_layer
from kvmem.lm.training import encode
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


def lesson(count):
    if facts:
        return kvmem.read_facts(facts)[:count]
    rng, syllables = random.Random(seed), ["ka", "lo", "mi", "ran", "tel", "vos", "un", "dre", "pa", "shi", "or", "bek"]
    names = ["".join(rng.choices(syllables, k=3)).title() for _ in range(2 * count)]
    return [kvmem.Fact(rng.choice(QUESTIONS).format(f"{names[-1 - i]} {i}"), names[i]) for i in range(count)]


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
        most = 1 / 4 if llm.dtype == torch.float32 else 1 / 8
        note(f"anti-collapse epoch, {llm.dtype}", f"{count} prompts", *costs, most)


# %% [markdown]
# ## Teaching
#
# `teach`: attaching and teaching, its check by generation included, against one forward pass over the prompts; and a
# fact should cost no more in the larger lesson. `--set most_facts=10000` takes up to an hour. `lora`: against peft's
# LoRA, trained until it has the same recall. Like the model, the two encoders are loaded beforehand.


# %%
def teach(llm, tokenizer, taught):
    Matcher().checker.chances.cache_clear()
    recall = len(kvmem.attach(llm, tokenizer).teach(taught).learnt) / len(taught)
    kvmem.remove_memory(llm)
    return recall


def time_teach():
    llm, tokenizer = load_model(model, dtype)
    each = {}
    Matcher().prepare()
    for taught in map(lesson, run.size([most_facts // 10, most_facts], [2])):
        prompts = [fact.prompt for fact in taught]
        jobs = partial(teach, llm, tokenizer, taught), partial(forward_pass, llm, tokenizer, prompts)
        ours, yardstick = alternating(*jobs, rounds=1)
        note("teaching ÷ a forward pass", f"{len(taught):,} facts", ours, yardstick, 10)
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
        note("teaching ÷ LoRA", f"{len(taught)} facts", ours, theirs, 1 / 5)


# %% [markdown]
# ## A large memory
#
# `large_memory`: 16 facts are taught, and the memory is filled up with copies of their values under other subjects,
# which cost the same to look up. Generation is 16 tokens for a taught, a reworded and an unrelated prompt, against
# the model with its memory removed. Adding or forgetting one fact is held against two seconds.


# %%
def forget_judgements():
    """The matcher remembers what it has judged, which would flatter any repeat."""
    matcher = Matcher()
    matcher.encoder.known.clear()
    matcher.encoder.kinds.cache_clear()
    matcher.checker.chances.cache_clear()


def generate_afresh(llm, **inputs):
    forget_judgements()
    llm.generate(**inputs)


def time_large_memory():
    (llm, tokenizer), taught = load_model(model, dtype), lesson(run.size(17, 3))
    memory = kvmem.attach(llm, tokenizer)
    memory.teach(taught[1:])
    real = memory.slots.slots
    asked = taught[1].prompt
    prompts = {
        "taught": asked,
        "reworded": f"Do you know {asked[0].lower()}{asked[1:]}",
        "unrelated": "Why is it dark?",
    }
    for count in run.size([1000, 10_000], [100]):
        fillers = [QUESTIONS[i % len(QUESTIONS)].format(f"Item {i}") for i in range(count - len(real))]
        keys = memory.matcher.encoder.keys(fillers)
        copies = [replace(real[i % len(real)], prompt=fillers[i], key=keys[i]) for i in range(len(fillers))]
        memory.slots = Slots(real + copies)
        with measured() as adding:
            memory.teach(taught[:1])
        with measured() as forgetting:
            memory.forget(taught[0].prompt)
        note("adding one fact", f"{count:,} facts", adding, Cost(2), 1)
        note("forgetting one fact", f"{count:,} facts", forgetting, Cost(2), 1)
        bare = load_model(model, dtype)[0]
        bare.load_state_dict(llm.state_dict(), assign=True)  # the very same weights, so that only the memory differs
        for kind, prompt in prompts.items():
            inputs = left_padded(tokenizer([prompt]).input_ids, llm.device)
            options = {"max_new_tokens": 16, "min_new_tokens": 16, "do_sample": False, "pad_token_id": 0}
            jobs = [partial(generate_afresh, each, **inputs, **options) for each in (llm, bare)]
            note(f"generation, {kind} prompt", f"{count:,} facts", *alternating(*jobs, run.size(6, 1)), 1.05)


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
