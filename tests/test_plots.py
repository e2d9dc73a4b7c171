import pandas as pd

from kvmem import plots


def test_a_flat_metric_keeps_zero_and_its_reference_line_in_view(monkeypatch):
    limits = []
    monkeypatch.setattr(plots, "_described", lambda axes: limits.append(axes.get_xlim()) or "")
    runs = pd.DataFrame({"arm": "only", "slots": [9, 9.0001]})
    plots.dots(runs, ["slots"], plots.colours(["only"]), {"slots": ("all", 16)})
    assert limits[0][0] == 0 and limits[0][1] > 16
