"""The agent: where its memory is read, and the three places where it is written."""

import random
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from kvmem.agent.networks import LATENT, STATE, Encoder, Predictor
from kvmem.memory.context import REPAIRED, ContextMemory, MemoryDesign

WRITE_MODES = ("off", "train_only", "sense_only", "both")
SLEEP_WRITES = 8
SLEEP_ROOM = 2  # slots that sleep empties; merging loses detail, so it goes no further
REPLAY = 256  # states; older ones come from an encoder that has since moved on


@dataclass(frozen=True)
class AgentConfig:
    """The defaults fit `HazardWorld`."""

    sd016_enabled: bool = True  # the cue path: z_world reads the memory
    sd016_writepath_mode: str = "off"  # one of WRITE_MODES
    design: MemoryDesign = REPAIRED
    num_slots: int = 16
    memory_dim: int = 128
    body_dim: int = 12
    world_dim: int = 250
    actions: int = 5
    lives: int = 1  # worlds lived side by side, with shared weights and a memory each
    horizon: int = 20  # steps that the predictor predicts
    predictor_hidden: int = 128
    predictor_layers: int = 3

    def __post_init__(self) -> None:
        if self.sd016_writepath_mode not in WRITE_MODES:
            raise ValueError(f"sd016_writepath_mode is {self.sd016_writepath_mode!r}; choose from {WRITE_MODES}")


class Agent(nn.Module):
    """Tensors have a leading axis of `config.lives`."""

    def __init__(self, config: AgentConfig | None = None) -> None:
        super().__init__()
        self.config = config = config or AgentConfig()
        self.encoder = Encoder(config.body_dim, config.world_dim)
        self.predictor = Predictor(config.predictor_hidden, config.predictor_layers)
        self.cue_action_proj = nn.Linear(STATE + LATENT, max(16, config.actions))
        self.cue_terrain_proj = nn.Linear(STATE, 2)
        self.context_memory = ContextMemory(
            STATE,
            config.memory_dim,
            config.num_slots,
            design=config.design,
            cue_dim=LATENT,
            banks=config.lives if config.lives > 1 else None,
        )
        self.replay: deque[Tensor] = deque(maxlen=REPLAY)
        self.replay_rng = random.Random(int(torch.randint(2**31, ())))
        self.state: Tensor | None = None
        self.offline = False
        self.n_writes = self.n_sleep_writes = 0

    def reset(self, new_life: bool = False) -> None:
        """Start an episode. A new life also empties the memory and the replay buffer."""
        self.state = None
        if new_life:
            self.context_memory.clear(list(range(self.config.lives)))  # the centre outlasts a life
            self.replay.clear()

    def sense(self, observation: Mapping[str, Any]) -> Tensor:
        """Encode `body` and `world` into the state [lives, 64] and buffer it."""
        body, world = (torch.as_tensor(observation[name]).reshape(self.config.lives, -1) for name in ("body", "world"))
        state = self.encoder(body, world, self.state)
        self.state = state.detach()
        if not self.offline:
            self.replay.append(self.state)
            self.context_memory.observe(self.state)
        if self.config.sd016_writepath_mode in ("sense_only", "both"):  # hook B2
            self.update_from_observation(self.state)
        return state

    def update_from_observation(self, state: Tensor, prediction_error: Tensor | None = None) -> None:
        """A waking write, silent offline. As specified, the size of the error does not gate it."""
        if not self.offline:
            self.context_memory.write(state)
            self.n_writes += 1

    def compute_e1_prediction_loss(self) -> Tensor:
        """Squared error over one random window of the replay buffer; zero until it holds two states."""
        if len(self.replay) < 2:
            return torch.zeros((), requires_grad=True)
        steps = min(self.config.horizon, len(self.replay) - 1)
        start = self.replay_rng.randrange(len(self.replay) - steps)
        window = torch.stack([self.replay[start + step] for step in range(steps + 1)], 1)
        predictions = self.predictor(window, self.context_memory.read(window[:, 0]))
        error = F.mse_loss(predictions, window[:, 1:])
        if self.config.sd016_writepath_mode in ("train_only", "both"):  # hook B1
            self.update_from_observation(window[:, 0], error)
        return error

    def cue_context(self, state: Tensor) -> Tensor:
        """What z_world reads from the memory; zeros with the cue path off."""
        return self.context_memory.read(state[..., LATENT:]) if self.config.sd016_enabled else torch.zeros_like(state)

    def cue_outputs(self, state: Tensor) -> tuple[Tensor, Tensor]:
        """`action_bias`, which also sees z_world directly, and the two terrain weights."""
        context = self.cue_context(state)
        action_bias = self.cue_action_proj(torch.cat([context, state[..., LATENT:]], -1))
        return action_bias, self.cue_terrain_proj(context).sigmoid()

    def run_sws_schema_pass(self) -> int:
        """Sleep: write evenly spaced buffered states directly, then consolidate. Returns the number of writes."""
        was_offline, self.offline = self.offline, True
        picks = torch.linspace(0, len(self.replay) - 1, min(SLEEP_WRITES, len(self.replay))).long().tolist()
        for pick in picks:
            self.context_memory.write(self.replay[pick])
        self.context_memory.consolidate(SLEEP_ROOM)
        self.offline = was_offline
        self.n_sleep_writes += len(picks)
        return len(picks)
