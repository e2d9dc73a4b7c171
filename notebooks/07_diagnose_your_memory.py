# %% [markdown]
# # What is wrong with this memory?
#
# Slot memories fail with the loss going down and no error raised. Here three memories from other libraries are trained
# into collapse. kvmem names the fault, and each is trained again with the remedy that the report gives. A gallery of
# every fault follows. The study `diagnose-benchmark` measures how often the diagnosis is right.
#
# To diagnose tensors of your own, set `tensors` to a safetensors or npz file whose entries are named as `diagnose`'s
# arguments are: `queries` and `keys`, `scores`, `weights` or `choices`, and so on. The rest is then left out.

# %% tags=["study"]
STUDY = "diagnose"
ARMS = {"default": {}}
SEEDS = [1]
HEADLINE = ["real_cases_cured", "remedies_that_work", "named_first", "false_alarms", "findings"]
FILES = ["tensors"]
LEAST = {"steps": 1, "cases": 1}

# %% tags=["parameters"]
arm = "default"
seed = 1
tensors = ""
steps = 400  # of training, in each real case
cases = 100  # generated memories of each kind

# %%
import math
import random
from functools import cache, partial
from importlib.util import find_spec
from itertools import count
from pydoc_data.topics import topics

import pandas as pd
import torch
from IPython.display import display
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from tqdm.auto import tqdm
from transformers import MixtralConfig, MixtralForCausalLM

import kvmem
from kvmem import plots
from kvmem.diagnosis.inputs import read_tensors
from kvmem.diagnosis.metrics import entropy
from kvmem.studies.run import say, show
from kvmem.studies.timing import measured

run = kvmem.Run(globals())
gallery, real, cured = not tensors, {}, {}

# %% [markdown]
# ## Your tensors

# %%
if tensors:
    yours = kvmem.diagnose(**read_tensors(tensors))
    display(yours)
else:
    say("No file was given.")

# %% [markdown]
# ## Three real collapses
#
# The data are 6 × 6 patches of handwritten digits (Alpaydin and Kaynak 1998, as in scikit-learn) and the text of
# Python's own help. The last fifth of each is held out. A model returns its task's loss and any penalty, and keeps the
# slots that it picked, so that we can count the live ones without kvmem. One loop trains them all.


# %%
@cache
def patches():
    images = torch.tensor(load_digits().images, dtype=torch.float32) / 16
    return images.unfold(1, 6, 1).unfold(2, 6, 1).reshape(-1, 36)


@cache
def characters():
    text = " ".join(" ".join(topics.values()).split())
    return torch.tensor(list(text.encode("ascii", "ignore"))).unfold(0, 32, 32)


def train(make, rate, steps, seed):
    """The trained model, its watcher, the loss at each step, and the loss on held-out data."""
    torch.manual_seed(seed)
    model, losses = make(), []
    seen, held_out = model.data().tensor_split([len(model.data()) * 4 // 5])
    optimiser = torch.optim.Adam(model.parameters(), rate, fused=True)
    with model.watch() as watcher:
        for _ in range(steps):
            loss, penalty = model(seen[torch.randint(len(seen), (model.batch,))])
            optimiser.zero_grad()
            (loss + penalty).backward()
            optimiser.step()
            losses.append(loss.item())
    with torch.no_grad():
        return model, watcher, losses, model.eval()(held_out[: 32 * model.batch])[0].item()


# %% tags=["folded"]
def real_case(name, broken, remedied):
    """Each of the two is (a maker of the model, the learning rate)."""
    length, outcomes = run.size(steps, 60), {}
    with plots.figure(2) as (left, right):
        for label, (make, rate) in {"as built": broken, "with the remedy": remedied}.items():
            model, watcher, losses, held_out = train(make, rate, length, seed)
            outcomes[label] = watcher, held_out, len(model.picks.unique())
            left.plot(pd.Series(losses).rolling(10).mean(), label=label)
            right.plot(pd.DataFrame(watcher.history).set_index("step").slots_used, ".-", label=label)
        left.set(xlabel="step", ylabel="training loss", title=name)
        left.set_ylim(0, 1.5 * max(held_out for _, held_out, _ in outcomes.values()))
        right.set(xlabel="step", ylabel="slots in use, as watch saw them", ylim=(0, None))
        left.legend()
    (watcher, before, live_before), (again, after, live_after) = outcomes.values()
    print(report := watcher.report())
    saved = length - (watcher.first_stop or length)
    real[name] = {"found": ", ".join(report.codes), "loss before": before, "loss after": after}
    real[name] |= {"live before": live_before, "live after": live_after, "status after": again.report().status}
    real[name]["steps saved"] = saved
    say(
        f"The remedy takes the held-out loss from {before:.3g} to {after:.3g}, and live slots from {live_before} to "
        f"{live_after} of {model.slots}. The memory is then {again.report().status}. "
        + (
            f"watch would have stopped the first run {saved} steps before its end."
            if saved
            else "watch would not stop it."
        )
    )


# %% [markdown]
# ### A codebook
#
# An autoencoder whose bottleneck is `VectorQuantize`, from vector-quantize-pytorch, with that library's defaults.
# A code moves only when it is the nearest to some input, so a code that the encoder leaves behind is lost. `watch`
# knows a quantiser by its `codebook_size`. This case needs the extra `peers`.


# %%
class Codebook(nn.Module):
    data, batch = staticmethod(patches), 256

    def __init__(self, slots=256, restart=False):
        from vector_quantize_pytorch import VectorQuantize

        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(36, 64), nn.ReLU(), nn.Linear(64, 32))
        self.memory = VectorQuantize(32, slots, dead_code_threshold_ratio=0.1 if restart else 0.0)
        self.decoder, self.slots = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 36)), slots

    def forward(self, patches):
        codes, self.picks, commitment = self.memory(self.encoder(patches))
        return F.mse_loss(self.decoder(codes), patches), commitment

    def watch(self):
        return kvmem.watch(self.memory)


