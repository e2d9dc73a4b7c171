"""Run many short sequences as one row without padding, and run only the layers above a memory."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from kvmem.lm.splicing import changed, decoder_layers, layer_input

PACK_TOKENS = 400  # attention over a pack is quadratic; at this size it is a small part of the cost


@dataclass
class Pack:
    """Each field has an entry a token."""

    ids: Tensor
    position: Tensor
    owner: Tensor  # which sequence

    @classmethod
    def of(cls, sequences: Sequence[Sequence[int]], device: torch.device) -> "Pack":
        tokens = [(token, at, owner) for owner, ids in enumerate(sequences) for at, token in enumerate(ids)]
        return cls(*torch.tensor(tokens, device=device).T)

    def steps_from(self, starts: Sequence[int]) -> Tensor:
        """How far each token lies past its own sequence's start; negative before it."""
        return self.position - torch.tensor(starts, device=self.ids.device)[self.owner]

    def inputs(self, dtype: torch.dtype, tokens: Tensor | None = None, cached: Tensor | None = None) -> dict[str, Any]:
        """Model inputs for these token indices (by default all), which follow the `cached` ones."""
        tokens = torch.arange(len(self.ids), device=self.ids.device) if tokens is None else tokens
        seen = tokens if cached is None else torch.cat([cached, tokens])
        hidden = (self.owner[tokens, None] != self.owner[seen]) | (self.position[tokens, None] < self.position[seen])
        return {
            "input_ids": self.ids[None, tokens],
            "position_ids": self.position[None, tokens],
            "attention_mask": (hidden.to(dtype) * torch.finfo(dtype).min)[None, None],
        }


def in_packs(lengths: Sequence[int]) -> Iterator[slice]:
    """Runs of consecutive sequences, each of about `PACK_TOKENS` tokens."""
    start = total = 0
    for end, length in enumerate(lengths, 1):
        total += length
        if total >= PACK_TOKENS or end == len(lengths):
            yield slice(start, end)
            start, total = end, 0


@contextmanager
def _replaced(layers: Sequence[nn.Module], outputs: Sequence[Any]) -> Iterator[None]:
    """These layers return these outputs without computing. Their hooks, a memory's among them, still run."""
    own = [vars(layer).get("forward") for layer in layers]
    try:
        for layer, output in zip(layers, outputs, strict=True):
            vars(layer)["forward"] = lambda *_, output=output, **__: output
        yield
    finally:
        for layer, forward in zip(layers, own, strict=True):
            vars(layer).pop("forward", None)
            if forward is not None:
                vars(layer)["forward"] = forward


class _Reached(Exception):
    """Ends a forward pass early."""


@torch.no_grad()
def record_layer(model: Any, layer: int, inputs: dict[str, Any], cache: Any = None) -> tuple[Tensor, Any]:
    """A layer's input and its own output. The layers above it run only if there is a `cache` to fill."""
    seen = []

    def record(_: nn.Module, args: tuple, kwargs: dict[str, Any], output: Any) -> None:
        seen.append((layer_input(args, kwargs), output))
        if cache is None:
            raise _Reached

    with decoder_layers(model)[layer].register_forward_hook(record, with_kwargs=True, prepend=True), suppress(_Reached):
        model.base_model(**inputs, cache=cache, use_cache=cache is not None)
    return seen[0]


def logits_above(model: Any, layer: int, below: Tensor, output: Any, **inputs: Any) -> Tensor:
    """Float32 logits [tokens, vocabulary], given the layer's input and its own output."""
    outputs = [changed(output, lambda _: below)] * layer + [output]
    with _replaced(list(decoder_layers(model))[: layer + 1], outputs):
        return model(**inputs, use_cache="cache" in inputs).logits[0].float()
