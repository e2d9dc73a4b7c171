"""Train an `ExplicitKVMemory` in a frozen model. Everything below the memory is computed once."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from kvmem.data import shipped
from kvmem.lm.hardware import fast_products
from kvmem.lm.models import changed, hidden_states
from kvmem.lm.packing import Pack, in_packs, logits_above, pack_limit, padded_logits, record_layer
from kvmem.memory.addressing import dot_scores
from kvmem.memory.explicit import ExplicitKVMemory
from kvmem.memory.regularisers import annealed_temperature, utilisation_loss

SILENT = 0  # the slot that takes everything but the facts, whose slots follow it
SILENT_MARGIN = 8.0  # by which it must win in training, since ordinary text is far more varied than any sample
NOISE = 2.0  # ÷ the spread of ordinary states; stands in for wordings that training never sees
ADDRESS_STEPS, ADDRESS_RATE, DRAWS = 30, 3e-3, 128  # steps a fact, each on that many states of either kind
LEAST_ADDRESS_STEPS = 720


@dataclass(frozen=True)
class Recipe:
    """The defaults are experiment 005."""

    readout_init_std: float = 0.0
    start_temperature: float = 1.0
    anneal_epochs: int = 12
    utilisation: float = 0.0  # weight of KL(mean address ‖ uniform)
    addressing: float = 0.0  # first train the addresses alone, for this multiple of the usual number of steps
    rate: float = 1e-2
    batch: int = 8


@dataclass
class Example:
    """A token sequence, with the states that the frozen layers give it."""

    ids: list[int]
    first: int  # the position that predicts the answer's first token
    fact_id: int  # −1 for text that the memory should ignore
    below: Tensor  # [tokens − 1, width]: the memory layer's input
    output: Any  # the same layer's own output

    @property
    def slots(self) -> Tensor:
        """The slot that each position should read."""
        answering = torch.arange(len(self.below), device=self.below.device) >= self.first
        return torch.where(answering, self.fact_id + 1, SILENT)


def encode(model: Any, tokenizer: Any, layer: int, items: Sequence[tuple[str, str, int]]) -> list[Example]:
    """Examples from (prompt, answer, fact id). An answer ends with a line break."""
    prompts = [tokenizer(prompt).input_ids for prompt, _, _ in items]
    answers = [
        tokenizer(f" {answer}\n" if answer else "\n", add_special_tokens=False).input_ids for _, answer, _ in items
    ]
    sequences = [prompt + answer for prompt, answer in zip(prompts, answers, strict=True)]
    examples: list[Example] = []
    for part in in_packs([len(ids) for ids in sequences], pack_limit(model, layer)):
        pack = Pack.of([ids[:-1] for ids in sequences[part]], model.device)
        alone = part.stop - part.start == 1
        inputs = {"input_ids": pack.ids[None]} if alone else pack.inputs(model.dtype)
        with fast_products(model):
            below, output = record_layer(model, layer, inputs)
        for owner, index in enumerate(range(part.start, part.stop)):
            mine = pack.owner == owner
            own_output = changed(output, lambda hidden, mine=mine: hidden[0, mine])  # type: ignore[misc]
            examples.append(
                Example(sequences[index], len(prompts[index]) - 1, items[index][2], below[0, mine], own_output)
            )
    return examples


def background(model: Any, tokenizer: Any, layer: int) -> list[Example]:
    """Shipped ordinary text, on which the memory should stay silent."""
    lines = shipped("background.txt").read_text("utf-8").splitlines()
    return encode(model, tokenizer, layer, [(line, "", -1) for line in lines])


def _answer_logits(model: Any, layer: int, batch: Sequence[Example]) -> tuple[Tensor, Tensor, Tensor]:
    """Logits, targets and owners of the answers' tokens, running only the spliced memory and the layers above it."""
    pack = Pack.of([example.ids[:-1] for example in batch], model.device)
    scored = (pack.steps_from([example.first for example in batch]) >= 0).nonzero()[:, 0]
    with fast_products(model):
        if len(pack.ids) > pack_limit(model, layer):
            logits = padded_logits(model, pack, scored)
        else:
            below = torch.cat([example.below for example in batch])[None]
            outputs = torch.cat([hidden_states(example.output) for example in batch])[None]
            output = changed(batch[0].output, lambda _: outputs)
            logits = logits_above(model, layer, below, output, **pack.inputs(model.dtype), logits_to_keep=scored)
    return logits, Pack.of([example.ids[1:] for example in batch], model.device).ids[scored], pack.owner[scored]


