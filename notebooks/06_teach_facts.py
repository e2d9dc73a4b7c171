# %% [markdown]
# # Can a frozen language model be taught facts, and be right or silent?
#
# We want to tell a model "Quillon is maintained by Ines" without changing a weight. It should then answer that
# question however it is put, and behave exactly as before on everything else. The second half is the hard one:
# "Can I take it with *alcohol*?" looks very like "Can I take it with *food*?".
#
# A `FactMemory` gives each fact a slot. The slot's **key** finds it, a **check** decides whether it fires, and its
# **value** makes the model say the answer. **A slot recites an answer, as a dictionary would.** The model has not come
# to know the fact: it cannot reverse it, reason from it, or say it in other words.
#
# We first take the mechanism apart on one fact. Then we teach a whole file, and compare the slots (arm `written`) with
# a dictionary, a plain embedding lookup and LoRA. Arm `lora` fine-tunes instead, and arm `trained` is the `addressed`
# recipe of notebook 03.

# %% tags=["study"]
STUDY = "facts"
ARMS = {
    "written": {"method": "written"},
    "trained": {"method": "trained", "rate": 0.01, "epochs": 30},
    "lora": {"method": "lora", "rate": 0.002, "epochs": 40},
}
DEFAULT_ARMS = ["written"]
SEEDS = [0]
HEADLINE = ["recall", "paraphrase", "near_miss_answered", "same_subject_answered", "unrelated_answered"]
FILES = ["facts", "text"]
CHOICES = {"dtype": ["auto", "float32", "bfloat16"]}
LEAST = {"start": 0, "count": 0, "baseline_count": 1, "scored": 1, "threads": 0}

# %% tags=["parameters"]
arm = "written"
seed = 0
facts = ""  # a CSV, TSV, xlsx, JSON or JSON Lines file; empty for 40 model-written facts about a town
skip_bad = False  # go on without the file's empty and conflicting rows
model = "HuggingFaceTB/SmolLM2-135M"  # a name on the Hugging Face hub, or a folder; the loaded model is `llm`
dtype = "auto"
encoder = "sentence-transformers/all-MiniLM-L6-v2"
checker = "MoritzLaurer/DeBERTa-v3-large-mnli-fever-anli-ling-wanli"
caution = 0.4  # how sure the check must be; 1 answers only the taught prompts
start = 0  # facts to skip
count = 0  # facts to teach; 0 for all
baseline_count = 100  # the most that the slow methods, trained and lora, are taught
scored = 1000  # the most facts that are asked; more are sampled evenly
text = ""  # a text file for perplexity; empty for a small shipped sample
threads = 0  # 0 for every core

# %%
import json
import math
import random
import textwrap
from dataclasses import replace
from pathlib import Path

import pandas as pd
import torch
from tqdm.auto import tqdm

import kvmem
from kvmem import plots
from kvmem.data import shipped
from kvmem.facts import checking, matching, values
from kvmem.facts.slots import Slots
from kvmem.facts.text import folded
from kvmem.lm.hardware import load_model
from kvmem.lm.lora import train_lora
from kvmem.lm.scoring import ask, forward_pass, generate, is_right, perplexity
from kvmem.lm.splicing import choose_layer
from kvmem.lm.training import encode
from kvmem.studies.borrowing import definitions
from kvmem.studies.run import say, show, source
from kvmem.studies.timing import measured

run = kvmem.Run(globals())
method = run.settings["method"]

# %% [markdown]
# ## One fact
#
# Here is the whole interface, with four ways to ask for the fact and four near misses.

# %%
TAUGHT, ANSWER = "Can I take Orbexil with food?", "Yes, it is safe."
REWORDINGS = [
    "Is it OK to take Orbexil with food?",
    "Can Orbexil be taken with meals?",
    "can i take orbexil with some food",
    "Can I have Orbexil with something to eat?",
]
NEAR_MISSES = [
    "Can I take Orbexil with alcohol?",
    "Can I take Orbexil without food?",
    "Can my dog take Orbexil with food?",
    "Can I take Orbexil?",
]
QUESTIONS = REWORDINGS + NEAR_MISSES
LABELS = [textwrap.fill(question, 24) for question in QUESTIONS]
COLOURS = ["C0"] * len(REWORDINGS) + ["C3"] * len(NEAR_MISSES)

