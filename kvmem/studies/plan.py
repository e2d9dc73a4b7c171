"""Turn a request into runs, each with a fingerprint of what can be known of it before it starts."""

import ast
import itertools
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from kvmem.studies.inputs import contents, digest, portable, without_prose
from kvmem.studies.study import SAFE_NAME, Refusal, Study, choose

MAX_RUNS = 10_000


def is_quick() -> bool:
    return os.environ.get("KVMEM_QUICK") == "1"


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | tuple | set | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)


def _ordered(value: Any) -> Any:
    """With sets sorted, since their order changes from one process to the next."""
    if isinstance(value, set):
        return "set", sorted(map(repr, value))
    if isinstance(value, list | tuple | dict):
        return type(value), [_ordered(item) for item in (value.items() if isinstance(value, dict) else value)]
    return value


def _named_inputs(value: Any) -> list[Any]:
    """The files and folders that a value names, however deep in it."""
    paths = [os.path.expanduser(text) for text in sorted(_texts(value)) if text.strip("./~")]
    return [contents(Path(path)) for path in paths if os.path.exists(path)]


def _in_a_name(text: str) -> str:
    """The text itself if a folder can be called that; otherwise its end, and a digest to keep values apart."""
    if SAFE_NAME.fullmatch(f"_{text}"):
        return text
    return re.sub(r"[^0-9A-Za-z]+", "_", text)[-24:] + digest(text)[:6]


@dataclass(frozen=True)
class Job:
    """One arm, seed and point of the sweep."""

    study: Study
    arm: str
    seed: int
    params: dict[str, Any]  # all but arm and seed
    swept: dict[str, Any]
    fingerprint: str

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
    def _common(self) -> str:
        """The notebook's code, and which Python would run it. Prose and the two cells of literals are left out."""
        code = [own for source in self.study.code if (own := without_prose(source)) != without_prose("")]
        declared = {
            name: value for name, value in self.study.declared.items() if self.study.reads(name) and name != "ARMS"
        }
        places = [portable(sys.prefix), os.environ.get("PYTHONPATH"), portable(self.study.path.parent)]
        return digest([code, declared, is_quick(), sys.version, places])

    def job(self, arm: str, seed: int, swept: dict[str, Any]) -> Job:
        params = self.study.defaults | self.settings | swept
        given = [arm, seed, list(swept), sorted(params.items()), self.study.entries_for(arm)]
        return Job(
            self.study,
            arm,
            seed,
            params,
            swept,
            digest([self._common, _ordered(given), _named_inputs([params, given[-1]])]),
        )

    @cached_property
    def jobs(self) -> list[Job]:
        points = [dict(zip(self.sweeps, values, strict=True)) for values in itertools.product(*self.sweeps.values())]
        if (count := len(points) * len(self.arms) * len(self.seeds)) > MAX_RUNS:
            raise Refusal(f"that is {count:,} runs; the limit is {MAX_RUNS:,}")
        return [self.job(arm, seed, point) for point in points for seed in self.seeds for arm in self.arms]


def _items(text: str, default: Any) -> list[str]:
    """A sweep's values. In a list, tuple or dict, commas may belong to a value."""
    if isinstance(default, str | int | float):
        return text.split(",")
    try:
        return [repr(item) for item in ast.literal_eval(f"[{text}]")]
    except ValueError, SyntaxError:
        return [text]  # which `parse` refuses by name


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
                values = [study.parse(name, text.strip()) for text in _items(given[name], study.defaults[name])]
                plan.sweeps[name] = list({repr(value): value for value in values}.values())
            else:
                plan.settings[name] = study.parse(name, given[name])
        plans.append(plan)
    return plans
