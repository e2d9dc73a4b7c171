# %% [markdown]
# # What is wrong with this memory?
#
# Slot memories fail with the loss going down and no error raised. This gallery plants each known fault, lets kvmem name
# it, and applies the remedy. `diagnose` needs one batch of reads, `watch` a training loop, and `lesion` a consumer.
#
# To diagnose tensors of your own, set `tensors` to a safetensors or npz file that holds `queries` and `keys`, or
# `scores`, and optionally `values`, `labels` and `mask`. The gallery is then left out.

# %% tags=["study"]
STUDY = "diagnose"
ARMS = {"default": {}}
SEEDS = [1]
HEADLINE = ["named_first", "false_alarms", "remedies_that_work", "findings"]
FILES = ["tensors"]

# %% tags=["parameters"]
arm = "default"
seed = 1
tensors = ""
cases = 100  # generated memories of each kind

# %%
import math
import random
from itertools import count

import pandas as pd
import torch
from IPython.display import display
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from tqdm.auto import tqdm
from transformers import MixtralConfig, MixtralForCausalLM

import kvmem
from kvmem.diagnosis.inputs import read_tensors
from kvmem.diagnosis.metrics import entropy
from kvmem.studies.run import say, show
from kvmem.studies.timing import measured

run = kvmem.Run(globals())
gallery, cured = not tensors, {}


def exhibit(code, broken, remedied):
    display(broken)
    cured[code] = code.split()[0] in broken.codes[:1] and not remedied.findings
    say(f"With the remedy applied: {', '.join(remedied.codes) or 'no finding'}.")


# %% [markdown]
# ## Your tensors

# %%
if tensors:
    yours = kvmem.diagnose(**read_tensors(tensors))
    display(yours)
else:
    say("No file was given.")

# %% [markdown]
# ## Faults that one batch shows
#
# Each starts from the same healthy memory of 16 slots. A remedy uses only the broken tensors, except where the fault
# has destroyed the information: equal values and blind addresses need writing or training again.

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


# %%
sizes = {"slots": 16, "width": 32, "reads": 512}
healthy = make_case("healthy", seed, **sizes)


def unit(vectors):
    return F.normalize(vectors, dim=-1) * 32**0.5


remedies = {
    "flat_scores": lambda case: {"queries": 2 * unit(case["queries"])},
    "constant_queries": lambda case: {"queries": 2 * unit(case["queries"] - case["queries"].mean(0))},
    "single_slot": lambda case: {"keys": unit(case["keys"]), "queries": case["queries"] - case["queries"].mean(0)},
    "identical_keys": lambda case: {"keys": unit(case["keys"] - case["keys"].mean(0))},
    "identical_values": lambda case: {"values": healthy["values"]},
    "label_blind": lambda case: {"queries": 2 * case["keys"][case["labels"]] + 0.3 * case["queries"]},
}
for code, remedy in remedies.items() if gallery else ():
    case = make_case(code, seed, **sizes)
    exhibit(code, kvmem.diagnose(**case), kvmem.diagnose(**case | remedy(case)))

# %% [markdown]
# ## A false lead
#
# A large shared key bias makes all keys look alike, and is no fault.

# %%
if gallery:
    display(kvmem.diagnose(**make_case("shared_key_bias", seed, **sizes)))

# %% [markdown]
# ## Faults of the write path
#
# A memory of your own needs one line in its loop, `watcher.record_write(slot, payload)`. The remedy is the same for all
# four: call the write path, store the state itself, and choose the slot by content.

# %%
states, keys, ticks = healthy["queries"][:200], healthy["keys"], count()


def watch_writes(rule):
    with kvmem.watch(nn.Module(), writes=True) as watcher:
        for state in states if rule else ():
            watcher.record_write(*rule(state))
    return watcher.report()


rules = {
    "no_writes": None,
    "constant_payload": lambda state: ((keys @ state).argmax(), (0.01 * state).sigmoid()),
    "write_lock": lambda state: (keys.norm(dim=-1).argmin(), state),
    "round_robin": lambda state: (next(ticks) % 16, state),
}
for code, rule in rules.items() if gallery else ():
    exhibit(code, watch_writes(rule), watch_writes(lambda state: ((keys @ state).argmax(), state)))

