"""What training a spliced memory needs from the frozen model. Everything below the memory is computed once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kvmem.lm.hardware import fast_products
from kvmem.lm.models import changed, hidden_states
from kvmem.lm.packing import Pack, in_packs, logits_above, pack_limit, padded_logits, record_layer


@dataclass
class Example:
    """A token sequence, with the states that the frozen layers give it."""

    ids: list[int]
    first: int  # the position that predicts the answer's first token
    fact_id: int  # −1 for text that the memory should ignore
    below: Tensor  # [tokens − 1, width]: the memory layer's input
    output: Any  # the same layer's own output


def encode(model: Any, tokenizer: Any, layer: int, items: Sequence[tuple[str, str, int]]) -> list[Example]:
    """Examples from (prompt, answer, fact id). An answer ends with a line break."""
    prompts = [tokenizer(prompt).input_ids for prompt, _, _ in items]
    answers = [
        tokenizer(f" {answer}\n" if answer else "\n", add_special_tokens=False).input_ids for _, answer, _ in items
    ]
    sequences = [prompt + answer for prompt, answer in zip(prompts, answers, strict=True)]
    examples: list[Example] = []
    for part in in_packs([len(ids) for ids in sequences], pack_limit(model, layer)):
        pack = Pack.of([ids[:-1] for ids in sequences[part]], model.device)
        alone = part.stop - part.start == 1
        inputs = {"input_ids": pack.ids[None]} if alone else pack.inputs(model.dtype)
        with fast_products(model):
            below, output = record_layer(model, layer, inputs)
        for owner, index in enumerate(range(part.start, part.stop)):
            mine = pack.owner == owner
            own_output = changed(output, lambda hidden, mine=mine: hidden[0, mine])  # type: ignore[misc]
            examples.append(
                Example(sequences[index], len(prompts[index]) - 1, items[index][2], below[0, mine], own_output)
            )
    return examples


def answer_logits(model: Any, layer: int, batch: Sequence[Example]) -> tuple[Tensor, Tensor, Tensor]:
    """Logits, targets and owners of the answers' tokens, running only the spliced memory and the layers above it."""
    pack = Pack.of([example.ids[:-1] for example in batch], model.device)
    scored = (pack.steps_from([example.first for example in batch]) >= 0).nonzero()[:, 0]
    with fast_products(model):
        if len(pack.ids) > pack_limit(model, layer):
            logits = padded_logits(model, pack, scored)
        else:
            below = torch.cat([example.below for example in batch])[None]
            outputs = torch.cat([hidden_states(example.output) for example in batch])[None]
            output = changed(batch[0].output, lambda _: outputs)
            logits = logits_above(model, layer, below, output, **pack.inputs(model.dtype), logits_to_keep=scored)
    return logits, Pack.of([example.ids[1:] for example in batch], model.device).ids[scored], pack.owner[scored]
