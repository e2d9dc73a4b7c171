"""Which facts bear on a prompt that is not itself a taught question."""

import math
import re
from collections import Counter
from dataclasses import dataclass
from typing import Literal

from kvmem.facts.checking import ANSWER_LETTERS
from kvmem.facts.matching import Matcher
from kvmem.facts.prompts import Prompt
from kvmem.facts.slots import Slot, Slots
from kvmem.facts.text import ANY_WH, QUESTION, YES_OR_NO, content, digest, folded, one_slip_apart, words

CANDIDATES = 8  # by key, and as many again by shared words
COMMON = 1000  # facts; a word that more of them have finds none
MOST_FACTS = 3
RARE_WORDS = 0.4  # added to a cosine for having all of the prompt's rare words, which an encoder hardly tells apart
SIDE = 0.25  # and for having the whole side of a fact, subject or answer, that the prompt starts from
BEHIND = 0.06  # by how much a fact's score may trail the best
# The least cosine between prompt and fact, when they share an unusual name, an ordinary one or two words, or less:
STRANGE_NAME, KNOWN_NAME, NO_NAME = 0.3, 0.55, 0.65
# Cosines to a taught prompt, from which a question, or any text, that the matcher refused is a near miss:
LIKE_TAUGHT, NEARLY_TAUGHT = 0.6, 0.9
SAME_RELATION = 0.35  # cosine between a follow-up and a taught prompt without its names
SURE = 0.5  # the checker's probability
STEM = 5  # letters by which "replace" finds "replaces"

_IS_IT_SO = re.compile(r"(?i)^is it \w+ that ")
_ASKS_FOR_A_TEXT = re.compile(r"(?i)^(?:please )?(?!i )\w+(?: me| us)? (?:a|an|some) ")  # "Write a note …"
_MODAL = re.compile(r"(?i)^(?:can|could|may|must|should|shall|will|would)\b")
_PRONOUN = re.compile(
    r"(?i)\b(?:(his|its|their|her(?= \w))|he|she|it|they|him|her|them|that one|there)\b"
    r"|(?:(?<=^and )|(?<=^what about )|(?<=^how about ))(the)\b"
)


@dataclass(frozen=True)
class Recalled:
    """`verdict` is the checker's answer, if the prompt asks whether something is so."""

    slots: tuple[Slot, ...] = ()
    verdict: Literal["yes", "no", ""] = ""
    why_not: str = "no fact is near it, or shares a name with it"  # if there are no slots


_NEAR_MISS = Recalled(why_not="it is like a taught question but asks something else, so the fact would mislead")


def _statement(*slots: Slot) -> str:
    return " ".join(f"{slot.prompt} {slot.answer[: 4 * ANSWER_LETTERS].removesuffix('.')}." for slot in slots)


def _shared(names: list[str], text: str) -> list[str]:
    """Those that the text has, perhaps with two letters swapped."""
    said = folded(text).split()

    def is_said(name: str) -> bool:
        return name in said or any(sorted(word) == sorted(name) and one_slip_apart(word, name) for word in said)

    return [name for name in names if is_said(name.casefold())]


def _stems(text: str) -> set[str]:
    return {word.removesuffix("s")[:STEM] if word.isalpha() else word for word in content(text)}


def _answer_given(slot: Slot, text: str) -> tuple[int, int]:
    """How many of the answer's own words the text has, and how many there are."""
    own = _stems(slot.answer) - _stems(slot.prompt)
    return len(own & _stems(text)), len(own)


def _has_answer(slot: Slot, text: str) -> bool:
    given, own = _answer_given(slot, text)
    return 0 < given == own