demo = kvmem.attach(*load_model(model, dtype), encoder=encoder, checker=checker)
assert demo.teach([(TAUGHT, ANSWER)]).learnt
(slot,) = demo.slots.slots
show(pd.DataFrame({"asked": QUESTIONS, "said": generate(demo.model, demo.tokenizer, QUESTIONS)}), index=False)

# %% [markdown]
# ## The key finds candidates
#
# A pretrained sentence encoder $E$ turns a text into a unit vector. Slot $i$'s key is that of its prompt $p_i$, and a
# question $q$ is compared with every key in one product:
#
# $$k_i = E(p_i), \qquad c_i = k_i \cdot E(q)$$
#
# The few slots with the highest cosine $c_i$, if it passes a low bar, go on a shortlist. The bar is higher for a
# question that lacks one of the prompt's names. Below, rewordings are blue and near misses red.

# %%
cosines = [float(slot.key @ demo.matcher.encoder.key(question)) for question in QUESTIONS]

with plots.figure(size=(4.8, 3.6)) as (axes,):
    plots.bars(axes, dict(zip(LABELS, cosines, strict=True)), "cosine with the key", COLOURS)
    plots.reference(axes, "the shortlist's bar", matching.NEAR, upright=True)
worst_rewording, best_near_miss = min(cosines[: len(REWORDINGS)]), max(cosines[len(REWORDINGS) :])
outcome = "no threshold on the cosine can" if best_near_miss > worst_rewording else "here a threshold could"
say(
    f"The worst rewording has {worst_rewording:.2f} and the best near miss {best_near_miss:.2f}, "
    f"so {outcome} separate them."
)

# %% [markdown]
# ## The check decides
#
# A key knows what a text is about, not what it asks. So an entailment model reads the two texts together. Write
# $\ell(x \Rightarrow y)$ for its log odds that $x$ entails $y$, and $a_i$ for the answer. A question that *adds* a
# condition does not follow from the fact. One that *drops* a condition does follow, and is caught on the way back:
#
# $$s_i = \frac{\ell(p_i\,a_i \Rightarrow q\,a_i) + \ell(q \Rightarrow p_i)}{2} - m$$
#
# The penalty $m$ applies only when at most one word differs, because such models take overlap for entailment. The best
# slot fires if $\sigma(s_i) \geq$ `caution`, and no slot with another answer comes close.

# %%
source(checking.log_odds)

# %%
sureness = torch.tensor([checking.log_odds(slot, question, demo.matcher.checker) for question in QUESTIONS]).sigmoid()

with plots.figure(size=(4.8, 3.6)) as (axes,):
    plots.bars(axes, dict(zip(LABELS, sureness.tolist(), strict=True)), "the check's probability", COLOURS)
    plots.reference(axes, "caution", demo.caution, upright=True)
passed = sureness >= demo.caution
say(
    f"The check passes {int(passed[: len(REWORDINGS)].sum())} of {len(REWORDINGS)} rewordings, "
    f"and {int(passed[len(REWORDINGS) :].sum())} of {len(NEAR_MISSES)} near misses."
)

# %% [markdown]
# ## The text around the question
#
# People greet, thank and explain, and programs add system prompts. The question is the run of sentences nearest to a
# key. Every other sentence $x$ is given a kind by a linear probe on the encoder's token vectors $t(x)$, fitted to a few
# hundred model-written examples:
#
# $$P(\text{kind} \mid x) = \operatorname{softmax}(W\, t(x))$$
#
# Courtesies, instructions and labels are passed over. Someone's circumstances, or another task, silence the slot.

# %%
wrapped = [
    f"Hi there! {TAUGHT} Thanks.",
    f"You are a pharmacist. Be brief.\nQuestion: {TAUGHT}\nAnswer:",
    f"My daughter is 3. {TAUGHT}",
    f"Translate into French: {TAUGHT}",
]
show(pd.DataFrame({"asked": wrapped, "explain": [str(demo.explain(prompt)) for prompt in wrapped]}), index=False)

