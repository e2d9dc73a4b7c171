"""Check what `diagnose` was given, and bring it to one shape: a sample for each head."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from kvmem.diagnosis.metrics import directions
from kvmem.diagnosis.reads import Form, Sample, finite, product_choices
from kvmem.memory.addressing import dot_scores

FORMS: tuple[Form, ...] = ("queries", "scores", "weights", "choices")
LEAST_MASK = -9000  # masks in use run from −10,000 down to −∞


def as_tensor(name: str, given: Any, least_axes: int = 0) -> Tensor:
    try:
        if isinstance(given, Tensor):
            tensor = given.detach().to_dense()
            tensor = tensor.float() if tensor.is_floating_point() and tensor.itemsize == 1 else tensor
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


def _has_unit_sums(tensor: Tensor, axis: int) -> bool:
    """Rows of zeros, which are padding, may be among them."""
    sums = tensor.sum(axis, dtype=torch.float32)
    return tensor.shape[axis] > 1 and bool(((sums - 1).abs() < 0.02).logical_or(sums == 0).all() and sums.any())


def _mean_sum(weights: Tensor) -> float:
    return float(weights.sum(-1, dtype=torch.float32).nanmean())


def _check_weights(weights: Tensor) -> None:
    if weights.nan_to_num(0).amin() < 0:
        raise ValueError("weights holds negative numbers, so it is no softmax; give logits as scores=")
    if _has_unit_sums(weights, -1):
        return
    if axes := [axis for axis in range(weights.ndim - 1) if _has_unit_sums(weights, axis)]:
        raise ValueError(f"weights sums to 1 along axis {axes[-1]}; move the slots to the last axis")
    # Less than 1 is a top-k gate, and dropout keeps the mean at 1.
    if (total := _mean_sum(weights)) > 1.25:
        raise ValueError(f"weights sums to {total:.3g} over the slots; give logits as scores=, or normalise it")


def _with_true_masks(scores: Tensor) -> Tensor:
    """With −∞ for the large constants that stand for it. Distances can be as large, but are not constant."""
    if not scores.is_floating_point() or not (is_low := scores < LEAST_MASK).any():
        return scores
    low = scores[is_low & (scores > -1e8)].float()
    multiples = low / low.max() if len(low) else low  # two masks may have been added
    is_constant = ((multiples - multiples.round()).abs() < 0.02).all()
    return scores.masked_fill(is_low, -torch.inf) if is_constant and (~is_low).any() else scores


def _per_read(name: str, tensor: Tensor, shape: torch.Size, heads: int | None) -> Tensor:
    """In the reads' shape. With heads, they may all share one."""
    if heads is not None and tensor.shape == shape[:heads] + shape[heads + 1 :]:
        tensor = tensor.unsqueeze(heads).expand(shape)
    if tensor.shape != shape and tensor.shape != (shape.numel(),):
        hint = "; a mask of slots is slot_mask" if name == "mask" else ""
        raise ValueError(
            f"{name} has shape {tuple(tensor.shape)}, but there must be one for each read: {tuple(shape)}{hint}"
        )
    return finite(name, tensor.cpu().double()).reshape(shape)


def _flags(name: str, tensor: Tensor) -> Tensor:
    if not tensor.any() or ((tensor != 0) & (tensor != 1)).any():
        raise ValueError(f"{name} must be 1 or True for what is real and 0 or False for the rest, with something real")
    return tensor.bool()


def _aligned(name: str, tensor: Tensor, leading: torch.Size) -> Tensor:
    """[..., x, y] with an axis for each of `leading`, which it must broadcast to."""
    extra = tensor.shape[:-2]
    if len(extra) > len(leading) or any(a not in (1, b) for a, b in zip(extra[::-1], leading[::-1], strict=False)):
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}, whose leading axes do not fit the reads' {leading}")
    return tensor[(None,) * (len(leading) - len(extra))]


def _one_if_copies(tensor: Tensor, axes: int) -> Tensor:
    """Without its leading axes, if it is the same all along them."""
    first = tensor[(0,) * (tensor.ndim - axes)]
    return first if first.numel() == tensor.numel() or (tensor == first).all() else tensor


