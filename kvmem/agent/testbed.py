"""A random walker that learns from a notebook's loss, and the probes that measure its memory."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import gymnasium as gym
import torch
from gymnasium import spaces
from torch import Tensor
from torch.nn import functional as F

from kvmem.agent.agent import Agent, AgentConfig
from kvmem.agent.networks import LATENT, mlp
from kvmem.agent.worlds import HazardWorld, Observation
from kvmem.diagnosis import metrics
from kvmem.diagnosis.lesions import scrambled
from kvmem.memory.addressing import dot_scores

MAX_STEPS = HazardWorld.STEPS  # also bounds the episodes of other environments


def build_agent(world: gym.Env, seed: int, **config: Any) -> Agent:
    """A seeded agent that fits this world's senses and actions."""
    senses, actions = world.observation_space, world.action_space
    assert isinstance(senses, spaces.Dict) and isinstance(actions, spaces.Discrete)
    torch.manual_seed(seed)
    body_dim, world_dim = spaces.flatdim(senses["body"]), spaces.flatdim(senses["world"])
    return Agent(AgentConfig(body_dim=body_dim, world_dim=world_dim, actions=int(actions.n), **config))


def random_walk(world: gym.Env, seed: int) -> Iterator[tuple[Observation, int]]:
    """One episode: each observation, with the index of the random action taken after it."""
    actions = world.action_space
    assert isinstance(actions, spaces.Discrete)
    actions.seed(seed + 2**40)  # the world's own seed would tie the actions to the layout
    observation, _ = world.reset(seed=seed)
    for _step in range(MAX_STEPS):
        action = int(actions.sample())
        yield observation, action - int(actions.start)
        observation, _, ended, timed_out, _ = world.step(action)
        if ended or timed_out:
            return


@dataclass
class Tick:
    """One step of a walk, with what the agent's two heads should say there."""

    episode: int
    state: Tensor
    terrain_target: Tensor | None  # only a `HazardWorld` has terrain
    action_target: Callable[[], Tensor]


def _terrain_target(observation: Observation) -> Tensor:
    hazard = observation["world"][HazardWorld.HAZARD_WINDOW].max()
    return torch.tensor([[0.8 if hazard > 0.3 else 0.2, 0.8 if hazard < 0.1 else 0.3]])


class Trainer:
    """Walks at random, and takes one Adam step a tick on `loss(agent, tick)`."""

    def __init__(self, agent: Agent, loss: Callable[[Agent, Tick], Tensor], seed: int) -> None:
        self.agent, self.loss, self.seed = agent, loss, seed
        self.parameters = [parameter for parameter in agent.parameters() if parameter.requires_grad]
        self.optimiser = torch.optim.Adam(self.parameters, lr=1e-4, fused=True)
        outputs = agent.cue_action_proj.out_features
        self.action_teacher = mlp(LATENT + agent.config.actions, 64, outputs).requires_grad_(False)
        self.episodes = self.ticks = 0

    def live(self, world: gym.Env) -> None:
        self.agent.reset()
        for observation, action in random_walk(world, self.seed * 10**6 + self.episodes):
            state = self.agent.sense(observation)
            terrain = _terrain_target(observation) if isinstance(world, HazardWorld) else None
            tick = Tick(self.episodes, state, terrain, partial(self._action_target, state, action))
            self._descend(self.loss(self.agent, tick))
            self.ticks += 1
        self.episodes += 1

    def _action_target(self, state: Tensor, action: int) -> Tensor:
        taken = F.one_hot(torch.tensor([action]), self.agent.config.actions)
        return self.action_teacher(torch.cat([state.detach()[:, LATENT:], taken], -1))

    def _descend(self, loss: Tensor) -> None:
        self.optimiser.zero_grad()
        loss.backward()
        norm = torch.nn.utils.get_total_norm([p.grad for p in self.parameters if p.grad is not None], foreach=True)
        if norm > 1:  # rare, and scaling by 1 would cost as much as the norm did
            torch.nn.utils.clip_grads_with_norm_(self.parameters, 1.0, norm)
        self.optimiser.step()


@torch.no_grad()
def held_out_states(agent: Agent, worlds: list[gym.Env], seed: int, count: int = 1024) -> Tensor:
    """[count, 64] from episodes that training never sees, alternating worlds. The agent is left untouched."""
    states: list[Tensor] = []
    episode = 0
    while len(states) < count:
        state = None
        for observation, _ in random_walk(worlds[episode % len(worlds)], seed * 10**6 + 500_000 + episode):
            state = agent.encoder(torch.as_tensor(observation["body"]), torch.as_tensor(observation["world"]), state)
            states.append(state)
        episode += 1
    return torch.stack(states[:count])


@torch.no_grad()
def measure(agent: Agent, states: Tensor) -> dict[str, float]:
    """The specification's metrics on the cue path, and how much of a state can be read back."""
    memory = agent.context_memory
    queries, keys = memory.address(states[:, LATENT:])
    scores, weights = dot_scores(queries, keys), memory.attend(queries, keys)
    content = F.linear(memory.memory, memory.key_proj.weight)
    bias = memory.key_proj(torch.zeros_like(memory.memory[0]))
    with scrambled(memory):
        scrambled_reads = agent.cue_context(states)
    reads = agent.cue_context(states)
    return {
        "n_writes": agent.n_writes,
        "attn_entropy_mean": float(metrics.entropy(weights).mean()),
        "slot_diversity": metrics.slot_diversity(memory.memory),
        "slots_used": metrics.slots_used(weights),
        "action_class_entropy": metrics.class_entropy(
            agent.cue_outputs(states)[0][:, : agent.config.actions].argmax(-1)
        ),
        "readback_error": metrics.readback_error(reads, states),
        "readback_error_scrambled": metrics.readback_error(scrambled_reads, states),
        "readback_error_fitted": metrics.readback_error(reads, states, fitted=True),
        "bias_over_content_ratio": float(bias.norm() / content.norm(dim=-1).mean()),
        "keys_pair_sim_with_bias": metrics.pair_cosine(content + bias),
        "keys_pair_sim_content_only": metrics.pair_cosine(content),
        "cue_context_per_channel_std": float(reads.std(0).mean()),
        "scores_range_mean": float((scores.amax(-1) - scores.amin(-1)).mean()),
    }


@torch.no_grad()
def cue_reads(agent: Agent, states: Tensor) -> dict[str, Tensor]:
    """The cue path's reads of these states, as `diagnose` takes them. With several lives, the first life's."""
    memory = agent.context_memory
    queries, keys = memory.address(states[:, LATENT:])
    read = memory.mass[0] > 0 if memory.mass[0].count_nonzero() > 1 else slice(None)
    keys, slots = (part.view(-1, *keys.shape[-2:])[0, read] for part in (keys, memory.memory))
    return {"queries": queries, "keys": keys, "values": slots}
