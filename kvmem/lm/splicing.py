"""Put a memory into one decoder layer, and take it out again."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

SPECIFIED_DEPTH = 18 / 28


def decoder_layers(model: Any) -> nn.ModuleList:
    depth = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    stacks = [part for part in model.get_decoder().modules() if isinstance(part, nn.ModuleList) and len(part) == depth]
    if not stacks or model.config.is_encoder_decoder or model.get_output_embeddings() is None:
        raise ValueError(f"model must be a causal language model with its head, not a {type(model).__name__}")
    return stacks[0]


def choose_layer(model: Any, layer: int | None = None, depth: float = SPECIFIED_DEPTH) -> int:
    """`layer`, checked; or by default the layer at that share of the model's depth."""
    count = len(decoder_layers(model))
    if layer is None:
        return min(round(depth * count), count - 1)
    if not 0 <= layer < count:
        raise ValueError(f"layer is {layer}, but this model's layers are 0 to {count - 1}")
    return layer


def layer_input(args: tuple, kwargs: dict[str, Any]) -> Tensor:
    return args[0] if args else kwargs["hidden_states"]


def changed(output: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """A layer's output with its hidden states changed; some families return a tuple."""
    return (change(output[0]), *output[1:]) if isinstance(output, tuple) else change(output)


@dataclass(eq=False)
class Splice:
    """What was done to a model. It is no submodule, so the model's weights and checkpoints stay its own."""

    memory: Any
    handles: list[RemovableHandle] = field(default_factory=list)
    shadowed: dict[str, Any] = field(default_factory=dict)  # attributes that the model had of its own

    @classmethod
    def claim(cls, model: Any, memory: Any) -> "Splice":
        if hasattr(model, "kvmem_splice"):
            raise ValueError("this model already has a memory attached; call kvmem.remove_memory(model) first")
        model.kvmem_splice = cls(memory)
        return model.kvmem_splice

    def add_read(self, _: nn.Module, args: tuple, kwargs: dict[str, Any], output: Any) -> Any:
        return changed(output, lambda hidden: hidden + self.memory(layer_input(args, kwargs)))


def splice(model: Any, memory: nn.Module, layer: int | None = None) -> int:
    """Freeze `model` and make one layer return block(h) + memory(h). Returns that layer: 18 of 28, or that share."""
    layer, width = choose_layer(model, layer), model.config.get_text_config().hidden_size
    if getattr(memory, "hidden_size", width) != width:
        raise ValueError(f"the memory's hidden_size is {memory.hidden_size}, but the model's is {width}")
    block, record = decoder_layers(model)[layer], Splice.claim(model, memory)
    memory.to(next(block.parameters()).device)
    model.requires_grad_(False)
    record.handles.append(block.register_forward_hook(record.add_read, with_kwargs=True, prepend=True))
    return layer


def remove_memory(model: Any) -> None:
    """Undo `splice` or `attach`: the logits are bit-identical to the bare model's again."""
    if not hasattr(model, "kvmem_splice"):
        raise ValueError("this model has no memory attached")
    for handle in model.kvmem_splice.handles:
        handle.remove()
    for name, original in model.kvmem_splice.shadowed.items():
        delattr(model, name)
        if original is not None:
            setattr(model, name, original)
    del model.kvmem_splice
