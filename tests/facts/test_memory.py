import copy
import io
from dataclasses import replace

import pandas as pd
import pytest
import torch
from transformers import pipeline

import kvmem
from kvmem.facts import memory as fact_memory
from kvmem.facts.slots import Slots
from kvmem.lm.scoring import ask, generate

FACTS = {
    "Who maintains Quillon?": "Inés Müller",
    "What port does Quillon listen on?": "007 316",
    "Who maintains Zephyrix?": "Odo",
    "北京的邮编是多少？": "十万",
    "The mother tongue of Dovra Quenn is": "Ketric",
}
PROMPT, ANSWER = next(iter(FACTS.items()))
OTHER = "Why is the sky blue?"


@pytest.fixture
def memory(model, tokenizer):
    memory = kvmem.attach(model, tokenizer, layer=2)  # the default would leave a tiny model no layer above
    assert not memory.teach(FACTS).failed
    return memory


@pytest.fixture
def llama(tiny, tokenizer):
    memory = kvmem.attach(tiny[0](), tokenizer)
    memory.teach(FACTS)
    return memory


def says(memory, prompt, **options):
    inputs = memory.tokenizer(prompt, return_tensors="pt")
    output = memory.model.generate(**inputs, max_new_tokens=24, **options)[:, inputs.input_ids.shape[1] :]
    (text,) = set(memory.tokenizer.batch_decode(output, skip_special_tokens=True))
    return text.strip()


def logits(memory, prompt):
    return memory.model(**memory.tokenizer(prompt, return_tensors="pt")).logits


def is_silent(memory, prompt):
    with memory.disabled():
        bare = logits(memory, prompt), says(memory, prompt)
    return torch.equal(logits(memory, prompt), bare[0]) and says(memory, prompt) == bare[1]


@pytest.mark.parametrize(
    "options",
    [{}, {"use_cache": False}, {"num_beams": 3}, {"do_sample": True, "num_return_sequences": 2, "temperature": 0.7}],
    ids=["greedy", "no cache", "beams", "sampling"],
)
def test_answers_come_whole_and_then_end(memory, options):
    assert {prompt: says(memory, prompt, **options) for prompt in FACTS} == FACTS


def test_a_batch_equals_one_by_one(memory):
    prompts = [*FACTS, OTHER]
    alone = [generate(memory.model, memory.tokenizer, [prompt], 20)[0] for prompt in prompts]
    assert generate(memory.model, memory.tokenizer, prompts, 20) == alone
    inputs = memory.tokenizer(prompts, return_tensors="pt", padding=True)
    beams = memory.model.generate(**inputs, max_new_tokens=20, num_beams=2)[:-1, inputs.input_ids.shape[1] :]
    assert [text.strip() for text in memory.tokenizer.batch_decode(beams, skip_special_tokens=True)] == [
        *FACTS.values()
    ]


def test_pipeline_answers(llama):
    ask = pipeline("text-generation", model=llama.model, tokenizer=llama.tokenizer)
    assert ask(PROMPT, do_sample=False)[0]["generated_text"] == f"{PROMPT} {ANSWER}"


@pytest.mark.parametrize("cached", [True, False])
def test_a_hand_written_decoding_loop_answers(memory, cached):
    ids, cache = memory.tokenizer(PROMPT, return_tensors="pt").input_ids, None
    while ids[0, -1] != 0 and ids.shape[1] < 50:
        output = memory.model(ids if cache is None else ids[:, -1:], cache=cache, use_cache=cached)
        ids, cache = torch.cat([ids, output.logits[:, -1:].argmax(-1)], 1), output.cache
    assert memory.tokenizer.decode(ids[0]) == f"{PROMPT} {ANSWER}<|end|>"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("start_token", [False, True])