# %% [markdown]
# ## The value recites
#
# When a slot fires, its value $v$ is added to the state $h_t$ of the last layer, at each position $t$ of the answer.
# A fixed pattern of signs $r_t$ lets one vector mean something else at each of 8 positions; a longer answer has more
# vectors. The scale is the state's own, so the value works after any wording:
#
# $$h_t \leftarrow h_t + \operatorname{rms}(h_t)\; r_t \odot v$$
#
# Teaching starts from a guess that needs no pass through the model. Let $w_t$ be the head's row for the answer's token
# $a_t$, centred and with the last norm's gain in it, and $C$ the covariance of all rows. The vector that raises each
# token's logit at its own position, and moves the other logits least, is
#
# $$v \propto \Big(C \odot \sum_t r_t r_t^\top\Big)^{-1} \sum_t r_t \odot w_t$$
#
# where each $w_t$ is scaled so that the tokens get equal logits. One pass then measures the answer's loss. Where that
# is over 0.01 nats, gradient descent goes on from the guess, with the length held at $\operatorname{rms}(v) = 5$:
#
# $$v = \operatorname{argmin}_v\; -\sum_t \log P(a_t \mid p,\, a_{1 \ldots t-1};\, v)$$
#
# So large a value leaves little to the state, so $p$ is at first only the prompt's last two tokens. Every fact is then
# checked by generating from its whole prompt, and one that fails is fitted again on all of it.
#
# When no slot fires, nothing is added, and the logits are the bare model's to the last bit.

# %%
source(values.steered)


# %%
@torch.no_grad()
def answer_nats(llm, tokenizer, prompt, answer):
    ids = tokenizer(f"{prompt} {answer}", return_tensors="pt").input_ids.to(llm.device)
    first = len(tokenizer(prompt).input_ids)
    logits = llm(input_ids=ids).logits[0, first - 1 : -1].float()
    return float(torch.nn.functional.cross_entropy(logits, ids[0, first:], reduction="sum"))


def nats_at(strength, prompt):
    demo.slots = Slots([replace(slot, value=strength * slot.value)])
    try:
        return answer_nats(demo.model, demo.tokenizer, prompt, ANSWER)
    finally:
        demo.slots = Slots([slot])


strengths = [0, 0.05, 0.1, 0.2, 0.3, 0.5, 0.75, 1]
nats = {prompt: [nats_at(strength, prompt) for strength in strengths] for prompt in (TAUGHT, REWORDINGS[0])}
assert nats[TAUGHT][-1] < nats[TAUGHT][0]

with plots.figure(size=(4.8, 3.0)) as (axes,):
    for prompt, curve in nats.items():
        axes.plot(strengths, curve, ".-", label=prompt)
    plots.reference(axes, "bare model", nats[TAUGHT][0])
    axes.set(xlabel="share of the value added", ylabel="the answer's loss (nats)")
    axes.legend(loc="center right")
say(f"The value takes the answer from {nats[TAUGHT][0]:.1f} nats to {nats[TAUGHT][-1]:.3f}.")

# %% [markdown]
# That is all it does. The same fact, needed another way round, gets the bare model's guess:

# %%
reverse = "Which medicine is safe to take with food?"
say(f"{reverse} → {generate(demo.model, demo.tokenizer, [reverse], 12)[0]!r}. {demo.explain(reverse)}")

# %% [markdown]
# ## A file of facts
#
# Teaching sees only `prompt` and `answer`. A file's other prompts are for scoring. A `paraphrase` should get the
# answer. A `near_miss`, another question on the `same_subject`, an `unrelated` prompt and an `everyday` one should not.

# %%
path = Path(facts).expanduser() if facts else shipped("cases/town.json")
available = kvmem.read_facts(path, skip_bad)
lesson = available[start:][: run.size(count or None, 2)][: None if method == "written" else baseline_count]
if not lesson:
    raise ValueError(f"start is {start}, but there are only {len(available)} facts")

rows = []
for fact in lesson[:: math.ceil(len(lesson) / scored)]:
    rows.append(("recall", "", fact.prompt, fact.answer))
    rows += [(*trial, fact.answer) for trial in fact.trials]
