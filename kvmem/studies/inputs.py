"""What a run really used: its kernel notes each module and file, and the sweep checks that they are still the same."""

import ast
import hashlib
import json
import os
import re
import site
import sys
import sysconfig
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path, PurePath
from types import CodeType, SimpleNamespace
from typing import Any
from urllib.parse import unquote, urlsplit

LIBRARIES = tuple(os.path.join(folder, "") for folder in (*site.getsitepackages(), site.getusersitepackages()))
NOT_INPUTS = ("/proc/", "/sys/", "/dev/", os.path.join(sysconfig.get_path("stdlib"), ""))
NOT_THE_USERS = (*LIBRARIES, *NOT_INPUTS, "<frozen", os.path.join(Path(__file__).parents[1], ""))
MONITOR = 4  # a tool id that no debugger or profiler takes
LARGE = 2**26  # bytes, from which a file goes by its size and time
CHANGED = "changed during the run"
_IN_HUB_CACHE = re.compile(r"(.*/(?:models|datasets)--[^/]+)/(?:snapshots/(\w+))?")


def digest(content: Any) -> str:
    return hashlib.sha256(repr(content).encode()).hexdigest()[:16]


def without_prose(source: str | bytes) -> str | bytes:
    """Code without its comments and layout. A cell with IPython's own syntax stays as it is."""
    try:
        return ast.dump(ast.parse(source))
    except SyntaxError, ValueError:
        return source


def portable(path: str | Path) -> str:
    """Relative if it is below the working directory, so that a copy of a project answers for its own files."""
    return str(Path(path).relative_to(Path.cwd()) if Path(path).is_relative_to(Path.cwd()) else path)


def _stamp(path: str) -> list[int] | None:
    """A file's size and time, if it exists."""
    return [(stat := os.stat(path)).st_size, stat.st_mtime_ns] if os.path.isfile(path) else None


def _with_log(path: str) -> list[str]:
    """A file, and SQLite's write-ahead log for it if that holds anything."""
    return [path, log] if (stamp := _stamp(log := f"{path}-wal")) and stamp[0] else [path]


def _stamps(folder: Path, suffixes: tuple[str, ...] = ("",)) -> list[tuple[str, Any]]:
    found = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if name != "__pycache__"]
        paths = [f"{parent}/{name}" for name in names if name.endswith(suffixes)]
        found += [(path.removeprefix(str(folder)), _stamp(path)) for path in paths]
    return sorted(found)


@cache
def _file_digest(path: Path, size: int, changed: int) -> str:
    if size > LARGE:
        return digest([size, path.stat().st_mtime_ns])
    return digest(without_prose(path.read_bytes()) if path.suffix == ".py" else path.read_bytes())


def contents(path: Path) -> str | None:
    """A file's digest. A folder, such as a model's, can be huge, so it goes by its files' names, sizes and times."""
    if os.path.isdir(path):
        return digest(_stamps(path))
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return None
    files = map(Path, _with_log(str(path.resolve())))
    return "".join(_file_digest(file, file.stat().st_size, file.stat().st_ctime_ns) for file in files)


@cache
def _library(path: Path) -> str | None:
    """By its code's sizes and times, which an upgrade changes and so does an edit. Looked at once a command."""
    return digest(_stamps(path, (".py", ".so"))) if path.is_dir() else contents(path)


def _state(name: str) -> str | None:
    kind, _, path = name.partition(" ")
    if kind == "listing":
        return digest(sorted(set(os.listdir(path)) - {"__pycache__"})) if os.path.isdir(path) else None
    return _library(Path(path)) if kind == "library" else contents(Path(path))


def first_change(used: dict[str, str | None]) -> str:
    """The first of a run's inputs that is no longer what it was; or nothing."""
    return next((name for name, then in used.items() if _state(name) != then), "")


def as_left(used: dict[str, str | None]) -> dict[str, str | None]:
    """With the files that a run made as its whole sweep left them, since runs may share a scratch file."""
    return used | {name: _state(name) for name in used if name.startswith("made ")}


