# %% [markdown]
# # Can training give each fact its own slot?
#
# We put a small memory of 128 slots into one layer of a frozen language model, and train it to answer a few dozen
# questions. The hope is a filing cabinet: a fact a slot, and nothing said when no fact is asked for.
#
# Training on the answers does not give that, although the loss falls and the answers come out right. This notebook
# shows why, builds the usual remedies one at a time, and then trains the addresses on purpose. It follows experiments
# 005 and 006 of a project on explicit key–value memory in a frozen Qwen3.
#
# | Arm | Training |
# |---|---|
# | `baseline` | experiment 005: the answers alone |
# | `recipe` | experiment 006: also a nonzero readout, a falling temperature and a utilisation loss |
# | `no_…` | the recipe without one of those |
# | `addressed_by_token` | addresses first, with the query as specified |
# | `addressed` | addresses first, with a query that reads the whole line |

# %% tags=["study"]
STUDY = "anti-collapse"
ARMS = {
    "baseline": {},
    "recipe": {"readout_init_std": 0.02, "start_temperature": 4.0, "utilisation": 2.0},
    "no_readout_init": {"start_temperature": 4.0, "utilisation": 2.0},
    "no_temperature": {"readout_init_std": 0.02, "utilisation": 2.0},
    "no_utilisation": {"readout_init_std": 0.02, "start_temperature": 4.0},
    "addressed_by_token": {"readout_init_std": 0.02, "address_steps": 3000, "reach": 0.99, "noise": 1.0},
    "addressed": {"readout_init_std": 0.02, "address_steps": 800, "whole_line": True},
}
DEFAULT_ARMS = ["baseline", "recipe", "addressed"]
SEEDS = [42, 43]
HEADLINE = ["recall", "slots_used", "unrelated", "paraphrase", "same_subject", "perplexity_ratio"]
FILES = ["facts", "text"]
CHOICES = {"dtype": ["auto", "float32", "bfloat16"]}
LEAST = {"epochs": 1, "start": 0, "count": 0, "threads": 0}

# %% tags=["parameters"]
arm = "addressed"
seed = 42
facts = ""  # a CSV, TSV, xlsx, JSON or JSON Lines file; empty for 24 model-written facts
skip_bad = False  # go on without the file's empty and conflicting rows
start = 0  # facts to skip
count = 0  # facts to train on, at most 127; 0 for all
model = "HuggingFaceTB/SmolLM2-135M"  # a name on the Hugging Face hub, or a folder; the loaded model is `llm`
layer = -1  # -1 for layer 18 of 28, or that share of another depth
dtype = "auto"
epochs = 30
rate = 0.01
text = ""  # a text file for perplexity; empty for a small shipped sample
stop_on_collapse = False
threads = 1

# %%
import math
import random
import time
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import torch
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from tqdm.auto import trange

import kvmem
from kvmem import plots
from kvmem.data import shipped
from kvmem.diagnosis.metrics import margin
from kvmem.facts.text import folded
from kvmem.lm.following import line_ends
from kvmem.lm.hardware import load_model
from kvmem.lm.packing import in_packs
from kvmem.lm.scoring import ask, generate, perplexity
from kvmem.lm.splicing import choose_layer, spliced
from kvmem.lm.training import answer_logits, encode
from kvmem.memory.addressing import cosine_scores, dot_scores
from kvmem.memory.lines import LineSummary
from kvmem.studies.run import say, show, source

run = kvmem.Run(globals())

# %% [markdown]
# An arm is a setting of one recipe. The sections below explain its fields in order.


# %%
@dataclass(frozen=True)
class Recipe:
    rate: float = 0.01
    epochs: int = 30
    readout_init_std: float = 0.0
    start_temperature: float = 1.0
    anneal_epochs: int = 12
    utilisation: float = 0.0  # the weight of that loss
    whole_line: bool = False  # the query reads the line so far, and not one token
    address_steps: int = 0  # steps on the addresses alone, before any answer
    reach: float = 0.45  # the cosine with a taught prompt from which its slot should answer
    noise: float = 2.0  # added to the text that should get silence


SLOTS, BATCH = 128, 8
recipe = Recipe(**{"rate": rate, "epochs": run.size(epochs, 2)} | run.settings)
run.done("choose the recipe")
recipe

# %% [markdown]
# ## The facts
#
# Training sees prompts and answers, and nothing else. A file may also give prompts to score with: a `paraphrase` should
# get the answer, while an `unrelated` question or another one on the `same_subject` should be left alone. The shipped
# facts are invented, so that no model knows them, and are trained in two wordings each.

