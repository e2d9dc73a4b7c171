"""What a diagnosis returns, and how it reads."""

from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

CENTRE_QUERIES = (
    "Centre and scale the queries, as batch normalisation does, and keep the keys of one length. "
    "If it collapsed while training, also lower the learning rate."
)
# Code → (fault, remedy). Causes come before what they cause; findings are sorted in this order.
FAULTS = {
    "not_finite": (
        "the memory holds NaN or infinity",
        "Go back to a checkpoint from before it, then lower the learning rate or clip the gradient.",
    ),
    "no_writes": ("the write path never ran", "Call it from the loop, and check that any replay buffer fills."),
    "constant_payload": (
        "every write stores the same vector",
        "Store the centred state itself, not a squashed or bias-dominated projection of it.",
    ),
    "write_lock": ("one slot takes every write", "Write to the nearest slot, and to a free one when none is near."),
    "round_robin": ("the write address follows a counter", "Choose the slot by content, with the rule that reads use."),
    "dead_gradient": (
        "a parameter or loss term never gets a gradient",
        "Look for a detach, an argmax, an unread flag or a tensor captured under checkpointing; "
        "freeze what is not meant to learn.",
    ),
    "constant_queries": (
        "the encoder says nearly the same for every input",
        "Subtract the mean query and normalise. Sharper scores alone would pick one slot for everything.",
    ),
    "identical_keys": (
        "the keys have been pulled together",
        "Re-initialise them apart, and stop the gradient, write or decay that moves them all one way.",
    ),
    "flat_scores": (
        "scores are too small to select a slot",
        "Score by cosine times about 10, or lower the temperature.",
    ),
    "single_slot": ("one slot wins, whatever the input", CENTRE_QUERIES),
    "dead_slots": ("many slots are never read", CENTRE_QUERIES),
    "identical_values": (
        "the slots hold the same content",
        "Write or initialise distinct values, and remove what they share before storing them.",
    ),
    "label_blind": (
        "slots are used, but not by label",
        "Give the query the features that carry the label, or train the addresses on labels.",
    ),
    "bypassed": (
        "the consumer ignores what is read",
        "Remove the path around the memory, or train on a task that only the memory can solve.",
    ),
    "leaks": (
        "the memory speaks on inputs that it knows nothing of",
        "Add a threshold, or a silent slot trained to take all other input.",
    ),
}
COLLAPSE_REMEDIES = {  # for `single_slot` and `dead_slots`, in the kinds of memory that need their own
    "codebook": "Restart unused codes from recent inputs, and lower the learning rate if they died in training. "
    "If this is a router, add a load-balancing loss instead.",
    "router": "Add a load-balancing loss, or raise its weight. If this is no router: in a codebook, restart unused "
    "codes, and with product keys, batch-normalise what the queries are made from.",
    "product keys": "Batch-normalise what the queries are made from. If this is a router, add a load-balancing loss.",
    "slot attention": "Lower the learning rate: once a slot stops winning inputs, it gets no gradient.",
}


@dataclass(frozen=True)
class Finding:
    code: str
    measure: str
    measured: float
    healthy: str
    intervention: str = ""  # what changed when the claimed cause was removed
    kind: str = ""  # of memory, where that decides the remedy

    @property
    def evidence(self) -> str:
        return f"{self.measure}: {self.measured:.4g} (healthy: {self.healthy})"

    @property
    def remedy(self) -> str:
        is_collapse = self.code in ("single_slot", "dead_slots")
        return (is_collapse and COLLAPSE_REMEDIES.get(self.kind)) or FAULTS[self.code][1]

    def __str__(self) -> str:
        parts = {"evidence": self.evidence, "tested": self.intervention, "remedy": self.remedy}
        lines = [f"  {name + ':':<10}{text}" for name, text in parts.items() if text]
        return "\n".join([f"{self.code}: {FAULTS[self.code][0]}", *lines])


@dataclass(repr=False)
class Report:
    """Findings, root cause first. `doubts` say what could not be judged, and `notes` what was ruled out."""

    findings: list[Finding]
    metrics: dict[str, float]
    doubts: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    series: dict[str, Any] = field(default_factory=dict)  # what the figures draw
    heads: list[Report] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.findings.sort(key=lambda finding: list(FAULTS).index(finding.code))

    @property
    def status(self) -> str:
        return "faulty" if self.findings else "inconclusive" if self.doubts else "healthy"

    @property
    def codes(self) -> list[str]:
        return [finding.code for finding in self.findings]

    def __repr__(self) -> str:
        lines = [f"Status: {self.status}", *(f"{n}. {finding}" for n, finding in enumerate(self.findings, 1))]
        return "\n".join([*lines, *(f"Not judged: {doubt}" for doubt in self.doubts), *self.notes])

    def _ipython_display_(self) -> None:
        from kvmem.diagnosis.figures import draw  # only a notebook pays for matplotlib

        print(self)
        if self.series:
            draw(self.series)


def _by_heads(texts: list[list[str]]) -> dict[str, str]:
    """For each text that some head has, those heads in words."""
    owners = {text: [str(head) for head, own in enumerate(texts) if text in own] for each in texts for text in each}
    return {text: f"head{'s' * (len(heads) > 1)} {', '.join(heads)}" for text, heads in owners.items()}


def of_heads(heads: list[Report]) -> Report:
    """Each fault once, with the heads that have it and the first one's evidence. Metrics are means over the heads."""
    findings = []
    for code, owners in _by_heads([head.codes for head in heads]).items():
        first = next(finding for head in heads for finding in head.findings if finding.code == code)
        findings.append(replace(first, measure=f"{owners} of {len(heads)}; {first.measure}"))
    names = dict.fromkeys(name for head in heads for name in head.metrics)
    means = {name: fmean(head.metrics[name] for head in heads if name in head.metrics) for name in names}
    doubts = [f"{owners}: {text}" for text, owners in _by_heads([head.doubts for head in heads]).items()]
    notes = [f"{owners.capitalize()}: {text}" for text, owners in _by_heads([head.notes for head in heads]).items()]
    worst = max(heads, key=lambda head: len(head.findings))
    series = {"heads": [head.metrics["slots_used"] for head in heads]} | worst.series
    return Report(findings, means, doubts, notes, series, heads)
