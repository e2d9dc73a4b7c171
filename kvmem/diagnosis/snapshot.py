"""Diagnose a memory from one batch of reads: the symptoms first, then the causes that explain them."""

import math
from dataclasses import replace
from typing import Any

import torch

from kvmem.diagnosis import causes, metrics, usage
from kvmem.diagnosis.inputs import Given
from kvmem.diagnosis.labels import judge_labels
from kvmem.diagnosis.reads import Addressing, Sample, finite
from kvmem.diagnosis.report import Finding, Report, of_heads

EXPERIMENT_READS, EXPERIMENT_SCORES = 2048, 2**25
SHOWN = 64  # labels, and the most slots that a figure shows one by one


def _measured(sample: Sample, small: Sample, seen: Addressing) -> Report:
    numbers: dict[str, float] = {"reads": len(sample.rows), "slots": sample.num_slots}
    numbers |= {"slots_used": seen.slots_used, "top_slot_share": seen.top_share}
    series: dict[str, Any] = {"usage": seen.load / seen.load.sum()}
    if sample.form != "choices":
        margins = torch.tensor([gap for scores in small.scores() for gap in metrics.margin(scores).tolist()])
        margins = margins[margins.isfinite()]
        numbers |= {"attn_entropy_mean": seen.entropy, "uniform_entropy": float(seen.options.double().log().mean())}
        numbers |= {"score_spread": seen.spread, "score_margin": float(margins.mean().nan_to_num())}
        if sample.top_k is None:
            series["selectivity"] = causes.some(seen.selectivities[seen.had_choice]), usage.FLAT
    if sample.keys is not None:
        keys = sample.keys if sample.usable is None else sample.keys.cpu()[sample.usable]
        for name, vectors in {"query": small.rows, "key": causes.some(keys)}.items():
            numbers[f"{name}_cosine"] = metrics.pair_cosine(vectors)
            numbers[f"{name}_spread"] = metrics.relative_spread(vectors)
    return Report([], numbers, notes=[sample.note] if sample.note else [], series=series)


def _symptom(sample: Sample, small: Sample, seen: Addressing, report: Report) -> Finding | None:
    """Uniform attention or a single slot, with what removing its likeliest cause does."""
    if finding := usage.flatness(sample, seen, report):
        test = causes.experiment("rescaling the scores to a spread of 3", small, causes.rescaled(small))
        return replace(finding, intervention=test)
    if finding := causes.oversized_key(small, seen):
        return finding
    if sample.labels is not None and report.metrics["label_alignment"] > 0.5:
        is_as_lopsided = int(sample.labels.bincount().max()) / len(sample.labels) >= seen.top_share - 0.1
        if is_as_lopsided:
            return None
    finding = usage.one_slot(sample, seen)
    if finding and sample.form in ("scores", "weights") and (small.rows.diff() < 0).all():
        report.doubts.append("every row is sorted, like a top-k's values; if it is that, give the indices as choices")
    if finding and sample.form != "choices" and not sample.per_example:
        action = f"centring the {'scores' if small.keys is None else 'queries'}"
        return replace(finding, intervention=causes.experiment(action, small, causes.centred(small)))
    return finding


def _judge_head(sample: Sample, needed: float) -> Report:
    if sample.labels is not None:
        sample = replace(sample, labels=sample.labels.unique(return_inverse=True)[1])
    seen = Addressing.of(sample)
    small = sample.thinned(min(EXPERIMENT_READS, max(EXPERIMENT_SCORES // sample.num_slots, usage.MIN_READS)))
    report = _measured(sample, small, seen)
    if len(sample.rows) < usage.MIN_READS or seen.ever_open.sum() < 2 and sample.usable is not None:
        report.doubts.append(
            f"{len(sample.rows)} reads of {int(seen.ever_open.sum())} slots are too few; give at least "
            f"{usage.MIN_READS} reads, of 2 slots or more"
        )
        return report
    if sample.labels is not None:
        judge_labels(sample.labels, seen.winners, report)
        needed, shown = min(needed, int(sample.labels.max()) + 1), sample.labels < SHOWN
        if sample.num_slots <= SHOWN**2:
            counts = metrics.contingency(sample.labels[shown], seen.winners[shown], sample.num_slots)
            report.series["label_slot"] = counts
    is_idle = seen.selectivity >= usage.FLAT and usage.idles(sample, seen, report)
    if not is_idle and (finding := _symptom(sample, small, seen, report)):
        report.findings.append(finding)
    is_sequence = is_idle or usage.is_causal(sample, seen)  # whose slots are tokens, and need not all be read
    is_explained = sample.top_k is None and bool(report.findings)
    if not is_sequence and not is_explained and (finding := usage.dead_slots(sample, seen, report, needed)):
        report.findings.append(finding)
    if sample.keys is not None:
        report.findings += causes.cause_faults(small, finite("keys", sample.keys), seen, report)
    if sample.values is not None:
        causes.judge_values(sample.values if sample.usable is None else sample.values.cpu()[:, sample.usable], report)
    if not (report.findings or sample.is_head or is_idle):
        usage.doubt_pooling(sample, seen, report)
    return replace(report, findings=[replace(finding, kind=usage.kind_of(sample)) for finding in report.findings])


def judge(samples: list[Sample], needed: float = math.inf) -> Report:
    """The report on a sample for each head. `needed` is how many slots there is a use for."""
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        reports = [_judge_head(sample, needed) for sample in samples]
    return of_heads(reports) if samples[0].is_head else reports[0]


def diagnose(
    queries: Any = None,
    keys: Any = None,
    values: Any = None,
    labels: Any = None,
    *,
    scores: Any = None,
    weights: Any = None,
    choices: Any = None,
    slots: int | None = None,
    top_k: int | None = None,
    heads: int | None = None,
    mask: Any = None,
    slot_mask: Any = None,
    temperature: float = 1.0,
    distance: bool = False,
    product: bool = False,
    per_example: bool = False,
) -> Report:
    """Name what is wrong with a slot memory, root cause first. Torch or NumPy.

    Give the reads in one form:
        queries [..., d] and keys [..., slots, d], scored as q·k / √d, or by `distance` with the nearest read
        scores [..., slots] before the softmax, or with `product` the sub-keys' scores [..., 2, sub-keys]
        weights [..., slots] after it
        choices [...], or [..., top_k], with the number of `slots`
    `top_k` says that only the best are read, `heads` which axis holds heads, and `per_example` that each example has
    slots of its own. `mask` [...] is false for padding, and `slot_mask` [..., slots] for slots that cannot be read.
    `values` [..., slots, e] and `labels` [...] allow more findings.
    """
    return judge(Given(**locals()).samples())
