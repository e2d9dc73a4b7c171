"""What users call, on a GPU. The models are tiny and random, so that no download is needed."""

import pytest
import torch
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification, pipeline

import kvmem
from kvmem.lm.following import line_ends
from kvmem.lm.scoring import generate
from kvmem.memory.lines import LineSummary

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
FACTS = {"Who maintains Quillon?": "Inés Müller", "What port does Quillon listen on?": "007 316"}


@pytest.fixture(scope="module")
def matchers(tiny, tmp_path_factory):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 900}
    labels = {"id2label": dict(enumerate(["entailment", "neutral", "contradiction"]))}
    relative = {"relative_attention": True, "position_buckets": 256, "pos_att_type": ["p2c", "c2p"]}
    encoder = AutoModel.from_config(AutoConfig.for_model("bert", **sizes))
    config = AutoConfig.for_model("deberta-v2", **sizes, **labels, **relative, pooler_hidden_size=32)
    checker = AutoModelForSequenceClassification.from_config(config)
    folders = {}
    for role, model in {"encoder": encoder, "checker": checker}.items():
        folders[role] = tmp_path_factory.mktemp(role)
        tokenizer = tiny[1](start_token=True)
        tokenizer.chat_template, tokenizer.padding_side = None, "right"
        tokenizer.save_pretrained(folders[role])
        model.save_pretrained(folders[role])
    return folders


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_facts_are_taught_answered_and_loaded_on_another_device(model, tokenizer, matchers, dtype, tmp_path):
    model.to("cuda", dtype)
    memory = kvmem.attach(model, tokenizer, layer=2, **matchers)
    assert not memory.teach(FACTS).failed
    assert [text.strip() for text in generate(model, tokenizer, list(FACTS), 20)] == list(FACTS.values())
    ask = pipeline("text-generation", model=model, tokenizer=tokenizer)
    assert ask("Who maintains Quillon?", num_beams=2, do_sample=False)[0]["generated_text"].endswith("Inés Müller")
    assert memory.explain("Good morning. Who looks after Quillon?").slot is None  # a random checker is never sure
    memory.save(tmp_path)
    kvmem.remove_memory(model)
    kvmem.load(tmp_path, model.cpu(), tokenizer)
    assert [text.strip() for text in generate(model, tokenizer, list(FACTS), 20)] == list(FACTS.values())


def test_a_spliced_memory_gives_the_logits_that_it_does_on_the_processor(tiny, tokenizer, tmp_path):
    model, inputs = tiny[0](), tokenizer(["Who wrote it?", "One.\nAnd where?"], return_tensors="pt", padding=True)
    line = LineSummary(torch.zeros(128), torch.randn(128, 128), line_ends(model, tokenizer))
    kvmem.splice(model, kvmem.ExplicitKVMemory(128, 16, readout_init_std=0.3, line=line), 1)
    kvmem.save_spliced(tmp_path / "memory.safetensors", model)
    wanted, on_gpu = model(**inputs).logits[:, -1], tiny[0]().cuda()
    kvmem.load_spliced(tmp_path / "memory.safetensors", on_gpu)
    torch.testing.assert_close(on_gpu(**inputs.to("cuda")).logits[:, -1].cpu(), wanted, atol=1e-2, rtol=1e-2)


def test_context_memory_is_written_watched_and_lesioned():
    memory, states = kvmem.ContextMemory(64).cuda(), torch.randn(16, 64, device="cuda")
    asked = states.repeat(16, 1) + 0.1 * torch.randn(256, 64, device="cuda")
    with kvmem.watch(memory) as watcher:
        memory.write(asked[torch.randperm(256)])
        memory.consolidate()
        reads = memory.read(asked)
    assert (reads - asked).square().mean() < 0.05
    assert watcher.report().status == kvmem.lesion(memory, memory.read, asked).status == "healthy"


def test_the_learnt_memory_gives_the_outputs_that_it_does_on_the_processor():
    memory, inputs, starts = kvmem.LearntMemory(8, 8, 4).double(), torch.randn(3, 40, 8).double(), torch.rand(3, 40)
    wanted = memory(inputs, starts=starts < 0.1)[0]
    outputs = memory.cuda()(inputs.cuda(), starts=starts.cuda() < 0.1)[0]
    torch.testing.assert_close(outputs.cpu(), wanted, atol=1e-4, rtol=0)
    assert kvmem.lesion(memory, lambda batch: memory(batch)[0], inputs.cuda()).status == "healthy"