# %%
path = Path(facts).expanduser() if facts else shipped("invented-facts.csv")
available = kvmem.read_facts(path, skip_bad)
chosen = range(start, len(available))[: run.size(count or None, 16)]
if not 0 < len(chosen) < SLOTS:
    raise ValueError(f"{len(chosen)} facts were chosen, and 1 to {SLOTS - 1} fit; choose with start and count")
lesson = [available[index] for index in chosen]
items = [(fact.prompt, fact.answer, fact_id) for fact_id, fact in enumerate(lesson)]
if not facts:
    second_wordings = pd.read_csv(path).second_wording[chosen]
    items += [(prompt, lesson[fact_id].answer, fact_id) for fact_id, prompt in enumerate(second_wordings)]
show(pd.DataFrame(items[:3], columns=["prompt", "answer", "fact"]), index=False)


# %% tags=["folded"]
def refuse_what_a_line_cannot_hold(lesson):
    last_lines = pd.Series([fact.prompt.splitlines()[-1] for fact in lesson])
    problems = [f"the answer to {fact.prompt!r} has a line break" for fact in lesson if "\n" in fact.answer]
    problems += [f"several prompts end in the line {line!r}" for line in last_lines[last_lines.duplicated()].unique()]
    if problems:
        raise ValueError(
            f"This memory reads one line at a time, but {'; '.join(problems)}. kvmem.attach has no such limit."
        )


if recipe.whole_line:
    refuse_what_a_line_cannot_hold(lesson)

# %% [markdown]
# ## The memory
#
# At every token, one layer's input $h$ becomes a query. The query is compared with $N$ learnt keys, a softmax turns
# the scores into weights $w$, which we call the *address*, and the weighted mean of the values is added to the layer's
# output:
#
# $$q = Q\,\operatorname{rmsnorm}(h) + b$$
#
# $$w = \operatorname{softmax}\left(\frac{K q}{\tau \sqrt{d}}\right)$$
#
# $$\text{out} = \text{layer}(h) + g \odot R\,V^\top w$$
#
# Only $Q$, $b$, $K$, $V$, the readout $R$, the gate $g$ and the norm's gain are trained. Notice that the weights sum to
# 1: the memory has no way to read nothing.

# %%
source(kvmem.ExplicitKVMemory.address, kvmem.ExplicitKVMemory.forward)

# %% [markdown]
# Nothing below the memory ever changes, so `encode` passes each example through those layers once and keeps its
# states. The model `llm` stays bare throughout: a memory is in it only within `with spliced(...)`.

# %%
llm, tokenizer = load_model(model, dtype)
site = choose_layer(llm, None if layer == -1 else layer)
examples = encode(llm, tokenizer, site, items)
width = examples[0].below.shape[1]
run.done("encode the facts")


def fresh_memory(**settings):
    torch.manual_seed(seed)
    return kvmem.ExplicitKVMemory(width, SLOTS, **settings).to(llm.device)


size = sum(parameter.numel() for parameter in fresh_memory().parameters())
say(f"The memory has {size:,} parameters and sits in layer {site}. It will be trained on {len(examples)} prompts.")

# %% [markdown]
# ## Why the answers do not make addresses
#
# The obvious loss is the cross-entropy of each answer's tokens $a_t$, given the prompt $p$:
#
# $$\mathcal L_\text{answer} = -\operatorname{mean}_t \log P(a_t \mid p,\, a_{1 \ldots t-1})$$


# %%
def answer_loss(llm, site, batch):
    logits, targets, _ = answer_logits(llm, site, batch)
    return F.cross_entropy(logits, targets)


# %% [markdown]
# This loss asks for the right *output*, and does not care which slots made it. Every answer wants some of the same
# things, such as "say a name, then stop", so whichever slot happens to offer that gains weight for every prompt. Its
# value then gets most of the gradient, offers more, and gains more weight. That is *collapse*. The answers can still
# come out right, because small differences in $w$ are enough for the layers above to tell prompts apart. Here
# are the first steps of such training; `arm = "baseline"` follows it to the end.


# %%
def descend(optimiser, loss):
    parameters = optimiser.param_groups[0]["params"]
    optimiser.zero_grad()
    loss.backward(inputs=parameters)
    torch.nn.utils.clip_grad_norm_(parameters, 1.0)
    optimiser.step()


