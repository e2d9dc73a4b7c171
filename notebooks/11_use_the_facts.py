# %% [markdown]
# # Can the model use what it was taught?
#
# A slot's vector makes a model recite. Taught that a service uses port 8443, it says "8443" when asked just that. It
# still cannot say which service uses the port, or whether this one does, because nothing that it attends to holds the
# fact. So is a slot an answer, or knowledge?
#
# Within `memory.reading()`, a prompt that no slot answers gets the facts that bear on it as text, inserted where the
# caller never sees it. We compare that with the bare model, with slots alone, with plain retrieval into the prompt, and
# with LoRA, on five kinds of use: a question **reversed**, a **yes/no** question, a writing **task**, a question that
# takes **two hops**, and a **follow-up** in a chat.

# %% tags=["study"]
STUDY = "use"
ARMS = {
    "bare": {},
    "slots": {"taught": True},
    "reading": {"taught": True, "reads": True},
    "retrieval": {"retrieves": True},
    "lora": {"rate": 0.002},
}
DEFAULT_ARMS = ["bare", "slots", "reading", "retrieval"]
SEEDS = [0]
HEADLINE = ["use", "yesno", "reworded", "near_miss_answered", "everyday_changed"]
FILES = ["cases"]
LEAST = {"count": 1, "asked": 1, "controls": 0}

# %% tags=["parameters"]
arm = "reading"
seed = 0
cases = ""  # a JSON file of facts and uses, or KnowEdit's ZsRE; empty for a model-written set about an observatory
model = "HuggingFaceTB/SmolLM2-360M-Instruct"  # a chat model on the Hugging Face hub, or a folder
count = 100  # the most facts
asked = 10  # the most prompts of each kind of use
controls = 10  # the most taught questions, rewordings, near misses and everyday prompts, each

# %%
import re
from contextlib import nullcontext
from pathlib import Path

import pandas as pd
import torch

import kvmem
from kvmem import plots
from kvmem.data import shipped
from kvmem.facts import reading
from kvmem.facts.encoders import ENCODER, encoder_named
from kvmem.facts.recalling import Recall
from kvmem.facts.records import facts_from, given_rows
from kvmem.facts.text import content
from kvmem.files import read_json
from kvmem.lm.hardware import load_model
from kvmem.lm.lora import train_lora
from kvmem.lm.scoring import generate
from kvmem.studies.run import say, show, source
from kvmem.studies.study import Refusal
from kvmem.studies.timing import measured

run = kvmem.Run(globals())
KINDS = ["reverse", "yesno", "task", "twohop", "followup"]
TOKENS = {"task": 64, "yesno": 8, "everyday": 8}  # of a reply; otherwise 32

# %% [markdown]
# ## The cases, and a strict score
#
# A small model often copies everything in sight, so "holds the answer" is too easy. A use is right when the reply holds
# an accepted string **and no rejected one**, as whole words. Four controls show what a method costs: the taught
# questions, their rewordings, near misses that must not get the taught answer, and everyday prompts that must not
# change.


# %%
def is_used(reply, accept, reject):
    def holds(text):
        return re.search(rf"(?<!\w){re.escape(text)}(?!\w)", reply, re.IGNORECASE)

    return any(map(holds, accept)) and not any(map(holds, reject))


def gives_answer(reply, question, answer):
    """The reply has all of the answer's words that the question lacks, in any sentence."""
    return (content(answer) - content(question) or {answer.casefold()}) <= content(reply) | {reply.strip().casefold()}


