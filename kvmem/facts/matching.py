"""Which slot a prompt asks for, if any. The encoder makes a shortlist, and the checker decides."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from scipy.special import expit
from torch import Tensor

from kvmem.facts.checking import clash, log_odds, lost_name
from kvmem.facts.encoders import CHECKER, ENCODER, Checker, Encoder, checker_named, encoder_named
from kvmem.facts.fact import Fact
from kvmem.facts.prompts import Prompt
from kvmem.facts.slots import Slot, Slots
from kvmem.facts.surroundings import courtesies_apart, objection
from kvmem.facts.text import digest, folded

CAUTION = 0.4
PLAUSIBLE = math.log(CAUTION / (1 - CAUTION))  # log odds from which a rival counts, whatever the user's caution
NEAR = 0.5  # the least cosine of a candidate
NEAR_WITHOUT_A_NAME = 0.7  # the same, if the question lacks one of its names; a large memory has many such
SHORTLIST = 4  # the most candidates
BEHIND = 0.1  # by how much a candidate's cosine may trail the best
CLEAR_LEAD = 2.0  # log odds by which the best slot must beat one with another answer
ALIKE, RARE = 0.85, 5  # `teach` checks two prompts with this cosine, or with a shared word that so few prompts have
LONGEST = 4  # sentences in a rewording
TRAILING = 4  # sentences after a question


@dataclass(frozen=True)
class Explanation:
    """`slot` answers, or is None. `prompt` is the nearest taught one, whether or not it answers.

    `threshold` is what `score` had to reach; it is 0 when something else decided.
    """

    reason: str
    slot: int | None = None
    prompt: str | None = None
    answer: str | None = None
    score: float = 0.0
    threshold: float = 0.0
    runner_up: str | None = None
    runner_up_score: float = 0.0
    read: tuple[Fact, ...] = ()
    verdict: str = ""  # the checker's yes or no, which is read with the facts

    def __str__(self) -> str:
        outcome = "No slot answers" if self.slot is None else f"Slot {self.slot} answers {self.answer!r}"
        text = f"{outcome}: {self.reason}"
        if self.threshold:
            text += f" (score {math.floor(100 * self.score) / 100:.2f}, needs {self.threshold:.2f})"
        if self.prompt:
            text += f". Nearest: {self.prompt!r}"
        if self.runner_up:
            text += f". Runner-up: {self.runner_up!r}"
        if self.read:
            text += ". It reads " + " and ".join(f"{fact.prompt!r} → {fact.answer!r}" for fact in self.read)
            text += f", from which the checker says {self.verdict}" if self.verdict else ""
        return f"{text}."


@dataclass(frozen=True)
class Matcher:
    encoder_name: str = ENCODER
    checker_name: str = CHECKER
    caution: float = CAUTION

    def __post_init__(self) -> None:
        if not isinstance(self.caution, int | float) or not 0 < self.caution <= 1:
            raise ValueError(f"caution must be over 0 and at most 1, not {self.caution!r}")

    @property
    def encoder(self) -> Encoder:
        return encoder_named(self.encoder_name)

    @property
    def checker(self) -> Checker:
        return checker_named(self.checker_name)

    def prepare(self) -> bool:
        """Load both models, unless only taught prompts are to be answered. Returns whether they are in use."""
        return self.caution < 1 and bool(self.encoder and self.checker)

    def match(self, prompt: Prompt, slots: Slots) -> Explanation:
        if found := _recognise(prompt.whole, slots):
            return found
        if not slots.slots or not prompt.last_turn:
            return Explanation("the prompt is empty" if slots.slots else "the memory is empty")
        encoder = self.encoder if self.caution < 1 and slots.keys is not None else None
        if encoder:
            prompt = courtesies_apart(prompt, encoder)
        for start, end in prompt.spans(TRAILING, longest=len(prompt.last_turn)):
            if found := _recognise(prompt.span(start, end), slots):
                if found.slot is None:
                    return found
                doubt = _set_apart(slots.slots[found.slot], prompt)
                doubt = doubt or objection(prompt, start, end, self if encoder else None)
                return Explanation(doubt, prompt=found.prompt) if doubt else _noting_others(found, prompt, start, end)
        if not encoder or slots.keys is None:
            return Explanation("it is not a taught prompt, and rewordings are off")
        # The question is the run of sentences that comes nearest to a key.
        spans = prompt.spans(TRAILING, LONGEST)
        cosines = torch.stack([encoder.key(prompt.span(*span)) for span in spans]) @ slots.keys.T
        reading, index = divmod(int(cosines.argmax()), len(slots.slots))
        cosine, nearest = float(cosines[reading, index]), slots.slots[index].prompt
        if cosine < NEAR:
            return Explanation("no taught prompt is near it", prompt=nearest, score=cosine, threshold=NEAR)
        if doubt := objection(prompt, *spans[reading], self):
            return Explanation(doubt, prompt=nearest)
        found = self._check(prompt, prompt.span(*spans[reading]), _shortlist(cosines[reading]), slots)
        return _noting_others(found, prompt, *spans[reading])

    def _check(self, prompt: Prompt, question: str, candidates: list[int], slots: Slots) -> Explanation:
        odds, refusals = {}, {}
        for index in candidates:
            slot = slots.slots[index]
            doubt = _set_apart(slot, prompt) or self._like_exception(slot, question) or self._astray(slot, question)
            if doubt := doubt or clash(slot, question, self.checker):
                refusals[index] = Explanation(doubt, prompt=slot.prompt)
            else:
                odds[index] = log_odds(slot, question, self.checker)
        ranked = sorted(odds, key=odds.__getitem__, reverse=True)
        if candidates[0] in refusals and (not ranked or expit(odds[ranked[0]]) < self.caution):
            return refusals[candidates[0]]
        index, slot = ranked[0], slots.slots[ranked[0]]

        def outcome(reason: str, threshold: float, rival: int | None) -> Explanation:
            found = Explanation(reason, None, slot.prompt, None, float(expit(odds[index])), threshold)
            if rival is None:
                return found
            return replace(found, runner_up=slots.slots[rival].prompt, runner_up_score=float(expit(odds[rival])))

        second = ranked[1] if len(ranked) > 1 else None
        if expit(odds[index]) < self.caution:
            return outcome("the checker doubts that it asks the same", self.caution, second)
        for rival in ranked[1:]:
            if slots.slots[rival].answer != slot.answer and odds[rival] > max(odds[index] - CLEAR_LEAD, PLAUSIBLE):
                return outcome("two facts with different answers fit it", 0, rival)
        for later in map(slots.by_digest.get, slot.disputed_by):
            if later and later.answer != slot.answer:
                return outcome(f"{later.prompt!r} was taught later with another answer", 0, second)
        return replace(outcome("it rewords the taught prompt", self.caution, second), slot=index, answer=slot.answer)

    def _astray(self, slot: Slot, question: str) -> str:
        assert slot.key is not None
        if (name := lost_name(slot, question)) and self.encoder.key(question) @ slot.key < NEAR_WITHOUT_A_NAME:
            return f"it lacks {name!r}, and is not very near"
        return ""

    def _like_exception(self, slot: Slot, question: str) -> str:
        key = self.encoder.key(question)
        for exception in slot.exceptions:
            if key @ self.encoder.key(exception) >= key @ self.encoder.key(slot.prompt):
                return f"it is more like {exception!r}, which was set apart from this fact"
        return ""

    def conflicts(self, new: list[int], slots: Slots) -> Iterator[tuple[Slot, Slot]]:
        """(new slot, earlier slot), wherever one of these slots rewords another's prompt with a different answer."""
        if self.caution == 1 or slots.keys is None or not new:
            return
        order = {index: at for at, index in enumerate(new)}
        uses = Counter(word for slot in slots.slots for word in set(slot.folded.split()))
        for batch in torch.tensor(new).split(256):
            for index, cosines in zip(batch.tolist(), slots.keys[batch] @ slots.keys.T, strict=True):
                cosines[index] = -1
                for other in _shortlist(cosines):
                    slot, old = slots.slots[index], slots.slots[other]
                    shared = set(slot.folded.split()) & set(old.folded.split())
                    # Other neighbours are mostly one relation with two subjects, and the checker is slow.
                    has_other_names = lost_name(slot, old.prompt) and lost_name(old, slot.prompt)
                    is_one_subject = any(uses[word] <= RARE for word in shared) and not has_other_names
                    is_suspect = cosines[other] >= ALIKE or is_one_subject
                    if is_suspect and order.get(other, -1) < order[index] and self._contradicts(slot, old):
                        yield slot, old

    def _contradicts(self, slot: Slot, old: Slot) -> bool:
        if old.answer == slot.answer or slot.folded in map(folded, old.exceptions):
            return False
        return not clash(old, slot.prompt, self.checker) and log_odds(old, slot.prompt, self.checker) > PLAUSIBLE


