"""A slot memory that is written with facts, answers them through the model, and is otherwise silent."""

import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import compress
from operator import not_
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from kvmem.facts import saving
from kvmem.facts.fact import MAX_FACTS, Fact, checked_facts
from kvmem.facts.firing import Firing
from kvmem.facts.slots import CLEAR_LEAD, Explanation, Slot, Slots
from kvmem.facts.values import fit_values, step_signs
from kvmem.lm.hardware import fast_products
from kvmem.lm.packing import in_packs
from kvmem.lm.relations import RelationSpace
from kvmem.lm.scoring import ask, end_tokens
from kvmem.lm.splicing import choose_layer
from kvmem.lm.wording import Wording, questions, tidy

MAX_PROMPT_TOKENS = 256
MAX_ANSWER_TOKENS = 64
LOOKED_AT = MAX_PROMPT_TOKENS + 64  # a prompt's last tokens: the longest question and a chat template's ending
DEPTH = 0.85  # higher layers make teaching cheaper, since only those above take part


@dataclass(repr=False)
class Taught:
    """What `teach` did. A fact in `failed` is not stored, and any earlier answer to its prompt remains."""

    learnt: list[Fact]
    failed: list[Fact]

    def __repr__(self) -> str:
        lines = [f"Learnt {len(self.learnt)} of {len(self.learnt) + len(self.failed)} facts."]
        return "\n".join(lines + [f"Not learnt: {fact.prompt!r} → {fact.answer!r}" for fact in self.failed])


