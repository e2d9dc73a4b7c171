"""Time and peak memory of a piece of work."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import psutil
import torch


@dataclass
class Cost:
    seconds: float = 0.0
    peak_mb: float = 0.0  # resident memory of the whole process


def _now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


@contextmanager
def measured() -> Iterator[Cost]:
    """The cost is filled in when the block ends. Memory is sampled 20 times a second."""
    cost, done, process = Cost(), threading.Event(), psutil.Process()

    def sample() -> None:
        while True:
            cost.peak_mb = max(cost.peak_mb, process.memory_info().rss / 2**20)
            if done.wait(0.05):
                return

    threading.Thread(target=sample, daemon=True).start()
    started = _now()
    try:
        yield cost
    finally:
        cost.seconds = _now() - started
        done.set()


def alternating(ours: Callable[[], object], baseline: Callable[[], object], rounds: int) -> tuple[Cost, Cost]:
    """The fastest of several rounds for each, taken in turns so that a busy moment does not favour either."""
    costs: tuple[list[Cost], list[Cost]] = ([], [])
    for turn in range(rounds):
        for side in (0, 1) if turn % 2 else (1, 0):
            with measured() as cost:
                (ours, baseline)[side]()
            costs[side].append(cost)
    return min(costs[0], key=lambda cost: cost.seconds), min(costs[1], key=lambda cost: cost.seconds)
