import subprocess
import sys

import pytest
import torch

import kvmem
from kvmem.facts import saving

FACTS = {"Who maintains Quillon?": "Inés Müller of the north tower", "Where is Tarn?": "secret"}


@pytest.fixture
def saved(tiny, tokenizer, tmp_path):
    memory = kvmem.attach(tiny[0](), tokenizer)
    memory.teach(FACTS)
    memory.forget("Where is Tarn?")
    memory.save(tmp_path / "memory")
    return memory, tmp_path / "memory"


def test_a_new_process_gets_equal_logits(saved, tmp_path):
    memory, folder = saved
    memory.model.save_pretrained(tmp_path / "model")
    memory.tokenizer.save_pretrained(tmp_path / "model")
    text = "Who maintains Quillon? Inés Müller of"
    script = f"""
import kvmem, torch
from kvmem.lm.hardware import load_model
torch.set_num_threads(1)
model, tokenizer = load_model("model", "float32")
kvmem.load("memory", model.cpu(), tokenizer)
torch.save(model(**tokenizer({text!r}, return_tensors="pt")).logits, "logits.pt")
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert memory.explain(text).slot == 0
    ours = memory.model(**memory.tokenizer(text, return_tensors="pt")).logits
    torch.testing.assert_close(torch.load(tmp_path / "logits.pt"), ours, rtol=1e-5, atol=1e-4)
    assert sorted(path.suffix for path in folder.iterdir()) == [".json", ".safetensors"]


def test_a_forgotten_fact_stays_forgotten_and_leaves_no_text(saved, tiny, tokenizer):
    assert "Tarn" not in (text := (saved[1] / "memory.json").read_text()) and "secret" not in text
    assert "forgotten" in kvmem.load(saved[1], tiny[0]().bfloat16(), tokenizer).explain("Where is Tarn?").reason


@pytest.mark.parametrize("other", [{"seed": 1}, {"family": "gpt2"}])
def test_another_base_model_is_refused(saved, tiny, tokenizer, other):
    model = tiny[0](**other)
    with pytest.raises(ValueError, match="another base model"):
        kvmem.load(saved[1], model, tokenizer)
    assert not hasattr(model, "kvmem_splice")


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: data.replace(b"ues", b"uez")])
@pytest.mark.parametrize("pattern", ["*.json", "*.safetensors"])
def test_a_damaged_file_is_named(saved, tiny, tokenizer, pattern, damage):
    (path,) = saved[1].glob(pattern)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=f"{path.name} is damaged"):
        kvmem.load(saved[1], tiny[0](), tokenizer)


def test_a_failed_save_keeps_the_old_memory_and_a_good_one_replaces_it(saved, tiny, tokenizer, monkeypatch):
    memory, folder = saved
    memory.forget("Who maintains Quillon?")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(saving, "write_json", lambda *_: 1 / 0)
        memory.save(folder)
    assert len(kvmem.load(folder, tiny[0](), tokenizer)) == 1
    memory.save(folder)
    assert len(kvmem.load(folder, tiny[0](), tokenizer)) == 0 and len(list(folder.iterdir())) == 2
