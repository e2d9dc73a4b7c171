# %% [markdown]
# # Is the diagnosis right on real training?
#
# A diagnosis can look perfect on faults that its authors planted, and miss those that training makes. Here memories
# from other libraries are trained many times, with settings drawn at random from careful to careless. `watch` follows
# each run, and its verdict is compared with a truth that uses none of its thresholds. An arm is a kind of memory.
#
# It needs the extra `peers`.

# %% tags=["study"]
STUDY = "diagnose-benchmark"
ARMS = {
    "codebook": {"tuned_on": True},
    "product_keys": {"tuned_on": True},
    "explicit": {"tuned_on": True},
    "router": {"tuned_on": False},
    "attention_bank": {"tuned_on": False},
    "slot_attention": {"tuned_on": True},
    "gpt2": {"tuned_on": True},
}
SEEDS = [45]
HEADLINE = ["faulty_flagged", "healthy_flagged", "inconclusive", "heads_faulty"]
LEAST = {"runs": 4, "steps": 1}

# %% tags=["parameters"]
arm = "codebook"
seed = 45
runs = 100
steps = 300

# %%
import math
import random
from functools import cache, partial
from importlib.util import find_spec

import pandas as pd
import torch
from torch import nn
from torch.nn import functional as F
from tqdm.auto import trange
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging

import kvmem
from kvmem import plots
from kvmem.studies.borrowing import definitions
from kvmem.studies.run import say, show
from kvmem.studies.study import Refusal

run = kvmem.Run(globals())
if not find_spec("vector_quantize_pytorch"):
    raise Refusal("this study trains other libraries' memories: pip install 'kvmem[peers]'")
CASES = definitions("diagnose")  # the data, the loop, and the codebook, router and attention bank

# %% [markdown]
# ## Three more memories
#
# Notebook 07 has the codebook, the router and the attention bank. A product-key memory (from product-key-memory) and
# our own `ExplicitKVMemory` rebuild a patch from their read. Slot attention (from slot-attention) rebuilds a set of
# noisy copies of three patches. Neither library returns its addresses, so a hook keeps them for `record`.


# %%
class ProductKeys(nn.Module):
    data, batch = staticmethod(CASES.patches), 128

    def __init__(self, slots, normalise):
        from product_key_memory import PKM

        super().__init__()
        last = nn.BatchNorm1d(36, affine=False) if normalise else nn.Identity()
        self.encoder, self.slots = nn.Sequential(nn.Linear(36, 36), nn.ReLU(), last), slots
        self.memory = PKM(36, heads=1, num_keys=math.isqrt(slots), topk=4, dim_head=16)
        self.memory.values.register_forward_pre_hook(lambda _, given: setattr(self, "picks", given[0]))

    def forward(self, patches):
        read = self.memory(self.encoder(patches)[:, None])[:, 0]
        if self.training:
            self.watcher.record(choices=self.picks)
        return F.mse_loss(read, patches), 0

    def watch(self):
        self.watcher = kvmem.watch(self.memory, slots=self.slots, top_k=4)
        return self.watcher


class Explicit(nn.Module):
    data, batch = staticmethod(CASES.patches), 128

    def __init__(self, slots, temperature, normalise):
        super().__init__()
        self.encoder, self.slots = nn.BatchNorm1d(36, affine=False) if normalise else nn.Identity(), slots
        self.memory = kvmem.ExplicitKVMemory(36, slots, 16, 32, temperature, readout_init_std=0.02)

    def forward(self, patches):
        read = self.memory(self.encoder(patches))
        self.picks = self.memory.usage_probs().argmax(-1)
        return F.mse_loss(read, patches), 0

    def watch(self):
        return kvmem.watch(self.memory)


@cache
def sets():
    generator = torch.Generator().manual_seed(0)
    members = CASES.patches()[torch.randint(len(CASES.patches()), (4000, 3), generator=generator)]
    return members.repeat(1, 6, 1) + 0.05 * torch.randn(4000, 18, 36, generator=generator)


