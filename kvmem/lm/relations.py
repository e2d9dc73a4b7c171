"""Do two wordings ask the same thing about their subject? Judged in the model's own word embeddings."""

from collections.abc import Iterable
from operator import ne
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from kvmem.lm.wording import NEGATIONS, QUESTION_WORDS, RELATIONS, Wording, words
from kvmem.memory.addressing import cosine_scores

Frame = tuple[str, ...]
SHRINKAGE = 0.5  # of the within-relation covariance, which has few samples for its size
FALSE_ALARMS = 0.025  # the share of shipped pairs of different relations that pass the threshold
RIVAL_GAP = 0.35  # how much better each wording must fit its own nearest known relation than the other's
FAMILIAR = 0.45  # cosine with the nearest known relation
SYNONYM, UNRELATED = 0.8, 0.25  # cosines between two words


class RelationSpace:
    """A space in which rewordings are close and different questions are not.

    It is a linear discriminant fitted to the shipped wordings, so it depends on the model and on no taught fact.
    """

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self.embedding, self.tokenizer = model.get_input_embeddings(), tokenizer
        self.mean_token = self.embedding.weight.detach()[::16].double().mean(0).cpu()
        groups = [[tuple(w.lower() for w in words(text) if w != "X") for text in group] for group in RELATIONS]
        self.vocabularies = [{word for frame in group for word in frame} for group in groups]
        self.known: dict[str, Tensor] = {}
        self.known = {word: self._word(word) for word in set().union(*self.vocabularies)}
        bags = [torch.stack([self._bag(frame) for frame in group]) for group in groups]
        self.centre = torch.cat(bags).mean(0)
        means = torch.stack([bag.mean(0) for bag in bags]) - self.centre
        # By Woodbury's identity, whitening needs no matrix as wide as the model.
        _, spread, axes = torch.linalg.svd(torch.cat([bag - bag.mean(0) for bag in bags]), full_matrices=False)
        floor = SHRINKAGE * spread.square().sum() / len(self.centre) + 1e-12
        damping = 1 - (floor / (spread.square() + floor)).sqrt()

        def whiten(rows: Tensor) -> Tensor:
            return rows - (rows @ axes.T * damping) @ axes

        self.projection = whiten(torch.linalg.svd(whiten(means), full_matrices=False).Vh).T
        self.relations = F.normalize(means @ self.projection, dim=-1)
        keys = torch.stack([self.key(frame) for group in groups for frame in group])
        labels = torch.arange(len(groups)).repeat_interleave(torch.tensor([len(group) for group in groups]))
        self.threshold = float((keys @ keys.T)[labels[:, None] != labels].quantile(1 - FALSE_ALARMS))

    def _word(self, word: str) -> Tensor:
        if word in self.known:
            return self.known[word]
        rows = self.embedding.weight.detach()[self.tokenizer(" " + word, add_special_tokens=False).input_ids]
        return F.normalize(F.normalize(rows.double().cpu() - self.mean_token, dim=-1).sum(0), dim=0)

    def _bag(self, frame: Iterable[str]) -> Tensor:
        vectors = [self._word(word) for word in frame] or [torch.zeros_like(self.mean_token)]
        return torch.stack(vectors).sum(0) / len(vectors) ** 0.5

    def key(self, frame: Frame) -> Tensor:
        """A unit vector."""
        return F.normalize((self._bag(frame) - self.centre) @ self.projection, dim=0)

    def objection(self, asked: Wording, taught: Wording) -> str:
        """Why two wordings with similar keys may still ask different things; empty if there is no reason."""
        frames = asked.frame, taught.frame
        if NEGATIONS.isdisjoint(asked.frame) != NEGATIONS.isdisjoint(taught.frame):
            return "one of them is negated"
        if {asked.lead, taught.lead} == {"to", "from"}:
            return "one says to and the other from"
        kinds = [{QUESTION_WORDS[word] for word in frame if word in QUESTION_WORDS} for frame in frames]
        if all(kinds) and kinds[0].isdisjoint(kinds[1]):
            return f"one asks {min(kinds[0])} and the other {min(kinds[1])}"
        fits = torch.stack([self.key(frame) for frame in frames]) @ self.relations.T  # [2, relations]
        if (fits.amax(1) - fits.gather(1, fits.argmax(1).flip(0)[:, None])[:, 0]).min() > RIVAL_GAP:
            return "they are closer to two different known kinds of question"
        # One word added, dropped or swapped changes the question when it is in a noun phrase ("the former capital"),
        # and may do so anywhere in an unfamiliar kind of question ("import", "export"), or as the only change
        # to an unrelated word ("live", "work").
        differing = sorted(asked.content ^ taught.content)
        minimal = len(asked.content - taught.content) <= 1 and len(taught.content - asked.content) <= 1
        telling = (asked.nouns | taught.nouns).issuperset(differing) or float(fits.max()) < FAMILIAR
        swapped = len(asked.frame) == len(taught.frame) and sum(map(ne, *frames)) == 1 and len(differing) == 2
        telling = telling or swapped and self._cosine(differing) < UNRELATED
        if differing and minimal and telling and not self._interchangeable(differing, fits):
            return f"they differ in {' and '.join(map(repr, differing))}"
        return ""

    def _interchangeable(self, differing: list[str], fits: Tensor) -> bool:
        if any(self.vocabularies[relation].issuperset(differing) for relation in fits.argmax(1).tolist()):
            return True
        return len(differing) == 2 and self._cosine(differing) > SYNONYM

    def _cosine(self, pair: list[str]) -> float:
        vectors = torch.stack([self._word(word) for word in pair]) @ self.projection
        return float(cosine_scores(vectors, vectors)[0, 1])
