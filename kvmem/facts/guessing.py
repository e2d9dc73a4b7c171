"""A first guess at a value, in closed form, from the model's head alone."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from kvmem.lm.models import changed, decoder_layers, sample_ids

SAMPLED_ROWS = 8192  # of the head, for their mean and covariance
RIDGE = 1e-3  # ÷ the median variance


@torch.no_grad()
def _head_input(model: Any, state: Tensor) -> Tensor:
    """What the head is given when the last layer puts out this state."""
    seen: list[Tensor] = []
    with (
        decoder_layers(model)[-1].register_forward_hook(
            lambda _, __, output: changed(output, lambda hidden: state.to(hidden).expand_as(hidden).clone())
        ),
        model.get_output_embeddings().register_forward_pre_hook(lambda _, states: seen.append(states[0])),
    ):
        model(input_ids=torch.tensor([sample_ids(model, 1)], device=model.device), use_cache=False)
    return seen[0].flatten().float()


class Guesser:
    """Least squares: at each position, the value should raise its token's logit, and move the others' little.

    With rows w of the head, their covariance C and the positions' signs s, that is (C ⊙ Σ s sᵀ)⁻¹ Σ s ⊙ w.
    """

    def __init__(self, model: Any, signs: Tensor) -> None:
        self.head = model.get_output_embeddings().weight.detach()
        self.signs, self.inverses = signs.to(self.head.device), dict[int, Tensor]()
        self.is_blind = self.head.shape[1] != signs.shape[1]  # some models project their states before the head
        if self.is_blind:
            return
        # The last norm leaves a state of ±1s as it is, but for its gain; the difference cancels any bias.
        pattern = self.signs.new_tensor([1, -1]).repeat(signs.shape[1])[: signs.shape[1]]
        self.gain = ((_head_input(model, pattern) - _head_input(model, -pattern)).to(pattern) / 2) * pattern
        rows = self.head[:: max(len(self.head) // SAMPLED_ROWS, 1)].float() * self.gain
        self.mean, self.covariance = rows.mean(0), rows.T.cov()

    def _inverse(self, length: int) -> Tensor:
        if length not in self.inverses:
            crosstalk = self.covariance * (self.signs[:length].T @ self.signs[:length])
            crosstalk.diagonal().add_(RIDGE * self.covariance.diagonal().median())
            self.inverses[length] = torch.linalg.inv(crosstalk)
        return self.inverses[length]

    def _vector(self, tokens: Sequence[int]) -> Tensor:
        if self.is_blind:
            return self.signs[0]
        rows = (self.head[list(tokens)].float() * self.gain - self.mean) * self.signs[: len(tokens)]
        whitened = rows @ self._inverse(len(tokens))
        return (whitened / (whitened * rows).sum(-1, keepdim=True)).sum(0)  # so that each token gets as high a logit

    def __call__(self, answer: Sequence[int]) -> Tensor:
        """Unit vectors [vectors, width]."""
        span = len(self.signs)
        return F.normalize(torch.stack([self._vector(answer[at : at + span]) for at in range(0, len(answer), span)]))