def start_noting(log: str) -> None:
    """From now on, append to this file whatever this process imports, opens or lists. It may be killed at any time."""
    descriptor, seen = os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT), set()

    def note(kind: str, path: str) -> None:
        if folder := next((folder for folder in LIBRARIES if path.startswith(folder)), None):
            kind, path = "library", folder + path.removeprefix(folder).partition("/")[0]
        elif f"{path}/".startswith(NOT_INPUTS):
            return
        elif cached := re.fullmatch(r"(.*)/__pycache__/([^.]+)\.[\w-]+\.pyc", path):
            path = f"{cached[1]}/{cached[2]}.py" if kind == "file" else path
        # A file that is passed again, once the run has written it, may be a cache.
        if (key := (kind, path, kind == "passed" and str(_stamp(path)))) not in seen:
            seen.add(key)
            os.write(descriptor, f"{json.dumps([kind, path, _stamp(path)])}\n".encode())

    def audit(event: str, arguments: tuple) -> None:
        if event not in ("open", "os.listdir", "os.scandir", "import", "os.rename", "sqlite3.connect"):
            return
        given = arguments[1] if event in ("import", "os.rename") else arguments[0]
        if not isinstance(given, str | bytes | os.PathLike):
            return
        name = os.fsdecode(given)
        if event == "sqlite3.connect" and name.startswith("file:"):
            name = unquote(urlsplit(name).path)
        path, flags = os.path.abspath(name), arguments[2] if event == "open" else 0
        if event in ("os.listdir", "os.scandir"):
            if "importlib" not in sys._getframe(1).f_globals.get("__name__", ""):  # which lists all of sys.path
                note("listing", path)
        elif event == "os.rename" or flags & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL):
            note("written", path)
        else:
            note("updated" if event == "sqlite3.connect" or flags & os.O_RDWR else "file", path)

    def find_spec(name: str, folders: Sequence[str] | None = None, target: object = None) -> None:
        """Finds nothing, but notes each place where the module may turn up later, or be shadowed."""
        for folder in sys.path if folders is None else folders:
            stem = os.path.abspath(os.path.join(folder, name.rpartition(".")[2]))
            note("named", f"{stem}.py")
            note("named", f"{stem}/__init__.py")
            if not os.path.isdir(stem):
                note("listing", stem)  # a package needs no __init__.py

    def called(code: CodeType, _: int, function: object, first: object) -> object:
        """A test for a file raises no audit event, nor does compiled code that reads one. So watch what is passed."""
        if code.co_filename.startswith(NOT_THE_USERS):
            return sys.monitoring.DISABLE
        is_tested = function is os.path.exists or function is os.path.isfile
        if isinstance(first, PurePath) or (isinstance(first, str) and (is_tested or os.path.isfile(first))):
            is_audited = str(getattr(function, "__module__", "")).partition(".")[0] in sys.stdlib_module_names
            note("named" if is_audited else "passed", os.path.abspath(first))
            return None
        return sys.monitoring.DISABLE  # for this place in the code, so that other calls cost nothing

    for module in list(sys.modules.values()):
        if isinstance(path := getattr(module, "__dict__", {}).get("__file__"), str) and os.path.isabs(path):
            note("file", path)
    sys.addaudithook(audit)
    sys.meta_path.insert(0, SimpleNamespace(find_spec=find_spec))
    sys.monitoring.use_tool_id(MONITOR, "kvmem")
    sys.monitoring.register_callback(MONITOR, sys.monitoring.events.CALL, called)
    sys.monitoring.set_events(MONITOR, sys.monitoring.events.CALL)


def _revisions(repository: str, commit: str | None) -> list[str]:
    """The files in which the hub's cache says that a branch is at this commit."""
    return [str(ref) for ref in Path(repository, "refs").glob("*") if ref.is_file() and ref.read_text() == commit]


def _role(kind: str, path: str, stamp: list[int] | None, began: int, written: set[str]) -> str:
    """What a note makes of a file: an input (`file`), something that the run also wrote (`made`), or `written` only.

    Compiled code reads and writes unseen, so a file's time is evidence too.
    """
    was_new = bool(stamp and stamp[1] >= began) and not path.endswith(".py")
    if kind == "file":
        return "made" if was_new or path in written else "file"
    if path in written:
        return "made" if kind == "updated" or (kind == "passed" and was_new) else "written"
    is_new = any((now := _stamp(part)) and now[1] >= began for part in _with_log(path))
    return "made" if is_new or (kind == "updated" and not os.path.exists(path)) else "file"


def noted(log: Path, named: Iterable[str], began: int, output: Path) -> dict[str, str | None]:
    """The state of each input in a kernel's log, and of each `named` file, which compiled code may have read unseen."""
    notes = [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []
    notes += [("named", os.path.abspath(name), None) for name in named if os.path.isfile(name)]
    read, updated, written = ({note[1] for note in notes if note[0] == kind} for kind in ("file", "updated", "written"))
    used: dict[str, str | None] = {}
    for kind, path, stamp in notes:
        if (kind in ("named", "passed") and path in read) or (kind == "file" and path in updated):
            continue  # another note says more
        if kind not in ("library", "listing", "written"):
            kind = "written" if os.path.isdir(path) else _role(kind, path, stamp, began, written)
        if kind == "written" or Path(path).is_relative_to(output):
            continue
        if model := _IN_HUB_CACHE.match(path):
            used |= {name: _state(name) for name in (f"file {portable(ref)}" for ref in _revisions(model[1], model[2]))}
            continue
        is_changed = kind == "file" and stamp and _stamp(path) not in (stamp, None)
        used.setdefault(name := f"{kind} {portable(path)}", CHANGED if is_changed else _state(name))
        if Path(path).name == "config.json":  # a model, whose weights are read by compiled code
            weights = [f"{kind} {portable(file)}" for file in Path(path).parent.glob("*.safetensors")]
            used |= {name: _state(name) for name in weights}
    return used
