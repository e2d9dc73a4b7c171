import pytest
import torch
from hypothesis import settings
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from kvmem.data import shipped

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)

CHAT = (
    "{% for turn in messages %}<|start|>{{ turn.role }}\n{{ turn.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>bot says\n{% endif %}"
)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def make_tokenizer(start_token=False):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    special, alphabet = ["<|end|>", "<|start|>"], pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=900, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    backend.train([str(shipped(name)) for name in ("invented-facts.csv", "background.txt")], trainer)
    if start_token:
        backend.post_processor = processors.TemplateProcessing(single="<|start|> $A", special_tokens=[("<|start|>", 1)])
    names = {"eos_token": "<|end|>", "pad_token": "<|end|>", "bos_token": "<|start|>"}
    return PreTrainedTokenizerFast(tokenizer_object=backend, padding_side="left", chat_template=CHAT, **names)


HYBRID = {
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
SHARING = {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2}
PER_LAYER = {"vocab_size_per_layer_input": 900, "hidden_size_per_layer_input": 8}
OWN_SETTINGS = {
    "bloom": {},
    "falcon": {"alibi": True},
    "gemma3n_text": SHARING | PER_LAYER | {"activation_sparsity_pattern": [0.0] * 4, "laurel_rank": 8},
    "gemma4_text": SHARING | PER_LAYER | {"global_head_dim": 32},
    "gemma2": {"sliding_window": 4},
    "gpt2": {},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]], "window_size": 4},
    "gpt_neox": {},
    "mistral": {"sliding_window": 4},
    "mixtral": {"num_local_experts": 4},
    "opt": {"ffn_dim": 128, "word_embed_proj_dim": 128},
    "qwen3_5_text": HYBRID | {"linear_num_key_heads": 2, "linear_num_value_heads": 2},
}


def make_model(family="llama", seed=0):
    sizes = {"hidden_size": 128, "num_hidden_layers": 4, "num_attention_heads": 4, "vocab_size": 900}
    if family not in ("gpt2", "bloom", "falcon", "gpt_neo", "opt"):
        sizes |= {"intermediate_size": 128, "num_key_value_heads": 2, "head_dim": 32}
    tokens = {"bos_token_id": 1, "eos_token_id": 0, "pad_token_id": 0, "tie_word_embeddings": False}
    config = AutoConfig.for_model(family, **sizes, **tokens, **OWN_SETTINGS.get(family, {}))
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(config).eval()
    # Logits as large as a trained model's, so that an answer can become certain.
    model.get_output_embeddings().weight.data *= 25
    return model


@pytest.fixture(scope="session")
def tiny():
    """Makers of a tiny random model and of a tokenizer that fits it."""
    return make_model, make_tokenizer


@pytest.fixture(scope="session")
def tokenizer():
    return make_tokenizer()


@pytest.fixture(params=["llama", "qwen3", "gpt2"])
def model(request):
    return make_model(request.param)
