"""A slot memory that is written with facts, answers them through the model, and is otherwise silent."""

import math
import random
import uuid
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import torch

from kvmem.facts import saving
from kvmem.facts.encoders import CHECKER, ENCODER, stable_name
from kvmem.facts.fact import MAX_FACTS, Fact, refuse
from kvmem.facts.firing import Firing
from kvmem.facts.matching import CAUTION, Explanation, Matcher
from kvmem.facts.prompts import read_prompt
from kvmem.facts.reading import with_note
from kvmem.facts.recalling import Recall, Recalled
from kvmem.facts.records import facts_from, given_rows
from kvmem.facts.slots import Slot, Slots
from kvmem.facts.teaching import (
    MAX_ANSWER_TOKENS,
    MAX_PROMPT_TOKENS,
    SHORT_CONTEXT,
    Taught,
    make_slots,
    unteachable,
    why_not_learnt,
)
from kvmem.facts.text import folded
from kvmem.facts.values import step_signs
from kvmem.lm.models import check_trainable, decoder_layers, evaluating, same_weights, unwrapped, weight_sample
from kvmem.lm.scoring import ask
from kvmem.lm.splicing import check_free, choose_layer

LOOKED_AT = 2048  # a prompt's last tokens
DEPTH = 1.0  # the last layer: a value's guess is best there, and correcting it costs only the head
Chat = list[dict[str, str]]


class Answer(NamedTuple):
    """In a row of tokens, a slot's answer begins at `start`, and the slot fires for `steps` tokens."""

    explanation: Explanation
    slot: Slot
    start: int
    steps: int


