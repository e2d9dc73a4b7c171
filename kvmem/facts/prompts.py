"""Read a prompt's structure: the user's turns in a chat template, and their sentences."""

import itertools
import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import sentencex
from jinja2 import TemplateError

MOST_SENTENCES = 48  # counted from the end; earlier ones are not looked at
EXCHANGES = 2  # that a pronoun can reach back over
_NO_THOUGHTS = re.compile(r"<think>\s*</think>")  # how a chat template switches reasoning off
_AFTER_COLON = re.compile(r"(?<=:)\s+|(?<=：)")
_LABEL = re.compile(r"(#+ )?\w+( \w+)?[:：]")
_MARK = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+]|\w+:|##+")
_ASKS = re.compile(r"[?？؟]")


@dataclass(frozen=True)
class Sentence:
    text: str
    line: int


@dataclass(frozen=True)
class Prompt:
    """What the user wrote. A chat's system prompt is left out."""

    whole: str
    last_turn: list[Sentence]
    earlier_turns: list[str]  # their sentences
    previous: str = ""  # the last exchanges, replies included, a turn a line

    @property
    def users_words(self) -> str:
        return " ".join([*self.earlier_turns, self.span(0, len(self.last_turn))])

    def earlier_remarks(self) -> list[str]:
        """The earlier turns' sentences, without their questions, which have had their replies."""
        return [sentence for sentence in self.earlier_turns if not _ASKS.search(sentence)]

    def span(self, start: int, end: int) -> str:
        return " ".join(sentence.text for sentence in self.last_turn[start:end])

    def spans(self, trailing: int, longest: int) -> list[tuple[int, int]]:
        """Runs of sentences that could be the question: the latest first, and of those the longest."""
        count = len(self.last_turn)
        ends = range(count, max(count - trailing - 1, 0), -1)
        return [(start, end) for end in ends for start in range(max(end - longest, 0), end)]

    def before(self, start: int) -> list[str]:
        """The last turn's sentences before this one, without worked examples: questions and what answers them."""
        sentences, own_line = self.last_turn[:start], self.last_turn[start].line
        closing = self.last_turn[-1].text
        worked = set()
        for sentence, following in zip(sentences, self.last_turn[1:], strict=False):
            if _ASKS.search(sentence.text) and following.line < own_line:
                worked |= {sentence.line, following.line}
            if sentence.text == closing and _LABEL.fullmatch(closing) and sentence.line < own_line:
                worked.add(sentence.line)
        texts: list[str] = []
        for previous, sentence in zip([None, *sentences], sentences, strict=False):
            if sentence.line in worked:
                continue
            is_field = previous and previous.line == sentence.line and _LABEL.fullmatch(previous.text)
            if is_field and texts[-1] != closing:  # "Age: 2" means more than its halves
                texts[-1] += f" {sentence.text}"
            else:
                texts.append(sentence.text)
        return texts


def _sentences(text: str) -> list[Sentence]:
    """Split at line breaks and colons too, so that a label such as "Answer:" stands alone."""
    return [
        Sentence(part.strip(), number)
        for number, line in enumerate(text.splitlines())
        for sentence in sentencex.segment("en", line)
        for part in _AFTER_COLON.split(sentence)
        if part.strip()
    ]


@lru_cache(maxsize=16)
def _around_turns(tokenizer: Any, template: str) -> tuple[set[str], set[str]]:
    """What a chat template puts before the user's words, and after, from trial chats. `template` keys the cache."""
    openings, closings = set(), set()
    for roles in (["user"], ["system", "user"], ["user", "assistant", "user"]) if tokenizer.chat_template else ():
        chat = [{"role": role, "content": "CONTENT"} for role in roles]
        try:
            text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
        except TemplateError:  # some templates have no system role
            continue
        between = [part.strip() for part in _NO_THOUGHTS.sub("", text).split("CONTENT")]
        if len(between) == len(roles) + 1:
            openings |= {between[at] for at, role in enumerate(roles) if role == "user"}
            closings |= {between[at + 1] for at, role in enumerate(roles) if role == "user"}
    return openings, closings


def template_marks(tokenizer: Any) -> list[str]:
    """Whatever could end a turn or open one: added tokens, and marks in plain text such as [INST] or USER:."""
    plain = _MARK.findall(" ".join(set.union(*_around_turns(tokenizer, str(tokenizer.chat_template)))))
    marks = {*tokenizer.get_added_vocab(), *tokenizer.all_special_tokens, *plain}
    return sorted(mark for mark in marks if len(mark) > 1 and mark.split() == [mark])


def _user_turns(tokenizer: Any, text: str) -> list[re.Match]:
    openings, closings = _around_turns(tokenizer, str(tokenizer.chat_template))
    opening, closing = (
        "|".join(map(re.escape, sorted(marks - {""}, key=len, reverse=True))) for marks in (openings, closings)
    )
    if not opening or not closing:
        return []
    # In some templates, one opening also starts a system prompt; the last opening before the closing counts.
    return list(re.finditer(rf"(?s)(?:{opening})((?:(?!{opening}).)*?)(?:{closing}|\Z)", text))


def last_turn_start(tokenizer: Any, text: str) -> int:
    """Where the user's last words begin in a decoded chat; 0 in plain text."""
    return next((turn.end(1) - len(turn[1].lstrip()) for turn in _user_turns(tokenizer, text)[::-1]), 0)


def read_prompt(tokenizer: Any, ids: list[int]) -> Prompt:
    text = _NO_THOUGHTS.sub("", tokenizer.decode(ids))
    found = _user_turns(tokenizer, text)
    turns = [turn[1] for turn in found] or [text]
    if found and (reply := text[found[-1].end() :].strip()):  # the model is to go on with its own words
        turns.append(reply)
    for token in set(ids).intersection(tokenizer.all_special_ids):
        mark = re.escape(tokenizer.decode([token]))
        # Another model's template names a role after a special token; that is a label like any other.
        turns = [re.sub(mark, "\n", re.sub(rf"{mark}(\w+)\n", r"\n\1:\n", turn)) for turn in turns]
    last = _sentences(turns[-1])[-MOST_SENTENCES:]
    earlier = [sentence.text for turn in turns[:-1] for sentence in _sentences(turn)]
    exchanges = [(turn[1], text[turn.end() : following.start()]) for turn, following in itertools.pairwise(found)]
    previous = "\n".join(" ".join(part.split()) for exchange in exchanges[-EXCHANGES:] for part in exchange).strip()
    return Prompt(tokenizer.decode(ids, skip_special_tokens=True), last, earlier[-MOST_SENTENCES:], previous)