if gallery and find_spec("vector_quantize_pytorch"):
    real_case("codebook", (Codebook, 0.03), (partial(Codebook, restart=True), 0.005))
elif gallery:
    say("Left out: this case needs pip install 'kvmem[peers]'.")

# %% [markdown]
# ### A router
#
# One layer of transformers' Mixtral predicts the next character, and sends each token to two of its experts. An expert
# that is picked learns, and is then picked more. The balancing loss, $N \sum_i f_i \, p_i$ over each expert's share of
# tokens $f_i$ and mean probability $p_i$, is off unless it is asked for. `watch` takes the gate's output as the scores,
# and its `top_k` with them.


# %%
class Router(nn.Module):
    data, batch = staticmethod(characters), 8

    def __init__(self, slots=32, balance=0.0):
        super().__init__()
        sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
        sizes["num_hidden_layers"] = 1
        self.llm = MixtralForCausalLM(MixtralConfig(vocab_size=128, num_local_experts=slots, **sizes))
        self.memory, self.slots, self.balance = self.llm.model.layers[0].mlp, slots, balance

    def forward(self, text):
        output = self.llm(text, output_router_logits=True, use_cache=False)
        self.picks = output.router_logits[0].topk(2).indices
        return F.cross_entropy(output.logits[:, :-1].mT, text[:, 1:]), self.balance * output.aux_loss

    def watch(self):
        return kvmem.watch(self.memory, scores=self.memory.gate)


if gallery:
    real_case("router", (Router, 0.02), (partial(Router, balance=0.1), 0.02))

# %% [markdown]
# ### An attention bank
#
# `nn.MultiheadAttention` reads a learnt bank, and a patch must be rebuilt from the read alone. The queries share a
# large mean, so a big step makes one key win them all; the softmax then saturates and passes no gradient. `watch`
# judges each head apart.


# %%
class Bank(nn.Module):
    data, batch = staticmethod(patches), 128

    def __init__(self, slots=32, normalise=False):
        super().__init__()
        last = nn.BatchNorm1d(32, affine=False) if normalise else nn.Identity()
        self.encoder = nn.Sequential(nn.Linear(36, 32), nn.ReLU(), nn.Linear(32, 32), last)
        self.bank, self.memory = nn.Parameter(torch.randn(slots, 32)), nn.MultiheadAttention(32, num_heads=2)
        self.decoder, self.slots = nn.Linear(32, 36), slots

    def forward(self, patches):
        read, weights = self.memory(self.encoder(patches), self.bank, self.bank, average_attn_weights=False)
        self.picks = weights.argmax(-1)
        return F.mse_loss(self.decoder(read), patches), 0

    def watch(self):
        return kvmem.watch(self.memory)


