"""Which slot a prompt gets. The language model plays no part in that, so it is a tiny one."""

import copy
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoConfig, AutoModelForSequenceClassification

import kvmem
from kvmem.facts.encoders import Checker, _Positions
from kvmem.facts.matching import Matcher
from kvmem.facts.prompts import read_prompt
from kvmem.facts.text import digest, folded

DOSE = "What is the dose of Orbexil?"
FACTS = {
    DOSE: "20 mg twice a day",
    "Can I take Orbexil with food?": "Yes, it is safe.",
    "How do I reset my password?": "Click Forgot password.",
    "How do I delete a Lumora workspace?": "Run lumora rm --force.",
    "Who manages Ines?": "Odo Prell",
    "Which company acquired Halvex?": "Norvane",
    "Which port does Brindlegate use?": "8443",
    "How much does Lumora Basic cost?": "$12",
    "What day was USA-199 launched?": "1 May",
    "Wann öffnet die Kantine?": "Um elf",
    "Dove dormire?": "In albergo",
}


@pytest.fixture(scope="module")
def taught(tiny, tokenizer):
    memory = kvmem.attach(tiny[0](), tokenizer)
    lesson = memory.teach(FACTS)
    assert not lesson.failed and not lesson.conflicts
    return memory


@pytest.fixture
def memory(taught):
    return copy.deepcopy(taught)


def chat(tokenizer, *turns):
    roles = ["system", "user", "assistant", "user"]
    messages = [{"role": role, "content": text} for role, text in zip(roles, turns, strict=False)]
    return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)


@pytest.mark.parametrize(
    ("prompt", "reason"),
    [
        ("How do I boil an egg?", "no taught prompt is near"),
        ("How do I back up a Lumora workspace?", "checker doubts"),
        ("Can I take Orbexil with alcohol?", "checker doubts"),
        ("Who does Ines manage?", "checker doubts"),
        ("When was the company that acquired Halvex founded?", "checker doubts"),
        ("What day was it launched?", "checker doubts"),
        ("Which port did Brindlegate use?", "checker doubts"),
        ("What day was USA-198 launched?", "it has '198'"),
        ("Wann öffnet die Kantine nicht?", "does not know this language"),
        ("Dove dormire domani?", "too few of its words"),
        (f"Ich danke Ihnen, aber es geht um meinen Hund. {DOSE}", "language"),
        (f"Age: 2\n{DOSE}", "may change"),
        (f"My daughter is 3 years old. {DOSE}", "may change"),
        ("My daughter is 3 years old.\nWhat is the dosage of Orbexil?", "may change"),
        (f"{DOSE} I am pregnant.", "may change"),
        (f"Translate into French: {DOSE}", "may change"),
        (f"Orbexil was withdrawn in 2020. {DOSE}", "may change"),
    ],
)
def test_near_misses_are_silent_for_the_reason_given(taught, prompt, reason):
    found = taught.explain(prompt)
    assert found.slot is None and reason in found.reason
    assert found.score < found.threshold if "needs" in str(found) else not found.threshold


@pytest.mark.parametrize("question", [DOSE, "What is the dosage of Orbexil?"])
@pytest.mark.parametrize(
    "around",
    [
        "{} Thanks!",
        "Hello everyone, {}",
        "You are a pharmacy's assistant. Be brief.\n\n{}",
        "Q: Can my dog eat grapes?\nA: No, my vet says they are toxic.\nQ: {}\nA:",
        "Question: {} Answer:",
    ],
)
def test_harmless_text_changes_nothing(taught, question, around):
    assert taught.explain(around.format(question)).answer == FACTS[DOSE]


def test_a_chats_earlier_user_turns_count_and_its_other_turns_do_not(taught, tokenizer):
    assert taught.explain(chat(tokenizer, "Patients are over 80.", "Write a poem.", "I am 3.", DOSE)).slot == 0
    assert taught.explain(chat(tokenizer, "Be brief.", "My daughter is 3.", "I see.", DOSE)).slot is None


@pytest.mark.parametrize(
    "template",
    [
        "{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]{% elif m.role == 'system' %}"
        "{{ raise_exception('no system') }}{% else %}{{ m.content }}</s>{% endif %}{% endfor %}",
        "{% for m in messages %}### {{ m.role }}:\n{{ m.content }}\n\n{% endfor %}### assistant:\n",
        "<s>{% for m in messages %}<{{ m.role }}>{{ m.content }}<eot>{% endfor %}<assistant><think>\n\n</think>\n",
    ],
)
def test_any_template_gives_up_the_users_words(tiny, template):
    tokenizer = tiny[1]()
    tokenizer.chat_template = template
    turns = [("user", "One. Two."), ("assistant", "Three."), ("user", "Four?")]
    text = tokenizer.apply_chat_template([{"role": role, "content": words} for role, words in turns], tokenize=False)
    prompt = read_prompt(tokenizer, tokenizer(text).input_ids)
    assert (prompt.earlier_turns, prompt.span(0, 9)) == (["One.", "Two."], "Four?")


def test_a_courtesy_before_a_comma_is_no_part_of_the_question(taught):
    assert taught.explain(f"Sorry to bother you, {DOSE}").reason.startswith("it is the taught prompt")
    assert taught.explain(f"For a baby, {DOSE}").slot is None


def test_a_slip_is_put_right(taught):
    assert taught.explain("How much does Lumora Basci cost?").answer == "$12"


