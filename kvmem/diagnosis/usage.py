"""Symptoms in how reads spread over slots: uniform attention, one slot for everything, and slots that nothing reads."""

import math

import torch

from kvmem.diagnosis.metrics import entropy
from kvmem.diagnosis.reads import Addressing, Sample
from kvmem.diagnosis.report import Finding, Report

MIN_READS = 32
FLAT = 0.08  # nats below uniform attention; normal scores of std 0.4 reach this
MOSTLY = 0.7  # share of reads that may be uniform
ONE_SLOT = 0.9  # share of reads; skewed but legitimate usage stays below it
EXAMPLE_READS = 8  # with fewer, one slot can win a whole example by chance
LOCKED, IDLE = 0.05, 0.3  # the most weight that any read moves off the first token: under one it is stuck
NEW_SLOTS = 0.1  # share of reads that found a slot of their own, from which more reads would find many more
CLOSE_CALL = 1.1  # × the least live share
# Kind → (the share of an even load under which a slot is dead, the least share of slots that must live). An expert is
# too costly to leave idle, while product keys are cheap, and good ones use a minority of their pairs.
LIVING = {"router": (0.15, 0.7), "codebook": (0.02, 0.6), "product keys": (0.02, 0.25), "attention": (0.02, 0.45)}
CARRIES = 0.25  # share of an even weight
FEW_WINNERS = 0.2  # share of slots, under which soft attention has collapsed however its weight is spread
LOPSIDED = 0.03  # a few slots can take nearly all the load while a trickle keeps the rest alive
REPEATS = 10  # slots read twice, from which the number alive can be estimated
ONE_LINE = 1.5  # directions
FEW_EXPERTS = 32  # more are each as cheap as a code, and may be a small product-key memory
LIVING_IN_AN_EXAMPLE = 0.1  # one example may need few of its slots


def kind_of(sample: Sample) -> str:
    """A guess from how slots are picked, which sets the limit on dead slots and the remedy."""
    if sample.top_k is None:
        return "slot attention" if sample.per_example and sample.shape[-1] != sample.num_slots else "attention"
    if sample.product or (sample.top_k > 1 and sample.num_slots > 128):
        return "product keys"
    return "codebook" if sample.distance or (sample.top_k == 1 and sample.num_slots > 16) else "router"


def is_causal(sample: Sample, seen: Addressing) -> bool:
    """Whether the slots are the reads' own sequence, up to each read."""
    position = sample.index % sample.num_slots
    fits = math.prod(sample.shape) % sample.num_slots == 0 and bool((seen.last <= position).all())
    return fits and float((seen.last == position).float().mean()) > 0.2


def shows_top_k(sample: Sample, seen: Addressing) -> bool:
    """Whether every read has as many unmasked slots, but not the same ones."""
    count = int(seen.options[0])
    return bool((seen.options == count).all()) and count < int(seen.ever_open.sum()) and 2 * count <= sample.num_slots


def flatness(sample: Sample, seen: Addressing, report: Report) -> Finding | None:
    if sample.top_k is not None or not (seen.options > 1).any():
        return None
    share = float((seen.selectivities[seen.had_choice] < FLAT).float().mean())
    if seen.selectivity >= FLAT and share <= MOSTLY:
        is_even = (seen.entropies > 1) & (seen.entropies + seen.top_weights.log() < FLAT)
        if is_even.float().mean() > MOSTLY:
            report.doubts.append(
                "reads weigh some slots evenly and the rest not at all; if that is a mask, give slot_mask"
            )
        return None
    if shows_top_k(sample, seen) and seen.options[0] <= 8:
        if seen.selectivity < FLAT / 10:  # the best few of any scores are close together
            report.doubts.append("each read weighs its few slots evenly: a fault under a mask, but none with top_k")
        return None
    if sample.form == "scores" and sample.rows.amax() <= 0 and not sample.rows.amin().isneginf():
        rows = sample.rows[:256].float()
        if rows.logsumexp(-1).abs().max() > 0.02 and rows.std(-1).mean() > -0.05 * rows.mean() > 0:
            report.doubts.append("these scores look like negative distances; if the nearest is read, give top_k=1")
            return None
    if seen.selectivity < FLAT:
        return Finding("flat_scores", "nats below uniform attention", seen.selectivity, f"over {FLAT}")
    return Finding("flat_scores", "share of reads with uniform attention", share, f"under {MOSTLY}")


def idles(sample: Sample, seen: Addressing, report: Report) -> bool:
    """A softmax must put its weight somewhere, so a head with nothing to fetch rests on a sequence's first token.

    Unlike a broken head, it leaves for some reads. Without a causal mask it may rest on the last token too.
    """
    causal = is_causal(sample, seen)
    if not causal and not (sample.shape[-1] == sample.num_slots and (sample.is_head or sample.per_example)):
        return False
    rests = ((seen.winners == seen.first) | ((seen.winners == seen.last) & (not causal)))[seen.had_choice]
    furthest = float((1 - seen.top_weights[seen.had_choice] * rests).max())
    if rests.float().mean() < 0.5 or furthest < LOCKED:
        return False
    if furthest < IDLE:
        report.doubts.append(f"no read moves over {furthest:.0%} of its weight off the first token; try other input")
    else:
        report.notes.append(f"It idles on the first token in {rests.float().mean():.0%} of reads, which is no fault.")
    return True


