"""Break a memory on purpose, and see what changes downstream."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from kvmem.diagnosis.report import Finding, Report
from kvmem.memory.addressing import SlotMemory

BYPASSED = 0.01  # no lesion moves the output by this share of its spread over inputs
LEAKS = 0.05  # silencing moves the output for unrelated inputs by more than this share of its spread
NOISE = 1e-4  # a spread under this share of the output's size may be rounding
SCRAMBLES = 4
Change = Callable[[Tensor], Tensor]


@contextmanager
def _values_changed(memory: nn.Module, values: Tensor, change: Change) -> Iterator[None]:
    rows = values.data[0] if values.ndim > 2 and (len(values) == 1 or not values.stride(0)) else values.data
    original = rows.clone()

    def apply(*_: Any) -> None:
        rows.copy_(change(original))

    try:
        apply()  # for modules that are read without being called
        with memory.register_forward_pre_hook(apply):
            yield
    finally:
        rows.copy_(original)


def _lesioned(memory: nn.Module, values: Tensor | None, change: Change) -> AbstractContextManager:
    """A context in which the rows of `values` are changed, or else the rows of what the module returns."""

    def hook(_: nn.Module, __: Any, output: Any) -> Any:
        read = output[0] if isinstance(output, tuple | list) else output
        if not isinstance(read, Tensor):
            raise ValueError(f"a {type(memory).__name__} returns no tensor to lesion; give its values, or a submodule")
        read = change(read.flatten(0, -2) if read.ndim > 1 else read).view(read.shape)
        return (read, *output[1:]) if isinstance(output, tuple | list) else read

    return memory.register_forward_hook(hook) if values is None else _values_changed(memory, values, change)


def scrambled(memory: Any, values: Tensor | None = None, seed: int = 0) -> Any:
    """A context in which values are permuted against keys, afresh at each read, from a private random stream."""
    generator = torch.Generator().manual_seed(seed)

    def shuffle_weights(_: nn.Module, __: Any, weights: Tensor) -> Tensor:
        return weights.gather(-1, torch.rand(weights.shape, generator=generator).argsort(-1).to(weights.device))

    if isinstance(memory, SlotMemory):
        return memory.on_weights.register_forward_hook(shuffle_weights)
    if not isinstance(memory, nn.Module):  # a FactMemory
        return memory.scrambled(seed)
    return _lesioned(memory, values, lambda rows: rows[torch.randperm(len(rows), generator=generator)])


def silenced(memory: Any, values: Tensor | None = None) -> Any:
    """A context in which every read gives zeros."""
    if isinstance(memory, SlotMemory):
        return memory.on_read.register_forward_hook(lambda _, __, read: torch.zeros_like(read))
    if not isinstance(memory, nn.Module):
        return memory.disabled()
    return _lesioned(memory, values, torch.zeros_like)


def _owns(memory: nn.Module, values: Tensor) -> bool:
    held = [part for module in memory.modules() for part in vars(module).values() if isinstance(part, Tensor)]
    storages = {part.untyped_storage().data_ptr() for part in [*held, *memory.parameters(), *memory.buffers()]}
    return values.untyped_storage().data_ptr() in storages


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

    `output(batch)` runs the consumer and returns a tensor with a row an input. It must not write or train.
    In a module that is not kvmem's, the lesion is of `values`, its tensor with a row a slot, or else of what the module
    returns. The memory is left as it was.
    """
    is_foreign = isinstance(memory, nn.Module) and not isinstance(memory, SlotMemory)

    def run(name: str, batch: Any, context: Any) -> Tensor:
        with context, torch.random.fork_rng():  # every call draws the same noise
            result = output(batch)
        result = torch.atleast_1d(torch.as_tensor(result[0] if isinstance(result, tuple) else result)).cpu()
        if not result.numel() or (isinstance(context, nullcontext) and not result.isfinite().all()):
            raise ValueError(f"output({name}) is empty or not finite")
        return result

    def change(name: str, batch: Any, lesions: list[Callable[[], Any]]) -> tuple[float, bool, int]:
        """The largest change ÷ the output's spread over inputs, whether that spread is only noise, and its rows."""
        intact = run(name, batch, nullcontext())
        if not torch.equal(intact, run(name, batch, nullcontext())):
            raise ValueError(f"output({name}) differs between two calls: switch off writes, and call .eval()")
        rounding = 100 * torch.finfo(intact.dtype).eps if intact.is_floating_point() else 0
        intact = intact.double()
        spread, size = (intact - intact.mean(0)).norm(), intact.norm()
        scale = (max(spread, max(NOISE, rounding) * size) if len(intact) > 1 else size) or 1.0
        changes = [(run(name, batch, start()) - intact).norm().nan_to_num(torch.inf) / scale for start in lesions]
        return float(max(changes)), len(intact) > 1 and bool(spread <= NOISE * size), len(intact)

    lesions: list[Callable[[], Any]] = [partial(scrambled, memory, values, seed) for seed in range(SCRAMBLES)]
    if is_foreign and values is not None:  # where keys are values too, a permutation changes nothing
        lesions.append(partial(_lesioned, memory, values, lambda rows: rows.float().mean(0).expand_as(rows)))
    calls: list[None] = []
    with memory.register_forward_hook(lambda *_: calls.append(None)) if is_foreign else nullcontext():
        moved, is_constant, rows = change("inputs", inputs, lesions)
    report = Report([], {"scrambled_change": moved})
    if is_foreign and values is not None and moved == 0 and not _owns(memory, values):
        report.doubts.append("values is no tensor of this module, and changing it did nothing: is it a copy?")
    elif is_foreign and values is None and not calls:
        report.doubts.append("the module was never called, or only through .forward(); if it is read, give its values")
    elif is_foreign and values is None and moved < BYPASSED and rows == 1:
        report.doubts.append(
            "swapping reads between inputs shows nothing unless the output has a row for each of several"
        )
    elif moved < BYPASSED:
        report.findings.append(Finding("bypassed", "change in the output when scrambled", moved, f"over {BYPASSED}"))
    elif is_constant:
        report.doubts.append("the output is the same for all these inputs, so nothing that is read reaches it")
    report.series["changes"] = {"scrambled": (moved, BYPASSED)}
    if unrelated is not None:
        leak = change("unrelated", unrelated, [partial(silenced, memory, values)])[0]
        report.metrics["unrelated_change"], report.series["changes"]["silenced, unrelated"] = leak, (leak, LEAKS)
        if leak > LEAKS:
            report.findings.append(Finding("leaks", "change on unrelated input when silenced", leak, f"under {LEAKS}"))
    return report
