"""Reinforcement learning on whole episodes, by a notebook's loss, and the test that follows it."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from tqdm.auto import tqdm

from kvmem.agent.episodes import SPAN, Episodes, Lives
from kvmem.agent.policies import Policy

HELD_OUT = 10**9  # added to a seed, for episodes that training never plays
LONGEST_TEST = 80 * SPAN  # steps; a greedy policy may never end its episode


@dataclass(frozen=True)
class Schedule:
    steps: int
    rate: float = 0.006  # falls to 0 over the last third
    discount: float = 0.7
    trace: float = 0.5  # λ of generalised advantage estimation
    epochs: int = 2
    minibatch: int = 340  # steps, rounded to whole episodes


def advantages_of(episodes: Episodes, schedule: Schedule, reward_unit: float) -> Tensor:
    """[lives, steps]: how much better each step turned out than its value, summed over the steps that follow."""
    errors = episodes.rewards / reward_unit + schedule.discount * episodes.next_values - episodes.values
    advantages = errors * episodes.live
    for step in reversed(range(advantages.shape[1] - 1)):
        advantages[:, step] += schedule.discount * schedule.trace * advantages[:, step + 1]
    return advantages


def outcome(*spans: Episodes) -> dict[str, float]:
    """Negative and positive rewards a step, each counted apart from the other."""
    rewards = torch.cat([span.rewards[span.live] for span in spans])
    return {"harm_per_tick": float((-rewards).relu().mean()), "reward_per_tick": float(rewards.relu().mean())}


def train(
    policy: Policy, lives: Lives, loss: Callable[[Policy, Episodes, Tensor, int], Tensor], schedule: Schedule
) -> pd.DataFrame:
    """Play a batch, descend `loss(policy, episodes, advantages, steps so far)`, and repeat. Returns a row a batch."""
    parameters = list(policy.parameters())
    optimiser = torch.optim.AdamW(parameters, lr=schedule.rate, fused=True)
    curve, steps = [], 0
    with tqdm(total=schedule.steps, unit="step", unit_scale=True, leave=False) as progress:
        while steps < schedule.steps:
            left = 1 - steps / schedule.steps
            optimiser.param_groups[0]["lr"] = schedule.rate * min(1, 3 * left)
            episodes = lives.play(policy)
            played = int(episodes.live.sum())
            advantages = advantages_of(episodes, schedule, lives.largest_reward or 1)
            count = min(max(1, round(played / schedule.minibatch)), len(advantages))
            for _epoch in range(schedule.epochs):
                for chosen in torch.randperm(len(advantages), generator=lives.generator).tensor_split(count):
                    some = episodes[chosen]
                    optimiser.zero_grad()
                    loss(policy, some, advantages[chosen, : some.live.shape[1]], steps).backward()
                    torch.nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
                    optimiser.step()
            progress.update(min(played, schedule.steps - steps))
            steps += played
            ended = pd.Series(lives.returns[lives.ended])
            curve.append({"step": steps, "return_mean": ended.mean(), **outcome(episodes)})
    return pd.DataFrame(curve)


def evaluate(policy: Policy, lives: Lives, seed: int, rounds: int = 1) -> tuple[np.ndarray, list[Episodes]]:
    """In each round, one new episode in each life, under the greedy policy. Returns their returns, and their steps."""
    returns, spans = [], []
    for number in range(rounds):
        lives.restart(HELD_OUT + seed * rounds + number)
        for span in range(LONGEST_TEST // SPAN):
            spans.append(lives.play(policy, greedy=True, begin=span == 0))
            if lives.ended.all():
                break
        returns.append(lives.returns)
    return np.concatenate(returns), spans
