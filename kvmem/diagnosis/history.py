"""What a run's earlier checks add to its last one."""

import itertools
from dataclasses import replace
from typing import Any

from kvmem.diagnosis.report import Finding, Report

WARM_UP, LATE = 1 / 8, 2 / 3  # shares of a run
COLLAPSES = {"single_slot", "dead_slots", "identical_keys", "not_finite"}
RECOVERY = 1.2  # growth in the slots in use, over a collapse, that shows it to be passing


def collapse_began(history: list[dict[str, Any]], patience: int, least_steps: int) -> int | None:
    """The first step of the present collapse, once it has lasted this many checks and steps without healing."""
    spell, now = list(itertools.takewhile(lambda row: row["collapsed"], reversed(history))), history[-1]
    if "not_finite" in now["findings"]:  # which never heals
        least_steps = 0
    then = next((row for row in spell[patience - 1 :] if now["step"] - row["step"] >= least_steps), None)
    if then is None:
        return None
    fewest = min(row.get("slots_used", 0) for row in spell if row["step"] >= then["step"])
    if "dead_slots" in now["findings"] and now["slots_used"] > RECOVERY * fewest:
        return None
    return spell[-1]["step"]


def _healthy_steps(history: list[dict[str, Any]], until: int) -> int:
    """For how many steps before this one the checks found nothing."""
    pairs = itertools.pairwise(row for row in history if row["step"] <= until)
    return sum(later["step"] - row["step"] for row, later in pairs if not row["findings"])


def remember(report: Report, history: list[dict[str, Any]], earlier: dict[str, Finding], patience: int) -> None:
    """Add each fault that the last check no longer shows.

    One that keeps coming back is a finding. One that the run left behind is only a note, unless the run had been
    healthy for a good while before it.
    """
    for code, finding in earlier.items():
        if code in report.codes:
            continue
        runs = itertools.groupby(history, lambda row, code=code: code in row["findings"])  # type: ignore[misc]
        spells = [list(rows) for has_it, rows in runs if has_it]
        checks, first, last = sum(map(len, spells)), spells[0][0]["step"], spells[-1][-1]["step"]
        end, since = history[-1]["step"], history[::-1].index(spells[-1][-1])
        story = f"in {checks} of {len(history)} checks, between steps {first} and {last}"
        came_late = [spell for spell in spells if _healthy_steps(history, spell[0]["step"]) > WARM_UP * end]
        late = [code in row["findings"] for row in history if row["step"] > (1 - LATE) * end]
        if len(spells) > 1 and last > LATE * end and 4 * sum(late) >= len(late) and checks >= patience:
            report.findings.append(replace(finding, measure=f"comes and goes, {story}; then, {finding.measure}"))
        elif any(len(spell) >= patience for spell in came_late) or (checks >= patience > since):
            report.doubts.append(f"{code} is gone, but may return: it was found {story}")
        else:
            report.notes.append(f"Came and went: {code}, {story}.")
