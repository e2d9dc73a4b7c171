"""The agent's encoder and predictor."""

import torch
from torch import Tensor, nn

LATENT = 32  # each of z_self and z_world
STATE = 2 * LATENT
SEGMENT = 4  # steps; an LSTM runs several short segments side by side far faster than one long one


def mlp(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, outputs))


class Encoder(nn.Module):
    """Body and world → the state [z_self, z_world], smoothed over time."""

    rates: Tensor

    def __init__(self, body_dim: int, world_dim: int) -> None:
        super().__init__()
        self.body, self.world = mlp(body_dim, 64, LATENT), mlp(world_dim, 64, LATENT)
        self.register_buffer("rates", torch.tensor([0.3, 0.9]).repeat_interleave(LATENT))

    def forward(self, body: Tensor, world: Tensor, previous: Tensor | None) -> Tensor:
        state = 0.5 * torch.cat([self.body(body), self.world(world)], -1)
        return state if previous is None else previous.lerp(state, self.rates)


class Predictor(nn.Module):
    """Predicts the next states of a replayed window from its first state and a read of the memory."""

    def __init__(self, hidden: int = 128, layers: int = 3) -> None:
        super().__init__()
        self.prior = mlp(2 * STATE, hidden, STATE)
        self.lstm = nn.LSTM(STATE, hidden, layers, batch_first=True)
        self.decoder = mlp(hidden, hidden, STATE)

    def forward(self, window: Tensor, read: Tensor) -> Tensor:
        """window [lives, steps + 1, STATE] → predictions [lives, steps, STATE].

        Each step is fed the true previous state, so all are one call, in segments.
        """
        first = self.prior(torch.cat([window[:, 0], read], -1))[:, None]
        inputs = torch.cat([first, window[:, 1:-1]], 1)
        segments = inputs if inputs.shape[1] % SEGMENT else inputs.view(-1, SEGMENT, STATE)
        return self.decoder(self.lstm(segments)[0]).view_as(inputs)
