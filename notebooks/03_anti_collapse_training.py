# %% [markdown]
# # Can training give each fact its own slot?
#
# A memory of 128 slots sits in one layer of a frozen language model and learns 24 invented facts in two wordings each.
# In the specification's experiment 005 (`baseline`) its addresses collapse. Experiment 006 (`recipe`) answers with a
# nonzero readout, a falling temperature and a utilisation loss. Arm `addressed` instead trains the addresses
# first, on noisy states, to send each fact to its own slot and ordinary text to a silent one; the answers then train
# only what the slots hold. The architecture is the same in every arm.
#
# **Prediction.** The baseline will use a few slots and the recipe more, yet neither will put facts in slots, and both
# will ruin ordinary text, because a softmax always reads something.

# %% tags=["study"]
STUDY = "anti-collapse"
ARMS = {
    "baseline": {},
    "recipe": {"readout_init_std": 0.02, "start_temperature": 4.0, "utilisation": 2.0},
    "no_readout_init": {"start_temperature": 4.0, "utilisation": 2.0},
    "no_temperature": {"readout_init_std": 0.02, "utilisation": 2.0},
    "no_utilisation": {"readout_init_std": 0.02, "start_temperature": 4.0},
    "addressed": {"readout_init_std": 0.02, "addressing": 1.0},
}
SEEDS = [42, 43, 44]
HEADLINE = ["recall", "paraphrase", "slots_used", "address_stability", "top_weight", "perplexity_ratio"]
FILES = ["text"]
CHOICES = {"dtype": ["auto", "float32", "bfloat16"]}
LEAST = {"epochs": 1, "threads": 0}

# %% tags=["parameters"]
arm = "addressed"
seed = 42
model = "HuggingFaceTB/SmolLM2-135M"  # a name on the Hugging Face hub, or a folder
layer = -1  # -1 for layer 18 of 28, or that share of another depth
dtype = "auto"
epochs = 30
rate = 0.01
text = ""  # a text file for perplexity; empty for a small shipped sample
stop_on_collapse = False
threads = 1

# %%
import time
from pathlib import Path

import pandas as pd
import torch
from torch.utils.checkpoint import checkpoint

import kvmem
from kvmem import plots
from kvmem.data import shipped
from kvmem.diagnosis.metrics import contingency
from kvmem.lm.access import access_records, address_stability, prefill_reads
from kvmem.lm.hardware import load_model
from kvmem.lm.scoring import ask, generate, perplexity
from kvmem.lm.splicing import choose_layer
from kvmem.lm.training import MemoryTrainer, Recipe, background, encode, teacher_forced_recall
from kvmem.memory.regularisers import utilisation_loss
from kvmem.studies.run import say, show

run = kvmem.Run(globals())

# %% [markdown]
# ## Build
#
# The facts are model-written. Nothing below the memory ever changes, so each example passes through those layers once.

# %%
facts = pd.read_csv(shipped("invented-facts.csv"), dtype=str).head(run.size(24, 16))
asked = facts[["prompt", "second_wording", "paraphrase", "unrelated"]].map("Q: {}\nA:".format)
items = [(asked[wording][i], facts.answer[i], i) for i in facts.index for wording in ("prompt", "second_wording")]
sample = (Path(text) if text else shipped("held-out.txt")).read_text("utf-8")

llm, tokenizer = load_model(model, dtype)
site, recipe = choose_layer(llm, None if layer == -1 else layer), Recipe(rate=rate, **run.settings)
examples = encode(llm, tokenizer, site, items)
ordinary = background(llm, tokenizer, site) if recipe.addressing else []
bare_perplexity = perplexity(llm, tokenizer, sample, run.size(1024, 128))

torch.manual_seed(seed)
memory = kvmem.ExplicitKVMemory(examples[0].below.shape[1], readout_init_std=recipe.readout_init_std)
kvmem.splice(llm, memory, site)
say(f"{sum(p.numel() for p in memory.parameters()):,} parameters in layer {site}, trained on {len(examples)} prompts.")

# %% [markdown]
# ## The checkpointing trap
#
# The utilisation loss needs addresses with a gradient. Reentrant checkpointing runs the forward pass without a graph,
# so addresses captured there make the loss a constant, and the run goes on without it. `usage_probs()` computes them
# again outside the checkpoint. Its loss reaches the keys, the query and the norm, and rightly nothing else.

# %%
captured = []
embedded = llm.get_input_embeddings()(torch.tensor([examples[0].ids], device=llm.device)).requires_grad_()
with memory.on_weights.register_forward_hook(lambda _, __, weights: captured.append(weights)):
    checkpoint(lambda x: llm(inputs_embeds=x, use_cache=False).logits, embedded, use_reentrant=True)
