"""A report's figures. Each has the healthy level in view, since a zoomed axis would hide the fault."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from kvmem import plots

MOST_BARS = 256


def _usage(axes: Axes, usage: Any) -> None:
    usage, label = np.asarray(usage), "slot"
    edges = np.arange(len(usage) + 1) - 0.5
    if len(usage) > MOST_BARS:
        ranks = np.unique(np.geomspace(1, len(usage), MOST_BARS).astype(int))
        shown, edges, label = np.sort(usage)[::-1][ranks - 1], np.append(ranks, len(usage) + 1), "slots, busiest first"
        plots.log_scale(axes, "x")
    axes.stairs(usage if label == "slot" else shown, edges, fill=True, linewidth=0.8, edgecolor="C0", alpha=0.6)
    axes.set(xlabel=label, ylabel="share of reads")
    plots.reference(axes, "even", 1 / len(usage))


def _selectivity(axes: Axes, data: tuple[Any, float]) -> None:
    nats, flat = data
    axes.hist(np.asarray(nats, dtype=float), 30, range=(0, max(1.05 * float(nats.max()), 1)))
    axes.set(xlabel="nats below uniform attention", ylabel="reads")
    plots.reference(axes, "flat", flat, upright=True)


def _writes(axes: Axes, slots: Any) -> None:
    axes.plot(slots, ".", markersize=2)
    axes.set(xlabel="write", ylabel="slot written")
    axes.locator_params(integer=True, min_n_ticks=1)


def _vectors(axes: Axes, vectors: Any, label: str) -> None:
    axes.plot(np.asarray(vectors)[:, :64].T, linewidth=0.6)
    axes.axhline(0, color="0.4", linewidth=0.5)
    axes.set(xlabel="component", ylabel=f"{len(vectors)} {label}, a line each")


def _changes(axes: Axes, changes: Mapping[str, tuple[float, float]]) -> None:
    plots.bars(axes, {name: min(change, 10) for name, (change, _) in changes.items()}, "change in output ÷ its spread")
    axes.plot([limit for _, limit in changes.values()], range(len(changes)), "k|", markersize=30, label="limit")
    axes.set_xlim(0, max(0.3, axes.get_xlim()[1]))
    axes.legend()


def _heads(axes: Axes, used: list[int]) -> None:
    axes.bar(range(len(used)), used)
    axes.set(xlabel="head (the other panels show the worst)", ylabel="slots in use")
    axes.locator_params(integer=True)


def _history(axes: Axes, used: Mapping[int, float]) -> None:
    axes.plot(list(used), list(used.values()), ".-")
    axes.set(xlabel="step", ylabel="slots in use", ylim=(0, None))


PANELS: dict[str, Callable[[Axes, Any], None]] = {
    "usage": _usage,
    "selectivity": _selectivity,
    "label_slot": partial(plots.heat_map, rows="label", columns="slot"),
    "writes": _writes,
    "counts": partial(plots.bars, label="calls"),
    **{name: partial(_vectors, label=name) for name in ("queries", "keys", "values")},
    "gradients": partial(plots.bars, label="first nonzero gradient's norm"),
    "changes": _changes,
    "heads": _heads,
    "history": _history,
}


def draw(series: Mapping[str, Any]) -> None:
    """A panel for each thing that a report measured."""
    with plots.figure(len(series), 2 if len(series) == 4 else 3, (3.6, 2.4)) as panels:
        for axes, (name, data) in zip(panels, series.items(), strict=True):
            PANELS[name](axes, data)