if gallery:
    real_case("attention bank", (Bank, 0.06), (partial(Bank, normalise=True), 0.02))

# %% [markdown]
# ## Faults that one batch shows
#
# From here on the faults are planted. Each starts from the same healthy memory of 16 slots. A remedy uses only the
# broken tensors, except where the fault has destroyed the information: equal values and blind addresses need writing or
# training again.

# %% tags=["folded"]
FAULTY = ("flat_scores", "constant_queries", "single_slot", "identical_keys", "identical_values", "label_blind")
HEALTHY = ("healthy", "shared_key_bias", "skewed_usage")


def make_case(kind, seed, **sizes):
    """Arguments for `diagnose`. Slots, width, reads and severity are drawn from the seed unless given."""
    if kind not in FAULTY + HEALTHY:
        raise ValueError(f"kind is {kind!r}; choose from {FAULTY + HEALTHY}")
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)

    def between(low, high):
        return math.exp(rng.uniform(math.log(low), math.log(high)))

    def normal(*shape):
        return torch.randn(shape, generator=generator)

    drawn = {"slots": round(between(4, 4096)), "width": round(between(8, 256)), "reads": round(between(128, 4096))}
    slots, width, reads = (drawn | sizes).values()
    keys, values = F.normalize(normal(slots, width), dim=-1) * width**0.5, normal(slots, width)
    popularity = torch.arange(1.0, slots + 1) ** -(rng.uniform(0.8, 2) if kind == "skewed_usage" else 0)
    wanted = torch.multinomial(popularity, reads, replacement=True, generator=generator)
    queries = (keys[wanted] + between(0.1, 0.6) * normal(reads, width)) * between(6, 20) / width**0.5
    labels = wanted % rng.randint(2, 8)
    if kind == "flat_scores":
        queries = queries * between(1e-4, 0.03)
    elif kind == "constant_queries":
        queries = queries[0] + between(1e-3, 0.12) * queries
    elif kind == "single_slot":
        shared = F.normalize(normal(width), dim=0)
        queries = queries + rng.uniform(0, 1) * queries.norm(dim=-1).mean() * shared
        keys[rng.randrange(slots)] = between(8, 100) * width**0.5 * shared
    elif kind == "identical_keys":
        keys = keys[0] + between(1e-5, 0.03) * keys
    elif kind == "identical_values":
        values = values[0] + between(1e-5, 0.03) * values
    elif kind == "label_blind":
        labels = labels[torch.randperm(reads, generator=generator)]
    elif kind == "shared_key_bias":
        keys = keys + between(3, 100) * normal(width)
    return {"queries": queries, "keys": keys, "values": values, "labels": labels}


def exhibit(code, broken, remedied):
    """The two reports are made only when the gallery is shown."""
    if gallery:
        display(broken := broken())
        remedied = remedied()
        cured[code] = code.split()[0] in broken.codes[:1] and not remedied.findings
        say(f"With the remedy applied: {', '.join(remedied.codes) or 'no finding'}.")


def planted(code, remedy):
    case = make_case(code, seed, **SIZES)
    exhibit(code, lambda: kvmem.diagnose(**case), lambda: kvmem.diagnose(**case | remedy(**case)))


def unit(vectors):
    return F.normalize(vectors, dim=-1) * 32**0.5


SIZES = {"slots": 16, "width": 32, "reads": 512}
healthy = make_case("healthy", seed, **SIZES)

# %% [markdown]
# ### `flat_scores`
#
# Every read lies left of the line: its attention is uniform, though the winners look well spread.

# %%
planted("flat_scores", lambda queries, **_: {"queries": 2 * unit(queries)})

# %% [markdown]
# ### `constant_queries`
#
# Twelve queries draw one line, so one slot wins them all.

# %%
planted("constant_queries", lambda queries, **_: {"queries": 2 * unit(queries - queries.mean(0))})

# %% [markdown]
# ### `identical_keys`
#
# Twelve keys draw one line, so no query can choose between them.

# %%
planted("identical_keys", lambda keys, **_: {"keys": unit(keys - keys.mean(0))})

# %% [markdown]
# ### `single_slot`
#
# One key is far longer than the rest, and its bar takes the reads.

# %%
planted("single_slot", lambda queries, keys, **_: {"keys": unit(keys), "queries": queries - queries.mean(0)})