def first_steps(steps):
    memory, record = fresh_memory(), []
    optimiser, picker = torch.optim.AdamW(memory.parameters(), lr=0.01), random.Random(seed)
    prompt_ends = torch.stack([example.below[example.first] for example in examples])
    with spliced(llm, memory, site):
        for _ in trange(steps, desc="first steps", leave=False):
            loss = answer_loss(llm, site, picker.choices(examples, k=BATCH))
            record.append((loss.item(), memory.usage_probs(prompt_ends).mean(0).max().item()))
            descend(optimiser, loss)
    return pd.DataFrame(record, columns=["loss", "favourite"])


early = first_steps(run.size(24, 2))

# %% tags=["folded"]
with plots.figure(2, size=(4.6, 2.4)) as (left, right):
    left.plot(early.loss)
    left.set(xlabel="step", ylabel="answer loss (nats)", ylim=0)
    right.plot(early.favourite)
    right.set(xlabel="step", ylabel="the favourite slot's weight", ylim=(-0.03, 1.05))
    plots.reference(right, "uniform", 1 / SLOTS)
say(
    f"In {len(early)} steps the loss goes from {early.loss.iloc[0]:.1f} to {early.loss.iloc[-1]:.1f}. Over all "
    f"prompts together, the favourite slot goes from {early.favourite.iloc[0]:.0%} of the weight to "
    f"{early.favourite.iloc[-1]:.0%}."
)

# %% [markdown]
# Experiment 006 has three remedies.
#
# ## Remedy 1: a readout that is not zero
#
# Experiment 005 starts from $R = 0$, so that the memory is harmless at first. But every path from the keys to the loss
# goes through $R$:
#
# $$\frac{\partial \mathcal L}{\partial w} = V R^\top
# \left(g \odot \frac{\partial \mathcal L}{\partial\, \text{out}}\right)$$
#
# So in the first step only $R$ learns, and it learns from the mean of all values: one direction, the same for every
# prompt. Drawing $R$ with a small `readout_init_std` lets the addresses learn from the start.


# %%
def gradient_norms(memory, loss):
    names, parameters = zip(*memory.named_parameters(), strict=True)
    gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
    return {name: float(gradient.norm()) for name, gradient in zip(names, gradients, strict=True)}


first_gradients = {}
for std in (0.0, 0.02):
    with spliced(llm, trial := fresh_memory(readout_init_std=std), site):
        first_gradients[std] = gradient_norms(trial, answer_loss(llm, site, examples[:BATCH]))
assert first_gradients[0.0]["keys"] == 0 < first_gradients[0.02]["keys"]

# %% tags=["folded"]
with plots.figure(2, size=(4.6, 2.4)) as panels:
    for axes, (std, norms) in zip(panels, first_gradients.items(), strict=True):
        plots.bars(axes, norms, "norm of the first gradient")
        axes.bar_label(axes.containers[0], fmt="{:.1g}", padding=2)
        axes.set(title=f"readout_init_std = {std}", xlim=(0, 1.3 * max(norms.values())))
reached = {std: sum(norm > 0 for norm in norms.values()) for std, norms in first_gradients.items()}
say(f"From zero, the first gradient reaches {reached[0.0]} of 7 tensors. From 0.02 it reaches {reached[0.02]}.")

# %% [markdown]
# ## Remedy 2: a temperature that falls
#
# A slot with little weight gets little gradient, and never catches up. Dividing the scores by $\tau > 1$ keeps the
# losers in play. Over the first $E$ epochs, $\tau$ falls from $\tau_1$ to 1:
#
# $$\tau_e = \tau_1 + (1 - \tau_1) \min\left(\frac{e - 1}{E - 1},\, 1\right)$$


# %%
def temperature_at(epoch, recipe):
    progress = min((epoch - 1) / max(recipe.anneal_epochs - 1, 1), 1)
    return recipe.start_temperature + (1 - recipe.start_temperature) * progress


# %% tags=["folded"]
schedule = [temperature_at(epoch, Recipe(start_temperature=4.0)) for epoch in range(1, 21)]
leading = torch.tensor([8.0] + [0.0] * (SLOTS - 1))
leader_weights = [float((leading / temperature).softmax(0)[0]) for temperature in schedule]
with plots.figure(2, size=(4.6, 2.4)) as (left, right):
    left.plot(range(1, 21), schedule, ".-")
    left.set(xlabel="epoch", ylabel="temperature", ylim=0, xticks=[1, 6, 12, 20])
    right.plot(range(1, 21), leader_weights, ".-")
    right.set(xlabel="epoch", ylabel="the leading slot's weight", xticks=[1, 6, 12, 20])
    plots.reference(right, "uniform", 1 / SLOTS)
say(
    f"A slot that leads by 8 has {leader_weights[0]:.0%} of the weight at first and {leader_weights[-1]:.0%} at the "
    "end. The temperature only delays: larger scores undo it, and nothing stops the scores from growing."
)

