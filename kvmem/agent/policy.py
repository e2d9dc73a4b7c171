"""Q-learning in many lives at once, and the evaluation of what was learnt on lives with new meanings."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import torch
from torch import Tensor
from torch.nn import functional as F

from kvmem.agent.agent import Agent

DISCOUNT = 0.5  # objects are visible two moves away, so little lies further ahead
HELD_OUT = 10**6  # generations from here on are for evaluation
FIRST_EXPLORATION, LAST_EXPLORATION = 0.5, 0.05


@dataclass
class Tick:
    values: Tensor  # [lives, actions]
    action: Tensor  # [lives]
    reward: Tensor  # [lives]


class Lives:
    """One agent in `config.lives` copies of a world whose episodes have one length. An episode is a life."""

    def __init__(self, agent: Agent, make_world: Callable[[], gym.Env], seed: int, sleep_every: int = 0) -> None:
        self.agent, self.seed, self.sleep_every = agent, seed, sleep_every
        self.parameters_trained = 0
        self.worlds = gym.vector.SyncVectorEnv([make_world] * agent.config.lives)
        self.generator = torch.Generator().manual_seed(seed)

    def live(self, generation: int, exploration: float = 0.0) -> Iterator[Tick]:
        """Start with an empty memory, and act by the policy until the lives end."""
        agent = self.agent
        agent.reset(new_life=True)
        observation: Any = self.worlds.reset(seed=(self.seed * 2 * HELD_OUT + generation) * agent.config.lives)[0]
        age, over = 0, False
        while not over:
            values = agent.action_values(agent.sense(observation), torch.as_tensor(observation["world"]))
            explores = torch.rand(len(values), generator=self.generator) < exploration
            guess = torch.randint(values.shape[1], explores.shape, generator=self.generator)
            action = torch.where(explores, guess, values.argmax(-1))
            observation, reward, ended, timed_out, _ = self.worlds.step(action.numpy())
            yield Tick(values, action, torch.as_tensor(reward, dtype=torch.float32))
            age, over = age + 1, bool((ended | timed_out).any())
            if self.sleep_every and age % self.sleep_every == 0:
                agent.run_sws_schema_pass()

    def train(self, generations: int, rate: float, chunk: int) -> list[dict[str, float]]:
        """One-step Q-learning, with an Adam step every `chunk` ticks. Returns each generation's harm and reward."""
        agent = self.agent
        # The encoder stays as drawn: the addresses of a life's writes must not move under it.
        agent.encoder.requires_grad_(False)
        optimiser = torch.optim.Adam([p for p in agent.parameters() if p.requires_grad], lr=rate, fused=True)
        curve = []
        for generation in range(generations):
            left = 1 - generation / generations
            optimiser.param_groups[0]["lr"] = rate * min(1, 2 * left)
            losses: list[Tensor] = []
            rewards, last = [], None
            for tick in self.live(generation, max(LAST_EXPLORATION, FIRST_EXPLORATION * (2 * left - 1))):
                if last is not None:
                    target = last.reward + DISCOUNT * tick.values.detach().amax(-1)
                    losses.append(F.mse_loss(last.values.gather(1, last.action[:, None])[:, 0], target))
                last = tick
                rewards.append(tick.reward)
                if len(losses) == chunk:
                    optimiser.zero_grad()
                    (torch.stack(losses).mean() + agent.compute_e1_prediction_loss()).backward()
                    optimiser.step()
                    losses, last = [], None  # the step changed the weights under this tick's graph
                    agent.hidden = None if agent.hidden is None else agent.hidden.detach()
            curve.append({"generation": generation + 1, **outcome(torch.stack(rewards))})
        self.parameters_trained = sum(parameter.numel() for parameter in optimiser.state)
        return curve

    @torch.no_grad()
    def evaluate(self, batch: int) -> Tensor:
        """Rewards [ticks, lives] under the greedy policy, with the weights fixed, in lives that training never met."""
        rewards = []
        for tick in self.live(HELD_OUT + batch):
            self.agent.compute_e1_prediction_loss()  # so that hook B1 still fires
            rewards.append(tick.reward)
        return torch.stack(rewards)


def outcome(rewards: Tensor) -> dict[str, float]:
    """Pain and food a tick, each counted apart from the other."""
    return {"harm_per_tick": float((-rewards).relu().mean()), "reward_per_tick": float(rewards.relu().mean())}
