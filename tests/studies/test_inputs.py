"""A finished run is reused exactly while what it used stays the same."""

import json
import os
import resource
import sqlite3
import subprocess
import sys

import psutil

import kvmem
from kvmem.studies import inputs

USES = """# %%
import glob, importlib, os, second
from lib import model
from safetensors.numpy import load_file
load_file("weights.safetensors"), open(os.path.join("data", "table.txt")).read(), glob.glob("data/*.txt")
open("hub/models--a--b/snapshots/abc/config.json").read()
importlib.import_module("dyna" + "mic").__name__, importlib.import_module("psutil").pids()
"""
FILES = {
    "lib/model.py": "from lib import deep\n",
    "lib/deep.py": "",
    "lib/unused.py": "",
    "second.py": "",
    "dynamic.py": "",
    "data/table.txt": "",
    "hub/models--a--b/snapshots/abc/config.json": "{}",
    "hub/models--a--b/refs/main": "abc",
}


def edit(notebook, old, new):
    notebook.write_text(notebook.read_text().replace(old, new))


def test_a_run_depends_on_what_it_imported_and_read_and_on_nothing_else(command, home, tmp_path, monkeypatch):
    from safetensors.numpy import save_file

    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    save_file({}, tmp_path / "weights.safetensors")
    edit(tmp_path / "mine.py", "# %%\nif arm", f"{USES}# %%\nif arm")
    assert command("--arm", "low").returncode == 0
    run = home / "runs" / "low-seed1"
    used, stamp = json.loads((run / "run.json").read_text())["used"], (run / "result.json").stat().st_mtime_ns
    assert any(name.startswith("library") and name.endswith("/safetensors") for name in used)
    monkeypatch.chdir(tmp_path)
    for name in [*FILES, "weights.safetensors", "data/new.txt"]:
        path = tmp_path / name
        before = path.read_bytes() if path.exists() else None
        path.write_text("x = 1\n")
        assert bool(inputs.first_change(used)) == (name != "lib/unused.py" and "snapshots" not in name), name
        path.write_bytes(before) if before is not None else path.unlink()

    edit(tmp_path / "mine.py", "# # My study of $x^2$", "# # A better title\n# %% [markdown]\n# And a new paragraph.")
    (tmp_path / "lib/deep.py").write_text("# only a comment\n")
    assert command("--arm", "low").returncode == 0 and (run / "result.json").stat().st_mtime_ns == stamp
    page = (run / "report.html").read_text()
    assert "And a new paragraph." in page and "My study" not in page and "reached the second cell\n" in page

    (tmp_path / "lib/deep.py").write_text("raise ValueError('the new code ran')\n")
    assert "the new code ran" in command("--arm", "low").text


UNSEEN = """# %%
import sqlite3
from pathlib import Path
from safetensors.numpy import load_file
folder, cache, scratch = Path("data"), Path("cache.txt"), Path("scratch.txt")
load_file(folder / f"{'weights'}.safetensors"), sqlite3.connect(os.path.join("data", "rows.db")).close()
(folder / "override.txt").exists(), os.path.exists("data/" + "flag")
try: import local_settings
except ImportError: pass
if not cache.exists(): cache.write_text("1")
cache.read_text(), scratch.write_text(arm), scratch.read_text(), Path("log.txt").write_text(arm)
"""


def test_caches_absent_files_and_files_read_by_compiled_code_count_too(command, home, tmp_path, monkeypatch):
    from safetensors.numpy import save_file

    (tmp_path / "data").mkdir()
    (tmp_path / "data/rows.db").touch()
    save_file({}, tmp_path / "data/weights.safetensors")
    edit(tmp_path / "mine.py", "# %%\nif arm", f"{UNSEEN}# %%\nif arm")
    assert command("--jobs", "1").returncode == 0
    used = json.loads((home / "runs/low-seed1/run.json").read_text())["used"]
    monkeypatch.chdir(tmp_path)
    assert not inputs.first_change(used)  # although the other arm has overwritten the scratch file
    counted = ["data/weights.safetensors", "data/rows.db", "data/override.txt", "data/flag", "local_settings.py"]
    for name in [*counted, "cache.txt", "log.txt", "data/other.txt"]:
        path = tmp_path / name
        before = path.read_bytes() if path.exists() else None
        path.write_text("x = 1\n")
        assert bool(inputs.first_change(used)) == (name not in ("log.txt", "data/other.txt")), name
        path.write_bytes(before) if before is not None else path.unlink()
    (tmp_path / "cache.txt").write_text("5")
    assert "cache.txt changed; runs moved" in command("--jobs", "1").text


