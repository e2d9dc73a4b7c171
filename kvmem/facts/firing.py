"""The hooks that add a slot's value to the model's states, from the end of a question to the end of its answer."""

import copy
from collections.abc import Callable
from contextlib import nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from transformers.generation.configuration_utils import ALL_STATIC_CACHE_IMPLEMENTATIONS

from kvmem.facts.penalties import sparing
from kvmem.facts.reading import Insertion, new_tokens
from kvmem.facts.slots import Slot
from kvmem.facts.values import signed, steered
from kvmem.lm.models import changed, decoder_layers, generation_setting, given_tokens, token_reader, unwrapped
from kvmem.lm.splicing import Shadow, Splice

if TYPE_CHECKING:
    from kvmem.facts.memory import FactMemory


@dataclass
class Fire:
    row: int
    slot: Slot
    columns: range  # one for each step of the answer


@dataclass
class Plan:
    """Where in a batch slots fire."""

    owner: Firing
    rows: int
    fires: list[Fire]
    insertion: Insertion | None = None  # if any row reads


# Calls in other threads have plans of their own.
_generation: ContextVar[Plan | None] = ContextVar("generation", default=None)
_forward: ContextVar[tuple[Plan, int] | None] = ContextVar("forward", default=None)  # with the column after its last
_history: WeakKeyDictionary[Any, Tensor] = WeakKeyDictionary()  # the tokens behind a hand-written loop's cache


