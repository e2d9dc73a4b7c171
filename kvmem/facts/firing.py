"""The hooks that add a slot's value to the model's states, from the end of a question to the end of its answer."""

from contextvars import ContextVar
from dataclasses import dataclass
from functools import update_wrapper
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from kvmem.facts.slots import Slot
from kvmem.facts.values import signed, steered
from kvmem.lm.splicing import Splice, changed, decoder_layers

if TYPE_CHECKING:
    from kvmem.facts.memory import FactMemory


@dataclass
class Plan:
    """For each row of a batch in which a slot fires: the slot, and the column of its first step."""

    owner: "Firing"
    rows: int
    fires: dict[int, tuple[Slot, int]]


# Calls in other threads have plans of their own.
_generation: ContextVar[Plan | None] = ContextVar("generation", default=None)
_forward: ContextVar[tuple[Plan, int] | None] = ContextVar("forward", default=None)  # with the columns already cached
_history: WeakKeyDictionary[Any, Tensor] = WeakKeyDictionary()  # the tokens behind a hand-written loop's cache


class Firing:
    """`generate` looks its prompts up once, so beams, samples and the cache cannot change which slot fires.

    A plain forward pass takes its whole input as the prompt.
    """

    def __init__(self, memory: "FactMemory") -> None:
        self.memory, model = memory, memory.model
        record = Splice.claim(model, memory)
        record.shadowed["generate"], self.model_generate = vars(model).get("generate"), model.generate
        record.handles += [
            model.base_model.register_forward_pre_hook(self._before, with_kwargs=True),
            model.base_model.register_forward_hook(self._after, with_kwargs=True),
            decoder_layers(model)[memory.layer].register_forward_hook(self._steer, prepend=True),
        ]
        model.generate = update_wrapper(self, self.model_generate, updated=())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        ids = args[0] if args else kwargs.get("input_ids", kwargs.get("inputs"))
        token = _generation.set(self._plan(ids, kwargs.get("attention_mask"), generating=True))
        try:
            return self.model_generate(*args, **kwargs)
        finally:
            _generation.reset(token)

    def _plan(self, ids: Tensor | None, mask: Tensor | None, generating: bool) -> Plan:
        memory = self.memory
        if ids is None or ids.ndim != 2 or not memory.enabled or not len(memory):
            return Plan(self, 1, {})
        mask = torch.ones_like(ids) if mask is None or not isinstance(mask, Tensor) or mask.ndim != 2 else mask
        plan, skipped = Plan(self, len(ids), {}), mask.shape[1] - ids.shape[1]
        for row, (tokens, real) in enumerate(zip(ids.tolist(), mask[:, skipped:].tolist(), strict=True)):
            columns = [column for column, is_real in enumerate(real) if is_real]
            explanation, answered = memory.look_up([tokens[column] for column in columns])
            if (slot := explanation.slot) is not None:
                last = skipped + (len(tokens) - 1 if generating else columns[-1])
                plan.fires[row] = (memory.slots.slots[slot], last - answered)
        return plan

    def _generating(self) -> Plan | None:
        plan = _generation.get()
        return plan if plan and plan.owner is self else None

    def _all_tokens(self, args: tuple, kwargs: dict[str, Any], cache: Any, past: int) -> Tensor | None:
        ids = args[0] if args else kwargs.get("input_ids")
        if ids is None or not past:
            return ids
        earlier = _history.get(cache, ids[:, :0])
        known = len(earlier) == len(ids) and earlier.shape[1] >= past
        return torch.cat([earlier[:, :past] if known else ids.new_zeros(len(ids), past), ids], 1)

    def _before(self, _: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        plan, cache = self._generating(), kwargs.get("cache")
        if not self.memory.enabled or (plan and not plan.fires):
            _forward.set(None)
            return
        past = 0 if cache is None else int(cache.get_seq_length())
        plan = plan or self._plan(self._all_tokens(args, kwargs, cache, past), kwargs.get("attention_mask"), False)
        _forward.set((plan, past))

    def _after(self, _: nn.Module, args: tuple, kwargs: dict[str, Any], output: Any) -> None:
        state, cache = _forward.get(), getattr(output, "cache", None)
        _forward.set(None)
        if not state or cache is None or self._generating():
            return
        if (ids := self._all_tokens(args, kwargs, cache, state[1])) is not None:
            _history[cache] = ids

    def _steer(self, _: nn.Module, __: tuple, output: Any) -> Any:
        state = _forward.get()
        return changed(output, lambda hidden: self._add_values(hidden, *state)) if state else output

    def _add_values(self, hidden: Tensor, plan: Plan, past: int) -> Tensor:
        copies = len(hidden) // plan.rows  # beams or samples a prompt
        places = [
            (row * copies + copy, column - past, signed(slot.value, self.memory.signs, column - first))
            for row, (slot, first) in plan.fires.items()
            for column in range(max(first, past), min(first + len(slot.tokens), past + hidden.shape[1]))
            for copy in range(copies)
        ]
        if not places:
            return hidden
        rows, columns, values = map(list, zip(*places, strict=True))
        hidden = hidden.clone()
        hidden[rows, columns] = steered(hidden[rows, columns], torch.stack(values).to(hidden.device))
        return hidden
