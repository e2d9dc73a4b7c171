"""What is refused, and what counts as finished."""

import subprocess
import sys

import pytest

from kvmem.cli import main
from kvmem.files import write_json
from kvmem.studies import plan as planning
from kvmem.studies import shelf
from kvmem.studies.study import BUILT_IN, Study, built_in


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("418", "choose from: bias"),
        ("418d --arm A9", "choose from: A0"),
        ("418d --set slots=3", "choose from: env"),
        ("418d --set num_slots=1.5", "whole number"),
        ("418d --sweep num_slots=4,0", "at least 2"),
        ("418d --set env", "NAME=VALUE"),
        ("418d --set seed=3", "--seed"),
        ("418d --seed -1", "seed must be"),
        ("418d --gpus 1", "--cluster"),
        ("anti-collapse --set stop_on_collapse=maybe", "true or false"),
        ("facts --set dtype=half", "bfloat16"),
        ("facts --set facts=absent.csv", "no file 'absent.csv'"),
        ("absent.ipynb", "no notebook"),
    ],
)
def test_a_bad_request_is_refused_before_any_work(tmp_path, capsys, words, cause):
    assert main(["run", *words.split(), "--out", str(tmp_path / "out")]) == 2
    assert cause in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_listing_loads_no_heavy_library():
    script = (
        "import sys, kvmem.cli; kvmem.cli.main(['list']); assert not {'torch', 'numpy', 'nbformat'} & set(sys.modules)"
    )
    listing = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout
    assert all(f"{name}: " in listing for name in BUILT_IN) and "A_neg" in listing and "epochs=30" in listing


def test_a_copied_notebook_is_a_study_of_its_own(tmp_path):
    (tmp_path / "copy.ipynb").write_bytes(built_in("418d").path.with_suffix(".ipynb").read_bytes())
    copy = Study.read(tmp_path / "copy.ipynb")
    assert (copy.name, copy.arms, copy.defaults) == ("copy", built_in("418d").arms, built_in("418d").defaults)


@pytest.fixture
def finish(command, tmp_path, home):
    """Arranges the folder for a request, pretends to run what is missing, and returns how many runs that was."""

    def finish(*settings, arms=(), sweeps=(), redo=False):
        (plan,) = planning.make_plans([Study.read(tmp_path / "mine.py")], list(arms), [], list(settings), list(sweeps))
        jobs, _ = shelf.arrange(home, plan, redo, set())
        for job in jobs:
            write_json(home / "runs" / job.name / "result.json", {"metrics": {}})
            (home / "runs" / job.name / "report.html").touch()
            shelf.mark(home / "runs" / job.name, job, "finished", used={})
        return len(jobs)

    return finish


def test_another_import_path_sets_runs_aside_and_is_named(finish, home, tmp_path, monkeypatch):
    assert finish() == 2
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "elsewhere"))
    write_json(home / "study.json", {"settings": {}, "swept": []})
    (plan,) = planning.make_plans([Study.read(tmp_path / "mine.py")], [], [], [], [])
    jobs, (cause,) = shelf.arrange(home, plan, False, set())
    assert len(jobs) == 2 and "PYTHONPATH" in cause


def test_other_settings_are_set_aside_and_come_back(finish, home):
    assert [finish(arms=["low"]), finish(), finish(), finish("rate=0.5")] == [1, 1, 0, 0]
    assert finish("rate=2", arms=["low"]) == 1 and len(list(home.glob("runs/*"))) == 1
    assert finish() == 0 and finish(redo=True) == 2
    assert len(list(home.glob("*/*/result.json"))) == 5
    assert [finish(sweeps=["rate=1,2"]), finish(sweeps=["rate=2,3"]), len(list(home.glob("runs/*")))] == [4, 2, 6]


@pytest.mark.parametrize(
    ("old", "new", "runs"),
    [
        ("My study", "Our study", 0),
        ("import os,", "# a comment\nimport  os,", 0),
        ('"late": {}', '"late": {}, "added": {"gain": 3}', 0),
        ("SEEDS = [1]", "SEEDS = [1, 2]", 2),
        ('"gain": 2', '"gain": 3', 1),
        ("rate = 0.5", "rate = 0.6", 2),
        ("import os,", "# %env A=1\nimport os,", 2),
        ("* rate", "/ rate", 2),
    ],
)
def test_only_an_edit_that_a_run_can_see_makes_it_stale(finish, tmp_path, old, new, runs):
    assert finish() == 2
    (tmp_path / "mine.py").write_text((tmp_path / "mine.py").read_text().replace(old, new))
    assert finish() == runs


def test_code_that_reads_another_arms_entry_depends_on_it(finish, tmp_path):
    text = (tmp_path / "mine.py").read_text() + 'reference = ARMS["high"]\n'
    for gain in "23":
        (tmp_path / "mine.py").write_text(text.replace('"gain": 2', f'"gain": {gain}'))
        assert finish() == 2


@pytest.mark.parametrize("changed", ["in_dict.txt", "in_arm.txt", "quick", "result"])
def test_named_files_the_size_and_a_damaged_result_make_a_run_stale(finish, tmp_path, home, monkeypatch, changed):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("KVMEM_QUICK", raising=False)
    text = (tmp_path / "mine.py").read_text().replace('"gain":', '"file": "in_arm.txt", "gain":')
    (tmp_path / "mine.py").write_text(text.replace('data = ""', 'data = {1: ["in_dict.txt"]}'))
    for name in ("in_dict.txt", "in_arm.txt"):
        (tmp_path / name).touch()
    assert [finish(), finish()] == [2, 0]
    if changed == "quick":
        monkeypatch.setenv("KVMEM_QUICK", "1")
    for path in home.glob("runs/*/result.json") if changed == "result" else [tmp_path / changed]:
        with path.open("a") as file:
            file.write("more\n")
    assert finish() == 2
