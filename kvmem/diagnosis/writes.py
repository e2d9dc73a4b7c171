"""Faults of a write path, from where its writes went and what they stored."""

from collections.abc import Iterator

from torch import Tensor

from kvmem.diagnosis import metrics
from kvmem.diagnosis.report import Finding

MIN_WRITES = 32
CONSTANT = 0.98  # payload cosine
LOCKED = 0.95  # share of writes in one slot
PREDICTABLE = 0.9


def write_faults(slots: Tensor, payloads: Tensor | None) -> Iterator[Finding]:
    """For slots [n] in the order written, and payloads [m, d] from the same writes."""
    if payloads is not None and (cosine := metrics.pair_cosine(payloads) if payloads.any() else 1.0) > CONSTANT:
        yield Finding("constant_payload", "mean payload cosine", cosine, f"under {CONSTANT}")
    used, slots, counts = slots.unique(return_inverse=True, return_counts=True)
    if (share := float(counts.max() / len(slots))) >= LOCKED:
        yield Finding("write_lock", f"share of writes in slot {int(used[counts.argmax()])}", share, f"under {LOCKED}")
    elif len(used) > 2:
        # Staying in a slot is legitimate, since states change slowly; only moves count as predicted.
        before, after = slots[:-1], slots[1:]
        usual = before.new_zeros(len(used)).scatter(0, before, after)
        stride = ((after - before) % len(used)).mode().values
        repeats = (usual[before] == after) if len(slots) >= 4 * len(used) else (before + stride) % len(used) == after
        if (predicted := float((repeats & (before != after)).double().mean())) > PREDICTABLE:
            yield Finding("round_robin", "share of addresses set by the last one", predicted, f"under {PREDICTABLE}")