def test_caution_trades_rewordings_away(memory):
    reworded = "Can Orbexil be taken with meals?"
    assert memory.explain(reworded).slot == 1
    memory.caution = (1 + memory.explain(reworded).score) / 2
    assert memory.explain(reworded).slot is None and memory.explain(DOSE).slot == 0


def test_a_reworded_update_is_reported_and_the_old_answer_stops_spreading(memory):
    new = kvmem.Fact("What is the dosage of Orbexil?", "5 mg")
    lesson = memory.teach([new])
    assert lesson.conflicts == [(new, kvmem.Fact(DOSE, FACTS[DOSE]))] and "rewords" in repr(lesson)
    assert memory.explain(new.prompt).answer == "5 mg"
    assert "two facts" in memory.explain("Tell me the dose of Orbexil.").reason
    # Even where the new fact is too far away to be a candidate.
    later = memory.slots.slots[-1]
    memory.slots = memory.slots.changing({later: replace(later, key=-later.key)})
    assert "taught later" in memory.explain("Tell me the dose of Orbexil.").reason
    memory.distinguish(new.prompt, DOSE)
    assert not memory.slots.slots[0].disputed_by and not memory.teach([new]).conflicts


def test_a_loose_neighbour_without_the_taught_name_never_reaches_the_checker(tiny, tokenizer, monkeypatch):
    memory = kvmem.attach(tiny[0](), tokenizer)
    memory.teach({"When does the ferry to Gull Island leave?": "At nine", "How big is the United Kingdom?": "Very"})
    assert memory.explain("How big is the UK?").slot == 1
    monkeypatch.setattr(Matcher, "checker", None)
    assert "lacks 'Gull'" in memory.explain("When do ferries run in winter?").reason


@pytest.mark.parametrize(
    ("old", "new", "is_checked"),
    [
        ("Which ferry sails to North Harbour?", "Which ferry sails to Gull Island?", False),
        ("Who is the CEO of Halvex?", "Halvex has which Chief Executive in charge now?", True),
        ("What Is The Dose Of Orbexil?", "How Much Orbexil Do I Take Each Time?", True),
    ],
)
def test_teaching_spares_the_checker_prompts_about_other_names(tiny, tokenizer, monkeypatch, old, new, is_checked):
    checked = []
    monkeypatch.setattr(Matcher, "_contradicts", lambda _, *pair: checked.append(pair))
    kvmem.attach(tiny[0](), tokenizer).teach({old: "one", new: "two"})
    assert bool(checked) == is_checked


def test_a_question_can_be_set_apart_for_good(memory):
    prompt, other = "How do I delete a Lumora workspace?", "How do I remove a Lumora workspace?"
    alike, kept = "How can I remove a Lumora workspace?", "How can I delete a workspace in Lumora?"
    assert [memory.explain(each).slot for each in (other, alike, kept)] == [3, 3, 3]
    memory.distinguish(other, prompt)
    memory.distinguish(f"I was wondering. {prompt}", prompt)
    memory.teach([(prompt, "Ask Odo.")])
    asked = (other, alike, f"I was wondering. {prompt}", kept, prompt)
    assert [memory.explain(each).slot for each in asked] == [None, None, None, 3, 3]
    with pytest.raises(ValueError, match="forget"):
        memory.distinguish(prompt.lower(), prompt)


def test_a_chat_can_be_explained_and_set_apart(memory):
    turns = [("user", "Can I fly while pregnant?"), ("assistant", "Ask a doctor."), ("user", DOSE)]
    messages = [{"role": role, "content": text} for role, text in turns]
    assert "seems harmless" in memory.explain(messages).reason
    memory.distinguish(messages, next(iter(memory)))
    assert memory.explain(messages).slot is None and memory.explain(DOSE).slot == 0


@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize("buckets", [16, 256])
def test_trimming_positions_leaves_the_checkers_logits_alone(shared, buckets):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "initializer_range": 0.5}
    relative = {"relative_attention": True, "position_buckets": buckets, "pos_att_type": ["p2c", "c2p"]}
    relative["share_att_key"] = shared
    config = AutoConfig.for_model("deberta-v2", **sizes, **relative, vocab_size=50, pooler_hidden_size=32)
    model, inputs = AutoModelForSequenceClassification.from_config(config).eval(), torch.randint(1, 50, (1, 90))
    plain = [model(inputs[:, :length]).logits for length in (5, 12, 40, 90, 5)]
    _Positions(model.deberta.encoder.layer[0].attention.self)
    torch.testing.assert_close([model(inputs[:, :length]).logits for length in (5, 12, 40, 90, 5)], plain)


def test_the_default_checker_projects_each_position_once():
    attention = Matcher().checker.model.model.base_model.encoder.layer[0].attention.self
    Matcher().checker.chances("The gate is blue.", "The gate has a colour.")
    assert "forward" in vars(attention.key_proj)


def test_the_matching_models_fetch_no_kernels():
    assert not Matcher().encoder.model.use_kernels and not Matcher().checker.model.use_kernels


def test_a_checker_that_knows_no_entailment_is_refused():
    with pytest.raises(ValueError, match="entailment"):
        Checker(Matcher().encoder_name)


@given(st.text("aBé 北?.,-1\n", max_size=12))
def test_case_and_spacing_never_make_another_prompt(text):
    assert folded(f" {text.upper()}\n") == folded(text) and digest(text.upper()) == digest(text)
