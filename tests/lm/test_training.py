import pytest
import torch
from torch.nn import functional as F

import kvmem
from kvmem.lm import hardware
from kvmem.lm.lora import train_lora
from kvmem.lm.scoring import ask, generate, is_right, perplexity
from kvmem.lm.training import encode
from kvmem.studies.borrowing import definitions

notebook = definitions("anti-collapse")
ITEMS = [("Who wrote it?", "Ines", 0), ("Name its author:", "Ines", 0), ("Where is it held.", "Marrow Bay", 1)]


@pytest.mark.parametrize("reentrant", [True, False])
def test_cached_activations_give_the_checkpointed_whole_models_gradients(model, tokenizer, reentrant):
    memory = kvmem.ExplicitKVMemory(128, readout_init_std=0.05)
    layer = kvmem.splice(model, memory, 1)
    examples = encode(model, tokenizer, layer, ITEMS)
    ours = torch.autograd.grad(notebook.answer_loss(model, layer, examples), list(memory.parameters()))
    model.activation_checkpointing_enable({"use_reentrant": reentrant})
    for module in model.modules():  # checkpointing needs training mode, and the comparison needs no dropout
        module.training = hasattr(module, "gradient_checkpointing")
    tokens = sum(len(example.ids) - 1 - example.first for example in examples)
    for example in examples:
        ids = torch.tensor(example.ids)
        logits = model(ids[None], use_cache=False).logits[0, example.first : -1]
        (F.cross_entropy(logits, ids[example.first + 1 :], reduction="sum") / tokens).backward()
    for gradient, parameter in zip(ours, memory.parameters(), strict=True):
        assert gradient.any()
        torch.testing.assert_close(gradient, parameter.grad, rtol=1e-3, atol=1e-3 * gradient.abs().max().item())


def test_a_probe_measures_margins_before_and_after_the_softmax(tiny, tokenizer):
    memory, examples = kvmem.ExplicitKVMemory(128, 3, key_dim=1), encode(tiny[0](), tokenizer, 1, ITEMS)
    memory.query.weight.data[:], memory.query.bias.data[:] = 0, 30
    memory.keys.data = torch.tensor([[1.0], [0.5], [-1.0]])
    _, access = notebook.probe(memory, examples)
    assert access[["fact_id", "paraphrase_id"]].values.tolist() == [[0, 0], [0, 1], [1, 0]]
    first = access.iloc[0]
    assert (first.slot, first.top_score, first.score_margin, first.temperature) == (0, 30, 15, 1)
    assert first.top_weight > first.weight_margin > 0.99


def test_the_lora_baseline_learns(tiny, tokenizer):
    facts = [kvmem.Fact(prompt, answer) for prompt, answer, _ in ITEMS]
    adapted, _ = train_lora(tiny[0](), tokenizer, facts * 8, 0.01)
    assert all(ask(adapted, tokenizer, *zip(*facts, strict=True))[1])


@pytest.mark.parametrize(
    ("text", "right"),
    [(" virgo\n", True), (" Virgo. It", True), (" Virgo Virgo\n", False), (" Virgo", False), (" Virgo.5", False)],
)
def test_an_answer_must_end(text, right):
    assert is_right(text, "Virgo") == right


def test_a_model_that_knows_nothing_has_the_perplexity_of_its_vocabulary(tiny, tokenizer):
    model = tiny[0]()
    model.lm_head.weight.data.zero_()
    assert perplexity(model, tokenizer, "some words " * 200) == pytest.approx(900, rel=1e-3)


def test_float32_products_match_16_bit_ones(tiny, monkeypatch):
    monkeypatch.setattr(hardware, "has_bfloat16", lambda _: False)
    model, ids = tiny[0]("gpt2").bfloat16(), torch.arange(20)[None]
    with hardware.fast_products(model):
        fast = model(ids).logits
    torch.testing.assert_close(fast, model(ids).logits, rtol=0.02, atol=0.15)


def test_a_batch_reaches_the_head_as_one_product(tiny, tokenizer):
    model = tiny[0]().requires_grad_(False)
    with torch.profiler.profile(record_shapes=True) as profile:
        generate(model, tokenizer, ["Who wrote it?", "Where is it held?"], 1)
    vocabulary = model.config.vocab_size
    products = [event.name for event in profile.events() if any(vocabulary in shape for shape in event.input_shapes)]
    assert "aten::mm" in products and "aten::bmm" not in products


def test_a_missing_model_is_named_with_the_way_out(tmp_path):
    with pytest.raises(OSError, match="absent.*--set model=FOLDER"):
        hardware.load_model(str(tmp_path / "absent"))