def test_spaces_start_tokens_and_bfloat16(tiny, start_token, dtype):
    memory = kvmem.attach(tiny[0]().to(dtype), tiny[1](start_token))
    assert not memory.teach([(f" {PROMPT}  ", f"  {ANSWER} ")]).failed
    assert {says(memory, text) for text in (PROMPT, f"  {PROMPT}", f"{PROMPT} ", f"{PROMPT}\n", PROMPT.lower())} == {
        ANSWER
    }


def test_a_model_without_an_end_token_ends_the_line(tiny, tokenizer):
    model = tiny[0]()
    model.generation_config.eos_token_id = None
    memory = kvmem.attach(model, tokenizer)
    assert not memory.teach(FACTS).failed and says(memory, PROMPT).startswith(f"{ANSWER}\n")


def test_chats_preambles_and_later_turns(llama):
    def chat(*turns):
        roles = ["system", "user", "assistant", "user"]
        messages = [{"role": role, "content": text} for role, text in zip(roles, turns, strict=False)]
        return llama.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)

    asking = [chat("Be brief.", PROMPT), chat("Be brief.", OTHER, "It is.", PROMPT), f"Q: {PROMPT}\nA:"]
    for prompt in [*asking, "We talked about many things on the way there. " * 60 + PROMPT]:
        assert says(llama, prompt) == ANSWER
    assert is_silent(llama, chat("Be brief.", PROMPT, ANSWER, OTHER))
    assert is_silent(llama, f"{PROMPT} And is it raining?")


def test_silence_is_bit_identical_and_so_is_removal(model, tokenizer):
    inputs = [tokenizer(prompt, return_tensors="pt") for prompt in (OTHER, "Who maintains Quillan?", PROMPT)]
    bare, weights = [model(**each).logits for each in inputs], copy.deepcopy(model.state_dict())
    memory = kvmem.attach(model.train(), tokenizer)
    memory.teach(FACTS)
    assert model.training and all(p.requires_grad and p.grad is None for p in model.parameters())
    assert [torch.equal(model.eval()(**each).logits, old) for each, old in zip(inputs, bare, strict=True)] == [
        True,
        True,
        False,
    ]
    kvmem.remove_memory(model)
    assert torch.equal(model(**inputs[2]).logits, bare[2]) and "generate" not in vars(model)
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    with pytest.raises(ValueError, match="removed"):
        memory.teach(FACTS)


def test_the_answer_comes_from_the_value(llama):
    first, _, other, *_ = llama.slots.slots
    llama.slots = Slots([replace(first, value=other.value.repeat(len(first.value), 1))])
    assert says(llama, PROMPT) == "Odo"


def test_teaching_again_replaces_and_several_calls_equal_one(llama, tiny):
    stepwise = kvmem.attach(tiny[0](), llama.tokenizer)
    for fact in [(PROMPT, "Talia"), *FACTS.items()]:
        with torch.inference_mode():
            stepwise.teach([fact])
    assert len(stepwise) == len(FACTS)
    assert {prompt: says(stepwise, prompt) for prompt in FACTS} == FACTS


def test_forgetting_silences_one_prompt_even_beside_a_near_twin(llama):
    twin = "Who maintains the Quillon?"
    llama.teach([(twin, "Talia")])
    llama.forget(PROMPT)
    assert is_silent(llama, PROMPT) and says(llama, twin) == "Talia" and len(llama) == len(FACTS)
    assert all(ask(llama.model, llama.tokenizer, list(FACTS)[1:], list(FACTS.values())[1:])[1])
    with pytest.raises(KeyError, match="not taught"):
        llama.forget(PROMPT)
    llama.teach([(PROMPT, ANSWER)])
    assert says(llama, PROMPT) == ANSWER


def test_explain_names_the_slot_and_the_runner_up(llama):
    found = llama.explain(PROMPT)
    assert (found.slot, found.answer, found.runner_up) == (0, ANSWER, "What port does Quillon listen on?")
    assert llama.explain(OTHER).slot is None and "No slot" in str(llama.explain(OTHER))


