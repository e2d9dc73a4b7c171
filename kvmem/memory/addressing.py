"""How a query picks slots, and the probe points through which that can be observed."""

from torch import Tensor, nn
from torch.nn import functional as F


def dot_scores(queries: Tensor, keys: Tensor) -> Tensor:
    """q·k / √d for queries [..., n, d] and keys [..., slots, d]."""
    return queries @ keys.mT * queries.shape[-1] ** -0.5


def cosine_scores(queries: Tensor, keys: Tensor) -> Tensor:
    """Cosines between queries [..., n, d] and keys [..., slots, d]."""
    return F.normalize(queries, dim=-1) @ F.normalize(keys, dim=-1).mT


class Probe(nn.Module):
    """Returns its first argument. Hooks on it see the real path, so no probe needs its own copy of a rule."""

    def forward(self, value: Tensor, *context: Tensor) -> Tensor:
        return value


class SlotMemory(nn.Module):
    """A softmax over slots, with the probe points that `watch` and `lesion` hook."""

    def __init__(self) -> None:
        super().__init__()
        self.on_scores = Probe()  # (scores, queries, keys)
        self.on_weights = Probe()  # (attention weights)
        self.on_read = Probe()  # (what the consumer receives)

    def attend(self, queries: Tensor, keys: Tensor, temperature: float = 1.0) -> Tensor:
        scores = self.on_scores(dot_scores(queries, keys), queries, keys)
        return self.on_weights((scores / temperature).softmax(-1))