@dataclass
class Given:
    """The arguments of `diagnose`."""

    queries: Any = None
    keys: Any = None
    values: Any = None
    labels: Any = None
    scores: Any = None
    weights: Any = None
    choices: Any = None
    mask: Any = None
    slot_mask: Any = None
    slots: int | None = None
    top_k: int | None = None
    heads: int | None = None
    temperature: float = 1.0
    distance: bool = False
    product: bool = False
    per_example: bool = False

    @property
    def form(self) -> Form:
        forms = [form for form in FORMS if getattr(self, form) is not None]
        if len(forms) != 1 or (self.queries is None) != (self.keys is None):
            raise ValueError("give one of: queries and keys, scores, weights, or choices with slots")
        return forms[0]

    def _choices(self, picks: Tensor) -> Tensor:
        if picks.is_floating_point() or picks.dtype == torch.bool:
            raise ValueError(f"choices must be slot numbers, not {picks.dtype}; give a one-hot array as weights=")
        if self.slots is None or picks.long().max() >= self.slots:
            raise ValueError(f"choices go up to {int(picks.long().max())}, so slots must be more, not {self.slots}")
        if picks.shape[-1:] == (self.slots,) and picks.max() == 1 and (picks.sum(-1) == 1).all() and self.slots > 2:
            raise ValueError("choices must be slot numbers; give a one-hot array as weights=, with top_k=1")
        if (self.top_k or 1) > 1 and picks.shape[-1] != self.top_k:
            raise ValueError(f"choices has shape {tuple(picks.shape)}, but its last axis must be top_k long")
        return picks.long() if picks.ndim > 1 and picks.shape[-1] == self.top_k else picks.long()[..., None]

    def _rows(self) -> tuple[Form, Tensor, int, str]:
        """The form, the reads [..., width], the number of slots, and a note if the form is not the one named."""
        form, rows = self.form, as_tensor(self.form, getattr(self, self.form), 1)
        if self.product and form != "choices":
            if form != "scores" or rows.shape[-2:-1] != (2,) or not 0 < (self.top_k or 0) <= rows.shape[-1] ** 2:
                raise ValueError("product keys need scores [..., 2, sub-keys], and top_k")
            return "choices", product_choices(rows, self.top_k or 1), rows.shape[-1] ** 2, ""
        if form == "choices":
            return form, self._choices(rows), self.slots or 0, ""
        if form == "queries":
            return form, rows, as_tensor("keys", self.keys, 2).shape[-2], ""
        if form == "weights":
            _check_weights(rows)
        elif rows.nan_to_num(0).amin() >= 0 and (_has_unit_sums(rows, -1) or abs(_mean_sum(rows) - 1) < 0.05):
            return "weights", rows, rows.shape[-1], "These scores sum to 1, so they were judged as weights=."
        return form, _with_true_masks(rows) if form == "scores" else rows, rows.shape[-1], ""

    def _check_numbers(self, slots: int, shape: torch.Size) -> None:
        if slots < 2:
            raise ValueError(f"{'keys' if self.keys is not None else self.form} must cover at least 2 slots")
        if self.top_k is not None and not (isinstance(self.top_k, int | np.integer) and 1 <= self.top_k <= slots):
            raise ValueError(f"top_k must be a whole number from 1 to the {slots} slots, not {self.top_k!r}")
        if not 0 < self.temperature < math.inf:
            raise ValueError(f"temperature must be over 0, not {self.temperature}")
        if self.distance and self.keys is None:
            raise ValueError("distance needs queries and keys; give ready distances as scores=-distances, top_k=1")
        if self.heads is not None and (isinstance(self.heads, bool) or not 0 <= self._head_axis() < len(shape)):
            raise ValueError(f"heads is the axis that holds heads: 0 to {len(shape) - 1} here, not {self.heads}")

    def _head_axis(self) -> int:
        heads = self.heads or 0
        return heads if heads >= 0 else heads + as_tensor(self.form, getattr(self, self.form)).ndim

    def samples(self) -> list[Sample]:
        form, rows, slots, note = self._rows()
        shape, heads = rows.shape[:-1], None if self.heads is None else self._head_axis()
        self._check_numbers(slots, shape)
        banks = {n: as_tensor(n, bank, 2) for n in ("keys", "values") if (bank := getattr(self, n)) is not None}
        if "keys" in banks and banks["keys"].shape[-1] != rows.shape[-1]:
            raise ValueError(f"queries are {rows.shape[-1]} wide, but keys are {banks['keys'].shape[-1]} wide")
        if "values" in banks and banks["values"].shape[-2] != slots:
            raise ValueError(f"values has {banks['values'].shape[-2]} rows, but there are {slots} slots")
        notes = {}
        if (labels := self.labels) is not None:
            if not isinstance(labels, Tensor) and (names := np.asarray(labels)).dtype.kind in "OSU":
                labels = np.unique(names.astype(str), return_inverse=True)[1].reshape(names.shape)
            notes["labels"] = _per_read("labels", as_tensor("labels", labels), shape, heads)
        if self.mask is not None:
            notes["mask"] = _flags("mask", _per_read("mask", as_tensor("mask", self.mask), shape, heads))
        parts = {"rows": rows, **notes}
        if self.slot_mask is not None:
            slot_mask = _flags("slot_mask", as_tensor("slot_mask", self.slot_mask, 1))
            try:
                parts["slot_mask"] = slot_mask.expand(*shape, slots)
            except RuntimeError:
                raise ValueError(f"slot_mask {tuple(slot_mask.shape)} does not fit {(*shape, slots)}") from None
        top_k = self.top_k or (1 if form == "choices" or self.distance else None)
        whole = Sample(
            form, rows, slots, (), rows, top_k=top_k, distance=self.distance, product=self.product, note=note
        )
        whole.temperature, whole.per_example = float(self.temperature), self.per_example
        if heads is None:
            return [_one_head(whole, **parts, **banks)]
        whole.is_head, samples = True, []
        for head in range(shape[heads]):
            own = {name: part.select(heads, head) for name, part in parts.items()}
            own |= {name: _bank_of(name, bank, shape, heads, head) for name, bank in banks.items()}
            samples.append(_one_head(whole, **own))
        return samples