class Firing:
    """`generate` looks its prompts up once, so beams, samples and the cache cannot change which slot fires.

    A plain forward pass takes its whole input as the prompt, and also fires wherever a question has its answer.
    """

    def __init__(self, memory: FactMemory, save_pretrained: Callable) -> None:
        self.memory, model = memory, unwrapped(memory.model)
        reader, self.block = token_reader(model), decoder_layers(model)[memory.layer]
        Splice.claim(memory.model, memory, memory.layer, save_pretrained).handles += [
            Shadow(model, "generate", self._generate),
            Shadow(model, "prepare_inputs_for_generation", self._prepare),
            reader.register_forward_pre_hook(self._before, with_kwargs=True),
            reader.register_forward_hook(self._after, with_kwargs=True),
            self.block.register_forward_hook(self._steer, prepend=True),
        ]

    def _generate(self, generate: Callable, *args: Any, **kwargs: Any) -> Any:
        ids = args[0] if args else kwargs.get("input_ids", kwargs.get("inputs"))
        mask, cache = kwargs.get("attention_mask"), kwargs.get("cache", kwargs.get("past_key_values"))
        plan = self._plan(ids, mask, generating=True)
        if plan.fires and ids is not None:
            last = (mask if isinstance(mask, Tensor) and mask.ndim == 2 else ids).shape[1] - 1
            remaining = {fire.row: fire.slot.tokens[last - fire.columns.start :] for fire in plan.fires}
            kwargs = sparing(unwrapped(self.memory.model), ids, remaining, kwargs)
        if self.memory.is_reading and ids is not None:
            plan, kwargs = self._with_reading(plan, ids, torch.ones_like(ids) if mask is None else mask, kwargs)
        token = _generation.set(plan)
        try:
            with plan.insertion.hidden_from(cache) if plan.insertion else nullcontext():
                output = generate(*args, **kwargs)
        finally:
            _generation.reset(token)
        if plan.insertion:
            plan.insertion.rewind(getattr(output, "cache", None))
        return output

    def _with_reading(self, plan: Plan, ids: Tensor, mask: Tensor, arguments: dict[str, Any]) -> tuple[Plan, dict]:
        """Rows that no slot answers get the facts that bear on them, if any do."""
        if ids.ndim != 2 or mask.shape != ids.shape:  # the start of the prompt is only in a cache
            return plan, arguments
        model = unwrapped(self.memory.model)
        reserved = new_tokens(model, ids.shape[1], arguments)
        prompts = [row[real.bool()].tolist() for row, real in zip(ids, mask, strict=True)]
        answered = {fire.row for fire in plan.fires}
        read = [own if row in answered else self.memory.as_read(own, reserved)[0] for row, own in enumerate(prompts)]
        if read == prompts:
            return plan, arguments
        insertion = Insertion.of(ids, mask, read)
        shift = insertion.added
        fires = [
            replace(fire, columns=range(fire.columns.start + shift, fire.columns.stop + shift)) for fire in plan.fires
        ]
        settings: dict[str, Any] = {"prefill_chunk_size": None}  # a chunk would pass on only part of a prompt
        if generation_setting(model, arguments, "cache_implementation") in ALL_STATIC_CACHE_IMPLEMENTATIONS:
            asked = generation_setting(model, arguments, "max_cache_len") or 0
            settings["max_cache_len"] = max(asked, ids.shape[1] + shift + reserved)  # room for the notes
        if config := arguments.get("generation_config"):
            vars(config := copy.copy(config)).update(settings)
            settings = {"generation_config": config}
        return Plan(self, plan.rows, fires, insertion), arguments | settings

    def _prepare(self, prepare: Callable, input_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        if (plan := self._generating()) and plan.insertion:
            input_ids, kwargs = plan.insertion.inputs(input_ids, kwargs)
        return prepare(input_ids, *args, **kwargs)

    def _plan(self, ids: Tensor | None, mask: Tensor | None, generating: bool) -> Plan:
        memory = self.memory
        if ids is None or ids.ndim != 2 or not memory.enabled or not len(memory):
            return Plan(self, 1, [])
        mask = torch.ones_like(ids) if mask is None or not isinstance(mask, Tensor) or mask.ndim != 2 else mask
        plan, skipped = Plan(self, len(ids), []), mask.shape[1] - ids.shape[1]
        for row, (tokens, real) in enumerate(zip(ids.tolist(), mask[:, skipped:].tolist(), strict=True)):
            columns = [column for column, is_real in enumerate(real) if is_real]
            for answer in memory.answers_in([tokens[column] for column in columns], anywhere=not generating):
                last = len(tokens) - 1 - (len(columns) - answer.start) if generating else columns[answer.start - 1]
                plan.fires.append(Fire(row, answer.slot, range(skipped + last, skipped + last + answer.steps)))
        return plan

    def _generating(self) -> Plan | None:
        plan = _generation.get()
        return plan if plan and plan.owner is self else None

    def _all_tokens(self, ids: Tensor, cache: Any, past: int) -> Tensor:
        if not past:
            return ids
        earlier = _history.get(cache, ids[:, :0])
        known = len(earlier) == len(ids) and earlier.shape[1] >= past
        return torch.cat([earlier[:, :past] if known else ids.new_zeros(len(ids), past), ids], 1)

    @torch.compiler.disable
    def _before(self, _: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        plan, cache, given = self._generating(), kwargs.get("cache"), given_tokens(args, kwargs)
        _forward.set(None)
        if given is None or not self.memory.enabled or (plan and not plan.fires):
            return
        past = 0 if cache is None else int(cache.get_seq_length())
        plan = plan or self._plan(self._all_tokens(given, cache, past), kwargs.get("attention_mask"), False)
        if plan.fires and self.block.training and getattr(self.block, "gradient_checkpointing", False):
            raise RuntimeError("a slot cannot fire under activation checkpointing; train within memory.disabled()")
        _forward.set((plan, past + given.shape[-1]))

    @torch.compiler.disable
    def _after(self, _: nn.Module, args: tuple, kwargs: dict[str, Any], output: Any) -> None:
        state, cache = _forward.get(), getattr(output, "cache", None)
        _forward.set(None)
        if not state or cache is None or self._generating():
            return
        if (given := given_tokens(args, kwargs)) is not None:
            _history[cache] = self._all_tokens(given, cache, state[1] - given.shape[-1])

    @torch.compiler.disable
    def _steer(self, _: nn.Module, __: tuple, output: Any) -> Any:
        state = _forward.get()
        if not state or state[0].owner is not self:
            return output
        return changed(output, lambda hidden: self._add_values(hidden, *state))

    def _add_values(self, hidden: Tensor, plan: Plan, end: int) -> Tensor:
        batch, length = hidden.shape[-3:-1]
        past = end - length  # Gemma 4's upper layers see only the last tokens
        copies = batch // plan.rows  # beams or samples a prompt
        places = [
            (fire.row * copies + copy, column - past, signed(fire.slot.value, self.memory.signs, step))
            for fire in plan.fires
            for step, column in enumerate(fire.columns)
            if past <= column < past + length
            for copy in range(copies)
        ]
        if not places:
            return hidden
        rows, columns, values = map(list, zip(*places, strict=True))
        hidden = hidden.clone()
        hidden[..., rows, columns, :] = steered(hidden[..., rows, columns, :], torch.stack(values))
        return hidden