class FactMemory:
    """A slot's key is an encoder's vector of a prompt, and its value a vector in the model. See `attach` and `load`."""

    _readers = 0  # open `reading` blocks

    def __init__(self, model: Any, tokenizer: Any, layer: int | None = None, matcher: Matcher | None = None) -> None:
        self.model, self.tokenizer, self.layer = model, tokenizer, choose_layer(model, layer, DEPTH)
        self.signs = step_signs(model.config.get_text_config().hidden_size)
        self.matcher, self.slots, self.enabled = matcher or Matcher(), Slots(), True
        self.identity = uuid.uuid4().hex
        self.encoder_sample = torch.zeros(0)  # of the encoder that made the keys
        self.last_saved: dict[Path, Slots] = {}  # what this copy held when it last read or wrote each folder
        Firing(self, self._save_with_model)

    def __len__(self) -> int:
        return len(self.slots.slots)

    def __iter__(self) -> Iterator[Fact]:
        return (slot.fact for slot in self.slots.slots)

    def __contains__(self, item: str | Fact) -> bool:
        if isinstance(item, Fact):
            return any(self.slots.slots[index].answer == item.answer for index in self.slots.taught_as(item.prompt))
        return bool(self.slots.taught_as(item))

    def __repr__(self) -> str:
        return f"FactMemory({len(self)} facts, layer {self.layer})"

    @property
    def caution(self) -> float:
        """How sure the checker must be of a rewording. At 1, only the taught prompts are answered."""
        return self.matcher.caution

    @caution.setter
    def caution(self, caution: float) -> None:
        matcher = replace(self.matcher, caution=caution)
        self.slots, self.matcher = self._with_keys(self.slots, matcher), matcher

    def _with_keys(self, slots: Slots, matcher: Matcher) -> Slots:
        if not matcher.prepare():
            return slots
        is_same_encoder = same_weights(self.encoder_sample, matcher.encoder.sample)
        if bare := [slot for slot in slots.slots if slot.key is None or not is_same_encoder]:
            keys = zip(bare, matcher.encoder.keys([slot.prompt for slot in bare]), strict=True)
            slots = slots.changing({slot: replace(slot, key=key.clone()) for slot, key in keys})
        self.encoder_sample = matcher.encoder.sample
        return slots

    def _searchable(self) -> Slots:
        """The slots, with this encoder's keys. `load` leaves the encoder unread, and it may have changed since."""
        has_keys = self.caution < 1 and self.slots.keys is not None
        if has_keys and not same_weights(self.encoder_sample, self.matcher.encoder.sample):
            self.slots = self._with_keys(self.slots, self.matcher)
        return self.slots

    @contextmanager
    def disabled(self) -> Iterator[None]:
        """A context in which the model is bare."""
        enabled, self.enabled = self.enabled, False
        try:
            yield
        finally:
            self.enabled = enabled

    @property
    def is_reading(self) -> bool:
        return self.enabled and self._readers > 0

    @contextmanager
    def reading(self) -> Iterator[None]:
        """A context in which `generate` answers related prompts from the facts that `recall` finds, in any thread."""
        self._check_recalls()
        self._readers += 1
        try:
            yield
        finally:
            self._readers -= 1

    def _check_recalls(self) -> None:
        if self.caution == 1 or (len(self) and self.slots.keys is None):
            raise ValueError("finding related facts needs the encoder and the checker; set caution below 1")

    def _recalled(self, ids: list[int]) -> Recalled:
        if self.caution == 1 or self.slots.keys is None:
            return Recalled()
        return Recall(self.matcher, self._searchable())(read_prompt(self.tokenizer, ids[-LOOKED_AT:]))

    def _reading_takes_over(self, ids: list[int]) -> bool:
        if self.caution == 1 or self.slots.keys is None:
            return False
        return Recall(self.matcher, self._searchable()).takes_over(read_prompt(self.tokenizer, ids[-LOOKED_AT:]))

    def recall(self, prompt: str | Chat) -> list[Fact]:
        """The facts that bear on a text or a chat, best first. For a taught or reworded question, that is its fact."""
        self._check_recalls()
        ids = self._tokens(prompt)
        answers = [] if self._reading_takes_over(ids) else self.answers_in(ids)
        return [slot.fact for slot in [answer.slot for answer in answers] or self._recalled(ids).slots]

    def as_read(self, ids: list[int], reserved: int = 0) -> tuple[list[int], range, Recalled]:
        """A prompt as the model reads it, where the note is in it, and its facts. `reserved` tokens must still fit."""
        window = getattr(unwrapped(self.model).config.get_text_config(), "max_position_embeddings", None) or math.inf
        return with_note(ids, self._recalled(ids), self.tokenizer, window - len(ids) - reserved)

    @contextmanager
    def scrambled(self, seed: int = 0) -> Iterator[None]:
        """A context in which every key has another slot's value, for `lesion`."""
        before = self._searchable()
        order = random.Random(seed).sample(before.slots, len(self))
        pairs = zip(order, order[-1:] + order[:-1], strict=True)
        self.slots = before.changing(
            {slot: replace(slot, tokens=other.tokens, value=other.value) for slot, other in pairs}
        )
        try:
            yield
        finally:
            self.slots = before

    def teach(self, facts: Any, skip_bad: bool = False) -> Taught:
        """Write facts, and keep those that the model then says in free generation.

        Takes (prompt, answer) pairs, a dict of them, dicts with those two keys, or a DataFrame. Empty, conflicting
        and overlong ones are all named in an error, or with `skip_bad` left out.
        """
        model = unwrapped(self.model)
        if getattr(getattr(model, "kvmem_splice", None), "memory", None) is not self:
            raise ValueError("this memory was removed from its model; attach or load one again")
        lesson, taught = self._lesson(facts, skip_bad)
        before, enabled = self.slots, self.enabled
        after, slots = before, dict[str, Slot]()
        is_last = self.layer == len(decoder_layers(model)) - 1
        try:
            with evaluating(model):
                self.enabled = False
                check_trainable(model, self.layer)
                for context in [SHORT_CONTEXT, MAX_PROMPT_TOKENS] if is_last else [MAX_PROMPT_TOKENS]:
                    if left := [fact for fact in lesson if fact.prompt not in slots]:
                        learnt, taught.reasons = self._attempt(left, context)
                        slots |= learnt
            taught.learnt = [fact for fact in lesson if fact.prompt in slots]
            taught.failed = [fact for fact in lesson if fact.prompt not in slots]
            after = self._updated(before, [slots[fact.prompt] for fact in taught.learnt], taught)
        finally:
            self.slots, self.enabled = after, enabled
        return taught

    def _attempt(self, facts: list[Fact], context: int) -> tuple[dict[str, Slot], dict[str, str]]:
        """By prompt: the slots that pass the check by generation, and why the others fail. It overwrites `slots`."""
        model, learnt, reasons = unwrapped(self.model), {}, {}
        self.enabled = False
        made = make_slots(model, self.tokenizer, self.layer, self.signs, facts, context)
        self.enabled, self.slots = True, Slots([slot for slot, _ in made])
        said, right = ask(model, self.tokenizer, [f.prompt for f in facts], [f.answer for f in facts])
        for fact, (slot, nats), text, is_right in zip(facts, made, said, right, strict=True):
            if is_right:
                learnt[fact.prompt] = slot
            else:
                reasons[fact.prompt] = why_not_learnt(model, self.tokenizer, slot, nats, text)
        return learnt, reasons

    def _lesson(self, given: Any, skip_bad: bool) -> tuple[list[Fact], Taught]:
        facts, problems = facts_from(given_rows(given))
        lesson = []
        for place, fact in facts.items():
            if problem := unteachable(unwrapped(self.model), self.tokenizer, fact):
                problems.append(f"{place}: {problem}")
            else:
                lesson.append(fact)
        if not skip_bad:
            refuse(problems)
        if len(self) + sum(folded(fact.prompt) not in self.slots.by_folded for fact in lesson) > MAX_FACTS:
            raise ValueError(f"a memory holds at most {MAX_FACTS:,} facts")
        return lesson, Taught(skipped=problems)

    def _updated(self, before: Slots, learnt: list[Slot], taught: Taught) -> Slots:
        """With the learnt slots. What they replace or dispute is noted in `taught`."""
        new = []
        for slot in learnt:
            olds = [before.slots[index] for index in before.by_folded.get(slot.folded, [])]
            taught.replaced += [old.fact for old in olds if old.answer != slot.answer]
            new.append(replace(slot, exceptions=tuple(text for old in olds for text in old.exceptions)))
        slots = before.adding(new)
        if before.slots and before.keys is None:  # rewordings are off, and the encoder may be missing
            return slots
        slots = self._with_keys(slots, self.matcher)
        disputed: dict[Slot, Slot] = {}
        for later, old in self.matcher.conflicts([slots.by_folded[slot.folded][0] for slot in new], slots):
            taught.conflicts.append((later.fact, old.fact))
            disputed[old] = replace(old, disputed_by=(*disputed.get(old, old).disputed_by, later.digest))
        return slots.changing(disputed) if disputed else slots

    def _tokens(self, prompt: str | Chat) -> list[int]:
        if isinstance(prompt, list) and prompt and isinstance(prompt[0], dict):
            return self.tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_dict=False)
        if not isinstance(prompt, str):
            raise TypeError(f"a prompt must be text or a list of chat messages, not {prompt!r:.60}")
        return self.tokenizer(prompt).input_ids

    def _taught_as(self, prompt: str | Fact) -> Slot:
        prompt = prompt.prompt if isinstance(prompt, Fact) else prompt
        read_back = self.tokenizer.decode(self._tokens(prompt), skip_special_tokens=True)
        if found := self.slots.taught_as(read_back):
            return self.slots.slots[found[0]]
        nearest = self.explain(prompt).prompt
        raise KeyError(f"{prompt!r} was not taught" + (f"; the nearest prompt is {nearest!r}" if nearest else ""))

    def forget(self, prompt: str | Fact) -> None:
        """Remove the fact taught with this prompt. The prompt gets the bare model's answer until it is taught again."""
        self.slots = self.slots.forgetting({self._taught_as(prompt).digest})

    def distinguish(self, question: str | Chat, prompt: str | Fact) -> None:
        """Say that this question is not the fact taught with that prompt. Questions more like it are not either."""
        slot = self._taught_as(prompt)
        question = read_prompt(self.tokenizer, self._tokens(question)).users_words
        if not question.strip() or folded(question) == slot.folded:
            raise ValueError(f"{question!r} is empty or is the taught prompt itself, which only `forget` silences")
        changes = {slot: slot.apart_from(question)}
        for other in map(self.slots.slots.__getitem__, self.slots.taught_as(question)):
            changes[other] = other.apart_from(slot.prompt)
        self.slots = self.slots.changing(changes)

    def _match(self, ids: list[int], slots: Slots) -> Explanation:
        return self.matcher.match(read_prompt(self.tokenizer, ids[-LOOKED_AT:]), slots)

    def answers_in(self, ids: list[int], anywhere: bool = False) -> list[Answer]:
        """The answer that these tokens ask for or have begun; and if `anywhere`, each earlier one that they hold."""
        if self.is_reading and not anywhere and self._reading_takes_over(ids):
            return []
        slots, answers = self._searchable(), list[Answer]()
        for start in [*slots.answer_starts(ids, MAX_ANSWER_TOKENS, anywhere), len(ids)]:
            if answers and start < answers[-1].start + answers[-1].steps:
                continue
            if (found := self._match(ids[:start], slots)).slot is None:
                continue
            slot = slots.slots[found.slot]
            pairs = zip(ids[start : start + len(slot.tokens)], slot.tokens[:-1], strict=False)
            given = next((at for at, (token, wanted) in enumerate(pairs) if token != wanted), None)
            given = min(len(ids) - start, len(slot.tokens) - 1) if given is None else given
            if start + given == len(ids) and not anywhere:
                answers.append(Answer(found, slot, start, len(slot.tokens)))
            elif anywhere and (start + given == len(ids) or given >= max(len(slot.tokens) - 2, 1)):
                answers.append(Answer(found, slot, start, given + 1))
        return answers

    def explain(self, prompt: str | Chat) -> Explanation:
        """Which slot answers this prompt, and why; or why none does, and within `reading`, which facts are read."""
        ids = self._tokens(prompt)
        answers = self.answers_in(ids)
        found = answers[0].explanation if answers else self._match(ids, self.slots)
        if self.is_reading and not answers:
            read = self.as_read(ids)[2]
            if not read.slots:
                return replace(found, reason=f"{found.reason}; and nothing is read, as {read.why_not}")
            facts = tuple(slot.fact for slot in read.slots)
            return Explanation("it is no taught question, but facts bear on it", read=facts, verdict=read.verdict)
        keys = self.slots.keys
        if found.slot is None or found.runner_up or keys is None or len(keys) < 2:
            return found
        cosine, rival = (keys @ keys[found.slot]).index_fill(0, torch.tensor(found.slot), -2).max(0)
        return replace(found, runner_up=self.slots.slots[rival].prompt, runner_up_score=float(cosine))

    def reads(self, prompts: Iterable[str]) -> dict[str, torch.Tensor]:
        """These prompts' scores and the slots' values, as `diagnose` takes them."""
        if (keys := self._searchable().keys) is None:
            raise ValueError("this memory has no keys: it is empty, or was taught with caution=1")
        cosines = self.matcher.encoder.keys(list(prompts)) @ keys.T
        # The shortlist is taken outright; a softmax this sharp behaves alike.
        return {"scores": 20 * cosines, "values": torch.stack([slot.value[0] for slot in self.slots.slots])}

    def save(self, folder: str | PathLike) -> None:
        """Write safetensors and JSON. A memory already in the folder stays whole until the new one is."""
        path, slots, model = saving.home(folder), self.slots, unwrapped(self.model)
        name = Path(model.name_or_path).name if Path(model.name_or_path).exists() else model.name_or_path
        saved = saving.Saved(
            self.identity, name, weight_sample(model), self.layer, self.signs, self.matcher, self.encoder_sample, slots
        )
        saving.save(path, saved, self.last_saved.get(path))
        self.last_saved[path] = slots

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_readers": 0, "last_saved": {}}  # which may hold facts that have been forgotten since

    def _save_with_model(self, save_pretrained: Callable, save_directory: str, *args: Any, **kwargs: Any) -> Any:
        folder = saving.home(save_directory)
        self.save(folder if (folder / "memory.json").exists() else folder / saving.SUBFOLDER)
        warnings.warn(
            "the facts are saved beside the weights, not in them, so from_pretrained gives the bare model; "
            f"then call kvmem.load({str(save_directory)!r}, model, tokenizer)",
            stacklevel=3,
        )
        return save_pretrained(save_directory, *args, **kwargs)


def attach(
    model: Any,
    tokenizer: Any,
    layer: int | None = None,
    *,
    encoder: str | Path = ENCODER,
    checker: str | Path = CHECKER,
    caution: float = CAUTION,
) -> FactMemory:
    """Give a Hugging Face causal language model an empty `FactMemory`. Its weights are never changed.

    `encoder` is a sentence-transformers model and `checker` an entailment model, each a name on the hub or a folder.
    """
    check_free(model)
    matcher = Matcher(stable_name(encoder), stable_name(checker), caution)
    check_trainable(unwrapped(model), choose_layer(model, layer, DEPTH))
    matcher.prepare()
    return FactMemory(model, tokenizer, layer, matcher)
