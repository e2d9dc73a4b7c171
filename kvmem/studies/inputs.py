"""What a run really used: its kernel notes each module and file, and the sweep checks that they are still the same."""

import ast
import hashlib
import json
import os
import re
import site
import sys
import sysconfig
from collections.abc import Iterable
from functools import cache
from pathlib import Path, PurePath
from types import CodeType
from typing import Any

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
    is_readable = os.path.isfile(path) and os.access(path, os.R_OK)
    return _file_digest(path.resolve(), path.stat().st_size, path.stat().st_ctime_ns) if is_readable else None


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
        if (kind, path) not in seen:
            seen.add((kind, path))
            os.write(descriptor, f"{json.dumps([kind, path, _stamp(path)])}\n".encode())

    def audit(event: str, arguments: tuple) -> None:
        if event not in ("open", "os.listdir", "os.scandir", "import", "os.rename"):
            return
        if event == "import" and arguments[1] is None and "." not in arguments[0]:  # it may be missing, or be shadowed
            for folder in sys.path:
                note("named", os.path.abspath(f"{folder}/{arguments[0]}.py"))
                note("named", os.path.abspath(f"{folder}/{arguments[0]}/__init__.py"))
        given = arguments[1] if event in ("import", "os.rename") else arguments[0]
        if not isinstance(given, str | bytes | os.PathLike):
            return
        path = os.path.abspath(os.fsdecode(given))
        if event in ("os.listdir", "os.scandir"):
            if "importlib" not in sys._getframe(1).f_globals.get("__name__", ""):  # which lists all of sys.path
                note("listing", path)
        elif event == "os.rename" or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_CREAT)):
            note("written", path)
        else:
            note("file", path)

    def called(code: CodeType, _: int, function: object, first: object) -> object:
        """A test for a file raises no audit event, nor does compiled code that reads one. So watch what is passed."""
        if code.co_filename.startswith(NOT_THE_USERS):
            return sys.monitoring.DISABLE
        is_tested = function is os.path.exists or function is os.path.isfile
        if isinstance(first, PurePath) or (isinstance(first, str) and (is_tested or os.path.isfile(first))):
            note("named", os.path.abspath(first))
            return None
        return sys.monitoring.DISABLE  # for this place in the code, so that other calls cost nothing

    for module in list(sys.modules.values()):
        if isinstance(path := getattr(module, "__dict__", {}).get("__file__"), str) and os.path.isabs(path):
            note("file", path)
    sys.addaudithook(audit)
    sys.monitoring.use_tool_id(MONITOR, "kvmem")
    sys.monitoring.register_callback(MONITOR, sys.monitoring.events.CALL, called)
    sys.monitoring.set_events(MONITOR, sys.monitoring.events.CALL)


def _revisions(repository: str, commit: str | None) -> list[str]:
    """The files in which the hub's cache says that a branch is at this commit."""
    return [str(ref) for ref in Path(repository, "refs").glob("*") if ref.is_file() and ref.read_text() == commit]


def noted(log: Path, named: Iterable[str], began: int, output: Path) -> dict[str, str | None]:
    """The state of each input in a kernel's log, and of each `named` file, which compiled code may have read unseen.

    A file that the run wrote and also read, such as a cache, is `made`. So is one that was newer than the run when it
    was first read, since compiled code writes unseen too.
    """
    notes = [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []
    notes += [("named", os.path.abspath(name), None) for name in named if os.path.isfile(name)]
    written, used = {path for kind, path, _ in notes if kind == "written"}, dict[str, str | None]()
    read = {path for kind, path, _ in notes if kind == "file"}
    for kind, path, stamp in notes:
        if kind == "named":
            is_output = path in written or ((now := _stamp(path)) and now[1] >= began)
            if is_output or path in read:
                continue
            kind, stamp = "file", None
        if kind == "written" or Path(path).is_relative_to(output) or (kind == "file" and os.path.isdir(path)):
            continue
        if model := _IN_HUB_CACHE.match(path):
            used |= {name: _state(name) for name in (f"file {portable(ref)}" for ref in _revisions(model[1], model[2]))}
            continue
        is_new = stamp and stamp[1] >= began and not path.endswith(".py")
        kind = "made" if kind == "file" and (is_new or path in written) else kind
        is_changed = kind == "file" and stamp and _stamp(path) not in (stamp, None)
        used.setdefault(name := f"{kind} {portable(path)}", CHANGED if is_changed else _state(name))
        if Path(path).name == "config.json":  # a model, whose weights are read by compiled code
            weights = [f"{kind} {portable(file)}" for file in Path(path).parent.glob("*.safetensors")]
            used |= {name: _state(name) for name in weights}
    return used
