"""Execute one notebook through papermill, and one run into its folder."""

import logging
import tempfile
import threading
from pathlib import Path
from typing import Any

import jupytext
import nbformat
import papermill
from nbformat import NotebookNode

from kvmem.files import read_json, write_atomically, write_json
from kvmem.studies import pages
from kvmem.studies.kernels import ForkedKernel, start_server
from kvmem.studies.plan import Job
from kvmem.studies.shelf import mark

logging.getLogger("papermill").setLevel(logging.CRITICAL)  # failures are reported once, by the sweep
running: set[ForkedKernel] = set()
interrupted = threading.Event()


def interrupt() -> None:
    """Kill every kernel, and any that is about to start."""
    interrupted.set()
    for kernel in list(running):
        kernel.kill("interrupted")


def execute(
    source: Path, text: str, output: Path, params: dict[str, Any], environment: dict[str, str], minutes: float = 0
) -> tuple[NotebookNode, str]:
    """The executed notebook, partial if it failed, and then why it failed."""
    notebook = jupytext.reads(text, "ipynb" if source.suffix == ".ipynb" else "py:percent")
    notebook.metadata["kernelspec"] = {"name": "python3", "display_name": "Python 3", "language": "python"}
    notebook.metadata.pop("jupytext", None)  # or JupyterLab would pair the report with a script
    kernel, sockets, error = ForkedKernel(environment, source.parent), tempfile.TemporaryDirectory(prefix="kvmem"), ""
    timer = threading.Timer(60 * minutes, kernel.kill, [f"passed its time limit of {minutes:g} minutes"])
    running.add(kernel)
    try:
        if interrupted.is_set():
            kernel.kill("interrupted")
        if minutes:
            timer.start()
        papermill.execute_notebook(
            notebook,
            str(output.resolve()).replace("{", "{{").replace("}", "}}"),  # papermill reads paths as templates
            params,
            progress_bar=False,
            kernel_manager_class=kernel.manager(sockets),
            shutdown_kernel="immediate",
        )
    except papermill.PapermillExecutionError as failure:
        error = f"{failure.ename}: {failure.evalue}"
    except Exception as failure:
        died = kernel.process is not None and "died" in str(failure)
        error = kernel.killed_for or ("its process died, by exiting or for lack of memory" if died else repr(failure))
    finally:
        timer.cancel()
        kernel.kill()
        running.discard(kernel)
        sockets.cleanup()
    notebook = nbformat.read(output, 4) if output.exists() else notebook
    # papermill takes sys.exit(0) for success.
    if not error and any(out.output_type == "error" for cell in notebook.cells for out in cell.get("outputs", [])):
        error = "it exited before its last cell"
    notebook.metadata.pop("papermill", None)  # holds local paths
    write_atomically(output, nbformat.writes(notebook))
    return notebook, error


def run_job(job: Job, folder: Path, minutes: float = 0) -> str:
    """Fill a run's folder, and mark it finished last of all. Returns why it failed, if it did."""
    study, result = job.study, folder / "result.json"
    start_server(study.text)
    environment = {"KVMEM_OUT": str(folder.resolve()), "KVMEM_STUDY": study.name}
    changed = {name: value for name, value in job.params.items() if repr(value) != repr(study.defaults[name])}
    params = {"arm": job.arm, "seed": job.seed, **changed}
    notebook, error = execute(study.path, study.text, folder / "report.ipynb", params, environment, minutes)
    if not error and not result.exists():
        error = "it never called run.finish(metrics)"
    if not error and not job.is_current():
        error = "its code or an input file changed during the sweep (its own output belongs in run.folder)"
    if error and result.exists():
        result.rename(folder / "unfinished-result.json")
    elif not error:
        write_json(result, read_json(result) | {"params": job.params})
    write_atomically(
        folder / "report.html", pages.render(notebook, f"{study.name}: {job.name}", "../../index.html", error)
    )
    mark(folder, job, "unfinished" if error == "interrupted" else "failed" if error else "finished", error=error)
    return error
