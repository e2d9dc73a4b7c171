"""Diagnose a memory from one batch of reads: the symptoms first, then the causes that explain them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from kvmem.diagnosis import metrics
from kvmem.diagnosis.inputs import Sample, checked
from kvmem.diagnosis.report import Finding, Report
from kvmem.memory.addressing import dot_scores

MIN_READS = 32
FLAT = 0.08  # nats below uniform attention; normal scores of std 0.4 reach this
ONE_SLOT = 0.9  # share of reads; skewed but legitimate usage stays below it
CONSTANT = 0.98  # query cosine
SAME = 0.05  # distance ÷ length, under which keys or values count as equal
OVERSIZED = 4.0  # a key's length ÷ the median key's
CROWDED = 3  # labels a slot, both counted by the exponential of their entropy
EXPERIMENT_READS, LABEL_READS = 2048, 50_000


@dataclass
class Addressing:
    """What attention does over a sample."""

    winners: Tensor  # [n]
    usage: Tensor  # [slots], share of reads won
    entropy: float
    spread: float  # of scores across slots

    @classmethod
    def of(cls, sample: Sample) -> Addressing:
        winners, entropy, spread = [], 0.0, 0.0
        for scores in map(sample.scores, sample.chunks()):
            best, winner = scores.max(-1)
            scores = scores - best[:, None]
            weights = scores.clamp_min(-60).exp()  # lower scores weigh nothing, and subnormal numbers are slow
            total = weights.sum(-1)
            entropy += float((total.log() - (weights * scores.clamp_min(-60)).sum(-1) / total).sum())
            spread += float((scores - scores.mean(-1, keepdim=True)).norm(dim=-1).sum()) / sample.num_slots**0.5
            winners.append(winner)
        won, n = torch.cat(winners), len(sample.rows)
        return cls(won, won.bincount(minlength=sample.num_slots) / n, entropy / n, spread / n)

    @property
    def selectivity(self) -> float:
        return max(math.log(len(self.usage)) - self.entropy, 0.0)

    @property
    def top_share(self) -> float:
        return float(self.usage.max())

    @property
    def slots_used(self) -> int:
        return int(self.usage.count_nonzero())


def _experiment(action: str, before: Sample, **changes: Tensor) -> str:
    old, new = Addressing.of(before), Addressing.of(replace(before, **changes))
    return (
        f"{action} took entropy from {old.entropy:.3f} to {new.entropy:.3f}, slots used from {old.slots_used} to "
        f"{new.slots_used}, and the top slot's share from {old.top_share:.0%} to {new.top_share:.0%}"
    )


def _rescaled(sample: Sample, rows: Tensor) -> Tensor:
    """These rows, scaled so that their scores have a spread of 3."""
    return rows * (3 / max(Addressing.of(replace(sample, rows=rows)).spread, 1e-30))


def _twin_share(sample: Sample, keys: Tensor) -> float:
    """The share of keys that have a near copy, which these queries cannot tell from them."""
    picks = torch.arange(0, len(keys), math.ceil(len(keys) / 256))
    centred = keys - keys.mean(0)
    distance, nearest = torch.cdist(centred[picks], centred).scatter(1, picks[:, None], torch.inf).min(1)
    gaps = sample.rows[:256].double() @ (keys[picks] - keys[nearest]).T / keys.shape[1] ** 0.5
    # Many keys in few dimensions have near neighbours by chance; so do distinct keys under a large shared bias.
    chance = centred[picks].norm(dim=-1) * len(keys) ** (-2 / max(keys.shape[1] - 1, 1))
    return float(((distance <= SAME * chance) & (gaps.abs().mean(0) < 0.1)).double().mean())


def _cause_faults(small: Sample, keys: Tensor, seen: Addressing, numbers: dict[str, float]) -> Iterator[Finding]:
    """Alike queries or keys are faults only if attention suffers: a shared offset alone can be harmless."""
    flat, single, rows = seen.selectivity < FLAT, seen.top_share >= ONE_SLOT, small.rows
    narrow = seen.slots_used <= max(2, min(small.num_slots, len(rows)) // 4) or seen.top_share > 0.6
    cosine, spread = numbers["query_cosine"], numbers["key_spread"]
    if (cosine > CONSTANT and (flat or narrow)) or numbers["query_spread"] == 0:
        test = _experiment("centring and rescaling the queries", small, rows=_rescaled(small, rows - rows.mean(0)))
        yield Finding("constant_queries", "mean query cosine", cosine, f"under {CONSTANT}", test)
    if spread < SAME and (flat or (single and spread < SAME / 50)):
        apart = F.normalize(keys - keys.mean(0), dim=-1) * keys.norm(dim=-1, keepdim=True)
        test = _experiment("moving the keys apart", small, keys=apart)
        yield Finding("identical_keys", "key length after centring ÷ before", spread, f"over {SAME}", test)
    elif (twins := _twin_share(small, keys)) > 0.5:
        yield Finding("identical_keys", "share of keys with a near copy", twins, "under 0.5")


def _oversized_key(small: Sample, keys: Tensor, seen: Addressing) -> Finding | None:
    """Such a key wins every query that points its way, which may be only half of them."""
    offsets = keys - keys.median(0).values
    lengths, slot = offsets.norm(dim=-1), int(seen.usage.argmax())
    ratio = float(lengths[slot] / lengths.median().clamp_min(1e-300))
    if ratio <= OVERSIZED or seen.top_share <= 0.3 or lengths[slot] <= 3 * lengths.topk(2).values[1]:
        return None
    test = _experiment("giving all keys one length", small, keys=F.normalize(offsets, dim=-1) * lengths.median())
    measure = f"slot {slot} wins {seen.top_share:.0%} of reads; its key's length ÷ the median"
    return Finding("single_slot", measure, ratio, f"under {OVERSIZED:.0f}", test)


def _score_faults(small: Sample, seen: Addressing, numbers: dict[str, float]) -> Iterator[Finding]:
    rows, explained = small.rows, False
    if small.labels is not None and numbers["label_alignment"] > 0.5:  # labels as lopsided as the usage explain it
        explained = int(small.labels.bincount().max()) / len(small.labels) >= seen.top_share - 0.1
    if seen.selectivity < FLAT:
        test = _experiment("rescaling the scores to a spread of 3", small, rows=_rescaled(small, rows))
        yield Finding("flat_scores", "nats below uniform attention", seen.selectivity, f"over {FLAT}", test)
    elif small.keys is not None and (finding := _oversized_key(small, small.keys, seen)):
        yield finding
    elif seen.top_share >= ONE_SLOT and not explained:
        centred = "scores" if small.keys is None else "queries"
        test = _experiment(f"centring the {centred}", small, rows=rows - rows.mean(0))
        measure = f"share of reads won by slot {int(seen.usage.argmax())}"
        yield Finding("single_slot", measure, seen.top_share, f"under {ONE_SLOT}", test)


def _judge_labels(labels: Tensor, winners: Tensor, report: Report) -> None:
    picks = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))[:LABEL_READS]
    labels, winners = labels[picks], winners[picks]
    information, shuffled = metrics.mutual_information(labels, winners), metrics.shuffled_information(labels, winners)
    chance, noise = float(shuffled.mean()), float(shuffled.std())
    room = min(metrics.class_entropy(labels), metrics.class_entropy(winners)) - chance
    alignment = (information - chance) / max(room, 1e-6)
    report.metrics.update(label_information=information, label_information_shuffled=chance, label_alignment=alignment)
    # A few slots can beat shuffled labels and still be unable to tell most labels apart, while others lie idle.
    crowding = math.exp(metrics.class_entropy(labels) - metrics.class_entropy(winners))
    if crowding > CROWDED and 1 < len(winners.unique()) <= report.metrics["slots"] / 4:
        report.findings.append(Finding("label_blind", "labels for each slot in use", crowding, f"under {CROWDED}"))
        return
    if len(labels.unique()) > 1 and len(winners.unique()) == 1:
        blind = True
    elif alignment < 0.5 and room < max(8 * noise, 1e-6) or room < 1e-6:
        report.doubts.append("labels: too few reads share a slot or a label to tell them from shuffled ones")
        return
    else:
        blind = information - chance < max(3.5 * noise, 0.01 * room) and alignment < 0.5
    if blind:
        healthy = f"clearly over {chance:.4g}, which shuffled labels give"
        report.findings.append(Finding("label_blind", "label–slot mutual information", information, healthy))


def diagnose(
    queries: Any = None,
    keys: Any = None,
    values: Any = None,
    labels: Any = None,
    *,
    scores: Any = None,
    mask: Any = None,
) -> Report:
    """Name what is wrong with a slot memory, root cause first.

    Give `queries` [..., d] and `keys` [slots, d], which are scored as q·k / √d, or pre-softmax `scores` [..., slots].
    `values` [slots, e], `labels` [...] and `mask` [...] (false for padding) are optional. Torch or NumPy.
    """
    sample = checked(queries, keys, scores, values, labels, mask)
    seen, small = Addressing.of(sample), sample.thinned(EXPERIMENT_READS)
    margins = torch.cat([metrics.margin(small.scores(chunk)) for chunk in small.chunks()])
    numbers = {
        "reads": len(sample.rows),
        "slots": sample.num_slots,
        "attn_entropy_mean": seen.entropy,
        "uniform_entropy": math.log(sample.num_slots),
        "score_spread": seen.spread,
        "score_margin": float(margins.mean()),
        "slots_used": seen.slots_used,
        "top_slot_share": seen.top_share,
    }
    report = Report([], numbers, series={"usage": seen.usage, "margins": margins})
    if sample.keys is not None:
        for name, vectors in {"query": small.rows, "key": sample.keys}.items():
            numbers[f"{name}_cosine"] = metrics.pair_cosine(vectors)
            numbers[f"{name}_spread"] = metrics.relative_spread(vectors)
    if len(sample.rows) < MIN_READS:
        report.doubts.append(f"{len(sample.rows)} reads are too few; give at least {MIN_READS}")
        return report
    if sample.labels is not None:
        _judge_labels(sample.labels, seen.winners, report)
        shown = sample.labels < 64
        report.series["label_slot"] = metrics.contingency(sample.labels[shown], seen.winners[shown], sample.num_slots)
    report.findings += _score_faults(small, seen, numbers)
    if sample.keys is not None:
        report.findings += _cause_faults(small, sample.keys, seen, numbers)
    if sample.values is not None:
        spread = numbers["value_spread"] = metrics.relative_spread(sample.values)
        if spread < SAME:
            report.findings.append(
                Finding("identical_values", "value length after centring ÷ before", spread, f"over {SAME}")
            )
    if sample.keys is not None and numbers["key_cosine"] > 0.9 and "identical_keys" not in report.codes:
        rows, keys = small.rows[:256].double(), sample.keys
        change = (dot_scores(rows, keys).softmax(-1) - dot_scores(rows, keys - keys.mean(0)).softmax(-1)).abs().max()
        report.notes.append(
            f"Ruled out: the keys look alike (cosine {numbers['key_cosine']:.3f}) through a shared bias, "
            f"but dropping it changes no attention weight by more than {change:.0e}."
        )
    return replace(report)  # sorts the findings
