"""Keep a spliced memory's summary of the line in step with the model, through padding, caches and beams."""

from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers import DynamicLayer

from kvmem.lm.models import changed, given_tokens, layer_input, token_reader, unwrapped


def line_ends(model: Any, tokenizer: Any) -> Tensor:
    """Which tokens of the vocabulary end a line: those that hold a line break, and the special ones."""
    ends = torch.zeros(max(len(tokenizer), model.get_input_embeddings().weight.shape[0]), dtype=torch.bool)
    texts = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
    ends[[token for token, text in enumerate(texts) if "\n" in text] + tokenizer.all_special_ids] = True
    return ends.to(model.device)


class CachedSums(DynamicLayer):
    """The sums ride in the model's cache as one more layer, so that whatever reorders or crops it does so to them."""


@dataclass
class Pass:
    """One forward pass. Masks are [rows, tokens]."""

    skipped: Tensor
    first: Tensor | None
    carried: Tensor | None
    sums: Tensor | None = None


_current: ContextVar[Pass] = ContextVar("current")  # calls in other threads have their own


def _cached_sums(cache: Any) -> CachedSums | None:
    return next((layer for layer in getattr(cache, "layers", []) if isinstance(layer, CachedSums)), None)


class LineFollower:
    def __init__(self, model: Any, memory: Any) -> None:
        self.memory, self.reader = memory, token_reader(unwrapped(model))

    def hooks(self) -> list[RemovableHandle]:
        return [
            self.reader.register_forward_pre_hook(self._before, with_kwargs=True),
            self.reader.register_forward_hook(self._after),
        ]

    @torch.compiler.disable
    def _before(self, _: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        ids, mask, positions = given_tokens(args, kwargs), kwargs.get("attention_mask"), kwargs.get("position_ids")
        if ids is None:
            raise ValueError("this memory finds where lines end from input_ids, so it cannot be given inputs_embeds")
        skipped, first, carried = self.memory.line.ends[ids], None, None
        if isinstance(mask, Tensor) and mask.ndim == 2:
            skipped = skipped | (mask[:, -ids.shape[1] :] == 0)
        if positions is not None:  # sequences packed into one row each start at 0
            first = (positions[0] if positions.ndim == 3 else positions) == 0
        if (cached := _cached_sums(kwargs.get("cache"))) and cached.get_seq_length():
            carried = cached.keys[:, 0, -1:]
        _current.set(Pass(skipped, first, carried))

    @torch.compiler.disable
    def add_read(self, block: nn.Module, args: tuple, kwargs: dict[str, Any], output: Any) -> Any:
        if block.training and getattr(block, "gradient_checkpointing", False):
            raise RuntimeError("a memory that reads whole lines cannot run under activation checkpointing")
        now = _current.get()
        now.sums = self.memory.line(layer_input(args, kwargs), now.skipped, now.first, now.carried)
        return changed(output, lambda hidden: hidden + self.memory(now.sums).to(hidden.dtype))

    @torch.compiler.disable
    def _after(self, _: nn.Module, __: tuple, output: Any) -> None:
        cache, sums = getattr(output, "cache", None), _current.get().sums
        if cache is None or sums is None:
            return
        if (cached := _cached_sums(cache)) is None:
            cache.layers.append(cached := CachedSums())
        cached.update(sums[:, None], sums[:, None, :, :1])  # a layer must have values too