class Slots(nn.Module):
    data, batch = staticmethod(sets), 16

    def __init__(self, slots):
        from slot_attention import SlotAttention

        super().__init__()
        self.encoder, self.decoder, self.slots = nn.Linear(36, 32), nn.Linear(32, 36), slots
        self.memory, self.seen = SlotAttention(slots, 32, iters=2, hidden_dim=32), {}
        for name in ("to_q", "to_k"):
            self.memory.get_submodule(name).register_forward_hook(partial(self.keep, name))

    def keep(self, name, module, given, output):
        self.seen[name] = output

    def forward(self, sets):
        slots = self.decoder(self.memory(self.encoder(sets)))
        weights = (self.seen["to_k"] @ self.seen["to_q"].mT / 32**0.5).softmax(-1)
        self.picks = weights.argmax(-1)
        if self.training:  # here the inputs choose among the slots, so they are the queries
            self.watcher.record(queries=self.seen["to_k"], keys=self.seen["to_q"])
        return F.mse_loss(weights @ slots, sets), 0

    def watch(self):
        self.watcher = kvmem.watch(self.memory)
        return self.watcher


# %% [markdown]
# ## Runs, from careful to careless


# %%
def draw(kind, rng):
    """A maker of a model, and a learning rate."""

    def between(low, high):
        return math.exp(rng.uniform(math.log(low), math.log(high)))

    coin = rng.random() < 0.5
    return {
        "codebook": (partial(CASES.Codebook, rng.choice([128, 256]), coin), between(4e-4, 0.1)),
        "product_keys": (partial(ProductKeys, rng.choice([64, 256]), coin), between(0.015, 0.1)),
        "explicit": (partial(Explicit, rng.choice([16, 32]), between(0.05, 5), coin), between(8e-3, 0.2)),
        "router": (partial(CASES.Router, 32, 0.1 * coin), between(6e-3, 0.02)),
        "attention_bank": (partial(CASES.Bank, rng.choice([16, 32]), coin), between(3e-3, 0.3)),
        "slot_attention": (partial(Slots, rng.choice([4, 6])), between(2e-3, 0.3)),
    }[kind]


def live_share(model):
    """Of the slots that held-out data could use, the share that it uses more than by accident."""
    if isinstance(model, Slots):
        return sum(len(picks.unique()) for picks in model.picks) / len(model.picks) / 3
    heads = model.picks if isinstance(model, CASES.Bank) else model.picks[None]
    counts = torch.stack([picks.flatten().bincount(minlength=model.slots) for picks in heads]).float()
    return float((counts > 0.01 * counts.mean()).float().mean())


def trial(kind, index):
    make, rate = draw(kind, random.Random(f"{seed} {index}"))
    model, watcher, _, loss = CASES.train(make, rate, run.size(steps, 30), seed * runs + index)
    report = watcher.report()
    row = {"slots": model.slots, "settings": str(make.args[1:]), "rate": rate, "loss": loss, "live": live_share(model)}
    return row | {"status": report.status, "found": ", ".join(report.codes), "would_stop": bool(watcher.first_stop)}


is_trained = run.arm != "gpt2"
if is_trained:
    trials = pd.DataFrame(trial(run.arm, index) for index in trange(run.size(runs, 6), leave=False))

# %% [markdown]
# ## The truth
#
# A run's *gain* is how far its held-out loss lies below that of a model without any memory, as a share of the best such
# gain among runs with as many slots. Such a model guesses the mean patch, or each character by its frequency.
#
# - A run is **healthy** if its gain is at least 0.8, and its share of live slots is at least 0.8 of the best run's.
# - It is **faulty** if its gain is under 0.5; or if its live share is under half of the best run's, and its loss
#   is above the healthy runs' median.
# - The runs **between** are shown, and not scored, since either verdict can be defended for them.


