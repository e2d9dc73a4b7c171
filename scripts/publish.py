"""Refresh what is committed from finished runs: `python scripts/publish.py FOLDER`.

Each study in FOLDER goes to reports/reference with its runs' results and tables, one example report and a new summary.
The example, which is the notebook's default arm and seed, also becomes the notebook's executed .ipynb.
"""

import base64
import re
import shutil
import sys
from pathlib import Path

import jupytext
import nbformat

from kvmem.files import read_json, write_json
from kvmem.studies.kernels import start_server
from kvmem.studies.study import BUILT_IN, NOTEBOOKS, built_in
from kvmem.studies.sweep import summarise

REFERENCE = Path(__file__).parents[1] / "reports" / "reference"


def pair(script: Path, executed: Path) -> None:
    """Write the script's .ipynb with the outputs of an executed copy."""
    notebook = jupytext.read(script)
    ran = [cell for cell in nbformat.read(executed, 4).cells if cell.cell_type == "code"]
    ran = [cell for cell in ran if "injected-parameters" not in cell.metadata.get("tags", [])]
    for count, (cell, done) in enumerate(
        zip([c for c in notebook.cells if c.cell_type == "code"], ran, strict=True), 1
    ):
        if cell.source != done.source:
            raise SystemExit(f"{script.name} has changed since {executed} ran")
        cell.execution_count, cell.outputs = count, [out for out in done.outputs if out.get("name") != "stderr"]
        for output in cell.outputs:
            output.update({"execution_count": count} if "execution_count" in output else {})
    for index, cell in enumerate(notebook.cells):
        cell.id = f"cell-{index}"
    notebook.metadata = {"kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"}}
    nbformat.write(notebook, script.with_suffix(".ipynb"))
    script.touch()  # JupyterLab will not open a pair whose .ipynb is the newer


def publish(source: Path) -> None:
    about, home = read_json(source / "study.json"), REFERENCE / source.name
    study = built_in(about["name"])
    arm, seed = (re.search(rf'^{name} = "?([\w.+-]+)', study.text, re.MULTILINE)[1] for name in ("arm", "seed"))
    runs = sorted(source.glob("runs/*"))
    example = next((run for run in runs if run.name == f"{arm}-seed{seed}"), runs[0])
    shutil.rmtree(home, ignore_errors=True)
    for run in runs:
        for path in run.glob("*.json"):
            if path.name not in ("run.json", "misses.json"):  # misses quote the data, which may not be ours to share
                (home / "runs" / run.name).mkdir(parents=True, exist_ok=True)
                shutil.copy(path, home / "runs" / run.name)
    if not about["settings"].get("facts"):
        shutil.copy(example / "report.html", home / "runs" / example.name)
    write_json(home / "study.json", about)
    if error := summarise(home):
        raise SystemExit(error)
    if source.name in BUILT_IN:
        pair(study.path, example / "report.ipynb")
        if (summary := NOTEBOOKS / "summaries" / f"{study.name.replace('-', '_')}.py").exists():
            pair(summary, home / "summary.ipynb")
    if source.name == "cued-world":  # the README's figure
        outputs = [out for cell in nbformat.read(home / "summary.ipynb", 4).cells for out in cell.get("outputs", [])]
        image = next(out.data["image/png"] for out in outputs if "image/png" in out.get("data", {}))
        (home / "harm.png").write_bytes(base64.b64decode(image))
    if source.name == "cued-world-contexts":  # the generic summary's own example
        pair(NOTEBOOKS / "summaries" / "generic.py", home / "summary.ipynb")
    (home / "summary.ipynb").unlink()


if __name__ == "__main__":
    start_server("")
    for found in sorted(Path(sys.argv[1]).glob("*/study.json")):
        publish(found.parent)