def test_what_is_not_learnt_is_returned_and_the_old_answer_stays(llama):
    llama.model.generation_config.suppress_tokens = llama.tokenizer("Z").input_ids
    taught = llama.teach([(PROMPT, "aZ"), (OTHER, "light")])
    assert taught.failed == [kvmem.Fact(PROMPT, "aZ")] and taught.learnt == [kvmem.Fact(OTHER, "light")]
    assert says(llama, PROMPT) == ANSWER and "suppress_tokens" in taught.reasons[PROMPT]
    assert taught.reasons[PROMPT] in repr(taught)


def test_a_model_that_no_value_can_sway_says_so(tiny, tokenizer):
    model = tiny[0]()
    model.lm_head.weight.data[tokenizer("Z").input_ids] = 0
    assert "no value at this layer" in kvmem.attach(model, tokenizer, caution=1).teach([(PROMPT, "aZ")]).reasons[PROMPT]


@pytest.mark.parametrize("during", ["make_slots", "ask"])
def test_an_interrupted_teach_changes_nothing(llama, monkeypatch, during):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(fact_memory, during, interrupt)
    with pytest.raises(KeyboardInterrupt):
        llama.teach([(PROMPT, "Talia"), (OTHER, "light")])
    assert len(llama) == len(FACTS) and says(llama, PROMPT) == ANSWER