# %%
def truth(runs, blind_loss):
    gain = (blind_loss - runs.loss) / (blind_loss - runs.loss.min())
    live = runs.live / runs.live.max()
    is_healthy = (gain >= 0.8) & (live >= 0.8)
    is_faulty = ~(gain >= 0.5) | ((live < 0.5) & (runs.loss > runs.loss[is_healthy].median()))
    return runs.assign(truth=pd.Series("between", runs.index).mask(is_healthy, "healthy").mask(is_faulty, "faulty"))


if is_trained:
    frequencies = CASES.characters().flatten().bincount() / CASES.characters().numel()
    blind = torch.special.entr(frequencies).sum() if run.arm == "router" else CASES.patches().var(0).mean()
    trials = pd.concat(truth(own, float(blind)) for _, own in trials.groupby("slots")).sort_index()
    run.save_table("trials", trials)
    show(pd.crosstab(trials.truth, trials.status).rename_axis(index=None, columns=None))
    with plots.figure() as (axes,):
        for status, colour in {"healthy": "C0", "inconclusive": "0.6", "faulty": "C3"}.items():
            own = trials[trials.status == status]
            axes.scatter(own.live, own.loss.clip(upper=1.2 * float(blind)), 14, colour, label=f"called {status}")
        plots.reference(axes, "no memory", float(blind))
        axes.set(xlabel="share of slots alive", ylabel="held-out loss", xlim=(0, None))
        axes.legend()

# %% [markdown]
# ## A model that works
#
# Arm `gpt2` reads Python's help with pretrained GPT-2, whose 144 heads we take to be healthy. Many of them rest on the
# first token for most of a text, which looks like one slot taking everything.

# %%
if not is_trained:
    logging.disable_progress_bar()
    name = "openai-community/gpt2"
    gpt2 = AutoModelForCausalLM.from_pretrained(name, attn_implementation="eager")
    text = bytes(CASES.characters()[seed % 100 :][:400].flatten().tolist()).decode()
    ids = AutoTokenizer.from_pretrained(name)(text, truncation=True, max_length=1024, return_tensors="pt").input_ids
    with torch.no_grad():
        weights = torch.cat(gpt2(ids.view(8, 128), output_attentions=True).attentions, 1)
    heads = kvmem.diagnose(weights=weights, heads=1).heads
    statuses = pd.Series([head.status for head in heads])
    say(f"{sum(any('idles' in note for note in head.notes) for head in heads)} heads idle on the first token.")
else:
    say("Not in this arm.")

# %% [markdown]
# ## Result

# %%
if is_trained:
    faulty, healthy = (trials[trials.truth == label] for label in ("faulty", "healthy"))
    metrics = {
        "faulty_runs": len(faulty),
        "faulty_flagged": (faulty.status == "faulty").mean(),
        "faulty_called_healthy": (faulty.status == "healthy").mean(),
        "healthy_runs": len(healthy),
        "healthy_flagged": (healthy.status == "faulty").mean(),
        "healthy_stopped": healthy.would_stop.mean(),
        "inconclusive": (trials.status == "inconclusive").mean(),
    }
    verdict = (
        f"Flagged: {metrics['faulty_flagged']:.0%} of {len(faulty)} faulty runs, and {metrics['healthy_flagged']:.0%} "
        f"of {len(healthy)} healthy ones. {metrics['inconclusive']:.0%} of all {len(trials)} are inconclusive, and "
        f"stop_on_collapse would have ended {metrics['healthy_stopped']:.0%} of the healthy ones."
    )
else:
    metrics = {"heads_faulty": (statuses == "faulty").mean(), "inconclusive": (statuses == "inconclusive").mean()}
    verdict = f"{(statuses == 'faulty').sum()} of GPT-2's {len(statuses)} heads are called faulty."
run.finish(metrics, verdict)
