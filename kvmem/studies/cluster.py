"""Send runs to SLURM as a job array. They go on if the command is lost, and the same command finds them again."""

import itertools
import math
import shutil
import subprocess
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import submitit

from kvmem.files import read_json, write_json
from kvmem.studies.execution import run_job
from kvmem.studies.plan import Job
from kvmem.studies.shelf import mark, state_of
from kvmem.studies.study import Refusal

DEFAULT_MINUTES = 120
POLL_SECONDS = 15
GRACE_MINUTES = 5  # so that a run's own time limit, which keeps its partial notebook, comes first


@dataclass(frozen=True)
class Slurm:
    partition: str | None = None
    gpus: int = 0
    at_once: int | None = None

    def __post_init__(self) -> None:
        if not shutil.which("sbatch"):
            raise Refusal("--cluster slurm needs sbatch, which is not on the path")

    def submit(self, jobs: list[Job], home: Path, minutes: float) -> dict[str, str]:
        minutes = minutes or DEFAULT_MINUTES
        executor = submitit.SlurmExecutor(folder=home.resolve() / "slurm")
        executor.update_parameters(
            job_name="kvmem",
            time=math.ceil(minutes) + GRACE_MINUTES,
            partition=self.partition,
            gpus_per_node=self.gpus or None,
            cpus_per_task=max(job.params.get("threads", 1) for job in jobs) or 2,
            array_parallelism=self.at_once or 256,
        )
        folders = [home.resolve() / "runs" / job.name for job in jobs]
        try:
            submitted = executor.map_array(run_job, jobs, folders, [minutes] * len(jobs))
        except submitit.core.utils.FailedJobError as error:
            raise Refusal(f"sbatch refused the jobs: {error}") from None
        for folder, task in zip(folders, submitted, strict=True):
            write_json(folder / "slurm.json", {"job": task.job_id})
        return {job.name: task.job_id for job, task in zip(jobs, submitted, strict=True)}


def _in_queue(tasks: dict[str, str]) -> set[str]:
    """Which of these runs SLURM still has; all of them while it does not answer. Unlike sacct, squeue is always on."""
    listing = subprocess.run(
        "squeue --me --all --array --noheader --format=%i", shell=True, capture_output=True, text=True
    )
    return {name for name, task in tasks.items() if listing.returncode or task in listing.stdout.split()}


def still_running(home: Path) -> dict[str, str]:
    """The runs that an earlier command left on the cluster, with their job ids."""
    notes = [note for note in home.glob("runs/*/slurm.json") if state_of(note.parent).get("status") == "unfinished"]
    tasks = {note.parent.name: read_json(note)["job"] for note in notes}
    return {name: tasks[name] for name in _in_queue(tasks)} if tasks else {}


def cancel(tasks: dict[str, str]) -> None:
    """Return once these runs can no longer write to their folders."""
    subprocess.run(["scancel", *tasks.values()], check=True)
    while _in_queue(tasks):
        time.sleep(1)


def completions(jobs: list[Job], tasks: dict[str, str], home: Path) -> Iterator[tuple[Job, str]]:
    """Each job as it ends, with why it failed if it did."""
    waiting, alive = [job for job in jobs if job.name in tasks], set(tasks)
    for second in itertools.count(1):
        for job in list(waiting):
            folder = home / "runs" / job.name
            if job.name not in alive and state_of(folder).get("status") == "unfinished":
                mark(folder, job, "failed", error=f"SLURM job {tasks[job.name]} ended early; see its log in slurm/")
            if (state := state_of(folder)).get("status") in ("finished", "failed"):
                waiting.remove(job)
                yield job, state["error"]
        if not waiting:
            return
        time.sleep(1)
        alive = alive if second % POLL_SECONDS else _in_queue(tasks)
