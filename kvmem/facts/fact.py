"""A fact, and the rules that a set of facts must keep."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from kvmem.lm.wording import tidy

MAX_FACTS = 100_000


@dataclass(frozen=True)
class Fact:
    """Teaching sees `prompt` and `answer`, as which a fact also unpacks. The rest, where given, is for scoring."""

    prompt: str
    answer: str
    paraphrase: str = ""
    unrelated: str = ""
    same_subject: str = ""

    def __iter__(self) -> Any:
        return iter((self.prompt, self.answer))


def checked_facts(facts: Iterable[Any], places: Iterable[str] | None = None) -> list[Fact]:
    """Stripped and without repeats, or an error that names the place of the first bad one."""
    given = list(facts.items() if isinstance(facts, Mapping) else facts)
    if len(given) > MAX_FACTS:
        raise ValueError(f"there are {len(given):,} facts; the limit is {MAX_FACTS:,}")
    seen: dict[str, tuple[Fact, str]] = {}
    for item, place in zip(given, places or (f"fact {n + 1}" for n in range(len(given))), strict=True):
        pair = tuple(item) if isinstance(item, Fact | tuple | list) else ()
        if len(pair) != 2 or not all(isinstance(part, str) for part in pair):
            raise TypeError(f"{place} must be a (prompt, answer) pair of strings, not {item!r:.80}")
        prompt, answer = (part.strip() for part in pair)
        if not prompt or not answer:
            raise ValueError(f"{place} has an empty {'answer' if prompt else 'prompt'}")
        fact = replace(item, prompt=prompt, answer=answer) if isinstance(item, Fact) else Fact(prompt, answer)
        first, first_place = seen.setdefault(tidy(prompt), (fact, place))
        if first.answer != answer:
            raise ValueError(f"{place} answers {prompt!r} with {answer!r}, but {first_place} with {first.answer!r}")
    return [fact for fact, _ in seen.values()]
