"""Find the question at the end of a prompt, and split it into its subject and the rest of its wording."""

import re
import unicodedata
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import Any

from kvmem.data import shipped

RELATIONS = [line.split(" | ") for line in shipped("wordings.txt").read_text("utf-8").splitlines()]
FUNCTION_WORDS = frozenset(
    """a an the this that these those of in on at to for by with from as into is are was were be been being s do does
    did has have had can could would will you me i it its he she they his her their there what which how please tell
    know hey hi hello so and ok okay now remind again called named name known person one thing kind type sort part
    """.split()
)
QUESTION_WORDS = {"who": "who", "whom": "who", "whose": "who", "when": "when", "where": "where", "why": "why"}
NEGATIONS = frozenset(["not", "never", "no", "t", "cannot", "without"])
_WORD = re.compile(r"\w+|(?<!\w)[-.](?=\d)|(?<=\d)[-.,:](?=\d)|(?<=\s)-(?=\s\d)|[^\w\s.,?!:;'\"()’‘“”。，？！：；-]")
_BREAK = re.compile(r"(?<=[.?!:;\]>])\s+|\s*\n\s*|(?<=[。？！：；])(?=\S)")
_NO_THOUGHTS = re.compile(r"<think>\s*</think>")  # how a chat template switches reasoning off
_ROLE = re.compile(r"(\n\s*(assistant|model)|(?<=[\n?.？。])\s*(#+ )?\w+[:：])\s*\Z", re.IGNORECASE)


def words(text: str) -> list[str]:
    """Words, numbers and symbols, without ordinary punctuation."""
    return _WORD.findall(text)


KNOWN_WORDS = {word.lower() for group in RELATIONS for text in group for word in words(text)} - {"x"} | FUNCTION_WORDS


def tidy(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).split())


@dataclass(frozen=True)
class Wording:
    text: str

    @cached_property
    def folded(self) -> str:
        """The same for prompts that differ only in letter case and punctuation."""
        return " ".join(words(self.text)).casefold() or self.text

    @cached_property
    def sentences(self) -> int:
        return len(_BREAK.findall(self.text)) + 1

    @cached_property
    def _parts(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        written = words(self.text)
        lower = [word.casefold() for word in written]
        names = [not (word.isalpha() and word.islower()) and word != "The" for word in written]
        if lower and lower[0] in KNOWN_WORDS:  # a sentence starts with a capital anyway
            names[0] = False
        unknown = [word not in KNOWN_WORDS for word in lower]
        content = [word not in FUNCTION_WORDS and word not in QUESTION_WORDS for word in lower]
        marks = names if any(names) else unknown if any(unknown) else content
        subject = tuple(word for word, mark in zip(lower, marks, strict=True) if mark)
        return subject, tuple(word for word, mark in zip(lower, marks, strict=True) if not mark or marks is content)

    @property
    def subject(self) -> tuple[str, ...]:
        """Its names, numbers and symbols in order; failing those, its uncommon words; failing those, all content."""
        return self._parts[0]

    @property
    def lead(self) -> str:
        """The word before the subject."""
        lower = ["", *self.folded.split()]
        return next((before for before, word in pairwise(lower) if (word,) == self.subject[:1]), "")

    @cached_property
    def content(self) -> set[str]:
        return set(self.frame) - FUNCTION_WORDS - QUESTION_WORDS.keys()

    @cached_property
    def nouns(self) -> set[str]:
        """Roughly, the words of its noun phrases: runs of content words after "the" or a possessive."""
        found, inside = set(), False
        for word in words(self.text.casefold()):
            inside = word in ("the", "s") or (inside and word in self.content)
            found |= {word} & self.content if inside else set()
        return found

    @property
    def frame(self) -> tuple[str, ...]:
        """The other words, which say what is asked about the subject."""
        return self._parts[1]


@lru_cache(maxsize=16)
def _chat_ending(tokenizer: Any, template: str) -> str:
    """What a chat template puts between the user's words and the reply. `template` keys the cache."""
    turn = [{"role": "user", "content": "QUESTION"}]
    text = tokenizer.apply_chat_template(turn, tokenize=False, add_generation_prompt=True)
    return text.rpartition("QUESTION")[2].strip()


def questions(tokenizer: Any, ids: list[int], sentences: int) -> list[Wording]:
    """What these tokens may be asking: their last sentence, their last two, and so on, longest first."""
    text = _NO_THOUGHTS.sub("", tokenizer.decode(ids)).rstrip()
    if tokenizer.chat_template:
        text = text.removesuffix(_chat_ending(tokenizer, str(tokenizer.chat_template)))
    for token in {tokenizer.decode([token]) for token in set(ids).intersection(tokenizer.all_special_ids)}:
        text = text.replace(token, "\n")
    found = []
    for ending in dict.fromkeys([text.strip(), _ROLE.sub("", text).strip()]):  # with and without a last "Answer:"
        starts = [0, *(match.end() for match in _BREAK.finditer(ending))]
        found += [Wording(tidy(ending[start:])) for start in starts[-sentences:]]
    return found
