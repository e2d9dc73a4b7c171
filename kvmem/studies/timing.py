"""Time and peak memory of a piece of work."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import psutil
import torch


@dataclass
class Cost:
    seconds: float = 0.0
    peak_mb: float = 0.0  # resident memory of a whole process


def _now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


@contextmanager
def measured(children: bool = False) -> Iterator[Cost]:
    """The cost is filled in when the block ends. Memory is sampled 20 times a second: ours, or the largest child's."""
    done, process = threading.Event(), psutil.Process()
    cost = Cost(peak_mb=0 if children else process.memory_info().rss / 2**20)  # the block may end before a sample
    earlier = set(process.children(recursive=True))

    def sample() -> None:
        while True:
            for each in set(process.children(recursive=True)) - earlier if children else [process]:
                # A child that has only just been forked is still a copy of this process.
                with suppress(psutil.Error):
                    if not children or each.cmdline() != process.cmdline():
                        cost.peak_mb = max(cost.peak_mb, each.memory_info().rss / 2**20)
            if done.wait(0.05):
                return

    threading.Thread(target=sample, daemon=True).start()
    started = _now()
    try:
        yield cost
    finally:
        cost.seconds = _now() - started
        done.set()
