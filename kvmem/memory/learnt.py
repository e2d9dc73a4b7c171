"""A slot memory that learns what to store, under which key, and what to ask for. It stands where a GRU would."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from kvmem.memory.addressing import Probe, SlotMemory, check_tensor, unit
from kvmem.memory.writing import blend, place

FREQUENCIES = 16  # of the clock
SHARPNESS = 6.0  # the read by likeness starts at this × the cosine
FADE = 0.01  # a step, at first
QUERY_GAIN = 0.1  # queries learn slowly, or noise makes them sharp before the reward can say where they should point
SHIFT_GAIN = 0.25  # and the read by likeness leaves its own key more slowly still, or keys stop meaning likeness
NEEDED = 8.0  # what being read soon is worth, in units of `patience`
SPARED = 0.5  # a slot that will get this much of a read is not merged into
GATE_SHIFT = -2.0  # gates start mostly shut, which leaves room for a step that matters to outweigh many
LEAST_GATE = 1e-4  # keeps a slot's mean defined
EMPTY = -1e4  # the score of a slot that holds nothing
BLOCK = 128  # steps computed side by side; cost within a block is quadratic


def squash(values: Tensor) -> Tensor:
    """Linear near 0, logarithmic far from it."""
    return values.clamp(min=0).log1p() - (values.clamp(min=0) - values).log1p()


@dataclass(frozen=True)
class SlotState:
    """What a batch of episodes has written so far. `state[rows]` selects episodes."""

    slots: Tensor  # [batch, slots, key + value], each the gate-weighted mean of its writes
    mass: Tensor  # [batch, slots], the sum of those gates, faded; 0 in an empty slot
    written: Tensor  # [batch, slots], the time of the last write
    clocks: Tensor  # [batch, slots, clock], that time as cosines and sines
    time: Tensor  # [batch], steps since the episode began
    placed: Tensor  # [batch, 2], the last write's slot, and whether it replaced what was there

    def __getitem__(self, rows: Tensor | slice | list[int] | int) -> Self:
        rows = [rows] if isinstance(rows, int) else rows
        return type(self)(*(part[rows] for part in vars(self).values()))

    def to(self, device: torch.device | str) -> Self:
        return type(self)(*(part.to(device) for part in vars(self).values()))

    def detach(self) -> Self:
        return type(self)(*(part.detach() for part in vars(self).values()))


class LearntMemory(SlotMemory):
    """Each step reads `num_slots` slots by attention, and then writes its input to one of them.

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
        value_dim: int = 16,
        novelty: float = 0.6,
        patience: float = 64.0,
    ) -> None:
        super().__init__()
        if min(input_dim, output_dim, num_slots, key_dim, value_dim, patience) <= 0:
            raise ValueError("input_dim, output_dim, num_slots, key_dim, value_dim and patience must be positive")
        self.input_dim, self.output_dim, self.num_slots = input_dim, output_dim, num_slots
        self.novelty, self.patience, self.widths = novelty, patience, [key_dim, value_dim]
        self.key, self.value, self.gate = (nn.Linear(input_dim, width) for width in (key_dim, value_dim, 1))
        self.query = nn.Linear(input_dim, key_dim + value_dim + 4 * FREQUENCIES)
        nn.init.zeros_(self.query.weight)
        nn.init.zeros_(self.query.bias)
        self.log_sharpness = nn.Parameter(torch.tensor(math.log(SHARPNESS)))
        self.log_fade = nn.Parameter(torch.tensor(math.log(FADE)))
        self.read_gate = nn.Linear(input_dim, 3 * value_dim)
        self.output = nn.Linear(4 * value_dim, output_dim)
        self.on_write = Probe()  # (slot in each episode, payload)
        # Denser at the slow end, and with no common period.
        self.register_buffer("frequencies", math.pi * ((torch.arange(FREQUENCIES) + 0.5) / FREQUENCIES) ** 1.5)

    def blank(self, batch: int) -> SlotState:
        """The state in which episodes begin."""
        slots = self.frequencies.new_zeros(batch, self.num_slots, sum(self.widths))
        written = torch.zeros_like(slots[..., 0], dtype=torch.long)
        clocks = slots.new_zeros(batch, self.num_slots, 2 * FREQUENCIES)
        return SlotState(slots, slots[..., 0], written, clocks, written[:, 0], written.new_zeros(batch, 2))

    def reset(self, state: SlotState | None, ended: Any) -> SlotState:
        """The state with the episodes emptied where `ended` [batch] is true."""
        state = self.blank(len(ended)) if state is None else state
        ended = torch.as_tensor(ended, device=state.time.device).bool()
        if ended.shape != state.time.shape:
            raise ValueError(f"the state holds {len(state.time)} episodes, but ended has shape {list(ended.shape)}")
        slots, mass = state.slots.masked_fill(ended[:, None, None], 0), state.mass.masked_fill(ended[:, None], 0)
        return replace(state, slots=slots, mass=mass, time=state.time.masked_fill(ended, 0))

    def _clock(self, time: Tensor) -> Tensor:
        phase = time[..., None] * self.frequencies.float()  # 16 bits cannot count steps
        return torch.cat([phase.cos(), phase.sin()], -1).to(self.frequencies.dtype)

    def _kept(self, age: Tensor) -> Tensor:
        """The share of a write's weight that is left when another joins it this many steps later."""
        return (-self.log_fade.exp() * age.clamp(min=0)).exp()

    def writes(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """For inputs [..., input_dim]: the payloads (a unit key, then a value), and their gates."""
        payloads = torch.cat([unit(self.key(inputs)), self.value(inputs)], -1)
        return payloads, (self.gate(inputs)[..., 0] + GATE_SHIFT).sigmoid() + LEAST_GATE

    def _queries(self, inputs: Tensor) -> tuple[Tensor, ...]:
        """A shift of the input's own key, a kind of value, and a 2×2 matrix for each frequency of the clock."""
        return (QUERY_GAIN * self.query(inputs)).split([*self.widths, 4 * FREQUENCIES], -1)

    @staticmethod
    def _turned(turn: Tensor, clock: Tensor) -> Tensor:
        """Those matrices let a query point at any shift or reflection of the present time."""
        (a, b, c, d), (cos, sin) = turn.chunk(4, -1), clock.chunk(2, -1)
        return torch.cat([a * cos + b * sin, c * cos + d * sin], -1)

    @torch.no_grad()
    def choose(self, state: SlotState, key: Tensor, turn: Tensor) -> tuple[Tensor, Tensor]:
        """Where a write goes: to an empty slot, or the stalest with a like key, or else the weakest.

        A slot that the present query by time would pick within the next `num_slots` steps is spared.
        """
        is_full = state.mass.all(-1, keepdim=True)
        if not is_full.any():
            return place(is_full, state.mass, state.mass.sign())
        size = state.mass.shape[1]
        coming = self._clock(state.time[:, None] + torch.arange(size + 1, device=key.device))
        sought = self._turned(turn[:, None], coming[:, 1:])
        # Steps still to come compete too, or a query for one of them would mark whichever slot happens to be closest.
        picks = (sought @ torch.cat([state.clocks, coming], 1).mT).abs_().softmax(-1)
        needed = picks[..., :size].amax(1)
        staleness = (state.time[:, None] - state.written) / self.patience - NEEDED * needed
        keys = state.slots[..., : self.widths[0]]
        is_near = (key[:, None] @ keys.mT)[:, 0] > self.novelty * torch.linalg.vector_norm(keys, dim=-1)
        return place(is_near & is_full & (needed < SPARED), staleness, state.mass.log() - staleness)

    def _write(self, state: SlotState, payload: Tensor, gate: Tensor, turn: Tensor, clock: Tensor) -> SlotState:
        slot, is_novel = self.choose(state, payload[:, : self.widths[0]], turn)
        index = (torch.arange(len(slot), device=slot.device), self.on_write(slot, payload.detach()))
        slots, mass = state.slots.clone(), state.mass.clone()
        blend(slots, mass, slot, self._kept(state.time - state.written[index]) * ~is_novel, payload, gate)
        written, clocks = state.written.index_put(index, state.time), state.clocks.index_put(index, clock)
        return SlotState(slots, mass, written, clocks, state.time + 1, torch.stack([slot, is_novel], -1))

    def _matches(
        self, queries: tuple[Tensor, ...], payloads: Tensor, clock: Tensor, slots: Tensor, clocks: Tensor
    ) -> Tensor:
        """[batch, steps, 2, slots]. One read asks for keys like its own, the other for a time and a kind of value."""
        (shift, kind, turn), (keys, values) = queries, slots.split(self.widths, -1)
        like = unit(payloads[..., : self.widths[0]] + SHIFT_GAIN * shift) * self.log_sharpness.exp()
        timed = kind @ values.mT + self._turned(turn, clock) @ clocks.mT
        return torch.stack([like @ keys.mT, timed], -2)

    def _weights(self, matches: Tensor, mass: Tensor) -> Tensor:
        """[batch, steps, 3, slots]: the two reads' weights, and the masses themselves, since a softmax cannot count.

        Adding log mass makes a merged slot weigh what its writes would apart. The read by time takes its best matches
        minus its worst, since its query is as likely to start learning with the wrong sign as with the right one.
        """
        mass, matches = mass[:, :, None], torch.cat([matches, -matches[:, :, 1:]], 2)
        scores = matches + mass.clamp(min=LEAST_GATE).log().masked_fill(mass == 0, EMPTY)
        like, towards, away = (self.on_weights(self.on_scores(scores).softmax(-1)) * (mass > 0)).split(1, 2)
        return torch.cat([like, towards - away, mass], 2)

    def _output(self, inputs: Tensor, payloads: Tensor, gates: Tensor, weights: Tensor, slots: Tensor) -> Tensor:
        values, own = slots[..., self.widths[0] :], payloads[..., self.widths[0] :]
        like, timed, tally = (weights.flatten(1, 2) @ values).unflatten(1, (-1, 3)).unbind(2)
        reads = torch.cat([like, timed, squash(tally + gates[..., None] * own)], -1)
        return self.output(torch.cat([self.on_read(reads) * self.read_gate(inputs).sigmoid(), own], -1))

    def _begin(self, inputs: Tensor, state: SlotState | None, axes: list[str]) -> SlotState:
        check_tensor("inputs", inputs)
        if inputs.ndim != len(axes) + 1 or inputs.shape[-1] != self.input_dim or not inputs.numel():
            raise ValueError(f"inputs must be [{', '.join(axes)}, {self.input_dim}], not {list(inputs.shape)}")
        if not inputs.isfinite().all():  # side by side, one such step would spoil the steps before it too
            raise ValueError("inputs holds NaN or an infinite value")
        if state is not None and len(state.time) != len(inputs):
            raise ValueError(f"the state holds {len(state.time)} episodes, but inputs has {len(inputs)}")
        return self.blank(len(inputs)) if state is None else state

    def step(self, inputs: Tensor, state: SlotState | None = None) -> tuple[Tensor, SlotState]:
        """inputs [batch, input_dim] → outputs [batch, output_dim], and the next state."""
        state = self._begin(inputs, state, ["batch"])
        inputs, clock = inputs[:, None], self._clock(state.time[:, None])
        (payloads, gates), queries = self.writes(inputs), self._queries(inputs)
        weights = self._weights(self._matches(queries, payloads, clock, state.slots, state.clocks), state.mass[:, None])
        outputs = self._output(inputs, payloads, gates, weights, state.slots)
        return outputs[:, 0], self._write(state, *(part[:, 0] for part in (payloads, gates, queries[-1], clock)))

    def forward(
        self, inputs: Tensor, state: SlotState | None = None, starts: Tensor | None = None, placed: Tensor | None = None
    ) -> tuple[Tensor, SlotState]:
        """inputs [batch, steps, input_dim] → outputs [batch, steps, output_dim], and the last state.

        `starts` [batch, steps] is true at the first step of a new episode. Only the choice of slots has to go step by
        step: to skip it, stack each `state.placed` that `step` gave, as `placed` [batch, steps, 2].
        """
        state = self._begin(inputs, state, ["batch", "steps"])
        starts = torch.zeros_like(inputs[..., 0]) if starts is None else starts
        starts = torch.as_tensor(starts, device=inputs.device).bool()
        if starts.shape != inputs.shape[:2] or (placed is not None and placed.shape != (*starts.shape, 2)):
            raise ValueError(f"starts must be {list(inputs.shape[:2])}, and placed {[*inputs.shape[:2], 2]}")
        outputs = []
        for first in range(0, inputs.shape[1], BLOCK):
            block = slice(None), slice(first, first + BLOCK)
            output, state = self._block(inputs[block], state, starts[block], None if placed is None else placed[block])
            outputs.append(output)
        return torch.cat(outputs, 1), state

    @torch.no_grad()
    def scores(self, inputs: Tensor, state: SlotState | None = None) -> Tensor:
        """[batch, steps, 3, slots] before the softmax: by likeness, by time, and by time with the sign reversed."""
        seen: list[Tensor] = []
        with self.on_scores.register_forward_hook(lambda _, __, scores: seen.append(scores)):
            self(inputs, state)
        return torch.cat(seen, 1)

    @torch.no_grad()
    def _placements(self, state: SlotState, starts: Tensor, *writes: Tensor) -> Tensor:
        placed = []
        for step in range(starts.shape[1]):
            state = self._write(self.reset(state, starts[:, step]), *(part[:, step] for part in writes))
            placed.append(state.placed)
        return torch.stack(placed, 1)

    def _block(
        self, inputs: Tensor, state: SlotState, starts: Tensor, placed: Tensor | None
    ) -> tuple[Tensor, SlotState]:
        """Compute every version of every slot at once, and let each step read the versions that it found.

        Version i < slots is slot i as the block began, and version slots + t is what step t's write left.
        """
        size, step = state.mass.shape[1], torch.arange(inputs.shape[1], device=inputs.device)
        version = torch.arange(size + len(step), device=inputs.device)
        old, new = version[:size].expand(len(inputs), 1, -1), version[size:, None]
        time = step - torch.where(starts, step, -state.time[:, None]).cummax(1).values
        clock, (payloads, gates), queries = self._clock(time), self.writes(inputs), self._queries(inputs)
        placed = self._placements(state, starts, payloads, gates, queries[-1], clock) if placed is None else placed
        slot, is_novel = placed[..., :1], placed[..., 1:].bool()
        written, clocks = torch.cat([state.written, time], 1), torch.cat([state.clocks, clock], 1)

        # A version is the mean of the writes to its slot since the last one that replaced it: those of its origin.
        origin = torch.where((slot == old) & is_novel, new, old).cummax(1).values.gather(2, slot)  # [batch, steps, 1]
        is_part = (torch.cat([old, origin.mT], 2) == origin) & (version <= new)  # [batch, steps, versions]
        shares = is_part * self._kept(time[..., None] - written[:, None]) * torch.cat([state.mass, gates], 1)[:, None]
        totals = shares.sum(-1)
        means = shares @ torch.cat([state.slots, payloads], 1) / totals[..., None]
        versions, masses = torch.cat([state.slots, means], 1), torch.cat([state.mass, totals], 1)

        standing = torch.cat([old, torch.where(slot == old, new, old)], 1).cummax(1).values  # [batch, steps + 1, slots]
        earliest = torch.where(starts[..., None], new, 0).cummax(1).values  # older versions are another episode's
        found, last = standing[:, :-1], standing[:, -1]
        mass = masses.gather(1, found.flatten(1)).view_as(found) * (found >= earliest)
        index = found[:, :, None].expand(-1, -1, 3, -1)
        matches = self._matches(queries, payloads, clock, versions, clocks).gather(3, index[:, :, :2])
        weights = self._weights(matches, mass)
        weights = weights.new_zeros(*index.shape[:3], len(version)).scatter_(3, index, weights)

        left = (torch.arange(len(inputs), device=inputs.device)[:, None], last)
        mass = masses[left] * (last >= earliest[:, -1])
        state = SlotState(
            versions[left] * (mass > 0)[..., None], mass, written[left], clocks[left], time[:, -1] + 1, placed[:, -1]
        )
        return self._output(inputs, payloads, gates, weights, versions), state
