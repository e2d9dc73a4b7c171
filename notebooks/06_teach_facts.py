# %% [markdown]
# # Can a frozen language model be taught facts, and stay itself?
#
# Arm `written` writes each fact into a slot of a `FactMemory`. The slot's key is the question's subject and what is
# asked about it; its value is a vector that, added to one layer's states, makes the layers above say the answer and
# stop. When no key fits, nothing is added. Arm `trained` is the `addressed` recipe of study anti-collapse, and `lora`
# fine-tunes.
#
# **Prediction.** All three will recall their facts. Only the written memory will leave other questions alone.

# %% tags=["study"]
STUDY = "facts"
ARMS = {
    "written": {"method": "written"},
    "trained": {"method": "trained", "rate": 0.01, "epochs": 30},
    "lora": {"method": "lora", "rate": 0.002, "epochs": 40},
}
DEFAULT_ARMS = ["written"]
SEEDS = [0]
HEADLINE = ["recall", "paraphrase", "unrelated", "same_subject", "perplexity_ratio", "seconds_per_fact"]
FILES = ["facts", "text"]
CHOICES = {"dtype": ["auto", "float32", "bfloat16"]}
LEAST = {"start": 0, "count": 0, "baseline_count": 1, "scored": 1, "threads": 0}

# %% tags=["parameters"]
arm = "written"
seed = 0
facts = ""  # a CSV, TSV, JSON or JSON Lines file; empty for 24 model-written facts
model = "HuggingFaceTB/SmolLM2-135M"  # a name on the Hugging Face hub, or a folder
dtype = "auto"
start = 0  # facts to skip
count = 0  # facts to teach; 0 for all
baseline_count = 100  # the most that the slow arms, trained and lora, are taught
scored = 1000  # the most facts that are asked; more are sampled evenly
text = ""  # a text file for perplexity; empty for a small shipped sample
threads = 0  # 0 for every core

# %%
import math
from dataclasses import asdict
from pathlib import Path

import pandas as pd

import kvmem
from kvmem import plots
from kvmem.data import shipped
from kvmem.lm.access import prefill_reads
from kvmem.lm.hardware import load_model
from kvmem.lm.lora import train_lora
from kvmem.lm.scoring import ask, forward_pass, generate, perplexity
from kvmem.lm.training import MemoryTrainer, Recipe, background, encode
from kvmem.studies.run import say, show
from kvmem.studies.timing import measured

run = kvmem.Run(globals())
method = run.settings["method"]

# %% [markdown]
# ## Before
#
# Teaching sees only `prompt` and `answer`. The other columns, where a file has them, are for scoring: a `paraphrase`
# should get the answer, while an `unrelated` prompt and another question on the `same_subject` should get the same
# first 8 tokens as from the bare model.

# %%
available = kvmem.read_facts(facts or shipped("invented-facts.csv"))
lesson = available[start:][: run.size(count or None, 4)][: None if method == "written" else baseline_count]
if not lesson:
    raise ValueError(f"start is {start}, but there are only {len(available)} facts")
table = pd.DataFrame(map(asdict, lesson[:: math.ceil(len(lesson) / scored)]))
# A neighbour that is itself taught ought to change, so it is counted apart.
also_taught = table[["unrelated", "same_subject"]].isin([fact.prompt for fact in lesson])
others = {name: table[name][(table[name] != "") & ~also_taught[name]] for name in also_taught}
sample = (Path(text) if text else shipped("held-out.txt")).read_text("utf-8")

llm, tokenizer = load_model(model, dtype)
before = generate(llm, tokenizer, list(table.prompt[:8]))
bare = {name: generate(llm, tokenizer, list(prompts)) for name, prompts in others.items()}
bare_perplexity = perplexity(llm, tokenizer, sample, run.size(1024, 128))
timed = [fact.prompt for fact in lesson[:100]]
with measured() as yardstick:
    forward_pass(llm, tokenizer, timed)
say(f"Teaching {len(lesson):,} of {len(available):,} facts in {llm.dtype}, and asking {len(table):,} of them.")

# %% [markdown]
# ## Teach