def _bank_of(name: str, bank: Tensor, shape: torch.Size, heads: int, head: int) -> Tensor:
    if bank.ndim == 2 or bank.shape[:-2] == (shape[heads],):
        return bank if bank.ndim == 2 else bank[head]
    if heads == len(shape) - 1 and bank.ndim == len(shape) + 1:
        raise ValueError(f"{name} has a bank an example, so the reads must be [..., heads, reads, width]")
    bank = _aligned(name, bank, shape if bank.ndim == len(shape) + 2 else shape[:-1])
    return bank.select(heads, min(head, bank.shape[heads] - 1))


def _one_head(
    whole: Sample,
    rows: Tensor,
    keys: Tensor | None = None,
    values: Tensor | None = None,
    labels: Tensor | None = None,
    mask: Tensor | None = None,
    slot_mask: Tensor | None = None,
) -> Sample:
    sample = replace(whole, values=None if values is None else values.reshape(-1, *values.shape[-2:]))
    keys = None if keys is None else _one_if_copies(keys, 2)
    if slot_mask is not None and (slot_mask := _one_if_copies(slot_mask, 1)).ndim == 1:
        sample.usable, slot_mask = slot_mask.cpu(), None
    if keys is not None and (keys.ndim > 2 or slot_mask is not None):  # no one bank can stand for these
        if keys.shape[:-2] == rows.shape[:-1]:  # a read a bank
            rows, slot_mask = rows[..., None, :], None if slot_mask is None else slot_mask[..., None, :]
        sample.per_example |= keys.ndim > 2
        if sample.per_example and not sample.distance and rows.shape[-1] > 1:
            real = rows.flatten(0, -2) if mask is None else rows.flatten(0, -2)[mask.flatten().to(rows.device)]
            sample.directions = directions(real[:: 1 + len(real) // 2048].cpu().float())
        rows, keys = rows.cpu().float(), _aligned("keys", keys, rows.shape[:-2]).cpu().float()
        rows = -torch.cdist(rows, keys).square() if sample.distance else dot_scores(rows, keys)
        sample.form, keys = "scores", None
    if slot_mask is not None:
        if sample.form == "choices":
            raise ValueError("with choices, slot_mask must be [slots]")
        rows = rows.float().masked_fill(~slot_mask.to(rows.device), 0 if sample.form == "weights" else -torch.inf)
    sample.shape = (1,) * (1 + sample.per_example - (rows.ndim - 1)) + tuple(rows.shape[:-1])
    sample.rows, sample.keys = rows.reshape(-1, rows.shape[-1]), keys
    sample.index, sample.labels = torch.arange(len(sample.rows)), None if labels is None else labels.flatten()
    return _without_padding(sample, None if mask is None else mask.flatten())


def _without_padding(sample: Sample, real: Tensor | None) -> Sample:
    if sample.form != "queries":  # a read with nothing to read, or a choice of −1, is padding too
        best = (sample.rows[:, 0] if sample.form == "choices" else sample.rows.amax(-1)).cpu()
        is_empty = {"choices": best < 0, "weights": best == 0, "scores": best.isneginf()}[sample.form]
        real = ~is_empty if real is None else real & ~is_empty
    if real is not None and not real.any():
        raise ValueError(f"every read in {sample.form} is masked")
    return sample if real is None or real.all() else sample.taking(real)


def read_tensors(path: str | Path) -> dict[str, Any]:
    """The arguments of `diagnose` from a safetensors or npz file. Other entries are left out."""
    path = Path(path).expanduser()
    try:
        found = dict(np.load(path)) if path.suffix.lower() == ".npz" else safetensors.torch.load_file(path)
    except (ValueError, EOFError, BadZipFile, safetensors.SafetensorError) as error:
        advice = "save yours with numpy.savez(path, queries=q, keys=k)"
        raise ValueError(f"{path.name} is not a safetensors or npz file of plain arrays ({error}); {advice}") from None
    tensors = {name.lower(): part for name, part in found.items() if name.lower() in Given.__annotations__}
    if not tensors.keys() & set(FORMS):
        raise ValueError(f"{path.name} must hold queries and keys, scores, weights or choices, not {sorted(found)}")
    return {name: part.item() if math.prod(part.shape) == 1 else part for name, part in tensors.items()}
