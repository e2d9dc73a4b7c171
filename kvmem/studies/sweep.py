"""Run a plan: its missing runs, here or on a cluster, and then its summary."""

import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing
from pathlib import Path
from typing import Any

import psutil
from filelock import FileLock, Timeout
from tqdm import tqdm

from kvmem.files import read_json, storable, write_atomically, write_json
from kvmem.studies import cluster, contents, execution, inputs, pages, shelf
from kvmem.studies.plan import Job, Plan, is_quick
from kvmem.studies.run import cores
from kvmem.studies.study import BUILT_IN, NOTEBOOKS, Refusal, built_in

RUN_MEMORY = 2 * 2**30  # bytes to allow a run by default


def _local(jobs: list[Job], home: Path, at_once: int | None, minutes: float) -> Iterator[tuple[Job, str]]:
    # A run's threads are a parameter, since they can change its rounding. So it is the number of runs that adapts.
    threads = max((job.params.get("threads", 1) or cores() for job in jobs), default=1)
    fit = min(cores() // threads, at_once or psutil.virtual_memory().available // RUN_MEMORY)
    with ThreadPoolExecutor(max(fit, 1)) as pool:
        futures = {pool.submit(execution.run_job, job, home / "runs" / job.name, minutes): job for job in jobs}
        try:
            for future in as_completed(futures):
                yield futures[future], future.result()
        except BaseException:
            pool.shutdown(wait=False, cancel_futures=True)
            execution.interrupt()
            raise


def summarise(home: Path) -> str:
    """Execute and render the summary of a study's folder. Returns why it failed, if it did."""
    about = read_json(home / "study.json")
    special = about["built_in"] and not about["swept"] and any(home.glob("runs/*/result.json"))
    source = NOTEBOOKS / "summaries" / f"{about['name'].replace('-', '_')}.py"
    source = source if special and source.exists() else source.with_name("generic.py")
    environment = {"KVMEM_RESULTS": str(home.resolve())}
    notebook, error = execution.execute(source, source.read_text("utf-8"), home / "summary.ipynb", {}, environment)
    if source.stem == "generic":
        notebook.cells[0].source = pages.heading(about["title"])
    variant = contents.is_variant(home)
    title, up = (f"{about['name']}, {home.name}", "../../index.html") if variant else (about["name"], "../index.html")
    write_atomically(home / "index.html", pages.render(notebook, title, up, error, code=False))
    about |= {"verdict": error or pages.verdict_of(notebook), "figure": contents.keep_figure(notebook, home)}
    write_json(home / "study.json", about)
    contents.refresh(home)
    return error


def _describe(plan: Plan) -> dict[str, Any]:
    study = plan.study
    return {
        "name": study.name,
        "title": study.title,
        "built_in": study.name in BUILT_IN and study.path.with_suffix(".py") == built_in(study.name).path,
        "arms": study.arms,
        "headline": study.declared.get("HEADLINE", []),
        "settings": storable(plan.settings),
        "swept": list(plan.sweeps),
        "quick": is_quick(),
        "verdict": "This sweep has not finished; run the same command again.",
    }


def _settle(plan: Plan, home: Path) -> int:
    """Give finished runs the present prose. Those whose inputs changed during the sweep fail; returns how many."""
    failures = 0
    for folder in sorted((home / "runs").iterdir()):
        if (state := shelf.state_of(folder)).get("status") != "finished":
            continue
        job = shelf.job_of(folder, plan)
        # Runs may well change a folder's listing, or overwrite one another's scratch files.
        read = {name: then for name, then in state["used"].items() if name.startswith("file ")}
        if job.fingerprint == state["fingerprint"] and not (changed := inputs.first_change(read)):
            write_json(folder / "run.json", state | {"used": inputs.as_left(state["used"])})
            execution.refresh_prose(job, folder)
            continue
        what = f"the {changed}" if job.fingerprint == state["fingerprint"] else "a file that its parameters name"
        error = f"{what} changed during the sweep (a run's own output belongs in run.folder)"
        (folder / "result.json").rename(folder / "unfinished-result.json")
        shelf.mark(folder, job, "failed", error=error)
        print(f"{plan.study.name} {job.name} failed: {error}", file=sys.stderr)
        failures += 1
    return failures


def sweep(plan: Plan, home: Path, at_once: int | None, minutes: float, redo: bool, slurm: cluster.Slurm | None) -> bool:
    """Whether every run and the summary succeeded."""
    name = plan.study.name
    home.mkdir(parents=True, exist_ok=True)
    lock = FileLock(home / ".lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        print(f"{name}: waiting for another sweep into {home}", file=sys.stderr)
        lock.acquire()
    try:
        tasks = cluster.still_running(home)
        if redo and tasks:
            cluster.cancel(tasks)
            tasks = {}
        if tasks and not (slurm and all(shelf.belongs(home / "runs" / run, plan) for run in tasks)):
            raise Refusal(f"{home} has {len(tasks)} runs on SLURM; repeat their command, or cancel them with --force")
        for stale in ("index.html", "summary.ipynb"):  # they describe runs that may be about to move
            (home / stale).unlink(missing_ok=True)
        jobs, moved = shelf.arrange(home, plan, redo, set(tasks))
        write_json(home / "study.json", _describe(plan))
        for cause, count in moved.items():
            print(f"{name}: {cause} changed; runs moved to {home / 'superseded'}: {count}", file=sys.stderr)
        if slurm and jobs:
            tasks |= slurm.submit(jobs, home, minutes)
        left = len([job for job in plan.jobs if job.name in tasks] if slurm else jobs)
        at_once = at_once or plan.study.declared.get("JOBS")
        ended: Any = cluster.completions(plan.jobs, tasks, home) if slurm else _local(jobs, home, at_once, minutes)
        failures, total = 0, len(plan.jobs)
        if left < total:
            print(f"{name}: earlier runs reused: {total - left} of {total}", file=sys.stderr)
        with closing(ended):
            for job, error in tqdm(ended, name, total, initial=total - left, unit="run"):
                if error:
                    failures += 1
                    tqdm.write(f"{name} {job.name} failed: {error}", file=sys.stderr)
        failures += _settle(plan, home)
        if error := summarise(home):
            print(f"{name}: the summary failed: {error}", file=sys.stderr)
        print(f"{name}: {read_json(home / 'study.json')['verdict']}\nReport: {home / 'index.html'}", flush=True)
        return not (failures or error)
    finally:
        lock.release()
