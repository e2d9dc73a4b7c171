"""Losses and schedules that the specifications propose against collapse."""

import torch
from torch import Tensor

from kvmem.memory.addressing import cosine_scores


def utilisation_loss(probs: Tensor) -> Tensor:
    """KL(mean address ‖ uniform) for addresses [..., slots]. Uniform attention satisfies it too."""
    usage = probs.flatten(0, -2).mean(0)
    return (usage * (usage.clamp_min(1e-12) * len(usage)).log()).sum()


def orthogonality_loss(slots: Tensor) -> Tensor:
    """Mean squared cosine between distinct slots [..., slots, d]."""
    distinct = ~torch.eye(slots.shape[-2], dtype=torch.bool, device=slots.device)
    return cosine_scores(slots, slots)[..., distinct].square().mean()


def annealed_temperature(epoch: int, start: float, epochs: int) -> float:
    """τ falling linearly from `start` in epoch 1 to 1 in epoch `epochs`."""
    return start + (1 - start) * min((epoch - 1) / max(epochs - 1, 1), 1)
