"""Generated memories with one planted fault or none, to measure how often `diagnose` is right."""

import math
import random
from typing import Any

import torch
from torch.nn import functional as F

FAULTY = ("flat_scores", "constant_queries", "single_slot", "identical_keys", "identical_values", "label_blind")
HEALTHY = ("healthy", "shared_key_bias", "skewed_usage")


def make_case(kind: str, seed: int, **sizes: int) -> dict[str, Any]:
    """Arguments for `diagnose`. Slots, width, reads and severity are drawn from the seed unless given."""
    if kind not in FAULTY + HEALTHY:
        raise ValueError(f"kind is {kind!r}; choose from {FAULTY + HEALTHY}")
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)

    def between(low: float, high: float) -> float:
        return math.exp(rng.uniform(math.log(low), math.log(high)))

    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator)

    drawn = {"slots": round(between(4, 4096)), "width": round(between(8, 256)), "reads": round(between(128, 4096))}
    slots, width, reads = (drawn | sizes).values()
    keys, values = F.normalize(normal(slots, width), dim=-1) * width**0.5, normal(slots, width)
    popularity = torch.arange(1.0, slots + 1) ** -(rng.uniform(0.8, 2) if kind == "skewed_usage" else 0)
    wanted = torch.multinomial(popularity, reads, replacement=True, generator=generator)
    queries = (keys[wanted] + between(0.1, 0.6) * normal(reads, width)) * between(6, 20) / width**0.5
    labels = wanted % rng.randint(2, 8)
    if kind == "flat_scores":
        queries = queries * between(1e-4, 0.03)
    elif kind == "constant_queries":
        queries = queries[0] + between(1e-3, 0.12) * queries
    elif kind == "single_slot":
        shared = F.normalize(normal(width), dim=0)
        queries = queries + rng.uniform(0, 1) * queries.norm(dim=-1).mean() * shared
        keys[rng.randrange(slots)] = between(8, 100) * width**0.5 * shared
    elif kind == "identical_keys":
        keys = keys[0] + between(1e-5, 0.03) * keys
    elif kind == "identical_values":
        values = values[0] + between(1e-5, 0.03) * values
    elif kind == "label_blind":
        labels = labels[torch.randperm(reads, generator=generator)]
    elif kind == "shared_key_bias":
        keys = keys + between(3, 100) * normal(width)
    return {"queries": queries, "keys": keys, "values": values, "labels": labels}