# %% [markdown]
# ## Gradients that never arrive
#
# In the first specification's agent, `cue_action_proj` feeds an argmax, so it never learns; weighting the choices by a
# softmax lets the gradient through. In the second, a utilisation loss on addresses captured under reentrant
# checkpointing is a constant; `usage_probs()` is the remedy.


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


if gallery:
    behind_argmax = train_chooser(lambda bias: F.one_hot(bias.argmax(-1), 5).float())
    exhibit("dead_gradient (argmax)", behind_argmax, train_chooser(lambda bias: bias.softmax(-1)))
    trapped = train_checkpointed(lambda memory, captured: captured[0])
    exhibit("dead_gradient (checkpointing)", trapped, train_checkpointed(lambda memory, _: memory.usage_probs()))

# %% [markdown]
# ## Faults that only a lesion shows
#
# A consumer with a path around the memory may ignore the read. And a softmax always reads something, so without a
# threshold the memory also changes inputs that it knows nothing of.

# %%
torch.manual_seed(seed)
bank, strangers = nn.Module(), 0.1 * torch.randn(200, 32)
bank.values = healthy["values"]


def lesioned(gain, threshold):
    def consumer(batch):
        weights = (batch @ keys.T / 32**0.5).softmax(-1)
        return 0.1 * batch + gain * (weights * (weights > threshold)) @ bank.values

    return kvmem.lesion(bank, consumer, states, strangers, values=bank.values)


if gallery:
    exhibit("bypassed", lesioned(gain=1e-5, threshold=0.5), lesioned(gain=1, threshold=0.5))
    exhibit("leaks", lesioned(gain=1, threshold=0), lesioned(gain=1, threshold=0.5))

# %% [markdown]
# ## A module that we did not write
#
# The router of a small, randomly initialised Mixtral from transformers. Its output is the scores, which is all that
# `watch` needs to know. Before any training, its scores should be flat.

# %%
if gallery:
    torch.manual_seed(seed)
    shape = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 4}
    mixtral = MixtralForCausalLM(MixtralConfig(vocab_size=256, num_hidden_layers=1, **shape))
    experts, tokens = mixtral.model.layers[0].mlp, torch.randint(256, (8, 32))
    with kvmem.watch(experts, scores=experts.gate) as watcher:
        mixtral(tokens, labels=tokens).loss.backward()
    display(watcher.report())

# %% [markdown]
# ## How often is it right?
#
# Generated memories of 4 to 4,096 slots, 8 to 256 wide, with 128 to 4,096 reads and faults from slight to total. The
# thresholds were set on the cases of seed 0. We wrote their generator too, so real memories may be harder.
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
    named = named.reindex(FAULTY + HEALTHY, columns=[*FAULTY, "healthy", "inconclusive"], fill_value=0)
    show(named.rename(columns=lambda code: code.replace("_", " ")))
    many = torch.randn(run.size(10**6, 10**4), 64)
    with measured() as cost:
        kvmem.diagnose(many, torch.randn(128, 64))
    say(f"{len(many):,} queries over 128 slots took {cost.seconds:.1f} s.")

# %% [markdown]
# ## Result

# %%
if gallery:
    planted = outcomes.kind.isin(FAULTY)
    metrics = {
        "named_first": (outcomes.kind == outcomes["first"])[planted].mean(),
        "false_alarms": outcomes["first"][~planted].isin(FAULTY).mean(),
        "remedies_that_work": pd.Series(cured).mean(),
        "seconds_for_many_queries": cost.seconds,
    }
    assert all(cured.values()), cured
    verdict = (
        f"The planted fault is named first in {metrics['named_first']:.1%} of {planted.sum()} cases, and "
        f"{metrics['false_alarms']:.1%} of {(~planted).sum()} healthy memories get a finding. "
        f"All {len(cured)} exhibits are named, and cured by their remedies."
    )
else:
    metrics = yours.metrics | {"findings": len(yours.findings)}
    verdict = f"Your memory is {yours.status}. " + " ".join(
        f"{f.code}: {f.evidence}. {f.remedy}" for f in yours.findings
    )
run.finish(metrics, verdict)
