"""Score a language model by free greedy generation, and by perplexity."""

import math
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import torch

from kvmem.lm.hardware import fast_products

BATCH = 50


def end_tokens(model: Any) -> list[int]:
    ends = model.generation_config.eos_token_id
    return [] if ends is None else [ends] if isinstance(ends, int) else list(ends)


def left_padded(prompts: Sequence[Sequence[int]], device: torch.device) -> dict[str, torch.Tensor]:
    width = max(map(len, prompts))
    ids = torch.tensor([[0] * (width - len(prompt)) + list(prompt) for prompt in prompts], device=device)
    lengths = torch.tensor([len(prompt) for prompt in prompts], device=device)
    return {"input_ids": ids, "attention_mask": (torch.arange(width, 0, -1, device=device) <= lengths[:, None]).long()}


def generate(model: Any, tokenizer: Any, prompts: Sequence[str], tokens: int | Sequence[int] = 8) -> list[str]:
    """Greedy continuations of up to `tokens` tokens, with the end token shown as a line break.

    The same prompts always form the same batches, so two models can be compared token for token.
    """
    encoded = [tokenizer(prompt).input_ids for prompt in prompts]
    limits = [tokens] * len(prompts) if isinstance(tokens, int) else tokens
    # Lengths rise and fall in turn, so that a batch across two limits needs little padding.
    order = sorted(range(len(prompts)), key=lambda i: (limits[i], (-1) ** limits[i] * len(encoded[i])))
    ends, texts = end_tokens(model), [""] * len(prompts)
    for start in range(0, len(order), BATCH):
        batch = order[start : start + BATCH]
        inputs = left_padded([encoded[i] for i in batch], model.device)
        with fast_products(model):
            options = {"do_sample": False, "num_beams": 1, "pad_token_id": (ends or [0])[0]}
            output = model.generate(**inputs, max_new_tokens=limits[batch[-1]], **options)
        for i, row in zip(batch, output[:, inputs["input_ids"].shape[1] :].tolist(), strict=True):
            end = next((at for at, token in enumerate(row) if token in ends), len(row))
            texts[i] = tokenizer.decode(row[: min(end, limits[i])]) + "\n" * (end < min(len(row), limits[i]))
    return texts


def is_right(text: str, answer: str) -> bool:
    """The text is the answer, ignoring letter case, and then ends with a full stop or a line break."""
    text, answer = (unicodedata.normalize("NFC", part).casefold() for part in (text, answer.strip()))
    return bool(re.match(rf"\s*{re.escape(answer)} *(\n|\.(?!\w))", text))


def ask(model: Any, tokenizer: Any, prompts: Sequence[str], answers: Sequence[str]) -> tuple[list[str], list[bool]]:
    """What the model says to each prompt, and whether that is the answer."""
    limits = [len(tokenizer(" " + answer, add_special_tokens=False).input_ids) + 2 for answer in answers]
    texts = generate(model, tokenizer, prompts, limits)
    return texts, [is_right(text, answer) for text, answer in zip(texts, answers, strict=True)]


@torch.no_grad()
def perplexity(model: Any, tokenizer: Any, text: str, tokens: int = 2048, window: int = 128) -> float:
    """Over the text's first `tokens` tokens, in separate windows."""
    ids = tokenizer(text[: 20 * tokens], return_tensors="pt", truncation=True, max_length=tokens).input_ids
    windows = [part for part in ids.to(model.device).split(window, 1) if part.shape[1] > 1]
    if not windows:
        raise ValueError("text is too short to measure perplexity")
    with fast_products(model):
        nats = sum(float(model(part, labels=part, use_cache=False).loss) * (part.shape[1] - 1) for part in windows)
    return math.exp(nats / sum(part.shape[1] - 1 for part in windows))


def forward_pass(model: Any, tokenizer: Any, prompts: Sequence[str]) -> None:
    """The yardstick of teaching time: one token from `generate`, in batches of 50 as the prompts come."""
    for start in range(0, len(prompts), BATCH):
        inputs = left_padded(tokenizer(list(prompts[start : start + BATCH])).input_ids, model.device)
        with fast_products(model):
            model.generate(**inputs, max_new_tokens=1, do_sample=False, pad_token_id=0)
