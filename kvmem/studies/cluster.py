"""Send runs to SLURM as a job array. They go on if the command is lost, and the same command finds them again."""

import math
import shutil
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
GRACE_MINUTES = 5  # so that a run's own time limit, which keeps its partial notebook, comes first


@dataclass(frozen=True)
class Slurm:
    partition: str | None = None
    gpus: int = 0
    at_once: int | None = None

    def __post_init__(self) -> None:
        if not shutil.which("sbatch"):
            raise Refusal("--cluster slurm needs sbatch, which is not on the path")

    def submit(self, jobs: list[Job], home: Path, minutes: float) -> dict[str, submitit.Job]:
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
        return {job.name: task for job, task in zip(jobs, submitted, strict=True)}


def still_running(home: Path) -> dict[str, submitit.Job]:
    """The runs that an earlier command left on the cluster."""
    notes = [note for note in home.glob("runs/*/slurm.json") if state_of(note.parent).get("status") == "unfinished"]
    tasks: dict[str, submitit.Job] = {
        note.parent.name: submitit.SlurmJob(home / "slurm", read_json(note)["job"], tasks=[0]) for note in notes
    }
    return {name: task for name, task in tasks.items() if not task.done(force_check=True)}


def completions(jobs: list[Job], tasks: dict[str, submitit.Job], home: Path) -> Iterator[tuple[Job, str]]:
    """Each job as it ends, with why it failed if it did."""
    waiting = [job for job in jobs if job.name in tasks]
    while waiting:
        time.sleep(1)
        for job in [job for job in waiting if tasks[job.name].done()]:
            waiting.remove(job)
            if state_of(folder := home / "runs" / job.name).get("status") == "unfinished":
                mark(
                    folder,
                    job,
                    "failed",
                    error=f"SLURM job {tasks[job.name].job_id} ended early; see its log in slurm/",
                )
            yield job, state_of(folder)["error"]
