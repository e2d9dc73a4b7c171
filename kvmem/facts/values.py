"""What a slot's value does to a hidden state, and the search for a value that makes the model say an answer."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from kvmem.facts.guessing import Guesser
from kvmem.lm.packing import Pack, PackedPass, PaddedPass, pack_limit

RADIUS = 5.0  # a value's rms ÷ the state's. At 1, values work after the taught prompt but not inside a chat
RATE = 0.15  # the first steps' length ÷ the value's
MOMENTUM = 0.5
LEARNT = 0.01  # nats over the whole answer; low enough for sampling
MAX_STEPS = 100
SPAN = 8  # answer positions a vector; more would crowd it, and the answer would depend on its context


def step_signs(width: int) -> Tensor:
    """Fixed random ±1s [SPAN, width]. They let one vector mean something different at each position of an answer."""
    return torch.randint(2, (SPAN, width), generator=torch.Generator().manual_seed(0)) * 2.0 - 1


def signed(value: Tensor, signs: Tensor, step: int) -> Tensor:
    """What a slot's value [vectors, width] adds at this position of its answer."""
    return value[step // len(signs)] * signs[step % len(signs)]


def steered(hidden: Tensor, signed_values: Tensor) -> Tensor:
    """The states with values added, each in units of its state's own rms."""
    size = hidden.detach().float().square().mean(-1, keepdim=True).sqrt()
    return (hidden + size * signed_values.to(hidden.device)).to(hidden.dtype)


def fit_values(
    model: Any, layer: int, guess: Guesser, prompts: Sequence[Sequence[int]], answers: Sequence[Sequence[int]]
) -> list[tuple[Tensor, float]]:
    """A value [vectors, width] for each fact: its guess, then gradient descent through the layers above `layer`.

    Facts do not interact. In a model that can be packed, prompts pass through once, and each step runs only the
    answer positions of the facts that are not learnt yet. Each value comes with its answer's loss in nats.
    """
    device = model.device
    pack = Pack.of([[*prompt, *answer[:-1]] for prompt, answer in zip(prompts, answers, strict=True)], device)
    step = pack.steps_from([len(prompt) - 1 for prompt in prompts])
    target = torch.zeros_like(step).masked_scatter(step >= 0, Pack.of(answers, device).ids)
    run = (PackedPass if len(pack.ids) <= pack_limit(model, layer) else PaddedPass)(model, layer, pack)
    signs = guess.signs.to(device)

    def losses(values: Tensor, active: Tensor) -> Tensor:
        tokens = (active[pack.owner] & (step >= 0)).nonzero()[:, 0]
        added = values[pack.owner[tokens], step[tokens] // SPAN] * signs[step[tokens] % SPAN]
        logits = run(tokens, partial(steered, signed_values=added))
        nats = F.cross_entropy(logits, target[tokens], reduction="none")
        return nats.new_zeros(len(prompts)).index_add(0, pack.owner[tokens], nats)

    radius = RADIUS * signs.shape[1] ** 0.5
    guesses = [guess(answer) for answer in answers]
    values = radius * pad_sequence(guesses, batch_first=True).to(device)
    velocity, best = torch.zeros_like(values), torch.zeros_like(values)
    lowest = torch.full((len(prompts),), torch.inf, device=device)
    rate = torch.full_like(lowest, RATE)
    for _ in range(MAX_STEPS):
        active = lowest > LEARNT
        loss = losses(values.requires_grad_(), active)
        better = active & (loss < lowest)
        best[better], lowest[better] = values.detach()[better], loss.detach()[better]
        rate = torch.where(better, rate, rate * 0.7)
        if (lowest <= LEARNT).all():
            break
        velocity = MOMENTUM * velocity + F.normalize(torch.autograd.grad(loss.sum(), values)[0], dim=-1)
        move = radius * rate[:, None, None] * F.normalize(velocity, dim=-1)
        values = F.normalize(values.detach() - move, dim=-1) * radius
    found = zip(best.cpu(), map(len, guesses), lowest.tolist(), strict=True)
    return [(value[:count].clone(), nats) for value, count, nats in found]