OPTIONAL = """# %%
import contextlib, importlib.util, shelve, shutil, sqlite3
from pathlib import Path
from safetensors.numpy import load_file
with contextlib.suppress(ImportError): from lab import extra
with contextlib.suppress(ImportError): import lab.more
with contextlib.suppress(ImportError): import loose.part
importlib.util.find_spec("plugin")
with shelve.open("memo") as memo: memo.setdefault("key", 1)
with open("tally.txt", "a+") as tally: tally.seek(0), tally.read()
sqlite3.connect("own.db").execute("create table if not exists t(x)")
sqlite3.connect("file:given%20rows.db?mode=ro", uri=True).execute("select * from t")
if not (copy := Path("copy.safetensors")).exists(): shutil.copy("weights.safetensors", copy)
load_file(copy), Path("log.txt").write_text("a"), Path("log.txt").write_text("b")
"""


def test_optional_modules_databases_and_files_open_for_update_count_too(command, home, tmp_path, monkeypatch):
    from safetensors.numpy import save_file

    monkeypatch.chdir(tmp_path)
    (tmp_path / "lab").mkdir()
    save_file({}, "weights.safetensors")
    given = sqlite3.connect("given rows.db", autocommit=True)
    given.executescript("pragma journal_mode=wal; create table t(x)")
    edit(tmp_path / "mine.py", "# %%\nif arm", f"{OPTIONAL}# %%\nif arm")
    assert command("--arm", "low").returncode == 0
    used = json.loads((home / "runs/low-seed1/run.json").read_text())["used"]
    modules = ["lab/extra.py", "lab/more.py", "plugin.py"]
    for name in [*modules, "memo", "tally.txt", "own.db", "copy.safetensors", "log.txt", "lab/unused.py"]:
        path = tmp_path / name
        before = path.read_bytes() if path.exists() else None
        path.write_text("x = 1\n")
        assert bool(inputs.first_change(used)) == (name not in ("log.txt", "lab/unused.py")), name
        path.write_bytes(before) if before is not None else path.unlink()
    assert "earlier runs reused: 1 of 1" in command("--arm", "low").text
    given.execute("insert into t values (1)")  # which stays in the write-ahead log
    assert inputs.first_change(used) == "file given rows.db"
    assert command("--arm", "low").returncode == 0  # with the caches that the first run left
    given.close()
    assert command("--arm", "low").returncode == 0
    assert "the settings changed" in command("--arm", "low", "--set", "rate=2").text
    (tmp_path / "loose").mkdir()
    assert "loose changed" in command("--arm", "low", "--set", "rate=2").text


def test_an_edited_library_changes_its_state(tmp_path):
    (tmp_path / "code.py").write_text("version = 1")
    before = inputs._library.__wrapped__(tmp_path)
    (tmp_path / "code.py").write_text("version = 20")
    assert inputs._library.__wrapped__(tmp_path) != before


def test_a_module_edited_during_the_sweep_fails_the_run(command, tmp_path):
    (tmp_path / "second.py").write_text("")
    edit(tmp_path / "mine.py", "print(", "import second; os.system('echo x = 1 > second.py'); print(")
    done = command("--arm", "low")
    assert done.returncode == 1 and "second.py changed during the sweep" in done.text


def test_parameters_keep_their_types(command, home, tmp_path):
    edit(tmp_path / "mine.py", 'data = ""', "shape = (1, 2)\ntable = {}\nsizes = [0]\nkinds = {'a'}")
    edit(tmp_path / "mine.py", "metrics, label", "metrics, repr((shape, table, sizes, kinds))")
    words = ["--arm", "low", "--set", "table={1: (2,)}", "--set", "sizes=[1,2]", "--sweep", "shape=(3,4),(5,)"]
    assert command(*words).returncode == 0
    assert set(kvmem.load_results(home).verdict) == {f"({s}, {{1: (2,)}}, [1, 2], {{'a'}})" for s in ("(3, 4)", "(5,)")}
    assert command(*words).returncode == 0 and not (home / "superseded").exists()


def test_a_detached_child_ends_with_its_run(command, tmp_path):
    edit(tmp_path / "mine.py", "print(", "os.system('setsid sleep 300 >/dev/null 2>&1 & echo $! > child'); print(")
    assert command("--arm", "low").returncode == 0
    pid = int((tmp_path / "child").read_text())
    assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


def test_a_full_disk_is_named(command, tmp_path):
    edit(tmp_path / "mine.py", '"reached the second cell"', "'x' * 300_000")
    done = subprocess.run(
        [sys.executable, "-m", "kvmem", "run", "mine.py", "--arm", "low"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000)),
        capture_output=True,
        text=True,
    )
    assert done.returncode and "File too large" in done.stderr and "Traceback" not in done.stderr
