"""A study's folder: which runs are finished, and where those with other settings are kept."""

import ast
import itertools
from collections import Counter
from pathlib import Path
from typing import Any

from kvmem.files import read_json, storable, write_json
from kvmem.studies.inputs import first_change
from kvmem.studies.plan import Job, Plan


def mark(folder: Path, job: Job, status: str, **details: Any) -> None:
    state = {"arm": job.arm, "seed": job.seed, "swept": storable(job.swept), "swept_exactly": repr(job.swept)}
    state |= {"fingerprint": job.fingerprint, "status": status}
    write_json(folder / "run.json", state | details)


def state_of(folder: Path) -> dict[str, Any]:
    """Empty for a folder that no sweep has marked, or whose mark is unreadable."""
    try:
        return read_json(folder / "run.json")
    except OSError, ValueError:
        return {}


def is_finished(folder: Path, job: Job) -> bool:
    state = state_of(folder)
    if state.get("status") != "finished" or state.get("fingerprint") != job.fingerprint:
        return False
    try:
        return "metrics" in read_json(folder / "result.json") and (folder / "report.html").exists()
    except OSError, ValueError:
        return False


def job_of(folder: Path, plan: Plan) -> Job:
    """The plan's job, as things now are, with this run's arm, seed and swept values."""
    state = state_of(folder)
    return plan.job(state["arm"], state["seed"], ast.literal_eval(state["swept_exactly"]))


def belongs(folder: Path, plan: Plan) -> bool:
    """Whether the plan could make this run, given more arms, seeds or swept values, as things now are."""
    state = state_of(folder)
    if "swept_exactly" not in state or list(state["swept"]) != list(plan.sweeps) or state["arm"] not in plan.study.arms:
        return False
    job = job_of(folder, plan)
    is_same = (job.fingerprint, job.name) == (state["fingerprint"], folder.name)
    return is_same and not first_change(state.get("used", {}))


def _cause(folder: Path, plan: Plan) -> str:
    """What has changed since this run, which does not belong."""
    if change := first_change(state_of(folder).get("used", {})):
        return change.partition(" ")[2]
    described = folder.parents[1] / "study.json"
    about = read_json(described) if described.exists() else {}
    is_same = (about.get("settings"), about.get("swept")) == (storable(plan.settings), list(plan.sweeps))
    return "the notebook's code, Python, PYTHONPATH or a file that a parameter names" if is_same else "the settings"


def set_aside(folder: Path) -> None:
    aside = folder.parents[1] / "superseded"
    aside.mkdir(exist_ok=True)
    folder.rename(next(path for n in itertools.count(1) if not (path := aside / f"{folder.name}.{n}").exists()))


def arrange(home: Path, plan: Plan, redo: bool, busy: set[str]) -> tuple[list[Job], Counter[str]]:
    """Leave in `runs/` only what fits the plan. Returns the jobs to run, and the runs set aside, by cause.

    A finished run that was once set aside comes back when its settings do. `busy` names runs still on a cluster.
    """
    runs = home / "runs"
    runs.mkdir(parents=True, exist_ok=True)
    others = [folder for folder in runs.iterdir() if folder.is_dir() and not belongs(folder, plan)]
    causes = Counter(_cause(folder, plan) for folder in others)
    for folder in others:
        set_aside(folder)
    kept, wanted = {}, {job.fingerprint for job in plan.jobs}
    for folder in sorted(home.glob("superseded/*"), key=lambda path: path.stat().st_mtime):
        state = state_of(folder)
        if state.get("status") == "finished" and state["fingerprint"] in wanted and not first_change(state["used"]):
            kept[state["fingerprint"]] = folder
    jobs = []
    for job in plan.jobs:
        folder = runs / job.name
        if not folder.exists() and not redo and job.fingerprint in kept:
            kept[job.fingerprint].rename(folder)
        if job.name not in busy and (redo or not is_finished(folder, job)):
            if folder.exists() and [path.name for path in folder.iterdir()] != ["run.json"]:
                set_aside(folder)
            mark(folder, job, "unfinished")
            jobs.append(job)
    return jobs, causes
