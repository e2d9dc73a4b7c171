"""The command, as users run it."""

import json
import os
import re
import signal
import subprocess
import sys
import time

import jupytext
import psutil
import pytest

import kvmem


def stamps(home):
    return {path.parent.name: path.stat().st_mtime_ns for path in home.glob("runs/*/result.json")}


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def test_a_users_notebook_is_swept_into_offline_reports_with_its_text_intact(command, home):
    nasty = "<script>$x_$ {北京}/../"
    done = command("--sweep", f"label=off,{nasty}", "--set", "rate=1e-3")
    assert done.returncode == 0, done.text
    runs = kvmem.load_results(home.parent)
    assert sorted(runs.label) == [nasty, nasty, "off", "off"] and set(runs.rate) == {0.001}
    assert runs.undefined.isna().all() and runs.groupby("arm").score.nunique().tolist() == [1, 1]
    pages = list(home.parent.rglob("*.html"))
    assert len(pages) == 6 and "<math" in (home / "runs/low-seed1-label=off/report.html").read_text()
    assert "&lt;script&gt;$x_$ {北京}" in (home / "index.html").read_text()
    assert not any(re.search(r'<script|(src|href)="http', page.read_text()) for page in pages)


def test_failures_are_isolated_and_keep_their_partial_notebooks(command, home):
    done = command("--arm", "all", "--time", "0.25")
    errors = kvmem.load_results(home).set_index("arm").error
    causes = {
        "raises": "boom",
        "exits": "exited",
        "dies": "died",
        "hangs": "time limit",
        "mute": "run.finish",
        "late": "Assert",
    }
    assert done.returncode == 1 and set(stamps(home)) == {"low-seed1", "high-seed1"}
    for arm, cause in causes.items():
        assert cause in errors[arm] and "second cell\\n" in (home / f"runs/{arm}-seed1/report.ipynb").read_text()
    summary = (home / "index.html").read_text()
    assert "6 of 8 runs failed" in summary and "<b>boom" not in summary


def test_a_study_can_ask_for_one_run_at_a_time(command, home, tmp_path):
    notebook = tmp_path / "mine.py"
    text = notebook.read_text().replace("SEEDS =", "JOBS = 1\nSEEDS =").replace("metrics = {", "metrics = times | {")
    timed = 'times = {"start": time.time(), "end": time.sleep(2) or time.time()}\n'
    notebook.write_text(text.replace("metrics =", timed + "metrics ="))
    assert command().returncode == 0
    runs = kvmem.load_results(home)
    assert runs.start.max() > runs.end.min()


@pytest.mark.parametrize("blow", [signal.SIGINT, signal.SIGKILL])
def test_a_killed_sweep_leaves_no_kernel_and_resumes(command, home, tmp_path, blow):
    words = ["--arm", "low", "--arm", "hangs", "--jobs", "1"]
    process = command(*words, wait=False)
    wait_for((tmp_path / "pid-hangs").exists)
    children, before = psutil.Process(process.pid).children(recursive=True), stamps(home)
    process.send_signal(blow)
    process.communicate(timeout=60)

    def gone(child):
        try:
            return child.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_for(lambda: all(map(gone, children)))
    assert process.returncode != 0 and kvmem.load_results(home).status.tolist() == ["unfinished", "finished"]
    (tmp_path / "go").touch()
    assert command(*words).returncode == 0
    assert stamps(home)["low-seed1"] == before["low-seed1"] and len(stamps(home)) == 2


def test_two_sweeps_share_a_folder_and_plain_papermill_agrees(command, home, tmp_path):
    sweeps = [command("--seed", "1", "--seed", seed, wait=False) for seed in "23"]
    assert [sweep.communicate(timeout=180) and sweep.returncode for sweep in sweeps] == [0, 0]
    runs = kvmem.load_results(home).set_index(["arm", "seed"])
    assert len(runs) == 6 and runs.score.nunique() == 6 and not (home / "superseded").exists()
    jupytext.write(jupytext.read(tmp_path / "mine.py"), tmp_path / "mine.ipynb")
    words = "papermill mine.ipynb done.ipynb -k python3 -l python -p arm high -p seed 3".split()
    environment = os.environ | {"KVMEM_OUT": "plain"}
    subprocess.run([sys.executable, "-m", *words], cwd=tmp_path, env=environment, check=True, capture_output=True)
    assert kvmem.load_results(tmp_path / "plain").score.item() == runs.score["high", 3]


def test_slurm_gets_a_job_array_that_outlives_the_command(command, home, tmp_path, monkeypatch):
    mocks = {
        "sbatch": 'cp "$1" script\nfor i in 0 1; do SLURM_JOB_ID=7$i SLURM_ARRAY_JOB_ID=7 SLURM_ARRAY_TASK_ID=$i '
        'bash "$1" >>log 2>&1 & done\necho Submitted batch job 7',
        "srun": 'while [ "$1" != --error ]; do shift; done; shift 2; exec "$@"',
        "squeue": "echo 7_0; echo 7_1",
    }
    for name, body in mocks.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    words = "--arm low --arm hangs --cluster slurm --partition short --gpus 2 --time 10".split()
    lost = command(*words, wait=False)
    wait_for((tmp_path / "pid-hangs").exists)
    lost.kill()
    (tmp_path / "sbatch").write_text("#!/bin/bash\nexit 1")  # the same command must not submit again
    refused = command(*words, "--set", "rate=2")
    assert refused.returncode == 2 and "on SLURM" in refused.text
    (home / "study.json").unlink()
    resumed = command(*words, wait=False)
    wait_for((home / "study.json").exists)
    (tmp_path / "go").touch()
    text = resumed.communicate(timeout=180)[0]
    assert resumed.returncode == 0, text
    script = (tmp_path / "script").read_text()
    assert all(option in script for option in ("--array=0-1", "--partition=short", "--gpus-per-node=2", "--time=15"))
    assert kvmem.load_results(home).status.tolist() == ["finished"] * 2
    assert json.loads((home / "runs/hangs-seed1/slurm.json").read_text()) == {"job": "7_1"}
