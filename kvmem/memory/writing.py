"""The write rule of every slot memory here: merge into a slot that is near, or else start afresh in the weakest."""

import torch
from torch import Tensor


def place(is_near: Tensor, preference: Tensor, strength: Tensor) -> tuple[Tensor, Tensor]:
    """Each bank's slot for one write, and whether the write replaces what is there. Arguments are [banks, slots]."""
    is_novel = ~is_near.any(-1)
    return torch.where(is_novel[:, None], -strength, preference.masked_fill(~is_near, -torch.inf)).argmax(-1), is_novel


def blend(slots: Tensor, mass: Tensor, slot: Tensor, kept: Tensor, payload: Tensor, weight: Tensor | float) -> None:
    """In place, move each bank's `slot` to the weighted mean of the payload and the share `kept` of what it held."""
    index = (torch.arange(len(slot), device=slot.device), slot)
    total = mass[index] * kept + weight
    slots[index] = slots[index].lerp(payload.to(slots.dtype), (weight / total)[:, None].to(slots.dtype))
    mass[index] = total
