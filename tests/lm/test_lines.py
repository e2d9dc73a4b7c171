"""A memory that reads whole lines gives the same logits however the text reaches the model, and after a save."""

import pickle

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

import kvmem
from kvmem.lm.following import line_ends
from kvmem.lm.training import answer_logits, encode
from kvmem.memory.lines import LineSummary

PROMPTS = ["Who wrote it?", "An earlier line.\nWhere is the long book held?"]


def spliced_in(model, tokenizer):
    line = LineSummary(0.1 * torch.randn(128), torch.randn(128, 128), line_ends(model, tokenizer))
    memory = kvmem.ExplicitKVMemory(128, 16, readout_init_std=0.3, line=line)
    memory.keys.data *= 200  # so that the read depends on the query
    kvmem.splice(model, memory, 1)
    return model


@given(st.lists(st.sampled_from(["word", "skipped", "first"]), min_size=2, max_size=12), st.integers(1, 11))
def test_sums_match_a_plain_loop_and_can_be_carried_over(kinds, cut):
    line, hidden = LineSummary(torch.randn(4), torch.randn(4, 4), torch.zeros(1)), torch.randn(1, len(kinds), 4)
    skipped, first = (torch.tensor([[kind == name for kind in kinds]]) for name in ("skipped", "first"))
    total, wanted = torch.zeros(4), []
    for kind, state in zip(kinds, hidden[0], strict=True):
        term = (F.rms_norm(state, [4]) - line.mean) @ line.whitening
        total = {"word": total + term, "skipped": 0 * term, "first": term}[kind]
        wanted.append(total)
    cut = min(cut, len(kinds) - 1)
    head = line(hidden[:, :cut], skipped[:, :cut], first[:, :cut])
    tail = line(hidden[:, cut:], skipped[:, cut:], first[:, cut:], carried=head[:, -1:])
    torch.testing.assert_close(torch.cat([head, tail], 1)[0], torch.stack(wanted), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", ["llama", "gpt2", "opt", "mistral", "bloom", "qwen3_5_text"])
@pytest.mark.parametrize("beams", [1, 3])
def test_padding_the_cache_and_beams_change_nothing(tiny, tokenizer, family, beams):
    model, options = spliced_in(tiny[0](family), tokenizer), {"max_new_tokens": 8, "num_beams": beams}
    batch = tokenizer(PROMPTS, return_tensors="pt", padding=True)
    batch["input_ids"] = batch.input_ids.masked_fill(batch.attention_mask == 0, 50)  # padding need not be special
    together = model.generate(**batch, **options)[:, batch.input_ids.shape[1] :]
    for prompt, reply in zip(PROMPTS, together, strict=True):
        inputs = tokenizer(prompt, return_tensors="pt")
        alone = model.generate(**inputs, **options, use_cache=False)[0, inputs.input_ids.shape[1] :]
        assert reply[: len(alone)].tolist() == alone.tolist()


def test_packed_training_sees_what_generation_does(tiny, tokenizer):
    model = spliced_in(tiny[0](), tokenizer)
    examples = encode(model, tokenizer, 1, [(prompt, "Ines", 0) for prompt in PROMPTS])
    plain = [model(torch.tensor([example.ids[:-1]])).logits[0, example.first :] for example in examples]
    torch.testing.assert_close(answer_logits(model, 1, examples)[0], torch.cat(plain), atol=2e-3, rtol=1e-3)


def test_a_line_break_empties_the_query(tiny, tokenizer):
    model, seen = spliced_in(tiny[0](), tokenizer), []
    model.kvmem_splice.memory.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    model(**tokenizer("One line\n", return_tensors="pt"))
    assert seen[0][0, -2].any() and not seen[0][0, -1].any()


@pytest.mark.parametrize("whole_line", [True, False])
def test_a_saved_or_pickled_memory_gives_the_same_logits(tiny, tokenizer, tmp_path, whole_line):
    model, fresh, inputs = tiny[0](), tiny[0](), tokenizer(PROMPTS[1], return_tensors="pt")
    bare = fresh(**inputs).logits
    if whole_line:
        spliced_in(model, tokenizer)
    else:
        kvmem.splice(model, kvmem.ExplicitKVMemory(128, 8, 16, 24, temperature=0.01, readout_init_std=0.3), 3)
    kvmem.save_spliced(tmp_path / "memory.safetensors", model)
    kvmem.load_spliced(tmp_path / "memory.safetensors", fresh)
    for copy in (fresh, pickle.loads(pickle.dumps(model))):
        assert torch.equal(copy(**inputs).logits, model(**inputs).logits)
    assert not torch.equal(fresh(**inputs).logits, bare)
    kvmem.remove_memory(fresh)
    assert torch.equal(fresh(**inputs).logits, bare)


def test_a_file_that_cannot_be_spliced_back_is_refused_by_cause(tiny, tokenizer, tmp_path):
    path = tmp_path / "memory.safetensors"
    with pytest.raises(ValueError, match="no ExplicitKVMemory"):
        kvmem.save_spliced(path, tiny[0]())
    kvmem.save_spliced(path, spliced_in(tiny[0](), tokenizer))
    with pytest.raises(ValueError, match="weights are not those"):
        kvmem.load_spliced(path, tiny[0](seed=1))
    for content, cause in [
        (path.read_bytes().replace(b'"format":"1"', b'"format":"9"'), "has format 9"),
        (path.read_bytes()[:-9], "damaged"),
        (safetensors.torch.save({"keys": torch.zeros(1)}), "holds no spliced memory"),
    ]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=cause):
            kvmem.load_spliced(path, tiny[0]())
