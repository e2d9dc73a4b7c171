"""Attach a saved memory, once it is known to fit the model."""

import warnings
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from kvmem.facts import saving
from kvmem.facts.encoders import is_on_disk, stable_name
from kvmem.facts.memory import FactMemory
from kvmem.facts.teaching import answer_tokens
from kvmem.lm.models import SAMPLED, evaluating, same_weights, unwrapped, weight_sample
from kvmem.lm.scoring import ask
from kvmem.lm.splicing import check_free, remove_memory


def _is_altered(saved: saving.Saved, model: Any, folder: Path) -> bool:
    """Adapters and quantisation change a model's weights, but not the first, which are its embeddings."""
    ours = weight_sample(model)
    if not same_weights(ours[:SAMPLED], saved.weight_sample[:SAMPLED]):
        taught_on, given = saved.model or "an unnamed model", model.name_or_path or type(model).__name__
        if Path(taught_on).name == Path(given).name:
            raise ValueError(
                f"{folder} was taught on another base model: it is named {given} too, but its weights differ"
            )
        raise ValueError(f"{folder} was taught on another base model ({taught_on}) than this one ({given})")
    return not same_weights(ours, saved.weight_sample)


def _check_answers(memory: FactMemory, folder: Path) -> None:
    facts = list(memory)
    with evaluating(memory.model), torch.no_grad():
        _, right = ask(memory.model, memory.tokenizer, [f.prompt for f in facts], [f.answer for f in facts])
    if not all(right):
        raise ValueError(
            f"this is an adapted, quantised or fine-tuned copy of the model that {folder} was taught on, and it gets "
            f"{right.count(False)} of {len(facts)} facts wrong, such as {facts[right.index(False)].prompt!r}. "
            "Load the memory onto the original; list(memory) then gives the facts to teach this copy"
        )


def load(
    folder: str | PathLike,
    model: Any,
    tokenizer: Any,
    *,
    encoder: str | Path | None = None,
    checker: str | Path | None = None,
    caution: float | None = None,
) -> FactMemory:
    """Attach a saved memory to the model that it was taught on. `attach`'s last arguments override the saved ones."""
    check_free(model)
    path = saving.home(folder)
    if path.is_file():
        raise ValueError(
            f"{path} is a file; give the folder that `save` wrote, or use load_spliced for a trained memory"
        )
    saved = saving.read(path)
    is_altered = _is_altered(saved, unwrapped(model), path)
    if any(tuple(answer_tokens(tokenizer, slot.answer)) != slot.tokens[:-1] for slot in saved.slots.slots[:100]):
        raise ValueError(f"{path} was taught with another tokenizer, that of {saved.model}")
    matcher = replace(
        saved.matcher,
        encoder_name=stable_name(encoder) if encoder else saved.matcher.encoder_name,
        checker_name=stable_name(checker) if checker else saved.matcher.checker_name,
        caution=saved.matcher.caution if caution is None else caution,
    )
    memory = FactMemory(model, tokenizer, saved.layer, matcher)
    memory.identity, memory.signs, memory.encoder_sample = saved.identity, saved.signs, saved.encoder_sample
    memory.slots = memory.last_saved[path] = saved.slots
    # Models that were in use and are still on disk are read when a prompt first needs them.
    can_wait = saved.slots.keys is not None and not (encoder or checker) and saved.matcher.caution < 1
    can_wait = can_wait and is_on_disk(matcher.encoder_name) and is_on_disk(matcher.checker_name)
    try:
        try:
            if not can_wait:
                memory.caution = matcher.caution  # loads both models, and makes any keys that are missing or not theirs
        except OSError as error:
            if saved.slots.keys is not None or encoder or checker:
                raise
            # Format 1 needed no download, so it must still open without one.
            warnings.warn(f"{path} answers only its taught prompts for now, since {error}", stacklevel=2)
        if is_altered:
            _check_answers(memory, path)
    except BaseException:
        remove_memory(model)
        raise
    return memory
