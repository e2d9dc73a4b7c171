"""A study is a notebook. This reads what it declares, without running it."""

import ast
import json
import math
import re
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from kvmem.studies.inputs import without_prose

PACKAGE = Path(__file__).parents[1]
NOTEBOOKS = PACKAGE / "notebooks" if (PACKAGE / "notebooks").is_dir() else PACKAGE.parent / "notebooks"
BUILT_IN: dict[str, str] = tomllib.loads((NOTEBOOKS / "studies.toml").read_text("utf-8"))
SAFE_NAME = re.compile(r"\w[\w.+-]{0,59}")


class Refusal(Exception):
    """A request that is turned down before any work."""

    def _render_traceback_(self) -> list[str]:
        return [str(self)]  # what Jupyter shows in place of a traceback


def choose(kind: str, name: Any, choices: Iterable[Any]) -> None:
    if name not in (choices := list(choices)):
        raise Refusal(f"unknown {kind} {name!r}; choose from: {', '.join(map(str, choices)) or '(none)'}")


def check(declared: Mapping[str, Any], name: str, value: Any) -> None:
    """Refuse a parameter's value that the study cell rules out."""
    if choices := declared.get("CHOICES", {}).get(name):
        choose(name, value, choices)
    if name in declared.get("LEAST", {}) and value < declared["LEAST"][name]:
        raise Refusal(f"{name} must be at least {declared['LEAST'][name]}, not {value}")
    if name in declared.get("FILES", []) and value and not Path(value).expanduser().is_file():
        raise Refusal(f"{name}: there is no file {value!r}")


def _cells(path: Path, text: str) -> list[tuple[str, str]]:
    """(type and tags, source) of each cell. Importing jupytext for this would take longer than `kvmem list` may."""
    if path.suffix == ".ipynb":
        cells = json.loads(text)["cells"]
        return [(f"[{c['cell_type']}] {json.dumps(c['metadata'].get('tags'))}", "".join(c["source"])) for c in cells]
    parts = re.split(r"^# ?%%(.*)$", text, flags=re.MULTILINE)
    cells = list(zip(parts[1::2], parts[2::2], strict=True))
    return [("", parts[0]), *cells] if without_prose(parts[0]) != without_prose("") else cells


def _literals(cells: list[tuple[str, str]], tag: str) -> dict[str, Any]:
    found = {}
    for node in (node for tags, source in cells if f'"{tag}"' in tags for node in ast.parse(source).body):
        try:
            match node:
                case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                    found[name] = ast.literal_eval(value)
                case _:
                    raise ValueError
        except ValueError:
            raise ValueError(f"the {tag} cell may only assign literals, unlike: {ast.unparse(node):.80}") from None
    return found


@dataclass(frozen=True)
class Study:
    name: str
    path: Path
    title: str
    arms: list[str]
    default_arms: list[str]
    seeds: list[int]
    defaults: dict[str, Any]  # every parameter but arm and seed
    declared: dict[str, Any]  # the study cell
    cells: list[tuple[str, str]]
    text: str  # as read, so that an edit during a sweep cannot change its later runs

    @classmethod
    def read(cls, path: Path) -> Study:
        try:
            cells = _cells(path, text := path.read_text("utf-8-sig"))
            declared, defaults = _literals(cells, "study"), _literals(cells, "parameters")
        except (ValueError, SyntaxError, KeyError) as error:
            raise Refusal(f"{path.name}: {error}") from None
        if "seed" not in defaults:
            raise Refusal(f'{path.name} needs a cell tagged "parameters" that sets seed (and arm, if it has arms)')
        arm, seed = defaults.pop("arm", "default"), defaults.pop("seed")
        arms = list(declared.get("ARMS", [arm]))
        for name in arms:
            if not isinstance(name, str) or not SAFE_NAME.fullmatch(name) or name == "all":
                raise Refusal(f"{path.name}: {name!r} cannot name an arm; use letters, digits and _ . + -")
        for name in (default_arms := declared.get("DEFAULT_ARMS", arms)):
            choose("arm in DEFAULT_ARMS", name, arms)
        heading = re.search(r"^(?:# )?# (.+)", cells[0][1], re.MULTILINE)
        ours = {NOTEBOOKS.resolve() / stem: name for name, stem in BUILT_IN.items()}
        name = ours.get(path.resolve().with_suffix(""), path.stem)  # a copy is a study of its own
        title = heading[1] if heading else name
        seeds = declared.get("SEEDS", [seed])
        return cls(name, path.resolve(), title, arms, default_arms, seeds, defaults, declared, cells, text)

    @cached_property
    def code(self) -> list[str]:
        """The cells that are run, but for the two that only assign literals. jupytext keeps `%magic` as a comment."""
        skipped = r'\[(markdown|md|raw)]|"(study|parameters)"'
        sources = [source for tags, source in self.cells if not re.search(skipped, tags)]
        return [re.sub(r"(?m)^(\s*)# ?(?=%%?[A-Za-z]|![A-Za-z./])", r"\1", source) for source in sources]

    def reads(self, name: str) -> bool:
        return any(re.search(rf"\b{name}\b", source) for source in self.code)

    @cached_property
    def quoted(self) -> set[str]:
        """The code's strings, of which some name files."""
        return {text for source in self.code for _, text in re.findall(r"""(["'])([^"'\n\0]{1,250})\1""", source)}

    def entries_for(self, arm: str) -> list[Any]:
        """What a run can see of `ARMS`: its own entry, unless the code does more than look it up or list names."""
        arms = self.declared.get("ARMS")
        if not isinstance(arms, dict):
            return []
        own_only = r"(?m)ARMS\[(run\.)?arm]|list\(ARMS\)|^\s*#.*"
        sees_all = any(re.search(r"\bARMS\b", re.sub(own_only, "", source)) for source in self.code)
        return list(arms.items()) if sees_all else [arms.get(arm)]

    def parse(self, name: str, text: str) -> Any:
        """A parameter's value from the command line, in the type of its default."""
        kind = type(self.defaults[name])
        try:
            if kind is bool:
                value: Any = {"true": True, "false": False}[text.lower()]
            else:
                value = kind(text) if kind in (str, int, float) else ast.literal_eval(text)
            if kind not in (type(value), type(None)) or kind is float and not math.isfinite(value):
                raise ValueError
        except ValueError, KeyError, SyntaxError:
            literal = "literal" if kind is type(None) else kind.__name__
            wanted = {bool: "true or false", int: "a whole number", float: "a number"}.get(kind, f"a Python {literal}")
            raise Refusal(f"{name} must be {wanted}, like its default {self.defaults[name]!r}, not {text!r}") from None
        check(self.declared, name, value)
        return value


def built_in(name: str) -> Study:
    return Study.read(NOTEBOOKS / f"{BUILT_IN[name]}.py")


def find(name: str) -> Study:
    if name.endswith((".py", ".ipynb")):
        if not Path(name).is_file():
            raise Refusal(f"there is no notebook {name!r}")
        return Study.read(Path(name))
    choose("study", name, BUILT_IN)
    return built_in(name)
