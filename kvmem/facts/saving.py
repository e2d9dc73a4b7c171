"""A saved fact memory: `memory.json`, and the safetensors file that it names."""

import hashlib
import json
import math
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from kvmem.facts.slots import Slot, Slots
from kvmem.files import read_json, write_atomically, write_json
from kvmem.lm.wording import Wording

FORMAT = 1


def _weight_sample(model: Any) -> Tensor:
    """A few of every tensor's weights. Unlike a hash, they identify the model in any float type."""
    flat = [parameter.detach().flatten() for parameter in model.parameters()]
    return torch.cat([weights[:: max(len(weights) // 32, 1)][:32].float().cpu() for weights in flat])


def _checksum(manifest: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps({**manifest, "checksum": None}, sort_keys=True).encode()).hexdigest()


def _tensor_name(content: bytes) -> str:
    return f"values-{hashlib.sha256(content).hexdigest()[:16]}.safetensors"


def save(folder: Path, model: Any, layer: int, signs: Tensor, slots: Slots) -> None:
    values = torch.cat([signs[:0], *(slot.value for slot in slots.slots)])
    tensors = safetensors.torch.save({"values": values, "signs": signs, "weight_sample": _weight_sample(model)})
    name = model.name_or_path
    manifest: dict[str, Any] = {
        "format": FORMAT,
        "model": Path(name).name if Path(name).exists() else name,
        "layer": layer,
        "tensors": _tensor_name(tensors),
        "facts": [{"prompt": s.wording.text, "answer": s.answer, "tokens": list(s.tokens)} for s in slots.slots],
        "forgotten": sorted(slots.forgotten),
    }
    stale = set(folder.glob(f"values-{'[0-9a-f]' * 16}.safetensors")) - {folder / manifest["tensors"]}
    write_atomically(folder / manifest["tensors"], tensors)
    # Replacing the manifest is the one step that switches from the old memory to the new.
    write_json(folder / "memory.json", {**manifest, "checksum": _checksum(manifest)})
    for path in stale:
        path.unlink(missing_ok=True)


def read(folder: Path, model: Any, tokenizer: Any) -> tuple[int, Tensor, Slots]:
    """The layer, signs and slots, once the files are whole and belong to this model and tokenizer."""
    path = folder / "memory.json"
    manifest = read_json(path)
    if isinstance(manifest, dict) and manifest.get("format", FORMAT) != FORMAT:
        raise ValueError(f"{path} has format {manifest['format']!r}, but this kvmem reads format {FORMAT}; upgrade it")
    if not isinstance(manifest, dict) or manifest.get("checksum") != _checksum(manifest):
        raise ValueError(f"{path} is damaged: its checksum does not match")
    content = (folder / manifest["tensors"]).read_bytes()
    if _tensor_name(content) != manifest["tensors"]:
        raise ValueError(f"{folder / manifest['tensors']} is damaged: its checksum does not match")
    tensors, ours = safetensors.torch.load(content), _weight_sample(model)
    theirs = tensors["weight_sample"]
    if ours.shape != theirs.shape or not torch.allclose(ours, theirs, rtol=2**-7, atol=1e-7):
        saved, given = manifest["model"] or "an unnamed model", model.name_or_path or type(model).__name__
        raise ValueError(f"{folder} was taught on another base model ({saved}) than this one ({given})")
    facts, signs = manifest["facts"], tensors["signs"]
    values = tensors["values"].split([math.ceil(len(fact["tokens"]) / len(signs)) for fact in facts])
    slots = [
        Slot(Wording(fact["prompt"]), fact["answer"], tuple(fact["tokens"]), value)
        for fact, value in zip(facts, values, strict=True)
    ]
    for slot in slots[:100]:
        if tuple(tokenizer(" " + slot.answer, add_special_tokens=False).input_ids) != slot.tokens[:-1]:
            raise ValueError(f"{folder} was taught with another tokenizer, that of {manifest['model']}")
    return manifest["layer"], signs, Slots(slots, frozenset(manifest["forgotten"]))
