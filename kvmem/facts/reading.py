"""Put facts before the user's last turn, beneath `generate`, so that its caller never sees them."""

from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kvmem.facts.prompts import last_turn_start, template_marks
from kvmem.facts.recalling import Recalled
from kvmem.lm.models import generation_setting
from kvmem.lm.scoring import left_padded


def note(recalled: Recalled, tokenizer: Any) -> str:
    """Each fact is one line, and a space breaks whatever in it could pass for a template's mark."""
    lines = [" ".join(f"- {slot.prompt} {slot.answer}".split()) for slot in recalled.slots]
    for mark in template_marks(tokenizer):
        for at in range(len(lines)):
            while mark in lines[at]:
                lines[at] = lines[at].replace(mark, f"{mark[0]} {mark[1:]}")
    verdict = (
        [f'- The correct answer to the next question is "{recalled.verdict.title()}".'] if recalled.verdict else []
    )
    return "\n".join(["Known facts:", *lines, *verdict, "", ""])


def with_note(ids: list[int], recalled: Recalled, tokenizer: Any, room: float) -> tuple[list[int], range, Recalled]:
    """The prompt's own tokens with as many facts as fit in `room` more, where that note is, and those facts."""
    for count in range(len(recalled.slots), 0, -1):
        text = note(fitting := Recalled(recalled.slots[:count], recalled.verdict), tokenizer)
        added = tokenizer(text, add_special_tokens=False, split_special_tokens=True).input_ids
        if len(added) <= room:
            if start := last_turn_start(tokenizer, tokenizer.decode(ids)):
                at = bisect_right(range(1, len(ids)), start, key=lambda end: len(tokenizer.decode(ids[:end])))
            else:
                at = next((at for at, token in enumerate(ids) if token not in tokenizer.all_special_ids), 0)
            return ids[:at] + added + ids[at:], range(at, at + len(added)), fitting
    return ids, range(0), Recalled(why_not="the context window is full") if recalled.slots else recalled


def new_tokens(model: Any, width: int, arguments: dict[str, Any]) -> int:
    """The most that this call of `generate` may add to prompts of this width."""
    most, length = (generation_setting(model, arguments, name) for name in ("max_new_tokens", "max_length"))
    return most or (length - width if length else 20)  # transformers' own default


@dataclass
class Insertion:
    """A batch's prompts with their notes. `generate` keeps the user's tokens, and each step's inputs get these instead.

    So streamers, stopping rules and penalties for repetition all see only what the user wrote.
    """

    input_ids: Tensor
    attention_mask: Tensor
    width: int  # of the user's batch
    shared: int  # columns at the start that are the same in both

    @classmethod
    def of(cls, ids: Tensor, mask: Tensor, prompts: list[list[int]]) -> Insertion:
        padded = left_padded(prompts, ids.device)
        lacking = (max(ids.shape[1] - padded["input_ids"].shape[1], 0), 0)
        new_ids, new_mask = (torch.nn.functional.pad(part, lacking) for part in padded.values())
        width = ids.shape[1]
        is_same = ((new_ids[:, :width] == ids) | (mask == 0)) & (new_mask[:, :width] == mask)
        return cls(new_ids, new_mask, width, min(int(is_same.all(0).cumprod(0).sum()), width - 1))

    @property
    def added(self) -> int:
        return self.input_ids.shape[1] - self.width

    def inputs(self, ids: Tensor, arguments: dict[str, Any]) -> tuple[Tensor, dict[str, Any]]:
        """For `prepare_inputs_for_generation`."""
        copies, later = len(ids) // len(self.input_ids), ids[:, self.width :]  # beams or samples a prompt
        ids = torch.cat([self.input_ids.repeat_interleave(copies, 0).to(ids.device), later], 1)
        mask = torch.cat([self.attention_mask.repeat_interleave(copies, 0).to(ids.device), torch.ones_like(later)], 1)
        changes: dict[str, Any] = {"attention_mask": mask}
        if (cache := arguments.get("cache")) is not None:
            changes["next_sequence_length"] = ids.shape[1] - int(cache.get_seq_length())
        if (positions := arguments.get("position_ids")) is not None:
            changes["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0).expand(*positions.shape[:-2], -1, -1)
        if arguments.get("token_type_ids") is not None:
            changes["token_type_ids"] = torch.zeros_like(ids)
        return ids, arguments | changes

    def rewind(self, cache: Any) -> None:
        """Leave in a cache only what comes before the notes, so that it still fits the user's tokens."""
        if cache is not None and (excess := int(cache.get_seq_length()) - self.shared) > 0:
            if any(cache.is_sliding) or any(cache.is_linear):  # these cannot go back
                cache.reset()
            else:
                cache.crop(-excess)

    @contextmanager
    def hidden_from(self, cache: Any) -> Iterator[None]:
        self.rewind(cache)
        try:
            yield
        finally:
            self.rewind(cache)