def one_slot(sample: Sample, seen: Addressing) -> Finding | None:
    if seen.top_share >= ONE_SLOT:
        measure = f"share of reads won by slot {int(seen.usage.argmax())}"
        return Finding("single_slot", measure, seen.top_share, f"under {ONE_SLOT}")
    if 1 < (sample.top_k or 1) <= sample.num_slots / 2 and (
        stuck := int((seen.load >= ONE_SLOT * len(sample.rows)).sum())
    ):
        return Finding("single_slot", f"slots that {ONE_SLOT:.0%} of reads pick", stuck, "0")
    if not sample.per_example:
        return None
    reads, shares, _ = seen.by_group(sample.index // sample.shape[-1])
    if len(shares := shares[reads >= EXAMPLE_READS]) and (share := float(shares.quantile(0.5))) >= ONE_SLOT:
        return Finding("single_slot", "share of an example's reads won by one slot", share, f"under {ONE_SLOT}")
    return None


def _reachable(slots: int, reads: float, top_k: int) -> float:
    """How many slots this many evenly spread reads would touch."""
    return slots * (1 - (1 - min(top_k / slots, 1)) ** reads)


def dead_slots(sample: Sample, seen: Addressing, report: Report, needed: float) -> Finding | None:
    """`needed` is how many slots there is a use for; any more are spare."""
    starved, least = LIVING.get(kind_of(sample), LIVING["attention"])
    if kind_of(sample) == "router" and sample.num_slots > FEW_EXPERTS:
        starved, least = LIVING["codebook"]
    top_k, reads, everything = sample.top_k or 1, len(sample.rows), sample.num_slots
    everything = everything if sample.usable is None else int(sample.usable.sum())
    # A slot that is masked in every read was never written, unless the mask is a top-k's own.
    is_top_k = sample.top_k is not None and bool((seen.options <= top_k).all()) or shows_top_k(sample, seen)
    is_gate = sample.top_k is not None and sample.form == "weights"
    slots = everything if is_top_k or is_gate else int(seen.ever_open.sum())
    load = seen.mass if sample.top_k is None and shows_top_k(sample, seen) else seen.load
    live = float((load > starved * load.sum() / slots).sum())
    if sample.per_example:
        counts, _, used = seen.by_group(sample.index // sample.shape[-1])
        live, reads, least = float(used.float().mean()), int(counts.float().mean()), LIVING_IN_AN_EXAMPLE
    reach = min(_reachable(slots, reads, top_k), needed * top_k)
    report.metrics.update(live_slots=live, reachable_slots=reach)
    if sample.directions < ONE_LINE and live < 3 <= reach:
        measure = f"an example uses {live:.1f} slots, as on a line only the end ones win; directions that queries span"
        return Finding("dead_slots", measure, sample.directions, f"over {ONE_LINE}")
    counted = f"{live:.0f} slots are alive, of {reach:.0f} that these reads could reach"
    once, twice = (int((seen.load == times).sum()) for times in (1, 2))
    has_seen_most = once < NEW_SLOTS * seen.load.sum()
    # In soft attention, a slot that never wins may still carry weight, and learn.
    weighed = float((seen.mass > CARRIES * seen.mass.sum() / slots).sum())
    is_soft = sample.top_k is None and weighed > 0.9 * slots and live >= FEW_WINNERS * reach
    if live < least * reach and has_seen_most and not is_soft:
        return Finding("dead_slots", f"{counted}; their share", live / reach, f"over {least}")
    if (effective := math.exp(entropy(load / load.sum()))) < LOPSIDED * reach and has_seen_most:
        measure = f"the load's perplexity is {effective:.3g}; ÷ the {reach:.0f} slots within reach"
        return Finding("dead_slots", measure, effective / reach, f"over {LOPSIDED}")
    estimate = seen.slots_used + once * (once - 1) / (
        2 * (twice + 1)
    )  # Chao's, of the slots that more reads would find
    if live < CLOSE_CALL * least * reach:
        report.doubts.append(f"{counted}, which is near the limit, or too few reads to tell")
    elif estimate < least / 2 * min(slots, needed) and twice >= REPEATS and not sample.per_example:
        report.doubts.append(f"these reads repeat as if only {estimate:.0f} of {slots} slots were alive; give more")
    elif live < least * min(_reachable(everything, reads, top_k), needed * top_k) and (
        sample.form == "weights" or slots <= 2
    ):
        advice = "if they are masked on purpose, give slot_mask; if only the best are read, give top_k"
        report.doubts.append(f"{everything - slots} of {everything} slots have no weight in any read: {advice}")
    return None


def doubt_pooling(sample: Sample, seen: Addressing, report: Report) -> None:
    """Heads or banks that were not declared can hide one another's faults."""
    is_flat = (seen.selectivities < FLAT)[seen.had_choice].float() * (sample.top_k is None)
    places = torch.unravel_index(sample.index, sample.shape) if len(sample.shape) > 1 else ()
    for axis, place in enumerate(places):
        reads, shares, _ = seen.by_group(place)
        groups = place[seen.had_choice].unique(return_inverse=True)[1]
        # With one known bank, a whole example or step may rightly read one slot.
        is_stuck = (shares >= ONE_SLOT) & (sample.keys is None) & (not sample.per_example or reads >= MIN_READS)
        is_bad = (is_stuck | (groups.bincount(is_flat) > 0.9 * reads)) & (reads >= EXAMPLE_READS)
        if len(reads) > 1 and is_bad.float().mean() >= 0.25:
            report.doubts.append(
                f"along axis {axis} of the reads, {int(is_bad.sum())} of {len(reads)} parts are uniform or use one "
                "slot. If they are heads or a read's picks, give heads or top_k; if each has its own slots, "
                "per_example=True; or else flatten them"
            )