# %%
failed = []
with measured() as cost:
    if method == "written":
        memory = kvmem.attach(llm, tokenizer)
        failed = memory.teach((fact.prompt, fact.answer) for fact in lesson).failed
    elif method == "trained":
        recipe = Recipe(readout_init_std=0.02, addressing=1.0, rate=run.settings["rate"])
        width, slots = llm.config.hidden_size, max(128, len(lesson) + 1)
        memory = kvmem.ExplicitKVMemory(width, slots, readout_init_std=recipe.readout_init_std)
        layer = kvmem.splice(llm, memory)
        examples = encode(llm, tokenizer, layer, [(*fact, index) for index, fact in enumerate(lesson)])
        trainer = MemoryTrainer(llm, layer, examples, recipe, seed, background(llm, tokenizer, layer))
        for _ in range(run.size(run.settings["epochs"], 1)):
            trainer.epoch()
    elif method == "lora":
        llm, _ = train_lora(llm, tokenizer, lesson, run.settings["rate"], epochs=run.size(run.settings["epochs"], 1))
    else:
        raise ValueError(f"method is {method!r}; choose written, trained or lora")
if method == "written" and run.folder:
    memory.save(run.folder / "memory")
    say('The memory is saved beside this report: kvmem.load("memory", model, tokenizer) brings it back.')

# %% [markdown]
# ## After
#
# By free greedy generation. An answer is right when the text is the answer and then ends; `\n` stands for a line
# break or the end token.

# %%
trials = []
for measure, prompts in {"recall": table.prompt, "paraphrase": table.paraphrase[table.paraphrase != ""]}.items():
    wanted = list(table.answer[prompts.index])
    trials += zip([measure] * len(prompts), prompts, wanted, *ask(llm, tokenizer, list(prompts), wanted), strict=True)
for measure, prompts in others.items():
    for prompt, old, new in zip(prompts, bare[measure], generate(llm, tokenizer, list(prompts)), strict=True):
        trials.append((measure, prompt, old, new, old == new))
trials = pd.DataFrame(trials, columns=["measure", "prompt", "wanted", "said", "right"])
metrics = trials.groupby("measure", sort=False).right.mean().to_dict()
metrics["perplexity_ratio"] = perplexity(llm, tokenizer, sample, run.size(1024, 128)) / bare_perplexity

first = pd.DataFrame({"prompt": table.prompt, "before": pd.Series(before), "after": trials.said})
show(first.head(len(before)), index=False)

# %% [markdown]
# ## Every miss

# %%
misses = trials[~trials.right].drop(columns="right")
if method == "written":
    misses["reason"] = [str(memory.explain(prompt)) for prompt in misses.prompt]
run.save_table("misses", misses)
show(misses, index=False) if len(misses) else say("There are none.")
if failed:
    say("Teaching could not learn these, so it did not store them:")
    show(pd.DataFrame(map(tuple, failed), columns=["prompt", "answer"]), index=False)

# %% [markdown]
# ## Paraphrase against same subject
#
# Both kinds of prompt name a taught subject, so only the relation score can tell them apart. The line shows what any
# threshold on that score would do alone. The dot is the memory as it ran, with its calibrated threshold and its further
# reasons to stay silent.

# %%
if method == "written" and {"paraphrase", "same_subject"} <= metrics.keys():
    nearest = trials.prompt.map(memory.explain)
    score = nearest.map(lambda found: found.score if found.prompt else -math.inf).groupby(trials.measure)
    trade_off = pd.DataFrame(
        {
            "threshold": threshold,
            "same_subject": (score.get_group("same_subject") < threshold).mean(),
            "paraphrase": (score.get_group("paraphrase") >= threshold).mean(),
        }
        for threshold in (step / 50 for step in range(-15, 51))
    )
    run.save_table("trade_off", trade_off)
    plots.trade_off(trade_off, metrics)
else:
    say("This needs arm written, and facts with both of those columns.")

# %% [markdown]
# ## Diagnosis
#
# `diagnose` gets the slots' values, and their scores for up to 512 taught and reworded prompts.

# %%
if method == "written" and len(memory) > 1:
    asked = trials.prompt[trials.measure.isin(["recall", "paraphrase"])]
    report = kvmem.diagnose(**memory.reads(asked[:512]))
elif method == "trained":
    report = kvmem.diagnose(**prefill_reads(memory, examples) | {"labels": None})
else:
    report = say("There are no slots to compare.")
report

# %% [markdown]
# ## Result

# %%
metrics |= {
    "n_facts": len(lesson),
    "not_learnt": len(failed),
    "neighbours_also_taught": int(also_taught.sum().sum()),
    "seconds_per_fact": cost.seconds / len(lesson),
    "forward_passes": cost.seconds / len(lesson) / (yardstick.seconds / len(timed)),
    "peak_mb": cost.peak_mb,
}
scores = ", ".join(f"{name} {metrics[name]:.3f}" for name in HEADLINE[:5] if name in metrics)
run.finish(metrics, f"Arm {arm}, {len(lesson):,} facts in {cost.seconds:.0f} s: {scores}.")
