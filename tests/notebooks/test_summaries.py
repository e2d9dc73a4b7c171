"""Summaries of sweeps that lack arms or seeds, or in which runs failed."""

import re
import shutil
from pathlib import Path

import pytest

import kvmem
from kvmem.files import read_json, write_json
from kvmem.studies.study import BUILT_IN, Refusal

REFERENCE = Path(__file__).parents[2] / "reports" / "reference"


@pytest.fixture
def summary(kernel, tmp_path):
    """(page text, verdict) of a study's summary, over the reference runs whose names match `keep`."""

    def run(study, keep, failed="$"):
        home = tmp_path / study
        shutil.copytree(REFERENCE / study, home, ignore=shutil.ignore_patterns("variants"), dirs_exist_ok=True)
        for row in kvmem.load_results(home).itertuples():
            folder = Path(row.folder)
            if re.match(failed, folder.name):
                state = {"arm": row.arm, "seed": row.seed, "swept": {}, "status": "failed", "error": "<b>boom</b>"}
                write_json(folder / "run.json", state)
                (folder / "result.json").unlink()
            elif not re.match(keep, folder.name):
                shutil.rmtree(folder)
        shown = kernel(f"summaries/{study.replace('-', '_')}.py", folder=str(home)).run_all()
        outputs = [output for cell in shown for output in cell[1:]]
        return "".join(output.get("text/html", "") for output in outputs), outputs[-1]["text/plain"]

    return run


@pytest.mark.parametrize("study", BUILT_IN)
@pytest.mark.parametrize("which", [0, -1])
def test_one_run_beside_failed_ones_is_summarised_without_nan(summary, study, which):
    names = sorted(path.name for path in (REFERENCE / study / "runs").iterdir())
    kept = names.pop(which)
    page, verdict = summary(study, re.escape(kept), failed=re.escape(names[0]) if names else "$")
    assert not re.search(r"\b(nan|inf)\b", page, re.IGNORECASE) and "<b>boom" not in page
    assert ("1 of 2 runs failed" in verdict and "boom" in page) or not names


def test_418d_recommends_one_mode_and_names_the_other_study(summary):
    page, verdict = summary("418d", ".")
    assert verdict.startswith("Recommendation: sense_only") and verdict.count("ecommend") == 1
    assert "another study, cued-world" in verdict and "the rule gives off" in page and "its reference runs" in page


def test_418d_follows_the_behaviour_that_was_run_beside_it(summary, tmp_path):
    shutil.copytree(REFERENCE / "cued-world", tmp_path / "cued-world")
    for path in tmp_path.glob("cued-world/runs/train_only-*/result.json"):
        write_json(path, read_json(path) | {"metrics": {"harm_per_tick": 0.0}})
    page, verdict = summary("418d", ".")
    assert verdict.startswith("Recommendation: train_only") and "its runs beside these" in page


def test_418d_without_its_control_recommends_nothing_and_fails_nothing_for_it(summary):
    page, verdict = summary("418d", "R[123]")
    assert "Recommendation:" not in verdict and "not run" in verdict and "better than R0 (" not in verdict
    assert re.search(r"better than R0</td>\s*<td>not run</td>\s*<td>not run", page)


def test_cued_world_calls_absent_arms_not_run(summary):
    page, verdict = summary("cued-world", "off|sense_only")
    assert verdict.startswith("Yes") and "5 of 7 targets were not run" in verdict and "FAIL" not in page


def test_memory_tasks_says_whether_a_win_is_a_ring_buffers(summary, tmp_path, kernel):
    assert "not a ring buffer's" in summary("memory-tasks", ".")[1]
    runs = tmp_path / "memory-tasks" / "runs"
    for path in runs.glob("window-*/result.json"):
        slots = read_json(runs / path.parent.name.replace("window", "slots") / "result.json")
        write_json(path, read_json(path) | {"metrics": slots["metrics"]})
    shown = kernel("summaries/memory_tasks.py", folder=str(runs.parent)).run_all()
    assert "this win is a ring buffer's" in shown[-1][-1]["text/plain"]


def test_only_a_report_is_linked(summary, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    links = re.findall(r'href="([^"]+)"', summary("bias", ".")[0])
    assert len(links) == 3 and all(link.endswith("report.html") and Path(link).exists() for link in links)


def test_a_summary_without_runs_says_so_in_a_line(kernel, tmp_path):
    with pytest.raises(Refusal, match="holds no runs") as refusal:
        kernel("summaries/bias.py", folder=str(tmp_path)).run_all()
    assert len(refusal.value._render_traceback_()) == 1
