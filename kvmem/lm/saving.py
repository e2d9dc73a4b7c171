"""Save a spliced `ExplicitKVMemory` as one safetensors file, and splice it back."""

from os import PathLike
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from kvmem.files import write_atomically
from kvmem.lm.models import same_weights, unwrapped, weight_sample
from kvmem.lm.splicing import splice
from kvmem.memory.explicit import ExplicitKVMemory
from kvmem.memory.lines import LineSummary

KIND, FORMAT = "kvmem.ExplicitKVMemory", 1


def save_spliced(path: str | PathLike, model: Any) -> None:
    """Save the memory that is spliced into `model`, with its layer and what identifies the model."""
    record = getattr(unwrapped(model), "kvmem_splice", None)
    if record is None or not isinstance(record.memory, ExplicitKVMemory):
        raise ValueError("this model has no ExplicitKVMemory spliced in; a FactMemory has its own save()")
    tensors = {name: tensor.cpu().contiguous() for name, tensor in record.memory.state_dict().items()}
    about = {"kind": KIND, "format": FORMAT, "layer": record.layer, "temperature": record.memory.temperature}
    about["model"] = model.name_or_path or type(model).__name__
    metadata = {name: str(value) for name, value in about.items()}
    write_atomically(Path(path).expanduser(), save(tensors | {"weight_sample": weight_sample(model)}, metadata))


def load_spliced(path: str | PathLike, model: Any) -> ExplicitKVMemory:
    """Splice a saved memory into the model that it was trained in. `remove_memory` takes it out again."""
    weights, path = weight_sample(unwrapped(model)), Path(path).expanduser()
    path = path / "memory.safetensors" if path.is_dir() else path  # a run's folder
    if not path.is_file():
        raise FileNotFoundError(f"there is no file {path}; a finished run of anti-collapse saves one")
    try:
        with safe_open(path, "pt") as file:
            about, tensors = file.metadata() or {}, {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged, or is no safetensors file: {error}") from None
    if about.get("kind") != KIND:
        raise ValueError(f"{path} holds no spliced memory; kvmem.load opens the folder of a FactMemory")
    if about["format"] != str(FORMAT):
        raise ValueError(f"{path} has format {about['format']}, but this kvmem reads format {FORMAT}")
    if not same_weights(weights, tensors.pop("weight_sample")):
        raise ValueError(f"{path} was trained in {about['model']}, and this model's weights are not those")
    line = None
    if "line.mean" in tensors:
        line = LineSummary(tensors["line.mean"], tensors["line.whitening"], tensors["line.ends"])
    width, (slots, key_dim), value_dim = len(tensors["gate"]), tensors["keys"].shape, tensors["values"].shape[1]
    memory = ExplicitKVMemory(width, slots, key_dim, value_dim, float(about["temperature"]), line=line)
    memory.load_state_dict(tensors)
    splice(model, memory, int(about["layer"]))
    return memory.requires_grad_(False)
