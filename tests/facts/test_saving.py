import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache

import pytest
import torch
from peft import LoraConfig, get_peft_model

import kvmem
from kvmem.facts import matching, saving
from kvmem.facts.encoders import Encoder
from kvmem.facts.matching import Matcher
from kvmem.facts.slots import Slots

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
    with pytest.warns(UserWarning, match="kvmem.load"):
        memory.model.save_pretrained(tmp_path / "model")
    memory.tokenizer.save_pretrained(tmp_path / "model")
    text = "Who maintains Quillon? Inés Müller of"
    script = f"""
import kvmem, torch
from kvmem.lm.hardware import load_model
torch.set_num_threads(1)
model, tokenizer = load_model("model", "float32")
kvmem.load("model", model.cpu(), tokenizer, caution=1)
torch.save(model(**tokenizer({text!r}, return_tensors="pt")).logits, "logits.pt")
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert memory.explain(text).slot == 0
    ours = memory.model(**memory.tokenizer(text, return_tensors="pt")).logits
    torch.testing.assert_close(torch.load(tmp_path / "logits.pt"), ours, rtol=1e-5, atol=1e-4)
    assert sorted(path.suffix for path in folder.glob("[!.]*")) == [".json", ".safetensors"]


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


def test_a_file_in_place_of_the_folder_is_named(saved, tiny, tokenizer):
    with pytest.raises(ValueError, match="is a file; give the folder"):
        kvmem.load(saved[1] / "memory.json", tiny[0](), tokenizer)


def test_a_failed_save_keeps_the_old_memory_and_a_good_one_replaces_it(saved, tiny, tokenizer, monkeypatch):
    memory, folder = saved
    memory.forget("Who maintains Quillon?")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(saving, "write_json", lambda *_: 1 / 0)
        memory.save(folder)
    assert len(kvmem.load(folder, tiny[0](), tokenizer)) == 1
    memory.save(folder)
    assert len(kvmem.load(folder, tiny[0](), tokenizer)) == 0 and len(list(folder.glob("[!.]*"))) == 2


def test_loading_encodes_nothing_and_keeps_the_upkeep(saved, tiny, tokenizer, monkeypatch):
    memory, folder = saved
    memory.distinguish("Who maintained Quillon?", "Who maintains Quillon?")
    memory.caution = 0.7
    memory.save(folder)
    with monkeypatch.context() as patch:
        patch.setattr(Encoder, "keys", None)
        loaded = kvmem.load(folder, tiny[0](), tokenizer)
    assert torch.equal(loaded.slots.keys, memory.slots.keys) and loaded.caution == 0.7
    assert "set apart" in loaded.explain("Who maintained Quillon?").reason


def test_another_encoder_makes_its_own_keys(saved, tiny, tokenizer, tmp_path):
    other = Encoder(Matcher().encoder_name).model
    for parameter in other.parameters():
        parameter.data += 0.02 * torch.randn_like(parameter)
    other.save(str(tmp_path / "encoder"), create_model_card=False)
    loaded = kvmem.load(saved[1], tiny[0](), tokenizer, encoder=tmp_path / "encoder")
    assert not torch.allclose(loaded.slots.keys, saved[0].slots.keys, atol=1e-2)
    torch.testing.assert_close(loaded.slots.keys[0], loaded.matcher.encoder.key("Who maintains Quillon?"))


def test_loading_leaves_each_matching_model_until_a_prompt_needs_it(saved, tiny, tokenizer, monkeypatch):
    read = set()
    for name in ("encoder_named", "checker_named"):
        own = getattr(matching, name)
        monkeypatch.setattr(matching, name, lambda model, name=name, own=own: read.add(name) or own(model))
    loaded = kvmem.load(saved[1], tiny[0](), tokenizer)
    assert not read
    assert loaded.explain("How do I boil an egg?").slot is None and read == {"encoder_named"}
    assert loaded.explain("Who is Quillon's maintainer?").slot == 0 and "checker_named" in read


def test_an_encoder_that_changed_or_went_missing_since_the_save_is_noticed(tiny, tokenizer, tmp_path):
    encoder, folder = Encoder(Matcher().encoder_name).model, tmp_path / "encoder"
    encoder.save(str(folder), create_model_card=False)
    memory = kvmem.attach(tiny[0](), tokenizer, encoder=folder)
    memory.teach(FACTS)
    memory.save(tmp_path / "memory")
    for parameter in encoder.parameters():
        parameter.data += 0.02 * torch.randn_like(parameter)
    encoder.save(str(folder), create_model_card=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(matching, "encoder_named", cache(Encoder))  # as in a new process
        loaded = kvmem.load(tmp_path / "memory", tiny[0](), tokenizer)
        loaded.explain("Who looks after Quillon?")
        assert not torch.allclose(loaded.slots.keys, memory.slots.keys, atol=1e-2)
        shutil.rmtree(folder)
        matching.encoder_named.cache_clear()
        with pytest.raises(OSError, match="could not be loaded"):
            kvmem.load(tmp_path / "memory", tiny[0](), tokenizer)


def test_copies_that_save_to_one_folder_keep_each_others_changes(saved, tiny, tokenizer):
    memory, folder = saved
    idle, adding = (kvmem.load(folder, tiny[0](), tokenizer) for _ in range(2))
    adding.teach([("Who runs Kembrook?", "Odo")])
    memory.forget("Who maintains Quillon?")
    memory.teach([("What is the gate code?", "17")])
    for each in (adding, memory, idle, adding):
        each.save(folder)
    assert [fact.answer for fact in kvmem.load(folder, tiny[0](), tokenizer)] == ["Odo", "17"]


def test_an_unrelated_memory_replaces_what_is_there(saved, tiny, tokenizer):
    memory, folder = saved
    other = kvmem.attach(tiny[0](), tokenizer)
    other.teach([("Who runs Kembrook?", "Odo")])
    for each in (other, memory):
        each.save(folder)
        assert list(kvmem.load(folder, tiny[0](), tokenizer)) == list(each)


def test_saves_and_loads_at_one_time_never_meet_half_a_memory(saved):
    folder, first = saved[1], saving.read(saved[1])
    (slot,) = first.slots.slots

    def work(turn):
        if turn % 3 == 0:
            return saving.read(folder)
        saving.save(folder, replace(first, slots=Slots([replace(slot, value=slot.value + turn % 2)])), None)

    with ThreadPoolExecutor(6) as pool:
        assert all(len(found.slots.slots) == 1 for found in pool.map(work, range(300)) if found)


def test_a_load_outlasts_a_save_between_its_two_reads(saved, monkeypatch):
    memory, folder = saved
    manifests = [saving._manifest(folder)]
    memory.teach([("Who runs Kembrook?", "Odo")])
    memory.save(folder)
    real = saving._manifest
    monkeypatch.setattr(saving, "_manifest", lambda path: manifests.pop() if manifests else real(path))
    assert len(saving.read(folder).slots.slots) == 2


def test_a_save_sweeps_up_the_drafts_of_killed_ones(saved):
    memory, folder = saved
    draft, own = folder / f".memory.json.{'a1' * 16}", folder / ".memory.json.bak"
    for path in (draft, own):
        path.write_text("secret")
    memory.save(folder)
    assert not draft.exists() and own.exists()


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_an_adapted_or_quantised_copy_loads_only_if_it_says_the_facts(saved, tiny, tokenizer):
    adapted = get_peft_model(tiny[0](), LoraConfig(target_modules=["lm_head"]))
    quantised = torch.ao.quantization.quantize_dynamic(tiny[0](), {torch.nn.Linear})
    assert [len(kvmem.load(saved[1], model, tokenizer)) for model in (adapted, quantised)] == [1, 1]
    kvmem.remove_memory(adapted)
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(0, 10)
    with pytest.raises(ValueError, match="adapted, quantised or fine-tuned copy.*1 of 1 facts wrong"):
        kvmem.load(saved[1], adapted, tokenizer)
    assert not hasattr(adapted, "kvmem_splice")


def test_format_1_keeps_both_of_two_prompts_that_differ_in_case(tiny, tokenizer, tmp_path):
    memory = kvmem.attach(tiny[0](), tokenizer, caution=1)
    memory.teach(FACTS)
    memory.save(tmp_path)
    manifest = json.loads((tmp_path / "memory.json").read_text())
    manifest = {name: manifest[name] for name in ("model", "layer", "tensors", "facts", "forgotten")} | {"format": 1}
    manifest["facts"][1]["prompt"] = "who maintains Quillon?"
    (tmp_path / "memory.json").write_text(json.dumps(manifest | {"checksum": saving._checksum(manifest)}))
    loaded = kvmem.load(tmp_path, tiny[0](), tokenizer)
    assert [loaded.explain(fact.prompt).answer for fact in loaded] == list(FACTS.values())
    assert loaded.explain("WHO MAINTAINS QUILLON").slot is None
    assert len(loaded.teach([("Who maintains Quillon?", "Odo")]).replaced) == 2 and len(loaded) == 1


@pytest.mark.filterwarnings("ignore:the facts are saved")
@pytest.mark.parametrize("model_first", [True, False])
def test_a_folder_with_a_model_never_holds_a_stale_memory(saved, tiny, tokenizer, tmp_path, model_first):
    memory = saved[0]
    saves = [memory.model.save_pretrained, memory.save][:: 1 if model_first else -1]
    for save, answer in zip(saves * 2, ["Kim", "Zed", "Odo", "Talia"], strict=True):
        memory.teach([("Who maintains Quillon?", answer)])
        save(tmp_path / "both")
        assert list(kvmem.load(tmp_path / "both", tiny[0](), tokenizer)) == list(memory)
