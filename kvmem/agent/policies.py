"""An actor–critic around any memory that has `LearntMemory`'s methods, and the two plainest such memories."""

from typing import Any

import torch
from torch import Tensor, nn

WIDTH = 128


class NoMemory(nn.Module):
    output_dim = 0

    def blank(self, batch: int) -> Tensor:
        return torch.zeros(batch, self.output_dim)

    def reset(self, state: Tensor, ended: Tensor) -> Tensor:
        return state.masked_fill(ended[:, None], 0)

    def step(self, inputs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        outputs, state = self(inputs[:, None], state)
        return outputs[:, 0], state

    def forward(self, inputs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        return inputs[..., :0], state


class Gru(NoMemory):
    output_dim = WIDTH

    def __init__(self) -> None:
        super().__init__()
        self.gru = nn.GRU(WIDTH, WIDTH, batch_first=True)

    def forward(self, inputs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        outputs, last = self.gru(inputs, state[None])
        return outputs, last[0]


class Policy(nn.Module):
    """Embeds its inputs, passes them through `memory`, and gives the actions' logits and a value from both."""

    def __init__(self, inputs: int, actions: int, memory: Any) -> None:
        super().__init__()
        self.embed = nn.Sequential(nn.Linear(inputs, WIDTH), nn.LayerNorm(WIDTH), nn.LeakyReLU(0.3))
        self.remember = nn.Sequential(nn.Linear(inputs, WIDTH), nn.LayerNorm(WIDTH))
        self.memory = memory
        last = nn.Linear(WIDTH, actions + 1)
        last.weight.data *= 0.1  # so that every action starts about as likely
        self.head = nn.Sequential(nn.Linear(WIDTH + memory.output_dim, WIDTH), nn.ReLU(), last)

    def _decide(self, features: Tensor, read: Tensor) -> tuple[Tensor, Tensor]:
        outputs = self.head(torch.cat([features, read], -1))
        return outputs[..., :-1].log_softmax(-1), outputs[..., -1]

    def step(self, inputs: Tensor, state: Any) -> tuple[Tensor, Tensor, Any]:
        """Log-probabilities [lives, actions], values [lives] and the memory's next state."""
        features = self.embed(inputs)
        read, state = self.memory.step(self.remember(inputs), state)
        return *self._decide(features, read), state

    def forward(self, inputs: Tensor, state: Any, placed: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The same over [lives, steps, inputs]."""
        features = self.embed(inputs)
        x = self.remember(inputs)
        read, _ = self.memory(x, state) if placed is None else self.memory(x, state, placed=placed)
        return self._decide(features, read)
