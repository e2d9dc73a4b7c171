"""Check what `diagnose` was given, and bring it to one shape."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from kvmem.memory.addressing import dot_scores

CHUNK = 2**19  # scores held at a time: bounds memory, and fits a processor's cache


def as_tensor(name: str, given: Any, least_axes: int = 0) -> Tensor:
    try:
        if isinstance(given, Tensor):
            tensor = given.detach()
        else:
            array = np.asarray(given)
            array = array.astype(np.float64) if array.dtype == np.longdouble else array
            tensor = torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be a tensor or an array of numbers: {error}") from None
    if not tensor.numel():
        raise ValueError(f"{name} is empty: its shape is {tuple(tensor.shape)}")
    if tensor.ndim < least_axes or tensor.is_complex():
        raise ValueError(f"{name} must be real, with at least {least_axes} axes; its shape is {tuple(tensor.shape)}")
    return tensor


def finite(name: str, tensor: Tensor) -> Tensor:
    """On the CPU, in at least float32."""
    tensor = tensor.cpu().to(torch.float64 if tensor.dtype == torch.float64 else torch.float32)
    if not all(extreme.isfinite() for extreme in tensor.aminmax()):
        raise ValueError(f"{name} holds NaN or infinity")
    return tensor


@dataclass
class Sample:
    """Reads of one memory: `rows` are queries [n, d] if there are `keys` [slots, d], or else scores [n, slots]."""

    rows: Tensor
    keys: Tensor | None = None
    values: Tensor | None = None  # [slots, e]
    labels: Tensor | None = None  # [n], integers from 0

    @property
    def num_slots(self) -> int:
        return self.rows.shape[1] if self.keys is None else len(self.keys)

    def chunks(self) -> Iterator[Tensor]:
        name = "scores" if self.keys is None else "queries"
        rows = max(CHUNK // max(self.num_slots, self.rows.shape[1]), 64)
        return (finite(name, part) for part in self.rows.split(rows))

    def scores(self, chunk: Tensor) -> Tensor:
        # A key component that all slots share cannot change a softmax, but it can drown the rest in rounding.
        return chunk if self.keys is None else dot_scores(chunk, (self.keys - self.keys.mean(0)).to(chunk.dtype))

    def thinned(self, most: int) -> Sample:
        """At most this many reads, drawn from a private random stream."""
        picks = torch.randint(len(self.rows), (most,), generator=torch.Generator().manual_seed(0)).unique()
        kept = slice(None) if len(self.rows) <= most else picks
        labels = None if self.labels is None else self.labels[kept]
        return Sample(finite("queries", self.rows[kept]), self.keys, self.values, labels)


def _bank(name: str, given: Any) -> Tensor:
    bank = finite(name, as_tensor(name, given, 2))
    copies = bank.reshape(-1, *bank.shape[-2:])
    if not (copies == copies[0]).all():
        raise ValueError(
            f"{name} has shape {tuple(bank.shape)} and holds several banks: diagnose one [slots, d] at a time"
        )
    return copies[0].double()


def _per_read(name: str, tensor: Tensor, shape: torch.Size) -> Tensor:
    if tensor.shape != shape and tensor.shape != (shape.numel(),):
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}, but there must be one for each read: {tuple(shape)}")
    return finite(name, tensor.cpu().double()).flatten()


def require_one_form(queries: Any, keys: Any, scores: Any) -> None:
    if (queries is None) != (keys is None) or (queries is None) == (scores is None):
        raise ValueError("give either queries and keys, or scores")


def checked(queries: Any, keys: Any, scores: Any, values: Any, labels: Any, mask: Any) -> Sample:
    require_one_form(queries, keys, scores)
    rows = as_tensor("scores", scores, 1) if queries is None else as_tensor("queries", queries, 1)
    if keys is None and rows.is_floating_point() and rows.amin().isneginf():  # a slot masked out, as by a top-k router
        rows = rows.masked_fill(rows.isneginf(), float(rows.nan_to_num(0, 0, 0).amin()) - 100)
    shape, sample = rows.shape[:-1], Sample(rows.reshape(-1, rows.shape[-1]))
    if keys is not None:
        sample.keys = _bank("keys", keys)
        if sample.keys.shape[1] != rows.shape[-1]:
            raise ValueError(f"queries are {rows.shape[-1]} wide, but keys are {sample.keys.shape[1]} wide")
    if sample.num_slots < 2:
        raise ValueError(f"{'scores' if keys is None else 'keys'} must cover at least 2 slots")
    if values is not None:
        sample.values = _bank("values", values)
        if len(sample.values) != sample.num_slots:
            raise ValueError(f"values has {len(sample.values)} rows, but there are {sample.num_slots} slots")
    if labels is not None:
        if not isinstance(labels, Tensor) and (names := np.asarray(labels)).dtype.kind in "OSU":
            labels = np.unique(names.astype(str), return_inverse=True)[1].reshape(names.shape)
        sample.labels = _per_read("labels", as_tensor("labels", labels), shape)
    if mask is not None:
        real = _per_read("mask", as_tensor("mask", mask), shape)
        if not real.any() or ((real != 0) & (real != 1)).any():
            raise ValueError("mask must be 1 or True for real reads and 0 or False for padding, with some real read")
        sample.rows = sample.rows[real.bool().to(rows.device)]
        sample.labels = None if sample.labels is None else sample.labels[real.bool()]
    if sample.labels is not None:
        sample.labels = sample.labels.unique(return_inverse=True)[1]
    return sample


def read_tensors(path: str | Path) -> dict[str, Any]:
    """The arguments of `diagnose` from a safetensors or npz file. Other entries are left out."""
    path, names = Path(path), ("queries", "keys", "scores", "values", "labels", "mask")
    try:
        found = dict(np.load(path)) if path.suffix.lower() == ".npz" else safetensors.torch.load_file(path)
    except (ValueError, EOFError, BadZipFile, safetensors.SafetensorError) as error:
        advice = "save yours with numpy.savez(path, queries=q, keys=k)"
        raise ValueError(f"{path.name} is not a safetensors or npz file of plain arrays ({error}); {advice}") from None
    tensors = {name.lower(): tensor for name, tensor in found.items() if name.lower() in names}
    if "scores" not in tensors and not {"queries", "keys"} <= tensors.keys():
        raise ValueError(f"{path.name} must hold queries and keys, or scores; it holds {sorted(found)}")
    return tensors