def answer_loss(model: Any, layer: int, batch: Sequence[Example]) -> Tensor:
    """Mean cross-entropy of the answers' tokens."""
    return F.cross_entropy(*_answer_logits(model, layer, batch)[:2])


@torch.no_grad()
def teacher_forced_recall(model: Any, layer: int, examples: Sequence[Example]) -> float:
    """The share of examples in which every answer token is the likeliest: cheap enough to follow training."""
    wrong = 0
    for part in in_packs([len(example.ids) for example in examples]):
        logits, targets, owners = _answer_logits(model, layer, examples[part])
        wrong += len(owners[logits.argmax(-1) != targets].unique())
    return 1 - wrong / len(examples)


def _descend(optimiser: torch.optim.Optimizer, loss: Tensor) -> None:
    parameters = optimiser.param_groups[0]["params"]
    optimiser.zero_grad()
    loss.backward(inputs=parameters)
    nn.utils.clip_grad_norm_(parameters, 1.0)
    optimiser.step()


class MemoryTrainer:
    """Trains the memory spliced into `model`. With `recipe.addressing`, `extra` examples train the addresses only."""

    def __init__(
        self, model: Any, layer: int, examples: list[Example], recipe: Recipe, seed: int, extra: Sequence[Example] = ()
    ) -> None:
        self.model, self.layer, self.examples, self.recipe, self.extra = model, layer, examples, recipe, extra
        memory: ExplicitKVMemory = model.kvmem_splice.memory
        self.memory = memory
        self.facts = max(example.fact_id for example in examples) + 1
        if recipe.addressing and self.facts >= len(memory.keys):
            raise ValueError(f"{self.facts} facts and a silent slot do not fit {len(memory.keys)} slots")
        # The answer loss is what collapses addresses, so it is kept from those that were trained on purpose.
        content = [memory.values, memory.readout.weight, memory.gate]
        trained = content if recipe.addressing else memory.parameters()
        self.optimiser = torch.optim.AdamW(trained, lr=recipe.rate, fused=True)
        self.rng, self.epochs = random.Random(seed), 0

    def epoch(self) -> float:
        """One pass over the examples. Returns the mean answer loss, and leaves the memory at τ = 1."""
        self.epochs += 1
        recipe, memory, losses = self.recipe, self.memory, []
        if recipe.addressing and self.epochs == 1:
            self._train_addresses()
        memory.temperature = annealed_temperature(self.epochs, recipe.start_temperature, recipe.anneal_epochs)
        order = self.rng.sample(self.examples, len(self.examples))
        for start in range(0, len(order), recipe.batch):
            batch = order[start : start + recipe.batch]
            losses.append(loss := answer_loss(self.model, self.layer, batch))
            if recipe.utilisation:
                states = torch.cat([example.below for example in batch])[None]  # without any padding
                loss = loss + recipe.utilisation * utilisation_loss(memory.usage_probs(states))
            _descend(self.optimiser, loss)
            if recipe.addressing:
                memory.values.data[SILENT] = 0
        memory.temperature = 1.0
        return float(torch.stack(losses).detach().mean())

    def _train_addresses(self) -> None:
        """Cross-entropy of the wanted slot, on noisy states: half from answers, and half from everything else."""
        memory, examples = self.memory, [*self.examples, *self.extra]
        states = F.rms_norm(torch.cat([example.below for example in examples]).float(), [memory.hidden_size])
        slots = torch.cat([example.slots for example in examples])
        pools = [part.nonzero()[:, 0].tolist() for part in (slots != SILENT, slots == SILENT)]
        noise = NOISE * states[slots == SILENT].std(0)
        handicap = SILENT_MARGIN * (torch.arange(len(memory.keys), device=states.device) == SILENT)
        parameters = [memory.keys, *memory.query.parameters(), *memory.norm.parameters()]
        optimiser = torch.optim.AdamW(parameters, lr=ADDRESS_RATE, fused=True)
        for _ in range(round(self.recipe.addressing * max(ADDRESS_STEPS * self.facts, LEAST_ADDRESS_STEPS))):
            picks = torch.tensor([pick for pool in pools for pick in self.rng.choices(pool, k=DRAWS)])
            scores = dot_scores(*memory.address(torch.normal(states[picks], noise)))
            loss = F.cross_entropy(scores - handicap, slots[picks])
            _descend(optimiser, loss + self.recipe.utilisation * utilisation_loss(scores.softmax(-1)))