# %% tags=["folded"]
def evenly(items, most):
    return [items[at * len(items) // most] for at in range(most)] if len(items) > most else items


def read_cases(path, count):
    """The facts, their uses, and the everyday prompts."""
    found = read_json(path)
    if isinstance(found, list):  # KnowEdit
        rows = [
            row for row in found if isinstance(row, dict) and "Logical_Generalization" in row.get("portability", {})
        ]
        questions = [row["portability"]["Logical_Generalization"][0] for row in rows[:count]]
        uses = [{"kind": "reverse", "text": each["prompt"], "accept": [each["ground_truth"]]} for each in questions]
        found = {"facts": rows, "use": uses}
    if not found.get("facts") or not found.get("use"):
        raise Refusal(f"{path.name} needs lists named facts and use; see docs/formats.md")
    facts = list(facts_from(given_rows(found["facts"][:count]))[0].values())
    return facts, [{"reject": []} | use for use in found["use"]], found.get("everyday", [])


def prompts_of(facts, uses, everyday, asked, controls):
    rows = []
    for kind in dict.fromkeys(use["kind"] for use in uses):
        rows += evenly([use for use in uses if use["kind"] == kind], asked)
    for kind, measure in {"taught": None, "reworded": "paraphrase", "near_miss": "near_miss"}.items():
        texts = [(trial.prompt, fact) for fact in facts for trial in fact.trials if trial.measure == measure]
        pairs = evenly(texts if measure else [(fact.prompt, fact) for fact in facts], controls)
        rows += [{"kind": kind, "text": text, "answer": fact.answer} for text, fact in pairs]
    return rows + [{"kind": "everyday", "text": text} for text in evenly(everyday, controls)]


facts, uses, everyday = read_cases(
    Path(cases).expanduser() if cases else shipped("cases/observatory.json"), run.size(count, 6)
)
prompts = prompts_of(facts, uses, everyday, run.size(asked, 1), run.size(controls, 1))
say(f"{len(facts)} facts and {len(prompts)} prompts.")

# %% [markdown]
# ## Reading
#
# Most of the work is deciding what *not* to show, since the model will copy it. Facts are ranked by the sentence
# encoder and by rare words, and must share a name with the prompt. A question that looks like a taught one, but which
# the matcher refused, is a near miss and reads nothing, unless it gives the answer (it is reversed) or the checker
# finds that two facts answer it together. A pronoun is replaced by a name from the last exchanges.
#
# Models of this size answer yes/no questions at chance even with the fact in view. So **the checker answers those**,
# and its verdict is one more line that the model reads.

# %%
source(Recall.__call__, reading.note)

# %% [markdown]
# ## The baselines
#
# Retrieval embeds each fact with the same encoder, and puts those nearest to the user's turns before the last turn. Its
# wording, its number of facts and its threshold were chosen on the same separate set as reading's rules. LoRA trains on
# the questions and answers in the chat template, until it gets them right.

# %%
RETRIEVED, LEAST_COSINE = 5, 0.5


def as_chat(text):
    return [{"role": "user", "content": text}] if isinstance(text, str) else text


def retrieved(chat, facts, keys):
    query = " ".join(turn["content"] for turn in chat if turn["role"] == "user")
    best = (keys @ encoder_named(ENCODER).keys([query])[0]).topk(min(RETRIEVED, len(facts)))
    if best.values[0] < LEAST_COSINE:
        return chat
    lines = "".join(f"- {facts[index].prompt} {facts[index].answer}\n" for index in best.indices)
    return [*chat[:-1], {"role": "user", "content": f"Known facts:\n{lines}\n{chat[-1]['content']}"}]


def templated(chat):
    return tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)


def replies(llm, chats, kinds):
    return generate(llm, tokenizer, list(map(templated, chats)), [TOKENS.get(kind, 32) for kind in kinds])


# %% [markdown]
# ## Teach
#
# The cell starts from a fresh model, so it can be run again.

# %%
llm, tokenizer = load_model(run.size(model, "HuggingFaceTB/SmolLM2-135M-Instruct"))
if not tokenizer.chat_template:
    raise Refusal(f"{model} has no chat template; this study needs a chat model")
unrelated = [as_chat(row["text"]) for row in prompts if row["kind"] == "everyday"]
before = replies(llm, unrelated, ["everyday"] * len(unrelated))
keys = encoder_named(ENCODER).keys([f"{fact.prompt} {fact.answer}" for fact in facts])
if run.settings.get("taught"):
    memory = kvmem.attach(llm, tokenizer)
    say(str(memory.teach(facts, skip_bad=True)).splitlines()[0])
if "rate" in run.settings:
    torch.manual_seed(seed)
    no_system = [{"role": "system", "content": ""}]  # the default one would double the cost of training
    lesson = [(templated(no_system + as_chat(fact.prompt)), fact.answer) for fact in facts]
    ending = "{}" + tokenizer.eos_token
    llm, epochs = train_lora(llm, tokenizer, lesson, run.settings["rate"], 0.95, run.size(20, 1), ending)
    say(f"LoRA took {epochs} epochs.")
run.done("teach")

# %% [markdown]
# ## What reading costs
#
# One related prompt at a time, by reading and by retrieval in turn, each with 24 new tokens. This comes before any
# other question, because the checker remembers what it has judged.


# %%
def seconds(chat, context):
    with context, measured() as cost:
        inputs = tokenizer(templated(chat()), return_tensors="pt").to(llm.device)
        llm.generate(**inputs, do_sample=False, min_new_tokens=24, max_new_tokens=24)
    return cost.seconds


timing = {}
if run.settings.get("reads"):
    related = [as_chat(row["text"]) for row in prompts if row["kind"] in KINDS]
    by_kind = [evenly([as_chat(row["text"]) for row in prompts if row["kind"] == kind], 3) for kind in KINDS]
    memory.recall(f"Hello. Tell me more about this: {facts[0].answer}")  # loads what the first prompt would
    times = pd.DataFrame(
        {
            "reading": seconds(lambda chat=chat: chat, memory.reading()),
            "retrieval": seconds(lambda chat=chat: retrieved(chat, facts, keys), memory.disabled()),
        }
        for chat in run.size(sum(by_kind, []), related[:1])
    )
    timing = {"time_ratio": times.reading.sum() / times.retrieval.sum()}
    say(f"Reading takes {times.reading.mean():.1f} s a prompt, and retrieval {times.retrieval.mean():.1f} s.")

# %% [markdown]
# ## Ask


# %%
def outcome(row, reply):
    if "accept" in row:
        return is_used(reply, row["accept"], row["reject"])
    return gives_answer(reply, row["text"], row["answer"])


def ask(rows):
    chats = [as_chat(row["text"]) for row in rows]
    if run.settings.get("retrieves"):
        chats = [retrieved(chat, facts, keys) for chat in chats]
    with memory.reading() if run.settings.get("reads") else nullcontext():
        return replies(llm, chats, [row["kind"] for row in rows])


scored = [row for row in prompts if row["kind"] != "everyday"]
results = pd.DataFrame(scored).assign(reply=ask(scored))
results["outcome"] = [outcome(row, reply) for row, reply in zip(scored, results.reply, strict=True)]
after = ask([row for row in prompts if row["kind"] == "everyday"])  # in the same batches as before
rates = results.groupby("kind", sort=False).outcome.mean().rename({"near_miss": "near_miss_answered"}).to_dict()
rates |= {"everyday_changed": (pd.Series(before) != pd.Series(after)).mean()} if before else {}
run.done("ask")

# %% tags=["folded"]
with plots.figure() as (axes,):
    plots.bars(axes, {name.replace("_", " "): rate for name, rate in rates.items()}, "share of prompts")
    axes.set_xlim(0, 1)
results["asked"] = [as_chat(text)[-1]["content"] for text in results.text]
misses = results[results.outcome == (results.kind == "near_miss")]
run.save_table("misses", misses[["kind", "asked", "reply"]])
if not cases:  # other data may not be ours to quote
    say("Some that went wrong:")
    show(misses.groupby("kind").head(2)[["kind", "asked", "reply"]], index=False)

# %% [markdown]
# ## Where attention goes
#
# One reversed question, with the model's reply. On the left is each layer's attention to the inserted facts while the
# reply is written. On the right is where the head that attends to them most is looking, token by token.

# %%
if run.settings.get("reads"):
    candidates = (memory.as_read(tokenizer(templated(chat)).input_ids) for chat in related)
    ids, note, _ = next((each for each in candidates if each[1]), ([], range(0), None))
if run.settings.get("reads") and note:
    kernel = llm.config._attn_implementation
    with memory.disabled(), torch.no_grad():
        whole = llm.generate(torch.tensor([ids], device=llm.device), max_new_tokens=20, do_sample=False)
        llm.set_attn_implementation("eager")  # the only kernel that returns its weights
        weights = torch.cat(llm(whole[:, :-1], output_attentions=True).attentions).float().cpu()[:, :, len(ids) - 1 :]
        llm.set_attn_implementation(kernel)
    on_facts = weights[..., note.start : note.stop]  # [layers, heads, reply, note]
    shares = on_facts.sum(-1).mean(-1)
    layer, head = divmod(int(shares.argmax()), shares.shape[1])
    pieces = [repr(tokenizer.decode(token))[1:-1] for token in whole[0]]
    with plots.figure(2, size=(4.8, 4.2)) as (left, right):
        left.plot(shares.amax(1), label="the head that looks most")
        left.plot(shares.mean(1), label="mean of the heads")
        plots.reference(left, "their share of the tokens", len(note) / len(ids))
        left.set(xlabel="layer", ylabel="attention to the facts", ylim=(0, 1))
        left.legend()
        plots.heat_map(right, on_facts[layer, head].T, "fact read", "token written", f"layer {layer}, head {head}")
        right.set_yticks(range(len(note)), pieces[note.start : note.stop], size=7)
        right.set_xticks(range(len(pieces) - len(ids)), pieces[len(ids) :], size=7, rotation=90)
    say(f"The facts get {shares.mean():.0%} of all attention, and {shares.max():.0%} of that head's.")
else:
    say("Nothing is read in this arm.")

# %% [markdown]
# ## Result
#
# `use` is the mean over the kinds of use that the cases have.

# %%
kinds = [kind for kind in KINDS if kind in rates]
metrics = {"use": pd.Series([rates[kind] for kind in kinds], dtype=float).mean(), **rates, **timing}
verdict = f"Arm {run.arm} gets {metrics['use']:.0%} of uses right"
if kinds:
    verdict += f", and is worst at {min(kinds, key=rates.get)} ({min(map(rates.get, kinds)):.0%})"
if "near_miss_answered" in rates:
    verdict += f". {rates['near_miss_answered']:.0%} of near misses get the taught answer"
run.finish(metrics, f"{verdict}.", after=["teach", "ask"])
