"""The agent's slot memory. The drafted design and the repaired one are settings of one class."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from kvmem.memory.addressing import Probe, SlotMemory, check_tensor, cosine_scores, unit
from kvmem.memory.writing import blend, place

INIT_STD = 0.01  # as specified
DRAFTED_WRITE_RATE = 0.1  # as specified
CENTRE_HORIZON = 50  # states; short enough to follow an encoder that is still learning
FREE_MASS = 0.1  # a slot whose faded write count is below this is given up when a new state finds no empty one
LEAST_MASS = 1e-4  # fading stops here, since 0 means empty
COPY = 0.002  # squared distance ÷ the variance of what is held, and ÷ the state's own squared length
MUCH_NEARER = 0.25  # a ratio of squared distances
BLOCK = 256  # states that are tried together for a slot each
SHARP_FOR = 16  # slots; with more in use, reads sharpen so that all the others together still weigh little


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
    A tied design's slots hold whole states, so they are at least `latent_dim` wide, whatever `memory_dim` is.
    """

    centre: Tensor
    seen: Tensor
    mass: Tensor
    gap: Tensor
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
        memory_dim = max(memory_dim, latent_dim) if design.tied else memory_dim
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
        # Each slot's squared distance to its nearest when last measured, which finds a close pair without trying all.
        self.register_buffer("gap", torch.zeros(self.banks, num_slots), persistent=False)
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

    @property
    def _centres_itself(self) -> bool:
        """Until `observe` says that states are a drifting stream, each is taken for a thing to keep."""
        return self.design.tied and self.design.centre and self.design.nearest_write and not self.seen

    def _centred(self, state: Tensor) -> Tensor:
        if state.ndim == 0 or state.shape[-1] not in (self.latent_dim, self.cue_dim):
            raise ValueError(f"state has shape {tuple(state.shape)}, but its last axis must be {self.latent_dim} long")
        return state.to(self.centre.dtype) - self.centre[-state.shape[-1] :]

    def _query(self, state: Tensor) -> Tensor:
        state = self._centred(state)
        if self.design.tied:
            return F.linear(state[..., -self.cue_dim :], self.query_proj.weight[:, -self.cue_dim :])
        return self.query_proj(state) if state.shape[-1] == self.latent_dim else self.cue_query_proj(state)

    def _held(self) -> Tensor:
        return (self.mass > 0).view(self.memory.shape[:-1])

    def _mean_held(self, rows: Tensor) -> Tensor:
        """[..., slots, d] → [..., 1, d]. Each slot counts once, however often it was written."""
        held = (self.mass > 0).view(rows.shape[:-1])
        return (held / held.sum(-1, keepdim=True).clamp(min=1)).to(rows.dtype)[..., None, :] @ rows

    def address(self, state: Tensor) -> tuple[Tensor, Tensor]:
        """The queries and keys of a read of these states or cues, such that its scores are q·k / √d."""
        # A write may land between a read and its backward pass, hence the copy.
        queries, keys = self._query(state), self.key_proj(self.memory.clone())
        if self._centres_itself:
            mean = self._mean_held(keys)
            queries, keys = queries - mean, torch.where(self._held()[..., None], keys - mean, keys)
        if not self.design.cosine:
            return queries, keys
        scale: Tensor | float = self.design.sharpness * queries.shape[-1] ** 0.5
        if self.num_slots > SHARP_FOR:
            crowd = self._held().sum(-1)[..., None, None].clamp(min=SHARP_FOR)
            scale = scale * (crowd.log() / math.log(SHARP_FOR)).to(queries.dtype)
        # A state at the centre, as the very first one is, has no direction and would get a gradient of 1 / eps.
        return unit(queries) * queries.any(-1, keepdim=True) * scale, unit(keys)

    def attend(self, queries: Tensor, keys: Tensor, temperature: float = 1.0, mask: Tensor | None = None) -> Tensor:
        """Empty slots are not read, unless nothing is held: then a bank is the specification's random one."""
        held = self._held()[..., None, :]
        return super().attend(queries, keys, temperature, held | ~held.any(-1, keepdim=True) if mask is None else mask)

    @torch.no_grad()
    def _nearby(self, state: Tensor) -> Tensor:
        """The slots that are not much farther than the nearest, since a cosine cannot tell a state from its double."""
        stored = (self.memory @ self.query_proj.weight[:, -state.shape[-1] :]).float()
        distances = torch.cdist(self._centred(state).float(), stored, compute_mode="donot_use_mm_for_euclid_dist")
        distances = distances.square().masked_fill(~self._held()[..., None, :], torch.inf)
        return MUCH_NEARER * distances <= distances.amin(-1, keepdim=True)

    def read(self, state: Tensor) -> Tensor:
        """[..., latent_dim] for states [..., latent_dim] or cues [..., cue_dim]. Reading changes nothing."""
        check_tensor("state", state)
        asked = state.unsqueeze(-2) if state.ndim < self.memory.ndim else state
        weights = self.attend(*self.address(asked), mask=self._nearby(asked) if self._centres_itself else None)
        mixed = weights @ self.memory.clone()
        if self.design.tied:  # undo the write, so that what comes back is the stored state
            read = mixed @ self.query_proj.weight + self.centre
        else:
            read = self.output_proj(self.value_proj(mixed))
        return self.on_read(read.view(*state.shape[:-1], self.latent_dim))

    def _checked(self, state: Tensor) -> Tensor:
        check_tensor("state", state)
        state = state.to(self.centre.dtype)
        if state.shape[-1:] != (self.latent_dim,):
            raise ValueError(f"state must be [..., {self.latent_dim}], not {list(state.shape)}")
        if not state.isfinite().all():
            raise ValueError(f"state holds NaN, or a value that is infinite in {state.dtype}")
        return state

    @torch.no_grad()
    def observe(self, state: Tensor) -> None:
        """Move the centre towards these states without storing them.

        Once it has settled, a move is taken for the encoder's drift, and what the slots hold moves with it.
        """
        states = self._checked(state).reshape(-1, self.latent_dim)
        if self.design.centre and len(states):
            self.seen += 1
            move = (states.mean(0) - self.centre) / min(int(self.seen), CENTRE_HORIZON)
            self.centre += move
            if self.seen <= CENTRE_HORIZON:
                self._slots[self.mass > 0] -= F.linear(move, self.query_proj.weight)

    @torch.no_grad()
    def write(self, state: Tensor) -> None:
        """Store states [..., latent_dim], in order."""
        if self.banks > 1 and (state.ndim < 2 or len(state) != self.banks):
            raise ValueError(f"state has shape {tuple(state.shape)}, but its first axis must be the {self.banks} banks")
        states = self._checked(state).reshape(self.banks, -1, self.latent_dim)
        if self.design.nearest_write:
            for block in states.split(BLOCK, 1):
                for one in block[:, self._write_distinct(block) :].unbind(1):
                    self._write_nearest(one)
        elif states.numel():
            self._write_drafted(states)

    def _write_drafted(self, states: Tensor) -> None:
        scores = self.query_proj(self._centred(states)) @ self._slots.mT  # [banks, states, slots]
        payload = self.write_gate(states).mean(1)
        worst = (torch.arange(self.banks, device=states.device), self.on_write(scores.mean(1).argmin(-1), payload))
        self._slots[worst] = self._slots[worst].lerp(payload, DRAFTED_WRITE_RATE)

    def _fade(self) -> None:
        self.mass.copy_(torch.where(self.mass > LEAST_MASS, self.mass * self.design.fade, self.mass))

    def _write_distinct(self, states: Tensor) -> int:
        """Write at once the first states that are clearly no copies, while slots are empty. Returns how many.

        It does what `_write_nearest` would, with one matrix of distances in place of a search a state.
        """
        if not self._centres_itself or self.banks > 1 or states.shape[1] < 2:
            return 0
        is_held = self.mass[0] > 0
        empty, held = (~is_held).nonzero()[:, 0], self._slots[0, is_held]
        if not len(states := states[0, : len(empty)]):
            return 0
        queries = self._query(states).float()
        keys = torch.cat([(self.key_proj(held) if self.cue_dim < self.latent_dim else held).float(), queries])
        keys = keys - keys.mean(0)
        is_later = torch.ones(len(states), len(keys), dtype=torch.bool, device=keys.device).triu(len(held))
        gaps = torch.cdist(keys[len(held) :], keys).square().masked_fill(is_later, torch.inf).amin(-1)
        # No variance exceeds the farthest key's distance, and the margin covers the rounding of these distances.
        count = int((gaps > 2 * COPY * keys.square().sum(-1).max()).cumprod(0).sum())
        slots, payloads = empty[:count], self.query_proj(self._centred(states[:count])).to(states.dtype)
        self._slots[0, slots], self.gap[0, slots] = payloads.to(self.memory.dtype), gaps[:count].to(self.gap.dtype)
        totals = held.float().sum(0) + payloads.float().cumsum(0) - payloads
        means = totals / (len(held) + torch.arange(count, device=keys.device)[:, None]).clamp(min=1)
        for slot, centred in zip(slots[:, None], (payloads - means).to(states.dtype)[:, None], strict=True):
            self._fade()
            self.mass.index_fill_(1, self.on_write(slot, centred), 1)
        return count

    def _write_nearest(self, state: Tensor) -> None:
        self._fade()
        payload, query = self.query_proj(self._centred(state)).to(state.dtype), self._query(state)[:, None]
        if self._centres_itself:
            slot, is_novel = self._place_apart(query)
            self.on_write(slot, payload - self._mean_held(self._slots)[:, 0])
        else:
            cosines = cosine_scores(query, self.key_proj(self._slots))[:, 0]
            slot, is_novel = place(self._is_near(cosines), cosines, self.mass)
            self.on_write(slot, payload)
        blend(self._slots, self.mass, slot, ~is_novel, payload, 1)

    def _is_near(self, cosines: Tensor) -> Tensor:
        """With no slot to give up, any is near enough."""
        has_room = (self.mass < FREE_MASS).any(-1, keepdim=True)
        return (self.mass > 0) & ((cosines >= self.design.novelty) | ~has_room)

    def _place_apart(self, query: Tensor) -> tuple[Tensor, Tensor]:
        """While a slot is empty, only a copy merges.

        When none is, two slots that are much nearer to each other merge to make room. Failing that, a faded slot is
        given up, unless the state is much nearer to what is held than that slot is.
        """
        query, keys, banks = query.float(), self._slots.float(), torch.arange(self.banks, device=query.device)
        if self.cue_dim < self.latent_dim:
            keys = self.key_proj(self._slots).float()

        def distances_to(point: Tensor) -> Tensor:
            return torch.linalg.vector_norm(keys - point, dim=-1).square().masked_fill(self.mass == 0, torch.inf)

        def twin_of(slot: Tensor) -> tuple[Tensor, Tensor]:
            gap, twin = distances_to(keys[banks, slot, None]).scatter(1, slot[:, None], torch.inf).min(-1)
            self.gap[banks, slot] = gap.to(self.gap.dtype)
            return gap, twin

        mean, distances = self._mean_held(keys), distances_to(query)
        variance = self._mean_held(distances_to(mean).nan_to_num(posinf=0)[..., None])[:, 0]
        is_near = distances <= COPY * torch.minimum(variance, query.square().sum(-1))
        if (is_full := self.mass.all(-1) & ~is_near.any(-1)).any():
            gap, keep = twin_of(drop := self.gap.argmin(-1))
            merges = is_full & (gap < MUCH_NEARER * distances.amin(-1))
            is_lesser_loss = distances < MUCH_NEARER * twin_of(self.mass.argmin(-1))[0][:, None]
            is_alike = self._is_near(cosine_scores(query - mean, keys - mean)[:, 0])
            is_near |= (is_alike | is_lesser_loss) & (is_full & ~merges)[:, None]
            self._merge(banks[merges], keep[merges], drop[merges])
        slot, is_novel = place(is_near, -distances, self.mass)
        self.gap[banks[is_novel], slot[is_novel]] = distances.amin(-1)[is_novel].to(self.gap.dtype)
        return slot, is_novel

    def _merge(self, bank: Tensor, keep: Tensor, drop: Tensor) -> None:
        self.mass[bank, keep] += self.mass[bank, drop]
        share = (self.mass[bank, drop] / self.mass[bank, keep])[:, None]
        self._slots[bank, keep] = self._slots[bank, keep].lerp(self._slots[bank, drop], share)
        self._slots[bank, drop], self.mass[bank, drop] = self.blank[drop], 0

    @torch.no_grad()
    def consolidate(self, room: int | None = None) -> int:
        """Merge slots that hold one address, closest pair first, or only until `room` slots of a bank are empty.

        Returns how many slots that freed.
        """
        freed = 0
        while self.design.consolidate:
            keys, held = self.key_proj(self._slots), self.mass > 0
            keys = keys - self._mean_held(keys) if self._centres_itself else keys
            held_pairs = (held[:, None] & held[..., None]).triu(1)
            best, pair = cosine_scores(keys, keys).masked_fill(~held_pairs, -2).flatten(1).max(-1)
            is_crowded = (~held).sum(-1) < (self.num_slots if room is None else room)
            bank = ((best > self.design.duplicate) & is_crowded).nonzero()[:, 0]
            if not len(bank):
                break
            self._merge(bank, pair[bank] // self.num_slots, pair[bank] % self.num_slots)
            freed += len(bank)
        return freed

    @torch.no_grad()
    def clear(self, banks: int | list[int] | Tensor | None = None) -> None:
        """Forget everything; or what was written to the banks that indices or a mask pick, keeping the centre."""
        chosen = torch.arange(self.banks, device=self.mass.device)
        if banks is None:
            self.centre.zero_()
            self.seen.zero_()
        else:
            chosen = chosen[banks].flatten()
            if len(chosen.unique()) < len(chosen):
                raise ValueError("banks names a bank twice; a mask must be of type bool")
        self._slots[chosen], self.mass[chosen] = self.blank, 0
