import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, RepetitionPenaltyLogitsProcessor

import kvmem
from kvmem.facts import teaching, values

FACTS = {"Who maintains Quillon?": "Ines", "Where is Tarn?": "north", "What is the gate code?": "17"}


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2"])
def test_the_guess_alone_teaches_short_answers_whatever_the_last_norms_gain(tiny, tokenizer, monkeypatch, family):
    model = tiny[0](family)
    norm = [part for part in model.base_model.children() if "Norm" in type(part).__name__][-1]
    norm.weight.data *= torch.randn(128).sign()
    norm.weight.data -= 2 * (family == "gemma2") * (torch.rand(128) < 0.5)  # its gain is 1 + the weight
    monkeypatch.setattr(values, "MAX_STEPS", 1)
    assert not kvmem.attach(model, tokenizer, caution=1).teach(FACTS).failed


def test_a_model_that_projects_its_states_before_the_head_is_taught_by_descent(tokenizer):
    sizes = {"hidden_size": 128, "word_embed_proj_dim": 64, "ffn_dim": 64, "num_attention_heads": 4, "vocab_size": 900}
    config = AutoConfig.for_model("opt", **sizes, num_hidden_layers=2, eos_token_id=0, tie_word_embeddings=False)
    model = AutoModelForCausalLM.from_config(config).eval()
    model.get_output_embeddings().weight.data *= 200
    assert not kvmem.attach(model, tokenizer, caution=1).teach(FACTS).failed


@pytest.mark.parametrize("where", ["argument", "model", "processor"])
@pytest.mark.parametrize("beams", [1, 2])
def test_a_penalty_on_repetition_spares_the_answer_and_no_other_row(tiny, tokenizer, where, beams):
    model, prompts = tiny[0](), ["Who is it?", "What is code 1 1 7?", "What is code 1 1 7? 1 1"]
    memory = kvmem.attach(model, tokenizer, caution=1)
    assert memory.teach({prompts[1]: "1 1 1 7 7 code"}).learnt
    inputs, options = tokenizer(prompts, return_tensors="pt", padding=True), {"max_new_tokens": 16, "num_beams": beams}
    if where == "processor":
        options["logits_processor"] = [RepetitionPenaltyLogitsProcessor(20.0)]
    else:
        (options if where == "argument" else vars(model.generation_config))["repetition_penalty"] = 20.0
    output = model.generate(**inputs, **options)
    with memory.disabled():
        assert torch.equal(output[0], model.generate(**inputs, **options)[0])
    assert tokenizer.batch_decode(output[1:], skip_special_tokens=True) == [f"{prompts[1]} 1 1 1 7 7 code"] * 2


def test_only_a_fact_that_fails_on_a_short_context_is_fitted_on_its_whole_prompt(tiny, tokenizer, monkeypatch):
    lengths = []

    def spoiling_the_first(*arguments):
        fitted = values.fit_values(*arguments)
        lengths.append([len(prompt) for prompt in arguments[3]])
        return [(-fitted[0][0], 9.0), *fitted[1:]] if len(lengths) == 1 else fitted

    monkeypatch.setattr(teaching, "fit_values", spoiling_the_first)
    memory = kvmem.attach(tiny[0](), tokenizer, caution=1)
    taught = memory.teach(FACTS)
    assert not taught.failed and not taught.reasons and [fact.prompt for fact in memory] == list(FACTS)
    assert lengths == [[2, 2, 2], [len(tokenizer("Who maintains Quillon?").input_ids)]]
