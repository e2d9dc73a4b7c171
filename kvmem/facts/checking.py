"""Whether a question asks what a taught prompt does."""

import re
import string
from collections import Counter

from kvmem.facts.encoders import Checker
from kvmem.facts.slots import Slot
from kvmem.facts.text import YES_OR_NO, folded, one_slip_apart, words

# In log odds:
VETO = -4.0  # below this in either direction, the other direction does not count
NAME_VETO = -2.0  # the same for the way back, when the question has lost a name
ONE_WORD = 2.5  # taken off when at most a word differs, since overlap alone sways entailment models
TYPO = 6.0  # for a question that differs only by slips

FOREIGN = 0.5  # the share of unknown words from which a text, too short to name its language, may be foreign
ANSWER_LETTERS = 150  # shown to the checker; more would drown the question


def _is_in(word: str, text: str) -> bool:
    """Both are folded. Slips do not count, nor spaces, so that "wifi" is in "wi fi"."""
    return word in text.replace(" ", "") or any(one_slip_apart(word, each) for each in text.split())


def lost_name(slot: Slot, question: str) -> str:
    """A capitalised word of the taught prompt that the question lacks. One all in capitals may have been spelt out."""
    later, asked = words(slot.prompt)[1:], folded(question)
    names = [word for word in later if word.istitle() and len(word) > 1] if any(map(str.islower, later)) else []
    return next((name for name in names if not _is_in(name.casefold(), asked)), "")


def _strange_word(own: str, other: str, checker: Checker) -> str:
    """A number, or a word that the checker does not know, which one folded text has and the other lacks."""
    numbers = re.findall(r"\d+", other)
    for word in re.findall(r"\w+", own):
        is_strange = word not in numbers if word.isdigit() else not _is_in(word, other) and not checker.knows(word)
        if is_strange:
            return word
    return ""


def _unknown_share(text: str, checker: Checker) -> float:
    bare = [word.strip(string.punctuation) for word in text.casefold().split()]
    return sum(not checker.knows(word) for word in bare if word) / max(len(bare), 1)


def clash(slot: Slot, question: str, checker: Checker) -> str:
    """Names, numbers and foreign words mean little to the checker, so one may not stand for another."""
    if not (checker.can_read(slot.prompt) and checker.can_read(question)):
        return "the checker does not know this language"
    if (
        YES_OR_NO.search(question)
        and not YES_OR_NO.search(slot.prompt)
        and f" {folded(slot.answer)} " in f" {folded(question)} "
    ):
        return "it asks whether the answer is right, and not for the answer"
    gone = _strange_word(slot.folded, folded(question), checker)
    new = _strange_word(folded(question), slot.folded, checker)
    if gone and new:
        return f"it has {new!r} where the taught prompt has {gone!r}"
    if (gone or new) and min(_unknown_share(text, checker) for text in (slot.prompt, question)) >= FOREIGN:
        return f"it differs in {gone or new!r}, and the checker knows too few of its words to judge that"
    return ""


def _corrected(question: str, taught: list[str], checker: Checker) -> str:
    """With slips of the taught words put right. In a name, only swapped letters are surely a slip."""

    def correct(typed: re.Match) -> str:
        word = typed[0].casefold()
        if word in taught or checker.knows(word):
            return typed[0]
        for meant in taught:
            if one_slip_apart(word, meant) and (checker.knows(meant) or sorted(word) == sorted(meant)):
                return meant.title() if typed[0].istitle() else meant
        return typed[0]

    return re.sub(r"\w+", correct, question)


def log_odds(slot: Slot, question: str, checker: Checker) -> float:
    """The mean of two entailments.

    Forward, the taught prompt with its answer must entail the question with that answer, which fails if the question
    adds a condition. Back, the bare question must entail the bare prompt, which fails if it drops one.
    """
    question = _corrected(question, slot.folded.split(), checker)
    if folded(question) == slot.folded:
        return TYPO
    answer = slot.answer[:ANSWER_LETTERS]
    forward = checker.log_odds(f"{slot.prompt} {answer}", f"{question} {answer}")
    if forward < VETO:
        return forward
    back = checker.log_odds(question, slot.prompt)
    if back < (NAME_VETO if _strange_word(slot.folded, folded(question), checker) else VETO):
        return back
    taught, asked = Counter(slot.folded.split()), Counter(folded(question).split())
    is_minimal_pair = (taught - asked).total() <= 1 and (asked - taught).total() <= 1
    return (forward + back) / 2 - (ONE_WORD if is_minimal_pair else 0)
