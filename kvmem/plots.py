"""The figures that studies share. Labels are text: nothing in them is read as mathematics."""

import io
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, cast

import numpy as np
import pandas as pd
from IPython.display import display
from matplotlib import colormaps, rc_context
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.font_manager import get_font_names
from PIL import Image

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
Metrics = Sequence[str] | Mapping[str, str]  # names, or names with their labels


def colours(arms: Sequence[str]) -> dict[str, Any]:
    """By position among a study's arms, so that an arm has one colour everywhere."""
    palette = colormaps["tab20"]
    return {arm: palette((2 * index + index // 10) % 20) for index, arm in enumerate(arms)}


def _described(axes: Axes) -> str:
    """Alt text from what a panel says of itself."""
    labels = " against ".join(label for label in (axes.get_ylabel(), axes.get_xlabel()) if label)
    names = axes.get_legend_handles_labels()[1]
    parts = [axes.get_title(), f"Chart of {labels}" if labels else "", f"Shown: {', '.join(names)}" if names else ""]
    return ". ".join(part for part in parts if part)


@contextmanager
def figure(panels: int = 1, columns: int = 2, size: tuple[float, float] = (4.6, 3.0)) -> Iterator[list[Axes]]:
    """A list of axes, shown when the block ends. Each is drawn apart, so that a report can stack them on a phone."""
    with rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        all_axes = [Figure(size, dpi=90, layout="constrained").add_subplot() for _ in range(panels)]
        yield all_axes
        images = []
        for axes in all_axes:
            (canvas := FigureCanvasAgg(cast(Figure, axes.figure))).draw()
            images.append(Image.fromarray(np.asarray(canvas.buffer_rgba())))
    (width, height), columns = images[0].size, min(columns, panels)
    whole = Image.new("RGB", (width * columns, height * math.ceil(panels / columns)), "white")
    for index, image in enumerate(images):
        whole.paste(image, (index % columns * width, index // columns * height))
    whole.quantize(method=Image.Quantize.MAXCOVERAGE).save(png := io.BytesIO(), "png")  # a third of the bytes
    alt = [_described(axes) for axes in all_axes]
    metadata = {"panels": {"size": [width, height], "alt": alt}}
    display({"image/png": png.getvalue(), "text/plain": "; ".join(alt)}, raw=True, metadata=metadata)


def reference(axes: Axes, label: str, value: float, upright: bool = False) -> None:
    style: dict[str, Any] = {"color": "0.35", "size": 9, "textcoords": "offset points"}
    if upright:
        axes.axvline(value, color="0.4", linestyle="--", linewidth=1)
        axes.annotate(label, (value, 1), (0, 2), ("data", "axes fraction"), ha="center", **style)
    else:
        axes.axhline(value, color="0.4", linestyle="--", linewidth=1)
        axes.annotate(label, (1, value), (0, 2), ("axes fraction", "data"), ha="right", **style)


def log_scale(axes: Axes, axis: str = "y") -> None:
    """With plain tick labels, since the usual ones are mathematics."""
    axes.set(**{f"{axis}scale": "log"})
    getattr(axes, f"{axis}axis").set_major_formatter("{x:g}")
    getattr(axes, f"{axis}axis").set_minor_formatter("")


def _labelled(metrics: Metrics) -> Mapping[str, str]:
    return metrics if isinstance(metrics, Mapping) else {name: name.replace("_", " ") for name in metrics}


def dots(
    runs: pd.DataFrame, metrics: Metrics, palette: Mapping[str, Any], lines: Mapping[str, Reference] | None = None
) -> None:
    """A panel a metric, a row an arm, a dot a seed, and a bar at each arm's mean."""
    arms = list(runs.arm.unique())
    with figure(len(metrics), size=(4.6, 1.1 + 0.28 * len(arms))) as panels:
        for axes, (metric, label) in zip(panels, _labelled(metrics).items(), strict=True):
            for at, (arm, own) in enumerate(runs.groupby("arm", sort=False)[metric]):
                offsets = np.linspace(-0.3, 0.3, len(own) + 2)[1:-1]
                axes.scatter(own, at + offsets, 20, color=palette[str(arm)], zorder=3)
                axes.vlines(own.mean(), at - 0.4, at + 0.4, "0.2", linewidth=1)
            axes.set_yticks(range(len(arms)), arms)
            axes.set(xlabel=label, ylabel="arm", ylim=(len(arms) - 0.5, -0.5))
            axes.locator_params("x", nbins=5)
            line = (lines or {}).get(metric)
            if runs[metric].min() > 1e-3 and runs[metric].max() > 100 * max(runs[metric].min(), 0.1):
                log_scale(axes, "x")
            elif runs[metric].max() - runs[metric].min() < 1e-3 * abs(middle := runs[metric].mean()):
                # Zooming in would make rounding look like an effect.
                ends = [0, 1.15 * middle, 1.15 * line[1] if line else 0]
                axes.set_xlim(min(ends), max(ends))
            if line:
                reference(axes, *line, upright=True)


def curves(
    table: pd.DataFrame,
    x: str,
    metrics: Metrics,
    palette: Mapping[str, Any],
    lines: Mapping[str, Reference] | None = None,
    title: str = "",
) -> None:
    """A panel a metric, a line through each arm's means, and a dot a seed."""
    legend_rows = math.ceil(table.arm.nunique() / 2) if table.arm.nunique() > 1 else 0
    with figure(len(metrics), size=(4.6, 2.8 + 0.2 * legend_rows)) as panels:
        for axes, (metric, label) in zip(panels, _labelled(metrics).items(), strict=True):
            drawn = {}
            for arm, own in table.groupby("arm", sort=False):
                means = own.groupby(x)[metric].mean()
                (drawn[str(arm)],) = axes.plot(means.index, means, color=palette[str(arm)])
                axes.plot(own[x], own[metric], ".", markersize=4, color=palette[str(arm)], alpha=0.45)
            axes.set(xlabel=x, ylabel=label, title=title)
            if lines and metric in lines:
                reference(axes, *lines[metric])
            if table[metric].min() > 0:
                axes.update_datalim([(0, 0)], updatex=False)  # zooming in would make rounding look like an effect
                axes.autoscale_view()
            if legend_rows:
                axes.figure.legend(drawn.values(), drawn, loc="outside upper center", ncols=2)


def bars(axes: Axes, heights: Mapping[str, float], label: str, colour: Any = "C0") -> None:
    """Named bars, from the top down."""
    axes.barh(list(heights), list(heights.values()), color=colour)
    axes.set(xlabel=label, ylim=(len(heights) - 0.5, -0.5))
    axes.locator_params("x", nbins=4)
    axes.xaxis.set_major_formatter("{x:.3g}")  # a shared exponent would be printed over the label


def heat_map(axes: Axes, counts: Any, rows: str, columns: str, title: str = "", most: float | None = None) -> None:
    image = axes.imshow(np.asarray(counts), aspect="auto", cmap="Blues", interpolation="nearest", vmin=0, vmax=most)
    axes.set(xlabel=columns, ylabel=rows, title=title)
    axes.locator_params(integer=True)
    axes.figure.colorbar(image, ax=axes, pad=0.02)


def slot_map(axes: Axes, access: pd.DataFrame, title: str, facts: int = 24) -> None:
    """For each of the first facts, the number of every slot that one of its wordings picks."""
    picks = access[access.fact_id < facts].drop_duplicates(["fact_id", "slot"])
    columns = picks.slot.rank(method="dense")
    for column, fact, slot in zip(columns, picks.fact_id, picks.slot, strict=True):
        axes.text(column, fact, str(slot), ha="center", va="center", size=8, color="#0b5cad", weight="bold")
    axes.set(xlabel="slots in use, by number", ylabel="fact", title=title, xticks=[])
    axes.set(xlim=(0, columns.max() + 1), ylim=(picks.fact_id.max() + 1, -1))
    axes.locator_params("y", integer=True)


def trade_off(curves: pd.DataFrame, others: str) -> None:
    """Rewordings answered against `others` answered: a line a method, with a dot where it runs by default."""
    palette = colours(["written", "trained", "lora", "embedding lookup", "dictionary"])
    with figure(size=(4.8, 3.6)) as (axes,):
        for method, own in curves.groupby("method", sort=False):
            line, default = own.groupby("setting")[["others", "rewordings"]].mean(), own[own.default]
            axes.plot(line.others, line.rewordings, ".-", markersize=3, color=palette[str(method)], label=method)
            axes.scatter(default.others, default.rewordings, 45, color=palette[str(method)], zorder=3)
        axes.axvline(0.05, color="0.4", linestyle="--", linewidth=1, label="5 in 100")
        axes.set(xlabel=f"share of {others} answered", ylabel="share of rewordings answered")
        axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
        axes.legend(loc="lower right")
