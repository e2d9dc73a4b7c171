"""The parts of a Hugging Face causal language model that a memory needs, and the check that it has them."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

SAMPLED = 32  # weights a tensor, in a sample that identifies a model


def unwrapped(model: Any) -> Any:
    """The transformers model inside peft's or `torch.compile`'s wrapper. Adapters live inside it, and stay active."""
    model = getattr(model, "_orig_mod", model)
    if hasattr(model, "get_base_model"):
        if model.active_peft_config.is_prompt_learning:
            raise ValueError("peft's prompt learning hides the prompt's tokens from a memory; LoRA and the like work")
        model = model.get_base_model()
    if not hasattr(model, "get_decoder"):
        raise TypeError(f"model must be a loaded transformers model, not {model!r:.60}")
    return model


def decoder_layers(model: Any) -> nn.ModuleList:
    model = unwrapped(model)
    if model.config.is_encoder_decoder or not model.can_generate():
        raise ValueError(f"model must be a causal language model with its head, not a {type(model).__name__}")
    depth = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    for parent in (model.get_decoder(), model):
        for part in parent.modules():
            if isinstance(part, nn.ModuleList) and len(part) == depth:
                return part
    raise ValueError(f"a {type(model).__name__} has no single stack of decoder layers to put a memory in")


def layer_input(args: tuple, kwargs: dict[str, Any]) -> Tensor:
    return args[0] if args else kwargs["hidden_states"]


def given_tokens(args: tuple, kwargs: dict[str, Any]) -> Tensor | None:
    return args[0] if args else kwargs.get("input_ids")


def hidden_states(output: Any) -> Tensor:
    """Some families' layers return a tuple or a list."""
    return output[0] if isinstance(output, tuple | list) else output


def changed(output: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """A layer's output with its hidden states changed."""
    return (change(output[0]), *output[1:]) if isinstance(output, tuple | list) else change(output)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """No dropout and no checkpointing, but gradients, whatever mode the caller is in."""
    training = [part for part in model.modules() if part.training]
    try:
        model.eval()
        with torch.inference_mode(False), torch.enable_grad():
            yield
    finally:
        for part in training:
            part.training = True


def sample_ids(model: Any, count: int) -> list[int]:
    """Tokens to try a model on, from the middle of its vocabulary, since the ends hold special ones."""
    middle = model.config.get_text_config().vocab_size // 2
    return list(range(middle, middle + count))


def weight_sample(model: nn.Module) -> Tensor:
    """A few of every tensor's weights. Unlike a hash, they identify the model in any float type."""
    flat = [parameter.detach().flatten() for parameter in model.parameters()]
    return torch.cat([weights[:: max(len(weights) // SAMPLED, 1)][:SAMPLED].cpu().float() for weights in flat])


def same_weights(ours: Tensor, theirs: Tensor) -> bool:
    return ours.shape == theirs.shape and torch.allclose(ours, theirs, rtol=2**-7, atol=1e-7)


def token_reader(model: Any) -> nn.Module:
    """The module below the head that is given the tokens and the cache. OPT's head skips its `base_model`."""
    ids, readers = torch.tensor([sample_ids(model, 3)], device=model.device), []

    def note(module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        if given_tokens(args, kwargs) is not None:
            readers.append(module)

    with _refusing(model, "run on plain tokens"), ExitStack() as hooks, evaluating(model), torch.no_grad():
        for module in (model.base_model, model.get_decoder()):
            hooks.enter_context(module.register_forward_pre_hook(note, with_kwargs=True))
        cache = getattr(model(input_ids=ids, use_cache=True), "cache", None)
    with _refusing(model, "tell a memory how many tokens it has seen"):
        if not readers or cache is None or cache.get_seq_length() != ids.shape[1]:
            raise ValueError("it has no attention cache")
    return readers[0]


def check_trainable(model: Any, layer: int) -> int:
    """Refuse a model in which nothing added at this layer could be learnt. Returns the states' number of axes."""
    ids, added = torch.tensor([sample_ids(model, 3)], device=model.device), []

    def add_zeros(hidden: Tensor) -> Tensor:
        added.append(torch.zeros_like(hidden, requires_grad=True))
        return hidden.detach() + added[-1]

    with _refusing(model, f"be trained through layer {layer}"), evaluating(model):
        if any(type(part).__module__.startswith("torch.ao.nn.quantized") for part in model.modules()):
            raise ValueError("torch's int8 layers have no gradient; use the float model")
        with decoder_layers(model)[layer].register_forward_hook(lambda _, __, output: changed(output, add_zeros)):
            logits = model(input_ids=ids.clone(), use_cache=False).logits.float()
        if len(added) != 1:
            raise ValueError(f"that layer is called {len(added)} times in a pass")
        (gradient,) = torch.autograd.grad(logits[0, 0].logsumexp(-1), added)
        if not (gradient.isfinite().all() and gradient.any()):
            raise ValueError("the gradient there is zero or not finite")
        if gradient[..., 1:, :].norm() > 1e-2 * gradient.norm():
            raise ValueError("it is not causal, since its first token sees later ones")
    return gradient.ndim


@contextmanager
def _refusing(model: Any, what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each family fails in its own way
        raise ValueError(f"this {type(model).__name__} cannot {what}: {error}") from error


def generation_setting(model: Any, arguments: dict[str, Any], name: str) -> Any:
    """What a call of `generate` will use: its own argument, or else its configuration's, or else the model's."""
    given = getattr(arguments.get("generation_config"), name, None)
    return arguments.get(name, getattr(model.generation_config, name) if given is None else given)
