"""Turn what a module was given and returned into the arguments of `diagnose`, and keep the latest of those."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from kvmem.diagnosis.inputs import Given, as_tensor
from kvmem.diagnosis.reads import Sample, joined

FEWEST, PLENTY = 128, 2048  # reads in a check
MOST_NUMBERS = 2**24  # kept, beyond the last step's
MOST_STEPS = 1024
RECENT = 0.05  # the share of a run that a check looks back over, once it has the fewest reads


@dataclass
class Step:
    """Little is done at each step: its reads are put in shape only if a check uses them."""

    given: Callable[[], Given]
    reads: int
    numbers: int
    slots: int
    total: Tensor | None = None  # of its numbers, which is NaN if any is


def _copy(name: str, value: Any) -> Any:
    """The user may overwrite a tensor before the check. A shared bank can be huge, and its latest state will do."""
    if not hasattr(value, "shape"):
        return value
    if not isinstance(value, Tensor):
        return value.copy()
    return value.detach() if name in ("keys", "values") and value.ndim == 2 else value.detach().clone()


def recorded(arguments: dict[str, Any], copy: bool = True) -> Step:
    given = Given(**{name: _copy(name, value) for name, value in arguments.items()} if copy else arguments)
    rows = as_tensor(given.form, getattr(given, given.form), given.form != "choices")
    width = (given.top_k or 1) if given.form == "choices" else rows.shape[-1] * (1 + given.product)
    heads = 1 if given.heads is None else rows.shape[given.heads]
    slots = given.slots or (rows.shape[-1] ** (1 + given.product) if given.keys is None else len(given.keys))
    total = rows.sum(dtype=torch.float32) if copy and given.mask is None else None  # padding may hold anything
    return Step(lambda: given, rows.numel() // width // heads, rows.numel(), slots, total)


def _attention(layer: nn.MultiheadAttention, args: tuple, kwargs: dict[str, Any], options: dict[str, Any]) -> Step:
    """The layer may not return each head's weights, so a check runs it again for them."""
    names = "query", "key", "value", "key_padding_mask", "need_weights", "attn_mask", "average_attn_weights"
    inputs = {name: _copy(name, value) for name, value in (dict(zip(names, args, strict=False)) | kwargs).items()}
    query, key = inputs["query"], inputs["key"]
    if query.is_nested:
        raise ValueError("its input is a nested tensor; build the encoder with enable_nested_tensor=False")

    def given() -> Given:
        training, layer.training = layer.training, False  # dropout would draw random numbers
        try:
            with torch.no_grad():
                again = inputs | {name: inputs[name].to(layer.out_proj.weight.dtype) for name in names[:3]}
                again.update(need_weights=True, average_attn_weights=False)
                weights = layer.forward(**again)[1]
        finally:
            layer.training = training
        assert weights is not None
        banks = key.movedim(0 if layer.batch_first else 1, 0) if key.ndim == 3 else key[None]
        form: dict[str, Any] = {"heads": weights.ndim - 3, "per_example": not bool((banks == banks[0]).all())}
        if inputs["value"].ndim == 2 and len(key) == weights.shape[-1]:
            form["values"] = inputs["value"]
        return Given(weights=weights, **form | options)

    reads, slots = math.prod(query.shape[:-1]), key.shape[-2 if layer.batch_first else 0]
    return Step(given, reads, reads * layer.num_heads * slots, slots, query.sum(dtype=torch.float32))


def tapped(module: nn.Module, args: tuple, kwargs: dict[str, Any], output: Any, options: dict[str, Any]) -> Step:
    """A module's reads: an attention layer's weights, a quantiser's choices, or else the scores that it returns."""
    if isinstance(module, nn.MultiheadAttention):
        return _attention(module, args, kwargs, options)
    parts = list(output) if isinstance(output, tuple | list) else [output]
    picks = [part for part in parts if isinstance(part, Tensor) and not part.is_floating_point()]
    if picks and (slots := options.get("slots") or getattr(module, "codebook_size", None)):
        has_stages = hasattr(module, "num_quantizers") and not getattr(module, "shared_codebook", False)
        has_heads = getattr(module, "separate_codebook_per_head", False) and getattr(module, "heads", 1) > 1
        return recorded(
            {"choices": picks[0], "slots": slots, "heads": -1 if has_stages or has_heads else None} | options
        )
    if len(parts) > 1 and args and getattr(args[0], "shape", None) == parts[0].shape and not hasattr(module, "top_k"):
        raise ValueError(f"a {type(module).__name__} returns its output first, not its scores; use watcher.record")
    return recorded({"scores": parts[0]} | options)


class Hook:
    """Calls `function`, but a pickled or copied module leaves it behind."""

    def __init__(self, function: Callable | None = None) -> None:
        self.function = function

    def __call__(self, *args: Any) -> None:
        if self.function:
            self.function(*args)

    def __reduce__(self) -> tuple:
        return Hook, ()


class Window:
    """The latest steps: as few as give a check enough reads."""

    def __init__(self) -> None:
        self.steps: deque[Step] = deque()
        self.reads = self.numbers = 0

    def add(self, step: Step, steps_so_far: int) -> None:
        self.steps.append(step)
        self.reads, self.numbers = self.reads + step.reads, self.numbers + step.numbers
        while len(self.steps) > 1:
            oldest = self.steps[0]
            is_old = len(self.steps) > min(1 + RECENT * steps_so_far, FEWEST)
            wanted = FEWEST if is_old else PLENTY
            if len(self.steps) <= min(steps_so_far / 4, MOST_STEPS):  # a dead slot shows only among many reads
                wanted = max(wanted, 2 * step.slots)
            if self.reads - oldest.reads < wanted and self.numbers < MOST_NUMBERS:
                break
            self.steps.popleft()
            self.reads, self.numbers = self.reads - oldest.reads, self.numbers - oldest.numbers

    def samples(self, reads: float = math.inf) -> list[Sample]:
        """Of all its steps, or of the last few that have this many reads."""
        steps: list[list[Sample]] = []
        for step in reversed(self.steps):
            steps.insert(0, step.given().samples())
            if (reads := reads - step.reads) <= 0:
                break
        alike = [heads for heads in steps if len(heads) == len(steps[-1])]
        return [joined(list(head)) for head in zip(*alike, strict=True)]
