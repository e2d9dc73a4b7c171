"""Turn a request into runs, each with a fingerprint of everything that its result depends on."""

import hashlib
import itertools
import json
import os
import re
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from kvmem.studies.study import BUILT_IN, PACKAGE, SAFE_NAME, Refusal, Study, choose, find

MAX_RUNS = 10_000


def is_quick() -> bool:
    return os.environ.get("KVMEM_QUICK") == "1"


def _digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True, default=repr).encode()).hexdigest()[:16]


@cache
def _file_digest(path: Path, _size: int, _changed: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _contents(path: Path) -> list[Any]:
    """A file's digest. A folder, such as a model's, can be huge, so it goes by its files' names, sizes and times."""
    if path.is_dir():
        files = sorted(file for file in path.rglob("*") if file.is_file())
        return [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    return [_file_digest(path, path.stat().st_size, path.stat().st_ctime_ns)] if path.is_file() else []


def _inputs(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return [digest for item in value for digest in _inputs(item)]
    return _contents(Path(value)) if isinstance(value, str) and value.strip("./") and os.path.exists(value) else []


def _code(study: Study) -> list[Any]:
    """The notebook's cells, the modules beside it and the notebooks that it draws on, and the package."""
    text = "\n".join(tags + source for tags, source in study.cells)
    beside = [study.path.with_name(f"{name}.py") for name in re.findall(r"^\s*(?:from|import) (\w+)", text, re.M)]
    beside += [find(name).path for name in re.findall(r'definitions\("([\w-]+)"\)', text) if name in BUILT_IN]
    package = [path for path in sorted(PACKAGE.rglob("*.*")) if path.suffix in (".py", ".csv", ".txt")]
    return [text, *map(_contents, beside + package)]


def _in_a_name(text: str) -> str:
    """The text itself if a folder can be called that; otherwise its end, and a digest to keep values apart."""
    if SAFE_NAME.fullmatch(f"_{text}"):
        return text
    return re.sub(r"[^0-9A-Za-z]+", "_", text)[-24:] + _digest(text)[:6]


@dataclass(frozen=True)
class Job:
    """One arm, seed and point of the sweep."""

    study: Study
    arm: str
    seed: int
    params: dict[str, Any]  # all but arm and seed
    swept: dict[str, Any]
    fingerprint: str

    def is_current(self) -> bool:
        """Whether the code and the input files are still what they were when this job was planned."""
        plan = Plan(self.study, [], [], self.params)
        return plan.job(self.arm, self.seed, self.swept).fingerprint == self.fingerprint

    @property
    def name(self) -> str:
        swept = [f"{name}={_in_a_name(str(value))}" for name, value in self.swept.items()]
        return "-".join([f"{self.arm}-seed{self.seed}", *swept])


@dataclass
class Plan:
    study: Study
    arms: list[str]
    seeds: list[int]
    settings: dict[str, Any] = field(default_factory=dict)
    sweeps: dict[str, list[Any]] = field(default_factory=dict)

    @cached_property
    def _code(self) -> str:
        return _digest([_code(self.study), is_quick()])

    def job(self, arm: str, seed: int, swept: dict[str, Any]) -> Job:
        params = self.study.defaults | self.settings | swept
        inputs = {name: _inputs(value) for name, value in params.items()}
        return Job(self.study, arm, seed, params, swept, _digest([self._code, arm, seed, params, inputs, list(swept)]))

    @cached_property
    def jobs(self) -> list[Job]:
        points = [dict(zip(self.sweeps, values, strict=True)) for values in itertools.product(*self.sweeps.values())]
        if (count := len(points) * len(self.arms) * len(self.seeds)) > MAX_RUNS:
            raise Refusal(f"that is {count:,} runs; the limit is {MAX_RUNS:,}")
        return [self.job(arm, seed, point) for point in points for seed in self.seeds for arm in self.arms]


def make_plans(
    studies: list[Study], arms: list[str], seeds: list[int], settings: list[str], sweeps: list[str]
) -> list[Plan]:
    """With several studies, an arm or a parameter applies to those that have it."""
    if len({study.name for study in studies}) < len(studies):
        raise Refusal("two of these studies have one name, so their results would share a folder")
    for arm in arms:
        choose("arm", arm, [*dict.fromkeys(name for study in studies for name in study.arms), "all"])
    if any(not 0 <= seed < 2**32 for seed in seeds):
        raise Refusal(f"a seed must be from 0 to {2**32 - 1}")
    given: dict[str, str] = {}
    for assignment in settings + sweeps:
        name, equals, text = assignment.partition("=")
        if not equals or name in given or name in ("arm", "seed"):
            raise Refusal(
                f"{assignment!r}: give each parameter once, as NAME=VALUE; arms and seeds have --arm and --seed"
            )
        choose("parameter", name, dict.fromkeys(name for study in studies for name in study.defaults))
        given[name] = text
    swept = sorted(assignment.partition("=")[0] for assignment in sweeps)
    plans = []
    for study in studies:
        chosen = [arm for arm in study.arms if arm in arms or "all" in arms] or study.default_arms
        plan = Plan(study, chosen, list(dict.fromkeys(seeds or study.seeds)))
        for name in sorted(given.keys() & study.defaults.keys()):
            if name in swept:
                values = [study.parse(name, text.strip()) for text in given[name].split(",")]
                plan.sweeps[name] = list({repr(value): value for value in values}.values())
            else:
                plan.settings[name] = study.parse(name, given[name])
        plans.append(plan)
    return plans
