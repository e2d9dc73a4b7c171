"""A fact memory's contents."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Set
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from kvmem.facts.fact import Fact
from kvmem.facts.text import digest, folded, tidy


@dataclass(frozen=True, eq=False)
class Slot:
    prompt: str
    answer: str  # for the checker and for reports; the model's reply comes from the value
    tokens: tuple[int, ...]  # the answer and its end, which say for how many positions the value is added
    value: Tensor  # [vectors, hidden size]
    key: Tensor | None = None  # the encoder's vector of the prompt, once an encoder has seen it
    exceptions: tuple[str, ...] = ()  # questions that the user said are not this fact
    disputed_by: tuple[str, ...] = ()  # digests of later prompts that reword this one with another answer

    @cached_property
    def folded(self) -> str:
        return folded(self.prompt)

    @cached_property
    def digest(self) -> str:
        return digest(self.prompt)

    @property
    def fact(self) -> Fact:
        return Fact(self.prompt, self.answer)

    def with_notes_of(self, other: Slot) -> Slot:
        exceptions = tuple(dict.fromkeys(self.exceptions + other.exceptions))
        return replace(
            self, exceptions=exceptions, disputed_by=tuple(dict.fromkeys(self.disputed_by + other.disputed_by))
        )

    def apart_from(self, question: str) -> Slot:
        exceptions = tuple(dict.fromkeys([*self.exceptions, question.strip()]))
        disputed_by = tuple(later for later in self.disputed_by if later != digest(question))
        return replace(self, exceptions=exceptions, disputed_by=disputed_by)


@dataclass(frozen=True, eq=False)
class Slots:
    """Never changed once made, so an interrupted update cannot leave half of itself behind."""

    slots: list[Slot] = field(default_factory=list)
    forgotten: frozenset[str] = frozenset()  # digests, so that a forgotten prompt stays silent and its text is gone

    @cached_property
    def by_folded(self) -> dict[str, list[int]]:
        """One slot each, except that format 1 kept prompts apart that differ only in case or punctuation."""
        found: dict[str, list[int]] = {}
        for index, slot in enumerate(self.slots):
            found.setdefault(slot.folded, []).append(index)
        return found

    @cached_property
    def by_digest(self) -> dict[str, Slot]:
        return {slot.digest: slot for slot in self.slots}

    @cached_property
    def by_word(self) -> dict[str, list[int]]:
        """The slots that have each word in their prompt or answer."""
        found: dict[str, list[int]] = {}
        for index, slot in enumerate(self.slots):
            for word in {*slot.folded.split(), *folded(slot.answer).split()}:
                found.setdefault(word, []).append(index)
        return found

    @cached_property
    def keys(self) -> Tensor | None:
        """[slots, width], if every slot has a key."""
        keys = [slot.key for slot in self.slots if slot.key is not None]
        return torch.stack(keys) if keys and len(keys) == len(self.slots) else None

    def taught_as(self, prompt: str) -> list[int]:
        twins = self.by_folded.get(folded(prompt), [])
        return [index for index in twins if tidy(self.slots[index].prompt) == tidy(prompt)] or twins

    def adding(self, slots: Iterable[Slot]) -> Slots:
        """With these slots, each in the place of any that has the same prompt."""
        merged: list[Slot | None] = list(self.slots)
        digests = set()
        for slot in slots:
            digests.add(slot.digest)
            if twins := self.by_folded.get(slot.folded):
                for index in twins:
                    merged[index] = slot if index == twins[0] else None
            else:
                merged.append(slot)
        return Slots([slot for slot in merged if slot], self.forgotten - digests)

    def changing(self, changes: dict[Slot, Slot]) -> Slots:
        return Slots([changes.get(slot, slot) for slot in self.slots], self.forgotten)

    def forgetting(self, digests: Set[str]) -> Slots:
        return Slots([slot for slot in self.slots if slot.digest not in digests], self.forgotten | digests)

    def without_keys(self) -> Slots:
        return Slots([replace(slot, key=None) for slot in self.slots], self.forgotten)

    @cached_property
    def _answers(self) -> list[tuple[int, ...]]:
        return sorted({slot.tokens[:-1] for slot in self.slots})

    @cached_property
    def _stems(self) -> dict[int, dict[int, set[tuple[int, ...]]]]:
        """By first token and length: each answer without its last token, which can merge with what follows it."""
        stems: dict[int, dict[int, set[tuple[int, ...]]]] = {}
        for answer in self._answers:
            stem = answer[:-1] or answer
            stems.setdefault(stem[0], {}).setdefault(len(stem), set()).add(stem)
        return stems

    def answer_starts(self, ids: list[int], longest: int, anywhere: bool) -> Iterator[int]:
        """Where these tokens end in the beginning of some answer; and if `anywhere`, where they hold one whole."""
        for start in range(1 if anywhere else max(len(ids) - longest, 1), len(ids)):
            if ids[start] not in self._stems:
                continue
            rest = tuple(ids[start : start + longest + 1])
            at = bisect_left(self._answers, rest)
            begun = at < len(self._answers) and self._answers[at][: len(rest)] == rest
            whole = anywhere and any(rest[:length] in stems for length, stems in self._stems[rest[0]].items())
            if begun or whole:
                yield start
