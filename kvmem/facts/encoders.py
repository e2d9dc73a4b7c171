"""The two pretrained models that judge wording. Each is loaded once in a process, and is never pickled."""

import threading
import tomllib
from collections.abc import Callable, Sequence
from functools import cache, cached_property, lru_cache, partial
from pathlib import Path
from typing import Any

import py3langid
import torch
from huggingface_hub import try_to_load_from_cache
from scipy.special import logit
from torch import Tensor, nn
from torch.nn import functional as F

from kvmem.data import shipped
from kvmem.lm.hardware import best_device, best_dtype
from kvmem.lm.models import weight_sample
from kvmem.lm.splicing import Shadow

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
CHECKER = "MoritzLaurer/DeBERTa-v3-large-mnli-fever-anli-ling-wanli"
WEIGHTS = "model.safetensors"
REMEMBERED = 2**15  # texts or pairs
NEAR_POSITIONS = 64  # tokens, either way
NOT_ENGLISH = 20.0  # nats by which another language must be likelier; foreign names alone give less
_one_at_a_time = threading.RLock()  # neither fast tokenizers nor `_Positions` may be shared by threads


def _load(role: str, name: str, **options: Any) -> Any:
    import sentence_transformers  # takes seconds, and a memory of taught prompts alone does not need it

    kind = sentence_transformers.SentenceTransformer if role == "encoder" else sentence_transformers.CrossEncoder
    try:
        with torch.random.fork_rng(), torch.inference_mode(False):
            # On CUDA the default is to fetch compiled kernels from the hub, even for a model in a folder.
            return kind(name, device=str(best_device()), use_kernels=False, **options).eval()
    except (OSError, ValueError) as error:
        raise OSError(
            f"the {role} {name} could not be loaded. Check its name and the network; or run "
            f"`hf download MODEL --local-dir FOLDER` on another machine, and pass {role}=FOLDER to attach or load; "
            "or pass caution=1, which answers only the taught prompts and needs neither encoder nor checker"
        ) from error


def stable_name(name: str | Path) -> str:
    """A folder's name must outlast a change of working directory."""
    folder = Path(name).expanduser()
    return str(folder.resolve()) if folder.is_dir() else str(name)


def is_on_disk(name: str) -> bool:
    """For a name that `stable_name` gave."""
    if Path(name).is_absolute():
        return Path(name, WEIGHTS).exists()
    return isinstance(try_to_load_from_cache(name, WEIGHTS), str)


class Encoder:
    """Gives a text its key, and says what kind of sentence it is."""

    def __init__(self, name: str) -> None:
        self.model = _load("encoder", name, model_kwargs={"dtype": torch.float32})
        self.sample = weight_sample(self.model)
        self.known: dict[str, Tensor] = {}
        self.kinds = lru_cache(REMEMBERED)(self._kinds)

    def keys(self, texts: Sequence[str]) -> Tensor:
        """Unit vectors [texts, width]."""
        with _one_at_a_time:
            vectors = self.model.encode(list(texts), normalize_embeddings=True, show_progress_bar=False)
        return torch.from_numpy(vectors)

    def remember(self, texts: Sequence[str]) -> list[Tensor]:
        """These texts' keys. Those not seen lately are encoded in one batch."""
        with _one_at_a_time:
            if len(self.known) > REMEMBERED:
                self.known.clear()
            if new := [text for text in dict.fromkeys(texts) if text not in self.known]:
                self.known.update(zip(new, self.keys(new), strict=True))
            return [self.known[text] for text in texts]

    def key(self, text: str) -> Tensor:
        return self.remember([text])[0]

    def _manners(self, texts: list[str]) -> Tensor:
        """A key mostly gives a sentence's topic. Its first and last tokens say who speaks, and whether they ask."""
        with _one_at_a_time:
            encoded = self.model.encode(texts, output_value="token_embeddings", show_progress_bar=False)
        parts = [torch.stack([tokens.mean(0), tokens[1], tokens[1:4].mean(0), tokens[-2]]) for tokens in encoded]
        return F.normalize(torch.stack(parts), dim=-1).flatten(1).cpu()

    @cached_property
    def _probe(self) -> Any:
        from sklearn.linear_model import LogisticRegression

        examples = tomllib.loads(shipped("sentence-kinds.toml").read_text("utf-8"))
        kinds = [kind for kind, texts in examples.items() for _ in texts]
        manners = self._manners([text for texts in examples.values() for text in texts])
        return LogisticRegression(alpha=0.01, max_iter=500).fit(manners.numpy(), kinds)

    def _kinds(self, sentence: str) -> dict[str, float]:
        """The probability of each kind in `sentence-kinds.toml`."""
        (chances,) = self._probe.predict_proba(self._manners([sentence]).numpy())
        return dict(zip(self._probe.classes_.tolist(), chances.tolist(), strict=True))


