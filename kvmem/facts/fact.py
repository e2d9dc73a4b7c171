"""A fact, and the rules that a set of facts must keep."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kvmem.facts.text import folded

MAX_FACTS = 100_000


class Trial(NamedTuple):
    """A prompt with which to score a fact. Only a `paraphrase` should get the answer."""

    measure: str  # paraphrase, near_miss, same_subject or unrelated
    kind: str  # the file's own finer label, such as "typo"; or empty
    prompt: str


@dataclass(frozen=True)
class Fact:
    """Teaching sees `prompt` and `answer`, as which a fact also unpacks. The rest, where given, is for scoring.

    `trials` has every scoring prompt that a file gave; the three fields before it have the first of their measure.
    """

    prompt: str
    answer: str
    paraphrase: str = ""
    unrelated: str = ""
    same_subject: str = ""
    trials: tuple[Trial, ...] = field(default=(), compare=False, repr=False)

    def __iter__(self) -> Any:
        return iter((self.prompt, self.answer))


def without_conflicts(placed: Iterable[tuple[str, Fact]]) -> tuple[dict[str, Fact], list[str]]:
    """Facts by their place, without repeats; and a line for each prompt that has several answers, and is left out."""
    groups: dict[str, list[tuple[str, Fact]]] = {}
    for place, fact in placed:
        groups.setdefault(folded(fact.prompt), []).append((place, fact))
    facts, problems = {}, []
    for group in groups.values():
        first_place, first = group[0]
        if all(fact.answer == first.answer for _, fact in group):
            facts[first_place] = first
        else:
            later = " and ".join(f"{place} answers {fact.prompt!r} with {fact.answer!r}" for place, fact in group[1:])
            problems.append(f"{later}, but {first_place} with {first.answer!r}")
    return facts, problems


def refuse(problems: list[str]) -> None:
    if problems:
        raise ValueError("\n".join([*problems, "Correct these, or pass skip_bad=True to go on without them."]))
