"""Notice when a notebook that is run by hand would report results that its present cells did not make."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from kvmem.studies.study import Refusal


def _meaning(value: Any) -> Any:
    """Equal for a definition that was only run again, and unequal once it has been edited."""
    if inspect.isfunction(function := inspect.unwrap(value) if callable(value) else None):
        return function.__code__, repr(function.__defaults__)
    if inspect.isclass(value):
        return [_meaning(member) for member in vars(value).values() if inspect.isfunction(member)]
    return repr(value)


class Steps:
    """The steps that one run has done, each with the notebook's definitions as they then were."""

    def __init__(self, namespace: Mapping[str, Any], parameters: Mapping[str, Any], earlier: Steps | None) -> None:
        self.namespace, self.parameters = namespace, parameters
        self.arm_entry = self._arm_entry()
        self.done: dict[str, dict[str, Any]] = {}
        # What was defined when a step was first done in this kernel lies above it. Nothing else can matter to it.
        self.above: dict[str, set[str]] = earlier.above if earlier else {}

    def _arm_entry(self) -> str:
        arms = self.namespace.get("ARMS")
        return repr(arms.get(self.parameters["arm"])) if isinstance(arms, dict) else ""

    def _definitions(self) -> dict[str, Any]:
        """The notebook's own functions and classes, and its upper-case numbers."""
        found = {}
        for name, value in self.namespace.items():
            is_code = inspect.isfunction(value) or inspect.isclass(value)
            is_own = is_code and value.__module__ == self.namespace.get("__name__") and not name.startswith("_")
            if is_own or (name.isupper() and isinstance(value, int | float)):
                found[name] = _meaning(value)
        return found

    def note(self, step: str) -> None:
        self.done.pop(step, None)
        now = self._definitions()
        self.done[step] = {name: now[name] for name in self.above.setdefault(step, set(now)) if name in now}

    def check(self, steps: Sequence[str]) -> None:
        for name, value in self.parameters.items():
            if self.namespace.get(name, value) != value:
                raise Refusal(
                    f"{name} is no longer {value!r}, as in these results; run every cell below the parameters"
                )
        if self._arm_entry() != self.arm_entry:
            raise Refusal("this arm's entry in ARMS has changed since these results; run every cell below it")
        if [step for step in self.done if step in steps] != list(steps):
            raise Refusal(f"these results are not all from this run; run the cells that {', then '.join(steps)}")
        now = self._definitions()
        for step in steps:
            if edited := [name for name, then in self.done[step].items() if now.get(name, then) != then]:
                raise Refusal(f"{edited[0]} has been edited since; go back to the cell that ends in run.done({step!r})")
