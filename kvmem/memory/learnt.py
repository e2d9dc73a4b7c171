"""A slot memory that learns what to store, under which key, and what to ask for. It stands where a GRU would."""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from kvmem.memory.addressing import Probe, SlotMemory
from kvmem.memory.writing import blend, place

FREQUENCIES = 16  # of the clock
SHARPNESS = 6.0
LEAST_GATE = 1e-4  # keeps a slot's mean defined
EMPTY = -1e4  # the score of a slot that holds nothing
BLOCK = 128  # steps computed side by side; cost within a block is quadratic
TS = 0.5
QS = 0.06
FI = -4.5
GI = -2.0
FS = 0.1
GS = 1.0


@dataclass(frozen=True)
class SlotState:
    """What a batch of episodes has written so far. `state[rows]` selects episodes."""

    slots: Tensor  # [batch, slots, key + value], each the gate-weighted mean of its writes
    mass: Tensor  # [batch, slots], the sum of those gates; 0 in an empty slot
    written: Tensor  # [batch, slots], the time of the last write
    clocks: Tensor  # [batch, slots, clock], that time as sines and cosines
    time: Tensor  # [batch], steps since the episode began
    placed: Tensor  # [batch, 2], the last write's slot, and whether it replaced what was there

    def __getitem__(self, rows: Tensor | slice | list[int]) -> Self:
        return type(self)(*(part[rows] for part in vars(self).values()))

    def detach(self) -> Self:
        return replace(self, slots=self.slots.detach(), mass=self.mass.detach())


