"""Whether the text around a question changes what is asked."""

import re
from dataclasses import replace
from typing import TYPE_CHECKING

from kvmem.facts.encoders import Encoder
from kvmem.facts.prompts import Prompt, Sentence

if TYPE_CHECKING:
    from kvmem.facts.matching import Matcher

DOUBT = 0.55  # probability from which a sentence counts as changing the question
FAR_DOUBT = 0.75  # the same further back, so that a long preamble is not bound to have one
SURE = 0.9  # that a clause is a courtesy; the checker judges any other clause as part of its sentence
RELATED = 0.3  # cosine from which a statement is about the question's subject
CLOSE = 2  # sentences before the question that can set another task for it
_FIRST_CLAUSE = re.compile(r"((?:\S+ ){0,4}?\S*(?:,| [-–—])) (.+)")
_LAST_CLAUSE = re.compile(r"(.+,) ((?:\S+ ){0,3}\S+)")


def courtesies_apart(prompt: Prompt, encoder: Encoder) -> Prompt:
    """With "Hi Sam," and ", thanks" as sentences of their own."""

    def split(text: str) -> list[str]:
        if (first := _FIRST_CLAUSE.fullmatch(text)) and encoder.kinds(first[1])["courtesy"] > SURE:
            return [first[1], *split(first[2])]
        if (last := _LAST_CLAUSE.fullmatch(text)) and encoder.kinds(last[2])["courtesy"] > SURE:
            return [last[1].removesuffix(","), last[2]]
        return [text]

    return replace(prompt, last_turn=[Sentence(part, old.line) for old in prompt.last_turn for part in split(old.text)])


def objection(prompt: Prompt, start: int, end: int, matcher: Matcher | None) -> str:
    """What may change the question that these sentences ask; or nothing. Without the models, any other text may."""
    before = prompt.before(start)[::-1]
    after = [sentence.text for sentence in prompt.last_turn[end:]]
    places = [
        (after, {"circumstance", "task", "question", "statement"}, DOUBT),
        (before[:CLOSE], {"circumstance", "task"}, DOUBT),
        (before[CLOSE:] + prompt.earlier_remarks()[::-1], {"circumstance"}, FAR_DOUBT),
    ]
    for sentences, changing, most in places:
        for sentence in sentences:
            if not re.search(r"\w", sentence):
                continue
            if matcher is None:
                return f"{sentence!r} cannot be judged while rewordings are off"
            if not matcher.checker.can_read(sentence):
                return f"{sentence!r} is in a language that cannot be judged"
            encoder = matcher.encoder
            chances = encoder.kinds(sentence)
            doubt = sum(chances[kind] for kind in changing)
            if sentence in before[:CLOSE] and encoder.key(sentence) @ encoder.key(prompt.span(start, end)) > RELATED:
                doubt += chances["statement"]
            if doubt > most:
                return f"{sentence!r} may change what is asked"
    return ""