utilisation_loss(memory.usage_probs()).backward()
assert not captured[0].requires_grad and memory.keys.grad.any() and memory.values.grad is None
say(f"Captured inside the checkpoint, requires_grad is {captured[0].requires_grad}. Through usage_probs():")
norms = {name: 0.0 if p.grad is None else p.grad.norm().item() for name, p in memory.named_parameters()}
show(pd.DataFrame([norms], index=["gradient norm"]))

# %% [markdown]
# ## Train, and probe on the way
#
# A probe reads the last prompt token of each training prompt at τ = 1. The watcher is the early-collapse gate: it notes
# when one slot has taken over for four probes running, and with `stop_on_collapse` it ends the run there. Fewer would
# stop runs that pass through one slot and leave it again. `addressed` trains its addresses within epoch 1.

# %%
last_epoch = run.size(epochs, 2)
trainer, records, history, seconds = MemoryTrainer(llm, site, examples, recipe, seed, ordinary), [], [], 0.0
with kvmem.watch(memory, every=0, stop_on_collapse=stop_on_collapse, patience=4) as watcher:
    for epoch in range(1, last_epoch + 1):
        started = time.perf_counter()
        loss = trainer.epoch()
        seconds += time.perf_counter() - started
        if epoch in (1, 2, 3, 4, 6, 8, 12, 16, 20, 25, 30, last_epoch):
            reads = prefill_reads(memory, examples)
            records += [record | {"epoch": epoch} for record in access_records(reads)]
            history.append({"epoch": epoch, "loss": loss, "recall": teacher_forced_recall(llm, site, examples)})
            watcher.check(epoch, **reads)

access = pd.DataFrame(records)
history = pd.DataFrame(history).join(pd.DataFrame(watcher.history)[["slots_used", "score_margin"]])
run.save_table("history", history)
run.save_table("access", access)
plots.curves(history.assign(arm=arm), "epoch", ["slots_used", "score_margin", "recall"], plots.colours(list(ARMS)))

with plots.figure(2, size=(5.4, 2.8)) as panels:
    for axes, shown in zip(panels, [1, trainer.epochs], strict=True):
        probe = access[access.epoch == shown]
        counts = contingency(torch.tensor(probe.fact_id.values), torch.tensor(probe.slot.values), 128)
        plots.heat_map(axes, counts, "fact", "slot", f"top slot of each wording, epoch {shown}")

# %% [markdown]
# ## Ask
#
# The curve's recall only checks that each answer token is the likeliest. The scores below come from free generation, on
# the training wordings and on a third that was never trained on. `unrelated` is the share of other questions whose
# first 8 tokens are still the bare model's.

# %%
prompts, answers, _ = zip(*items, strict=True)
_, recalled = ask(llm, tokenizer, prompts, answers)
said, reworded = ask(llm, tokenizer, list(asked.paraphrase), list(facts.answer))
ratio = perplexity(llm, tokenizer, sample, run.size(1024, 128)) / bare_perplexity
others = list(asked.unrelated[: run.size(24, 2)])
spliced = generate(llm, tokenizer, others)
kvmem.remove_memory(llm)
unchanged = pd.Series(spliced) == generate(llm, tokenizer, others)
show(facts[["paraphrase", "answer"]].assign(said=[line.strip() for line in said], right=reworded).head(8), index=False)

# %% [markdown]
# ## Diagnosis

# %%
report = watcher.report()
run.save_table("findings", pd.DataFrame({"code": report.codes or [report.status]}))
report

# %% [markdown]
# ## Result

# %%
final = access_records(reads)
metrics = {
    "recall": pd.Series(recalled).mean(),
    "paraphrase": pd.Series(reworded).mean(),
    "unrelated": unchanged.mean(),
    "slots_used": report.metrics["slots_used"],
    "address_stability": address_stability(final),
    "fact_slot_information": report.metrics["label_information"],
    "fact_slot_information_shuffled": report.metrics["label_information_shuffled"],
    "top_weight": pd.DataFrame(final).top_weight.mean(),
    "score_margin": report.metrics["score_margin"],
    "perplexity_ratio": ratio,
    "bare_perplexity": bare_perplexity,
    "collapse_epoch": watcher.collapsed_at or float("nan"),
    "epochs_trained": trainer.epochs,
    "seconds_per_epoch": seconds / trainer.epochs,
}
collapse = f" Collapse set in at epoch {watcher.collapsed_at}." if watcher.collapsed_at else ""
run.finish(
    metrics,
    f"Arm {arm} recalls {metrics['recall']:.0%} of its prompts and {metrics['paraphrase']:.0%} of unseen wordings, "
    f"from {metrics['slots_used']} of 128 slots for {len(facts)} facts. Perplexity ratio: {ratio:.3f}.{collapse}",
)
