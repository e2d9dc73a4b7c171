"""Put a memory into one decoder layer, and take it out again."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

from kvmem.lm.following import LineFollower
from kvmem.lm.models import changed, check_trainable, decoder_layers, layer_input, unwrapped
from kvmem.lm.packing import pack_limit

SPECIFIED_DEPTH = 18 / 28


def choose_layer(model: Any, layer: int | None = None, depth: float = SPECIFIED_DEPTH) -> int:
    """`layer`, checked; or by default the layer at that share of the model's depth."""
    count = len(decoder_layers(model))
    if layer is None:
        return min(round(depth * count), count - 1)
    if not 0 <= layer < count:
        raise ValueError(f"layer is {layer}, but this model's layers are 0 to {count - 1}")
    return layer


class Shadow:
    """Stands in for one object's method, and calls `instead(method, ...)`. Unlike a closure, it can be pickled."""

    def __init__(self, owner: Any, name: str, instead: Callable) -> None:
        self.owner, self.__name__, self.instead = owner, name, instead
        self.own = vars(owner).get(name)  # what someone else put there before us
        vars(owner)[name] = self

    @property
    def __wrapped__(self) -> Callable:
        return self.own or getattr(type(self.owner), self.__name__).__get__(self.owner)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.instead(self.__wrapped__, *args, **kwargs)

    def remove(self) -> None:
        vars(self.owner).pop(self.__name__, None)
        if self.own is not None:
            vars(self.owner)[self.__name__] = self.own


@dataclass(eq=False)
class Splice:
    """What was done to a model. It is no submodule, so the model's weights and checkpoints stay its own."""

    memory: Any
    layer: int
    handles: list[RemovableHandle | Shadow] = field(default_factory=list)

    @classmethod
    def claim(cls, model: Any, memory: Any, layer: int, save_pretrained: Callable) -> Splice:
        """`save_pretrained` takes over that method, which would otherwise drop the memory without a word."""
        check_free(model)
        record = unwrapped(model).kvmem_splice = cls(memory, layer)
        for owner in {getattr(model, "_orig_mod", model), unwrapped(model)}:
            record.handles.append(Shadow(owner, "save_pretrained", save_pretrained))
        return record

    def add_read(self, _: nn.Module, args: tuple, kwargs: dict[str, Any], output: Any) -> Any:
        return changed(output, lambda hidden: hidden + self.memory(layer_input(args, kwargs)))


def check_free(model: Any) -> None:
    if hasattr(unwrapped(model), "kvmem_splice"):
        raise ValueError("this model already has a memory attached; call kvmem.remove_memory(model) first")


def _save_bare(save_pretrained: Callable, *args: Any, **kwargs: Any) -> Any:
    warnings.warn("save_pretrained leaves the spliced memory out; kvmem.save_spliced saves it", stacklevel=3)
    return save_pretrained(*args, **kwargs)


def splice(model: Any, memory: nn.Module, layer: int | None = None) -> int:
    """Freeze `model` and make one layer return block(h) + memory(h). Returns that layer: 18 of 28, or that share."""
    check_free(model)
    layer, width = choose_layer(model, layer), model.config.get_text_config().hidden_size
    if getattr(memory, "hidden_size", width) != width:
        raise ValueError(f"the memory's hidden_size is {memory.hidden_size}, but the model's is {width}")
    if check_trainable(unwrapped(model), layer) != 3:
        raise ValueError(f"this {type(model).__name__} keeps several states a token, and a spliced memory reads one")
    pack_limit(model, layer)  # tried now, so that the memory never sees the trial
    follower = LineFollower(model, memory) if getattr(memory, "line", None) else None
    block, record = decoder_layers(model)[layer], Splice.claim(model, memory, layer, _save_bare)
    memory.to(next(block.parameters()).device)
    model.requires_grad_(False)
    record.handles += follower.hooks() if follower else []
    add_read = follower.add_read if follower else record.add_read
    record.handles.append(block.register_forward_hook(add_read, with_kwargs=True, prepend=True))
    return layer


@contextmanager
def spliced(model: Any, memory: nn.Module, layer: int | None = None) -> Iterator[int]:
    """`splice` for the length of a block, however that ends."""
    layer = splice(model, memory, layer)
    try:
        yield layer
    finally:
        remove_memory(model)


def remove_memory(model: Any) -> None:
    """Undo `splice` or `attach`: the logits are bit-identical to the bare model's again."""
    model = unwrapped(model)
    if not hasattr(model, "kvmem_splice"):
        raise ValueError("this model has no memory attached")
    for handle in model.kvmem_splice.handles:
        handle.remove()
    del model.kvmem_splice
