"""The agent's slot memory. The drafted design and the repaired one are settings of one class."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from kvmem.memory.addressing import Probe, SlotMemory, cosine_scores

INIT_STD = 0.01  # as specified
DRAFTED_WRITE_RATE = 0.1  # as specified
CENTRE_HORIZON = 50  # states; short enough to follow an encoder that is still learning
FREE_MASS = 0.1  # a slot whose faded write count is below this holds nothing


@dataclass(frozen=True)
class MemoryDesign:
    """Each of the first five fields is one repair; `DRAFTED` switches them all off."""

    cosine: bool = True  # score by cosine × `sharpness`, not by q·k / √d
    centre: bool = True  # subtract the running mean state, so that queries differ
    tied: bool = True  # writes, keys, queries and reads share one fixed basis that the optimiser cannot bend
    nearest_write: bool = True  # store the state where a read looks, not a gate's output in the worst slot
    consolidate: bool = True  # sleep merges duplicate slots
    key_bias: Literal["none", "zeroed", "default"] = "none"  # the specification's A1, its A2, and the legacy form
    sharpness: float = 9.0  # sharper reads give back less of the state; softer ones stop selecting
    novelty: float = 0.6  # a state whose best cosine is lower takes a free slot
    duplicate: float = 0.5  # sleep merges two slots whose cosine is higher
    fade: float = 0.99  # of each slot's write count, at every write


DRAFTED = MemoryDesign(cosine=False, centre=False, tied=False, nearest_write=False, consolidate=False)
REPAIRED = MemoryDesign()


class ContextMemory(SlotMemory):
    """Slots that are written with states and read by attention.

    The last `cue_dim` values of a state (by default all) are its address, and the whole state is its content.
    With `banks`, it holds that many independent memories, and states have a leading axis of that length.
    """

    centre: Tensor
    seen: Tensor
    mass: Tensor
    blank: Tensor

    def __init__(
        self,
        latent_dim: int,
        memory_dim: int = 128,
        num_slots: int = 16,
        *,
        design: MemoryDesign = REPAIRED,
        cue_dim: int | None = None,
        banks: int | None = None,
    ) -> None:
        super().__init__()
        cue_dim = latent_dim if cue_dim is None else cue_dim
        if min(latent_dim, memory_dim, num_slots, cue_dim) < 1 or cue_dim > latent_dim:
            raise ValueError("latent_dim, memory_dim, num_slots and cue_dim must be positive, cue_dim ≤ latent_dim")
        if design.key_bias not in ("none", "zeroed", "default"):
            raise ValueError(f"key_bias is {design.key_bias!r}; choose none, zeroed or default")
        self.design, self.latent_dim, self.cue_dim, self.num_slots = design, latent_dim, cue_dim, num_slots
        self.banks = banks or 1
        slots = torch.randn(num_slots, memory_dim) * INIT_STD
        self.memory = nn.Parameter(slots.repeat(banks, 1, 1) if banks else slots.clone())
        self.query_proj = nn.Linear(latent_dim, memory_dim, bias=not design.tied)
        if not design.tied:
            self.cue_query_proj = nn.Linear(cue_dim, memory_dim)
            self.value_proj = nn.Linear(memory_dim, memory_dim)
            self.output_proj = nn.Linear(memory_dim, latent_dim)
        self.key_proj = nn.Linear(memory_dim, memory_dim)  # its bias is drawn in every design, so seeds pair up
        if design.key_bias == "none":
            self.key_proj.register_parameter("bias", None)
        elif design.key_bias == "zeroed":
            nn.init.zeros_(self.key_proj.bias)
        if design.tied:
            self._tie()
        if not design.nearest_write:  # writes carry no gradient, so the gate never learns
            self.write_gate = nn.Sequential(nn.Linear(latent_dim, memory_dim), nn.Sigmoid()).requires_grad_(False)
        self.on_write = Probe()  # (slot in each bank, payload)
        self.register_buffer("centre", torch.zeros(latent_dim))
        self.register_buffer("seen", torch.zeros((), dtype=torch.long))
        self.register_buffer("mass", torch.zeros(self.banks, num_slots))
        self.register_buffer("blank", slots)

    @torch.no_grad()
    def _tie(self) -> None:
        basis = nn.init.orthogonal_(self.query_proj.weight)[:, -self.cue_dim :]
        self.key_proj.weight.copy_(basis @ basis.T)  # keeps the address part of a slot
        for frozen in (self.memory, self.query_proj, self.key_proj):
            frozen.requires_grad_(False)

    @property
    def _slots(self) -> Tensor:
        """The live slots as [banks, slots, memory_dim], outside autograd."""
        return self.memory.data.view(self.banks, self.num_slots, -1)

    def _centred(self, state: Tensor) -> Tensor:
        if state.ndim == 0 or state.shape[-1] not in (self.latent_dim, self.cue_dim):
            raise ValueError(f"state has shape {tuple(state.shape)}, but its last axis must be {self.latent_dim} long")
        return state - self.centre[-state.shape[-1] :]

    def _query(self, state: Tensor) -> Tensor:
        state = self._centred(state)
        if self.design.tied:
            return F.linear(state[..., -self.cue_dim :], self.query_proj.weight[:, -self.cue_dim :])
        return self.query_proj(state) if state.shape[-1] == self.latent_dim else self.cue_query_proj(state)

    def address(self, state: Tensor) -> tuple[Tensor, Tensor]:
        """The queries and keys of a read of these states or cues, such that its scores are q·k / √d."""
        # A write may land between a read and its backward pass, hence the copy.
        queries, keys = self._query(state), self.key_proj(self.memory.clone())
        if self.design.cosine:
            # A state at the centre, as the very first one is, has no direction and would get a gradient of 1 / eps.
            has_direction = queries.any(-1, keepdim=True)
            scale = self.design.sharpness * queries.shape[-1] ** 0.5 * has_direction
            return F.normalize(queries, dim=-1) * scale, F.normalize(keys, dim=-1)
        return queries, keys

    def read(self, state: Tensor) -> Tensor:
        """[..., latent_dim] for states [..., latent_dim] or cues [..., cue_dim]. Reading changes nothing."""
        weights = self.attend(*self.address(state.unsqueeze(-2) if state.ndim < self.memory.ndim else state))
        mixed = weights @ self.memory.clone()
        if self.design.tied:  # undo the write, so that what comes back is the stored state
            read = mixed @ self.query_proj.weight + self.centre
        else:
            read = self.output_proj(self.value_proj(mixed))
        return self.on_read(read.view(*state.shape[:-1], -1))

    @torch.no_grad()
    def observe(self, state: Tensor) -> None:
        """Move the centre towards these states without storing them. What the slots hold moves with it."""
        if self.design.centre:
            states = state.reshape(-1, self.latent_dim)
            self.seen += 1
            self.centre.lerp_(states.mean(0), 1 / min(int(self.seen), CENTRE_HORIZON))

    @torch.no_grad()
    def write(self, state: Tensor) -> None:
        """Store states [..., latent_dim], in order. Until `observe` is first called, they also set the centre."""
        if state.shape[-1:] != (self.latent_dim,) or not state.isfinite().all():
            raise ValueError(f"state must be finite and [..., {self.latent_dim}]; its shape is {tuple(state.shape)}")
        states = state.reshape(self.banks, -1, self.latent_dim)
        if self.design.nearest_write:
            if self.design.centre and not self.seen and state.numel():
                self._centre_on_writes(states.flatten(0, 1))
            for one in states.unbind(1):
                self._write_nearest(one)
        else:
            self._write_drafted(states)

    def _write_drafted(self, states: Tensor) -> None:
        scores = self.query_proj(self._centred(states)) @ self._slots.mT  # [banks, states, slots]
        worst = scores.mean(1).argmin(-1)
        self._blend(worst, self.write_gate(states).mean(1), DRAFTED_WRITE_RATE)

    def _centre_on_writes(self, states: Tensor) -> None:
        """Keep the centre at the mean of what was written, without changing what any slot gives back."""
        shift = (states.mean(0) - self.centre) * len(states) / (len(states) + self.mass.sum())
        held = self.mass >= FREE_MASS
        self.centre += shift
        self._slots[held] -= F.linear(shift, self.query_proj.weight)
        if held.all():  # noisy copies of one state look distinct until a second state gives the scale
            self.consolidate()

    def _write_nearest(self, state: Tensor) -> None:
        self.mass *= self.design.fade
        free = self.mass < FREE_MASS
        cosines = cosine_scores(self._query(state)[:, None], self.key_proj(self._slots))[:, 0]
        best, nearest = cosines.masked_fill(free, -2).max(-1)
        novel = (best < self.design.novelty) & free.any(-1)
        slot = torch.where(novel, self.mass.argmin(-1), nearest)[:, None]
        mass = self.mass.gather(1, slot).masked_fill(novel[:, None], 0) + 1
        self.mass.scatter_(1, slot, mass)
        self._blend(slot[:, 0], self.query_proj(self._centred(state)), 1 / mass)

    def _blend(self, slot: Tensor, payload: Tensor, rate: Tensor | float) -> None:
        index = (torch.arange(self.banks, device=slot.device), self.on_write(slot, payload))
        self._slots[index] = self._slots[index].lerp(payload, rate)

    @torch.no_grad()
    def consolidate(self) -> int:
        """Merge slots that hold one address, closest pair first. Returns how many slots that freed."""
        freed = 0
        while self.design.consolidate:
            keys, held = self.key_proj(self._slots), self.mass >= FREE_MASS
            held_pairs = (held[:, None] & held[..., None]).triu(1)
            cosines = cosine_scores(keys, keys).masked_fill(~held_pairs, -2)
            best, pair = cosines.flatten(1).max(-1)
            bank = (best > self.design.duplicate).nonzero()[:, 0]
            if not len(bank):
                break
            keep, drop = (bank, pair[bank] // self.num_slots), (bank, pair[bank] % self.num_slots)
            self.mass[keep] += self.mass[drop]
            self._slots[keep] = self._slots[keep].lerp(self._slots[drop], (self.mass[drop] / self.mass[keep])[:, None])
            self._slots[drop], self.mass[drop] = self.blank[drop[1]], 0
            freed += len(bank)
        return freed

    @torch.no_grad()
    def clear(self) -> None:
        """Forget everything that was written."""
        self._slots.copy_(self.blank)
        self.mass.zero_()