if path.suffix.lower() == ".json" and '"everyday"' in path.read_text("utf-8", "ignore"):
    content = json.loads(path.read_bytes())
    everyday = content.get("everyday", []) if isinstance(content, dict) else []
    rows += [("everyday", "", prompt, "") for prompt in everyday[: run.size(None, 2)]]
asked = pd.DataFrame(rows, columns=["measure", "kind", "prompt", "answer"])
asked["should_answer"] = asked.measure.isin(["recall", "paraphrase"])
# A neighbour that is itself taught ought to be answered, so it is counted apart.
also_taught = ~asked.should_answer & asked.prompt.map(folded).isin([folded(fact.prompt) for fact in lesson])
asked = asked[~also_taught].reset_index(drop=True)
say(f"Teaching {len(lesson):,} of {len(available):,} facts, and asking {len(asked):,} prompts.")

# %% [markdown]
# ## Before

# %%
bare, tokenizer = load_model(model, dtype)
others = list(asked.prompt[~asked.should_answer])
bare_replies = generate(bare, tokenizer, others)
sample = (Path(text) if text else shipped("held-out.txt")).read_text("utf-8")
bare_perplexity = perplexity(bare, tokenizer, sample, run.size(1024, 128))
timed = [fact.prompt for fact in lesson[:100]]
with measured() as yardstick:
    forward_pass(bare, tokenizer, timed)
show(pd.DataFrame({"prompt": timed[:4], "the bare model says": generate(bare, tokenizer, timed[:4])}), index=False)
del bare


# %% [markdown]
# ## Teach
#
# The cell starts from a fresh model, so it can be run again.


# %%
def fine_tuned(llm, settings):
    torch.manual_seed(seed)
    return train_lora(llm, tokenizer, lesson, settings["rate"], epochs=run.size(settings["epochs"], 1))[0]


def train_addressed(llm, settings):
    random.seed(seed)
    torch.manual_seed(seed)
    training, layer = definitions("anti-collapse"), choose_layer(llm)
    training.refuse_what_a_line_cannot_hold(lesson)
    recipe = training.Recipe(settings["rate"], run.size(settings["epochs"], 1), **training.ARMS["addressed"])
    examples = encode(llm, tokenizer, layer, [(*fact, index) for index, fact in enumerate(lesson)])
    ordinary = encode(llm, tokenizer, layer, [(line, "", -1) for line in training.ORDINARY])
    slots = max(128, len(lesson) + 1)
    trained, optimiser = training.begin(llm, tokenizer, examples, ordinary, recipe, slots)
    kvmem.splice(llm, trained, layer)
    for epoch in range(1, recipe.epochs + 1):
        training.train_epoch(llm, layer, trained, optimiser, examples, recipe, epoch)


llm, memory, taught = load_model(model, dtype)[0], None, None
with measured() as cost:
    if method == "written":
        memory = kvmem.attach(llm, tokenizer, encoder=encoder, checker=checker, caution=caution)
        taught = memory.teach(lesson, skip_bad)
    elif method == "trained":
        train_addressed(llm, run.settings)
    elif method == "lora":
        llm = fine_tuned(llm, run.settings)
    else:
        raise ValueError(f"method is {method!r}; choose written, trained or lora")
if method == "written" and run.folder:
    memory.save(run.folder / "memory")
    say('The memory is saved beside this report: kvmem.load("memory", model, tokenizer) brings it back.')
run.done("teach")
taught

# %% [markdown]
# ## After
#
# By free greedy generation. A taught or reworded prompt is *right* when the reply is the answer and then ends. Any
# other prompt is *answered* when a slot fires on it or, in the arms that cannot abstain, when it gets a taught answer.
# It is *unchanged* when its first 8 tokens are the bare model's, on the same batches.

# %%
ANSWERS = list(dict.fromkeys(fact.answer for fact in lesson))


