"""One head's reads in one shape, and what its addressing does over them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor

from kvmem.memory.addressing import dot_scores

CHUNK = 2**19  # scores held at a time: bounds memory, and fits a processor's cache
Form = Literal["queries", "scores", "weights", "choices"]


class NotFinite(ValueError):
    """To `diagnose` this is bad input, and to `watch` a finding."""


def finite(name: str, tensor: Tensor, masked: bool = False) -> Tensor:
    """On the CPU, in at least float32. With `masked`, −∞ may stand for a slot that cannot be read."""
    tensor = tensor.cpu().to(torch.float64 if tensor.dtype == torch.float64 else torch.float32)
    least, most = map(float, tensor.aminmax())
    if not most < math.inf or not (masked or least > -math.inf):
        raise NotFinite(f"{name} holds NaN or infinity")
    return tensor


@dataclass
class Sample:
    """`rows` are queries [n, d], scores or weights [n, slots], or choices [n, k]. Padding is gone."""

    form: Form
    rows: Tensor
    num_slots: int
    shape: tuple[int, ...]  # in which the reads were given
    index: Tensor  # [n], each read's place in that shape
    keys: Tensor | None = None  # [slots, d]
    values: Tensor | None = None  # [banks, slots, e]
    labels: Tensor | None = None  # [n]
    usable: Tensor | None = None  # [slots], false where every read is masked
    top_k: int | None = None  # None for soft attention
    temperature: float = 1.0
    distance: bool = False
    product: bool = False
    per_example: bool = False  # slots mean something else in each run of `shape[-1]` reads
    directions: float = math.inf  # along which the queries vary, where each example has its own keys
    is_head: bool = False
    note: str = ""

    @cached_property
    def centred_keys(self) -> Tensor:
        """What all keys share cannot change a softmax, but it can drown the rest in rounding."""
        assert self.keys is not None
        keys = finite("keys", self.keys)
        return keys - keys.mean(0)

    def scores(self) -> Iterator[Tensor]:
        """A few reads at a time, with −∞ for masked slots."""
        for part in self.rows.split(max(CHUNK // max(self.num_slots, self.rows.shape[1]), 4)):
            part = finite(self.form, part, masked=self.form == "scores")
            if self.keys is None:
                scores = part.log() if self.form == "weights" else part
            elif self.distance:
                part = part - self.keys.to(part).mean(0)
                scores = -torch.cdist(part, self.centred_keys.to(part.dtype)).square()
            else:
                scores = dot_scores(part, self.centred_keys.to(part.dtype))
            scores = scores if self.temperature == 1 else scores / self.temperature
            yield scores if self.usable is None else scores.masked_fill(~self.usable, -torch.inf)

    def taking(self, kept: Tensor) -> Sample:
        labels = None if self.labels is None else self.labels[kept]
        return replace(self, rows=self.rows[kept.to(self.rows.device)], index=self.index[kept], labels=labels)

    def thinned(self, most: int) -> Sample:
        """At most this many reads, drawn from a private random stream."""
        picks = torch.randint(len(self.rows), (most,), generator=torch.Generator().manual_seed(0)).unique()
        return self if len(self.rows) <= most else self.taking(picks)

    def joins(self, other: Sample) -> bool:
        layouts = [(each.form, each.top_k, each.labels is None) for each in (self, other)]
        may_grow = self.form in ("scores", "weights") and self.shape[-1] != self.num_slots  # unlike a sequence
        fits = self.rows.shape[1] == other.rows.shape[1] or (may_grow and other.num_slots < self.num_slots)
        return layouts[0] == layouts[1] and fits and (not self.per_example or self.shape[1:] == other.shape[1:])

    def widened(self, width: int) -> Tensor:
        """The rows, with the slots that did not exist yet masked."""
        missing = width - self.rows.shape[1]
        fill = 0.0 if self.form == "weights" else -torch.inf
        return torch.nn.functional.pad(self.rows.float(), (0, missing), value=fill) if missing else self.rows


def joined(samples: list[Sample]) -> Sample:
    """The reads of several steps as one batch, against the last step's keys. Those of another layout are left out."""
    last = samples[-1]
    samples = [sample for sample in samples if last.joins(sample)]
    sizes = torch.tensor([math.prod(sample.shape) for sample in samples])
    starts = (sizes.cumsum(0) - sizes).repeat_interleave(torch.tensor([len(sample.rows) for sample in samples]))
    rest = last.shape[1:] if all(sample.shape[1:] == last.shape[1:] for sample in samples) else ()
    return replace(
        last,
        rows=torch.cat([sample.widened(last.rows.shape[1]) for sample in samples]),
        shape=(int(sizes.sum()) // math.prod(rest), *rest),
        index=torch.cat([sample.index for sample in samples]) + starts,
        labels=None if last.labels is None else torch.cat([s.labels for s in samples if s.labels is not None]),
    )


@dataclass
class Addressing:
    """The first fields have an entry a read, and the last three an entry a slot."""

    winners: Tensor
    entropies: Tensor
    top_weights: Tensor
    spreads: Tensor  # of scores across slots
    options: Tensor  # slots that were not masked
    first: Tensor  # the lowest and highest of those
    last: Tensor
    load: Tensor  # how often it was among a read's picks
    mass: Tensor  # the sum of its weights
    ever_open: Tensor

    @classmethod
    def of(cls, sample: Sample) -> Addressing:
        size, n = sample.num_slots, len(sample.rows)
        if sample.form == "choices":
            picks, zeros = sample.rows.cpu(), torch.zeros(n)
            load = picks[picks >= 0].bincount(minlength=size)
            usable = torch.ones(size, dtype=torch.bool) if sample.usable is None else sample.usable
            return cls(picks[:, 0], zeros, zeros + 1, zeros, zeros + size, zeros, zeros + size - 1, load, load, usable)
        # All is allocated ahead: small results kept between large chunks would stop the heap from reusing their space.
        per_read = [torch.zeros(n, dtype=kind) for kind in [torch.long] + [torch.float32] * 3 + [torch.long] * 3]
        load, mass, ever_open = (torch.zeros(size, dtype=kind) for kind in (torch.long, torch.float32, torch.bool))
        done = 0
        for scores in sample.scores():
            best, winner = scores.max(-1)
            options, first, last = (torch.full_like(winner, count) for count in (size, 0, size - 1))
            scores = scores - best[:, None].nan_to_num(neginf=0)
            if scores.amin().isneginf():
                is_open = scores.isfinite()
                options, first = is_open.sum(-1).clamp(min=1), is_open.byte().argmax(-1)
                last = last - is_open.flip(-1).byte().argmax(-1)
                ever_open |= is_open.any(0)
                mean = scores.nan_to_num(neginf=0).sum(-1) / options
                deviations = (scores - mean[:, None]).nan_to_num(neginf=0)
            else:
                ever_open[:], deviations = True, scores - scores.mean(-1, keepdim=True)
            picks = winner
            if (sample.top_k or 1) > 1:
                top = scores.topk(sample.top_k or 1)
                picks = top.indices[top.values.isfinite()]
            load.index_add_(0, picks, torch.ones_like(picks))
            scores = scores.clamp_min(-60)  # lower scores weigh nothing, and subnormal numbers are slow
            weights = scores.exp()
            total = weights.sum(-1)
            mass += (1 / total) @ weights
            entropy = total.log() - (weights * scores).sum(-1) / total
            found = winner, entropy, 1 / total, deviations.norm(dim=-1) / options.sqrt(), options, first, last
            for column, part in zip(per_read, found, strict=True):
                column[done : done + len(winner)] = part
            done += len(winner)
        return cls(*per_read, load=load, mass=mass, ever_open=ever_open)  # type: ignore[misc]

    @cached_property
    def had_choice(self) -> Tensor:
        """A read with one slot to choose from, such as a sequence's first, says nothing about addressing."""
        return self.options > 1 if (self.options > 1).any() else self.options > 0

    @cached_property
    def selectivities(self) -> Tensor:
        """Nats below uniform attention over the slots that each read could reach."""
        return (self.options.log() - self.entropies).clamp(min=0)

    @property
    def selectivity(self) -> float:
        return float(self.selectivities[self.had_choice].mean())

    @property
    def entropy(self) -> float:
        return float(self.entropies.double().mean())

    @property
    def spread(self) -> float:
        return float(self.spreads.mean())

    @cached_property
    def usage(self) -> Tensor:
        """The share of reads that each slot wins."""
        winners = self.winners[self.had_choice]
        return winners.bincount(minlength=len(self.load)) / len(winners)

    @property
    def top_share(self) -> float:
        return float(self.usage.max())

    @property
    def slots_used(self) -> int:
        return int(self.load.count_nonzero())

    def by_group(self, groups: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For each group of reads: how many it has, the share that its top slot wins, and the slots that win any."""
        groups = groups[self.had_choice].unique(return_inverse=True)[1]
        pairs, wins = (groups * len(self.load) + self.winners[self.had_choice]).unique(return_counts=True)
        owners, reads = pairs // len(self.load), groups.bincount()
        return reads, torch.zeros_like(reads).scatter_reduce(0, owners, wins, "amax") / reads, owners.bincount()


def product_choices(scores: Tensor, top_k: int) -> Tensor:
    """Sub-key scores [..., 2, n] → the best `top_k` of the n² slots."""
    best = finite("scores", scores).topk(min(top_k, scores.shape[-1]))
    (row_scores, column_scores), (rows, columns) = best.values.unbind(-2), best.indices.unbind(-2)
    chosen = (row_scores[..., None] + column_scores[..., None, :]).flatten(-2).topk(top_k).indices
    return (rows[..., None] * scores.shape[-1] + columns[..., None, :]).flatten(-2).gather(-1, chosen)
