"""The notebooks, reports and docs as they are committed."""

import re
import tomllib
from pathlib import Path
from urllib.parse import unquote

import jupytext
import pandas as pd
import pytest

import kvmem
from kvmem.files import read_json
from kvmem.studies.study import BUILT_IN

ROOT = Path(__file__).parents[1]
SCRIPTS = sorted([*ROOT.glob("notebooks/*.py"), *ROOT.glob("notebooks/summaries/*.py")])
EXECUTED = [script.with_suffix(".ipynb") for script in SCRIPTS]  # and not JupyterLab's checkpoints
PAGES = sorted(ROOT.glob("reports/reference/**/*.html"))


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.stem)
def test_each_pair_agrees_and_is_executed(script):
    pair = [jupytext.read(path).cells for path in (script, script.with_suffix(".ipynb"))]
    source, executed = (
        [(cell.cell_type, cell.source, cell.metadata.get("tags", [])) for cell in cells] for cells in pair
    )
    assert source == executed and any(cell.get("outputs") for cell in pair[1])


def test_the_wheel_lists_every_notebook():
    wheel = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["hatch"]["build"]["targets"]["wheel"]
    names = [script.relative_to(ROOT).as_posix() for script in SCRIPTS if script.stem != "00_start"]
    names += ["notebooks/studies.toml", "notebooks/summaries/cued_world.csv"]
    assert wheel["force-include"] == {name: f"kvmem/{name}" for name in names}


def test_no_link_is_dead():
    for page in [*PAGES, *ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        pattern = r'(?:href|src)="(?!data:)([^"#]+)' if page.suffix == ".html" else r"\]\((?!https:)([^)#]+)"
        dead = [link for link in re.findall(pattern, page.read_text()) if not (page.parent / unquote(link)).exists()]
        assert not dead, page


def test_links_in_notebooks_lead_somewhere():
    for path in EXECUTED:
        links = re.findall(r'(?:href=\\"|\]\()([\w./%-]+\.(?:html|ipynb|md))', path.read_text())
        served = [link.replace("/static/", f"{ROOT}/reports/reference/") for link in links]  # as scripts/lab does
        assert all((path.parent / unquote(link)).exists() for link in served), path


def test_every_page_has_its_own_title_and_every_figure_alt_text():
    texts = [page.read_text() for page in PAGES]
    assert len({re.search("<title>(.*)</title>", text)[1] for text in texts}) == len(PAGES)
    assert not any(re.search(r'<img (?!alt="\w)', text) for text in texts)


def test_the_readme_recommends_what_418d_does_from_the_reference_behaviour():
    mode = re.match(r"Recommendation: (\w+)", read_json(ROOT / "reports/reference/418d/study.json")["verdict"])[1]
    assert f"| Which write mode? | **`{mode}`**" in (ROOT / "README.md").read_text()
    shipped = pd.read_csv(ROOT / "notebooks/summaries/cued_world.csv")
    reference = kvmem.load_results(ROOT / "reports/reference/cued-world").merge(shipped[["arm", "seed"]])
    assert list(reference.harm_per_tick) == pytest.approx(list(shipped.harm_per_tick))


def test_reports_hold_no_local_paths_warnings_or_progress_bars():
    for path in [*PAGES, *ROOT.glob("reports/reference/**/*.json"), *EXECUTED]:
        text = re.sub(r"[A-Za-z0-9+/]{200,}", "", path.read_text())  # images
        assert not re.search(r"/(home|root|tmp|Users)/|site-packages|Warning:|it/s|<script", text), path


def test_every_study_has_finished_reference_runs():
    runs = kvmem.load_results(ROOT / "reports" / "reference")
    assert set(runs.study) == set(BUILT_IN) and (runs.status == "finished").all() and not runs.quick.any()


@pytest.mark.parametrize("page", ["README.md", "docs/agents.md", "docs/diagnosis.md"])
def test_the_code_in_the_docs_runs(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for block in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL):
        exec(block, {})
        promised, printed = re.findall(r"# → (.+)", block), capsys.readouterr().out
        assert promised and all(line in printed for line in promised), printed


def test_a_result_of_the_first_release_still_opens():
    (run,) = kvmem.load_results(ROOT / "tests" / "released").itertuples()
    assert (run.study, run.arm, run.seed, run.status, run.n_writes) == ("418d", "R2", 42, "finished", 1348)
