"""An actor–critic around any memory that has `LearntMemory`'s methods, and the two plainest such memories."""

from typing import Any

import torch
from torch import Tensor, nn

FEATURES = 64  # what a memory is given
HIDDEN = 128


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
    output_dim = HIDDEN

    def __init__(self) -> None:
        super().__init__()
        self.gru = nn.GRU(FEATURES, HIDDEN, batch_first=True)
        # Units start with time constants from 1 to 64 steps (Tallec and Ollivier 2018), not all with 2.
        self.gru.get_parameter("bias_hh_l0").data[HIDDEN : 2 * HIDDEN] = torch.linspace(1, 64, HIDDEN).log()

    def forward(self, inputs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        outputs, last = self.gru(inputs, state[None])
        return outputs, last[0]


class Policy(nn.Module):
    """Gives the actions' log-probabilities and a value, from the inputs and from what `memory` makes of them."""

    def __init__(self, inputs: int, actions: int, memory: Any) -> None:
        super().__init__()
        # Two embeddings, since acting learns to ignore a cue that only the memory can use.
        self.to_act = nn.Sequential(nn.Linear(inputs, FEATURES), nn.LayerNorm(FEATURES), nn.LeakyReLU(0.3))
        self.to_remember = nn.Sequential(nn.Linear(inputs, FEATURES), nn.LayerNorm(FEATURES))
        self.memory = memory
        last = nn.Linear(HIDDEN, actions + 1)
        last.weight.data *= 0.1  # so that every action starts about as likely
        self.head = nn.Sequential(
            nn.Linear(FEATURES + memory.output_dim, HIDDEN), nn.LayerNorm(HIDDEN), nn.ReLU(), last
        )

    def _decide(self, inputs: Tensor, read: Tensor) -> tuple[Tensor, Tensor]:
        outputs = self.head(torch.cat([self.to_act(inputs), read], -1))
        return outputs[..., :-1].log_softmax(-1), outputs[..., -1]

    def step(self, inputs: Tensor, state: Any) -> tuple[Tensor, Tensor, Any]:
        """Log-probabilities [lives, actions], values [lives] and the memory's next state."""
        read, state = self.memory.step(self.to_remember(inputs), state)
        return *self._decide(inputs, read), state

    def forward(self, inputs: Tensor, state: Any, placed: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The same over [lives, steps, inputs]."""
        known = {} if placed is None else {"placed": placed}
        return self._decide(inputs, self.memory(self.to_remember(inputs), state, **known)[0])
