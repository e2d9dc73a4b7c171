"""Which slot each prompt reads, and how firmly."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kvmem.diagnosis.metrics import margin
from kvmem.lm.training import Example
from kvmem.memory.addressing import dot_scores
from kvmem.memory.explicit import ExplicitKVMemory


@torch.no_grad()
def prefill_reads(memory: ExplicitKVMemory, examples: Sequence[Example]) -> dict[str, Tensor]:
    """The read at each prompt's last token, as `diagnose` takes it, with fact ids as labels."""
    queries, keys = memory.address(torch.stack([example.below[example.first] for example in examples]))
    labels = torch.tensor([example.fact_id for example in examples])
    return {"queries": queries.cpu(), "keys": keys.cpu(), "values": memory.values.cpu(), "labels": labels}


def access_records(reads: dict[str, Tensor], temperature: float = 1.0) -> list[dict[str, Any]]:
    """A record a read. Probes use τ = 1, the evaluation condition, whatever training is using."""
    scores = dot_scores(reads["queries"], reads["keys"]).detach() / temperature
    records, wordings = [], Counter[int]()
    for row, weights, fact in zip(scores, scores.softmax(-1), reads["labels"].tolist(), strict=True):
        records.append(
            {
                "fact_id": fact,
                "paraphrase_id": wordings[fact],
                "slot": int(row.argmax()),
                "top_score": float(row.max()),
                "score_margin": float(margin(row)),
                "top_weight": float(weights.max()),
                "weight_margin": float(margin(weights)),
                "temperature": temperature,
            }
        )
        wordings[fact] += 1
    return records


def address_stability(records: Sequence[dict[str, Any]]) -> float:
    """The share of facts whose wordings all pick one slot."""
    slots = Counter(fact for fact, _ in {(record["fact_id"], record["slot"]) for record in records})
    return sum(count == 1 for count in slots.values()) / len(slots)