class LearntMemory(SlotMemory):
    """Each step writes its input to one of `num_slots` slots, and then reads them by attention.

    `step` acts, at a constant cost. Calling the module passes over whole sequences, with the same outputs. Neither
    changes the state that it is given.
    """

    frequencies: Tensor

    def __init__(
        self,
        input_dim: int,
        output_dim: int,
        num_slots: int = 64,
        *,
        key_dim: int = 32,
        value_dim: int = 32,
        novelty: float = 0.6,
        patience: float = 64.0,
    ) -> None:
        super().__init__()
        if min(input_dim, output_dim, num_slots, key_dim, value_dim, patience) <= 0:
            raise ValueError("input_dim, output_dim, num_slots, key_dim, value_dim and patience must be positive")
        self.input_dim, self.output_dim, self.num_slots = input_dim, output_dim, num_slots
        self.novelty, self.patience = novelty, patience
        self.widths = [key_dim, value_dim]
        self.key, self.value, self.gate = (nn.Linear(input_dim, width) for width in (key_dim, value_dim, 1))
        self.query = nn.Linear(input_dim, key_dim)
        nn.init.zeros_(self.query.weight)
        nn.init.zeros_(self.query.bias)
        self.log_sharpness = nn.Parameter(torch.tensor(math.log(SHARPNESS)))
        self.time_query = nn.Linear(input_dim, key_dim + 4 * FREQUENCIES)
        nn.init.zeros_(self.time_query.weight)
        nn.init.zeros_(self.time_query.bias)
        self.log_fade = nn.Parameter(torch.tensor(FI))
        self.read_gate = nn.Linear(input_dim, 3 * value_dim)
        self.output = nn.Linear(3 * value_dim, output_dim)
        self.on_write = Probe()  # (slot in each episode, payload)
        # Denser at the slow end, and with no common period.
        self.register_buffer("frequencies", math.pi * ((torch.arange(FREQUENCIES) + 0.5) / FREQUENCIES) ** 1.5)

    def blank(self, batch: int) -> SlotState:
        """The state in which episodes begin."""
        slots = self.frequencies.new_zeros(batch, self.num_slots, sum(self.widths))
        written = torch.zeros_like(slots[..., 0], dtype=torch.long)
        clocks = slots.new_zeros(batch, self.num_slots, 2 * FREQUENCIES)
        return SlotState(slots, slots[..., 0], written, clocks, written[:, 0], written.new_zeros(batch, 2))

    def reset(self, state: SlotState, ended: Tensor) -> SlotState:
        """The state with the episodes emptied where `ended` [batch] is true."""
        return replace(state, mass=state.mass.masked_fill(ended[:, None], 0), time=state.time.masked_fill(ended, 0))

    def _clock(self, time: Tensor) -> Tensor:
        phase = time[..., None] * self.frequencies
        return torch.cat([phase.cos(), phase.sin()], -1)

    def writes(self, inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For inputs [..., input_dim]: the payloads (key, then value), their gates, and their rates of fading."""
        payloads = torch.cat([F.normalize(self.key(inputs), dim=-1), self.value(inputs)], -1)
        gates = (GS * self.gate(inputs)[..., 0] + GI).sigmoid() + LEAST_GATE
        return payloads, gates, self.log_fade.exp().expand_as(gates)

    def _matches(self, inputs: Tensor, clock: Tensor, keys: Tensor, values: Tensor, clocks: Tensor) -> Tensor:
        """[batch, steps, 2, slots]: one read asks by likeness, and the other by time."""
        like = F.normalize(self.key(inputs) + QS * self.query(inputs), dim=-1) * self.log_sharpness.exp()
        kind, a, b, c, d = (QS * self.time_query(inputs)).split([keys.shape[-1], *[FREQUENCIES] * 4], -1)
        # A 2×2 matrix a frequency, so that a query can point at any shift or reflection of the present time.
        cos, sin = clock.chunk(2, -1)
        when = torch.cat([a * cos + b * sin, c * cos + d * sin], -1)
        return torch.stack([like @ keys.mT, kind @ values.mT + when @ clocks.mT], -2)

    @torch.no_grad()
    def choose(self, state: SlotState, key: Tensor) -> tuple[Tensor, Tensor]:
        """Where a write goes: to an empty slot, or the stalest with a like key, or else the weakest."""
        keys, age = state.slots[..., : self.widths[0]], (state.time[:, None] - state.written).to(key.dtype)
        is_near = (key[:, None] @ keys.mT)[:, 0] > self.novelty * torch.linalg.vector_norm(keys, dim=-1)
        return place(is_near & state.mass.all(-1, keepdim=True), age, state.mass.log() - age / self.patience)

    def _write(self, state: SlotState, payload: Tensor, gate: Tensor, fade: Tensor) -> SlotState:
        slot, is_novel = self.choose(state, payload[:, : self.widths[0]])
        index = (torch.arange(len(slot), device=slot.device), self.on_write(slot, payload.detach()))
        kept = torch.where(is_novel, 0, (-fade * (state.time - state.written[index]).clamp(min=0)).exp())
        slots, mass = state.slots.clone(), state.mass.clone()
        blend(slots, mass, slot, kept, payload, gate)
        written, clocks = state.written.index_put(index, state.time), state.clocks.index_put(index, self._clock(state.time))
        return SlotState(slots, mass, written, clocks, state.time + 1, torch.stack([slot, is_novel], -1))

    def _weights(self, matches: Tensor, mass: Tensor) -> Tensor:
        """[batch, steps, 3, slots]: the two reads' attention, and the masses themselves, since a softmax cannot count.

        Adding log mass makes a merged slot weigh what its writes would apart.
        """
        mass = mass[:, :, None]
        scores = matches + mass.clamp(min=LEAST_GATE).log().masked_fill(mass == 0, EMPTY)
        return torch.cat([self.on_weights(self.on_scores(scores).softmax(-1)) * (mass > 0), mass], 2)

    def _output(self, inputs: Tensor, weights: Tensor, values: Tensor, own: Tensor) -> Tensor:
        like, timed, tally = (weights.flatten(1, 2) @ values).unflatten(1, (-1, 3)).unbind(2)
        reads = torch.cat([like, timed, (TS * (tally + own)).asinh()], -1)
        return self.on_read(self.output(reads * self.read_gate(inputs).sigmoid()))

    def _begin(self, inputs: Tensor, state: SlotState | None, axes: list[str]) -> SlotState:
        if inputs.ndim != len(axes) + 1 or inputs.shape[-1] != self.input_dim or not inputs.numel():
            raise ValueError(f"inputs must be [{', '.join(axes)}, {self.input_dim}], not {list(inputs.shape)}")
        if state is not None and len(state.time) != len(inputs):
            raise ValueError(f"the state holds {len(state.time)} episodes, but inputs has {len(inputs)}")
        return self.blank(len(inputs)) if state is None else state

    def step(self, inputs: Tensor, state: SlotState | None = None) -> tuple[Tensor, SlotState]:
        """inputs [batch, input_dim] → outputs [batch, output_dim], and the next state."""
        state = self._begin(inputs, state, ["batch"])
        payload, gate, fade = self.writes(inputs)
        keys, values = state.slots.split(self.widths, -1)
        weights = self._weights(self._matches(inputs[:, None], self._clock(state.time[:, None]), keys, values, state.clocks), state.mass[:, None])
        own = (payload[:, self.widths[0]:] * gate[:, None])[:, None]
        return self._output(inputs[:, None], weights, values, own)[:, 0], self._write(state, payload, gate, fade)

    def forward(
        self, inputs: Tensor, state: SlotState | None = None, starts: Tensor | None = None, placed: Tensor | None = None
    ) -> tuple[Tensor, SlotState]:
        """inputs [batch, steps, input_dim] → outputs [batch, steps, output_dim], and the last state.

        `starts` [batch, steps] is true at the first step of a new episode. Only the choice of slots has to go step by
        step: to skip it, stack each `state.placed` that `step` gave, as `placed` [batch, steps, 2].
        """
        state = self._begin(inputs, state, ["batch", "steps"])
        starts = torch.zeros_like(inputs[..., 0], dtype=torch.bool) if starts is None else starts.bool()
        if starts.shape != inputs.shape[:2] or (placed is not None and placed.shape != (*starts.shape, 2)):
            raise ValueError(f"starts must be {list(inputs.shape[:2])}, and placed {[*inputs.shape[:2], 2]}")
        outputs = []
        for first in range(0, inputs.shape[1], BLOCK):
            block = slice(None), slice(first, first + BLOCK)
            output, state = self._block(inputs[block], state, starts[block], None if placed is None else placed[block])
            outputs.append(output)
        return torch.cat(outputs, 1), state

    @torch.no_grad()
    def _placements(self, state: SlotState, writes: tuple[Tensor, ...], starts: Tensor) -> Tensor:
        placed = []
        for step in range(starts.shape[1]):
            state = self._write(self.reset(state, starts[:, step]), *(part[:, step] for part in writes))
            placed.append(state.placed)
        return torch.stack(placed, 1)

    def _block(
        self, inputs: Tensor, state: SlotState, starts: Tensor, placed: Tensor | None
    ) -> tuple[Tensor, SlotState]:
        """Attention over every version of every slot, masked to those that stood at each step.

        Version i < slots is slot i as the block found it, and version slots + t is what step t's write left.
        """
        size, step = state.mass.shape[1], torch.arange(inputs.shape[1], device=inputs.device)
        version = torch.arange(size + len(step), device=inputs.device)
        old, new = version[:size], version[size:, None]
        time = step - torch.where(starts, step, -state.time[:, None]).cummax(1).values
        clock, (payloads, gates, fades) = self._clock(time), self.writes(inputs)
        placed = self._placements(state, (payloads, gates, fades), starts) if placed is None else placed
        slot, is_novel = placed[..., :1], placed[..., 1:].bool()
        written, clocks = torch.cat([state.written, time], 1), torch.cat([state.clocks, clock], 1)

        standing = torch.where(slot == old, new, old).cummax(1).values  # [batch, steps, slots]
        found = torch.cat([old.expand(len(inputs), 1, -1), standing[:, :-1]], 1)
        origin = torch.where((slot == old) & is_novel, new, old).cummax(1).values.gather(2, slot)  # [batch, steps, 1]
        origins = torch.cat([old.expand(len(inputs), -1), origin[..., 0]], 1)
        is_part = (origins[:, None] == origin) & (version <= new)
        kept = (-self.log_fade.exp() * (time[..., None] - written[:, None]).clamp(min=0)).exp()
        shares = is_part * kept * torch.cat([state.mass, gates], 1)[:, None]
        totals = shares.sum(-1)
        means = shares @ torch.cat([state.slots, payloads], 1) / totals[..., None]
        versions, masses = torch.cat([state.slots, means], 1), torch.cat([state.mass, totals], 1)

        earliest = torch.where(starts[..., None], new, 0).cummax(1).values
        mass = masses.gather(1, found.flatten(1)).view_as(found) * (found >= earliest)
        keys, values = versions.split(self.widths, -1)
        index = found[:, :, None].expand(-1, -1, 3, -1)
        weights = self._weights(self._matches(inputs, clock, keys, values, clocks).gather(3, index[:, :, :2]), mass)
        own = payloads[..., self.widths[0]:] * gates[..., None]
        outputs = self._output(inputs, weights.new_zeros(*index.shape[:3], len(version)).scatter(3, index, weights), values, own)

        last = (torch.arange(len(inputs), device=inputs.device)[:, None], standing[:, -1])
        return outputs, SlotState(versions[last], masses[last] * (last[1] >= earliest[:, -1]), written[last], clocks[last], time[:, -1] + 1, placed[:, -1])
