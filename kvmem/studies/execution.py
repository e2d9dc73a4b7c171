"""Execute one notebook through papermill, and one run into its folder."""

import gc
import logging
import shutil
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import jupytext
import nbformat
import papermill
from nbformat import NotebookNode
from nbformat.v4 import new_code_cell

from kvmem.files import read_json, storable, write_atomically, write_json
from kvmem.studies import inputs, pages
from kvmem.studies.kernels import LOG, ForkedKernel, start_server
from kvmem.studies.plan import Job
from kvmem.studies.shelf import mark, state_of

logging.getLogger("papermill").setLevel(logging.CRITICAL)  # failures are reported once, by the sweep
running: set[ForkedKernel] = set()
interrupted = threading.Event()


def interrupt() -> None:
    """Kill every kernel, and any that is about to start."""
    interrupted.set()
    for kernel in list(running):
        kernel.kill("interrupted")


def _read(source: Path, text: str, params: dict[str, Any]) -> NotebookNode:
    """With the parameters as Python literals. papermill's own way turns tuples and a dict's keys into strings."""
    notebook = jupytext.reads(text, "ipynb" if source.suffix == ".ipynb" else "py:percent")
    notebook.metadata["kernelspec"] = {"name": "python3", "display_name": "Python 3", "language": "python"}
    notebook.metadata.pop("jupytext", None)  # or JupyterLab would pair the report with a script
    if params:
        notebook.cells = [cell for cell in notebook.cells if "injected-parameters" not in cell.metadata.get("tags", [])]
        at = max(at for at, cell in enumerate(notebook.cells) if "parameters" in cell.metadata.get("tags", []))
        lines = "\n".join(f"{name} = {value!r}" for name, value in params.items())
        notebook.cells.insert(at + 1, new_code_cell(lines, metadata={"tags": ["injected-parameters"]}))
    return notebook


def execute(
    source: Path,
    text: str,
    output: Path,
    params: dict[str, Any],
    environment: dict[str, str],
    minutes: float = 0,
    log: Path | None = None,
) -> tuple[NotebookNode, str]:
    """The executed notebook, partial if it failed, and then why it failed. What it used is noted in `log`."""
    notebook = _read(source, text, params)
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
            progress_bar=False,
            kernel_manager_class=kernel.manager(sockets),
            shutdown_kernel="immediate",
        )
    except papermill.PapermillExecutionError as failure:
        error = f"{failure.ename}: {failure.evalue}"
    except OSError as failure:
        error = kernel.killed_for or f"{output.name} could not be written: {failure.strerror or failure}"
    except Exception as failure:
        died = kernel.process is not None and "died" in str(failure)
        error = kernel.killed_for or ("its process died, by exiting or for lack of memory" if died else repr(failure))
    finally:
        timer.cancel()
        kernel.kill()
        running.discard(kernel)
        if log and Path(sockets.name, LOG).exists():
            shutil.move(Path(sockets.name, LOG), log)
        sockets.cleanup()
    del kernel, timer
    gc.collect()  # the kernel's client holds its sockets and pipes in reference cycles
    with suppress(OSError, nbformat.reader.NotJSONError):  # a full disk cuts it short, and `error` says so
        notebook = nbformat.read(output, 4)
    # papermill takes sys.exit(0) for success.
    if not error and any(out.output_type == "error" for cell in notebook.cells for out in cell.get("outputs", [])):
        error = "it exited before its last cell"
    notebook.metadata.pop("papermill", None)  # holds local paths
    write_atomically(output, nbformat.writes(notebook))
    return notebook, error


def _parameters(job: Job) -> dict[str, Any]:
    changed = {name: value for name, value in job.params.items() if repr(value) != repr(job.study.defaults[name])}
    return {"arm": job.arm, "seed": job.seed, **changed}


def _report(notebook: NotebookNode, job: Job, folder: Path, error: str = "") -> None:
    page = pages.render(notebook, f"{job.study.name}: {job.name}", "../../index.html", error)
    write_atomically(folder / "report.html", page)


def run_job(job: Job, folder: Path, minutes: float = 0) -> str:
    """Fill a run's folder, and mark it finished last of all. Returns why it failed, if it did."""
    study, result, log = job.study, folder / "result.json", folder / LOG
    start_server(study.text)
    began = time.time_ns()
    environment = {"KVMEM_OUT": str(folder.resolve()), "KVMEM_STUDY": study.name}
    notebook, error = execute(
        study.path, study.text, folder / "report.ipynb", _parameters(job), environment, minutes, log
    )
    used = inputs.noted(log, study.quoted, began, folder.resolve())
    log.unlink(missing_ok=True)
    if not error and not result.exists():
        error = "it never called run.finish(metrics)"
    if error and result.exists():
        result.rename(folder / "unfinished-result.json")
    elif not error:
        write_json(result, read_json(result) | {"params": storable(job.params)})
    _report(notebook, job, folder, error)
    status = "unfinished" if error == "interrupted" else "failed" if error else "finished"
    mark(folder, job, status, error=error, text=inputs.digest(study.text), used=used)
    return error


def refresh_prose(job: Job, folder: Path) -> None:
    """Show a finished run's outputs under the notebook's present prose. Its code means what it did."""
    state, text = state_of(folder), inputs.digest(job.study.text)
    if state["text"] == text or not (folder / "report.ipynb").exists():
        return
    old, new = nbformat.read(folder / "report.ipynb", 4), _read(job.study.path, job.study.text, _parameters(job))
    ran = iter(cell for cell in old.cells if cell.cell_type == "code" and cell.outputs)
    done = next(ran, None)
    for cell in new.cells:
        if done and cell.cell_type == "code" and inputs.without_prose(cell.source) == inputs.without_prose(done.source):
            cell.outputs, cell.execution_count = done.outputs, done.execution_count
            done = next(ran, None)
        cell.metadata.setdefault("tags", [])
    old.cells = new.cells
    write_atomically(folder / "report.ipynb", nbformat.writes(old))
    _report(old, job, folder)
    write_json(folder / "run.json", state | {"text": text})