class FactMemory:
    """A slot's key is a subject and a relation; its value is a vector. Make one with `attach` or `load`."""

    def __init__(self, model: Any, tokenizer: Any, layer: int | None = None) -> None:
        self.model, self.tokenizer, self.layer = model, tokenizer, choose_layer(model, layer, DEPTH)
        self.signs = step_signs(model.config.get_text_config().hidden_size)
        self.slots = Slots([])
        self.space = RelationSpace(model, tokenizer)
        self.enabled = True
        Firing(self)

    def __len__(self) -> int:
        return len(self.slots.slots)

    def __repr__(self) -> str:
        return f"FactMemory({len(self)} facts, layer {self.layer})"

    @contextmanager
    def disabled(self) -> Iterator[None]:
        """A context in which the model is bare."""
        enabled, self.enabled = self.enabled, False
        try:
            yield
        finally:
            self.enabled = enabled

    @contextmanager
    def scrambled(self, seed: int = 0) -> Iterator[None]:
        """A context in which every key has another slot's value, for `lesion`."""
        before = self.slots
        order = random.Random(seed).sample(before.slots, len(self))
        self.slots = Slots(
            [replace(order[at - 1], wording=slot.wording) for at, slot in enumerate(order)], before.forgotten
        )
        try:
            yield
        finally:
            self.slots = before

    def teach(self, facts: Iterable[Fact | tuple[str, str]]) -> Taught:
        """Write (prompt, answer) pairs, and keep those that the model then says in free generation."""
        if getattr(getattr(self.model, "kvmem_splice", None), "memory", None) is not self:
            raise ValueError("this memory was removed from its model; attach or load one again")
        facts = checked_facts(facts)
        prompts = [self.tokenizer(fact.prompt).input_ids for fact in facts]
        answers = [self._answer_tokens(fact, len(prompt)) for fact, prompt in zip(facts, prompts, strict=True)]
        wordings = [self._wording(fact.prompt) for fact in facts]
        if len(self.slots.by_text.keys() | {wording.text for wording in wordings}) > MAX_FACTS:
            raise ValueError(f"a memory holds at most {MAX_FACTS:,} facts")
        before, enabled, training = self.slots, self.enabled, [part for part in self.model.modules() if part.training]
        after, values = before, []
        try:
            self.model.eval()
            self.enabled = False
            with torch.inference_mode(False), torch.enable_grad(), fast_products(self.model):
                packs = list(in_packs([len(ids) + len(answer) for ids, answer in zip(prompts, answers, strict=True)]))
                for part in tqdm(packs, "teaching", unit="batch", delay=5, leave=False, disable=None):
                    values += fit_values(self.model, self.layer, self.signs.clone(), prompts[part], answers[part])
            slots = list(map(Slot, wordings, [fact.answer for fact in facts], answers, values))
            self.enabled, self.slots = True, before.adding(slots)
            _, right = ask(self.model, self.tokenizer, [f.prompt for f in facts], [f.answer for f in facts])
            after = before.adding(list(compress(slots, right)))
        finally:
            self.slots, self.enabled = after, enabled
            for module in training:
                module.training = True
        return Taught(list(compress(facts, right)), list(compress(facts, map(not_, right))))

    def _wording(self, prompt: str) -> Wording:
        """As it will be read back from tokens."""
        return Wording(tidy(self.tokenizer.decode(self.tokenizer(prompt).input_ids, skip_special_tokens=True)))

    def _answer_tokens(self, fact: Fact, prompt_length: int) -> tuple[int, ...]:
        tokenizer = self.tokenizer
        answer = tokenizer(" " + fact.answer, add_special_tokens=False).input_ids
        ends = tokenizer.eos_token_id in end_tokens(self.model)
        end = tokenizer.eos_token_id if ends else tokenizer("\n", add_special_tokens=False).input_ids[-1]
        positions = getattr(self.model.config, "max_position_embeddings", MAX_PROMPT_TOKENS + MAX_ANSWER_TOKENS + 2)
        for name, length, limit in [
            ("answer", len(answer), MAX_ANSWER_TOKENS),
            ("prompt", prompt_length, min(MAX_PROMPT_TOKENS, positions - len(answer) - 2)),
        ]:
            if length > limit:
                raise ValueError(f"the {name} of {fact.prompt[:60]!r} has {length} tokens; the limit is {limit}")
        return (*answer, end)

    def forget(self, prompt: str) -> None:
        """Remove the fact taught with this prompt. The prompt gets the bare model's answer until it is taught again."""
        wording = self._wording(prompt)
        if wording.text not in self.slots.by_text:
            nearest = self.explain(prompt).prompt
            raise KeyError(f"{prompt!r} was not taught" + f"; the nearest prompt is {nearest!r}" * bool(nearest))
        self.slots = self.slots.forgetting(wording)

    def look_up(self, ids: list[int]) -> tuple[Explanation, int]:
        """The slot for a prompt's tokens, and how many tokens of its answer the prompt already ends with."""

        def match(ids: list[int]) -> Explanation:
            return slots.match(questions(self.tokenizer, ids[-LOOKED_AT:], slots.sentences), self.space)

        slots = self.slots
        for given in range(min(MAX_ANSWER_TOKENS, len(ids) - 1), 0, -1):
            if ids[-given] not in slots.first_tokens:
                continue
            found = match(ids[:-given])
            if found.slot is not None and slots.slots[found.slot].tokens[:-1][:given] == tuple(ids[-given:]):
                return found, given
        return match(ids), 0

    def explain(self, prompt: str) -> Explanation:
        """Which slot answers this prompt, how surely, and the runner-up; or why none does."""
        found = self.look_up(self.tokenizer(prompt).input_ids)[0]
        if found.prompt is None or found.runner_up is not None:
            return found
        ranking = self.slots.rank(Wording(found.prompt), self.space)  # an exact match has not looked at its rivals
        rivals = [(self.slots.slots[index].wording.text, score) for score, index in ranking if index != found.slot]
        if not rivals or not found.answer:
            return found
        return replace(found, runner_up=rivals[0][0], runner_up_score=rivals[0][1])

    def reads(self, prompts: Iterable[str]) -> dict[str, torch.Tensor]:
        """These prompts' scores and the slots' values, as `diagnose` takes them. Other subjects' slots score lowest."""
        rankings = [ranking for prompt in prompts if (ranking := self.slots.rank(self._wording(prompt), self.space))]
        cosines = torch.full((len(rankings), len(self)), -1.0)
        for row, ranking in zip(cosines, rankings, strict=True):
            row[[slot for _, slot in ranking]] = torch.tensor([score for score, _ in ranking])
        # The memory takes the best slot outright; scaled by the lead that it needs, a softmax behaves alike.
        return {"scores": cosines / CLEAR_LEAD, "values": torch.stack([slot.value[0] for slot in self.slots.slots])}

    def save(self, folder: str | PathLike) -> None:
        """Write safetensors and JSON. A memory already in the folder stays whole until the new one is."""
        saving.save(Path(folder), self.model, self.layer, self.signs, self.slots)


def attach(model: Any, tokenizer: Any, layer: int | None = None) -> FactMemory:
    """Give a Hugging Face causal language model an empty `FactMemory`. Its weights are never changed."""
    return FactMemory(model, tokenizer, layer)


def load(folder: str | PathLike, model: Any, tokenizer: Any) -> FactMemory:
    """Attach a saved memory to the model that it was taught on."""
    layer, signs, slots = saving.read(Path(folder), model, tokenizer)
    memory = FactMemory(model, tokenizer, layer)
    memory.signs, memory.slots = signs, slots
    return memory
