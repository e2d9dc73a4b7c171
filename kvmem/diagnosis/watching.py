"""Follow a memory through a training loop: its writes, its gradients, and its addressing over time."""

from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from kvmem.diagnosis.inputs import finite, require_one_form
from kvmem.diagnosis.report import Finding, Report
from kvmem.diagnosis.snapshot import diagnose
from kvmem.diagnosis.writes import MIN_WRITES, write_faults
from kvmem.memory.addressing import SlotMemory
from kvmem.memory.learnt import LearntMemory

COLLAPSES = {"single_slot", "identical_keys"}
WINDOW = 128  # reads that a periodic check gathers
KEPT_WRITES, KEPT_PAYLOADS = 4096, 256


class Collapsed(Exception):
    """Ends the `with` block of a watcher that stops on collapse, and goes no further."""


class Watcher:
    """Made by `watch`. It draws no random number and changes no tensor."""

    def __init__(
        self, module: nn.Module, scores: nn.Module | None, writes: bool, every: int, stop: bool, patience: int
    ) -> None:
        self.module, self.scores, self.expects_writes = module, scores, writes
        self.every, self.stop, self.patience = every, stop, patience
        self.history: list[dict[str, Any]] = []  # a row a check
        self.collapsed_at: int | None = None  # the first step of a collapse that has lasted `patience` checks
        self.stopped = False
        self.n_reads = self.n_writes = 0
        self._latest: Report | None = None
        self._window: list[Tensor] = []
        self._gathered = 0  # rows in the window
        self._slots: deque[int] = deque(maxlen=KEPT_WRITES)
        self._payloads: deque[Tensor] = deque(maxlen=KEPT_PAYLOADS)
        self._handles: list[RemovableHandle] = []
        self._waiting: dict[str, RemovableHandle] = {}  # parameters without a nonzero gradient yet
        self._gradient_norms: dict[str, float] = {}
        self._dead_terms: set[str] = set()
        self._trained = False

    def __enter__(self) -> Self:
        if isinstance(self.module, SlotMemory):
            self._handles.append(self.module.on_scores.register_forward_hook(self._attended))
            if isinstance(on_write := getattr(self.module, "on_write", None), nn.Module):
                self._handles.append(on_write.register_forward_hook(self._written))
        if self.scores is not None:
            self._handles.append(self.scores.register_forward_hook(self._scored))
        # Fading acts only in a merge, and short episodes have none.
        may_idle = {part.log_fade for part in self.module.modules() if isinstance(part, LearntMemory)}
        for name, parameter in self.module.named_parameters():
            if parameter.requires_grad and parameter not in may_idle:
                self._waiting[name] = parameter.register_hook(self._first_gradient(name))
        return self

    def __exit__(self, kind: type | None, *_: Any) -> bool:
        for handle in [*self._handles, *self._waiting.values()]:
            handle.remove()
        return kind is Collapsed and self.stopped

    def _first_gradient(self, name: str) -> Callable[[Tensor], None]:
        def hook(gradient: Tensor | None) -> None:
            self._trained = True
            if gradient is not None and name in self._waiting and (gradient.is_sparse or gradient.any()):
                self._gradient_norms[name] = float(gradient.detach().norm())
                self._waiting.pop(name).remove()

        return hook

    def _attended(self, _: nn.Module, seen: tuple[Tensor, ...], __: Any) -> None:
        """Of several episodes, follow the first: at any one step, all may rightly read the same slot."""
        self._read(*(seen[1:] or [seen[0][0]]))

    def _scored(self, _: nn.Module, __: Any, output: Any) -> None:
        self._read(output[0] if isinstance(output, tuple) else output, copy=True)

    def _written(self, _: nn.Module, seen: tuple[Tensor, Tensor], __: Any) -> None:
        """Of several banks, follow the first."""
        self.n_writes += 1
        self._slots.append(seen[0].tolist()[0])
        self._payloads.append(seen[1][0])

    def record(self, queries: Any = None, keys: Any = None, *, scores: Any = None) -> None:
        """Note one read of your own module, as `diagnose` takes it."""
        require_one_form(queries, keys, scores)
        self._read(*map(torch.as_tensor, [scores] if queries is None else [queries, keys]), copy=True)

    def _read(self, rows: Tensor, keys: Tensor | None = None, *, copy: bool = False) -> None:
        """`copy` is for a user's tensors, which may be overwritten before the check."""
        self.n_reads += 1
        if not self.every or not (self._window or (self.n_reads - 1) % self.every == 0):
            return
        if keys is not None and keys.ndim == 3:  # of several banks, follow the first
            rows, keys = rows[0], keys[0]
        rows = rows.detach() if rows.ndim == 2 else rows.detach().reshape(-1, rows.shape[-1])
        if (count := rows.shape[0]) >= 8 * WINDOW:
            rows = rows[:: count // (4 * WINDOW)]
        self._window.append(rows.clone() if copy else rows)
        self._gathered += count
        if self._gathered >= WINDOW:
            gathered, self._window, self._gathered = torch.cat(self._window), [], 0
            reads = {"scores": gathered} if keys is None else {"queries": gathered, "keys": keys}
            try:
                self.check(self.n_reads, **reads)
            except ValueError as error:  # one overflowed step must not end a run that would have gone on unwatched
                self._latest = Report([], {}, [f"addressing at read {self.n_reads}: {error}"])

    def record_write(self, slot: Any, payload: Any = None) -> None:
        """Note a write to a slot, or to several, with what was stored."""
        slots = torch.as_tensor(slot).flatten().tolist()
        self.n_writes += len(slots)
        self._slots.extend(slots)
        if payload is not None and slots:
            self._payloads.append(torch.as_tensor(payload).detach().reshape(len(slots), -1)[-1].clone())

    def record_loss(self, name: str, term: Any) -> None:
        """Note a loss term that should train something."""
        self._trained = True
        if torch.is_grad_enabled() and not getattr(term, "requires_grad", False):
            self._dead_terms.add(name)

    def check(self, step: int, **reads: Any) -> Report:
        """Diagnose these reads now, and add them to the history. This is where a collapsing run is stopped."""
        report = self._latest = diagnose(**reads)
        gradients = [p.grad.norm() for p in self.module.parameters() if p.grad is not None and not p.grad.is_sparse]
        self.history.append(
            {
                "step": step,
                **report.metrics,
                "n_writes": self.n_writes,
                "gradient_norm": float(torch.stack(gradients).norm()) if gradients else None,
                "findings": report.codes,
                "collapsed": bool(COLLAPSES.intersection(report.codes)),
            }
        )
        recent = self.history[-self.patience :]
        if not recent[-1]["collapsed"]:
            self.collapsed_at = None
        elif self.collapsed_at is None and sum(row["collapsed"] for row in recent) == self.patience:
            self.collapsed_at, self.stopped = recent[0]["step"], self.stop
            if self.stop:
                raise Collapsed(f"addressing collapsed at step {self.collapsed_at}")
        return report

    def report(self) -> Report:
        """The faults of writes and gradients over the whole run, and of addressing at the last check."""
        only_written = self.n_writes and not self.n_reads
        latest = self._latest or Report([], {}, [] if only_written else ["addressing: too few reads were seen"])
        findings, doubts, series = list(latest.findings), list(latest.doubts), dict(latest.series)
        if self.expects_writes and not self.n_writes:
            findings.append(Finding("no_writes", "writes", 0, "over 0"))
        elif self.n_writes >= MIN_WRITES:
            payloads = finite("payload", torch.stack(list(self._payloads))) if len(self._payloads) > 1 else None
            # Where each write brings its own key, a slot's number means nothing, and taking turns is no fault.
            harmless = ["round_robin"] if isinstance(self.module, LearntMemory) else []
            findings += [f for f in write_faults(torch.tensor(self._slots), payloads) if f.code not in harmless]
            series |= {"writes": list(self._slots)} | ({} if payloads is None else {"payloads": payloads[-12:]})
        elif self.n_writes:
            doubts.append(f"writes: {self.n_writes} are too few; at least {MIN_WRITES} are needed")
        if dead := [*sorted(self._dead_terms), *(self._waiting if self._trained else [])]:
            findings.append(Finding("dead_gradient", f"largest gradient of {', '.join(dead)}", 0, "over 0"))
            series["gradients"] = dict(list((dict.fromkeys(dead, 0.0) | self._gradient_norms).items())[:10])
        elif self._waiting:
            doubts.append("gradients: no backward pass reached this module")
        counts = {"n_reads": self.n_reads, "n_writes": self.n_writes}
        return replace(latest, findings=findings, doubts=doubts, series=series, metrics={**latest.metrics, **counts})


def watch(
    memory: nn.Module,
    *,
    scores: nn.Module | None = None,
    writes: bool | None = None,
    every: int = 500,
    stop_on_collapse: bool = False,
    patience: int = 2,
) -> Watcher:
    """A context that follows `memory`; afterwards, see its `report()`, `history` and `collapsed_at`.

    kvmem's memories need nothing more. For your own module, give the submodule whose output is the `scores`, or call
    `record` in the loop; call `record_write` at each write, and say `writes=True` if there should be some. Addressing
    is checked once in `every` reads (0: only by `check`). A collapse counts once it has lasted `patience` checks.
    """
    if not isinstance(memory, nn.Module) or not isinstance(scores, nn.Module | None):
        raise TypeError("memory and scores must be torch modules")
    if every < 0 or patience < 1:
        raise ValueError(f"need every ≥ 0 and patience ≥ 1, not {every} and {patience}")
    expects_writes = hasattr(memory, "on_write") if writes is None else writes
    return Watcher(memory, scores, expects_writes, every, stop_on_collapse, patience)
