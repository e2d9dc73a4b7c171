"""Faults of queries and keys, and the experiments that test a cause by removing it."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from kvmem.diagnosis import metrics
from kvmem.diagnosis.reads import Addressing, Sample, finite
from kvmem.diagnosis.report import Finding, Report
from kvmem.diagnosis.usage import FLAT, ONE_SLOT
from kvmem.memory.addressing import dot_scores

CONSTANT = 0.98  # query cosine
SAME = 0.05  # distance ÷ length, under which keys or values count as equal
OVERSIZED = 4.0  # a key's length ÷ the median key's
MOST_VECTORS = 2**14  # of a bank, in a measure of its spread


def some(vectors: Tensor) -> Tensor:
    return vectors[:: math.ceil(len(vectors) / MOST_VECTORS)]


def experiment(action: str, before: Sample, after: Sample) -> str:
    old, new = Addressing.of(before), Addressing.of(after)
    return (
        f"{action} took entropy from {old.entropy:.3f} to {new.entropy:.3f}, slots used from {old.slots_used} to "
        f"{new.slots_used}, and the top slot's share from {old.top_share:.0%} to {new.top_share:.0%}"
    )


def rescaled(sample: Sample) -> Sample:
    """With scores that have a spread of 3."""
    return replace(sample, temperature=sample.temperature * max(Addressing.of(sample).spread, 1e-30) / 3)


def centred(sample: Sample) -> Sample:
    """Without what all reads share: the mean query, or each slot's mean score."""
    if sample.keys is not None:
        rows = finite("queries", sample.rows)
        middle = sample.keys.to(rows).mean(0) if sample.distance else 0
        return replace(sample, rows=rows - rows.mean(0) + middle)
    scores = torch.cat(list(sample.scores()))
    means = scores.nan_to_num(neginf=torch.nan).nanmean(0).nan_to_num()
    return replace(sample, form="scores", rows=scores - means, temperature=1.0)


def _twin_share(rows: Tensor, keys: Tensor) -> float:
    """The share of centred keys that have a near copy, which these queries cannot tell from them."""
    picks = torch.arange(0, len(keys), math.ceil(len(keys) / min(256, max(2**24 // len(keys), 8))))
    distances = torch.cdist(keys[picks], keys, compute_mode="donot_use_mm_for_euclid_dist")
    distance, nearest = distances.scatter_(1, picks[:, None], torch.inf).min(1)
    gaps = dot_scores(rows[:256].to(keys), keys[picks] - keys[nearest])
    # Many keys in few dimensions have near neighbours by chance; so do distinct keys under a large shared bias.
    chance = keys[picks].norm(dim=-1) * len(keys) ** (-2 / max(keys.shape[1] - 1, 1))
    return float(((distance <= SAME * chance) & (gaps.abs().mean(0) < 0.1)).double().mean())


def oversized_key(small: Sample, seen: Addressing) -> Finding | None:
    """Such a key wins every query that points its way, which may be only half of them."""
    if small.keys is None or small.distance or seen.top_share <= 0.3:
        return None
    offsets = small.centred_keys - some(small.centred_keys).median(0).values
    lengths, slot = offsets.norm(dim=-1), int(seen.usage.argmax())
    ratio = float(lengths[slot] / lengths.median().clamp_min(1e-30))
    if ratio <= OVERSIZED or lengths[slot] <= 3 * lengths.topk(2).values[1]:
        return None
    levelled = replace(small, keys=F.normalize(offsets, dim=-1) * lengths.median())
    measure = f"slot {slot} wins {seen.top_share:.0%} of reads; its key's length ÷ the median"
    test = experiment("giving all keys one length", small, levelled)
    return Finding("single_slot", measure, ratio, f"under {OVERSIZED:.0f}", test)


def cause_faults(small: Sample, keys: Tensor, seen: Addressing, report: Report) -> Iterator[Finding]:
    """Alike queries or keys are faults only if addressing suffers: a shared offset alone can be harmless."""
    flat, single = small.top_k is None and seen.selectivity < FLAT, seen.top_share >= ONE_SLOT
    narrow = seen.slots_used <= max(2, min(report.metrics["slots"], len(small.rows)) // 4) or seen.top_share > 0.6
    cosine, spread = report.metrics["query_cosine"], report.metrics["key_spread"]
    if (cosine > CONSTANT and (flat or narrow)) or report.metrics["query_spread"] == 0:
        test = experiment("centring and rescaling the queries", small, rescaled(centred(small)))
        report.series["queries"] = small.rows[:12].cpu().float()
        yield Finding("constant_queries", "mean query cosine", cosine, f"under {CONSTANT}", test)
    real = small.centred_keys if small.usable is None else small.centred_keys[small.usable]
    if spread < SAME and (flat or (single and spread < SAME / 50)):
        apart = F.normalize(small.centred_keys, dim=-1) * keys.norm(dim=-1, keepdim=True)
        test = experiment("moving the keys apart", small, replace(small, keys=apart))
        report.series["keys"] = keys[:12].float()
        yield Finding("identical_keys", "key length after centring ÷ before", spread, f"over {SAME}", test)
    elif not small.distance and (twins := _twin_share(small.rows.cpu() / small.temperature, real)) > 0.5:
        yield Finding("identical_keys", "share of keys with a near copy", twins, "under 0.5")
    elif report.metrics["key_cosine"] > 0.9 and not small.distance:
        rows, keys = small.rows[:256].cpu().double() / small.temperature, some(keys).double()
        change = (dot_scores(rows, keys).softmax(-1) - dot_scores(rows, keys - keys.mean(0)).softmax(-1)).abs().max()
        report.notes.append(
            f"Ruled out: the keys look alike (cosine {report.metrics['key_cosine']:.3f}) through a shared bias, "
            f"but dropping it changes no attention weight by more than {change:.0e}."
        )


def judge_values(values: Tensor, report: Report) -> None:
    """For values [banks, slots, e]. Of several banks, the middling one counts."""
    spreads = torch.tensor([metrics.relative_spread(finite("values", some(bank))) for bank in values[:256]])
    spread = report.metrics["value_spread"] = float(spreads.median())
    if spread < SAME:
        measure = "value length after centring ÷ before"
        report.findings.append(Finding("identical_values", measure, spread, f"over {SAME}"))
        report.series["values"] = values[0, :12].cpu().float()
