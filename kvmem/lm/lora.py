"""The LoRA baseline."""

import random
from collections.abc import Sequence
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch.nn import functional as F

from kvmem.lm.hardware import fast_products
from kvmem.lm.packing import Pack, pack_limit, padded_logits

BATCH = 8


def train_lora(
    model: Any,
    tokenizer: Any,
    facts: Sequence[Any],
    rate: float,
    recall: float = 0.99,
    epochs: int = 40,
    reply: str = " {}\n",
) -> tuple[Any, int]:
    """Rank 16 on every linear layer, until an epoch gets this share of answers right. Returns the model and the epochs.

    Each fact unpacks as (prompt, answer), and `reply` frames the answer. It saves what kvmem's own training saves:
    padding, and unscored logits.
    """
    prompts = [tokenizer(prompt).input_ids for prompt, _ in facts]
    answers = [tokenizer(reply.format(answer), add_special_tokens=False).input_ids for _, answer in facts]
    limit = pack_limit(model, 0)
    transposed = model.config.model_type == "gpt2"
    adapted = get_peft_model(
        model, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", fan_in_fan_out=transposed)
    )
    trained = [parameter for parameter in adapted.parameters() if parameter.requires_grad]
    optimiser, rng = torch.optim.AdamW(trained, lr=rate, fused=True), random.Random(torch.initial_seed())
    for epoch in range(1, epochs + 1):
        optimiser.param_groups[0]["lr"] = rate * 0.85 ** (epoch - 1)  # so that the last facts stop displacing others
        order, wrong = rng.sample(range(len(facts)), len(facts)), 0
        for batch in (order[start : start + BATCH] for start in range(0, len(order), BATCH)):
            pack = Pack.of([prompts[i] + answers[i][:-1] for i in batch], model.device)
            scored = (pack.steps_from([len(prompts[i]) - 1 for i in batch]) >= 0).nonzero()[:, 0]
            with fast_products(model):
                if len(pack.ids) > limit:
                    logits = padded_logits(adapted, pack, scored)
                else:
                    output = adapted(**pack.inputs(model.dtype), logits_to_keep=scored, use_cache=False)
                    logits = output.logits[0].float()
            targets = Pack.of([answers[i] for i in batch], model.device).ids
            optimiser.zero_grad()
            F.cross_entropy(logits, targets).backward()
            torch.nn.utils.clip_grad_norm_(trained, 1.0)
            optimiser.step()
            wrong += len(pack.owner[scored][logits.argmax(-1) != targets].unique())
        if 1 - wrong / len(facts) >= recall:
            break
    return adapted, epoch
