"""How a query picks slots, and the probe points through which that can be observed."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def check_tensor(name: str, given: object) -> None:
    if not isinstance(given, Tensor):
        raise TypeError(f"{name} must be a torch tensor, not {type(given).__name__}; torch.as_tensor makes one")


def dot_scores(queries: Tensor, keys: Tensor) -> Tensor:
    """q·k / √d for queries [..., n, d] and keys [..., slots, d]."""
    return queries @ keys.mT * queries.shape[-1] ** -0.5


def unit(vectors: Tensor) -> Tensor:
    """Zero stays zero in float16 too, where the usual epsilon underflows."""
    return F.normalize(vectors, dim=-1, eps=max(1e-12, torch.finfo(vectors.dtype).tiny))


def cosine_scores(queries: Tensor, keys: Tensor) -> Tensor:
    """Cosines between queries [..., n, d] and keys [..., slots, d]."""
    return unit(queries) @ unit(keys).mT


class Probe(nn.Module):
    """Returns its first argument. Hooks on it see the real path, so no probe needs its own copy of a rule."""

    def forward(self, value: Tensor, *context: Tensor, **settings: object) -> Tensor:
        return value


class SlotMemory(nn.Module):
    """A softmax over slots, with the probe points that `watch` and `lesion` hook."""

    def __init__(self) -> None:
        super().__init__()
        # (scores, queries, keys, temperature=, mask=), or only scores [episodes, ..., slots] where keys keep changing
        self.on_scores = Probe()
        self.on_weights = Probe()  # (attention weights)
        self.on_read = Probe()  # (what the consumer receives)

    def attend(self, queries: Tensor, keys: Tensor, temperature: float = 1.0, mask: Tensor | None = None) -> Tensor:
        scores = self.on_scores(dot_scores(queries, keys), queries, keys, temperature=temperature, mask=mask)
        scores = scores if mask is None else scores.masked_fill(~mask, -torch.inf)
        return self.on_weights((scores / temperature).softmax(-1))
