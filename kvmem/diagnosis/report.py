"""What a diagnosis returns, and how it reads."""

from dataclasses import dataclass, field
from typing import Any

# Code → (fault, remedy). Causes come before what they cause; findings are sorted in this order.
FAULTS = {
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
    "single_slot": (
        "attention is sharp, but one slot wins",
        "Normalise the keys and centre the queries, or train the addresses on labels.",
    ),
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


@dataclass(frozen=True)
class Finding:
    code: str
    measure: str
    measured: float
    healthy: str
    intervention: str = ""  # what changed when the claimed cause was removed

    @property
    def evidence(self) -> str:
        return f"{self.measure}: {self.measured:.4g} (healthy: {self.healthy})"

    @property
    def remedy(self) -> str:
        return FAULTS[self.code][1]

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
        from kvmem import plots  # only a notebook pays for matplotlib

        print(self)
        if self.series:
            plots.diagnosis(self.series)
