"""The figures that studies share. Labels are text: nothing in them is read as mathematics."""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.font_manager import get_font_names

OTHER_SCRIPTS = ["Noto Sans CJK SC", "Noto Sans CJK JP", "PingFang SC", "Arial Unicode MS"]
STYLE: dict[Any, Any] = {
    "text.parse_math": False,
    "font.family": ["DejaVu Sans", *(name for name in OTHER_SCRIPTS if name in get_font_names())],
    "font.size": 10,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "legend.fontsize": 9,
}
Reference = tuple[str, float]


def colours(arms: Sequence[str]) -> dict[str, Any]:
    """By position among a study's arms, so that an arm has one colour everywhere."""
    palette = plt.get_cmap("tab20")
    return {arm: palette((2 * index + index // 10) % 20) for index, arm in enumerate(arms)}


@contextmanager
def figure(panels: int = 1, columns: int = 3, size: tuple[float, float] = (3.6, 3.0)) -> Iterator[list[Axes]]:
    """A list of axes, shown when the block ends."""
    columns = min(columns, panels)
    rows = math.ceil(panels / columns)
    with plt.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        whole = plt.figure(figsize=(size[0] * columns, size[1] * rows), layout="constrained", dpi=90)
        yield [whole.add_subplot(rows, columns, index + 1) for index in range(panels)]
        plt.show()
    plt.close(whole)


def reference(axes: Axes, label: str, value: float) -> None:
    axes.axhline(value, color="0.4", linestyle="--", linewidth=1)
    axes.annotate(
        label, (1, value), (0, 2), ("axes fraction", "data"), "offset points", ha="right", color="0.4", size=8
    )


def log_scale(axes: Axes, axis: str = "y") -> None:
    """With plain tick labels, since the usual ones are mathematics."""
    axes.set(**{f"{axis}scale": "log"})
    getattr(axes, f"{axis}axis").set_major_formatter("{x:g}")
    getattr(axes, f"{axis}axis").set_minor_formatter("")


def dots(
    runs: pd.DataFrame, metrics: Sequence[str], palette: Mapping[str, Any], lines: Mapping[str, Reference] | None = None
) -> None:
    """A panel a metric, a dot a seed, and a bar at each arm's mean."""
    columns, width = (2, 5.5) if len(metrics) in (1, 2, 4) else (3, 3.9)
    with figure(len(metrics), columns, (width, 3.3)) as panels:
        for axes, metric in zip(panels, metrics, strict=True):
            for at, (arm, own) in enumerate(runs.groupby("arm", sort=False)[metric]):
                offsets = np.linspace(-0.25, 0.25, len(own) + 2)[1:-1]
                axes.scatter(at + offsets, own, 18, color=palette[str(arm)], zorder=3)
                axes.hlines(own.mean(), at - 0.35, at + 0.35, "0.2", linewidth=1)
            arms = list(runs.arm.unique())
            slant: dict[str, Any] = {"rotation": 40, "ha": "right"} if sum(map(len, arms)) > 24 else {}
            axes.set_xticks(range(len(arms)), arms, **slant)
            axes.set(xlabel="arm", ylabel=metric)
            line = (lines or {}).get(metric)
            if runs[metric].min() > 1e-3 and runs[metric].max() > 100 * max(runs[metric].min(), 0.1):
                log_scale(axes)
            elif runs[metric].max() - runs[metric].min() < 1e-3 * abs(middle := runs[metric].mean()):
                # Zooming in would make rounding look like an effect.
                ends = [0, 1.15 * middle, 1.15 * line[1] if line else 0]
                axes.set_ylim(min(ends), max(ends))
            if line:
                reference(axes, *line)


def curves(
    table: pd.DataFrame,
    x: str,
    metrics: Sequence[str],
    palette: Mapping[str, Any],
    lines: Mapping[str, Reference] | None = None,
    title: str = "",
) -> None:
    """A panel a metric, a line through each arm's means, and a dot a seed."""
    with figure(len(metrics), size=(4.0 if len(metrics) > 1 else 6.0, 3.3)) as panels:
        for axes, metric in zip(panels, metrics, strict=True):
            drawn = {}
            for arm, own in table.groupby("arm", sort=False):
                means = own.groupby(x)[metric].mean()
                (drawn[str(arm)],) = axes.plot(means.index, means, color=palette[str(arm)])
                axes.plot(own[x], own[metric], ".", markersize=4, color=palette[str(arm)], alpha=0.45)
            axes.set(xlabel=x, ylabel=metric, title=title)
            if lines and metric in lines:
                reference(axes, *lines[metric])
        if len(drawn) > 1:
            axes.figure.legend(drawn.values(), drawn, loc="outside upper center", ncols=min(len(drawn), 5))


def heat_map(axes: Axes, counts: Any, rows: str, columns: str, title: str = "") -> None:
    image = axes.imshow(np.asarray(counts), aspect="auto", cmap="Blues", interpolation="nearest", vmin=0)
    axes.set(xlabel=columns, ylabel=rows, title=title)
    axes.locator_params(integer=True)
    axes.figure.colorbar(image, ax=axes, pad=0.02)


def trade_off(curves: pd.DataFrame, others: str) -> None:
    """Rewordings answered against `others` answered: a line a method, with a dot where it runs by default."""
    palette = colours(["written", "trained", "lora", "embedding lookup", "dictionary"])
    with figure(size=(5.5, 3.8)) as (axes,):
        for method, own in curves.groupby("method", sort=False):
            line, default = own.groupby("setting")[["others", "rewordings"]].mean(), own[own.default]
            axes.plot(line.others, line.rewordings, ".-", markersize=3, color=palette[str(method)], label=method)
            axes.scatter(default.others, default.rewordings, 45, color=palette[str(method)], zorder=3)
        axes.axvline(0.05, color="0.4", linestyle="--", linewidth=1, label="5 in 100")
        axes.set(xlabel=f"share of {others} answered", ylabel="share of rewordings answered")
        axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
        axes.legend(loc="lower right")


def _usage(axes: Axes, usage: Any) -> None:
    axes.stairs(usage, np.arange(len(usage) + 1) - 0.5, fill=True, linewidth=0.8, edgecolor="C0", alpha=0.6)
    axes.set(xlabel="slot", ylabel="share of reads won")
    reference(axes, "uniform", 1 / len(usage))


def _margins(axes: Axes, margins: Any) -> None:
    axes.hist(np.asarray(margins, dtype=float), 30, range=(0, 1.05 * float(margins.max()) or 1))
    axes.set(xlabel="top score − second score", ylabel="reads")
    axes.locator_params("x", nbins=4)


def _writes(axes: Axes, slots: Any) -> None:
    axes.plot(slots, ".", markersize=2)
    axes.set(xlabel="write", ylabel="slot written")
    axes.locator_params(integer=True, min_n_ticks=1)


def _payloads(axes: Axes, payloads: Any) -> None:
    axes.plot(payloads.T, linewidth=0.6)
    axes.set(xlabel="component", ylabel="last values stored")


def _bars(axes: Axes, heights: Mapping[str, float], label: str) -> None:
    axes.barh(list(heights), list(heights.values()))
    axes.set(xlabel=label)
    axes.locator_params("x", nbins=3)
    axes.xaxis.set_major_formatter("{x:.2g}")  # a shared exponent would be printed over the label


PANELS: dict[str, Callable[[Axes, Any], None]] = {
    "usage": _usage,
    "margins": _margins,
    "label_slot": partial(heat_map, rows="label", columns="slot"),
    "writes": _writes,
    "payloads": _payloads,
    "gradients": partial(_bars, label="first nonzero gradient's norm"),
    "changes": partial(_bars, label="change in output ÷ its spread"),
}


def diagnosis(series: Mapping[str, Any]) -> None:
    """A panel for each thing that a report measured."""
    with figure(len(series), 2 if len(series) == 4 else 3, (3.6, 2.4)) as panels:
        for axes, (name, data) in zip(panels, series.items(), strict=True):
            PANELS[name](axes, data)
