"""Play many copies of a Gymnasium environment side by side, and keep what happened."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from kvmem.agent.policies import Policy
from kvmem.agent.worlds import numeric_part
from kvmem.memory.learnt import SlotState, squash

SPAN = 128  # steps; a longer episode goes on in the next batch, with its memory but without its gradients
MOST_ACTIONS = 4096
Sense = Callable[[Tensor, Tensor], Tensor]


@dataclass
class Episodes:
    """Tensors are [lives, steps, ...], and mean nothing where `live` is false."""

    start: Any  # the memory's state before the first step
    inputs: Tensor
    actions: Tensor
    log_probs: Tensor  # of those actions, when they were taken
    rewards: Tensor
    values: Tensor
    next_values: Tensor  # 0 once an episode has terminated, but not when it was only cut short
    live: Tensor
    placed: Tensor | None  # where a slot memory wrote

    def __getitem__(self, lives: Tensor) -> Self:
        steps = int(self.live[lives].sum(1).max())
        parts = {name: part for name, part in vars(self).items() if name != "start"}
        chosen: dict[str, Any] = {name: None if part is None else part[lives, :steps] for name, part in parts.items()}
        return type(self)(self.start[lives], **chosen)


def every_action(space: gym.Space) -> list[Any]:
    if isinstance(space, spaces.Discrete):
        return [int(space.start) + index for index in range(space.n)]
    if isinstance(space, spaces.MultiBinary):
        space = spaces.MultiDiscrete(np.full(space.shape, 2), dtype=np.int8)
    if not isinstance(space, spaces.MultiDiscrete):
        raise ValueError(f"env must have discrete actions, not {space}")
    counts = space.nvec.ravel().tolist()
    if math.prod(counts) > MOST_ACTIONS:
        raise ValueError(f"env has {math.prod(counts)} combinations of actions, and the limit is {MOST_ACTIONS}")
    return [(space.start + np.reshape(picks, space.shape)).astype(space.dtype) for picks in np.ndindex(*counts)]


class Lives:
    """A policy's inputs are the flat observation, its last action and its last reward.

    `sense(inputs, restarted)` may stand between those and the policy. A life that ends waits for the next batch.
    """

    def __init__(self, make_env: Callable[[], gym.Env], count: int, seed: int, sense: Sense | None = None) -> None:
        self.envs = [make_env() for _ in range(count)]
        self.space, self.actions = numeric_part(self.envs[0].observation_space), every_action(self.envs[0].action_space)
        self.width = spaces.flatdim(self.space) + len(self.actions) + 1
        self.sense = sense or (lambda inputs, _: inputs)
        self.largest_reward = 0.0  # the unit of rewards, so that one set of rates serves every task
        self.rows = np.zeros((count, self.width), dtype=np.float32)
        self.restart(seed)

    def restart(self, seed: int) -> None:
        """Abandon every episode, and draw those that follow from this seed."""
        self.seeds, self.generator = np.random.default_rng(seed), torch.Generator().manual_seed(seed)
        self.ended, self.returns = np.ones(len(self.envs), dtype=bool), np.zeros(len(self.envs))
        self.inputs: Tensor | None = None
        self.state: Any = None

    def _note(self, life: int, observation: Any) -> None:
        flat = np.asarray(spaces.flatten(self.space, observation))
        self.rows[life] = 0
        self.rows[life, : len(flat)] = flat

    def _sensed(self, restarted: np.ndarray) -> Tensor:
        if not np.isfinite(self.rows).all():
            raise ValueError("env gave an observation or a reward that is not finite")
        return self.sense(squash(torch.from_numpy(self.rows)), torch.tensor(restarted))

    def _begin(self, policy: Policy) -> tuple[Tensor, Any]:
        ended = torch.tensor(self.ended)
        for life in self.ended.nonzero()[0].tolist():
            self._note(life, self.envs[life].reset(seed=int(self.seeds.integers(2**31)))[0])
        self.returns[self.ended] = 0
        inputs = self._sensed(self.ended) if self.inputs is None or ended.any() else self.inputs
        state = policy.memory.blank(len(ended)) if self.state is None else policy.memory.reset(self.state, ended)
        self.ended[:] = False
        return inputs, state

    def _act(self, actions: list[int]) -> tuple[np.ndarray, np.ndarray]:
        """Step each life that has not ended. Returns the rewards, and which lives terminated."""
        rewards, terminated = np.zeros(len(actions), dtype=np.float32), np.zeros(len(actions), dtype=bool)
        for life in (~self.ended).nonzero()[0].tolist():
            observation, reward, has_terminated, is_cut, _ = self.envs[life].step(self.actions[actions[life]])
            self._note(life, observation)
            self.rows[life, actions[life] - len(self.actions) - 1] = 1
            rewards[life], terminated[life], self.ended[life] = reward, has_terminated, has_terminated or is_cut
        self.returns += rewards
        self.largest_reward = max(self.largest_reward, float(abs(rewards).max()))
        self.rows[:, -1] = rewards / (self.largest_reward or 1)
        return rewards, terminated

    @torch.no_grad()
    def play(self, policy: Policy, greedy: bool = False, begin: bool = True) -> Episodes:
        """Until every life has ended, or for `SPAN` steps. Without `begin`, lives that had ended stay so."""
        inputs, start = self._begin(policy) if begin else (self.inputs, self.state)
        assert inputs is not None
        steps: list[tuple[Tensor, ...]] = []
        state, placed = start, []
        while len(steps) < SPAN and not self.ended.all():
            log_probs, values, state = policy.step(inputs, state)
            drawn = torch.multinomial(log_probs.exp(), 1, generator=self.generator)
            actions, live = log_probs.argmax(-1, keepdim=True) if greedy else drawn, torch.from_numpy(~self.ended)
            rewards, terminated = map(torch.from_numpy, self._act(actions[:, 0].tolist()))
            steps.append((inputs, actions[:, 0], log_probs.gather(1, actions)[:, 0], rewards, values, terminated, live))
            placed += [state.placed] if isinstance(state, SlotState) else []
            inputs = self._sensed(np.zeros_like(self.ended))
        self.inputs, self.state = inputs, state
        seen, actions, log_probs, rewards, values, terminated, live = (
            torch.stack(part, 1) for part in zip(*steps, strict=True)
        )
        next_values = torch.cat([values[:, 1:], policy.step(inputs, state)[1][:, None]], 1) * ~terminated
        all_placed = torch.stack(placed, 1) if placed else None
        return Episodes(start, seen, actions, log_probs, rewards, values, next_values, live, all_placed)
