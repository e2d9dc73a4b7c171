"""Break a memory on purpose, and see what changes downstream."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from kvmem.diagnosis.report import Finding, Report
from kvmem.memory.addressing import SlotMemory

BYPASSED = 0.01  # scrambling moves the output by less than this share of its spread over inputs
LEAKS = 0.05  # silencing moves the output for unrelated inputs by more than this share of its spread
SCRAMBLES = 4


@contextmanager
def _values_changed(memory: nn.Module, values: Tensor | None, change: Callable[[Tensor], Tensor]) -> Iterator[None]:
    if values is None:
        raise ValueError("values is needed for a module that is not kvmem's: pass its [slots, ...] tensor of values")
    original = values.detach().clone()

    def apply(*_: Any) -> None:
        values.data.copy_(change(original))

    try:
        apply()  # for modules that are read without being called
        with memory.register_forward_pre_hook(apply):
            yield
    finally:
        values.data.copy_(original)


def scrambled(memory: Any, values: Tensor | None = None, seed: int = 0) -> Any:
    """A context in which values are permuted against keys, afresh at each read, from a private random stream."""
    generator = torch.Generator().manual_seed(seed)

    def shuffle_weights(_: nn.Module, __: Any, weights: Tensor) -> Tensor:
        return weights.gather(-1, torch.rand(weights.shape, generator=generator).argsort(-1).to(weights.device))

    if isinstance(memory, SlotMemory):
        return memory.on_weights.register_forward_hook(shuffle_weights)
    if not isinstance(memory, nn.Module):  # a FactMemory
        return memory.scrambled(seed)
    return _values_changed(memory, values, lambda rows: rows[torch.randperm(len(rows), generator=generator)])


def silenced(memory: Any, values: Tensor | None = None) -> Any:
    """A context in which every read gives zeros."""
    if isinstance(memory, SlotMemory):
        return memory.on_read.register_forward_hook(lambda _, __, read: torch.zeros_like(read))
    if not isinstance(memory, nn.Module):
        return memory.disabled()
    return _values_changed(memory, values, torch.zeros_like)


@torch.no_grad()
def lesion(
    memory: Any,
    output: Callable[[Any], Tensor],
    inputs: Any,
    unrelated: Any = None,
    *,
    values: Tensor | None = None,
) -> Report:
    """Find `bypassed` on a batch of `inputs` that the memory should answer, and `leaks` on an `unrelated` batch.

    `output(batch)` runs the consumer and returns a tensor with a row an input. It must not write, train or sample.
    A module that is not kvmem's also needs `values`, its tensor with a row a slot. The memory is left as it was.
    """

    def run(name: str, batch: Any, context: Any) -> Tensor:
        with context:
            result = torch.as_tensor(output(batch)).cpu().double()
        if not result.numel() or not result.isfinite().all():
            raise ValueError(f"output({name}) is empty or not finite")
        return torch.atleast_1d(result)

    def change(name: str, batch: Any, lesions: list[Callable[[], Any]]) -> float:
        intact = run(name, batch, nullcontext())
        if not torch.equal(intact, run(name, batch, nullcontext())):
            raise ValueError(f"output({name}) differs between two calls: switch off dropout, sampling and writes")
        spread = (intact - intact.mean(0)).norm() or intact.norm() or 1.0
        return max(float((run(name, batch, start()) - intact).norm() / spread) for start in lesions)

    moved = change("inputs", inputs, [partial(scrambled, memory, values, seed) for seed in range(SCRAMBLES)])
    metrics, findings = {"scrambled_change": moved}, []
    if moved < BYPASSED:
        findings.append(Finding("bypassed", "change in the output when scrambled", moved, f"over {BYPASSED}"))
    if unrelated is not None:
        leak = metrics["unrelated_change"] = change("unrelated", unrelated, [partial(silenced, memory, values)])
        if leak > LEAKS:
            findings.append(Finding("leaks", "change on unrelated input when silenced", leak, f"under {LEAKS}"))
    return Report(findings, metrics, series={"changes": metrics})
