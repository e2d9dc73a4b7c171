"""kvmem: a notebook-first lab for key–value slot memories."""

from importlib import import_module
from typing import Any

# Each name is imported on first use, so that `import kvmem` and the command line load neither torch nor transformers.
_HOMES = {
    "memory.context": ["ContextMemory", "MemoryDesign", "DRAFTED"],
    "memory.explicit": ["ExplicitKVMemory"],
    "memory.learnt": ["LearntMemory"],
    "agent.agent": ["Agent", "AgentConfig"],
    "lm.splicing": ["splice", "remove_memory"],
    "lm.saving": ["save_spliced", "load_spliced"],
    "facts.memory": ["FactMemory", "attach"],
    "facts.loading": ["load"],
    "facts.fact": ["Fact"],
    "facts.files": ["read_facts"],
    "diagnosis.snapshot": ["diagnose"],
    "diagnosis.watching": ["watch"],
    "diagnosis.lesions": ["lesion"],
    "studies.run": ["Run"],
    "studies.results": ["load_results"],
}
_MODULES = {name: module for module, names in _HOMES.items() for name in names}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'kvmem' has no attribute {name!r}")
    return getattr(import_module(f"kvmem.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
