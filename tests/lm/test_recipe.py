"""Each ingredient of a recipe reaches the training that names it."""

import pytest
import torch
from kvmem.memory.regularisers import utilisation_loss

import kvmem
from kvmem.lm.training import SILENT, MemoryTrainer, Recipe, background, encode

ITEMS = [("Who wrote it?", "Ines", 0), ("Name the author of that long book:", "Ines", 0), ("Where?", "Marrow Bay", 1)]


@pytest.fixture
def trainer_for(tiny, tokenizer):
    def make(family="llama", lines=0, **settings):
        model, recipe = tiny[0](family), Recipe(**settings)
        layer = kvmem.splice(model, kvmem.ExplicitKVMemory(128, readout_init_std=recipe.readout_init_std), 1)
        ordinary = background(model, tokenizer, layer)[:lines] if lines else []
        return MemoryTrainer(model, layer, encode(model, tokenizer, layer, ITEMS), recipe, 0, ordinary)

    return make


def states_of(examples):
    return torch.cat([example.below for example in examples])


@pytest.mark.parametrize("family", ["llama", "mistral"], ids=["packed", "padded"])
def test_the_utilisation_loss_is_what_first_moves_the_keys(trainer_for, family):
    # A readout of zero gives the keys no gradient from the answers, so the first step shows this loss alone.
    trainer = trainer_for(family, utilisation=2.0)
    memory = trainer.memory
    (wanted,) = torch.autograd.grad(utilisation_loss(memory.usage_probs(states_of(trainer.examples))), memory.keys)
    trainer.epoch()
    assert torch.cosine_similarity(memory.keys.grad.flatten(), wanted.flatten(), 0, eps=1e-20) > 0.999
    without = trainer_for(family)
    without.epoch()
    assert not without.memory.keys.grad.any()


def test_reads_in_training_soften_by_the_annealed_temperature(trainer_for):
    trainer, scores, weights = trainer_for(start_temperature=4.0, anneal_epochs=3), [], []
    trainer.memory.keys.data *= 100  # so that a temperature shows
    trainer.memory.on_scores.register_forward_hook(lambda _, __, seen: scores.append(seen))
    trainer.memory.on_weights.register_forward_hook(lambda _, __, seen: weights.append(seen))
    for temperature in (4, 2.5, 1, 1):
        trainer.epoch()
        torch.testing.assert_close(weights[-1], (scores[-1] / temperature).softmax(-1))


def test_addresses_learn_silence_by_a_margin_and_then_stay_put(trainer_for):
    trainer = trainer_for(lines=2, addressing=0.3, readout_init_std=0.02)
    memory, queried = trainer.memory, []
    memory.norm.register_forward_pre_hook(lambda _, seen: queried.append(seen[0]))
    trainer.epoch()
    assert len(queried[0].unique(dim=0)) == len(queried[0])  # noise makes repeated draws of one state differ
    keys, values = memory.keys.clone(), memory.values.clone()
    trainer.epoch()
    assert torch.equal(memory.keys, keys) and not torch.equal(memory.values, values)
    silent = memory.usage_probs(states_of(trainer.extra))[:, SILENT]
    assert silent.median() > 0.9999 and not memory.values[SILENT].any()
