"""Keep a penalty on repetition from changing a recited answer, whose digits and words may well have come before."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList, RepetitionPenaltyLogitsProcessor

from kvmem.lm.models import generation_setting


@dataclass
class Unpenalised:
    """A logits processor that gives each row's next answer token back what the penalty can have taken."""

    factor: float
    width: int  # of the prompts
    rows: int
    remaining: dict[int, tuple[int, ...]]  # the tokens that each firing row has still to say

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        step, copies, scores = input_ids.shape[1] - self.width, len(scores) // self.rows, scores.clone()
        for row, tokens in self.remaining.items():
            if step < len(tokens):
                own = scores[row * copies : (row + 1) * copies, tokens[step]]
                own.copy_(torch.where(own > 0, own * self.factor, own / self.factor))
        return scores


def sparing(model: Any, ids: Tensor, remaining: dict[int, tuple[int, ...]], arguments: dict) -> dict[str, Any]:
    """The arguments of `generate`, with that processor if there is a penalty."""
    theirs = arguments.get("logits_processor") or []
    given = (each.penalty for each in theirs if isinstance(each, RepetitionPenaltyLogitsProcessor))
    if (penalty := next(given, generation_setting(model, arguments, "repetition_penalty") or 1)) == 1:
        return arguments
    ours = Unpenalised(max(penalty, 1 / penalty), ids.shape[1], len(ids), remaining)
    return arguments | {"logits_processor": LogitsProcessorList([ours, *theirs])}