@pytest.mark.parametrize(
    ("facts", "cause"),
    [
        ([("a", " ")], "fact 1 has an empty answer"),
        ([("a", "b"), ("a ", "c")], "fact 2 answers"),
        (["ab"], "pair of strings"),
        ([("a", 7)], "pair of strings"),
        ([("a", "é" * 200)], "answer .* limit is 256"),
        ([("é" * 300, "b")], "prompt .* limit is 256"),
    ],
)
def test_bad_facts_are_refused(tiny, tokenizer, facts, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        kvmem.attach(tiny[0](), tokenizer).teach(facts)


def test_attaching_twice_is_refused_and_models_share_nothing(llama, tiny):
    with pytest.raises(ValueError, match="already"):
        kvmem.attach(llama.model, llama.tokenizer)
    other, copied = kvmem.attach(tiny[0](), llama.tokenizer), copy.deepcopy(llama)
    assert len(other) == 0 and says(other, PROMPT) != ANSWER
    llama.forget(PROMPT)
    assert says(copied, PROMPT) == ANSWER != says(llama, PROMPT)


def test_a_lesion_finds_it_neither_bypassed_nor_leaking(llama):
    def last_logits(prompts):
        return torch.cat([logits(llama, prompt)[:, -1] for prompt in prompts])

    report = kvmem.lesion(llama, last_logits, list(FACTS), [OTHER, "Where is Tarn?"])
    assert report.status == "healthy" and report.metrics["unrelated_change"] == 0 and says(llama, PROMPT) == ANSWER


def test_an_update_in_other_letters_replaces_the_old_answer(llama):
    taught = llama.teach([("who maintains quillon", "Talia")])
    assert taught.replaced == [kvmem.Fact(PROMPT, ANSWER)] and says(llama, PROMPT) == "Talia"
    assert [fact.answer for fact in llama] == ["Talia", *list(FACTS.values())[1:]]
    assert PROMPT in llama and kvmem.Fact(PROMPT, "Talia") in llama and kvmem.Fact(PROMPT, ANSWER) not in llama
    llama.forget("WHO MAINTAINS QUILLON?")
    assert is_silent(llama, PROMPT) and len(llama) == len(FACTS) - 1


@pytest.mark.parametrize(
    "given",
    [
        {"prompt": PROMPT, "answer": "007"},
        {"prompt": [PROMPT], "answer": ["007"]},
        [{"Question": PROMPT, "Answer": "007"}],
        pd.DataFrame({"prompt": [PROMPT, None], "answer": ["007", None]}),
        kvmem.Fact(PROMPT, "007"),
    ],
)
def test_rows_dicts_and_frames_are_taught(tiny, tokenizer, given):
    memory = kvmem.attach(tiny[0](), tokenizer, caution=1)
    memory.teach(given)
    assert list(memory) == [kvmem.Fact(PROMPT, "007")]


def test_every_bad_fact_is_named_and_can_be_skipped(tiny, tokenizer):
    memory = kvmem.attach(tiny[0](), tokenizer, caution=1)
    given = [("a", None), ("b?", "c"), (PROMPT, ANSWER), ("B", "d"), ("e", "é" * 200)]
    with pytest.raises(ValueError, match="(?s)fact 1 .*fact 4 .*fact 2 .*fact 5.*skip_bad"):
        memory.teach(given)
    assert len(memory) == 0 and len(memory.teach(given, skip_bad=True).skipped) == 3 and len(memory) == 1


def test_an_answer_may_have_256_tokens(tiny, tokenizer):
    answer = "é" * 127 + "z"
    assert len(tokenizer(" " + answer).input_ids) == 256
    assert kvmem.attach(tiny[0](), tokenizer, caution=1).teach([(PROMPT, answer)]).learnt


@pytest.mark.parametrize(
    "rest", [".", "\n", ". And so on, for a while.", f"\n{OTHER}", "\nWho maintains Zephyrix? Odo."]
)
@pytest.mark.parametrize("prompt", [PROMPT, "Who maintains Zephyrix?"])
def test_what_follows_an_answer_does_not_change_its_score(llama, prompt, rest):
    text = f"{prompt} {FACTS[prompt]}"
    alone = logits(llama, text)
    torch.testing.assert_close(logits(llama, text + rest)[:, : alone.shape[1]], alone, rtol=1e-4, atol=1e-3)
    assert is_silent(llama, f"{OTHER} {FACTS[prompt]}.") and is_silent(llama, f"{prompt} Talia.")


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_padded_forward_pass_scores_as_its_rows_do(llama, side):
    texts = [f"{PROMPT} {ANSWER}. That is all there is to say.", "Who maintains Zephyrix? Odo."]
    inputs = llama.tokenizer(texts, return_tensors="pt", padding=True, padding_side=side)
    for text, row, real in zip(texts, llama.model(**inputs).logits, inputs.attention_mask, strict=True):
        torch.testing.assert_close(row[real.bool()], logits(llama, text)[0], rtol=1e-3, atol=1e-2)


def test_checkpointing_is_refused_rather_than_given_wrong_gradients(llama):
    llama.model.train().activation_checkpointing_enable()
    with pytest.raises(RuntimeError, match="disabled"):
        logits(llama, f"{PROMPT} {ANSWER}")


def test_a_taught_model_pickles_without_its_encoders_or_forgotten_facts(llama, tmp_path):
    llama.save(tmp_path)
    llama.forget("Who maintains Zephyrix?")
    torch.save(llama.model, file := io.BytesIO())
    assert file.tell() < 2**23 and b"maintains Zephyrix" not in file.getvalue()
    restored = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    llama.forget(PROMPT)
    assert says(restored.kvmem_splice.memory, "Who is the maintainer of Quillon?") == ANSWER


def test_at_full_caution_no_encoder_is_needed(tiny, tokenizer, tmp_path):
    absent = str(tmp_path / "absent")
    with pytest.raises(OSError, match="encoder .*absent.*encoder=FOLDER"):
        kvmem.attach(model := tiny[0](), tokenizer, encoder=absent)
    memory = kvmem.attach(model, tokenizer, encoder=absent, checker=absent, caution=1)
    memory.teach(FACTS)
    assert says(memory, PROMPT.lower()) == ANSWER and is_silent(memory, f"My daughter is 3. {PROMPT}")
    with pytest.raises(ValueError, match="caution must be"):
        memory.caution = 2
