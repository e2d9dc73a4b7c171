"""A fact memory's contents, and the choice of the slot that answers a question, if any does."""

import hashlib
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from kvmem.lm.relations import RelationSpace
from kvmem.lm.wording import Wording

CLEAR_LEAD = 0.05  # of the best slot's score over that of a slot with another answer


@dataclass(frozen=True, eq=False)
class Slot:
    wording: Wording
    answer: str  # for reports; generation never reads it
    tokens: tuple[int, ...]  # the answer and its end, which say for how many positions the value is added
    value: Tensor  # [vectors, hidden size]


@dataclass(frozen=True)
class Explanation:
    """`slot` answers, or is None. `prompt` and `score` describe the nearest taught fact, whether or not it answers."""

    reason: str
    slot: int | None = None
    prompt: str | None = None
    answer: str | None = None
    score: float = 0.0
    threshold: float = 0.0
    runner_up: str | None = None
    runner_up_score: float = 0.0

    def __str__(self) -> str:
        outcome = "No slot answers" if self.slot is None else f"Slot {self.slot} answers {self.answer!r}"
        nearest = f" Nearest: {self.prompt!r}, score {self.score:.2f} (needs {self.threshold:.2f})."
        second = f" Runner-up: {self.runner_up!r}, score {self.runner_up_score:.2f}."
        return f"{outcome}: {self.reason}." + nearest * bool(self.prompt) + second * bool(self.runner_up)


def digest(wording: Wording) -> str:
    return hashlib.sha256(wording.folded.encode()).hexdigest()


class Slots:
    """Never changed once made, so an interrupted update cannot leave half of itself behind."""

    def __init__(self, slots: list[Slot], forgotten: frozenset[str] = frozenset()) -> None:
        self.slots = slots
        self.forgotten = forgotten  # digests, so that a forgotten prompt stays silent and its text is gone
        self.by_text = {slot.wording.text: index for index, slot in enumerate(slots)}
        self.first_tokens = {slot.tokens[0] for slot in slots}
        self.sentences = max((slot.wording.sentences for slot in slots), default=1)
        self._keys: dict[Slot, Tensor] = {}

    @cached_property
    def _groups(self) -> dict[str | tuple[str, ...], list[int]]:
        groups: dict[str | tuple[str, ...], list[int]] = {}
        for index, slot in enumerate(self.slots):
            groups.setdefault(slot.wording.folded, []).append(index)
            groups.setdefault(slot.wording.subject, []).append(index)
        return groups

    def adding(self, slots: list[Slot]) -> "Slots":
        """With these slots, which take the place of any that have the same prompt."""
        merged = {slot.wording.text: slot for slot in self.slots + slots}
        return Slots(list(merged.values()), self.forgotten - {digest(slot.wording) for slot in slots})

    def forgetting(self, wording: Wording) -> "Slots":
        kept = [slot for slot in self.slots if slot.wording.text != wording.text]
        return Slots(kept, self.forgotten | {digest(wording)})

    def match(self, questions: list[Wording], space: RelationSpace) -> Explanation:
        """The slot for the first of these readings of a prompt that was taught; else for the best rewording."""
        for question in questions:
            if question.text in self.by_text:
                return self._explain("it is the taught prompt", [(1.0, self.by_text[question.text])], space, True)
            if self.forgotten and digest(question) in self.forgotten:
                return Explanation("this prompt was forgotten")
            if len(twins := self._groups.get(question.folded, [])) == 1:
                return self._explain("only case or punctuation differs", [(1.0, twins[0])], space, True)
        verdicts = [verdict for question in questions if (verdict := self._reworded(question, space))]
        nothing = Explanation("no taught fact has this subject")
        return max(verdicts, key=lambda verdict: (verdict.slot is not None, verdict.score), default=nothing)

    def rank(self, question: Wording, space: RelationSpace) -> list[tuple[float, int]]:
        """(score, slot) for the facts on this question's subject, best first."""
        # More sentences than were taught would be an earlier question followed by another one.
        rivals = [
            i for i in self._groups.get(question.subject, []) if question.sentences <= self.slots[i].wording.sentences
        ]
        if not rivals or not question.subject:
            return []
        for slot in (self.slots[i] for i in rivals if self.slots[i] not in self._keys):
            self._keys[slot] = space.key(slot.wording.frame)
        scores = torch.stack([self._keys[self.slots[i]] for i in rivals]) @ space.key(question.frame)
        return sorted(zip(scores.tolist(), rivals, strict=True), reverse=True)

    def _reworded(self, question: Wording, space: RelationSpace) -> Explanation | None:
        if not (ranking := self.rank(question, space)):
            return None
        score, best = ranking[0][0], self.slots[ranking[0][1]]
        if score < space.threshold:
            doubt = "the subject is taught, but this asks something else"
        elif any(score - other < CLEAR_LEAD and self.slots[i].answer != best.answer for other, i in ranking[1:]):
            doubt = "two taught facts fit about equally well"
        else:
            doubt = space.objection(question, best.wording)
        return self._explain(doubt or "it rewords the taught prompt", ranking, space, not doubt)

    def _explain(self, reason: str, ranking: list[tuple[float, int]], space: RelationSpace, fires: bool) -> Explanation:
        (score, index), best = ranking[0], self.slots[ranking[0][1]]
        second = (self.slots[ranking[1][1]].wording.text, ranking[1][0]) if len(ranking) > 1 else (None, 0.0)
        slot, answer = (index, best.answer) if fires else (None, None)
        return Explanation(reason, slot, best.wording.text, answer, score, space.threshold, *second)
