"""When two texts count as the same prompt, when two words count as the same word, and what a sentence asks."""

import hashlib
import re
import unicodedata

from rapidfuzz.distance import OSA

# Stored digests depend on this pattern.
_WORD = re.compile(r"\w+|(?<!\w)[-.](?=\d)|(?<=\d)[-.,:](?=\d)|(?<=\s)-(?=\s\d)|[^\w\s.,?!:;'\"()’‘“”。，？！：；-]")
SHORTEST_SLIP = 4  # letters; shorter words are all one letter apart

# English grammar, which is also the only language that the default checker knows.
ANY_WH = re.compile(r"\b(?:who|whom|whose|what|which|when|where|why|how)\b", re.IGNORECASE)
_WH = rf"(?:\w+ )?{ANY_WH.pattern}"
_AUXILIARY = r"(?:am|is|are|was|were|do|does|did|has|have|had|can|could|will|would|may|must|should|shall)(?:n['’]t)?"
YES_OR_NO = re.compile(rf"(?i)^(?!(?!{_AUXILIARY} ){_WH})(?:(?:.*, )?{_AUXILIARY} (?!you\b)|.*, \w+\?$)")
QUESTION = re.compile(rf"(?i)^(?!{_AUXILIARY} you\b).*\?|^{_WH}")


def tidy(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).split())


def words(text: str) -> list[str]:
    """Words, numbers and symbols, without ordinary punctuation."""
    return _WORD.findall(tidy(text))


def folded(text: str) -> str:
    """The same for prompts that differ only in letter case, spacing and punctuation."""
    return " ".join(words(text)).casefold() or tidy(text)


def content(text: str) -> set[str]:
    """The folded words and numbers that say what a text is about."""
    from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS  # slow to import, and needed only for reading

    found = {word.casefold() for word in words(text) if word[0].isdigit() or (word[0].isalpha() and len(word) > 1)}
    return found - ENGLISH_STOP_WORDS


def digest(prompt: str) -> str:
    """Names a prompt without giving its text away."""
    return hashlib.sha256(folded(prompt).encode()).hexdigest()


def one_slip_apart(word: str, other: str) -> bool:
    """One letter is added, dropped or changed, or two are swapped. A number has no slips, only other numbers."""
    long_enough = max(len(word), len(other)) >= SHORTEST_SLIP
    is_alphabetic = (word + other).isalpha() and word.islower()  # in scripts without case, a sign can be a whole word
    return long_enough and is_alphabetic and OSA.distance(word, other) == 1
