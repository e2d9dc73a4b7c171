"""A saved fact memory: `memory.json`, and the safetensors file that it names."""

import hashlib
import json
import math
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from filelock import FileLock
from torch import Tensor

from kvmem.facts.matching import Matcher
from kvmem.facts.slots import Slot, Slots
from kvmem.files import read_json, write_atomically, write_json

FORMAT = 2
SUBFOLDER = "kvmem"  # beside a model, whose loaders may take any safetensors file for weights
_TENSORS = f"values-{'[0-9a-f]' * 16}.safetensors"
_DRAFT = "[0-9a-f]" * 32


@dataclass(frozen=True)
class Saved:
    identity: str  # shared by every copy that descends from one `attach`
    model: str
    weight_sample: Tensor
    layer: int
    signs: Tensor
    matcher: Matcher
    encoder_sample: Tensor  # of the encoder that made the keys; empty if there are none
    slots: Slots


def home(folder: str | PathLike) -> Path:
    """Where a folder keeps its memory. It never has two, so neither can be the stale one."""
    path = Path(folder).expanduser().resolve()
    is_below = (path / SUBFOLDER / "memory.json").exists() and any(path.glob("*config.json"))
    return path / SUBFOLDER if is_below and not (path / "memory.json").exists() else path


def _checksum(manifest: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps({**manifest, "checksum": None}, sort_keys=True).encode()).hexdigest()


def _tensor_name(content: bytes) -> str:
    return f"values-{hashlib.sha256(content).hexdigest()[:16]}.safetensors"


def _manifest(folder: Path) -> dict[str, Any]:
    path = folder / "memory.json"
    manifest = read_json(path)
    if isinstance(manifest, dict) and manifest.get("format", FORMAT) not in (1, FORMAT):
        raise ValueError(f"{path} has format {manifest['format']!r}, but this kvmem reads 1 and {FORMAT}; upgrade it")
    if not isinstance(manifest, dict) or manifest.get("checksum") != _checksum(manifest):
        raise ValueError(f"{path} is damaged: its checksum does not match")
    return _from_format_1(manifest) if manifest["format"] == 1 else manifest


def _from_format_1(manifest: dict[str, Any]) -> dict[str, Any]:
    """Format 1 has neither keys nor a matcher. Its prompts, values and digests mean what they do now."""
    matcher = Matcher()
    added = {"encoder": matcher.encoder_name, "checker": matcher.checker_name, "caution": matcher.caution}
    return manifest | added | {"identity": manifest["checksum"]}


def read(folder: Path) -> Saved:
    """It takes no lock, so that a folder may be read-only."""
    manifest = _manifest(folder)
    while True:
        try:
            content = (folder / manifest["tensors"]).read_bytes()
            break
        except FileNotFoundError:
            if (newer := _manifest(folder)) == manifest and not (folder / manifest["tensors"]).exists():
                raise
            manifest = newer  # a save came between the two reads
    if _tensor_name(content) != manifest["tensors"]:
        raise ValueError(f"{folder / manifest['tensors']} is damaged: its checksum does not match")
    tensors, facts = safetensors.torch.load(content), manifest["facts"]
    values = tensors["values"].split([math.ceil(len(fact["tokens"]) / len(tensors["signs"])) for fact in facts])
    slots = [
        Slot(
            fact["prompt"],
            fact["answer"],
            tuple(fact["tokens"]),
            value,
            key,
            tuple(fact.get("exceptions", ())),
            tuple(fact.get("disputed_by", ())),
        )
        for fact, value, key in zip(facts, values, tensors.get("keys", [None] * len(facts)), strict=True)
    ]
    return Saved(
        manifest["identity"],
        manifest["model"],
        tensors["weight_sample"],
        manifest["layer"],
        tensors["signs"],
        Matcher(manifest["encoder"], manifest["checker"], manifest["caution"]),
        tensors.get("encoder_sample", torch.zeros(0)),
        Slots(slots, frozenset(manifest["forgotten"])),
    )


def _entry(slot: Slot) -> dict[str, Any]:
    upkeep = {"exceptions": slot.exceptions, "disputed_by": slot.disputed_by}
    entry = {"prompt": slot.prompt, "answer": slot.answer, "tokens": slot.tokens}
    return entry | {name: texts for name, texts in upkeep.items() if texts}


def _write(folder: Path, saved: Saved) -> None:
    slots = saved.slots
    values = torch.cat([saved.signs[:0], *(slot.value for slot in slots.slots)])
    tensors = {"values": values, "signs": saved.signs, "weight_sample": saved.weight_sample}
    if slots.keys is not None:
        tensors |= {"keys": slots.keys, "encoder_sample": saved.encoder_sample}
    content = safetensors.torch.save(tensors)
    manifest: dict[str, Any] = {
        "format": FORMAT,
        "identity": saved.identity,
        "model": saved.model,
        "layer": saved.layer,
        "encoder": saved.matcher.encoder_name,
        "checker": saved.matcher.checker_name,
        "caution": saved.matcher.caution,
        "tensors": _tensor_name(content),
        "facts": list(map(_entry, slots.slots)),
        "forgotten": sorted(slots.forgotten),
    }
    write_atomically(folder / manifest["tensors"], content)
    # Replacing the manifest is the one step that switches from the old memory to the new.
    write_json(folder / "memory.json", {**manifest, "checksum": _checksum(manifest)})
    for pattern in (_TENSORS, f".{_TENSORS}.{_DRAFT}", f".memory.json.{_DRAFT}"):  # drafts outlive a killed save
        for path in set(folder.glob(pattern)) - {folder / manifest["tensors"]}:
            path.unlink()


def _merged(ours: Saved, base: Slots, theirs: Saved) -> Slots:
    """What the folder holds, with our changes since `base`."""
    if not torch.equal(ours.encoder_sample, theirs.encoder_sample):  # `load` encodes what has no key
        theirs = replace(theirs, slots=theirs.slots.without_keys())
    there, before = theirs.slots.by_digest, base.by_digest
    as_they_were, changes = {id(slot.value): slot for slot in base.slots}, []
    for slot in ours.slots.slots:
        old, other = as_they_were.get(id(slot.value)), there.get(slot.digest)
        if old is None:  # we taught it
            changes.append(slot.with_notes_of(other or slot))
        elif other and _entry(old) != _entry(slot):
            changes.append(other.with_notes_of(slot))
    gone = (before.keys() - ours.slots.by_digest.keys()) | (ours.slots.forgotten - base.forgotten)
    return theirs.slots.forgetting(gone).adding(changes)


def save(folder: Path, ours: Saved, base: Slots | None) -> None:
    """`base` is what this copy held when it last read or wrote the folder. Other copies' changes since then stay."""
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".lock"):
        if base is not None:
            try:
                theirs = read(folder)
            except FileNotFoundError, ValueError:  # nothing there can be kept
                theirs = None
            if theirs and theirs.identity == ours.identity and not _same(theirs.slots, base):
                ours = replace(ours, slots=_merged(ours, base, theirs))
        _write(folder, ours)


def _same(one: Slots, other: Slots) -> bool:
    return one.forgotten == other.forgotten and list(map(_entry, one.slots)) == list(map(_entry, other.slots))
