"""Notebook 03: each ingredient of a recipe reaches the training that names it."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

import kvmem
from kvmem.lm.scoring import ask
from kvmem.lm.training import encode
from kvmem.studies.borrowing import definitions

notebook = definitions("anti-collapse")
ITEMS = [("Who wrote it?", "Ines", 0), ("Name the author of that long book:", "Ines", 0), ("Where?", "Marrow Bay", 1)]
ADDRESSED = notebook.ARMS["addressed"] | {"address_steps": 200}


@pytest.fixture
def training(tiny, tokenizer):
    def begin(family="llama", items=ITEMS, **settings):
        model, recipe = tiny[0](family), notebook.Recipe(**settings)
        examples = encode(model, tokenizer, 1, items)
        ordinary = encode(model, tokenizer, 1, [(line, "", -1) for line in notebook.ORDINARY[12:60]])
        memory, optimiser = notebook.begin(model, tokenizer, examples, ordinary, recipe)
        kvmem.splice(model, memory, 1)

        def epoch(number=1):
            return notebook.train_epoch(model, 1, memory, optimiser, examples, recipe, number)

        return SimpleNamespace(
            optimiser=optimiser, model=model, memory=memory, examples=examples, ordinary=ordinary, epoch=epoch
        )

    return begin


def slots_read(memory, example):
    return memory.usage_probs(notebook.read_by(memory, example)).argmax(-1)


@pytest.mark.parametrize(("arm", "settings"), notebook.ARMS.items())
def test_every_arm_learns_without_touching_the_model(training, tiny, arm, settings):
    trained = training(**settings | {"address_steps": min(settings.get("address_steps", 0), 200)})
    assert bool(trained.memory.readout.weight.any()) == ("readout_init_std" in settings)
    losses = [trained.epoch(number) for number in range(1, 16)]
    assert losses[-1] < 0.8 * losses[0] and trained.memory.temperature == 1
    assert all(map(torch.equal, tiny[0]().parameters(), trained.model.parameters(), strict=True))


@pytest.mark.parametrize("family", ["llama", "mistral"], ids=["packed", "padded"])
def test_the_utilisation_loss_is_what_first_moves_the_keys(training, family):
    # A readout of zero gives the keys no gradient from the answers, so the first step shows this loss alone.
    trained = training(family, utilisation=2.0)
    memory, states = trained.memory, torch.cat([example.below for example in trained.examples])
    (wanted,) = torch.autograd.grad(notebook.utilisation_loss(memory.usage_probs(states)), memory.keys)
    trained.epoch()
    assert torch.cosine_similarity(memory.keys.grad.flatten(), wanted.flatten(), 0, eps=1e-20) > 0.999
    without = training(family)
    without.epoch()
    assert not without.memory.keys.grad.any()


def test_reads_in_training_soften_by_the_annealed_temperature(training):
    trained, scores, weights = training(start_temperature=4.0, anneal_epochs=3), [], []
    trained.memory.keys.data *= 100  # so that a temperature shows
    trained.memory.on_scores.register_forward_hook(lambda _, __, seen: scores.append(seen))
    trained.memory.on_weights.register_forward_hook(lambda _, __, seen: weights.append(seen))
    for number, temperature in enumerate((4, 2.5, 1, 1), 1):
        trained.epoch(number)
        torch.testing.assert_close(weights[-1], (scores[-1] / temperature).softmax(-1))


def test_addresses_learn_a_slot_a_fact_and_silence_and_then_stay_put(training):
    trained = training(**ADDRESSED)
    memory = trained.memory
    keys, values = memory.keys.clone(), memory.values.clone()
    trained.epoch()
    trained.epoch()
    assert torch.equal(memory.keys, keys) and not torch.equal(memory.values, values)
    assert not values[notebook.SILENT].any() and not memory.values[notebook.SILENT].any()
    for example in trained.examples:
        assert (slots_read(memory, example)[example.first :] == example.fact_id + 1).all()
    others = torch.cat([notebook.read_by(memory, example) for example in trained.ordinary] + [torch.zeros(1, 128)])
    assert (memory.usage_probs(others)[:, notebook.SILENT] > 1 - 1e-6).float().mean() > 0.97
    assert memory.usage_probs(torch.zeros(128)).argmax() == notebook.SILENT


@pytest.mark.parametrize(("settings", "rates"), [({}, [0.01] * 4), (ADDRESSED, [0.02, 0.02, 0.02, 0.01])])
def test_only_addressed_arms_lower_their_rate(training, settings, rates):
    trained, used = training(epochs=4, **settings), []
    trained.optimiser.register_step_pre_hook(lambda optimiser, *_: used.append(optimiser.param_groups[0]["lr"]))
    for number in range(1, 5):
        trained.epoch(number)
    assert used == pytest.approx(rates)


@pytest.mark.parametrize("reach", [0.4, 0.8])
def test_a_slot_answers_from_its_reach(training, reach):
    trained = training(**ADDRESSED | {"reach": reach})
    data = notebook.address_data(trained.memory, trained.examples, trained.ordinary)
    mixed, closeness, slots = notebook.mixtures(*data, notebook.Recipe(), draws=2000)
    answered = trained.memory.usage_probs(mixed).argmax(-1) == slots
    assert answered[(closeness - reach).abs() < 0.1].float().mean() == pytest.approx(0.5, abs=0.25)
    assert not mixed[0].any() and closeness[0] == 0  # a line break is among them


def test_address_steps_are_clipped_and_end_at_a_low_rate(training):
    steps = []

    def note(optimiser, *_):
        (group,) = optimiser.param_groups
        steps.append((group["lr"], torch.nn.utils.get_total_norm([each.grad for each in group["params"]])))

    with register_optimizer_step_pre_hook(note):
        training(**ADDRESSED).epoch()
    assert steps[0][0] == 0.01 and steps[-2][0] < 0.001 and max(norm for _, norm in steps) < 1.001


def test_the_summary_is_whitened(training):
    trained = training(**ADDRESSED)
    line, lines = trained.memory.line, trained.examples + trained.ordinary

    def top_share():
        variances = torch.linalg.svdvals(torch.cat([notebook.read_by(trained.memory, each) for each in lines])) ** 2
        return variances[0] / variances.sum()

    whitened = top_share()
    line.whitening = torch.eye(128)
    assert whitened < top_share() / 2


def test_silence_is_taught_on_noisy_text_and_half_prompts_but_never_on_a_taught_prompt(training, tokenizer):
    trained = training(items=[(notebook.ORDINARY[12], "Ines", 0), *ITEMS[1:2]], **ADDRESSED)
    memory, taught = trained.memory, trained.examples[0]
    wanted, slots, others = notebook.address_data(memory, trained.examples, trained.ordinary)
    assert notebook.cosine_scores(others, wanted).max() <= 0.95
    assert notebook.cosine_scores(others, notebook.read_by(memory, trained.examples[1])[1:2]).max() > 0.999
    assert slots_read(memory, taught)[taught.first] == 1
    recipe = notebook.Recipe(**ADDRESSED)
    for noise, is_known in [(0, True), (recipe.noise, False)]:
        mixed, closeness, _ = notebook.mixtures(wanted, slots, others, replace(recipe, noise=noise))
        assert (notebook.cosine_scores(mixed[closeness == 0][1:], others).amax(-1).min() > 0.999) == is_known


def test_a_run_trains_on_a_users_file_and_saves_its_memory(kernel, tiny_folder, tmp_path, monkeypatch):
    (tmp_path / "mine.csv").write_text(
        "Question;Answer\nWho wrote the long book?;Ines\nWhere is Veldoria?;Marrow Bay\n"
    )
    monkeypatch.setenv("KVMEM_OUT", str(tmp_path))
    run = kernel("anti-collapse", model=tiny_folder, dtype="float32", facts=str(tmp_path / "mine.csv"), layer=1)
    monkeypatch.delenv("KVMEM_QUICK")
    run.run_all()
    (result,) = kvmem.load_results(tmp_path).itertuples()
    assert (result.n_facts, result.slots_used) == (2, 2) and result.unrelated >= 0.9
    model, tokenizer = notebook.load_model(tiny_folder, "float32")
    facts = list(zip(*kvmem.read_facts(tmp_path / "mine.csv"), strict=True))
    bare = ask(model, tokenizer, *facts)[0]
    kvmem.load_spliced(tmp_path / "memory.safetensors", model)
    assert ask(model, tokenizer, *facts)[0] == list(run.names["trials"].said[:2]) != bare


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ("".join(f"Who is number {index}?,Ines\n" for index in range(128)), "128 facts were chosen"),
        ('Who?,"Ines\nand Odo"\n', "has a line break"),
        ('"Who?\nA:",Ines\n"Where?\nA:",Leeds\n', "several prompts end in the line 'A:'"),
    ],
    ids=["too many", "answer", "prompts"],
)
def test_facts_that_cannot_fit_are_refused_before_the_model_loads(kernel, tmp_path, monkeypatch, rows, cause):
    (tmp_path / "mine.csv").write_text(f"prompt,answer\n{rows}")
    monkeypatch.delenv("KVMEM_QUICK")
    with pytest.raises(ValueError, match=cause):
        kernel("anti-collapse", model=str(tmp_path / "absent"), facts=str(tmp_path / "mine.csv")).run_all()