class Recall:
    """A small model copies whatever it is shown, so a fact is left out unless it helps."""

    def __init__(self, matcher: Matcher, slots: Slots) -> None:
        self.encoder, self.checker, self.slots = matcher.encoder, matcher.checker, slots

    def _names(self, text: str, first: int = 1) -> list[str]:
        """Numbers, words that the checker does not know, and words with a capital after the `first` few."""
        return [
            word
            for at, word in enumerate(words(text))
            if content(word)
            and (word[0].isdigit() or (at >= first and word[0].isupper()) or not self.checker.knows(word.casefold()))
        ]

    def _cosine(self, text: str, other: str) -> float:
        return float(self.encoder.key(text) @ self.encoder.key(other))

    def _candidates(self, text: str) -> dict[Slot, float]:
        """The facts nearest by key or by words, each with its share of the text's words, weighed by their rarity."""
        assert self.slots.keys is not None
        cosines, overlap, total = self.slots.keys @ self.encoder.key(text), Counter[int](), 1e-9
        for word in sorted(content(text)):
            if 0 < len(holders := self.slots.by_word.get(word, [])) <= COMMON:
                total += (rarity := math.log(1 + len(cosines) / len(holders)))
                overlap.update(dict.fromkeys(holders, rarity))
        likeness = dict(zip(overlap, cosines[list(overlap)].tolist(), strict=True))
        by_words = sorted(overlap, key=lambda index: -overlap[index] - likeness[index])[:CANDIDATES]
        by_key = cosines.topk(min(CANDIDATES, len(cosines))).indices.tolist()
        return {self.slots.slots[index]: overlap[index] / total for index in by_key + by_words}

    def _may_use(self, slot: Slot, text: str) -> bool:
        """Not if a later fact disputes it, or the user has set this text apart from it."""
        later = [fact for fact in map(self.slots.by_digest.get, slot.disputed_by) if fact]
        is_set_apart = any(f" {folded(exception)} " in f" {folded(text)} " for exception in slot.exceptions)
        return not is_set_apart and all(fact.answer == slot.answer for fact in later)

    def _least_cosine(self, slot: Slot, text: str) -> float:
        """A fact that is about a name bears only on a text that has one of its names, or its whole answer."""
        subject = self._names(slot.prompt)
        shared = _shared(subject + self._names(slot.answer, first=0), text)
        if any(not self.checker.knows(name.casefold()) for name in shared):
            return STRANGE_NAME
        # Someone who writes capitals means the biscuit by "biscuit", and not the dog.
        if shared := [name for name in shared if name in words(text) or text.islower()]:
            if content(text) == content(" ".join(shared)):  # "Who is Rose?", unlike "What is a VPN?"
                return math.inf if {"a", "an"} & set(words(text)) else STRANGE_NAME
            # A well-known name in an answer, such as a city's, comes up in many other matters.
            return KNOWN_NAME if _stems(text) & _stems(slot.prompt) else NO_NAME
        strange = [word for word in content(text) if word in self.slots.by_word and not self.checker.knows(word)]
        if strange and _has_answer(slot, text):  # another fact's name shows that the text is about this world
            return STRANGE_NAME
        given, own = _answer_given(slot, text)
        if given > 2 or (not subject and len(_stems(text) & _stems(_statement(slot))) > 1):
            return KNOWN_NAME
        return NO_NAME if given == own > 1 or not (subject or self._names(text)) else math.inf

    def _related(self, text: str) -> dict[Slot, float]:
        """With their scores, best first."""
        candidates = self._candidates(text)
        candidates = {slot: share for slot, share in candidates.items() if self._may_use(slot, text)}
        bars = {slot: bar for slot in candidates if (bar := self._least_cosine(slot, text)) < math.inf}
        self.encoder.remember([_statement(slot) for slot in bars])
        cosines = {slot: self._cosine(text, _statement(slot)) for slot in bars}
        scores = {slot: cosines[slot] + RARE_WORDS * candidates[slot] for slot in bars if cosines[slot] >= bars[slot]}
        return dict(sorted(scores.items(), key=lambda pair: -pair[1]))

    def _is_subject(self, name: str) -> bool:
        holders = self.slots.by_word.get(name.casefold(), [])[:COMMON]
        return any(name.casefold() in self.slots.slots[index].folded.split() for index in holders)

    def _named(self, slot: Slot, text: str) -> set[str]:
        return set(_shared(self._names(_statement(slot)), text))

    def _has_subject(self, slot: Slot, text: str) -> bool:
        return _shared(subject := self._names(slot.prompt), text) == subject

    def _backwards(self, text: str, scores: dict[Slot, float]) -> tuple[Slot, ...]:
        """The best facts of those whose answer the text draws on, so that it cannot be asking for that answer."""
        scores = {slot: score + SIDE * _has_answer(slot, text) for slot, score in scores.items()}
        best = [slot for slot in scores if scores[slot] >= max(scores.values()) - BEHIND]
        return tuple(slot for slot in best if _answer_given(slot, text)[0])

    def _supports(self, question: str, *chain: Slot) -> bool:
        answer = chain[-1].answer[:ANSWER_LETTERS]
        return self.checker.chances(_statement(*chain), f"{question} {answer}")["entailment"] > SURE

    def _hop(self, text: str, firsts: list[Slot]) -> tuple[Slot, ...]:
        """Two facts that answer the text together: one that answers it, and the one that names that one's subject."""
        chains = {
            f"{second.prompt} {first.prompt}": (second, first)
            for first in firsts
            if (link := self._names(first.answer, first=0)) and not _shared(link, text)
            for second in self._candidates(f"{first.answer} {text}")
            if second is not first
            and self._may_use(second, text)
            and 2 * len(_shared(link, second.prompt)) >= len(link)
        }
        self.encoder.remember(list(chains))
        ranked = sorted(chains, key=lambda both: -self._cosine(text, both))
        return next((chains[both] for both in ranked[:2] if self._supports(text, *chains[both][::-1])), ())

    def _without_pronoun(self, text: str, previous: str) -> str:
        """With whichever name of the last exchanges brings the text nearest to a fact that they have not stated."""
        readings = []
        for slot in self._candidates(f"{previous} {text}") | self._candidates(f"{previous.splitlines()[-1]} {text}"):
            subject, pronoun = self._names(slot.prompt), _PRONOUN.search(text)
            if pronoun and subject and 2 * len(_shared(subject, previous)) >= len(subject):
                # "Is it raining?" has a pronoun too. An open question is put to the checker later.
                relation = " ".join(word for word in words(slot.prompt) if word not in subject)
                is_on_topic = _stems(text) & _stems(_statement(slot)) or self._cosine(text, relation) >= SAME_RELATION
                if not is_on_topic and not ANY_WH.search(text) and pronoun[0].casefold() in ("it", "there"):
                    continue
                name = " ".join(subject) + ("'s" if pronoun.lastindex else "")
                readings.append((text[: pronoun.start()] + name + text[pronoun.end() :], slot))
        self.encoder.remember([part for reading, slot in readings for part in (reading, slot.prompt)])
        fresh = [(reading, slot) for reading, slot in readings if folded(slot.answer) not in folded(previous)]
        return max(fresh or readings, key=lambda pair: self._cosine(pair[0], pair[1].prompt))[0] if readings else text

    def _yes_or_no(self, question: str, scores: dict[Slot, float]) -> Recalled:
        """A false claim can join one fact's subject to another's answer, and it is the first that refutes it."""
        scores = {slot: score + SIDE * self._has_subject(slot, question) for slot, score in scores.items()}
        first, *others = sorted(scores, key=lambda slot: -scores[slot])
        best = [first, *(slot for slot in others[:1] if scores[slot] >= scores[first] - 2 * BEHIND)]
        if YES_OR_NO.search(first.prompt):  # "with alcohol" neither follows from "with food" nor contradicts it
            return Recalled((first,)) if self._supports(question, first) else _NEAR_MISS
        if not _MODAL.search(question):  # what can or should be done takes reasoning, at which the checker is poor
            chances = self.checker.chances(_statement(*best), question)
            if chances["entailment"] > SURE:
                return Recalled(tuple(best), "yes")
            if chances.get("contradiction", 0) > SURE:  # with the taught answer in it, it is about something else
                return _NEAR_MISS if all(_has_answer(slot, question) for slot in best) else Recalled(tuple(best), "no")
            best = [slot for slot in best if _answer_given(slot, question)[0]]
        return Recalled(tuple(best), why_not="the facts neither confirm nor refute it")

    def takes_over(self, prompt: Prompt) -> bool:
        """Whether reading suits the prompt better than a recited answer, though it may pass for a rewording."""
        sentences = [sentence.text for sentence in prompt.last_turn]
        if any(self.slots.taught_as(text) for text in (prompt.whole, " ".join(sentences), *sentences)):
            return False
        if any(YES_OR_NO.search(sentence) and not ANY_WH.search(sentence) for sentence in sentences):
            return bool(self(prompt).verdict)
        if len(sentences) > 1 or not _ASKS_FOR_A_TEXT.search(typed := " ".join(sentences)):
            return False
        return any(len(_stems(typed) - _stems(slot.prompt)) > 1 for slot in self(prompt).slots[:1])

    def __call__(self, prompt: Prompt) -> Recalled:
        sentences = [sentence.text for sentence in prompt.last_turn]
        polar = [at for at, sentence in enumerate(sentences) if YES_OR_NO.search(sentence)]
        text = typed = " ".join(sentences[: polar[-1] + 1] if polar else sentences)
        is_forgotten = digest(text) in self.slots.forgotten
        if is_forgotten or not content(text + prompt.previous) or not self.checker.can_read(text):
            return Recalled(why_not="it was forgotten, says too little, or is not in English")
        if prompt.previous and _PRONOUN.search(text) and not any(map(self._is_subject, self._names(text))):
            text = self._without_pronoun(text, prompt.previous)
        if not (scores := self._related(text)):
            return Recalled()
        ranked, top = list(scores), max(scores.values())
        best = [slot for slot in ranked[:MOST_FACTS] if scores[slot] >= top - BEHIND]
        if polar:
            return self._yes_or_no(_IS_IT_SO.sub("", text), scores)
        if text != typed and (meant := next((slot for slot in ranked[:2] if self._supports(text, slot)), None)):
            return Recalled((meant,))
        likeness = max(self._cosine(text, slot.prompt) for slot in ranked[:MOST_FACTS])
        names = {name.casefold() for name in self._names(_statement(best[0]))}
        if content(text) <= names and likeness < NEARLY_TAUGHT:  # it asks about a name, and no more
            return Recalled(tuple(ranked[:MOST_FACTS]))
        if not any(map(QUESTION.search, sentences)) and likeness < NEARLY_TAUGHT:  # a task
            is_about_a_name = not _stems(text) & _stems(best[0].prompt) - _stems(" ".join(names))
            alike = [
                slot
                for slot in ranked
                if slot in best or (is_about_a_name and self._named(slot, text) == self._named(best[0], text))
            ]
            return Recalled(tuple(alike[:MOST_FACTS]))
        if len(both := [slot for slot in ranked if _stems(slot.prompt) <= _stems(text)]) > 1 and " and " in text:
            return Recalled(tuple(both[:MOST_FACTS]))
        if text == typed and (backwards := self._backwards(text, scores)):
            return Recalled(backwards[:MOST_FACTS])
        if chain := self._hop(text, ranked[: 2 * MOST_FACTS]):
            return Recalled(chain)
        subjects = {tuple(_shared(self._names(slot.prompt), text)) for slot in best}
        is_comparison = len({subject[-1] for subject in subjects if subject}) > 1
        return Recalled(tuple(best)) if text == typed and (likeness < LIKE_TAUGHT or is_comparison) else _NEAR_MISS