class _Positions:
    """DeBERTa projects 512 relative positions in every layer and call, which is most of the cost of a short text.

    This leaves out those that a text cannot reach, and projects the nearest only once.
    """

    def __init__(self, attention: Any) -> None:
        self.projected: dict[nn.Module, Tensor] = {}
        attention.register_forward_pre_hook(self._trim, with_kwargs=True)
        for linear in attention.children():
            if isinstance(linear, nn.Linear):
                Shadow(linear, "forward", partial(self._project, linear))

    def _within(self, table: Tensor, reach: int) -> Tensor:
        middle = len(table) // 2
        return table[max(middle - reach, 0) : middle + reach]

    def _trim(self, attention: Any, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        self.table = kwargs["rel_embeddings"]
        self.trimmed = self._within(self.table, args[0].shape[1])
        attention.pos_ebd_size = self.reach = len(self.trimmed) // 2
        return args, kwargs | {"rel_embeddings": self.trimmed}

    def _project(self, linear: nn.Module, forward: Callable, states: Tensor) -> Tensor:
        if states.data_ptr() != self.trimmed.data_ptr() or self.reach > NEAR_POSITIONS:
            return forward(states)
        if linear not in self.projected:
            self.projected[linear] = forward(self._within(self.table, NEAR_POSITIONS))
        return self._within(self.projected[linear], self.reach)[None]


class Checker:
    """Says whether one text entails another."""

    def __init__(self, name: str) -> None:
        self.model = _load("checker", name, model_kwargs={"dtype": best_dtype()})
        labels = self.labels = [label.lower() for _, label in sorted(self.model.config.id2label.items())]
        if "entailment" not in labels:
            raise ValueError(f"the checker must be an entailment (NLI) model, but {name} has the labels {labels}")
        tokens = self.model.tokenizer.get_vocab()
        self.is_multilingual = sum(not token[1:].isascii() for token in tokens) > len(tokens) / 4
        if self.model.config.model_type == "deberta-v2" and self.model.config.relative_attention:
            for layer in self.model.model.base_model.encoder.layer:
                _Positions(layer.attention.self)
        # One pair a call, since in 16 bits the rest of a batch would move the score.
        self.chances = lru_cache(REMEMBERED)(self._chances)
        self.knows = lru_cache(REMEMBERED)(self._knows)

    def _chances(self, premise: str, hypothesis: str) -> dict[str, float]:
        with _one_at_a_time:
            logits = self.model.predict((premise, hypothesis), activation_fn=nn.Identity(), show_progress_bar=False)
        return dict(zip(self.labels, torch.from_numpy(logits).double().softmax(-1).tolist(), strict=True))

    def log_odds(self, premise: str, hypothesis: str) -> float:
        return float(logit(self.chances(premise, hypothesis)["entailment"]))

    def can_read(self, text: str) -> bool:
        """A checker made for English will still judge another language, confidently and sometimes wrongly."""
        languages = dict(py3langid.rank(text))
        return self.is_multilingual or max(languages.values()) - languages["en"] < NOT_ENGLISH

    def _knows(self, word: str) -> bool:
        """Whether the word is one token, as common words are and most names, codes and misspellings are not."""
        with _one_at_a_time:
            return any(len(self.model.tokenizer.tokenize(f" {form}")) == 1 for form in (word, word.title()))


encoder_named = cache(Encoder)
checker_named = cache(Checker)
