"""Refresh what is committed from finished runs: `python scripts/publish.py FOLDER`.

Each study and variant in FOLDER goes to reports/reference with its runs' results and tables, the report of each arm's
first seed, and a new summary. The run with the notebook's default arm and seed becomes its executed .ipynb.
"""

import re
import shutil
import sys
import tempfile
from pathlib import Path

import jupytext
import nbformat

from kvmem import load_results
from kvmem.agent.agent import WRITE_MODES
from kvmem.files import read_json, write_json
from kvmem.studies import contents, execution
from kvmem.studies.kernels import start_server
from kvmem.studies.study import NOTEBOOKS, built_in
from kvmem.studies.sweep import summarise

REFERENCE = Path(__file__).parents[1] / "reports" / "reference"
SUMMARIES = NOTEBOOKS / "summaries"


def pair(script: Path, executed: Path, home: Path = REFERENCE) -> None:
    """Write the script's .ipynb with the outputs of an executed copy, whose links to runs lead into `home`."""
    notebook = jupytext.read(script)
    runs = f'href=\\"../../{home.relative_to(REFERENCE.parents[1]).as_posix()}/runs/'
    ran = nbformat.reads(executed.read_text("utf-8").replace('href=\\"runs/', runs), 4).cells
    ran = [cell for cell in ran if cell.cell_type == "code" and "injected-parameters" not in cell.metadata["tags"]]
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    for count, (cell, done) in enumerate(zip(code, ran, strict=True), 1):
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


def copy_runs(source: Path, home: Path, with_reports: bool) -> None:
    shutil.rmtree(home / "runs", ignore_errors=True)
    runs = load_results(source)
    first_seeds = set(runs.drop_duplicates("arm").folder)
    for run in map(Path, runs.folder):
        # Misses quote the data, which may not be ours to share.
        kept = [path for path in run.glob("*.json") if path.name not in ("run.json", "misses.json")]
        kept += [run / "report.html"] if with_reports and str(run) in first_seeds else []
        (home / "runs" / run.name).mkdir(parents=True)
        for path in kept:
            shutil.copy(path, home / "runs" / run.name)


def publish(source: Path, home: Path) -> None:
    about, is_variant = read_json(source / "study.json"), contents.is_variant(source)
    study = built_in(about["name"])
    copy_runs(source, home, with_reports=not is_variant)
    write_json(home / "study.json", about)
    if error := summarise(home):
        raise SystemExit(error)
    if not is_variant:
        arm, seed = (re.search(rf'^{name} = "?([\w.+-]+)', study.text, re.MULTILINE)[1] for name in ("arm", "seed"))
        pair(study.path, source / "runs" / f"{arm}-seed{seed}" / "report.ipynb")
        pair(SUMMARIES / f"{study.name.replace('-', '_')}.py", home / "summary.ipynb", home)
    if home == REFERENCE / "cued-world":  # the evidence for 418d's recommendation
        behaviour = load_results(home).query("arm in @WRITE_MODES", local_dict={"WRITE_MODES": WRITE_MODES})
        behaviour[["arm", "seed", "harm_per_tick"]].to_csv(SUMMARIES / "cued_world.csv", index=False)
    if home == contents.home_of(REFERENCE, "cued-world", "contexts"):  # the generic summary's own example
        pair(SUMMARIES / "generic.py", home / "summary.ipynb", home)
    (home / "summary.ipynb").unlink()


def publish_start_page() -> None:
    script = NOTEBOOKS / "00_start.py"
    with tempfile.TemporaryDirectory() as folder:
        executed = Path(folder, "start.ipynb")
        if error := execution.execute(script, script.read_text("utf-8"), executed, {}, {})[1]:
            raise SystemExit(error)
        pair(script, executed)


if __name__ == "__main__":
    start_server("")
    out = Path(sys.argv[1])
    found = sorted([*out.glob("*/study.json"), *out.glob("*/variants/*/study.json")])
    for path in sorted(found, key=lambda path: "418d" in path.parts):  # last, since it quotes cued-world
        publish(path.parent, REFERENCE / path.parent.relative_to(out))
    publish_start_page()