# %% [markdown]
# ## Remedy 3: spread the load
#
# The recipe also penalises the mean address $\bar w$, over all tokens of a batch, for leaving the uniform one:
#
# $$\mathcal L = \mathcal L_\text{answer} + \lambda \sum_i \bar w_i \log (N \bar w_i)$$


# %%
def utilisation_loss(addresses):
    usage = addresses.flatten(0, -2).mean(0)
    return (usage * (len(usage) * usage.clamp_min(1e-12)).log()).sum()


def penalty(memory, batch, recipe):
    states = torch.cat([read_by(memory, example) for example in batch])
    return recipe.utilisation * utilisation_loss(memory.usage_probs(states))


def read_by(memory, example):
    """What the query is made from at each token: its state or, in arm addressed, a summary of the line."""
    if memory.line is None:
        return example.below.float()
    return memory.line(example.below[None], memory.line.ends[example.ids[:-1]][None])[0]


# %% tags=["folded"]
patterns = {
    "one slot for all": torch.eye(SLOTS)[[0] * 24],
    "a slot for each of 24 facts": torch.eye(SLOTS)[:24],
    "uniform for every prompt": torch.full((24, SLOTS), 1 / SLOTS),
}
prices = {name: abs(float(utilisation_loss(addresses))) for name, addresses in patterns.items()}
with plots.figure(size=(4.6, 1.8)) as (axes,):
    plots.bars(axes, prices, "utilisation loss (nats)")
say(
    f"Here is the loophole. The addresses that we want pay {prices['a slot for each of 24 facts']:.1f} nats, and "
    f"attention that selects nothing pays {prices['uniform for every prompt']:.1f}."
)

# %% [markdown]
# ### The checkpointing trap
#
# That loss needs addresses *with a gradient*. Large models are trained under activation checkpointing, whose reentrant
# form runs the forward pass without a graph. Addresses captured there make the loss a constant: nothing fails, and
# the run concludes that a loss which never ran does not help. `usage_probs()` computes them again, outside.

# %%
captured = []
embedded = llm.get_input_embeddings()(torch.tensor([examples[0].ids], device=llm.device)).requires_grad_()
with spliced(llm, trial := fresh_memory(), site):
    trial.on_weights.register_forward_hook(lambda _, __, weights: captured.append(weights))
    checkpoint(lambda x: llm(inputs_embeds=x, use_cache=False).logits, embedded, use_reentrant=True)
recomputed = gradient_norms(trial, utilisation_loss(trial.usage_probs()))
assert not captured[0].requires_grad and recomputed["keys"] > 0 and recomputed["values"] == 0
say(
    f"Captured inside the checkpoint, requires_grad is {captured[0].requires_grad}. Computed again, the loss reaches "
    f"{', '.join(name for name, norm in recomputed.items() if norm)}, and rightly nothing else."
)

# %% [markdown]
# ## Addresses on purpose
#
# None of those remedies says which slot a fact belongs in, and none lets the memory keep quiet. We know both. Fact $i$
# belongs in slot $i + 1$. Everything else belongs in slot 0, whose value we hold at zero: the *silent slot*. For
# examples of everything else we use shipped prose and 320 everyday questions, and keep 80 more for scoring. All are
# model-written.

# %%
SILENT = 0
QUESTIONS = shipped("questions.txt").read_text("utf-8").splitlines()
HELD_OUT_QUESTIONS = QUESTIONS[::5]
PROSE = shipped("background.txt").read_text("utf-8").splitlines()
ORDINARY = PROSE + [question for question in QUESTIONS if question not in HELD_OUT_QUESTIONS]

ordinary = encode(llm, tokenizer, site, [(line, "", -1) for line in ORDINARY[: run.size(None, 40)]])

# %% [markdown]
# ### A query that can tell questions apart
#
# The specified query sees one token's state, and at the end of a question that token is "?". Its state says "an answer
# comes next" much more than it says what was asked. Arm `addressed` makes one change to the architecture. In place of
# $h_t$, the query reads the sum over the line so far:
#
# $$s_t = \sum_{u \leq t} \left(\operatorname{rmsnorm}(h_u) - \mu\right) W$$
#
# The *whitening* $W = U (\Lambda + \epsilon)^{-1/2}$ shrinks the directions that many lines share, such as "What is
# the", so that what is particular to this line stands out. Here $U \Lambda U^\top$ is the mean outer product of the
# unwhitened sums, each normalised, and $\epsilon$ is 0.3 of the mean eigenvalue. That and the mean state $\mu$ are
# measured once, and never trained. A line break sets the sum to zero, which is how an answer ends.


