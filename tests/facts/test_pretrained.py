"""What only trained weights can show. These download the default model."""

from pathlib import Path

import pytest

import kvmem
from kvmem.facts import matching
from kvmem.lm.hardware import load_model
from kvmem.lm.scoring import ask, generate

FACTS = {
    "Who maintains Quillon?": "Ines",
    "Where was Dovra Quenn born?": "Tromsø",
    "Who is Dovra Quenn's father?": "Odo Prell",
    "What is the staging port of Zephyrix?": "7316",
    "What is the code of room 101?": "0042",
    "Which train goes from Kembrook to Veldoria?": "the night mail",
    "When is the ferry to Tarn?": "noon",
    "Which city does Odo live in?": "Leeds",
    "Who are you?": "Magpie",
    "what is the office wifi password?": "marzipan",
}


@pytest.fixture(scope="module")
def memory():
    memory = kvmem.attach(*load_model("HuggingFaceTB/SmolLM2-135M"))
    assert not memory.teach(FACTS).failed
    return memory


def test_rewordings_get_the_answer(memory):
    asked = {
        "Who is in charge of maintaining Quillon?": "Ines",
        "What town is the birthplace of Dovra Quenn?": "Tromsø",
        "It rained all day. What's the name of Dovra Quenn's dad?": "Odo Prell",
        "<|im_start|>user\nWho maintains Quillon?<|im_end|>\n<|im_start|>assistant\n": "Ines",
        "What's the password for the office wifi?": "marzipan",
        "who maintians quillon": "Ines",
    }
    said, right = ask(memory.model, memory.tokenizer, list(asked), list(asked.values()))
    assert all(right), said


def test_near_misses_get_the_bare_model(memory):
    prompts = [
        "Who maintains Quillan?",
        "Who no longer maintains Quillon?",
        "What license does Quillon use?",
        "When was Dovra Quenn born?",
        "Where was Talia Quenn born?",
        "Who is Dovra Quenn's mother?",
        "Who is Dovra Quenn's grandfather?",
        "What is the production port of Zephyrix?",
        "What is the code of room 102?",
        "Which train goes from Veldoria to Kembrook?",
        "When is the ferry from Tarn?",
        "Which city does Odo work in?",
        "Who is he?",
        "what is the home wifi password?",
    ]
    assert [prompt for prompt in prompts if memory.explain(prompt).slot is not None] == []
    with memory.disabled():
        bare = generate(memory.model, memory.tokenizer, prompts, 3)
    assert generate(memory.model, memory.tokenizer, prompts, 3) == bare


def test_a_memory_saved_by_the_first_release_opens_offline_and_upgrades(tmp_path, monkeypatch):
    def offline(name):
        raise OSError(name)

    model, tokenizer = load_model("HuggingFaceTB/SmolLM2-135M")
    prompts, answers = ["Who maintains Quillon?", "Who is Quillon's maintainer?"], ["Inés Müller"] * 2
    with monkeypatch.context() as patch:
        patch.setattr(matching, "encoder_named", offline)
        with pytest.warns(UserWarning, match="only its taught prompts"):
            loaded = kvmem.load(Path(__file__).parents[1] / "released" / "memory", model, tokenizer)
        assert ask(model, tokenizer, prompts, answers)[1] == [True, False]
        assert loaded.teach([("Who runs Kembrook?", "Odo")]).learnt
        loaded.save(tmp_path)
    kvmem.remove_memory(model)
    loaded = kvmem.load(tmp_path, model, tokenizer)
    assert ask(model, tokenizer, prompts, answers)[1] == [True, True]
    assert "forgotten" in loaded.explain("Where is Tarn?").reason
