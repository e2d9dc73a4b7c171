"""Follow a memory through a training loop: its writes, its gradients, and its addressing over time."""

import logging
import math
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle, unserializable_hook

from kvmem.diagnosis import taps
from kvmem.diagnosis.history import COLLAPSES, collapse_began, remember
from kvmem.diagnosis.inputs import Given
from kvmem.diagnosis.reads import NotFinite, Sample
from kvmem.diagnosis.report import Finding, Report
from kvmem.diagnosis.snapshot import judge
from kvmem.diagnosis.writes import MIN_WRITES, write_faults
from kvmem.memory.addressing import SlotMemory
from kvmem.memory.learnt import LearntMemory

SHORTEST_GAP, LONGEST_GAP = 10, 500  # steps between checks, which otherwise come after each further tenth of the run
LASTING = 100  # steps that a collapse must last between such checks, since many runs begin with one and recover
SUDDEN = 0.25  # a live share that is too low to be the noise of a few reads
KEPT_WRITES, KEPT_PAYLOADS = 4096, 256


class Collapsed(Exception):
    """Ends the `with` block of a watcher that stops on collapse, and goes no further."""


class Watcher:
    """Made by `watch`. It draws no random number and changes no tensor."""

    def __init__(
        self,
        module: nn.Module,
        scores: nn.Module | None,
        writes: bool,
        every: int | None,
        stop: bool,
        patience: int,
        options: dict[str, Any],
    ) -> None:
        self.module, self.scores, self.expects_writes, self.options = module, scores, writes, options
        self.every, self.stop, self.patience = every, stop, patience
        self.history: list[dict[str, Any]] = []  # a row a check
        self.collapsed_at: int | None = None  # the first step of a collapse that has lasted `patience` checks
        self.first_stop: int | None = None  # the step at which `stop_on_collapse` ends the run, or would have
        self.stopped = False
        self.n_reads = self.n_writes = 0
        self._latest: Report | None = None
        self._earlier: dict[str, Finding] = {}  # the last of each code
        self._window = taps.Window()
        self._due, self._unchecked = 1, 0  # the step of the next check, and the reads since the last
        self._problems: dict[str, None] = {}
        self._slots: deque[int] = deque(maxlen=KEPT_WRITES)
        self._payloads: deque[Tensor] = deque(maxlen=KEPT_PAYLOADS)
        self._written: set[int] = set()
        self._bad_payloads = 0
        self._nan_steps: Tensor | int = 0
        self._handles: list[RemovableHandle] = []
        self._waiting: dict[str, RemovableHandle] = {}  # parameters without a nonzero gradient yet
        self._gradient_norms: dict[str, float] = {}
        self._dead_terms: set[str] = set()
        self._trained = False

    def __enter__(self) -> Self:
        if isinstance(self.module, SlotMemory):
            self._handles.append(
                self.module.on_scores.register_forward_hook(taps.Hook(self._attended), with_kwargs=True)
            )
            if isinstance(on_write := getattr(self.module, "on_write", None), nn.Module):
                self._handles.append(on_write.register_forward_hook(taps.Hook(self._wrote)))
        if self.scores is not None:
            self._handles.append(self.scores.register_forward_hook(taps.Hook(self._scored), with_kwargs=True))
        # Fading acts only in a merge, and short episodes have none.
        may_idle = {part.log_fade for part in self.module.modules() if isinstance(part, LearntMemory)}
        for name, parameter in self.module.named_parameters():
            if parameter.requires_grad and parameter not in may_idle:
                self._waiting[name] = parameter.register_hook(self._first_gradient(name))
        return self

    def __exit__(self, kind: type | None, *_: Any) -> bool:
        for handle in [*self._handles, *self._waiting.values()]:
            handle.remove()
        self._catch_up()
        return kind is Collapsed and self.stopped

    @contextmanager
    def _guarded(self, what: str) -> Iterator[None]:
        """Nothing here may end a run that would have gone on unwatched. A problem is logged once, and reported."""
        try:
            yield
        except Collapsed:
            raise
        except Exception as error:
            if (problem := f"{what}: {error}") not in self._problems and len(self._problems) < 5:
                logging.getLogger("kvmem").warning("kvmem.watch cannot judge %s", problem)
                self._problems[problem] = None

    def _first_gradient(self, name: str) -> Callable[[Tensor], None]:
        @unserializable_hook
        def hook(gradient: Tensor | None) -> None:
            self._trained = True
            if gradient is not None and name in self._waiting and (gradient.is_sparse or gradient.any()):
                self._gradient_norms[name] = float(gradient.detach().norm())
                self._waiting.pop(name).remove()

        return hook

    def _attended(self, _: nn.Module, seen: tuple[Tensor, ...], settings: dict[str, Any], __: Any) -> None:
        """Of several episodes or banks, follow the first: at any one step, all may rightly read the same slot."""
        if len(seen) == 1:
            read: dict[str, Any] = {"scores": seen[0][0].detach().flatten(0, -2)}
        else:
            read = {"queries": seen[1].detach(), "keys": seen[2].detach(), "slot_mask": settings["mask"]}
            if seen[2].ndim == 3:
                read = {name: part if part is None else part[0] for name, part in read.items()}
            read["temperature"] = settings["temperature"]
        self._read(lambda: taps.recorded(read, copy=False))

    def _scored(self, module: nn.Module, args: tuple, kwargs: dict[str, Any], output: Any) -> None:
        self._read(lambda: taps.tapped(module, args, kwargs, output, self.options))

    def _wrote(self, _: nn.Module, seen: tuple[Tensor, Tensor], __: Any) -> None:
        """Of several banks, follow the first."""
        self.n_writes += 1
        self._slots.append(seen[0].tolist()[0])
        self._payloads.append(seen[1][0])

    def record(
        self, queries: Any = None, keys: Any = None, values: Any = None, labels: Any = None, **rest: Any
    ) -> None:
        """Note one step's reads of your own module, as `diagnose` takes them."""
        first = {"queries": queries, "keys": keys, "values": values, "labels": labels}
        self._read(lambda: taps.recorded(self.options | first | rest))

    def _read(self, tap: Callable[[], taps.Step]) -> None:
        self.n_reads += 1
        if self.every == 0:
            return
        with self._guarded("addressing"):
            self._window.add(step := tap(), self.n_reads)
            self._unchecked += step.reads
            if step.total is not None:
                self._nan_steps = self._nan_steps + step.total.isnan()  # left on its device, so no step waits for it
            if self.n_reads >= self._due and self._unchecked >= taps.FEWEST:
                self._due = self.n_reads + (self.every or min(max(self.n_reads // 10, SHORTEST_GAP), LONGEST_GAP))
                self._check(self.n_reads, self._window.samples, self._needed(), self.stop)

    def _needed(self) -> float:
        """Slots that were never written are spare. In an agent's memory, so are those that it needs only later."""
        return 0 if hasattr(self.module, "on_write") else len(self._written) or math.inf

    def _catch_up(self) -> None:
        if self._unchecked:
            with self._guarded("addressing"):
                self._check(self.n_reads, self._ending, self._needed(), stop=False)

    def _ending(self) -> list[Sample]:
        """The window; or only its last reads, if they show a collapse that the earlier ones would hide."""
        if self._window.reads >= 2 * taps.FEWEST:
            findings = judge(last := self._window.samples(taps.FEWEST), self._needed()).findings
            if any(finding.code != "dead_slots" or finding.measured < SUDDEN for finding in findings):
                return last
        return self._window.samples()

    def record_write(self, slot: Any, payload: Any = None) -> None:
        """Note a write to a slot, or to several, with what was stored."""
        with self._guarded("writes"):
            slots = torch.as_tensor(slot).flatten().tolist()
            self.n_writes += len(slots)
            self._slots.extend(slots)
            self._written.update(slots)
            if payload is not None and slots:
                payloads = torch.as_tensor(payload).detach().reshape(len(slots), -1)
                self._bad_payloads += int((~payloads.isfinite()).any(-1).sum())
                self._payloads.append(payloads[-1].clone())

    def record_loss(self, name: str, term: Any) -> None:
        """Note a loss term that should train something."""
        self._trained = True
        if torch.is_grad_enabled() and not getattr(term, "requires_grad", False):
            self._dead_terms.add(name)

    def check(self, step: int, **reads: Any) -> Report:
        """Diagnose these reads now, and add them to the history. A collapsing run is stopped here too."""
        with self._guarded("addressing"):
            return self._check(step, lambda: Given(**self.options | reads).samples(), math.inf, self.stop)
        return Report([], {}, list(self._problems))

    def _not_finite(self) -> list[Finding]:
        names = [name for name, part in self.module.named_parameters() if not part.detach().sum().isfinite()]
        names = [name for name in names if not self.module.get_parameter(name).isfinite().all()]  # a sum can overflow
        return [Finding("not_finite", f"{names[0]} and its like; such parameters", len(names), "0")] if names else []

    def _check(self, step: int, samples: Callable[[], list[Sample]], needed: float, stop: bool) -> Report:
        self._unchecked = 0
        try:
            report = Report(broken, {}) if (broken := self._not_finite()) else judge(samples(), needed)
        except NotFinite as error:
            report = Report([Finding("not_finite", f"{error}, at step", step, "never")], {})
        self._latest = report
        self._earlier |= {finding.code: finding for finding in report.findings}
        gradients = [p.grad.norm() for p in self.module.parameters() if p.grad is not None and not p.grad.is_sparse]
        row = {"step": step, **report.metrics, "n_writes": self.n_writes, "findings": report.codes}
        row["gradient_norm"] = float(torch.stack([norm.cpu() for norm in gradients]).norm()) if gradients else None
        self.history.append(row | {"collapsed": bool(COLLAPSES.intersection(report.codes))})
        if not self.history[-1]["collapsed"]:
            self.collapsed_at = None
        elif self.collapsed_at is None:
            self.collapsed_at = collapse_began(self.history, self.patience, LASTING if self.every is None else 0)
            if self.collapsed_at is not None:
                self.first_stop, self.stopped = self.first_stop or step, stop
                if stop:
                    raise Collapsed(f"addressing collapsed at step {self.collapsed_at}")
        return report

    def _judge_writes(self, report: Report) -> None:
        if self._bad_payloads and "not_finite" not in report.codes:
            report.findings.append(Finding("not_finite", "writes that stored it", self._bad_payloads, "0"))
        if self.expects_writes and not self.n_writes:
            report.findings.append(Finding("no_writes", "writes", 0, "over 0"))
            report.series["counts"] = {"reads": self.n_reads, "writes": 0}
        elif self.n_writes >= MIN_WRITES:
            alike = [each.cpu().float() for each in self._payloads if each.shape == self._payloads[-1].shape]
            sound = [each for each in alike if each.isfinite().all()]
            payloads = torch.stack(sound) if len(sound) > 1 else None
            # Where each write brings its own key, a slot's number means nothing, and taking turns is no fault.
            harmless = ["round_robin"] if isinstance(self.module, LearntMemory) else []
            report.findings += [f for f in write_faults(torch.tensor(self._slots), payloads) if f.code not in harmless]
            report.series |= {"writes": list(self._slots)} | ({"values": torch.stack(alike[-12:])} if alike else {})
        elif self.n_writes:
            report.doubts.append(f"writes: {self.n_writes} are too few; at least {MIN_WRITES} are needed")

    def report(self) -> Report:
        """The faults of writes and gradients over the whole run, and of addressing at its end and on the way there."""
        self._catch_up()
        only_written = self.n_writes and not self.n_reads
        advice = "addressing: no reads were judged; give the attention or router submodule as scores, or call record"
        latest = self._latest or Report([], {}, [] if only_written else [advice])
        report = replace(
            latest,
            findings=list(latest.findings) if "not_finite" in latest.codes else self._not_finite() + latest.findings,
            doubts=[*latest.doubts, *self._problems],
            notes=list(latest.notes),
            series=dict(latest.series),
            metrics={**latest.metrics, "n_reads": self.n_reads, "n_writes": self.n_writes},
        )
        remember(report, self.history, self._earlier, self.patience)
        if self._nan_steps and "not_finite" not in report.codes:
            report.doubts.append(f"not_finite: the reads of {int(self._nan_steps)} earlier steps held NaN")
        self._judge_writes(report)
        if dead := [*sorted(self._dead_terms), *(self._waiting if self._trained else [])]:
            report.findings.append(Finding("dead_gradient", f"largest gradient of {', '.join(dead)}", 0, "over 0"))
            report.series["gradients"] = dict(list((dict.fromkeys(dead, 0.0) | self._gradient_norms).items())[:10])
        elif self._waiting:
            report.doubts.append("gradients: no backward pass reached this module")
        if len(self.history) > 2:
            report.series["history"] = {row["step"]: row.get("slots_used", 0) for row in self.history}
        return replace(report)  # sorts the findings


def watch(
    memory: nn.Module,
    *,
    scores: nn.Module | None = None,
    writes: bool | None = None,
    every: int | None = None,
    stop_on_collapse: bool = False,
    patience: int = 2,
    **options: Any,
) -> Watcher:
    """A context that follows `memory`; afterwards, see its `report()`, `history` and `collapsed_at`.

    kvmem's memories, `nn.MultiheadAttention` and quantisers with a `codebook_size` need nothing more. For your own
    module, give the submodule whose output is the `scores`, or call `record` in the loop. `options`, such as `top_k`
    and `heads`, go to `diagnose`. Call `record_write` at each write, and say `writes=True` if there should be some.
    Addressing is checked at the end, and on the way at growing intervals, or once in `every` steps (0: only by
    `check`). A collapse counts once it has lasted `patience` checks.
    """
    if not isinstance(memory, nn.Module) or not isinstance(scores, nn.Module | None):
        raise TypeError("memory and scores must be torch modules")
    if (every or 0) < 0 or patience < 1:
        raise ValueError(f"need every ≥ 0 and patience ≥ 1, not {every} and {patience}")
    if unknown := options.keys() - Given.__annotations__.keys():
        raise TypeError(f"watch and diagnose have no argument {min(unknown)!r}")
    if scores is None and (isinstance(memory, nn.MultiheadAttention) or hasattr(memory, "codebook_size")):
        scores = memory
    if scores is not None and isinstance(top_k := getattr(scores, "top_k", getattr(memory, "top_k", None)), int):
        options = {"top_k": top_k} | options
    expects_writes = hasattr(memory, "on_write") if writes is None else writes
    return Watcher(memory, scores, expects_writes, every, stop_on_collapse, patience, options)