def _shortlist(cosines: Tensor) -> list[int]:
    best = cosines.topk(min(SHORTLIST, len(cosines)))
    return best.indices[best.values >= max(NEAR, float(best.values[0]) - BEHIND)].tolist()


def _recognise(text: str, slots: Slots) -> Explanation | None:
    twins = slots.taught_as(text)
    if len(twins) == 1:
        slot = slots.slots[twins[0]]
        return Explanation("it is the taught prompt", twins[0], slot.prompt, slot.answer, 1.0)
    if twins:
        first, second = (slots.slots[index].prompt for index in twins[:2])
        return Explanation("two taught prompts differ only in case or punctuation", prompt=first, runner_up=second)
    if slots.forgotten and digest(text) in slots.forgotten:
        return Explanation("this prompt was forgotten")
    return None


def _noting_others(found: Explanation, prompt: Prompt, start: int, end: int) -> Explanation:
    if found.slot is None or (end - start == len(prompt.last_turn) and not prompt.earlier_turns):
        return found
    return replace(found, reason=f"{found.reason}, and the text around it seems harmless")


def _set_apart(slot: Slot, prompt: Prompt) -> str:
    said = folded(prompt.users_words)
    for exception in slot.exceptions:
        if f" {folded(exception)} " in f" {said} " and folded(exception) not in slot.folded:
            return f"{exception!r} was set apart from this fact"
    return ""
