"""Make a slot of each fact, and say what became of it."""

import re
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from tqdm import tqdm

from kvmem.facts.fact import Fact
from kvmem.facts.guessing import Guesser
from kvmem.facts.slots import Slot
from kvmem.facts.text import folded
from kvmem.facts.values import fit_values
from kvmem.lm.hardware import fast_products
from kvmem.lm.packing import in_packs
from kvmem.lm.scoring import end_tokens

MAX_PROMPT_TOKENS = 256
MAX_ANSWER_TOKENS = 256
SHORT_CONTEXT = 2  # tokens of a prompt. At the last layer a value outweighs the state, so more seldom changes it
CERTAIN = 0.69  # nats; below ln 2, every token of the answer is the likeliest


@dataclass(repr=False)
class Taught:
    """What `teach` did. A fact in `failed` is not stored, and any earlier answer to its prompt remains."""

    learnt: list[Fact] = field(default_factory=list)
    failed: list[Fact] = field(default_factory=list)
    reasons: dict[str, str] = field(default_factory=dict)  # by the prompt of a failed fact
    replaced: list[Fact] = field(default_factory=list)  # the old facts
    conflicts: list[tuple[Fact, Fact]] = field(default_factory=list)  # (new, old): a rewording with another answer
    skipped: list[str] = field(default_factory=list)

    def __repr__(self) -> str:
        lines = [f"Learnt {len(self.learnt)} of {len(self.learnt) + len(self.failed)} facts."]
        lines += [f"Not learnt: {_arrow(fact)}, because {self.reasons[fact.prompt]}." for fact in self.failed]
        lines += [f"Replaced: {_arrow(fact)}" for fact in self.replaced]
        lines += [f"Conflict: {_arrow(new)} rewords {_arrow(old)}" for new, old in self.conflicts]
        if self.conflicts:
            lines.append("Until you forget one, or distinguish them, their rewordings may go unanswered.")
        return "\n".join(lines + [f"Skipped: {problem}" for problem in self.skipped])


def _arrow(fact: Fact) -> str:
    return f"{fact.prompt!r} → {fact.answer!r}"


def answer_tokens(tokenizer: Any, answer: str) -> list[int]:
    return tokenizer(" " + answer, add_special_tokens=False).input_ids


def unteachable(model: Any, tokenizer: Any, fact: Fact) -> str:
    """Why this model cannot take this fact; or nothing."""
    prompt, answer = tokenizer(fact.prompt).input_ids, answer_tokens(tokenizer, fact.answer)
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None) or float("inf")
    for name, length, limit in [
        ("answer", len(answer), MAX_ANSWER_TOKENS),
        ("prompt", len(prompt), MAX_PROMPT_TOKENS),
        ("prompt with its answer", len(prompt) + len(answer), positions - 2),
    ]:
        if length > limit:
            return f"the {name} of {fact.prompt[:60]!r} has {length} tokens; the limit is {limit}"
    if max(prompt + answer) >= model.get_input_embeddings().weight.shape[0]:
        return f"the tokenizer gives {fact.prompt[:60]!r} tokens that the model lacks, so it is another model's"
    return ""


def make_slots(
    model: Any, tokenizer: Any, layer: int, signs: Tensor, facts: list[Fact], context: int
) -> list[tuple[Slot, float]]:
    """Slots without keys, each with the nats that its answer still costs after its prompt's last `context` tokens."""
    ends = tokenizer.eos_token_id in end_tokens(model)
    end = tokenizer.eos_token_id if ends else tokenizer("\n", add_special_tokens=False).input_ids[-1]
    prompts = [tokenizer(fact.prompt).input_ids for fact in facts]
    answers = [(*answer_tokens(tokenizer, fact.answer), end) for fact in facts]
    tails, fitted = [ids[-context:] for ids in prompts], []
    packs = list(in_packs([len(ids) + len(answer) for ids, answer in zip(tails, answers, strict=True)]))
    with fast_products(model):
        guess = Guesser(model, signs.clone())
        for part in tqdm(packs, "teaching", unit="batch", delay=5, leave=False, disable=None):
            fitted += fit_values(model, layer, guess, tails[part], answers[part])
    made = []
    for fact, ids, tokens, (value, nats) in zip(facts, prompts, answers, fitted, strict=True):
        read_back = tokenizer.decode(ids, skip_special_tokens=True)  # some tokenizers normalise text
        prompt = fact.prompt if folded(read_back) == folded(fact.prompt) else read_back.strip()
        made.append((Slot(prompt, fact.answer, tokens, value), nats))
    return made


def why_not_learnt(model: Any, tokenizer: Any, slot: Slot, nats: float, said: str) -> str:
    spelt = tokenizer.decode(slot.tokens[:-1], skip_special_tokens=True).strip()
    if spelt != slot.answer:
        return f"the tokenizer turns the answer into {spelt!r}"
    if not nats < CERTAIN:
        return (
            f"no value at this layer made the answer likely (it costs {nats:.1f} nats); try attaching at a lower layer"
        )
    settings = model.generation_config.to_diff_dict()
    blamed = [name for name in settings if re.search("penalty|suppress|bad_words|ngram|min_|forced|bias|stop", name)]
    hint = f"; the model's generation_config sets {', '.join(blamed)}" if blamed else ""
    return f"its value is right, but generation gave {said!r}{hint}"