# %% [markdown]
# ### `dead_slots`
#
# Three slots start ahead and share every read between them. None wins alone, and attention is sharp.

# %%
ahead = healthy["queries"] @ healthy["keys"].T / 32**0.5 + 40 * (torch.arange(16) < 3)
exhibit("dead_slots", lambda: kvmem.diagnose(scores=ahead), lambda: kvmem.diagnose(scores=ahead - ahead.mean(0)))

# %% [markdown]
# ### `identical_values`
#
# Addressing is healthy, but twelve values draw one line, so every read returns the same.

# %%
planted("identical_values", lambda **_: {"values": healthy["values"]})

# %% [markdown]
# ### `label_blind`
#
# In the map of labels against slots every row looks alike.

# %%
planted("label_blind", lambda queries, keys, labels, **_: {"queries": 2 * keys[labels] + 0.3 * queries})

# %% [markdown]
# ### A false lead
#
# A large shared key bias makes all keys look alike, and is no fault.

# %%
if gallery:
    display(kvmem.diagnose(**make_case("shared_key_bias", seed, **SIZES)))

# %% [markdown]
# ## Faults of the write path
#
# A memory of your own needs one line in its loop, `watcher.record_write(slot, payload)`. The remedy is the same for all
# five: call the write path, store the state itself, and choose the slot by content.

# %%
states, keys = healthy["queries"][:200], healthy["keys"]


def watch_writes(rule):
    with kvmem.watch(nn.Module(), writes=True) as watcher:
        for state in states:
            if rule:
                watcher.record_write(*rule(state))
            else:
                watcher.record(state, keys)
    return watcher.report()


def miswritten(code, rule):
    exhibit(code, lambda: watch_writes(rule), lambda: watch_writes(lambda state: ((keys @ state).argmax(), state)))


# %% [markdown]
# ### `no_writes`
#
# The memory is read, and its addressing looks well, but the bar for writes is empty.

# %%
miswritten("no_writes", None)

# %% [markdown]
# ### `constant_payload`
#
# A sigmoid of small numbers is one half, whatever the state: the stored values draw one line.

# %%
miswritten("constant_payload", lambda state: ((keys @ state).argmax(), (0.01 * state).sigmoid()))

# %% [markdown]
# ### `write_lock`
#
# The writes draw a flat line.

# %%
miswritten("write_lock", lambda state: (keys.norm(dim=-1).argmin(), state))

# %% [markdown]
# ### `round_robin`
#
# The writes draw a saw, because their slot follows the time and not the state.

# %%
ticks = count()
miswritten("round_robin", lambda state: (next(ticks) % 16, state))

# %% [markdown]
# ### `not_finite`
#
# A logarithm of a negative number stores NaN, which leaves gaps in the lines. `watch` finds NaN in reads and in
# parameters too.

# %%
miswritten("not_finite", lambda state: ((keys @ state).argmax(), (state + 2).log()))

# %% [markdown]
# ## Faults of training
#
# ### `dead_gradient`
#
# In the first specification's agent, `cue_action_proj` feeds an argmax, so it never learns; weighting the choices by a
# softmax lets the gradient through. In the second, a utilisation loss on addresses captured under reentrant
# checkpointing is a constant; `usage_probs()` is the remedy. What never learns has no bar.


# %%
def train_chooser(choose):
    torch.manual_seed(seed)
    agent = nn.ModuleDict({"cue_action_proj": nn.Linear(32, 5), "action_value": nn.Linear(5, 1)})
    with kvmem.watch(agent) as watcher:
        for batch in states.split(20):
            agent.action_value(choose(agent.cue_action_proj(batch))).square().mean().backward()
    return watcher.report()


def train_checkpointed(addresses):
    torch.manual_seed(seed)
    memory, captured = kvmem.ExplicitKVMemory(32, 16, readout_init_std=0.02), []
    memory.on_weights.register_forward_hook(lambda _, __, weights: captured.append(weights))
    with kvmem.watch(memory, every=0) as watcher:
        read = checkpoint(memory, states.clone().requires_grad_(), use_reentrant=True)
        watcher.record_loss("utilisation", penalty := -entropy(addresses(memory, captured).mean(0)))
        (read.square().mean() + penalty).backward()
    return watcher.report()