# %%
def unit(vectors):
    return F.rms_norm(vectors.float(), vectors.shape[-1:])


def line_summary(llm, tokenizer, examples, shrinkage=0.3):
    states = [unit(example.below) for example in examples]
    mean = torch.cat(states).mean(0)
    sums = unit(torch.cat([(line - mean).cumsum(0) for line in states]))
    variances, directions = torch.linalg.eigh(sums.T @ sums / len(sums))
    whitening = directions * (variances + shrinkage * variances.mean()).rsqrt()
    return LineSummary(mean, whitening, line_ends(llm, tokenizer))


def at_prompt_ends(memory, examples):
    return torch.stack([read_by(memory, example)[example.first] for example in examples])


# %%
source(LineSummary.forward)

# %% tags=["folded"]
unseen = encode(llm, tokenizer, site, [(question, "", -1) for question in HELD_OUT_QUESTIONS[: run.size(None, 8)]])
reworded = [(fact.paraphrase, "", fact_id) for fact_id, fact in enumerate(lesson) if fact.paraphrase]
groups = {"other questions": unseen, "rewordings": encode(llm, tokenizer, site, reworded)}
readers = {"one token": None, "the whole line": line_summary(llm, tokenizer, examples + ordinary)}

nearest = {}
with plots.figure(2, size=(4.6, 2.6)) as panels:
    for axes, (name, line) in zip(panels, readers.items(), strict=True):
        trial = fresh_memory(line=line)
        for group in filter(groups.get, groups):
            cosines = cosine_scores(at_prompt_ends(trial, groups[group]), at_prompt_ends(trial, examples))
            nearest[name, group] = cosines.amax(-1).cpu()
            axes.hist(nearest[name, group].tolist(), 40, range=(0, 1), alpha=0.6, label=group)
        axes.set(title=f"a query from {name}", xlabel="cosine with the nearest taught prompt", ylabel="prompts")
        axes.legend()
medians = [f"{group} {cosines.median():.2f} from {name}" for (name, group), cosines in nearest.items()]
say(f"To be left alone, a question must be far from every taught prompt. Median cosines: {'; '.join(medians)}.")

# %% [markdown]
# ### The address loss
#
# Training sees one or two wordings of a fact, and must generalise to others. So we make wordings up, in the query's own
# space. Take what the query reads in a fact, $x$, and in some other text, $y$, with noise added. Mix them so that the
# cosine with $x$ is about $c$:
#
# $$z = c\,x + \sqrt{1 - c^2}\; y$$
#
# The loss is the cross-entropy of the address of $z$. Its target is the fact's slot if $c$ exceeds `reach`, and the
# silent slot if not. A lower reach answers more rewordings, and more questions that only look like them. One token's
# states are all alike, as the figure above shows, so `addressed_by_token` has a reach of nearly 1. Afterwards the keys
# are multiplied by 8, which makes each read all of one slot.