def recited(llm, prompts):
    """The taught answer that each prompt gets from a model with no slots to ask; or None."""
    prompts, longest = list(prompts), max(len(tokenizer(f" {answer}").input_ids) for answer in ANSWERS)
    replies = generate(llm, tokenizer, prompts)
    cut_short = [
        at
        for at, reply in enumerate(replies)
        if any(answer.casefold().startswith(reply.lstrip().casefold()) for answer in ANSWERS)
    ]
    for at, reply in zip(
        cut_short, generate(llm, tokenizer, [prompts[at] for at in cut_short], longest + 2), strict=True
    ):
        replies[at] = reply
    return [next((answer for answer in ANSWERS if is_right(reply, answer)), None) for reply in replies]


trials, wanted = asked.assign(said="", right=False), asked.should_answer
if method == "written":
    found = [memory.explain(prompt) for prompt in tqdm(trials.prompt, "asking", leave=False)]
    trials["given"], trials["reason"] = [each.answer for each in found], list(map(str, found))
else:
    trials["given"], trials["reason"] = recited(llm, trials.prompt), ""
trials["answered"] = trials.given.notna()
said, right = ask(llm, tokenizer, list(trials.prompt[wanted]), list(trials.answer[wanted]))
trials.loc[wanted, "said"], trials.loc[wanted, "right"] = said, right
if others:
    replies = generate(llm, tokenizer, others)
    trials.loc[~wanted, "said"] = replies
    trials.loc[~wanted, "right"] = [new == old for new, old in zip(replies, bare_replies, strict=True)]
if method == "written":
    assert trials.right[~wanted & ~trials.answered].all(), "a reply changed although no slot fired"

scores = trials.groupby(["measure", "kind"], sort=False).agg(
    prompts=("prompt", "size"), answered=("answered", "mean"), right_or_unchanged=("right", "mean")
)
scores = scores.reset_index().sort_values("measure", key=lambda names: names.factorize()[0], kind="stable")
run.save_table("kinds", scores)
run.done("ask")
show(scores, index=False)

# %% [markdown]
# ## Rewordings against near misses
#
# Any method can answer more rewordings by answering more of everything, so one rate means nothing without the other.
# Each line sweeps one method's own setting, and a large dot marks where it runs by default.
#
# - The **dictionary** answers the taught prompt in any letter case and punctuation.
# - The **embedding lookup** has the same keys, and a threshold on the cosine in place of the check.
# - **LoRA** has no way to abstain, so we give it one: a threshold on the probability of its own answer.

# %%
is_close = trials.measure.isin(["near_miss", "same_subject"])
against = "near misses" if is_close.any() else "unrelated prompts"
compared = trials[(trials.measure == "paraphrase") | (is_close if is_close.any() else ~wanted)]


def point(name, setting, given, default=False):
    """`given` holds the answer that each compared prompt gets, or None."""
    given = pd.Series(list(given), compared.index, dtype=object)
    rewordings = (given == compared.answer)[compared.should_answer].mean()
    return name, setting, default, rewordings, given.notna()[~compared.should_answer].mean()


def thresholded(name, given, score, thresholds, default=None):
    given, score = pd.Series(list(given), dtype=object), pd.Series(list(score))
    return [point(name, least, given.where(score >= least), least == default) for least in thresholds]


def slot_curve():
    points = []
    try:
        for setting in sorted({0.02, 0.05, 0.1, 0.25, 0.4, 0.6, 0.75, 0.9, 0.95, 0.98, 0.99, 1, caution}):
            memory.caution = setting
            given = [memory.explain(prompt).answer for prompt in compared.prompt]
            points.append(point("written", setting, given, setting == caution))
    finally:
        memory.caution = caution
    return points


def lookup_curves():
    dictionary = {folded(prompt): answer for prompt, answer in lesson}
    keys = demo.matcher.encoder.keys
    cosine, nearest = (keys(list(compared.prompt)) @ keys([fact.prompt for fact in lesson]).T).max(-1)
    given = [lesson[index].answer for index in nearest]
    return [
        point("dictionary", 1, [dictionary.get(folded(prompt)) for prompt in compared.prompt], default=True),
        *thresholded("embedding lookup", given, cosine.tolist(), [step / 400 for step in range(120, 401)]),
    ]


def confidence_curve(name, llm, given):
    sureness = [
        -answer_nats(llm, tokenizer, prompt, answer) if isinstance(answer, str) else -math.inf
        for prompt, answer in zip(compared.prompt, given, strict=True)
    ]
    thresholds = [-1000, *(-(2 ** (step / 2)) for step in range(-24, 8))]
    return thresholded(name, given, sureness, thresholds, default=-1000)