exhibit(
    "dead_gradient (argmax)",
    lambda: train_chooser(lambda bias: F.one_hot(bias.argmax(-1), 5).float()),
    lambda: train_chooser(lambda bias: bias.softmax(-1)),
)
exhibit(
    "dead_gradient (checkpointing)",
    lambda: train_checkpointed(lambda _, captured: captured[0]),
    lambda: train_checkpointed(lambda memory, _: memory.usage_probs()),
)

# %% [markdown]
# ## Faults that only a lesion shows
#
# `lesion` breaks the memory on purpose, and measures how far the consumer's output moves.

# %%
torch.manual_seed(seed)
bank, strangers = nn.Module(), 0.1 * torch.randn(200, 32)
bank.values = healthy["values"]


def lesioned(gain, threshold):
    def consumer(batch):
        weights = (batch @ keys.T / 32**0.5).softmax(-1)
        return 0.1 * batch + gain * (weights * (weights > threshold)) @ bank.values

    return kvmem.lesion(bank, consumer, states, strangers, values=bank.values)


# %% [markdown]
# ### `bypassed`
#
# A consumer with a path around the memory ignores the read: scrambling leaves no bar to see.

# %%
exhibit("bypassed", lambda: lesioned(gain=1e-5, threshold=0.5), lambda: lesioned(gain=1, threshold=0.5))

# %% [markdown]
# ### `leaks`
#
# A softmax always reads something. Without a threshold, the memory moves unrelated inputs far past the limit.

# %%
exhibit("leaks", lambda: lesioned(gain=1, threshold=0), lambda: lesioned(gain=1, threshold=0.5))

# %% [markdown]
# ## Is the root cause named first?
#
# Only a planted fault has a known cause. These are generated memories of 4 to 4,096 slots, 8 to 256 wide, with 128
# to 4,096 reads and faults from slight to total. We wrote their generator, so this says little about real memories.
# A row is what was planted, and a column is what was named first.

# %%
if gallery:
    outcomes = pd.DataFrame(
        {"kind": kind, "first": (report.codes or [report.status])[0]}
        for kind in tqdm(FAULTY + HEALTHY, "kinds", leave=False)
        for index in range(run.size(cases, 5))
        for report in [kvmem.diagnose(**make_case(kind, seed * cases + index))]
    )
    run.save_table("outcomes", outcomes.value_counts(sort=False).reset_index())
    named = pd.crosstab(outcomes.kind, outcomes["first"]).rename_axis(index=None, columns=None)
    named = named.reindex(FAULTY + HEALTHY, columns=[*FAULTY, "dead_slots", "healthy", "inconclusive"], fill_value=0)
    show(named.rename(columns=lambda code: code.replace("_", " ")))
    many = torch.randn(run.size(10**6, 10**4), 64)
    with measured() as cost:
        kvmem.diagnose(many, torch.randn(128, 64))
    say(f"{len(many):,} queries over 128 slots took {cost.seconds:.1f} s.")

# %% [markdown]
# ## Result

# %%
if gallery:
    show(table := pd.DataFrame(real).T)
    run.save_table("real", table.reset_index(names="memory"))
    is_cured = (table.found != "") & (table["loss after"] < table["loss before"]) & (table["status after"] == "healthy")
    has_fault = outcomes.kind.isin(FAULTY)
    metrics = {
        "real_cases_cured": is_cured.mean(),
        "named_first": (outcomes.kind == outcomes["first"])[has_fault].mean(),
        "false_alarms": outcomes["first"][~has_fault].isin([*FAULTY, "dead_slots"]).mean(),
        "remedies_that_work": pd.Series(cured).mean(),
        "seconds_for_many_queries": cost.seconds,
    }
    assert all(cured.values()), cured
    verdict = (
        f"{is_cured.sum()} of {len(table)} real collapses are found, and the remedy cures them and lowers the loss. "
        f"A planted fault is named first in {metrics['named_first']:.1%} of {has_fault.sum()} cases, and "
        f"{metrics['false_alarms']:.1%} of {(~has_fault).sum()} healthy memories get a finding. "
        f"All {len(cured)} exhibits are named, and cured by their remedies."
    )
else:
    metrics = yours.metrics | {"findings": len(yours.findings)}
    verdict = f"Your memory is {yours.status}. " + " ".join(
        f"{f.code}: {f.evidence}. {f.remedy}" for f in yours.findings
    )
run.finish(metrics, verdict)
