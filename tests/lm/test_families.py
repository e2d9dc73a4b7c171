"""Every family of models works, or is refused by cause."""

import pytest
import torch
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from torch.nn import functional as F
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

import kvmem
from kvmem.lm.packing import pack_limit
from kvmem.lm.scoring import ask
from kvmem.lm.training import encode
from kvmem.studies.borrowing import definitions

PACKED = [
    "llama",
    "qwen2",
    "qwen3",
    "gpt2",
    "gpt_neox",
    "opt",
    "phi",
    "phi3",
    "olmo2",
    "mixtral",
    "gemma3_text",
    "peft",
]
NOT_PACKED = ["mistral", "gemma2", "gpt_neo", "bloom", "falcon", "qwen3_5_text", "gemma4_text"]
FACTS = {"Who maintains Quillon, the old build server?": "Inés Müller", "Where is Tarn?": "far to the north"}


def adapted(model):
    return get_peft_model(model, LoraConfig(target_modules="all-linear", init_lora_weights=False)).eval()


@pytest.fixture
def model(request, tiny):
    return adapted(tiny[0]()) if request.param == "peft" else tiny[0](request.param)


@pytest.mark.parametrize("model", [*PACKED, *NOT_PACKED, "gemma3n_text"], indirect=True)
def test_facts_are_learnt_and_the_rest_is_untouched(model, tokenizer):
    other = tokenizer("Why is the sky blue?", return_tensors="pt")
    bare = model(**other).logits
    memory = kvmem.attach(model, tokenizer, layer=2, caution=1)
    taught = memory.teach(FACTS)
    assert not taught.failed, taught
    assert all(ask(model, tokenizer, list(FACTS), list(FACTS.values()))[1])
    ids = tokenizer("Where is Tarn? far to the north", return_tensors="pt").input_ids
    assert model(input_ids=ids).logits[0, -3:-1].argmax(-1).tolist() == ids[0, -2:].tolist()
    assert torch.equal(model(**other).logits, bare)
    kvmem.remove_memory(model)
    assert not any(ask(model, tokenizer, list(FACTS), list(FACTS.values()))[1])


@pytest.mark.parametrize("model", [*PACKED, *NOT_PACKED], indirect=True)
def test_training_has_the_plain_models_gradients(model, tokenizer, request):
    memory = kvmem.ExplicitKVMemory(128, readout_init_std=0.05)
    layer = kvmem.splice(model, memory, 1)
    assert (pack_limit(model, layer) > 100) == (request.node.callspec.params["model"] in PACKED)
    examples = encode(model, tokenizer, layer, [(*fact, 0) for fact in FACTS.items()])
    ours = torch.autograd.grad(
        definitions("anti-collapse").answer_loss(model, layer, examples), list(memory.parameters())
    )
    tokens = sum(len(example.ids) - 1 - example.first for example in examples)
    for example in examples:
        ids = torch.tensor(example.ids)
        logits = model(input_ids=ids[None], use_cache=False).logits[0, example.first : -1]
        (F.cross_entropy(logits, ids[example.first + 1 :], reduction="sum") / tokens).backward()
    for gradient, parameter in zip(ours, memory.parameters(), strict=True):
        assert gradient.any()
        torch.testing.assert_close(gradient, parameter.grad, rtol=1e-3, atol=1e-3 * gradient.abs().max().item())


@pytest.mark.parametrize(("family", "packs"), [("llama", True), ("qwen3_5_text", False)])
def test_rounding_neither_hides_a_leak_nor_passes_for_one(tiny, family, packs):
    assert bool(pack_limit(tiny[0](family).bfloat16(), 1)) == packs


def test_flash_attention_is_never_packed(tiny):
    model = tiny[0]()
    model.config._attn_implementation_internal = "flash_attention_2"
    assert pack_limit(model, 1) == 0


def int8(model):
    return torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear})


def broken(model):
    model.model.norm.weight.data.fill_(torch.nan)
    return model


def bert(_):
    sizes = {"hidden_size": 128, "num_hidden_layers": 4, "num_attention_heads": 4, "initializer_range": 0.2}
    return AutoModelForCausalLM.from_config(AutoConfig.for_model("bert", **sizes, vocab_size=900))


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (int8, "int8 layers have no gradient"),
        (broken, "not finite"),
        (bert, "not causal"),
        (lambda model: AutoModel.from_config(model.config), "with its head"),
        (
            lambda model: get_peft_model(model, PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)),
            "prompt learning",
        ),
        (lambda _: "gpt2", "loaded transformers model"),
    ],
)
def test_what_cannot_work_is_refused_by_cause(tiny, tokenizer, change, cause):
    model = change(tiny[0]())
    with pytest.raises((ValueError, TypeError), match=cause):
        kvmem.attach(model, tokenizer, 1, caution=1)
    with pytest.raises((ValueError, TypeError), match=cause):
        kvmem.splice(model, kvmem.ExplicitKVMemory(128), 1)
    assert not hasattr(model, "kvmem_splice")


def test_splice_refuses_several_states_a_token(tiny):
    with pytest.raises(ValueError, match="several states"):
        kvmem.splice(tiny[0]("gemma3n_text"), kvmem.ExplicitKVMemory(128))


def test_save_pretrained_says_that_it_leaves_a_spliced_memory_out(tiny, tmp_path):
    kvmem.splice(model := tiny[0](), kvmem.ExplicitKVMemory(128))
    with pytest.warns(UserWarning, match="leaves the spliced memory out"):
        model.save_pretrained(tmp_path)