curves = pd.DataFrame()
if compared.should_answer.nunique() < 2:
    say("Not run: this needs facts with both rewordings and prompts that must not be answered.")
else:
    points = slot_curve() if method == "written" else confidence_curve(method, llm, compared.given)
    if method == "written" and len(lesson) <= baseline_count:
        rival = fine_tuned(load_model(model, dtype)[0], ARMS["lora"])
        points += confidence_curve("lora", rival, recited(rival, compared.prompt))
        del rival
    elif method == "written":
        say(f"LoRA was not run, since there are more facts than baseline_count ({baseline_count}).")
    curves = pd.DataFrame(points + lookup_curves(), columns=["method", "setting", "default", "rewordings", "others"])
    run.save_table("trade_off", curves.assign(against=against))
    plots.trade_off(curves, against)
    best = curves.rewordings.where(curves.others <= 0.05, 0).groupby(curves.method, sort=False).max()
    shares = ", ".join(f"{name} {share:.2f}" for name, share in best.items())
    say(f"With its setting chosen afterwards to answer at most 5 {against} in 100, each method's rewordings: {shares}.")

# %% [markdown]
# ## The misses
#
# Wrong answers come first, and then silences. `\n` stands for a line break or the end token.

# %%
is_miss = ~trials.right | (trials.answered & ~wanted)
misses = trials[is_miss].sort_values("answered", ascending=False, kind="stable")
misses = misses[["measure", "kind", "prompt", "answer", "said", "reason"]]
run.save_table("misses", misses)
if len(misses):
    say(f"There are {len(misses)}. At most 60 are shown; a batch run keeps them all in misses.json.")
    show(misses.drop(columns=["kind", "answer"]).head(60), index=False)
else:
    say("There are none.")

# %% [markdown]
# ## Result

# %%
by_measure = trials.groupby("measure", sort=False)
metrics = by_measure.right.mean().to_dict()
for measure, share in trials[~wanted].groupby("measure", sort=False).answered.mean().items():
    metrics[f"{measure}_answered"] = share
if "paraphrase" in metrics:
    metrics["paraphrase_wrong"] = (trials.answered & ~trials.right)[trials.measure == "paraphrase"].mean()
metrics |= {
    "perplexity_ratio": perplexity(llm, tokenizer, sample, run.size(1024, 128)) / bare_perplexity,
    "n_facts": len(lesson),
    "not_learnt": len(taught.failed) if taught else 0,
    "conflicts": len(taught.conflicts) if taught else 0,
    "neighbours_also_taught": int(also_taught.sum()),
    "seconds_per_fact": cost.seconds / len(lesson),
    "forward_passes": cost.seconds / len(lesson) / (yardstick.seconds / len(timed)),
    "peak_mb": cost.peak_mb,
}

verdict = f"Arm {run.arm}, taught {len(lesson):,} facts, is right on {metrics['recall']:.0%} of the taught prompts"
verdict += f" and {metrics['paraphrase']:.0%} of rewordings." if "paraphrase" in metrics else "."
if others:
    counts = trials[~wanted].groupby("measure", sort=False).answered.agg(["sum", "size"])
    slips = ", ".join(
        f"{wrong} of {total} {measure.replace('_', '-')}" for measure, wrong, total in counts.itertuples()
    )
    verdict += f" Where it should be silent, it answers {slips} prompts."
run.finish(metrics, verdict, after=["teach", "ask"])

# %% [markdown]
# ## Your turn
#
# Ask your own question, and name a folder to save the memory. `memory.teach([(prompt, answer)])` adds a fact, and
# `kvmem.load(folder, model, tokenizer)` brings the memory back in any program. Here the taught model is `llm`, so that
# is what to give to `pipeline`.

# %%
question = lesson[0].prompt
folder = ""  # such as "my-memory"

say(f"{question} → {generate(llm, tokenizer, [question], 64)[0]}")
if method == "written":
    say(str(memory.explain(question)))
    if folder:
        memory.save(folder)
