"""Run many short sequences as one row without padding, and only the layers above a memory, where that is sound."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from kvmem.lm.models import changed, decoder_layers, evaluating, layer_input, sample_ids, unwrapped

PACK_TOKENS = 400  # attention over a pack is quadratic; at this size it is a small part of the cost
WINDOWS = ("sliding_window", "attention_chunk_size", "window_size", "max_position_embeddings")  # fields of a config


@dataclass
class Pack:
    """Each field has an entry a token."""

    ids: Tensor
    position: Tensor
    owner: Tensor  # which sequence

    @classmethod
    def of(cls, sequences: Sequence[Sequence[int]], device: torch.device) -> Pack:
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


def in_packs(lengths: Sequence[int], limit: float = torch.inf) -> Iterator[slice]:
    """Runs of consecutive sequences, each of about `PACK_TOKENS` tokens. Only a lone sequence exceeds `limit`."""
    start = total = 0
    for end, (length, following) in enumerate(zip(lengths, [*lengths[1:], 0], strict=False), 1):
        total += length
        if total >= PACK_TOKENS or total + following > limit or end == len(lengths):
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
        unwrapped(model).base_model(**inputs, cache=cache, use_cache=cache is not None)
    return seen[0]


def logits_above(model: Any, layer: int, below: Tensor, output: Any, **inputs: Any) -> Tensor:
    """Float32 logits [tokens, vocabulary], given the layer's input and its own output."""
    outputs = [changed(output, lambda _: below)] * layer + [output]
    with _replaced(list(decoder_layers(model))[: layer + 1], outputs):
        return model(**inputs, use_cache="cache" in inputs).logits[0].float()


def padded_logits(model: Any, pack: Pack, tokens: Tensor) -> Tensor:
    """Float32 logits of these tokens from the whole model, with a row a sequence: slower, and right for any model.

    The padding is on the right, where a causal model cannot see it, so there is no mask.
    """
    ids = pack.ids.new_zeros(int(pack.owner.max()) + 1, int(pack.position.max()) + 1)
    ids[pack.owner, pack.position] = pack.ids
    return model(input_ids=ids, use_cache=False).logits[pack.owner[tokens], pack.position[tokens]].float()


Change = Callable[[Tensor], Tensor]


class PaddedPass:
    """Logits of some tokens when one layer's states [..., tokens, width] are changed at those tokens."""

    def __init__(self, model: Any, layer: int, pack: Pack) -> None:
        self.model, self.layer, self.pack = model, layer, pack

    def __call__(self, tokens: Tensor, change: Change) -> Tensor:
        rows, columns = self.pack.owner[tokens], self.pack.position[tokens]

        def change_tokens(hidden: Tensor) -> Tensor:
            hidden = hidden.detach().clone()
            hidden[..., rows, columns, :] = change(hidden[..., rows, columns, :])
            return hidden

        block = decoder_layers(self.model)[self.layer]
        with block.register_forward_hook(lambda _, __, output: changed(output, change_tokens)):
            return padded_logits(self.model, self.pack, tokens)


class PackedPass:
    """The same for tokens that end their sequences, running only those tokens and only the layers above."""

    def __init__(self, model: Any, layer: int, pack: Pack) -> None:
        self.model, self.layer, self.pack, self.context = model, layer, pack, DynamicCache()
        self.below, self.output = record_layer(model, layer, pack.inputs(model.dtype), self.context)

    def __call__(self, tokens: Tensor, change: Change) -> Tensor:
        earlier = torch.isin(self.pack.owner, self.pack.owner[tokens]).index_fill(0, tokens, False).nonzero()[:, 0]
        cache = DynamicCache()
        for index, (keys, contents, _) in list(enumerate(self.context))[self.layer + 1 :]:
            cache.update(keys[:, :, earlier], contents[:, :, earlier], index)
        output = changed(self.output, lambda hidden: change(hidden[:, tokens]))
        inputs = self.pack.inputs(self.model.dtype, tokens, earlier)
        return logits_above(self.model, self.layer, self.below[:, tokens], output, **inputs, cache=cache)


def _packs_soundly(model: Any, layer: int) -> bool:
    """Whether both packed paths give the plain logits, and one sequence cannot reach the next."""
    ids = sample_ids(model, 16)
    pack, other = (Pack.of([first, ids[10:]], model.device) for first in (ids[:5], ids[5:10]))
    tokens = torch.tensor([3, 4, 8, 9, 10], device=model.device)
    plain = padded_logits(model, pack, tokens)
    try:
        packed = PackedPass(model, layer, pack)
        cached = packed(tokens, torch.clone)
        whole = logits_above(
            model, layer, packed.below, packed.output, **pack.inputs(model.dtype), logits_to_keep=tokens
        )
        neighbour_changed = PackedPass(model, layer, other)(tokens, torch.clone)
        errors = [(logits - plain).norm() / plain.norm() for logits in (cached, whole)]
    except Exception:  # families that cannot take a pack's mask or cache each fail in their own way
        return False
    # Rounding in 16 bits would hide a small leak from the first test, but not from the second.
    leak = (neighbour_changed - cached)[2:].norm() / plain.norm()
    return bool(max(errors) < max(1e-4, 8 * torch.finfo(model.dtype).eps) and leak < 1e-5)


_sound: WeakKeyDictionary[Any, dict[int, bool]] = WeakKeyDictionary()


def pack_limit(model: Any, layer: int) -> float:
    """The most tokens that a pack may have in this model; 0 if it must never be packed."""
    model = unwrapped(model)
    config, sound = model.config.get_text_config(), _sound.setdefault(model, {})
    if config._attn_implementation not in ("eager", "sdpa"):  # other kernels take a pack's mask for padding
        return 0
    if layer not in sound:
        with evaluating(model), torch.no_grad():
            sound[layer] = _packs_soundly(model, layer)
    # A pack's own mask would override a window.
    return min(getattr(config, name, None) or torch.inf for name in WINDOWS) if sound[layer] else 0