# %%
def address_data(memory, examples, ordinary):
    """What is read from each prompt's end to its answer's end, with its slot; and what should get silence."""
    wanted, slots, others = [], [], [read_by(memory, example) for example in ordinary]
    for example in examples:
        reads = read_by(memory, example)
        wanted.append(reads[example.first :])
        slots += [example.fact_id + 1] * len(wanted[-1])
        others.append(reads[: example.first // 2])  # half a prompt has not yet asked anything
    wanted, others = unit(torch.cat(wanted)), unit(torch.cat(others))
    is_taught = cosine_scores(others, wanted).amax(-1) > 0.95  # a user's fact may be one of our everyday questions
    return wanted, torch.tensor(slots, device=wanted.device), others[~is_taught]


def mixtures(wanted, slots, others, recipe, draws=256):
    """Each z, its c, and the slot of the fact that is in it."""
    picks = torch.randint(len(wanted), (draws,))
    other = others[torch.randint(len(others), (draws,))]
    other = unit(other + recipe.noise * torch.randn_like(other))
    closeness = torch.empty(draws, 1, device=other.device).uniform_(-1 / 3, 4 / 3).clamp(0, 1)  # a fifth at each end
    mixed = closeness * wanted[picks] + (1 - closeness**2).sqrt() * other
    mixed[0], closeness[0] = 0, 0  # what is read at a line break
    return mixed, closeness[:, 0], slots[picks]


def address_loss(memory, mixed, closeness, slots, reach):
    targets = torch.where(closeness > reach, slots, SILENT)
    return F.cross_entropy(dot_scores(*memory.address(mixed)), targets)


def train_addresses(memory, examples, ordinary, recipe):
    data = address_data(memory, examples, ordinary)
    addressing = [memory.keys, *memory.query.parameters(), *memory.norm.parameters()]
    optimiser = torch.optim.AdamW(addressing, fused=True)
    for step in trange(recipe.address_steps, desc="addresses", leave=False):
        optimiser.param_groups[0]["lr"] = 0.01 * min(1, 2 * (1 - step / recipe.address_steps))
        descend(optimiser, address_loss(memory, *mixtures(*data, recipe), recipe.reach))
    memory.keys.data *= 8  # sharper, since even a little of a fact's value can change the next word
    memory.values.data[SILENT] = 0
    for parameter in addressing:
        parameter.requires_grad_(False)


# %% [markdown]
# ## The loop
#
# Here it all comes together. Addresses that were trained on purpose are kept from the answer loss, since that is what
# collapses them; it then trains only what the slots hold. One vector must then carry a whole answer, which takes a
# higher rate at first and a lower one at the end.


# %%
def begin(llm, tokenizer, examples, ordinary, recipe, slots=SLOTS):
    """A new memory, with its addresses trained if the recipe says so, and the optimiser for the answers."""
    line = line_summary(llm, tokenizer, examples + ordinary) if recipe.whole_line else None
    memory = kvmem.ExplicitKVMemory(
        examples[0].below.shape[1], slots, readout_init_std=recipe.readout_init_std, line=line
    )
    memory.to(llm.device)
    if recipe.address_steps:
        train_addresses(memory, examples, ordinary, recipe)
    trained = [parameter for parameter in memory.parameters() if parameter.requires_grad]
    return memory, torch.optim.AdamW(trained, fused=True)


def rate_at(epoch, recipe):
    if not recipe.address_steps:
        return recipe.rate
    left = 1 - (epoch - 1) / recipe.epochs
    return 2 * recipe.rate * min(1, 2 * left)


def train_epoch(llm, site, memory, optimiser, examples, recipe, epoch):
    """One pass over the examples, with the memory spliced in. Returns the mean answer loss."""
    memory.temperature = temperature_at(epoch, recipe)
    optimiser.param_groups[0]["lr"] = rate_at(epoch, recipe)
    order, losses = random.sample(examples, len(examples)), []
    for first in range(0, len(order), BATCH):
        batch = order[first : first + BATCH]
        loss = answer_loss(llm, site, batch)
        losses.append(loss.item())
        if recipe.utilisation:
            loss = loss + penalty(memory, batch, recipe)
        descend(optimiser, loss)
        if recipe.address_steps:
            memory.values.data[SILENT] = 0
    memory.temperature = 1.0  # as in use
    return sum(losses) / len(losses)


# %% [markdown]
# The loss will not show a collapse, so we probe on the way. A probe reads the last token of each training prompt, and
# notes which slot wins and by how much. The margin is taken *before* the softmax, which gives nearly 1 for a lead of 10
# and of 100 alike. The watcher notes when one slot has taken over for four probes running, and with `stop_on_collapse`
# it ends the run there. Fewer would stop runs that pass through one slot and leave it again.


# %%
@torch.no_grad()
def probe(memory, examples):
    """The reads as `diagnose` takes them, and a row for each."""
    queries, keys = memory.address(at_prompt_ends(memory, examples))
    scores, labels = dot_scores(queries, keys).cpu(), torch.tensor([example.fact_id for example in examples])
    weights = scores.softmax(-1)
    columns = {
        "fact_id": labels,
        "slot": scores.argmax(-1),
        "top_score": scores.amax(-1),
        "score_margin": margin(scores),
    }
    columns |= {"top_weight": weights.amax(-1), "weight_margin": margin(weights)}
    access = pd.DataFrame({name: column.tolist() for name, column in columns.items()})
    access["paraphrase_id"], access["temperature"] = access.groupby("fact_id").cumcount(), memory.temperature
    return {"queries": queries.cpu(), "keys": keys.cpu(), "values": memory.values.cpu(), "labels": labels}, access


@torch.no_grad()
def likeliest_share(llm, site, examples):
    """The share of examples in which every answer token is the likeliest: a cheap stand-in for recall."""
    wrong = 0
    for part in in_packs([len(example.ids) for example in examples]):
        logits, targets, owners = answer_logits(llm, site, examples[part])
        wrong += len(owners[logits.argmax(-1) != targets].unique())
    return 1 - wrong / len(examples)


# %%
def train(recipe):
    random.seed(seed)
    torch.manual_seed(seed)
    memory, optimiser = begin(llm, tokenizer, examples, ordinary, recipe)
    history, accesses, seconds = [], [], 0.0
    watcher = kvmem.watch(memory, every=0, stop_on_collapse=stop_on_collapse, patience=4)
    with spliced(llm, memory, site), watcher:
        for epoch in trange(1, recipe.epochs + 1, desc="answers", leave=False):
            started = time.perf_counter()
            loss = train_epoch(llm, site, memory, optimiser, examples, recipe, epoch)
            seconds += time.perf_counter() - started
            if epoch in (1, 2, 3, 4, 6, 8, 12, 16, 20, 25, 30, recipe.epochs):
                reads, access = probe(memory, examples)
                accesses.append(access.assign(epoch=epoch))
                history.append({"epoch": epoch, "loss": loss, "recall": likeliest_share(llm, site, examples)})
                watcher.check(epoch, **reads)
    history = pd.DataFrame(history).join(pd.DataFrame(watcher.history)[["slots_used", "score_margin"]])
    return memory, watcher, history, pd.concat(accesses), seconds / epoch


memory, watcher, history, access, seconds_per_epoch = train(recipe)
run.done("train")

# %% tags=["folded"]
run.save_table("history", history)
run.save_table("access", access)
labels = {"loss": "answer loss (nats)", "recall": "answers that are likeliest", "slots_used": "slots that win a prompt"}
lines = {"slots_used": ("one a fact", len(lesson))}
plots.curves(history.assign(arm=run.arm), "epoch", labels, plots.colours(list(ARMS)), lines)
first_probe, last_probe = (access[access.epoch == epoch] for epoch in history.epoch.iloc[[0, -1]])
with plots.figure(2, size=(4.6, 3.6)) as (left, right):
    plots.slot_map(left, first_probe, "slots after one epoch")
    plots.slot_map(right, last_probe, "slots at the end")
say(
    f"The loss went from {history.loss.iloc[0]:.2f} to {history.loss.iloc[-1]:.2g}. At the end {len(lesson)} facts use "
    f"{last_probe.slot.nunique()} of {SLOTS} slots, and the winning slot has {last_probe.top_weight.mean():.0%} of the "
    "weight. The figure has up to 24 facts: a diagonal is a slot a fact, and a column is a collapse."
)

# %% [markdown]
# Did the address loss do what it was asked? Here are new mixtures, and the slots that they read.

# %% tags=["folded"]
if recipe.address_steps:
    torch.manual_seed(seed)
    mixed, closeness, own_slots = mixtures(*address_data(memory, examples, ordinary), recipe, draws=8000)
    won = dot_scores(*memory.address(mixed)).argmax(-1)
    wins = pd.DataFrame({"the fact's slot": (won == own_slots).tolist(), "the silent slot": (won == SILENT).tolist()})
    wins = wins.groupby((20 * closeness).round().cpu().numpy() / 20).mean()
    with plots.figure(size=(4.6, 2.6)) as (axes,):
        wins.plot(ax=axes, marker=".", xlabel="cosine with a taught prompt, c", ylabel="share of reads won")
        plots.reference(axes, "reach", recipe.reach, upright=True)
    say(f"The silent slot wins {wins.iloc[0, 1]:.1%} of reads at c = 0, and a fact's own {wins.iloc[-1, 0]:.1%} at 1.")
else:
    say(f"Not run: arm {run.arm} has no address loss.")

# %% [markdown]
# ## Ask
#
# Now by free greedy generation. A taught or reworded prompt is right when the reply is the answer and then ends. Any
# other prompt is right when its first 8 tokens are still the bare model's. `everyday` is the questions that we held
# out; they also stand in for `unrelated` if the file has none. Perplexity shows what happens to running text.

# %%
rows = [("recall", prompt, answer) for prompt, answer, _ in items]
rows += [(trial.measure, trial.prompt, fact.answer) for fact in lesson for trial in fact.trials]
rows += [("everyday", question, "") for question in HELD_OUT_QUESTIONS]
asked = pd.DataFrame(rows, columns=["measure", "prompt", "answer"]).groupby("measure").head(run.size(1000, 4))
should_answer = asked.measure.isin(["recall", "paraphrase"])
is_taught = asked.prompt.map(folded).isin([folded(prompt) for prompt, _, _ in items])
wanted, others = asked[should_answer], asked[~should_answer & ~is_taught]
sample = (Path(text).expanduser() if text else shipped("held-out.txt")).read_text("utf-8")

bare_replies = pd.Series(generate(llm, tokenizer, list(others.prompt)), others.index)
bare_perplexity = perplexity(llm, tokenizer, sample, run.size(1024, 128))
with spliced(llm, memory, site):
    said, right = ask(llm, tokenizer, list(wanted.prompt), list(wanted.answer))
    replies = generate(llm, tokenizer, list(others.prompt))
    perplexity_ratio = perplexity(llm, tokenizer, sample, run.size(1024, 128)) / bare_perplexity
trials = pd.concat([wanted.assign(said=said, right=right), others.assign(said=replies, right=bare_replies == replies)])
run.done("ask")

# %% tags=["folded"]
shares = trials.groupby("measure", sort=False).right.mean()
with plots.figure(size=(4.6, 2.3)) as (axes,):
    plots.bars(axes, shares.to_dict(), "share right, or unchanged", plots.colours(list(ARMS))[run.arm])
    plots.reference(axes, "all", 1, upright=True)
misses = trials[~trials.right]
run.save_table("misses", misses)
say(f"{len(misses)} of {len(trials)} prompts miss." + (" Here are up to 4 of each kind." if len(misses) else ""))
if len(misses):
    show(misses.groupby("measure").head(4)[["measure", "prompt", "said"]], index=False)

# %% [markdown]
# ## Diagnosis
#
# What `kvmem.diagnose` makes of the last probe. With fewer than 32 training prompts it says `inconclusive`.

# %%
report = watcher.report()
run.save_table("findings", pd.DataFrame({"code": report.codes or [report.status]}))
run.done("diagnose")
report

# %% [markdown]
# ## Result
#
# `address_stability` is the share of facts whose training wordings pick one slot, if they have several.

# %% tags=["folded"]
final = access[access.epoch == access.epoch.max()]
stable = final.groupby("fact_id").slot.nunique() == 1
metrics = trials.groupby("measure", sort=False).right.mean().to_dict()
metrics.setdefault("unrelated", metrics["everyday"])
metrics |= {
    "n_facts": len(lesson),
    "slots_used": final.slot.nunique(),
    "address_stability": stable.mean() if len(final) > len(lesson) else math.nan,
    "fact_slot_information": report.metrics.get("label_information", math.nan),
    "fact_slot_information_shuffled": report.metrics.get("label_information_shuffled", math.nan),
    "top_weight": final.top_weight.mean(),
    "score_margin": final.score_margin.mean(),
    "perplexity_ratio": perplexity_ratio,
    "bare_perplexity": bare_perplexity,
    "collapse_epoch": watcher.collapsed_at or math.nan,
    "epochs_trained": int(final.epoch.max()),
    "seconds_per_epoch": seconds_per_epoch,
}

has_own_slots = metrics["slots_used"] == len(lesson) and metrics["top_weight"] > 0.5
sentences = [
    f"{'Yes' if has_own_slots else 'No'}: arm {run.arm} puts {len(lesson)} facts in {metrics['slots_used']} of {SLOTS} "
    f"slots, and recalls {metrics['recall']:.0%} of its prompts.",
    f"It changes {1 - metrics['unrelated']:.0%} of unrelated questions, and multiplies perplexity by "
    f"{perplexity_ratio:.3f}.",
]
if "paraphrase" in metrics:
    sentences.append(f"It answers {metrics['paraphrase']:.0%} of unseen wordings.")
for measure, name in [("same_subject", "other questions on a taught subject"), ("near_miss", "near misses")]:
    if measure in metrics:
        sentences.append(f"It changes {1 - metrics[measure]:.0%} of {name}.")
if not {"paraphrase", "same_subject", "near_miss"} & set(metrics):
    sentences.append("Rewordings and near misses, where it fails most, were not run: the file has none.")
if watcher.collapsed_at:
    sentences.append(f"Collapse set in at epoch {watcher.collapsed_at}.")
if run.folder:
    with spliced(llm, memory, site):
        kvmem.save_spliced(run.folder / "memory.safetensors", llm)
run.finish(metrics, " ".join(sentences), after=["choose the recipe", "encode the facts", "train", "ask", "diagnose"])

# %% [markdown]
# ## Your turn
#
# Ask your own question, and name a file to save the memory in. A batch run has saved `memory.safetensors` beside its
# report. In any program, `kvmem.load_spliced(file, model)` puts it back.

# %%
question = lesson[0].prompt
file = ""  # such as "my-memory.safetensors"

with spliced(llm, memory, site):
    reply = generate(llm, tokenizer, [question], 32)[0]
    if file:
        kvmem.save_spliced(file, llm)
first_line = reply.partition("\n")[0]
say(f"{question} → {first_line}")
